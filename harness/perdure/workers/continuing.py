"""Continues stored runs with no worker: all of them at boot, or one for a caller that waits for it."""

import asyncio
import contextvars
from typing import Any

from perdure_checkpoint.errors import NewerFormat, StorageError, ThreadBusy
from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_graph.engine import POLL_SECONDS, Engine
from perdure_graph.errors import Interrupted
from perdure_graph.runs import Result, Run

from .reports import log, report_failure, report_left

_RECOVERED_AT_ONCE = 256


async def _continue(engine: Engine, row: RunRow) -> Result | None:
    """Continue a run, unless someone else gets to it first."""
    try:
        return await engine.proceed(row, UNFINISHED)
    except (ThreadBusy, Interrupted):
        return None


async def to_the_end(engine: Engine, result: Result) -> Result:
    """Stay with a run that was taken from this process, for a caller that was promised its outcome."""
    taken = result.run.status == "running" and not result.stopped
    return await wait_for_run(engine, result.run.id, in_queue=True) if taken else result


async def recover_runs(engine: Engine, runs: list[Run[Any]]) -> None:
    """Each run is added to `runs` when it stops."""
    await engine.ownership.reconcile()
    seen: set[str] = set()
    room = asyncio.Semaphore(_RECOVERED_AT_ONCE)

    async def one(row: RunRow) -> None:
        if row.graph not in engine.catalog.graphs:
            log.warning("Run %s can go on, but its graph %r is not registered, so it was left.", row.id, row.graph)
            return
        try:
            async with room:
                result = await _continue(engine, row)
        except NewerFormat as error:
            report_left(row, error)
        except StorageError:
            raise
        except Exception as error:
            report_left(row, error)
        else:
            runs.extend([result.run] if result else [])
            report_failure(result)

    async def look() -> list[RunRow]:
        return [row for row in await engine.threads.run(engine.backend.due, engine.clock()) if row.id not in seen]

    async def all_due() -> None:
        # A run that finishes lets the next on its thread go, so look again until nothing is new.
        while rows := await look():
            seen.update(row.id for row in rows)
            for outcome in await asyncio.gather(*map(one, rows), return_exceptions=True):
                if outcome:
                    raise outcome

    await all_due()
    if engine.backend.server:  # where the process that this one replaces looks alive until its lease runs out
        await engine.threads.run(engine.backend.wait_for_heartbeats)
        await all_due()


async def wait_for_run(engine: Engine, run_id: str, *, in_queue: bool = False) -> Result:
    """Wait until a run ends or asks, continuing it whenever it can go on and has no other owner.

    With `in_queue`, as for `run`: any wait will do, and so will a place in the queue behind a run that waits
    or is delayed.
    """
    backend, cause, pause = engine.backend, None, POLL_SECONDS / 10

    def look() -> tuple[bool, RunRow | None]:
        tree = backend.tree(run_id).at(engine.clock())
        row = tree.runs[0]
        if row.status not in UNFINISHED:
            return True, None
        root = engine.catalog.row(row.root_id)
        if root.status == "pending":
            if (last := backend.last_started(root.thread)) and last.holds:  # until a person resumes or cancels that
                return True, None
            root = next(reversed(backend.runs(thread=root.thread, statuses=UNFINISHED)), root)
        if engine.is_delayed(root):
            return in_queue, None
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
        # A run that is ahead in the queue is someone else's, and must not see this caller's context variables.
        context = contextvars.copy_context() if movable and movable.id == run_id else contextvars.Context()
        result = await asyncio.shield(context.run(engine.spawn, _continue(engine, movable))) if movable else None
        if result is None:
            await asyncio.sleep(pause := min(1.5 * pause, backend.poll_seconds / 2))
        elif result.run.id == run_id:
            cause = result.cause
    raise Interrupted(f"The Runtime closed while waiting for run {run_id}. Open a new one, and wait again.")
