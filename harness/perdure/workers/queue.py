"""Finds stored runs that can go on, and continues them: at boot, for one waiter, or as a worker."""

import asyncio
import contextvars
import logging
from contextlib import suppress
from functools import partial
from typing import Any

from perdure_checkpoint.errors import NewerFormat, PerdureError, StorageError, ThreadBusy
from perdure_checkpoint.storage import UNFINISHED, Claimed, RunRow
from perdure_checkpoint.system import call_soon
from perdure_graph import POLL_SECONDS, Engine, Interrupted, Result, Run, Seats, summary

log = logging.getLogger("perdure")

_RECOVERED_AT_ONCE = 256
_MOST_PAUSED = 1000  # runs that a worker keeps in memory, beyond its concurrency, while they wait to retry


async def take(engine: Engine, row: RunRow) -> Result | None:
    """Continue a run, unless someone else gets to it first."""
    try:
        return await engine.proceed(row, UNFINISHED)
    except (ThreadBusy, Interrupted):
        return None


async def to_the_end(engine: Engine, result: Result) -> Result:
    """Stay with a run that was taken from this process, for a caller that was promised its outcome."""
    taken = result.run.status == "running" and not result.stopped
    return await wait(engine, result.run.id, in_queue=True) if taken else result


def _report_failure(result: Result | None) -> None:
    if result and (run := result.run).status == "failed":
        log.warning("Run %s of %r failed. %s%s", run.id, run.graph, run.error, f"\n{run.traceback or ''}".rstrip())


def _report_left(row: RunRow, error: Exception) -> None:
    ours = isinstance(error, PerdureError)
    log.error("Run %s was left as it is. %s", row.id, error if ours else summary(error), exc_info=not ours)


async def recover(engine: Engine, runs: list[Run[Any]]) -> None:
    """Each run is added to `runs` when it stops."""
    await engine.tenure.sweep()
    seen: set[str] = set()
    room = asyncio.Semaphore(_RECOVERED_AT_ONCE)

    async def one(row: RunRow) -> None:
        if row.graph not in engine.catalog.graphs:
            log.warning("Run %s can go on, but its graph %r is not registered, so it was left.", row.id, row.graph)
            return
        try:
            async with room:
                result = await take(engine, row)
        except NewerFormat as error:
            _report_left(row, error)
        except StorageError:
            raise
        except Exception as error:
            _report_left(row, error)
        else:
            runs.extend([result.run] if result else [])
            _report_failure(result)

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
    if engine.backend.shared:  # where the process that this one replaces looks alive until its lease runs out
        await engine.threads.run(engine.backend.wait_for_heartbeats)
        await all_due()


async def work(engine: Engine, concurrency: int, until_idle: bool) -> None:
    backend = engine.backend
    serving: dict[str, asyncio.Task[None]] = {}
    refused: set[str] = set()  # runs that this code cannot continue
    stirred = asyncio.Event()
    seats = Seats(concurrency, stirred.set)

    async def serve(claimed: Claimed) -> None:
        row = claimed.run
        try:
            _report_failure(await engine.take_up(claimed))
        except (ThreadBusy, Interrupted):
            pass
        except Exception as error:
            if isinstance(error, StorageError) and not isinstance(error, NewerFormat):
                log.error("Run %s will be tried again. %s", row.id, error)
                await asyncio.sleep(1)
            else:
                refused.add(row.id)
                _report_left(row, error)
        finally:
            del serving[row.id]
            engine.seats.pop(row.id).leave()
            stirred.set()

    async def take_some(room: int, *, plenty: bool) -> int:
        graphs = {name: graph.version for name, graph in engine.catalog.graphs.items()}
        look = partial(backend.due, engine.clock(), graphs=graphs, skip=[*refused, *serving], limit=1)
        if not plenty and not await engine.threads.run(look):  # which is cheaper than a claim that finds nothing
            return 0
        async with engine.tenure.claiming(graphs, [*refused, *serving], room) as taken:
            engine.seats.update({claimed.run.id: seats.take() for claimed in taken})
            serving.update({claimed.run.id: engine.spawn(serve(claimed)) for claimed in taken})
        return len(taken)

    plenty = judged = False
    try:
        with backend.listening(partial(call_soon, engine.loop, stirred.set)):
            while not engine.closing:
                stirred.clear()
                idle, room = not serving, min(seats.free, concurrency + _MOST_PAUSED - len(serving))
                room = 0 if engine.isolation.root_id else max(room, 0)
                idle = idle and room > 0
                try:
                    count = await take_some(room, plenty=plenty) if room else 0
                except StorageError as error:
                    if until_idle:
                        raise
                    log.error("The worker will look for runs again. %s", error)
                    await asyncio.sleep(1)
                    continue
                plenty = count == room
                if until_idle and idle and not count:
                    if judged:
                        return
                    await engine.threads.run(backend.wait_for_heartbeats)
                    judged = True
                    continue
                judged = False
                with suppress(TimeoutError):
                    async with asyncio.timeout(backend.poll_seconds):
                        await stirred.wait()
    finally:
        for task in (tasks := list(serving.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def wait(engine: Engine, run_id: str, *, in_queue: bool = False) -> Result:
    """Wait until a run ends or asks, continuing it whenever it can go on and has no other owner.

    With `in_queue`, as for `run`: any wait will do, and so will a place in the queue behind a run that waits.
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
        result = await asyncio.shield(context.run(engine.spawn, take(engine, movable))) if movable else None
        if result is None:
            await asyncio.sleep(pause := min(1.5 * pause, backend.poll_seconds / 2))
        elif result.run.id == run_id:
            cause = result.cause
    raise Interrupted(f"The Runtime closed while waiting for run {run_id}. Open a new one, and wait again.")
