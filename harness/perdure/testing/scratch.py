"""A Runtime whose workspace is thrown away, for the trials of a crash matrix and for replays."""

import asyncio
import contextvars
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from perdure_checkpoint.sqlite import SqliteBackend
from perdure_checkpoint.system import call_soon, close_loop_locals
from perdure_graph.definition import Graph

from ..runtime import AsyncRuntime, Recorder
from .clock import Clock

T = TypeVar("T")


class _NoHistory(Recorder):
    def wake(self) -> None: ...

    def release_claims(self) -> None: ...

    def recover(self) -> None: ...

    def close(self) -> None: ...


def scratch_runtime(workspace: Path, graph: Graph[Any], deps: Any, types: Iterable[Any], clock: Clock) -> AsyncRuntime:
    rt = AsyncRuntime(workspace, [graph], deps=deps, types=types, clock=clock, grace=0)
    if isinstance(rt._backend, SqliteBackend):
        with rt._backend.database.connection() as con:
            con.pragma("synchronous", "off")  # no power is cut
    # Nothing resumes from history, so there is no need to pay for it.
    rt._open.recorder = _NoHistory(rt.workspace, rt._backend, clock)
    return rt


def on_its_own_loop(work: Coroutine[Any, Any, T]) -> T:
    """On another thread, so that it works where an event loop already runs. Ctrl-C cancels it."""
    begun: Future[asyncio.Task[Any] | None] = Future()

    async def main() -> T:
        begun.set_result(asyncio.current_task())
        try:
            return await work
        finally:
            await close_loop_locals()

    with ThreadPoolExecutor(1, "perdure-testing") as pool:
        ended = pool.submit(contextvars.copy_context().run, asyncio.run, main())
        try:
            return ended.result()
        finally:
            if not ended.done() and (task := begun.result()):
                call_soon(task.get_loop(), task.cancel)
