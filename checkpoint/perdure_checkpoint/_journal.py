"""An owner's end of a run's journal: it chains records, batches them, and decides when to take a snapshot."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from ._backend import Backend, Batch, Mail, Snapshot, Tree, checksum
from ._codec import Json, dumps
from ._committer import Committer
from ._errors import NotStorable
from ._threads import settle

MAX_RECORD_BYTES = 256 * 1024 * 1024
_LEAST_BETWEEN_SNAPSHOTS = 32 * 1024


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
        return Position(snapshot.seq, snapshot.digest, size, 2 * size + _LEAST_BETWEEN_SNAPSHOTS)


def make_snapshot(seq: int, digest: bytes, data: Json, *, base: bool = False) -> Snapshot:
    body = dumps(data)
    return Snapshot(seq, digest, body, snapshot_checksum(seq, digest, body), base)


def snapshot_checksum(seq: int, digest: bytes, body: bytes) -> bytes:
    return checksum(b"%a%b" % (seq, digest), body)


class Subject(Protocol):
    """What a journal's records add up to."""

    def snapshot(self) -> Json: ...

    def usage(self) -> str: ...

    def receive(self, mail: list[Mail]) -> None:
        """Take the mail that a commit brought back."""

    def lose(self, error: BaseException) -> None:
        """A commit failed. Nothing later will be written."""


class Journal:
    def __init__(
        self,
        backend: Backend,
        committer: Committer,
        clock: Callable[[], float],
        owner: str,
        run_id: str,
        position: Position,
        subject: Subject,
    ) -> None:
        self._backend, self._committer, self._clock, self._owner = backend, committer, clock, owner
        self._subject = subject
        self._seq, self._digest, self._weight, self._weigh_at = position
        self._waiters: list[Callable[[BaseException | None], None]] = []
        self._joined = False
        self.batch = Batch(run_id, position.seq)
        self.failure: BaseException | None = None
        self.opening: Callable[[], None] | None = None  # creates the run, in the same transaction as its first batch
        self.released: tuple[Tree, bool] | None = None  # the run as its release left it, and whether mail waits

    @property
    def position(self) -> Position:
        return Position(self._seq, self._digest, self._weight, self._weigh_at)

    def append(self, record: Json) -> None:
        """Add a record to the next commit."""
        body = dumps(record)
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
        """Commit, with nobody waiting for it."""
        self.then(lambda _: None)

    def then(self, waiter: Callable[[BaseException | None], None]) -> None:
        """Commit, then call `waiter` with None or with the failure."""
        self._waiters.append(waiter)
        if not self._joined:
            self._joined = True
            waiters = self._waiters
            self._committer.join(self._take_batch, partial(self._committed, waiters))

    def _take_batch(self) -> Callable[[], Any]:
        batch, opening = self.batch, self.opening
        self.batch, self.opening, self._waiters, self._joined = Batch(batch.run_id, self._seq), None, [], False
        if self.failure:
            return list
        batch.usage = self._subject.usage()
        if batch.records and self._weight >= self._weigh_at:
            batch.snapshot = self._weigh_snapshot()

        def write() -> list[Mail]:
            if opening:
                opening()
            mail = self._backend.append(self._owner, batch, self._clock())
            if batch.release:
                self.released = (self._backend.tree(batch.run_id), bool(mail))
                return []
            return mail

        return write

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
            return None
        _, _, self._weight, self._weigh_at = Position.of(snapshot)
        return snapshot

    def _committed(
        self, waiters: list[Callable[[BaseException | None], None]], mail: list[Mail], error: BaseException | None
    ) -> None:
        if waiters is self._waiters:  # it failed before its batch was taken
            self._waiters, self._joined = [], False
        if error and not self.failure:
            self.failure, self.released = error, None
            self._subject.lose(error)
        if mail and not self.failure:
            self._subject.receive(mail)
        for waiter in waiters:
            waiter(self.failure)
