"""An MCP server for tests, over stdio or, with the argument `http`, on a free loopback port that it writes to `port`.

It works in the current folder: `pids` lists the processes started, and `effects` what the tools did.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("bank", log_level="CRITICAL")


def note(file, text):
    with open(file, "a") as out:
        print(text, file=out)


def die_if_asked():
    if os.path.exists("die"):
        os.remove("die")
        os.kill(os.getpid(), signal.SIGKILL)


@server.tool()
def pay(cents: int) -> str:
    """Pay the customer."""
    note("effects", f"paid {cents}")
    die_if_asked()
    return f"Paid {cents}."


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def balance() -> str:
    note("effects", "read")
    die_if_asked()
    return "12 cents"


@server.tool(annotations=types.ToolAnnotations(idempotent_hint=True))
def freeze() -> str:
    return "Frozen."


@server.tool()
async def slow() -> str:
    note("effects", "began")
    await anyio.sleep(60)
    return "At last."


@server.tool()
def decline(how: str) -> types.CallToolResult:
    if how == "protocol":
        raise MCPError(types.INVALID_PARAMS, "No such account")
    return types.CallToolResult(content=[types.TextContent(text="No funds")], is_error=True)


@server.tool(name="files.show")
def show() -> types.CallToolResult:
    return types.CallToolResult(
        content=[
            types.TextContent(text="Grüße"),
            types.ImageContent(data="UE5H", mime_type="image/png"),
            types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a", text="inside")),
            types.ResourceLink(name="b", uri="file:///b"),
        ]
    )


@server.tool(name="files_show")
def structured() -> types.CallToolResult:
    return types.CallToolResult(content=[], structured_content={"files": 2})


@server.tool()
def surroundings(ctx: Context) -> str:
    headers = getattr(ctx.request_context.request, "headers", {})
    return f"{os.environ.get('GIVEN')} {os.environ.get('OPENAI_API_KEY')} {headers.get('authorization')}"


@server.tool()
def reject(ctx: Context) -> str:
    token = surroundings(ctx).split()[-1].replace("None", os.environ.get("BANK_TOKEN", ""))
    raise MCPError(types.INVALID_PARAMS, f"Bad token {token} for https://bank.test/a?sig=1")


def behind_a_proxy(app):
    """Once `bad-gateway` exists, a tool's answer is replaced by a proxy's error page."""

    async def proxy(scope, receive, send):
        calling = (b"mcp-method", b"tools/call") in scope.get("headers", ())
        if not (calling and os.path.exists("bad-gateway")):
            return await app(scope, receive, send)
        await app(scope, receive, lambda message: anyio.sleep(0))
        await send({"type": "http.response.start", "status": 502, "headers": []})
        await send({"type": "http.response.body", "body": b"Bad Gateway"})

    return proxy


if __name__ == "__main__":
    note("pids", os.getpid())
    if "http" in sys.argv:
        listener = socket.create_server(("127.0.0.1", 0))
        Path("port").write_text(str(listener.getsockname()[1]))
        app = behind_a_proxy(server.streamable_http_app())
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
    else:
        server.run()
        if "stubborn" in sys.argv:
            time.sleep(60)
