"""Chooses the next runs for a worker with caps, so that the values of a label take turns."""

import time
from collections import Counter
from collections.abc import Collection, Mapping

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import Backend, Label, RunRow, checked_labels, decode_labels


def checked_caps(per: object) -> dict[str, int]:
    if not isinstance(per, Mapping) or not all(type(cap) is int and cap >= 1 for cap in per.values()):
        raise InvalidInput(f'per gives labels a whole number from 1 up, as in {{"tenant": 2}}, not {per!r:.60}.')
    checked_labels(dict.fromkeys(per, "any"))
    return dict(per)


class Turns:
    """The values of the first label take turns in alphabetical order. The runs that lack it come after the last.

    It only proposes runs. The transaction that claims them counts again.
    """

    def __init__(self, backend: Backend, caps: dict[str, int]) -> None:
        self._backend, self.caps, self._name = backend, caps, next(iter(caps))
        self._last_value = ""
        self._next_scan = 0.0

    def choose(self, now: float, graphs: Mapping[str, int], skip: Collection[str], room: int) -> list[str]:
        """The ids of up to `room` runs. It blocks."""
        executing, chosen = self._backend.executing(), list[str]()
        unlabelled: list[RunRow] | None = None
        barren_rounds = 0  # since the last choice. The first may have begun part way.
        while len(chosen) < room and barren_rounds < 2:
            # A full value of the first label is jumped over. Leaving it out here would read all of its backlog.
            full = [label for label in executing if label[0] != self._name and self._is_full(label, executing)]
            found = self._backend.due_by_label(self._name, self._last_value, now, graphs, [*skip, *chosen], full, 1)
            if found:
                self._last_value = decode_labels(found[0].labels)[self._name]
            else:
                self._last_value, barren_rounds = "", barren_rounds + 1
                unlabelled = self._unlabelled(now, graphs, skip, full, room) if unlabelled is None else unlabelled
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

    def _unlabelled(
        self, now: float, graphs: Mapping[str, int], skip: Collection[str], full: list[Label], limit: int
    ) -> list[RunRow]:
        """No index lists these, so finding them reads past every backlog. That gets a tenth of the time at most."""
        if (began := time.monotonic()) < self._next_scan:
            return []
        found = self._backend.due_by_label(self._name, None, now, graphs, skip, full, limit)
        is_slow = (spent := time.monotonic() - began) > 0.002
        self._next_scan = began + 10 * spent * is_slow
        return found
