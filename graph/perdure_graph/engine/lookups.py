"""Batches the small reads of one turn of the event loop into one job on a thread.

With a job for each, a burst of new runs would start dozens of threads, and open a connection for each of those.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any, TypeVar

from perdure_checkpoint.system import Threads

T = TypeVar("T")


class Lookups:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._batch: tuple[list[Callable[[], Any]], asyncio.Task[list[Any]]] | None = None

    async def read(self, read: Callable[[], T]) -> T:
        if self._batch is None:
            self._batch = [], asyncio.create_task(self._run_batch(), context=Context())
        reads, job = self._batch
        reads.append(read)
        index = len(reads) - 1
        outcome: T | Exception = (await asyncio.shield(job))[index]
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
