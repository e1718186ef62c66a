"""Plays the engine's part for the tests: one owner, with each call a transaction of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from perdure_checkpoint.errors import PerdureError
from perdure_checkpoint.storage.backend import Backend
from perdure_checkpoint.storage.rows import (
    UNFINISHED,
    Appended,
    Batch,
    Claimed,
    Opening,
    QuestionRow,
    Release,
    RunRow,
    Status,
    checksum,
)

T = TypeVar("T")

NOW = 1_700_000_000.125
EVERY_BYTE = bytes(range(256))


def new_run(run_id: str, thread: str | None = None, status: Status = "running", **fields: Any) -> RunRow:
    return RunRow(run_id, thread or run_id, "graph", "1-shape", run_id, NOW, NOW, status)._replace(**fields)


def question(question_id: str, run_id: str) -> QuestionRow:
    return QuestionRow(question_id, run_id, f"1/{question_id}", EVERY_BYTE, NOW, checksum=b"sealed")


def ids(rows: Sequence[RunRow | QuestionRow]) -> list[str]:
    return [row.id for row in rows]


class Driver:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.owner = backend, backend.register_owner()

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *exception: object) -> None:
        self.backend.unregister_owner(self.owner)

    def do(self, transition: Callable[..., T], *args: Any) -> T:
        return self.backend.transact(partial(transition, *args))

    def row(self, run_id: str) -> RunRow:
        if row := self.backend.run(run_id):
            return row
        raise AssertionError(f"run {run_id} should exist")

    def send(self, *batches: Batch) -> list[Appended | PerdureError]:
        return self.do(self.backend.append, self.owner, batches, NOW)

    def commit(self, batch: Batch) -> Appended:
        [outcome] = self.send(batch)
        if isinstance(outcome, PerdureError):
            raise outcome
        return outcome

    def opening(self, run_id: str, thread: str | None = None, parent: str | None = None, **fields: Any) -> Batch:
        run = new_run(run_id, thread, owner=self.owner)
        if parent:
            run = run._replace(parent_id=parent, root_id=self.row(parent).root_id, address=f"1/{run_id}")
        last = self.backend.last_started(run.thread)
        return _batch(run_id, last, [run_id.encode()], opens=Opening(run, last), **fields)

    def batch(self, run_id: str, *bodies: bytes, **fields: Any) -> Batch:
        row = self.row(run_id)
        return _batch(run_id, row if row.head else self.backend.last_started(row.thread), bodies, **fields)

    def open(self, run_id: str, thread: str | None = None, parent: str | None = None, **fields: Any) -> Appended:
        return self.commit(self.opening(run_id, thread, parent, **fields))

    def write(self, run_id: str, *bodies: bytes, **fields: Any) -> Appended:
        return self.commit(self.batch(run_id, *bodies, **fields))

    def release(self, run_id: str, status: Status, wake_at: float | None = None, **fields: Any) -> Appended:
        return self.write(run_id, release=Release(status, wake_at), **fields)

    def enqueue(self, run_id: str, thread: str | None = None, **fields: Any) -> None:
        self.do(self.backend.enqueue, new_run(run_id, thread, "pending", **fields), run_id.encode())

    def claim(self, run_id: str, statuses: Sequence[Status] = UNFINISHED) -> Claimed | None:
        return self.do(self.backend.claim, run_id, self.owner, statuses)

    def claim_due(self, limit: int = 100) -> list[Claimed]:
        return self.do(self.backend.claim_due, self.owner, NOW, {"graph": 1}, (), limit)

    def due(self, now: float = NOW) -> list[str]:
        return ids(self.backend.due(now))

    def mail(self, run_id: str) -> list[tuple[str, str, bytes]]:
        return [(mail.address, mail.kind, mail.payload) for mail in self.backend.mail(run_id)]

    def bodies(self, run_id: str | None = None) -> list[bytes]:
        return [record.body for record in self.backend.follow(0, 10_000, run_id)]


def _batch(run_id: str, end: RunRow | None, bodies: Sequence[bytes], **fields: Any) -> Batch:
    batch, digest = Batch(run_id, end.head if end else 0, **fields), end.digest if end else b""
    batch.records = [(body, digest := checksum(digest, body)) for body in bodies]
    return batch
