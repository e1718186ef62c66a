"""Lets a caller, such as a web request, leave while the run that it set going goes on."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import RunRow
from perdure_graph.engine import Engine
from perdure_graph.errors import summary
from perdure_graph.runs import Result

T = TypeVar("T", Result, Result | None)
log = logging.getLogger("perdure")


def check_wait(wait: float | None) -> None:
    if wait is not None and not (isinstance(wait, int | float) and 0 <= wait < float("inf")):
        raise InvalidInput(f"wait is a number of seconds from 0 up, or None for no limit, not {wait!r:.60}.")


async def within(engine: Engine, wait: float | None, row: RunRow, work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`, which executes a run, or else the run as it stands after `wait` seconds.

    It never returns before the run's first commit, so that what the caller asked for is on disk. Nor is it an error
    if the Runtime closes after that, or the caller would ask again.
    """
    if wait is None:
        return await work

    def report(done: asyncio.Task[T]) -> None:
        if not done.cancelled() and (error := done.exception()):
            log.error("Run %s was left as it is. %s", row.id, summary(error))

    task = engine.spawn(work)
    await asyncio.wait([task], timeout=wait)
    while not task.done():
        stored = await engine.threads.run(engine.backend.run, row.id) if engine.ownership.active.get(row.id) else None
        if stored and stored.head > row.head and not task.done():
            task.add_done_callback(report)
            return Result(await engine.fetch(row.id))
        await asyncio.wait([task], timeout=0.005)
    result = task.result()
    return result._replace(stopped=False) if result else result


async def in_background(engine: Engine, wait: float, work: Coroutine[Any, Any, None], what: str) -> None:
    """Wait so long for some work, which then goes on by itself."""

    def report(done: asyncio.Task[None]) -> None:
        if not done.cancelled() and (error := done.exception()) and not engine.closing:
            log.error("%s did not finish. %s", what, summary(error))

    task = engine.spawn(work)
    await asyncio.wait([task], timeout=wait)
    if task.done():
        task.result()
    else:
        task.add_done_callback(report)
