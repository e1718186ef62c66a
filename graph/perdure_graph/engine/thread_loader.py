"""Finds the run that a new one follows on its thread, and loads the thread as that run left it."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any, TypeVar

from perdure_checkpoint.journal import Committer, Position
from perdure_checkpoint.storage import NO_LABELS, Backend, RunRow, busy, labels_for
from perdure_checkpoint.system import Threads, shield

from ..definition import Plan
from ..progress import Progress
from .catalog import Catalog
from .loading import Loaded, unknown_outcomes

T = TypeVar("T")


class ThreadLoader:
    def __init__(self, backend: Backend, committer: Committer, threads: Threads, catalog: Catalog) -> None:
        self._backend, self._committer, self._threads, self._catalog = backend, committer, threads, catalog
        self._lookups = _Lookups(threads)

    async def last_run(self, row: RunRow, *, is_hopeful: bool = False) -> tuple[RunRow, RunRow | None]:
        """A new run with its thread's labels, and the last run that started on that thread."""

        def look() -> tuple[RunRow | None, str | None]:
            last = self._backend.last_started(row.thread)
            if last:
                return last, last.labels or NO_LABELS
            return None, None if is_hopeful else self._backend.labels_of(row.thread)

        # The id of a run with a key can be foreseen, so someone may have used it as a thread's name.
        is_new = row.thread == row.id and (row.parent_id or row.starter_id or not row.address)
        last, existing = (None, None) if is_new else await self._lookups.read(look)
        if (labels := labels_for(row.thread, row.labels, existing)) != row.labels:
            row = row._replace(labels=labels)
        if last is None:
            return row, None
        if await self._lacks_its_hold(last):
            await self._committer.write(self._backend.hold_thread, last.id)
            return await self.last_run(row)
        if last.status in ("running", "waiting") and row.status != "pending":
            raise busy(last, for_child=row.parent_id is not None)
        return row, last

    async def load(self, plan: Plan, thread: str, last: RunRow | None) -> Loaded:
        """The thread, which is empty if it has no `last` run. The caller has it alone, and may change it."""
        codec, warm = self._catalog.codec(plan), self._catalog.warm
        if last is None:
            return Loaded(Progress(codec), Position.start(thread))
        loaded = warm.take(last, codec) or await self._threads.run(warm.load, self._backend, last, codec)
        assert loaded, "a thread's last run is never pruned"
        return loaded

    def put_back(self, last: RunRow | None, loaded: Loaded) -> None:
        """For a thread that was loaded and has not been changed, so that the next caller need not load it."""
        if last:
            self._catalog.warm.keep(last, loaded)

    async def _lacks_its_hold(self, last: RunRow) -> bool:
        """Format 1, whose root runs have no stamp, did not mark a failed one that holds its thread."""
        is_unmarked = last.status == "failed" and not (last.holds or last.stamp or last.parent_id)
        return is_unmarked and bool(await self._threads.run(unknown_outcomes, self._backend, [last]))


class _Lookups:
    """Batches the small reads of one turn of the event loop into one job on a thread.

    With a job for each, a burst of new runs would start dozens of threads, and open a connection for each of those.
    """

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._batch: tuple[list[Callable[[], Any]], asyncio.Task[list[Any]]] | None = None

    async def read(self, read: Callable[[], T]) -> T:
        if self._batch is None:
            self._batch = [], asyncio.create_task(self._run_batch(), context=Context())
        reads, job = self._batch
        reads.append(read)
        index = len(reads) - 1
        outcome: T | Exception = (await shield(job))[index]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _run_batch(self) -> list[Any]:
        assert self._batch
        reads, self._batch = self._batch[0], None
        return await self._threads.run(lambda: list(map(_outcome_of, reads)))


def _outcome_of(read: Callable[[], T]) -> T | Exception:
    try:
        return read()
    except Exception as error:
        return error
