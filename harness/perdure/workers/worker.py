"""A worker: it fires schedules, claims runs that are due, and executes as many at once as it has seats."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from perdure_checkpoint.errors import NewerFormat, NotFound, StorageError, ThreadBusy
from perdure_checkpoint.storage import Claimed
from perdure_checkpoint.system import call_soon
from perdure_graph.engine import Capped, Engine
from perdure_graph.errors import Interrupted
from perdure_graph.runs import log, report_failure, report_left

from .schedules import Ticker
from .seats import Seat, Seats
from .turns import Turns

_MOST_PAUSED = 1000  # runs that a worker keeps in memory, beyond its concurrency, while they wait to retry
_TICK_SECONDS = 0.2  # between looks at the schedules


class Worker:
    def __init__(self, engine: Engine, concurrency: int, caps: dict[str, int]) -> None:
        self._engine, self._backend, self._concurrency = engine, engine.backend, concurrency
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._refused: set[str] = set()  # runs that this code cannot continue
        self._wake = asyncio.Event()
        self._seats = Seats(concurrency, self._wake.set)
        self._turns = Turns(self._backend, caps) if caps else None
        self._ticker, self._next_tick = Ticker(engine), 0.0

    async def work(self, until_idle: bool) -> None:
        try:
            with self._backend.listening(partial(call_soon, self._engine.loop, self._wake.set)):
                await self._poll(until_idle)
        finally:
            for task in (tasks := list(self._serving.values())):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _poll(self, until_idle: bool) -> None:
        has_backlog = has_checked_owners = False
        while not self._engine.closing:
            self._wake.clear()
            room = self._room()
            is_idle = room > 0 and not self._serving and not self._engine.background.started
            try:
                if time.monotonic() >= self._next_tick or (until_idle and is_idle):
                    self._next_tick = time.monotonic() + _TICK_SECONDS
                    await self._ticker.fire_due()
                count = await self._claim(room, look_first=not has_backlog) if room else 0
            except StorageError as error:
                if until_idle:
                    raise
                log.error("The worker will look for runs again. %s", error)
                await asyncio.sleep(1)
                continue
            has_backlog = count == room
            if until_idle and is_idle and count == 0:
                if has_checked_owners:
                    return
                # A dead worker's runs become due only once its lease has run out.
                await self._engine.threads.run(self._backend.wait_for_heartbeats)
                has_checked_owners = True
                continue
            has_checked_owners = False
            with suppress(TimeoutError):
                async with asyncio.timeout(self._backend.poll_seconds):
                    await self._wake.wait()

    def _room(self) -> int:
        if self._engine.isolation.root_id:
            return 0
        return max(0, min(self._seats.free, self._concurrency + _MOST_PAUSED - len(self._serving)))

    async def _claim(self, room: int, *, look_first: bool) -> int | None:
        """How many runs it took. None if some are due, but their caps are full.

        A look is cheaper than a claim that finds nothing.
        """
        engine, skip = self._engine, [*self._refused, *self._serving]
        graphs = {name: graph.version for name, graph in engine.catalog.graphs.items()}
        look = partial(self._backend.due, engine.clock(), graphs=graphs, skip=skip, limit=1)
        if (look_first or self._turns) and not await engine.threads.run(look):
            return 0
        capped = None
        if self._turns:
            wanted = await engine.threads.run(self._turns.choose, engine.clock(), graphs, skip, room)
            if not wanted:
                return None
            capped = Capped(wanted, self._turns.caps)
        async with engine.ownership.claiming_due(graphs, [*self._refused, *self._serving], room, capped) as taken:
            for claimed in taken:
                self._serving[claimed.run.id] = engine.spawn(self._serve(claimed, self._seats.take()))
        return len(taken) or (None if capped else 0)

    async def _serve(self, claimed: Claimed, seat: Seat) -> None:
        row = claimed.run
        try:
            report_failure(await self._engine.execute_claimed(claimed, seat))
        except (ThreadBusy, Interrupted):
            pass
        except Exception as error:
            if isinstance(error, StorageError) and not isinstance(error, NewerFormat):
                log.error("Run %s will be tried again. %s", row.id, error)
                await asyncio.sleep(1)
            elif not (isinstance(error, NotFound) and await self._was_deleted(row.id)):
                self._refused.add(row.id)
                report_left(row, error)
        finally:
            del self._serving[row.id]
            seat.leave()
            self._wake.set()

    async def _was_deleted(self, run_id: str) -> bool:
        return await self._engine.threads.run(self._backend.run, run_id) is None
