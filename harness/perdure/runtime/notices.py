"""Delivers the outbox's notices to `notify`. A notice is forgotten only after the call has returned."""

import asyncio
import contextvars
import hashlib
import inspect
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from perdure_checkpoint.errors import AlreadyAnswered, NotFound, StorageError
from perdure_checkpoint.journal import require_question
from perdure_checkpoint.storage import Backend, NoticeKind, NoticeRow
from perdure_graph.definition import is_async
from perdure_graph.engine import Engine
from perdure_graph.errors import summary
from perdure_graph.runs import Question, Run, question_from

log = logging.getLogger("perdure")

_AT_ONCE = 32
_POLL_SECONDS, _REST_SECONDS = 0.25, 0.02
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.25, 300


@dataclass(frozen=True)
class Notice:
    """Tells `notify` that a question was `asked` or has `expired`, or that a root run has `failed`.

    `run` is the root run as it stands now. `id` is the same each time that this notice is delivered.
    """

    id: str
    kind: NoticeKind
    run: Run[Any]
    question: Question | None


Notify: TypeAlias = Callable[[Notice], object]


def subscribe(backend: Backend, now: float) -> None:
    """Have every process keep notices from now on, whether or not it delivers them. It blocks."""
    if not backend.is_subscribed():
        backend.transact(backend.subscribe)
        backend.transact(partial(backend.add_earlier_notices, now))


class Notifier:
    """It has transactions of its own, so that no run's commit waits for one of them."""

    def __init__(self, engine: Engine, notify: Notify) -> None:
        self._engine, self._backend, self._notify = engine, engine.backend, notify
        self._wake = asyncio.Event()
        self._deliveries: set[asyncio.Task[None]] = set()
        self._is_closing = False
        engine.committer.listeners.add(self._wake.set)
        self._task = contextvars.Context().run(engine.spawn, self._serve())

    async def flush(self) -> None:
        """Deliver what is due, within the grace period. The rest is left for the next process."""
        self._is_closing = True
        self._wake.set()
        await asyncio.wait([self._task], timeout=self._engine.grace)

    async def _serve(self) -> None:
        while True:
            self._wake.clear()
            is_last_look = self._is_closing and not self._deliveries
            try:
                claimed = await self._claim()
            except StorageError as error:
                log.error("Notices wait until the database can be reached. %s", error)
                claimed = []
            if is_last_look and not claimed:
                return
            for run_id in dict.fromkeys(row.run_id for row in claimed):
                task = self._engine.spawn(self._deliver_in_order([row for row in claimed if row.run_id == run_id]))
                self._deliveries.add(task)
                task.add_done_callback(self._delivered)
            if len(claimed) < _AT_ONCE // 2 and not self._is_closing:
                await asyncio.sleep(_REST_SECONDS)  # or there would be a look for each commit of each run
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _POLL_SECONDS)

    def _delivered(self, task: asyncio.Task[None]) -> None:
        self._deliveries.discard(task)
        self._wake.set()

    async def _claim(self) -> list[NoticeRow]:
        engine, backend, room = self._engine, self._backend, _AT_ONCE - len(self._deliveries)
        if not room or not (due := await engine.threads.run(backend.due_notices, engine.clock(), time.time(), room)):
            return []
        await engine.ownership.renew()
        return await engine.threads.run(backend.transact, partial(backend.claim_notices, engine.ownership.token, due))

    async def _deliver_in_order(self, rows: list[NoticeRow]) -> None:
        for row in rows:
            settle = partial(self._backend.settle_notice, row, await self._deliver(row))
            while True:  # until then it stays in this process's name, and no other would take it
                with suppress(StorageError):
                    await self._engine.threads.run(self._backend.transact, settle)
                    break
                await asyncio.sleep(1)

    async def _deliver(self, row: NoticeRow) -> float | None:
        """When to try again, if it failed."""
        threads, notify = self._engine.threads, self._notify
        try:
            if notice := await threads.run(self._read, row):
                result = notify(notice) if is_async(notify) else await threads.run(notify, notice)
                if inspect.isawaitable(result):
                    await result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if isinstance(error, AlreadyAnswered) and row.question_id and row.question_id in str(error):
                return None  # `notify` came too late to answer it, as it would on every later try
            delay = min(_FIRST_RETRY_SECONDS * 2 ** min(row.tries, 20), _LAST_RETRY_SECONDS)
            log.warning("A notice about run %s will be sent again in %g seconds. %s", row.run_id, delay, summary(error))
            return time.time() + float(delay)
        return None

    def _read(self, row: NoticeRow) -> Notice | None:
        """None if its run has been deleted."""
        try:
            run = self._engine.catalog.listed(self._backend.brief_tree(self._engine.catalog.row(row.run_id).root_id))
        except NotFound:
            return None
        stored = self._backend.question(row.question_id) if row.question_id else None
        name = hashlib.blake2b(ascii((row.n, row.run_id, row.question_id, row.kind, row.at)).encode(), digest_size=10)
        return Notice(name.hexdigest(), row.kind, run, stored and question_from(require_question(stored)))
