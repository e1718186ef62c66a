"""Finds stored runs that can go on, and continues them: at boot, for one waiter, or as a worker."""

import asyncio
import logging
import random
from contextlib import suppress
from typing import Any

from perdure_checkpoint._backend import UNFINISHED, RunRow
from perdure_checkpoint._errors import PerdureError, StorageError, ThreadBusy
from perdure_graph._engine import POLL_SECONDS, Engine, Result
from perdure_graph._errors import Interrupted, summary
from perdure_graph._run import Run

log = logging.getLogger("perdure")

_RECOVERED_AT_ONCE = 256


async def take(engine: Engine, row: RunRow) -> Result | None:
    """Continue a run, unless someone else gets to it first."""
    try:
        return await engine.proceed(row, UNFINISHED)
    except (ThreadBusy, Interrupted):
        return None


def _report_left(row: RunRow, error: Exception) -> None:
    ours = isinstance(error, PerdureError)
    log.error("Run %s was left as it is. %s", row.id, error if ours else summary(error), exc_info=not ours)


async def recover(engine: Engine) -> list[Run[Any]]:
    await engine.sweep()
    seen: set[str] = set()
    runs: list[Run[Any]] = []
    room = asyncio.Semaphore(_RECOVERED_AT_ONCE)

    async def one(row: RunRow) -> None:
        if row.graph not in engine.catalog.graphs:
            log.warning("Run %s can go on, but its graph %r is not registered, so it was left.", row.id, row.graph)
            return
        try:
            async with room:
                result = await take(engine, row)
        except StorageError:
            raise
        except Exception as error:
            _report_left(row, error)
        else:
            runs.extend([result.run] if result else [])

    # A run that finishes lets the next on its thread go, so look again until nothing is new.
    while rows := [row for row in await engine.threads.run(engine.backend.due, engine.clock()) if row.id not in seen]:
        seen.update(row.id for row in rows)
        for outcome in await asyncio.gather(*map(one, rows), return_exceptions=True):
            if outcome:
                raise outcome
    return sorted(runs, key=lambda run: run.created_at, reverse=True)


async def work(engine: Engine, concurrency: int, until_idle: bool) -> None:
    serving: dict[str, asyncio.Task[None]] = {}
    refused: set[str] = set()  # runs that this code cannot continue
    stirred = asyncio.Event()

    async def serve(row: RunRow) -> None:
        try:
            result = await take(engine, row)
            if result and result.run.status == "failed":
                log.warning("Run %s of %r failed. %s", row.id, row.graph, result.run.error)
        except StorageError as error:
            log.error("Run %s will be tried again. %s", row.id, error)
            await asyncio.sleep(1)
        except Exception as error:
            refused.add(row.id)
            _report_left(row, error)
        finally:
            del serving[row.id]
            stirred.set()

    def look(room: int) -> list[RunRow]:
        # Workers all see the same head of the queue. Choosing at random within it keeps them from colliding.
        rows = engine.backend.due(
            engine.clock(), graphs=list(engine.catalog.graphs), limit=4 * concurrency + len(refused)
        )
        rows = [row for row in rows if row.id not in refused and row.id not in serving]
        return rows if len(rows) <= room else [rows[0], *random.sample(rows[1:], room - 1)]

    try:
        while not engine.closing:
            stirred.clear()
            idle, room = not serving, concurrency - len(serving)
            try:
                rows = await engine.threads.run(look, room) if room else []
            except StorageError as error:
                if until_idle:
                    raise
                log.error("The worker will look for runs again. %s", error)
                await asyncio.sleep(1)
                continue
            if until_idle and idle and not rows:
                return
            serving.update({row.id: engine.spawn(serve(row)) for row in rows if row.id not in serving})
            with suppress(TimeoutError):
                await asyncio.wait_for(stirred.wait(), POLL_SECONDS)
    finally:
        for task in (tasks := list(serving.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def wait(engine: Engine, run_id: str, *, in_queue: bool = False) -> Result:
    """Wait until a run ends or asks, continuing it whenever it can go on and has no other owner.

    With `in_queue`, as for `run`: any wait will do, and so will a place in the queue behind a run that waits.
    """
    backend, cause = engine.backend, None

    def look() -> tuple[bool, RunRow | None]:
        tree = backend.tree(run_id)
        row = tree.runs[0]
        if row.status not in UNFINISHED:
            return True, None
        root = engine.catalog.row(row.root_id)
        if root.status == "pending":
            root = next(reversed(backend.runs(thread=root.thread, statuses=UNFINISHED)), root)
        movable = root.status in ("pending", "running") or engine.is_due(root)
        if movable and not root.parent_id and root.graph in engine.catalog.graphs and not backend.is_alive(root.owner):
            return False, root
        if root.status == "failed" or (in_queue and root.status == "waiting"):
            return True, None
        return row.status == "waiting" and bool(tree.questions) and root.status == "waiting", None

    while not engine.closing:
        over, movable = await engine.threads.run(look)
        if over:
            return Result(await engine.fetch(run_id), cause)
        # Shielded, so that the run goes on if the waiter gives up.
        result = await asyncio.shield(engine.spawn(take(engine, movable))) if movable else None
        if result is None:
            await asyncio.sleep(POLL_SECONDS / 2)
        elif result.run.id == run_id:
            cause = result.cause
    raise Interrupted(f"The Runtime closed while waiting for run {run_id}. Open a new one, and wait again.")
