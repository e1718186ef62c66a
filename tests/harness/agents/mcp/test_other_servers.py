"""What servers that are not built on the Python SDK send, and what stands in front of them."""

import asyncio
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from perdure import Approve, Image, MCPTools, Runtime
from perdure.testing import call
from tests.support import failure

from .support import clerk, lines, results

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "shop", "version": "1"}}
ANYTHING = {"type": "object"}


def text(words):
    return {"type": "text", "text": words}


class Handler(BaseHTTPRequestHandler):
    """Gives each method's result as an event. A tuple in place of a result is a status and its headers."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = self.server.methods.get(message["method"]) if "id" in message else lambda _: (202, {})
        result = answer(message.get("params") or {}) if answer else (400, {})
        if isinstance(result, tuple):
            return self.reply(*result)
        event = f"data: {json.dumps({'jsonrpc': '2.0', 'id': message['id'], 'result': result})}\n\n"
        self.reply(200, {"content-type": "text/event-stream", "mcp-session-id": "1"}, event.encode())

    def do_GET(self):
        self.reply(405, {})

    def do_DELETE(self):
        self.server.methods["goodbye"]()
        self.reply(200, {})

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def shop():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.over = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.methods = {
            "initialize": lambda _: HELLO,
            "tools/list": lambda _: {"tools": [{"name": "give", "inputSchema": ANYTHING}]},
            "tools/call": lambda params: params["arguments"]["back"],
            "goodbye": lambda: None,
        }
        server.handle_error = lambda *_: None  # a client that has stopped waiting
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def test_every_part_of_a_result_reaches_the_model_once(rt, shop):
    picture = {"type": "image", "mimeType": "image/png", "data": "UE\n5H"}
    blob = {"type": "resource", "resource": {"uri": "file:///a", "mimeType": "image/gif", "blob": "R0lG"}}
    link = {"type": "resource_link", "name": "a", "uri": "file:///a", "description": "The rest."}
    cases = [
        ({"content": [text("One order.")], "structuredContent": {"id": "é"}}, 'One order.\n{"id": "é"}'),
        ({"content": [text('{\n "id": 1}')], "structuredContent": {"id": 1}}, '{\n "id": 1}'),
        ({"content": [text("a"), text("2")], "structuredContent": {"result": ["a", 2]}}, "a\n2"),
        ({"content": [text("3")], "structuredContent": {"left": 3}}, '3\n{"left": 3}'),
        ({"structuredContent": {"id": 1}}, '{"id": 1}'),
        ({"content": [link]}, "[a](file:///a) The rest."),
        ({"content": [blob, text("Then"), picture]}, "Then"),
        ({"content": [text("No such button"), picture], "isError": True}, "No such button"),
    ]
    run = rt.run(clerk(MCPTools(shop.url), *(call("give", back=back) for back, _ in cases)), "Go.")
    assert results(run) == [(told, "isError" in back) for back, told in cases]
    png, gif = "data:image/png;base64,UE5H", "data:image/gif;base64,R0lG"
    shown = [message.images for message in run.state.messages[-3:-1]]
    assert shown == [(Image(url=gif), Image(url=png, at=4)), (Image(url=png, at=14),)]


def test_a_result_of_over_a_mebibyte_arrives(rt, shop):
    shop.methods["tools/call"] = lambda _: {"content": [text("x" * 1_100_000)]}
    assert results(rt.run(clerk(MCPTools(shop.url), call("give")), "Go.")) == [("x" * 1_100_000, False)]


@pytest.mark.parametrize(
    "pages", [{None: ("a", "2"), "2": ("b", ""), "": ("c", None)}, {None: ("a", "2"), "2": ("bc", ""), "": ("a", "2")}]
)
def test_every_page_of_tools_is_read_and_a_circle_of_pages_ends(shop, pages):
    def listing(params):
        names, cursor = pages[params.get("cursor")]
        return {"tools": [{"name": name, "inputSchema": ANYTHING} for name in names], "nextCursor": cursor}

    shop.methods["tools/list"] = listing
    assert [tool.name for tool in asyncio.run(MCPTools(shop.url).list_tools())] == ["a", "b", "c"]


def test_a_schema_is_checked_by_its_own_draft_or_else_left_to_the_server(rt, shop):
    pair = {"type": "array", "items": [{"type": "integer"}, {"type": "string"}]}
    share = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
    taken = [
        (pair, [1, "a"]),
        (share, 0.5),
        ({"type": "string", "nullable": True}, None),
        ({"type": "string", "required": True}, "a"),
        ({"type": "text"}, "a"),
        ({"$ref": "#/components/schemas/Order"}, {}),
        ({"type": "object", "patternProperties": {r"\p{Lu}": {}}}, {"A": 1}),
    ]
    cases = [*taken, (pair, ["a", 1]), (share, 0), (pair, '[1, "a"]')]
    tools = [
        {"name": f"t{n}", "inputSchema": ANYTHING | {"properties": {"it": case[0]}}} for n, case in enumerate(cases)
    ]
    shop.methods["tools/list"] = lambda _: {"tools": tools}
    shop.methods["tools/call"] = lambda params: {"content": [text(json.dumps(params["arguments"]["it"]))]}
    made = [call(f"t{n}", it=value) for n, (_, value) in enumerate(cases)]
    run = rt.run(clerk(MCPTools(shop.url, per_tool={"t4": {"approval": True}}), *made), "Go.")
    *sent, swapped, zero, as_text = results(rt.answer(run.questions[0].id, Approve({"it": "a"})))
    assert sent == [(json.dumps(value), False) for _, value in taken]
    assert (swapped[1], zero[1], as_text) == (True, True, ('[1, "a"]', False))


def test_a_call_that_http_turned_away_is_not_in_doubt_and_the_model_is_told_why(rt, shop):
    shop.methods["tools/call"] = lambda params: (params["arguments"]["status"], params["arguments"]["headers"])
    refusals = [
        (401, {}, "HTTP 401 Unauthorized"),
        (403, {"www-authenticate": 'Bearer scope="files:write"'}, "files:write"),
        (404, {}, "HTTP 404"),
        (413, {}, "HTTP 413"),
        (429, {"retry-after": "30"}, "Retry-After: 30"),
        (302, {"location": "/sign-in"}, "HTTP 302"),
    ]
    tools = MCPTools(shop.url)
    run = rt.run(clerk(tools, *(call("give", status=status, headers=given) for status, given, _ in refusals)), "Go.")
    for (told, failed), (*_, why) in zip(results(run), refusals, strict=True):
        assert failed and why in told and "did not run" in told
    run = rt.run(clerk(tools, *(call("give", status=status, headers={}) for status in (408, 504)), name="b"), "Go.")
    assert sorted(each.prompt.split("HTTP ")[1][:3] for each in run.questions) == ["408", "504"]

    shop.methods["initialize"] = lambda _: (401, {})
    assert "HTTP 401" in str(failure(rt.run, clerk(MCPTools(shop.url), name="c"), "Go."))


def test_a_call_whose_connection_is_refused_is_not_in_doubt(rt, shop):
    listing, listings = shop.methods["tools/list"], []

    def then_stop_listening(params):
        listings.append(params)
        if len(listings) == 2:  # the probe
            shop.shutdown()
            shop.socket.shutdown(socket.SHUT_RDWR)
        return listing(params)

    shop.methods["tools/list"] = then_stop_listening
    ((told, failed),) = results(rt.run(clerk(MCPTools(shop.url), call("give")), "Go."))
    assert failed and "ConnectError" in told and "no tool was called" in told


def test_closing_does_not_wait_for_a_server_that_has_stopped_answering(workspace, shop, monkeypatch):
    monkeypatch.setattr("perdure.agents.mcp.target._GOODBYE_SECONDS", 0.1)
    asked = threading.Event()
    shop.methods["goodbye"] = lambda: asked.set() or shop.over.wait()
    with Runtime(workspace) as rt:
        rt.run(clerk(MCPTools(shop.url), call("give", back={})), "Go.")
    assert asked.wait(30)


FREEZES_AT_FIRST = f"""
import json, os, sys
results = {{"initialize": {HELLO}, "tools/list": {{"tools": [{{"name": "give", "inputSchema": {ANYTHING}}}]}}}}
is_first = not os.path.exists("heard")
for message in map(json.loads, sys.stdin):
    print(message["method"], file=open("heard", "a"), flush=True)
    if "id" in message:
        result = results.get(message["method"], {{"content": []}})
        print(json.dumps({{"jsonrpc": "2.0", "id": message["id"], "result": result}}), flush=True)
    if is_first and message["method"] == "tools/list":
        sys.stdin.read()
"""


def test_a_probe_has_its_own_time_limit_and_takes_none_of_the_calls(rt, tmp_path):
    tools = MCPTools([sys.executable, "-ISc", FREEZES_AT_FIRST], cwd=tmp_path, connect_timeout=1.5, timeout=1.2)
    assert results(rt.run(clerk(tools, call("give")), "Go.")) == [("", False)]
    assert [lines(tmp_path / "heard").count(method) for method in ("initialize", "tools/call")] == [2, 1]
