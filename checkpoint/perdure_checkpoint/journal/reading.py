"""Reads back a journal and the rows around it, and believes nothing that a checksum or the journal does not confirm."""

import logging
from collections.abc import Iterable, Iterator
from typing import get_args

from ..errors import CorruptJournal
from ..storage import (
    Backend,
    Mail,
    QuestionRow,
    RecordRow,
    RunRow,
    Snapshot,
    Status,
    Stored,
    checksum,
    identity_checksum,
    mail_is_intact,
    question_checksum,
    usage_checksum,
)
from .writer import Position, snapshot_checksum

log = logging.getLogger("perdure")

_STATUSES = get_args(Status)
_TIMES = (-62135500000, 253402200000)  # the years 1 to 9999
# What a run's last record may say when its row has each status. A row turns "running" before the record that says so,
# and a failed run that others have followed is cancelled with no record.
_LAST_RECORD_MAY_SAY = {
    "running": ("running", "waiting", "failed"),
    "cancelled": ("cancelled", "failed"),
    "pending": (),
}


class Reading:
    """A thread's journal up to the end of one run: a snapshot to start from, if there is one, then records.

    `position` is that of the last record yielded. A damaged snapshot is passed over for an earlier one.
    """

    def __init__(self, backend: Backend, run_id: str, snapshot_at: int | None = None) -> None:
        stored = backend.read(run_id, snapshot_at)
        require_row(stored.run)
        while (snapshot := stored.snapshot) and not (is_intact(snapshot) and (snapshot.base or _leads_on(stored))):
            if snapshot.base:
                raise damaged(stored.run, snapshot.seq, "the snapshot that replaced its pruned records was altered")
            log.warning("Thread %r has a damaged snapshot at %s; using its journal.", stored.run.thread, snapshot.seq)
            stored = backend.read(run_id, int(snapshot.seq) - 1)
        self._backend, self._stored = backend, stored
        self.run = stored.run
        self.position = Position.of(stored.snapshot) if stored.snapshot else Position.start(stored.run.thread)

    @property
    def pruned(self) -> bool:
        """Whether the whole run lies before what the thread still has."""
        snapshot = self._stored.snapshot
        return snapshot is not None and snapshot.seq > self.run.head

    @property
    def snapshot(self) -> bytes | None:
        return self._stored.snapshot.body if self._stored.snapshot else None

    def records(self) -> Iterator[RecordRow]:
        seq, digest, weight, weigh_at = self.position
        for record in self._stored.records:
            seq, digest, weight = seq + 1, checksum(digest, record.body or b""), weight + len(record.body or b"")
            if record.seq != seq:
                raise damaged(self.run, seq, "a record is missing or out of order")
            if record.digest != digest:
                raise damaged(self.run, seq, "a record was altered")
            self.position = Position(seq, digest, weight, weigh_at)
            yield record
        if (seq, digest) != (self.run.head, self.run.digest):
            raise damaged(self.run, seq + 1, f"it should end at {self.run.head}, and its last records are missing")

    def last_record(self) -> RecordRow | None:
        """Unchecked, and read apart. It is for when a snapshot at the very end has made it needless to read any."""
        earlier = self._backend.read(self.run.id, self.run.head - 1).records
        return next((record for record in earlier if record.seq == self.run.head), None)


class Following:
    """Checks records that are read as they come, each against the one before it in its run."""

    def __init__(self, backend: Backend, *, midway: bool) -> None:
        self._backend, self._midway = backend, midway
        self._last: dict[str, tuple[int, bytes]] = {}

    def check(self, records: Iterable[RecordRow]) -> None:
        for record in records:
            seq, digest = self._last.get(record.run_id, (None, b""))
            follows = seq == record.seq - 1 and record.digest == checksum(digest, record.body or b"")
            # A run's first record has nothing in it to act on, which the first one of a reader that is midway may.
            if not follows and (seq or self._midway):
                self.confirm(record)
            self._last[record.run_id] = record.seq, record.digest

    def confirm(self, record: RecordRow) -> RunRow:
        """Check one record against its thread's journal, and return its run."""
        reading = Reading(self._backend, record.run_id, record.seq - 1)
        for stored in () if reading.pruned else reading.records():
            if stored.seq >= record.seq:
                break
        return reading.run


def is_intact(snapshot: Snapshot) -> bool:
    return snapshot.checksum == snapshot_checksum(snapshot.seq, snapshot.digest or b"", snapshot.body or b"")


def is_time(value: object) -> bool:
    return isinstance(value, int | float) and _TIMES[0] < value < _TIMES[1]


def require_row(run: RunRow) -> RunRow:
    if run.checksum != identity_checksum(run):
        what = "its id, thread, graph or parent"
    elif run.usage_checksum != usage_checksum(run.id, run.usage):
        what = "its usage"
    elif run.status not in _STATUSES:
        what = "its status"
    elif not isinstance(run.head, int) or run.head < 0 or bool(run.head) != bool(run.digest):
        what = "the place where its journal ends"
    elif not all(is_time(time) for time in (run.created_at, run.updated_at, run.wake_at or 0)):
        what = "one of its times"
    else:
        return run
    raise _damaged(run, f"in the row of run {run.id}", f"{what} was altered")


def require_status(run: RunRow, said: Status) -> None:
    """Check a run's row against the status that its last record leaves it in."""
    if said not in _LAST_RECORD_MAY_SAY.get(run.status, (run.status,)):
        raise _damaged(run, f"in the row of run {run.id}", f"it says {run.status}, and the journal says {said}")


def open_mail(run: RunRow, mail: Mail) -> bytes:
    if not mail_is_intact(run.id, mail):
        raise damaged(run, run.head + 1, f"the {mail.kind} on its way to run {run.id} was altered")
    return mail.payload


def require_question(question: QuestionRow) -> QuestionRow:
    closed = {"open": False, "withdrawn": False, "answered": True}.get(question.status)
    sound = closed == (question.answer is not None) and is_time(question.created_at)
    if not sound or question.checksum != question_checksum(question):
        raise CorruptJournal(
            f"Question {question.id} of run {question.run_id} was altered, so it is neither shown nor answered. "
            "Restore the workspace from a backup, or cancel that run. Other threads are not affected."
        )
    return question


def intact_questions(questions: Iterable[QuestionRow]) -> Iterator[QuestionRow]:
    """For a list, which one damaged question must not keep from showing the rest."""
    for question in questions:
        try:
            yield require_question(question)
        except CorruptJournal as error:
            log.error("%s", error)


def missing_child(parent: RunRow, child_id: str) -> CorruptJournal:
    return _damaged(parent, f"under run {parent.id}", f"its child run {child_id} is missing")


def damaged(run: RunRow, seq: int, what: str) -> CorruptJournal:
    return _damaged(run, f"at position {seq}", what)


def _damaged(run: RunRow, where: str, what: str) -> CorruptJournal:
    return CorruptJournal(
        f"The journal of thread {run.thread!r} is damaged {where}: {what}. Restore the workspace from a "
        "backup, or delete the thread. Other threads are not affected."
    )


def _leads_on(stored: Stored) -> bool:
    """Whether the records go on from the snapshot, as they do not from one of another thread or position."""
    assert stored.snapshot
    if not stored.records:
        return (stored.snapshot.seq, stored.snapshot.digest) == (stored.run.head, stored.run.digest)
    return stored.records[0].digest == checksum(stored.snapshot.digest, stored.records[0].body or b"")
