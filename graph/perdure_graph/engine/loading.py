"""From a stored journal to a `Progress`, and from that to the state that a caller sees."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from perdure_checkpoint.codec import Codec, Json, Misfit, find_unknown, from_payload
from perdure_checkpoint.errors import NewerFormat
from perdure_checkpoint.journal import Following, Position, Reading, damaged, open_mail, require_row, require_status
from perdure_checkpoint.storage import Backend, Mail, RecordRow, RunRow, Status

from ..definition import Plan
from ..progress import Progress, fold, merge, records, restore, task_at
from ..runs import Limits
from ..state import Values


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


def read_records(reading: Reading) -> Iterator[tuple[RecordRow, records.Record]]:
    """A journal's records after its snapshot, and at their end a check of the run's status against the last."""
    last = None
    for row in reading.records():
        yield row, (last := _decoded(reading.run, row))
    if last is None and (unchecked := reading.last_record()):
        with suppress(ValueError):
            last = records.decode(unchecked.body or b"", reading.run.thread)
    if last:
        require_status(reading.run, status_after(last))


def status_after(record: records.Record) -> Status:
    return record.status if isinstance(record, records.Status) else "running"


def read_snapshot(reading: Reading) -> Json:
    """None if the journal is read from its beginning."""
    snapshot = reading.snapshot and from_payload(reading.snapshot)
    if snapshot:
        records.require_format(snapshot.get("format", 1), reading.run.thread)
    return snapshot


def replay(reading: Reading, progress: Progress) -> Iterator[tuple[RecordRow, records.Record]]:
    """Bring `progress` along a journal, pausing after each record."""
    if snapshot := read_snapshot(reading):
        restore(progress, snapshot)
    for row, record in read_records(reading):
        fold(progress, record)
        yield row, record


def replay_run(backend: Backend, run_id: str, progress: Progress) -> Iterator[tuple[RecordRow, records.Record]]:
    """As `replay`, from where one run began, and yielding only its own records."""
    first = next(iter(backend.follow(0, 1, run_id)), None)
    # Once a run's beginning is pruned, the first record of its tree may be a child's.
    reading = Reading(backend, run_id, snapshot_at=first.seq - 1 if first and first.run_id == run_id else 0)
    if reading.run.head and not reading.pruned:
        yield from (each for each in replay(reading, progress) if each[0].run_id == run_id)


class Follower:
    """Reads the records of a run and its descendants, in the order of their commits. It blocks."""

    def __init__(self, backend: Backend, run_id: str, after: int = 0) -> None:
        self._backend, self._run_id, self._offset = backend, run_id, after
        self._chain = Following(backend, midway=after > 0)

    def __iter__(self) -> Iterator[tuple[RecordRow, records.Record]]:
        while page := self.next_page(1000):
            yield from page

    def next_page(self, limit: int) -> list[tuple[RecordRow, records.Record]]:
        rows = self._backend.follow(self._offset, limit, self._run_id)
        self._chain.check(rows)
        self._offset = rows[-1].offset if rows else self._offset
        return [(row, self._decoded(row)) for row in rows]

    def _decoded(self, row: RecordRow) -> records.Record:
        try:
            return records.decode(row.body or b"", "")
        except (ValueError, NewerFormat):  # once more, to raise an error that names the thread and the damage
            return _decoded(self._chain.confirm(row), row)


def _decoded(run: RunRow, row: RecordRow) -> records.Record:
    try:
        return records.decode(row.body or b"", run.thread)
    except ValueError as error:
        raise damaged(run, row.seq, f"a record cannot be read ({error})") from error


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


def as_record(run: RunRow, mail: Mail) -> records.CallRecord:
    payload, key = open_mail(run, mail), mail.address.partition("/")[2]
    record: Any
    match mail.kind:
        case "signal":
            record = records.Signal(from_payload(payload))
        case "wake":
            record = records.Wake(None)
        case "answer":
            record = records.decode_as(records.Answer, payload, run.thread)
        case "late":
            record = records.decode_as(records.Late, payload, run.thread)
        case _:
            record = records.decode(payload, run.thread)
    record.task, record.key = task_at(mail.address), key
    return cast(records.CallRecord, record)


def read_request(run: RunRow, mail: Sequence[Mail]) -> records.Request:
    """What a queued run was submitted with."""
    require_row(run)
    if not mail:
        raise damaged(run, 1, f"the input that run {run.id} was queued with is missing")
    return records.decode_as(records.Request, open_mail(run, mail[0]), run.thread)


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
        context: Json = None,
        undoing: bool = False,
    ) -> None:
        self._values, self._codec, self._plan, self._output = values, codec, plan, output
        self.undoing = undoing
        self.limits, self.failure_types, self.traceback, self.context = limits, failure_types, traceback, context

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
