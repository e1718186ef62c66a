"""Reads a journal back, and believes nothing that its checksums do not confirm."""

import logging
from collections.abc import Iterator

from ._backend import Backend, Mail, Record, RunRow, Snapshot, Stored, checksum
from ._codec import Json, loads
from ._errors import CorruptJournal
from ._journal import Position, snapshot_checksum
from ._seals import mail_is_intact

log = logging.getLogger("perdure")


class Reading:
    """A thread's journal up to the end of one run: a snapshot to start from, if there is one, then records.

    `position` is that of the last record yielded. A damaged snapshot is passed over for an earlier one.
    """

    def __init__(self, backend: Backend, run_id: str, snapshot_at: int | None = None) -> None:
        stored = backend.read(run_id, snapshot_at)
        while stored.snapshot and not is_intact(stored.snapshot):
            if stored.snapshot.base:
                raise damaged(
                    stored.run, stored.snapshot.seq, "the snapshot that replaced its pruned records was altered"
                )
            log.warning(
                "Thread %r has a damaged snapshot at %s; using its journal.", stored.run.thread, stored.snapshot.seq
            )
            stored = backend.read(run_id, stored.snapshot.seq - 1)
        self._stored: Stored = stored
        self.run = stored.run
        self.position = Position.of(stored.snapshot) if stored.snapshot else Position.start(stored.run.thread)

    @property
    def pruned(self) -> bool:
        """Whether the whole run lies before what the thread still has."""
        snapshot = self._stored.snapshot
        return snapshot is not None and snapshot.seq > self.run.head

    def snapshot(self) -> Json:
        return loads(self._stored.snapshot.body) if self._stored.snapshot else None

    def records(self) -> Iterator[tuple[Record, Json]]:
        seq, digest, weight, weigh_at = self.position
        for record in self._stored.records:
            seq, digest, weight = seq + 1, checksum(digest, record.body or b""), weight + len(record.body or b"")
            if record.seq != seq:
                raise damaged(self.run, seq, "a record is missing or out of order")
            if record.digest != digest:
                raise damaged(self.run, seq, "a record was altered")
            self.position = Position(seq, digest, weight, weigh_at)
            yield record, loads(record.body)
        if (seq, digest) != (self.run.head, self.run.digest):
            raise damaged(self.run, seq + 1, f"it should end at {self.run.head}, and its last records are missing")


def is_intact(snapshot: Snapshot) -> bool:
    return snapshot.checksum == snapshot_checksum(snapshot.seq, snapshot.digest, snapshot.body)


def open_mail(run: RunRow, mail: Mail) -> Json:
    if not mail_is_intact(run.id, mail):
        raise damaged(run, run.head + 1, f"the {mail.kind} on its way to run {run.id} was altered")
    return loads(mail.payload)


def damaged(run: RunRow, seq: int, what: str) -> CorruptJournal:
    return CorruptJournal(
        f"The journal of thread {run.thread!r} is damaged at position {seq}: {what}. Restore the workspace from a "
        "backup, or delete the thread. Other threads are not affected."
    )
