"""Chooses the next runs for a worker with caps, so that the values of a label take turns."""

import math
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import Backend, Label, RunRow, Wanted, checked_labels, decode_labels

_SLOW_SECONDS = 0.002
_LONGEST_REST = 0.4  # where it would keep a tenant's first run waiting
_VALUES_AT_ONCE = 32


def checked_caps(per: object) -> dict[str, int]:
    if not isinstance(per, Mapping) or not all(type(cap) is int and cap >= 1 for cap in per.values()):
        raise InvalidInput(f'per gives labels a whole number from 1 up, as in {{"tenant": 2}}, not {per!r:.60}.')
    checked_labels(dict.fromkeys(per, "any"))
    return dict(per)


class _Rest:
    """Follows a slow query with a pause, so that it takes about a tenth of a worker's time."""

    def __init__(self, longest: float = math.inf) -> None:
        self._until, self._longest = 0.0, longest

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._until

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        if (spent := time.monotonic() - began) > _SLOW_SECONDS:
            self._until = began + spent + min(9 * spent, self._longest + spent)


class Turns:
    """The values of the first label take turns in alphabetical order. The runs that lack it come after the last.

    It only proposes runs. The transaction that claims them counts again.
    """

    def __init__(self, backend: Backend, caps: dict[str, int]) -> None:
        self._backend, self.caps, self._name = backend, caps, next(iter(caps))
        self._values: list[str] = []  # those that had due runs when they were last listed, in order
        self._last_value = ""
        self._after_listing, self._after_unlabelled = _Rest(_LONGEST_REST), _Rest()
        self._blocked: dict[str, tuple[set[Label], _Rest]] = {}  # values whose backlog was all under other, full caps

    def choose(self, now: float, graphs: Mapping[str, int], skip: Collection[str], room: int) -> list[str]:
        """The ids of up to `room` runs. It blocks."""
        executing, wanted = self._backend.executing(), Wanted(now, graphs, skip, ())
        if not self._after_listing.is_over:
            chosen = self._take_turns(wanted, executing, room)
            if chosen or any(self._is_full(label, executing) for label in executing):
                return chosen
        with self._after_listing.timing():
            self._values = sorted(self._backend.values_due(self._name, now))
        self._blocked = {value: why for value, why in self._blocked.items() if not why[1].is_over}
        return self._take_turns(wanted, executing, room)

    def _take_turns(self, wanted: Wanted, executing: Counter[Label], room: int) -> list[str]:
        skip, chosen = wanted.skip, list[str]()
        unlabelled: list[RunRow] | None = None
        barren_rounds = 0  # since the last choice. The first may have begun part way.
        while len(chosen) < room and barren_rounds < 2:
            full = {label for label in executing if label[0] != self._name and self._is_full(label, executing)}
            wanted = wanted._replace(skip=[*skip, *chosen], without=full)
            if values := list(islice(self._next_values(executing, full), min(room - len(chosen), _VALUES_AT_ONCE))):
                self._last_value, found = values[-1], self._first_runs(values, wanted)
            else:
                self._last_value, barren_rounds = "", barren_rounds + 1
                unlabelled = self._unlabelled(wanted, room) if unlabelled is None else unlabelled
                found, unlabelled = unlabelled[:1], unlabelled[1:]
            for run in found:
                labels = decode_labels(run.labels).items()
                if not any(self._is_full(label, executing) for label in labels):
                    executing.update(iter(labels))
                    chosen.append(run.id)
                    barren_rounds = 0
        return chosen

    def _is_full(self, label: Label, executing: Counter[Label]) -> bool:
        return label[0] in self.caps and executing[label] >= self.caps[label[0]]

    def _next_values(self, executing: Counter[Label], full: set[Label]) -> Iterator[str]:
        for value in self._values[bisect_right(self._values, self._last_value) :]:
            why = self._blocked.get(value)
            is_blocked = why and why[0] <= full and not why[1].is_over
            if not is_blocked and not self._is_full((self._name, value), executing):
                yield value

    def _first_runs(self, values: list[str], wanted: Wanted) -> list[RunRow]:
        """One for each value that has any, in order. The others are noted, so as not to be asked for at once again."""
        first = self._first_by_value(values, wanted._replace(without=()))
        for value in set(values) - first.keys():
            self._values.remove(value)
        # Leaving out the full labels is dear, and is needed only where a first run has one.
        full = set(wanted.without)
        if behind := [value for value, run in first.items() if not full.isdisjoint(decode_labels(run.labels).items())]:
            with (rest := _Rest(_LONGEST_REST)).timing():
                others = self._first_by_value(behind, wanted)
            self._blocked |= {value: (full, rest) for value in behind if value not in others}
            first = {value: run for value, run in first.items() if value not in behind} | others
        return [first[value] for value in values if value in first]

    def _first_by_value(self, values: list[str], wanted: Wanted) -> dict[str, RunRow]:
        runs = self._backend.first_due(self._name, values, wanted)
        return {decode_labels(run.labels)[self._name]: run for run in runs}

    def _unlabelled(self, wanted: Wanted, limit: int) -> list[RunRow]:
        if not self._after_unlabelled.is_over:
            return []
        with self._after_unlabelled.timing():
            return self._backend.due_without(self._name, wanted, limit)
