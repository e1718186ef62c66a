"""From a stored journal to a `Progress`, and from that to the state that a caller sees."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from perdure_checkpoint.codec import Codec, Json, Misfit, find_unknown
from perdure_checkpoint.journal import Position, Reading, open_mail
from perdure_checkpoint.storage import Backend, Mail, Record, RunRow

from ..definition.limits import Limits
from ..definition.plan import Plan
from ..progress.fold import Progress
from ..progress.snapshots import fold, restore
from ..progress.views import merge
from ..state.schema import Values


class Loaded(NamedTuple):
    progress: Progress
    position: Position
    suspect: bool = False  # some stored value may be of a class that this code cannot rebuild


class RecentThreads:
    """Threads whose last run completed here, so that a turn in a long conversation does not load all of it again."""

    _MOST, _MOST_BYTES = 128, 64 * 1024 * 1024

    def __init__(self) -> None:
        self._kept: dict[str, Loaded] = {}
        self._weight = 0

    def keep(self, thread: str, loaded: Loaded) -> None:
        self._pop(thread)
        self._kept[thread] = loaded
        self._weight += loaded.position.weight
        while len(self._kept) > self._MOST or (self._weight > self._MOST_BYTES and len(self._kept) > 1):
            self._pop(next(iter(self._kept)))

    def _pop(self, thread: str) -> Loaded | None:
        if loaded := self._kept.pop(thread, None):
            self._weight -= loaded.position.weight
        return loaded

    def take(self, last: RunRow, codec: Codec) -> Loaded | None:
        """The thread, unless another process has added to it or its graph has changed."""
        loaded = self._pop(last.thread)
        return loaded if loaded and loaded.position.digest == last.digest and loaded.progress.codec is codec else None


def replay(reading: Reading, progress: Progress) -> Iterator[Record]:
    """Bring `progress` along a journal, pausing after each record."""
    if (snapshot := reading.snapshot()) is not None:
        restore(progress, snapshot)
    for record, data in reading.records():
        fold(progress, data)
        yield record


def load(backend: Backend, run_id: str, codec: Codec) -> Loaded | None:
    """A thread as one run left it, or None if that has been pruned."""
    reading, progress, unknowns = Reading(backend, run_id), Progress(codec), codec.unknowns
    if reading.pruned:
        return None
    for _record in replay(reading, progress):
        pass
    for view in progress.views():
        _ = view.values
    return Loaded(progress, reading.position, codec.unknowns != unknowns)


def as_record(row: RunRow, mail: Mail) -> Json:
    task, _, key = mail.address.partition("/")
    payload = open_mail(row, mail)
    fields = payload if mail.kind in ("answer", "late", "record") else {"value": payload}
    return {"k": mail.kind, "task": int(task), "key": key, **fields}


def merged_values(progress: Progress, plan: Plan | None) -> Values:
    """Every branch's committed updates together, as well as they go together."""
    view, deltas = merge(progress.branches())
    if deltas and plan and plan.shape.fields == progress.shape.fields:
        with suppress(Exception):  # a reducer that raises has failed the run, whose state must still be shown
            return view.patched(plan.schema.rejoin(progress.codec, view.values, deltas, check=False)).values
    return view.values


class StateAt:
    """Values from a journal, thawed on demand into the state's class if the code for it is here and fits."""

    def __init__(
        self,
        values: Values | None,
        codec: Codec,
        plan: Plan | None,
        output: str | None = None,
        limits: Limits | None = None,
        failure_types: Sequence[str] = (),
        traceback: str | None = None,
    ) -> None:
        self._values, self._codec, self._plan, self._output = values, codec, plan, output
        self.limits, self.failure_types, self.traceback = limits, failure_types, traceback

    def state(self) -> Any:
        if self._values is None:
            return None
        before = self._codec.unknowns
        values = {name: self._codec.thaw(value) for name, value in self._values.items()}
        if self._plan and (self._codec.unknowns == before or not find_unknown(self._values)):
            with suppress(Misfit):
                return self._plan.schema.instance(values)
        return values

    def output(self) -> Any:
        return self._codec.thaw(self._values.get(self._output)) if self._values and self._output else None
