"""Continues stored runs with no worker, as at boot."""

import asyncio
from typing import Any

from perdure_checkpoint.errors import NewerFormat, StorageError
from perdure_checkpoint.storage import RunRow
from perdure_graph.engine import Engine, try_to_continue, wait_for_run
from perdure_graph.runs import Result, Run, log, report_failure, report_left

_RECOVERED_AT_ONCE = 256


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
                result = await try_to_continue(engine, row)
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
