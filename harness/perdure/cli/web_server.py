"""Serves an app with uvicorn, beside a worker, until a signal."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from perdure_checkpoint.errors import InvalidInput

from ..runtime import AsyncRuntime
from .internals import drain


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise InvalidInput(f"Cannot listen on {host}, port {port}: {why}. Choose another --host or --port.") from error
    # asyncio does this only for sockets that it made. Without it, each response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, rt: AsyncRuntime, ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._rt, self._ready = rt, ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would raise the signal again afterwards, but being told to stop is no failure."""
        if self.should_exit:
            raise KeyboardInterrupt
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Draining also ends the event streams and the waits, which uvicorn would otherwise sit out.
        await asyncio.gather(drain(self._rt), super().shutdown(sockets))


async def serve(
    app: ASGIApp,
    rt: AsyncRuntime,
    listener: socket.socket,
    concurrency: int,
    per: Mapping[str, int],
    grace: float,
    ready: Callable[[], None],
) -> None:
    """With a `concurrency` of 0, no queue is worked."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=int(grace) + 2,
    )
    server = _Server(config, rt, ready)
    worker = asyncio.create_task(rt.work(concurrency, per=per) if concurrency else asyncio.Event().wait())
    worker.add_done_callback(lambda _: setattr(server, "should_exit", True))  # or else runs would queue up unnoticed
    try:
        await server.serve([listener])
        if worker.done():
            worker.result()
    finally:
        worker.cancel()
        await asyncio.wait([worker])
