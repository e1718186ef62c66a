"""Small reads that are asked for in one turn of the event loop make one trip to a thread.

With a trip for each, a burst of new runs would start dozens of threads, and open a connection for each of those.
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
        self._gathering: tuple[list[Callable[[], Any]], asyncio.Task[list[Any]]] | None = None

    async def read(self, read: Callable[[], T]) -> T:
        if self._gathering is None:
            self._gathering = [], asyncio.create_task(self._make_trip(), context=Context())
        reads, trip = self._gathering
        reads.append(read)
        index = len(reads) - 1
        outcome: T | Exception = (await asyncio.shield(trip))[index]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _make_trip(self) -> list[Any]:
        assert self._gathering
        reads, self._gathering = self._gathering[0], None
        return await self._threads.run(lambda: list(map(_outcome_of, reads)))


def _outcome_of(read: Callable[[], T]) -> T | Exception:
    try:
        return read()
    except Exception as error:
        return error
