"""The runs that this process owns. Under a lease its standing can be in doubt for a while, or be lost for good."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from perdure_checkpoint.errors import PerdureError, StorageError, ThreadBusy
from perdure_checkpoint.journal import Committer
from perdure_checkpoint.storage import Backend, Batch, Claimed, Release, Status, fenced
from perdure_checkpoint.system import Threads

from ..errors import Interrupted

POLL_SECONDS = 0.05
RUNS_A_POLL = 200


class Capped(NamedTuple):
    """The runs that a worker has chosen, and how many may execute for each value of a label."""

    wanted: Sequence[str]
    caps: Mapping[str, int]


class Owned(Protocol):
    def tick(self, *, look_for_mail: bool) -> None: ...

    def lose(self, error: BaseException) -> None: ...


E = TypeVar("E", bound=Owned)


class Ownership(Generic[E]):
    def __init__(self, backend: Backend, committer: Committer, threads: Threads, clock: Callable[[], float]) -> None:
        self._backend, self._committer, self._threads, self._clock = backend, committer, threads, clock
        self.active: dict[str, E | None] = {}  # by run; None while the run is being claimed or loaded
        self.closing = False
        self._claiming = asyncio.Lock()  # held while runs may be in our name and not yet active
        self._watcher: asyncio.Task[None] | None = None

    @property
    def token(self) -> str:
        """The name that this process owns runs under."""
        return self._committer.owner

    def is_sure(self) -> bool:
        """Whether nobody can have taken this process for dead."""
        return self._backend.has_lease(self.token)

    def executions(self) -> list[E]:
        return [execution for execution in self.active.values() if execution]

    @contextmanager
    def reserving(self, run_id: str) -> Iterator[None]:
        """Keep the rest of this process off a run, from before it is claimed until it has been let go."""
        if self.closing:
            raise Interrupted("The Runtime is closing, so it starts nothing more. Open a new one.")
        if run_id in self.active:
            raise ThreadBusy(f"Run {run_id} is already executing in this process. Wait for it, or cancel it.")
        self.active[run_id] = None
        self._keep_watch()
        try:
            yield
        finally:
            del self.active[run_id]

    async def renew(self) -> None:
        """If this process has been taken for dead, give up all that it was executing, and go on as a new owner."""
        backend, token = self._backend, self.token
        if self.is_sure() or await self._threads.run(backend.is_alive, token) or token != self.token:
            return
        for run_id, execution in self.active.items():
            if execution:
                execution.lose(fenced(run_id))
        self._committer.owner = backend.register_owner()
        backend.unregister_owner(token)

    async def claim(self, run_id: str, statuses: Collection[Status]) -> Claimed | None:
        await self.renew()
        return await self._committer.write(self._backend.claim, run_id, self.token, statuses)

    @asynccontextmanager
    async def claiming_due(
        self, graphs: Mapping[str, int], skip: Collection[str], limit: int, capped: Capped | None = None
    ) -> AsyncIterator[list[Claimed]]:
        """Own some runs that are due. The body starts a task for each, which calls `execute_claimed` at once."""
        async with self._claiming:
            await self.renew()
            skip, backend = {*skip, *self.active}, self._backend
            if capped:
                wanted = [run_id for run_id in capped.wanted if run_id not in skip]
                claim = partial(backend.claim_within_caps, self.token, self._clock(), graphs, wanted, capped.caps)
            else:
                claim = partial(backend.claim_due, self.token, self._clock(), graphs, list(skip))
            try:
                yield await self._committer.write(claim, limit)
                await asyncio.sleep(0)
            finally:
                self._keep_watch()

    def release(self, run_id: str, release: Release) -> Awaitable[object]:
        batch = Batch(run_id, 0, release=release)
        return self._committer.write(self._backend.append, self.token, [batch], self._clock())

    async def reconcile(self) -> bool:
        """Compare what the database says we own with what we are executing. False when both are empty."""
        await self.renew()
        read = partial(self._backend.owned, self.token)
        # A read of SQLite waits for no writer, and a thread would have to take turns with a busy loop for the GIL.
        owned = await self._threads.run(read) if self._backend.server or len(self.active) > RUNS_A_POLL else read()
        for run_id, execution in self.active.items():
            if execution:
                execution.tick(look_for_mail=owned.get(run_id, True))
        # A failed commit leaves a run in our name. Let it go as soon as the disk allows.
        if owned.keys() - self.active.keys():
            async with self._claiming:
                stranded = [self.release(run_id, Release("running")) for run_id in owned if run_id not in self.active]
            for outcome in await asyncio.gather(*stranded, return_exceptions=True):
                if isinstance(outcome, StorageError):  # or `recover` would pass the run over without a word
                    raise outcome
        return bool(owned or self.active)

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.gather(self._watcher, return_exceptions=True)

    def _keep_watch(self) -> None:
        if not self.closing and (self._watcher is None or self._watcher.done()):
            self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            # A look costs a little for each run, so with very many it is taken less often.
            await asyncio.sleep(POLL_SECONDS * max(1, len(self.active) / RUNS_A_POLL))
            with suppress(PerdureError):
                if not await self.reconcile():
                    return
