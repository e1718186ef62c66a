"""Real clients against a local server that takes a request and then fails to answer it."""

import asyncio
import inspect
import json
import socket
import struct
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import httpx2
import openai
import pytest
import requests

from perdure import Outcome, Retry, Runtime, current_step, tool
from perdure.testing import call, crash_matrix
from tests.harness.agents.support import AGENT_PRELUDE, results, scripted
from tests.support import chain, eventually, failure

PATIENCE = 30


class Bank(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        match self.path.split("/")[1]:
            case "silence":
                self.server.closing.wait()
            case "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.rfile.close()
                self.connection.close()
            case "half":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nhalf")
            case "page":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 6\r\n\r\n<html>")
            case "gzip":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 6\r\n\r\n<html>")
            case "noise":
                self.wfile.write(b"noise\r\n\r\n")
            case status if status.isdigit():
                self.send_error(int(status))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def bank():
    with ThreadingHTTPServer(("127.0.0.1", 0), Bank) as server:
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.closing.set()
        server.shutdown()


@pytest.fixture
def refusing():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def full():
    """A server whose backlog is full, so that connecting to it times out."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's handling of a full backlog")
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server, socket.create_connection(server.getsockname()):
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def by_httpx(url, wait):
    httpx.post(url, timeout=httpx.Timeout(wait), trust_env=False, verify=False).raise_for_status()


async def by_httpx2(url, wait):
    async with httpx2.AsyncClient(timeout=wait, trust_env=False, verify=False) as client:
        (await client.post(url)).raise_for_status()


def by_requests(url, wait):
    with requests.Session() as session:
        session.trust_env = False
        session.post(url, timeout=wait).raise_for_status()


async def by_aiohttp(url, wait):
    timeout = aiohttp.ClientTimeout(sock_connect=wait, sock_read=wait)
    async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session, session.post(url) as reply:
        await reply.read()


def by_urllib(url, wait):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"", wait) as reply:
        reply.read()


def by_an_sdk(url, wait):
    http = httpx2.Client(trust_env=False, verify=False)
    with openai.OpenAI(base_url=url, api_key="local", timeout=wait, max_retries=0, http_client=http) as client:
        client.embeddings.create(model="m", input="x")


clients = pytest.mark.parametrize("post", [by_httpx, by_httpx2, by_requests, by_aiohttp, by_urllib, by_an_sdk])


def ending(rt, pay, *arguments, **options):
    """Whether a person was "asked" about a call of `pay`, or the model was "told" that it failed."""

    async def awaiting():
        return await pay(*arguments)

    fn = awaiting if inspect.iscoroutinefunction(pay) else lambda: pay(*arguments)
    agent, model = scripted([call("pay"), "done"], tool(fn, name="pay", **options))
    run = rt.run(agent, "go")
    if run.status == "waiting":
        assert ([(each.kind, each.tool) for each in run.questions], len(model.requests)) == (
            [("unknown_outcome", "pay")],
            1,
        )
        return "asked"
    assert results(run)[0].tool_is_error
    return "told"


def throw(error):
    raise error


@clients
def test_a_request_that_was_sent_and_not_answered_is_asked_about(rt, bank, post):
    waits = {"silence": 0.3} | dict.fromkeys(
        ("hang-up", "reset", "half", "noise", "500", "502", "503", "524"), PATIENCE
    )
    assert {how: ending(rt, post, f"{bank}/{how}", wait) for how, wait in waits.items()} == dict.fromkeys(
        waits, "asked"
    )


@clients
def test_a_request_that_was_never_sent_or_was_answered_is_an_ordinary_failure(rt, bank, refusing, full, post):
    assert ending(rt, post, refusing, PATIENCE) == "told"
    assert ending(rt, post, full, 0.05) == "told"
    assert ending(rt, post, f"{bank}/402", PATIENCE) == "told"


@clients
def test_a_name_that_does_not_resolve_is_an_ordinary_failure(rt, post, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: throw(socket.gaierror(socket.EAI_NONAME, "Unknown")))
    assert ending(rt, post, "http://bank.invalid/", PATIENCE) == "told"


@clients
def test_a_handshake_that_fails_is_an_ordinary_failure(rt, post):
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=lambda: server.accept()[0].close(), daemon=True).start()
        assert ending(rt, post, f"https://127.0.0.1:{server.getsockname()[1]}", PATIENCE) == "told"


def json_by_httpx(url):
    httpx.post(url, trust_env=False, verify=False).json()


def json_by_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.post(url).json()


async def json_by_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.post(url) as reply:
        await reply.json()


def json_by_urllib(url):
    json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b""))


def json_by_hand(url):
    reply = httpx.post(url, trust_env=False, verify=False)
    json.loads(reply.text)


@pytest.mark.parametrize("post", [json_by_httpx, json_by_requests, json_by_aiohttp, json_by_urllib, json_by_hand])
def test_a_reply_that_cannot_be_decoded_is_asked_about_unless_it_is_a_refusal(rt, bank, post):
    expected = {"page": "asked", "gzip": "asked", "503": "asked", "404": "told"}
    assert {how: ending(rt, post, f"{bank}/{how}") for how in expected} == expected
    assert ending(rt, post, f"{bank}/page", idempotent=True) == "told"


def json_of_no_variable(url):
    json.loads(httpx.post(url, trust_env=False, verify=False).text)


def body_of(url):
    with urllib.request.urlopen(url, b"") as reply:
        return reply.read()


def json_of_a_helpers_text(url):
    json.loads(body_of(url))


@pytest.mark.parametrize("post", [json_of_no_variable, json_of_a_helpers_text])
def test_so_is_one_whose_response_is_gone_by_the_time_it_is_decoded(rt, bank, post, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    assert ending(rt, post, f"{bank}/page") == "asked"


def handling(first, then, hidden=False):
    try:
        raise first
    except Exception:
        if hidden:
            raise then from None
        raise then  # noqa: B904


@pytest.mark.parametrize(
    ("raises", "expected"),
    [
        (lambda: throw(TimeoutError()), "asked"),
        (lambda: throw(BrokenPipeError()), "asked"),
        (lambda: throw(subprocess.TimeoutExpired("deploy", 1)), "asked"),
        (lambda: throw(type("Slow", (httpx.ReadTimeout,), {})("")), "asked"),
        (lambda: throw(ExceptionGroup("", [ConnectionRefusedError(), TimeoutError()])), "asked"),
        (lambda: handling(TimeoutError(), RuntimeError("the bank is slow")), "asked"),
        (lambda: handling(TimeoutError(), RuntimeError("the bank is slow"), hidden=True), "asked"),
        (lambda: handling(TimeoutError(), ConnectionRefusedError()), "asked"),
        (lambda: handling(ConnectionRefusedError(), TimeoutError()), "asked"),
        (lambda: throw(ExceptionGroup("", [ConnectionRefusedError(), ValueError()])), "told"),
        (lambda: throw(type("ReadTimeout", (Exception,), {"__module__": "httpx"})()), "told"),
        (lambda: throw(ValueError("TimeoutError: timed out")), "told"),
        (lambda: throw(FileNotFoundError()), "told"),
        (lambda: json.loads("<html>"), "told"),
    ],
)
def test_an_error_is_known_by_its_class_and_by_what_led_to_it(rt, raises, expected):
    assert ending(rt, raises) == expected


def test_a_reply_that_is_lost_while_a_generator_is_read_is_asked_about(rt):
    assert ending(rt, lambda: (throw(TimeoutError()) for _ in "x")) == "asked"


@pytest.mark.parametrize(
    ("options", "tries", "expected"),
    [
        ({"retry": Retry(3, delay=0)}, 1, "asked"),
        ({"retry": Retry(3, delay=0, on=(Exception, KeyError))}, 1, "asked"),
        ({"retry": Retry(3, delay=0, on=httpx.ConnectError)}, 1, "asked"),
        ({"retry": Retry(3, delay=0, on=httpx.TimeoutException)}, 3, "told"),
        ({"retry": Retry(3, delay=0), "idempotent": True}, 3, "told"),
        ({"retry": Retry(3, delay=0), "recover": lambda key: Outcome.retry()}, 3, "told"),
        ({"recover": lambda key: None}, 1, "asked"),
    ],
)
def test_a_lost_reply_is_retried_only_where_the_tool_allows_it(rt, options, tries, expected):
    made = []
    assert ending(rt, lambda: made.append(1) or throw(httpx.ReadTimeout("")), **options) == expected
    assert len(made) == tries


def keyed(errors, **options):
    """An agent whose tool reads its key and raises each of `errors` in turn, and the keys that it has read."""
    keys = []

    @tool(idempotent=True, **{"retry": Retry(3, delay=0, on=KeyError)} | options)
    async def pay() -> str:
        keys.append(current_step().key)
        if errors and (error := errors.pop(0)):
            await asyncio.sleep(60) if error == "hang" else throw(error)
        return "paid"

    return scripted([call(pay), lambda request: request.messages[-1].content], pay)[0], keys


@pytest.mark.parametrize(
    ("errors", "options", "tries", "output"),
    [
        ([ConnectionResetError()], {"retry": None}, 2, "paid"),
        ([TimeoutError(), ConnectionRefusedError()], {}, 3, "paid"),
        (["hang"], {"timeout": 0.2}, 2, "paid"),
        ([ValueError("declined")], {}, 1, "ValueError: declined"),
        ([TimeoutError()] * 3, {"recover": lambda key: Outcome.done("found")}, 3, "found"),
    ],
)
def test_a_reply_that_was_lost_under_a_key_is_asked_for_again_under_that_key(rt, errors, options, tries, output):
    agent, keys = keyed(list(errors), **options)
    assert (rt.run(agent, "go").output, keys) == (output, keys[:1] * tries)


@pytest.mark.parametrize("later", [TimeoutError(), ConnectionRefusedError(), ValueError("409")], ids=repr)
@pytest.mark.parametrize(
    ("answer", "tries", "output"), [(Outcome.done("seen"), 3, "seen"), (Outcome.retry(), 4, "paid")]
)
def test_a_reply_that_stays_lost_under_a_key_is_asked_about(workspace, later, answer, tries, output):
    agent, keys = keyed([TimeoutError(), later, later], retry=Retry(3, delay=0, on=TimeoutError))
    with Runtime(workspace) as rt:
        (question,) = rt.run(agent, "go").questions
    assert (question.kind, keys) == ("unknown_outcome", [question.key] * 3)
    with Runtime(workspace, [agent]) as rt:
        assert (rt.answer(question.id, answer).output, keys) == (output, [question.key] * tries)


def test_an_error_after_a_kill_under_a_key_is_not_the_calls_outcome(app):
    run = app(
        AGENT_PRELUDE
        + """
@tool(idempotent=True, retry=Retry(2, delay=0))
def pay() -> str:
    effect(current_step().key)
    die_once()
    raise ConnectionRefusedError

graph = Agent("agent", ScriptedModel([call(pay), "done"]), tools=[pay])
"""
    )
    run.killed("rt.run(graph, 'pay')")
    assert run("[(q.kind, q.key) for q in rt.recover()[0].questions]") == [["unknown_outcome", run.effects[0]]]
    assert run.effects == run.effects[:1] * 3


def test_a_look_up_that_times_out_is_reported_to_the_model(rt):
    def look():
        threading.Event().wait(0.1)
        raise TimeoutError

    assert ending(rt, look, idempotent=True, timeout=0.01, retry=Retry(2, delay=0)) == "told"


def test_a_plain_tool_that_outlasts_its_timeout_under_a_key_settles_its_own_question(rt):
    release = threading.Event()

    @tool(idempotent=True, timeout=0.2)
    def pay() -> str:
        return current_step().key and release.wait(PATIENCE) and "paid"

    run = rt.run(scripted([call(pay), lambda request: request.messages[-1].content], pay)[0], "go")
    assert [question.kind for question in run.questions] == ["unknown_outcome"]
    release.set()
    eventually(lambda: not rt.get(run.id).questions)
    assert rt.resume(run.id).output == "paid"


def test_the_doubt_of_a_child_outlasts_a_restart_and_the_model_hears_only_the_answer(workspace):
    paid = []

    def pay(cents: int) -> str:
        paid.append(cents)
        handling(httpx.ReadTimeout("no reply"), RuntimeError("the bank is slow"))

    clerk, _ = scripted([call(pay, cents=5), lambda request: request.messages[-1].content], pay, name="clerk")
    boss, _ = scripted([call(clerk, task="pay"), lambda request: request.messages[-1].content], clerk)
    with Runtime(workspace) as rt:
        (question,) = rt.wait(rt.submit(boss, "go").id).questions
    assert "RuntimeError: the bank is slow, after ReadTimeout: no reply" in question.prompt
    with Runtime(workspace, [boss]) as rt:
        assert (rt.answer(question.id, Outcome.done("receipt 7")).output, paid) == ("receipt 7", [5])


def test_a_tool_node_asks_too_and_fails_on_an_ordinary_error(rt):
    def graph(error):
        return chain(tool(lambda: throw(error), name="pay").as_node(output="value"))

    assert isinstance(failure(rt.run, graph(ConnectionRefusedError()), {}).__cause__, ConnectionRefusedError)
    (question,) = rt.run(graph(ConnectionResetError()), {}).questions
    assert rt.answer(question.id, Outcome.done("paid")).state.value == "paid"


@pytest.mark.sqlite_only
def test_a_lost_reply_is_never_repeated_whatever_crashes():
    @tool
    def pay(ctx) -> str:
        ctx.deps.append("paid")
        raise TimeoutError

    agent, _ = scripted([call(pay), "done"], pay)
    report = crash_matrix(
        agent, "go", deps=list, effects=list, answers=lambda question: Outcome.done("ok"), check=False
    )
    assert [finding for finding in report.findings if finding.kind != "question"] == []


def test_no_client_library_is_imported():
    code = """if True:
        import sys
        from perdure.agents.tools.lost_replies import detect_lost_reply
        try:
            detect_lost_reply(lambda: 1 / 0, None)
        except ZeroDivisionError:
            print(sorted({"aiohttp", "httpx", "httpx2", "requests", "urllib3"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
