"""An MCP server for tests. This program listens at the path that it is given, and forks a server for each `launch.py`.

A server speaks stdio or, with the argument `http`, on a free loopback port that it writes to `port` with its process
id. With `old` it knows only the protocol of 2025, and with `modern` it refuses a handshake.
It works in its launcher's folder: `pids` lists the processes
started, and `effects` what the tools did.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp import MCPError, UrlElicitationRequiredError, types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

TOOLS = []


def tool(**options):
    """Each process builds its own server from these, and so has its own key for the state of a call."""
    return lambda fn: TOOLS.append((fn, options)) or fn


def note(file, text):
    with open(file, "a") as out:
        print(text, file=out)


def die_if_asked():
    if os.path.exists("die"):
        os.remove("die")
        os.kill(os.getpid(), signal.SIGKILL)


@tool()
def pay(cents: int) -> str:
    """Pay the customer."""
    note("effects", f"paid {cents}")
    die_if_asked()
    return f"Paid {cents}."


@tool(annotations=types.ToolAnnotations(read_only_hint=True))
def balance() -> str:
    note("effects", "read")
    die_if_asked()
    return "12 cents"


@tool(annotations=types.ToolAnnotations(idempotent_hint=True))
def freeze() -> str:
    return "Frozen."


@tool()
async def slow() -> str:
    note("effects", "began")
    await anyio.sleep(60)
    return "At last."


@tool()
def decline(how: str) -> types.CallToolResult:
    if how == "crash":
        raise TimeoutError("The bank is silent")
    if how == "on purpose":
        raise ToolError("No funds")
    if how == "protocol":
        raise MCPError(types.INVALID_PARAMS, "No such account")
    return types.CallToolResult(content=[types.TextContent(text="No funds")], is_error=True)


@tool(name="files.show")
def show() -> types.CallToolResult:
    return types.CallToolResult(
        content=[
            types.TextContent(text="Grüße"),
            types.ImageContent(data="UE5H", mime_type="image/png"),
            types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a", text="inside")),
            types.ResourceLink(name="b", uri="file:///b"),
        ]
    )


@tool(name="files_show")
def structured() -> types.CallToolResult:
    return types.CallToolResult(content=[], structured_content={"files": 2})


@tool()
def surroundings(ctx: Context) -> str:
    headers = getattr(ctx.request_context.request, "headers", {})
    return f"{os.environ.get('GIVEN')} {os.environ.get('OPENAI_API_KEY')} {headers.get('authorization')}"


@tool()
def reject(ctx: Context) -> str:
    token = surroundings(ctx).split()[-1].replace("None", os.environ.get("BANK_TOKEN", ""))
    raise MCPError(types.INVALID_PARAMS, f"Bad token {token} for https://bank.test/a?sig=1")


class Seat(BaseModel):
    row: int
    aisle: bool = False


class Sure(BaseModel):
    pass


def which_seat():
    return Elicit("Which seat?", Seat)


def really(seat: Annotated[Seat, Resolve(which_seat)]):
    return Elicit(f"Row {seat.row} costs more. Go on?", Sure)


@tool()
def book(seat: Annotated[Seat, Resolve(which_seat)], sure: Annotated[Sure, Resolve(really)]) -> str:
    note("effects", f"booked {seat.row}")
    return f"Row {seat.row}, aisle {seat.aisle}."


@tool()
async def hold_and_book(who: str, ctx: Context) -> str:
    """It has an effect before it asks."""
    note("effects", f"held for {who}")
    answer = await ctx.elicit(f"Which seat for {who}?", Seat)
    return f"{who} has row {answer.data.row}." if answer.action == "accept" else f"{who}: {answer.action}."


@tool()
async def wait_for_hold() -> str:
    while not os.path.exists("effects"):
        await anyio.sleep(0.01)
    await anyio.sleep(0.05)
    return "Held."


@tool()
def statement() -> str:
    if not os.path.exists("signed-in"):
        page = "https://bank.test/connect?token=aB3dE6gH9jK2mN5pQ8sT1vW4"
        raise UrlElicitationRequiredError(
            [types.ElicitRequestURLParams(message="Sign in.", url=page, elicitation_id="1")]
        )
    return "All is well."


def behind_a_proxy(app):
    """Once `bad-gateway` exists, a tool's answer is replaced by a proxy's error page."""

    async def proxy(scope, receive, send):
        if "old" in sys.argv and (b"mcp-method", b"server/discover") in scope.get("headers", ()):
            await send({"type": "http.response.start", "status": 400, "headers": []})
            return await send({"type": "http.response.body"})
        calling = (b"mcp-method", b"tools/call") in scope.get("headers", ())
        if not (calling and os.path.exists("bad-gateway")):
            return await app(scope, receive, send)
        await app(scope, receive, lambda message: anyio.sleep(0))
        await send({"type": "http.response.start", "status": 502, "headers": []})
        await send({"type": "http.response.body", "body": b"Bad Gateway"})

    return proxy


def build():
    server = MCPServer("bank", log_level="CRITICAL")
    for fn, options in TOOLS:
        server.tool(**options)(fn)
    return server


def serve():
    note("pids", os.getpid())
    if "http" in sys.argv:
        listener = socket.create_server(("127.0.0.1", 0))
        Path("port").write_text(f"{listener.getsockname()[1]}\n{os.getpid()}")
        app = behind_a_proxy(build().streamable_http_app())
        return uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
    if "modern" in sys.argv and Path("pids").read_text().count("\n") == 1:
        hello = json.loads(os.read(0, 1 << 16))
        print(json.dumps({"jsonrpc": "2.0", "id": hello["id"], "error": {"code": -32601, "message": "?"}}), flush=True)
    build().run()


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    build()  # so that whatever it imports is there for each fork
    with socket.create_server(sys.argv[1], family=socket.AF_UNIX) as launches:
        print("ready", flush=True)
        while True:
            with launches.accept()[0] as link:
                message, streams, *_ = socket.recv_fds(link, 1 << 16, 2)
                if not os.fork():
                    sys.argv, folder, environment = json.loads(message)
                    os.chdir(folder)
                    os.environ.clear()
                    os.environ.update(environment)
                    for number, stream in enumerate(streams):
                        os.dup2(stream, number)
                    sys.stdin = open(0)  # noqa: SIM115
                    try:
                        serve()
                    finally:
                        os._exit(0)
                for stream in streams:
                    os.close(stream)
