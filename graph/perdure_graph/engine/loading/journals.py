"""From a stored journal to a `Progress`, and from mail to records."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from perdure_checkpoint.codec import Codec, Json, from_payload
from perdure_checkpoint.errors import NewerFormat
from perdure_checkpoint.journal import Following, Position, Reading, damaged, open_mail, require_row, require_status
from perdure_checkpoint.storage import Backend, Mail, RecordRow, RunRow, Status, checksum

from ...progress import Progress, fold, records, restore, task_at


class Loaded(NamedTuple):
    progress: Progress
    position: Position
    suspect: bool = False  # some stored value may be of a class that this code cannot rebuild


def read_records(reading: Reading) -> Iterator[tuple[RecordRow, records.Record]]:
    """A journal's records after its snapshot, and at their end a check of the run's status against the last."""
    last = None
    for row in reading.records():
        yield row, (last := decoded(reading.run, row))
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
    first = (row := backend.run(run_id)) and backend.first_record(require_row(row))
    reading = Reading(backend, run_id, snapshot_at=first.seq - 1 if first else 0)
    if reading.run.head and not reading.pruned:
        yield from (each for each in replay(reading, progress) if each[0].run_id == run_id)


def start_of(backend: Backend, run: RunRow) -> tuple[int, bytes]:
    """The position and checksum from which a run's own records go on."""
    before = None if run.thread == run.id else backend.started_before(run)
    return (before.head, before.digest) if before else Position.start(run.thread)[:2]


class _Joining(Following):
    """Checks the first record that it sees of a run against the stored one before it, and not the whole journal."""

    def __init__(self, backend: Backend, *, midway: bool) -> None:
        super().__init__(backend, midway=midway)
        self._source, self._joins_midway, self._seen = backend, midway, set[str]()

    def confirm(self, record: RecordRow) -> RunRow:
        if self._joins_midway and record.run_id not in self._seen:
            self._seen.add(record.run_id)
            if (run := self._source.run(record.run_id)) and self._follows_on(require_row(run), record):
                return run
        return super().confirm(record)

    def _follows_on(self, run: RunRow, record: RecordRow) -> bool:
        before = self._source.last_records(run._replace(head=record.seq - 1), 1, longest=0)
        seq, digest = (before[0].seq, before[0].digest) if before else start_of(self._source, run)
        return seq == record.seq - 1 and record.digest == checksum(digest, record.body or b"")


class Follower:
    """Reads the records of a run and its descendants, in the order of their commits. It blocks."""

    def __init__(self, backend: Backend, run_id: str, after: int = 0) -> None:
        self._backend, self._run_id, self._offset = backend, run_id, after
        self._chain = _Joining(backend, midway=after > 0)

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
            return decoded(self._chain.confirm(row), row)


def decoded(run: RunRow, row: RecordRow) -> records.Record:
    try:
        return records.decode(row.body or b"", run.thread)
    except ValueError as error:
        raise damaged(run, row.seq, f"a record cannot be read ({error})") from error


def load(backend: Backend, run_id: str, codec: Codec, head: int | None = None) -> Loaded | None:
    """A thread as one run left it, or as it was when that run had this `head`. None if that has been pruned."""
    reading, progress, unknowns = Reading(backend, run_id, head), Progress(codec), codec.unknowns
    stop = head if head and head < reading.run.head else None
    if reading.pruned or (stop and reading.position.seq > stop):
        return None
    if reading.position.seq == stop:
        restore(progress, read_snapshot(reading))
    else:
        for row, _record in replay(reading, progress):
            if row.seq == stop:
                break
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
