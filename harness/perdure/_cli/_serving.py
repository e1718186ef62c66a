"""`perdure serve`."""

import asyncio
from contextlib import suppress
from typing import Annotated

import typer

from perdure_checkpoint._errors import InvalidInput, MissingExtra, NotFound

from .._runtime import AsyncRuntime
from ._output import note
from ._settings import settings_of
from ._values import seconds_in, text_of


def serve(
    ctx: typer.Context,
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="Where to listen. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    token: Annotated[
        str | None,
        typer.Option("--token", metavar="TOKEN", envvar="PERDURE_TOKEN", help="Require this token, or that in @FILE."),
    ] = None,
    hosts: Annotated[
        list[str] | None, typer.Option("--allow-host", metavar="NAME", help="A name that the server goes by.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Change nothing, and work no queue.")] = False,
    max_body: Annotated[int, typer.Option("--max-body", metavar="BYTES", min=1, help="The largest request.")] = 2**20,
    concurrency: Annotated[
        int, typer.Option("--concurrency", metavar="N", min=0, help="Queued runs at once; 0 leaves them to workers.")
    ] = 32,
    grace: Annotated[
        str, typer.Option("--grace", metavar="TIME", help="How long running steps get after SIGTERM or Ctrl-C.")
    ] = "5s",
) -> None:
    """Serve the inspector and the HTTP API. With an app, also work the queue."""
    from ..server import create_app

    try:
        import uvicorn  # noqa: F401
    except ImportError as error:
        raise MissingExtra("The server", "server") from error
    from perdure_session import db_path

    from .._server import _serving
    from .._server._access import Access, is_loopback

    settings, seconds = settings_of(ctx), seconds_in(grace, "--grace")
    secret = None if token is None else text_of(token).strip()
    if secret is None and not is_loopback(host):
        raise InvalidInput(f"Other machines could reach {host!r}, so it needs a token. Set PERDURE_TOKEN or --token.")
    names = [*(hosts or ()), *([host] if secret and host and ":" not in host else ())]
    Access(secret, None, names)  # so that a bad setting is refused before anything is opened
    code = settings.app
    if not (settings.has_workspace or db_path(settings.workspace).exists() or (code.graphs and not read_only)):
        raise NotFound(f"There is no workspace at {settings.workspace}. Name yours with --workspace, or start a run.")
    workers = concurrency if code.graphs and not read_only else 0

    def ready() -> None:
        shown = f"[{host}]" if ":" in host else host
        note(
            f"Serving {'the database' if settings.database else settings.workspace} at http://{shown}:{listener.getsockname()[1]}"
        )
        if workers:
            note(f"Working the queue for {', '.join(graph.name for graph in code.graphs)}.")
        elif not code.graphs and not read_only:
            note("With no --app, answers and signals are stored for a worker, and nothing runs here.")

    async def main() -> None:
        async with AsyncRuntime(
            settings.workspace,
            code.graphs,
            database=settings.database,
            deps=code.deps,
            types=code.types,
            embeddings=code.embeddings,
            grace=seconds,
        ) as rt:
            app = create_app(rt, token=secret, hosts=names, read_only=read_only, max_body=max_body)
            await _serving.serve(app, rt, listener, workers, seconds, ready)

    with _serving.listen(host, port) as listener, suppress(KeyboardInterrupt):
        asyncio.run(main())
    note("Stopped.")
