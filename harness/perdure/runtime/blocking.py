"""The Runtime for blocking code. It has no logic of its own: each call crosses to an event loop on another thread."""

import asyncio
import concurrent.futures
import os
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from perdure_checkpoint.errors import PerdureError
from perdure_checkpoint.system import blocking, call_soon, close_loop_locals
from perdure_graph.definition import Graph
from perdure_graph.engine import OWN_THREAD, RunInfo
from perdure_graph.errors import Interrupted
from perdure_graph.progress import Event

from ..store import Embeddings, Store
from .asynchronous import AsyncRuntime
from .notices import Notice
from .streams import EventStream

if TYPE_CHECKING:
    from perdure_session import History

P = ParamSpec("P")
T = TypeVar("T")


def _iterating(
    method: Callable[Concatenate[AsyncRuntime, P], AsyncIterator[Event]],
) -> Callable[Concatenate["Runtime", P], Iterator[Event]]:
    @wraps(method)
    def call(self: "Runtime", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Event]:
        return self._iterate(cast(EventStream, method(self._async, *args, **kwargs)).batches)

    return call


class Runtime:
    """`AsyncRuntime`, blocking. Any number of threads may share one, and it works where an event loop already runs."""

    def __init__(
        self,
        workspace: str | os.PathLike[str] | None = None,
        graphs: Iterable[Graph[Any]] = (),
        *,
        database: str | None = None,
        deps: Any = None,
        deps_for: Callable[[RunInfo], Any] | None = None,
        notify: Callable[[Notice], object] | None = None,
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
            deps_for=deps_for,
            notify=notify,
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
        if notify:
            self._call(self._async._start_notifying())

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
        """Start nothing more, give running steps the grace period, and leave their runs for `recover`."""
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

    run = blocking(AsyncRuntime.run)
    stream = _iterating(AsyncRuntime.stream)
    events = _iterating(AsyncRuntime.events)
    submit = blocking(AsyncRuntime.submit)
    schedule = blocking(AsyncRuntime.schedule)
    schedules = blocking(AsyncRuntime.schedules)
    unschedule = blocking(AsyncRuntime.unschedule)
    wait = blocking(AsyncRuntime.wait)
    work = blocking(AsyncRuntime.work)
    recover = blocking(AsyncRuntime.recover)
    confirm_restore = blocking(AsyncRuntime.confirm_restore)
    answer = blocking(AsyncRuntime.answer)
    signal = blocking(AsyncRuntime.signal)
    resume = blocking(AsyncRuntime.resume)
    cancel = blocking(AsyncRuntime.cancel)
    get = blocking(AsyncRuntime.get)
    runs = blocking(AsyncRuntime.runs)
    questions = blocking(AsyncRuntime.questions)
    count_questions = blocking(AsyncRuntime.count_questions)
    question = blocking(AsyncRuntime.question)
    checkpoints = blocking(AsyncRuntime.checkpoints)
    to_networkx = blocking(AsyncRuntime.to_networkx)
    model_calls = blocking(AsyncRuntime.model_calls)
    fork = blocking(AsyncRuntime.fork)
    seed = blocking(AsyncRuntime.seed)
    prune = blocking(AsyncRuntime.prune)
    delete_thread = blocking(AsyncRuntime.delete_thread)
    erase = blocking(AsyncRuntime.erase)
    backup = blocking(AsyncRuntime.backup)
    verify = blocking(AsyncRuntime.verify)
    rebuild_history = blocking(AsyncRuntime.rebuild_history)
    check = blocking(AsyncRuntime.check)

    def _bridge(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call(getattr(self._async, name)(*args, **kwargs))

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
                raise PerdureError(
                    "An async node or hook cannot call the blocking Runtime. Use ctx.run, or a plain function."
                )
            self._async._open.require_open()
            with self._crossing:
                self._async._open.require_open()
                self._loop.call_soon_threadsafe(start)
        except PerdureError:
            work.close()
            raise
        try:
            _wait_for(outcome)
        except BaseException:  # Ctrl-C: stop gracefully. A second one ends the grace period.
            try:
                self._loop.call_soon_threadsafe(lambda: started[0].cancel())
                _wait_for(outcome)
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


def _wait_for(outcome: concurrent.futures.Future[Any]) -> None:
    """In short spells, since a signal that comes just before a wait, or to another thread, does not end that wait."""
    while not outcome.done():
        with suppress(TimeoutError):
            outcome.exception(timeout=0.25)
