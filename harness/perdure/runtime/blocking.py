"""The Runtime for blocking code. It has no logic of its own: each call crosses to an event loop on another thread."""

import asyncio
import concurrent.futures
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from perdure_checkpoint.errors import PerdureError
from perdure_checkpoint.opening import DatabaseChoice
from perdure_checkpoint.storage import Status
from perdure_checkpoint.system import call_soon, close_loop_locals
from perdure_graph import OWN_THREAD, Event, Graph, Interrupted, Limits, Question, Run

from ..store import Embeddings, Store
from .asynchronous import AsyncRuntime, OnBusy
from .time_travel import Checkpoint
from .upkeep import Problem

if TYPE_CHECKING:
    from perdure_session import History

S = TypeVar("S")
T = TypeVar("T")


class Runtime:
    """`AsyncRuntime`, blocking. Any number of threads may share one, and it works where an event loop already runs."""

    def __init__(
        self,
        workspace: str | os.PathLike[str],
        graphs: Iterable[Graph[Any]] = (),
        *,
        database: DatabaseChoice = None,
        deps: Any = None,
        types: Iterable[Any] = (),
        embeddings: Embeddings | None = None,
        clock: Callable[[], float] = time.time,
        grace: float = 5.0,
        max_crashes: int | None = 5,
    ) -> None:
        self._async = AsyncRuntime(
            workspace,
            graphs,
            database=database,
            deps=deps,
            types=types,
            embeddings=embeddings,
            clock=clock,
            grace=grace,
            max_crashes=max_crashes,
        )
        self._loop = asyncio.new_event_loop()
        self._calls: set[asyncio.Task[Any]] = set()
        self._crossing = threading.Lock()  # no call may be sent to a loop that is stopping
        self._closing = threading.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, name=OWN_THREAD, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        try:
            for graph in self._async._catalog.chosen().values():
                graph.check()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._closing:
            if not self._async._open.closed:
                self._call(self._async._open.stop())
                with self._crossing:
                    self._async._open.close()
                asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    @property
    def workspace(self) -> Path:
        return self._async.workspace

    @property
    def store(self) -> Store:
        return self._async._open.blocking_store

    @property
    def history(self) -> "History":
        """Session history and the run ledger, with all that has been committed. A run's session id is its run id."""
        return self._async._open.history()

    def run(
        self,
        graph: Graph[S],
        input: Any,
        *,
        thread: str | None = None,
        limits: Limits | None = None,
        on_busy: OnBusy = "reject",
    ) -> Run[S]:
        return self._call(self._async.run(graph, input, thread=thread, limits=limits, on_busy=on_busy))

    def stream(
        self,
        graph: Graph[Any],
        input: Any,
        *,
        thread: str | None = None,
        limits: Limits | None = None,
        on_busy: OnBusy = "reject",
    ) -> Iterator[Event]:
        return self._iterate(self._async._stream(graph, input, thread, limits, on_busy))

    def events(self, run_id: str, *, after: int = 0, through_waits: bool = False) -> Iterator[Event]:
        return self._iterate(self._async._events(run_id, after, through_waits))

    def submit(
        self,
        graph: Graph[S],
        input: Any,
        *,
        thread: str | None = None,
        limits: Limits | None = None,
        key: str | None = None,
    ) -> Run[S]:
        return self._call(self._async.submit(graph, input, thread=thread, limits=limits, key=key))

    def wait(self, run_id: str, timeout: float | None = None) -> Run[Any]:
        return self._call(self._async.wait(run_id, timeout))

    def work(self, concurrency: int = 32, *, until_idle: bool = False) -> None:
        self._call(self._async.work(concurrency, until_idle=until_idle))

    def recover(self, *, wait: float | None = None) -> list[Run[Any]]:
        return self._call(self._async.recover(wait=wait))

    def confirm_restore(self, run_id: str | None = None) -> int:
        return self._call(self._async.confirm_restore(run_id))

    def answer(self, question_id: str, value: Any, *, by: str | None = None, wait: float | None = None) -> Run[Any]:
        return self._call(self._async.answer(question_id, value, by=by, wait=wait))

    def signal(self, thread: str, name: str, value: Any = None, *, wait: float | None = None) -> Run[Any] | None:
        return self._call(self._async.signal(thread, name, value, wait=wait))

    def resume(
        self, run_id: str, *, limits: Limits | None = None, update: Any = None, wait: float | None = None
    ) -> Run[Any]:
        return self._call(self._async.resume(run_id, limits=limits, update=update, wait=wait))

    def cancel(self, run_id: str) -> Run[Any]:
        return self._call(self._async.cancel(run_id))

    def get(self, run_id: str) -> Run[Any]:
        return self._call(self._async.get(run_id))

    def runs(
        self,
        *,
        status: Status | None = None,
        thread: str | None = None,
        graph: str | None = None,
        children: bool = True,
        before: str | None = None,
        limit: int | None = None,
    ) -> list[Run[Any]]:
        return self._call(
            self._async.runs(status=status, thread=thread, graph=graph, children=children, before=before, limit=limit)
        )

    def questions(self, *, before: str | None = None, limit: int | None = None) -> list[Question]:
        return self._call(self._async.questions(before=before, limit=limit))

    def question(self, question_id: str) -> Question:
        return self._call(self._async.question(question_id))

    def checkpoints(self, thread: str) -> list[Checkpoint]:
        return self._call(self._async.checkpoints(thread))

    def fork(
        self, checkpoint_id: str, update: Any = None, thread: str | None = None, *, wait: float | None = None
    ) -> Run[Any]:
        return self._call(self._async.fork(checkpoint_id, update, thread, wait=wait))

    def prune(self, *, older_than: float | timedelta | datetime | None = None, keep_last: int | None = None) -> int:
        return self._call(self._async.prune(older_than=older_than, keep_last=keep_last))

    def delete_thread(self, thread: str) -> int:
        return self._call(self._async.delete_thread(thread))

    def backup(self, destination: str | os.PathLike[str]) -> Path:
        return self._call(self._async.backup(destination))

    def verify(self) -> list[Problem]:
        return self._call(self._async.verify())

    def rebuild_history(self) -> int:
        return self._call(self._async.rebuild_history())

    def check(self) -> list[Problem]:
        return self._call(self._async.check())

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        started: list[asyncio.Task[T]] = []

        def start() -> None:
            started.append(task := self._loop.create_task(work))
            self._calls.add(task)
            task.add_done_callback(finish)

        def finish(task: asyncio.Task[T]) -> None:
            self._calls.discard(task)
            if task.cancelled():
                outcome.set_exception(Interrupted("The Runtime closed during this call. Open a new one."))
            elif error := task.exception():
                outcome.set_exception(error)
            else:
                outcome.set_result(task.result())

        try:
            if threading.current_thread() is self._thread:
                raise PerdureError("An async node cannot call the blocking Runtime. Use ctx.run, or a plain node.")
            self._async._open.require_open()
            with self._crossing:
                self._async._open.require_open()
                self._loop.call_soon_threadsafe(start)
        except PerdureError:
            work.close()
            raise
        try:
            outcome.exception()
        except BaseException:  # Ctrl-C: stop gracefully. A second one ends the grace period.
            try:
                self._loop.call_soon_threadsafe(lambda: started[0].cancel())
                outcome.exception()
            except BaseException:
                call_soon(self._loop, lambda: started[0].cancel())
                raise
            raise
        return outcome.result()

    def _iterate(self, batches: AsyncGenerator[list[Event]]) -> Iterator[Event]:
        async def next_batch() -> list[Event] | None:
            return await anext(batches, None)

        try:
            while batch := self._call(next_batch()):
                yield from batch
        finally:
            with suppress(PerdureError):
                self._call(batches.aclose())

    async def _wind_down(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls, timeout=1)
        await close_loop_locals()
        # Also whatever nodes started and never awaited.
        if strays := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in strays:
                task.cancel()
            await asyncio.wait(strays, timeout=1)
        await self._loop.shutdown_asyncgens()


for _name, _method in vars(Runtime).items():
    if not _name.startswith("_") and callable(_method):
        _method.__doc__ = getattr(AsyncRuntime, _name).__doc__
