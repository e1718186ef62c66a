"""Reads back a journal and the rows around it, and believes nothing that a checksum or the journal does not confirm."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import get_args

from ..codec import Json, loads
from ..errors import CorruptJournal, NewerFormat
from ..storage import (
    Backend,
    Mail,
    QuestionRow,
    Record,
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

FORMAT = 2  # of records, snapshots and queued requests. Each has a "format" unless version 1 would read it rightly.

_STATUSES = get_args(Status)
_TIMES = (-62135500000, 253402200000)  # the years 1 to 9999
# What a run's last record may say when its row has each status. A row turns "running" before the record that says so,
# and a failed run that others have followed is cancelled with no record.
_LAST_WORDS = {"running": ("running", "waiting", "failed"), "cancelled": ("cancelled", "failed"), "pending": ()}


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

    def snapshot(self) -> Json:
        return _readable(self.run, loads(self._stored.snapshot.body)) if self._stored.snapshot else None

    def records(self) -> Iterator[tuple[Record, Json]]:
        seq, digest, weight, weigh_at = self.position
        data = None
        for record in self._stored.records:
            seq, digest, weight = seq + 1, checksum(digest, record.body or b""), weight + len(record.body or b"")
            if record.seq != seq:
                raise damaged(self.run, seq, "a record is missing or out of order")
            if record.digest != digest:
                raise damaged(self.run, seq, "a record was altered")
            self.position = Position(seq, digest, weight, weigh_at)
            yield record, (data := _readable(self.run, loads(record.body)))
        if (seq, digest) != (self.run.head, self.run.digest):
            raise damaged(self.run, seq + 1, f"it should end at {self.run.head}, and its last records are missing")
        if last := data or self._under_the_snapshot():
            require_status(self.run, last)

    def _under_the_snapshot(self) -> Json:
        """The last record, when a snapshot at the very end has made it needless to read any."""
        earlier = self._backend.read(self.run.id, self.run.head - 1).records
        with suppress(ValueError):
            return next((loads(record.body or b"") for record in earlier if record.seq == self.run.head), None)


class Following:
    """Checks records that are read as they come, each against the one before it in its run."""

    def __init__(self, backend: Backend, *, midway: bool) -> None:
        self._backend, self._midway = backend, midway
        self._last: dict[str, tuple[int, bytes]] = {}

    def check(self, records: Iterable[Record]) -> None:
        for record in records:
            seq, digest = self._last.get(record.run_id, (None, b""))
            follows = seq == record.seq - 1 and record.digest == checksum(digest, record.body or b"")
            # A run's first record has nothing in it to act on, which the first one of a reader that is midway may.
            if not follows and (seq or self._midway or not _is_json(record.body)):
                self._confirm(record)
            if is_later(record.body or b"") and (run := self._backend.run(record.run_id)):
                _readable(run, loads(record.body))
            self._last[record.run_id] = record.seq, record.digest

    def _confirm(self, record: Record) -> None:
        reading = Reading(self._backend, record.run_id, record.seq - 1)
        for stored, _ in () if reading.pruned else reading.records():
            if stored.seq >= record.seq:
                return


def is_intact(snapshot: Snapshot) -> bool:
    return snapshot.checksum == snapshot_checksum(snapshot.seq, snapshot.digest or b"", snapshot.body or b"")


def is_later(body: bytes) -> bool:
    """Whether a record is of a later format. Few have to be parsed to tell."""
    return b'"format":' in body and _is_json(body) and loads(body).get("format", 1) > FORMAT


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


def require_status(run: RunRow, last_record: Json) -> None:
    said = last_record.get("status") if last_record.get("k") == "status" else "running"
    if said not in _LAST_WORDS.get(run.status, (run.status,)):
        raise _damaged(run, f"in the row of run {run.id}", f"it says {run.status}, and the journal says {said}")


def open_mail(run: RunRow, mail: Mail) -> Json:
    if not mail_is_intact(run.id, mail):
        raise damaged(run, run.head + 1, f"the {mail.kind} on its way to run {run.id} was altered")
    return loads(mail.payload)


def open_request(run: RunRow, mail: Sequence[Mail]) -> Json:
    """What a queued run was submitted with."""
    require_row(run)
    if not mail:
        raise damaged(run, 1, f"the input that run {run.id} was queued with is missing")
    return _readable(run, open_mail(run, mail[0]))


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


def _readable(run: RunRow, data: Json) -> Json:
    """The schema's version is checked only on opening, and a user's own backend has none of ours."""
    if (version := data.get("format", 1)) > FORMAT:
        raise NewerFormat(
            f"Thread {run.thread!r} has format version {version}, and this Perdure reads up to version "
            f"{FORMAT}. Upgrade Perdure to go on with it."
        )
    return data


def _leads_on(stored: Stored) -> bool:
    """Whether the records go on from the snapshot, as they do not from one of another thread or position."""
    assert stored.snapshot
    if not stored.records:
        return (stored.snapshot.seq, stored.snapshot.digest) == (stored.run.head, stored.run.digest)
    return stored.records[0].digest == checksum(stored.snapshot.digest, stored.records[0].body or b"")


def _is_json(body: bytes) -> bool:
    with suppress(ValueError):
        return isinstance(loads(body or b""), dict)
    return False
