"""Counts what happens to runs in this process, and reads gauges from the database when they are collected.

The numbers of runs and questions are gauges and not up-down counters. Every process reports the same figure, so they
must not be added up, which is what backends do with counters.
"""

from collections.abc import Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, ClassVar, TypeVar

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from perdure_checkpoint.errors import StorageError
from perdure_checkpoint.storage import RunRow
from perdure_graph.progress import Progress

from .conventions import failure_type
from .faults import harmless, log
from .providers import behind_proxy
from .sources import Tally, open_sources

T = TypeVar("T")

_READ_SECONDS = 3
_GRAPH = "perdure.graph.name"
_GAUGES = {
    "perdure.queue.depth": ("{run}", "Runs that wait for a worker or for their turn, in the whole database."),
    "perdure.queue.age": ("s", "Age of the oldest run that a worker could take now, in the whole database."),
    "perdure.question.count": ("{question}", "Open questions, in the whole database."),
    "perdure.question.age": ("s", "Age of the oldest open question, in the whole database."),
    "perdure.history.lag": ("s", "Age of the first record of the journal that history does not have yet."),
}


class Metrics:
    # A provider keeps the first callbacks that it is given, for good. They report while it is the one in use.
    provider_in_use: ClassVar[MeterProvider | None] = None

    def __init__(self, provider: MeterProvider) -> None:
        self._provider, meter = provider, provider.get_meter("perdure")
        self._failures = meter.create_counter("perdure.run.failures", "{failure}", "Runs that failed in this process.")
        self._takeovers = meter.create_counter(
            "perdure.run.takeovers", "{takeover}", "Runs that this process took over from a dead owner."
        )
        self._unreported: dict[str, list[Observation]] = {}
        for name, (unit, description) in _GAUGES.items():
            meter.create_observable_gauge(name, [partial(self._observe, name)], unit, description)

    @harmless
    def count_failure(self, row: RunRow, cause: BaseException | None, progress: Progress | None) -> None:
        self._failures.add(1, {_GRAPH: row.graph, "error.type": failure_type(cause, progress)})

    @harmless
    def count_takeover(self, row: RunRow) -> None:
        self._takeovers.add(1, {_GRAPH: row.graph})

    def _observe(self, name: str, options: CallbackOptions) -> list[Observation]:
        """One reading serves all the gauges. A gauge that has had its part is being asked by a new collection."""
        if not self.provider_in_use or behind_proxy(self.provider_in_use) is not behind_proxy(self._provider):
            return []
        if name not in self._unreported:
            self._unreported = _read_gauges(min(_READ_SECONDS, options.timeout_millis / 2000))
        return self._unreported.pop(name, [])


def _read_gauges(seconds: float) -> dict[str, list[Observation]]:
    sources = open_sources()
    reading_backlogs = [source.backlog() for source in {source.database: source for source in sources}.values()]
    reading_lags = [source.history_lag() for source in sources]
    reads: list[Future[Any]] = [*reading_backlogs, *reading_lags]
    wait(reads, seconds)
    backlogs, lags = _results(reading_backlogs), _results(reading_lags)
    depth, queue_age = _by_graph(backlog.queue for backlog in backlogs)
    questions, question_age = _by_graph(backlog.questions for backlog in backlogs)
    lag = [Observation(max(lags))] if lags else []
    return dict(zip(_GAUGES, (depth, queue_age, questions, question_age, lag), strict=True))


def _results(reads: list[Future[T]]) -> list[T]:
    """All of them or none, since a total that leaves out a database would look like good news."""
    results = [result for read in reads if (result := _result(read)) is not None]
    return results if len(results) == len(reads) else []


@harmless
def _result(read: Future[T]) -> T | None:
    try:
        return read.result(0)
    except (StorageError, TimeoutError) as error:  # an outage is reported by the database's own code
        log.debug("Some gauges were left out of this collection. %r", error)
        return None


def _by_graph(databases: Iterable[dict[str, Tally]]) -> tuple[list[Observation], list[Observation]]:
    """The numbers, and the greatest ages."""
    totals: dict[str, Tally] = {}
    for tallies in databases:
        for graph, tally in tallies.items():
            total = totals.get(graph, Tally())
            totals[graph] = Tally(total.number + tally.number, max(total.age, tally.age))
    return (
        [Observation(total.number, {_GRAPH: graph}) for graph, total in totals.items()],
        [Observation(total.age, {_GRAPH: graph}) for graph, total in totals.items()],
    )
