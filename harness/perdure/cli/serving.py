"""`perdure serve`."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Annotated

import typer

from perdure_checkpoint.errors import InvalidInput, MissingExtra

from ..runtime import AsyncRuntime, own_handlers
from .running import Grace, Per, WebhookUrl
from .settings import settings_of
from .terminal import note
from .values import parse_caps, parse_seconds, read_argument

_OWN_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # where a browser finds a server on all addresses


def serve(
    ctx: typer.Context,
    host: Annotated[str, typer.Option("--host", metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    token: Annotated[
        str | None,
        typer.Option("--token", metavar="TOKEN", envvar="PERDURE_TOKEN", help="The token, or @FILE. Else one is made."),
    ] = None,
    hosts: Annotated[
        list[str] | None, typer.Option("--allow-host", metavar="NAME", help="A name that the server goes by.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Change nothing, and work no queue.")] = False,
    max_body: Annotated[int, typer.Option("--max-body", metavar="BYTES", min=1, help="The largest request.")] = 2**20,
    concurrency: Annotated[
        int, typer.Option("--concurrency", metavar="N", min=0, help="Queued runs at once; 0 leaves them to workers.")
    ] = 32,
    per: Per = None,
    webhook: WebhookUrl = None,
    grace: Grace = "5s",
) -> None:
    """Serve the inspector and the HTTP API. With an app, also work the queue."""
    from ..server import create_app

    try:
        import uvicorn  # noqa: F401
    except ImportError as error:
        raise MissingExtra("The server", "server") from error
    from ..server import Access
    from . import web_server

    settings, seconds = settings_of(ctx), parse_seconds(grace, "--grace")
    secret = secrets.token_hex(24) if token is None else read_argument(token).strip()
    names = [*(hosts or ()), *([host] if host and ":" not in host else ())]
    Access(secret, None, names)  # so that a bad setting is refused before anything is opened
    if read_only and webhook is not None:
        raise InvalidInput("A server with --read-only delivers no notices. Give --webhook to a worker.")
    caps, code = parse_caps(per), replace(settings.app, notify=None) if read_only else settings.app_posting_to(webhook)
    if read_only or not code.graphs:
        settings.require_workspace(history=True)
    workers = concurrency if code.graphs and not read_only else 0
    if caps and not workers:
        raise InvalidInput("This server works no queue, so --per would cap nothing. Give it to the workers.")

    def ready() -> None:
        bound = listener.getsockname()[1]
        note(f"Serving {settings.place} at {_url(host, bound)}")
        if token is None:
            note(f"To sign in, open {_url(_OWN_ADDRESS.get(host, host), bound)}/sign-in?token={secret}")
        if workers:
            note(f"Working the queue for {', '.join(graph.name for graph in code.graphs)}.")
        elif not code.graphs and not read_only:
            note("With no --app, answers and signals are stored for a worker, and nothing runs here.")

    async def main() -> None:
        rt = settings.runtime(AsyncRuntime, code, seconds)
        async with _closing(rt) if read_only else rt:
            app = create_app(rt, token=secret, hosts=names, read_only=read_only, max_body=max_body)
            await web_server.serve(app, rt, listener, workers, caps, seconds, ready)

    with web_server.listen(host, port) as listener, own_handlers(), suppress(KeyboardInterrupt):
        asyncio.run(main())
    note("Stopped.")


@asynccontextmanager
async def _closing(rt: AsyncRuntime) -> AsyncIterator[None]:
    """Entering a Runtime checks its graphs, which loads networkx, and a server that executes nothing can do without."""
    try:
        yield
    finally:
        await rt.close()


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
