"""The open Runtimes that gauges are read from. Each is listed even while telemetry is off, since that may change."""

import weakref
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from perdure_checkpoint.system import in_forked_child


class Tally(NamedTuple):
    """How many of something are waiting, and for how many seconds the oldest has."""

    number: int = 0
    age: float = 0.0


class Backlog(NamedTuple):
    """What waits for a worker, and what waits for a person, by graph."""

    queue: dict[str, Tally]
    questions: dict[str, Tally]


class Source(Protocol):
    """Its methods start a read, and neither block nor raise."""

    database: str  # the same for Runtimes that share one

    def backlog(self) -> Future[Backlog]: ...

    def history_lag(self) -> Future[float]: ...


def add_source(source: Source) -> None:
    _sources[id(source)] = source


def remove_source(source: Source) -> None:
    _sources.pop(id(source), None)


def open_sources() -> list[Source]:
    # Unlike iteration, `valuerefs` is safe while another thread opens a Runtime.
    return [source for reference in _sources.valuerefs() if (source := reference())]


_sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
in_forked_child(_sources.clear)
