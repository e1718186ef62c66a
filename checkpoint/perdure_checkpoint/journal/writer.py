"""An owner's end of a run's journal: it chains records, batches them, and decides when to take a snapshot."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from ..codec import MAX_RECORD_BYTES, Json, to_payload
from ..errors import NotStorable
from ..storage import Appended, Batch, Mail, Snapshot, checksum
from ..system import settle
from .committer import Committer

_LEAST_BETWEEN_SNAPSHOTS = 32 * 1024

Waiter = Callable[[BaseException | None], object]


class Position(NamedTuple):
    """The end of a thread's journal, with what loading it costs."""

    seq: int
    digest: bytes
    weight: int = 0  # bytes in the last snapshot and the records since
    weigh_at: int = _LEAST_BETWEEN_SNAPSHOTS  # the weight at which a new snapshot is next considered

    @staticmethod
    def start(thread: str) -> "Position":
        return Position(0, checksum(b"", thread.encode()))

    @staticmethod
    def of(snapshot: Snapshot) -> "Position":
        size = len(snapshot.body)
        return Position(snapshot.seq, snapshot.digest, size, 3 * size + _LEAST_BETWEEN_SNAPSHOTS)


def make_snapshot(seq: int, digest: bytes, data: Json, *, base: bool = False) -> Snapshot:
    body = to_payload(data)
    return Snapshot(seq, digest, body, snapshot_checksum(seq, digest, body), base)


def snapshot_checksum(seq: int, digest: bytes, body: bytes) -> bytes:
    return checksum(b"%a%b" % (seq, digest), body)


class Subject(Protocol):
    """What a journal's records add up to."""

    def snapshot(self) -> Json: ...

    def least_snapshot_bytes(self) -> int:
        """A quick guess, so that no snapshot is built at a moment when it would surely be too large."""

    def usage(self) -> str: ...

    def receive(self, mail: Sequence[Mail]) -> None:
        """Take the mail that a commit brought back."""

    def lose(self, error: BaseException) -> None:
        """A commit failed. Nothing later will be written."""


class Journal:
    def __init__(
        self, committer: Committer, run_id: str, position: Position, subject: Subject, parent: "Journal | None" = None
    ) -> None:
        self._committer, self._subject, self._parent = committer, subject, parent
        self._seq, self._digest, self._weight, self._weigh_at = position
        self._waiters: list[Waiter] = []
        self._joined = False
        self.batch = Batch(run_id, position.seq)
        self.failure: BaseException | None = None
        self.released: Appended | None = None

    @property
    def position(self) -> Position:
        return Position(self._seq, self._digest, self._weight, self._weigh_at)

    def append(self, record: object) -> None:
        """Add a record to the next commit."""
        body = to_payload(record)
        if len(body) > MAX_RECORD_BYTES:
            raise NotStorable(f"One update is larger than {MAX_RECORD_BYTES >> 20} MiB. Keep large values in files.")
        self._seq += 1
        self._weight += len(body)
        self._digest = checksum(self._digest, body)
        self.batch.records.append((body, self._digest))

    def commit(self) -> asyncio.Future[None]:
        """Completes when all that has been appended is on disk."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.then(partial(settle, future, None))
        return future

    def flush(self) -> None:
        """Ask for a commit, and do not wait for it."""
        if not self._joined:
            self._joined = True
            self._committer.join(self._take_batch, partial(self._committed, self._waiters))

    def after_next(self, waiter: Waiter) -> None:
        """As `then`, but leaving it to someone else to ask for the commit."""
        self._waiters.append(waiter)

    def then(self, waiter: Waiter) -> None:
        """Commit, then call `waiter` with None or with the failure."""
        self._waiters.append(waiter)
        self.flush()

    def _take_batch(self) -> Batch | None:
        batch = self.batch
        self.batch, self._waiters, self._joined = Batch(batch.run_id, self._seq), [], False
        if self.failure:
            return None
        if batch.opens and self._parent and self._parent.failure:
            raise self._parent.failure  # which may have lost the only record of this child
        batch.usage = self._subject.usage()
        if (
            batch.records
            and self._weight >= self._weigh_at
            and self._weight >= 2 * self._subject.least_snapshot_bytes()
        ):
            batch.snapshot = self._weigh_snapshot()
        return batch

    def _weigh_snapshot(self) -> Snapshot | None:
        """A snapshot, if it at least halves the cost of loading.

        So loading reads a few times the state at most, and the snapshots together weigh less than the journal. A state
        that only grows never gets one: its journal is already about its size.
        """
        self._weigh_at = 2 * self._weight
        try:
            snapshot = make_snapshot(self._seq, self._digest, self._subject.snapshot())
        except NotStorable:  # branches too far apart to store as one value
            return None
        if 2 * len(snapshot.body) > self._weight or len(snapshot.body) > MAX_RECORD_BYTES:
            self._weigh_at = max(self._weigh_at, 4 * len(snapshot.body))
            return None
        _, _, self._weight, self._weigh_at = Position.of(snapshot)
        return snapshot

    def _committed(self, waiters: list[Waiter], appended: Appended | None, error: BaseException | None) -> None:
        if waiters is self._waiters:  # it failed before its batch was taken
            self._waiters, self._joined = [], False
        if error and not self.failure:
            self.failure = error
            self._subject.lose(error)
        elif appended and appended.tree:
            self.released = appended
        elif appended and appended.mail:
            self._subject.receive(appended.mail)
        for waiter in waiters:
            waiter(self.failure)
