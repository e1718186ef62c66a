"""This process's standing as an owner of runs. With a lease, it can be in doubt for a while, or be lost for good."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from perdure_checkpoint.errors import PerdureError, StorageError
from perdure_checkpoint.storage import Batch, Claimed, Release, fenced

if TYPE_CHECKING:
    from .engine import Engine
    from .execution import Execution

POLL_SECONDS = 0.05
_RUNS_A_POLL = 200


class Tenure:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._claiming = asyncio.Lock()  # held while runs may be in our name and not yet active
        self._watcher: asyncio.Task[None] | None = None

    async def renew(self) -> None:
        """If this process has been taken for dead, give up all that it was executing, and go on as a new owner."""
        engine = self._engine
        backend, owner = engine.backend, engine.owner
        if backend.has_lease(owner) or await engine.threads.run(backend.is_alive, owner) or owner != engine.owner:
            return
        for execution in engine.active.values():
            if execution:
                execution.lose(fenced(execution.row.id))
        engine.owner = engine.committer.owner = backend.register_owner()
        backend.unregister_owner(owner)

    @asynccontextmanager
    async def claiming(
        self, graphs: Mapping[str, int], skip: Collection[str], limit: int
    ) -> AsyncIterator[list[Claimed]]:
        """Own some runs that are due. The body starts a task for each, which calls `take_up` at once."""
        engine = self._engine
        async with self._claiming:
            await self.renew()
            skip = [*{*skip, *engine.active}]
            try:
                yield await engine.committer.write(
                    engine.backend.claim_due, engine.owner, engine.clock(), graphs, skip, limit
                )
                await asyncio.sleep(0)
            finally:
                self.keep_watch()

    async def sweep(self) -> bool:
        """Compare what the database says we own with what we are executing. False when both are empty."""
        engine = self._engine
        await self.renew()
        owned = await engine.threads.run(engine.backend.owned, engine.owner)
        for run_id, execution in engine.active.items():
            if execution:
                execution.tick(look_for_mail=owned.get(run_id, True))
        # A failed commit leaves a run in our name. Let it go as soon as the disk allows.
        if owned.keys() - engine.active.keys():
            async with self._claiming:
                stranded = [self.release(run_id, Release("running")) for run_id in owned if run_id not in engine.active]
            for outcome in await asyncio.gather(*stranded, return_exceptions=True):
                if isinstance(outcome, StorageError):  # or `recover` would pass the run over without a word
                    raise outcome
        return bool(owned or engine.active)

    def keep_watch(self) -> None:
        engine = self._engine
        if not engine.closing and (self._watcher is None or self._watcher.done()):
            self._watcher = engine.spawn(self._watch())

    async def _watch(self) -> None:
        while True:
            # A look costs a little for each run, so with very many it is taken less often.
            await asyncio.sleep(POLL_SECONDS * max(1, len(self._engine.active) / _RUNS_A_POLL))
            with suppress(PerdureError):
                if not await self.sweep():
                    return

    def release(self, run_id: str, release: Release) -> Awaitable[object]:
        engine = self._engine
        return engine.committer.write(
            engine.backend.append, engine.owner, [Batch(run_id, 0, release=release)], engine.clock()
        )


async def assured(execution: "Execution") -> bool:
    """Wait until nobody else can have taken a run over. False if it is stopping instead."""
    engine = execution.engine
    while not execution.stopping:
        if engine.backend.has_lease(engine.owner):
            return True
        await asyncio.sleep(0.01)
    return False
