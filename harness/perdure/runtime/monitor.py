"""Reads the figures that an operator watches, and whether the database answers at all.

A read may hang for as long as the database is away, and its caller must not. So each is made on a thread, and the
caller gets a future to wait on for as long as it likes.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from perdure_checkpoint.errors import StorageError
from perdure_checkpoint.storage import Backend
from perdure_graph.engine import Catalog

from ..telemetry import Backlog, Tally
from .recorder import Recorder

T = TypeVar("T")


class Monitor:
    def __init__(
        self, database: str, backend: Backend, recorder: Recorder, catalog: Catalog, clock: Callable[[], float]
    ) -> None:
        self.database = database
        self._backend, self._recorder, self._catalog, self._clock = backend, recorder, catalog, clock
        self._graphs: set[str] = set()
        self._reads: dict[Callable[[], Any], Future[Any]] = {}
        self._lock = threading.Lock()

    def backlog(self) -> Future[Backlog]:
        return self._start(self._read_backlog)

    def history_lag(self) -> Future[float]:
        return self._start(self._read_history_lag)

    def ping(self) -> Future[None]:
        return self._start(self._backend.ping)

    def _start(self, read: Callable[[], T]) -> Future[T]:
        """Callers share a read that is under way, so that an outage holds one thread however often they ask."""
        with self._lock:
            future = self._reads.get(read)
            if future is None or future.done():
                future = self._reads[read] = Future()
                future.set_running_or_notify_cancel()  # so that one caller cannot cancel it for the others
                try:
                    threading.Thread(target=partial(_settle, future, read), name="perdure-monitor", daemon=True).start()
                except RuntimeError as error:  # as when the interpreter is exiting
                    future.set_exception(StorageError(f"The database was not read: {error}."))
            return future

    def _read_backlog(self) -> Backlog:
        queue, questions = self._backend.count_queued(self._clock()), self._backend.count_questions(self._clock())
        # A graph with nothing waiting reports zero. Otherwise backends would go on showing its last figure.
        self._graphs.update(self._catalog.graphs.copy(), (graph for graph, _, _ in (*queue, *questions)))
        return Backlog(self._tallies(queue), self._tallies(questions))

    def _tallies(self, rows: Iterable[tuple[str, int, float | None]]) -> dict[str, Tally]:
        found = {graph: Tally(number, self._age(since)) for graph, number, since in rows}
        return dict.fromkeys(self._graphs, Tally()) | found

    def _read_history_lag(self) -> float:
        return self._age(self._backend.first_record_time(self._recorder.copied_offset()))

    def _age(self, since: float | None) -> float:
        return 0.0 if since is None else max(0.0, float(self._clock() - since))  # another machine's clock may be ahead


def _settle(future: Future[T], read: Callable[[], T]) -> None:
    try:
        future.set_result(read())
    except BaseException as error:
        future.set_exception(error)
