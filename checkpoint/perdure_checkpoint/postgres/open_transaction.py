"""A transaction for code that runs in a `with` block, such as an operation of history."""

import time
from typing import Any

from ..errors import RolledBack, StorageError
from .connection import Connection, ConnectionLost, Rows, Statement

_IDLED = (
    "PostgreSQL ended a transaction that was idle for {:.1f} seconds, which is longer than the lease of {:g}. "
    "Do slow work outside the block, or raise lease in the URL."
)


class OpenTransaction:
    """A transaction that its caller holds open. Statements are queued, and travel together when they are sent."""

    def __init__(self, connection: Connection, timeout: float, lease: float) -> None:
        self._connection, self._timeout, self._lease = connection, timeout, lease
        self._idle_since = time.monotonic()
        self._why_lost = "The connection to PostgreSQL was lost."
        self._queue: list[tuple[Statement, Rows]] = []
        self._has_failed = False
        self.changes = 0  # rows that the last statement changed

    @property
    def queued(self) -> int:
        return len(self._queue)

    def queue(self, statement: Statement) -> Rows:
        """Returns a list, which gets the statement's rows when it is sent."""
        self._queue.append((statement, rows := list[Any]()))
        return rows

    def send(self) -> None:
        queue, self._queue = self._queue, []
        if not queue:
            return
        if not self._connection.is_open:
            raise self._rolled_back()
        if self._has_failed:  # the server would take a COMMIT for a ROLLBACK, and say nothing
            raise StorageError(
                "A statement of this transaction has failed, so none of it is written. To go on after a statement "
                "that may fail, put it in a with_transaction block of its own, inside this one."
            )
        idled = time.monotonic() - self._idle_since
        try:
            results = self._connection.exchange([statement for statement, _ in queue], self._timeout)
        except BaseException as error:
            self._has_failed = True
            if isinstance(error, ConnectionLost):
                self._why_lost = str(error) if idled < self._lease else _IDLED.format(idled, self._lease)
                raise self._rolled_back() from None
            raise
        finally:
            self._idle_since = time.monotonic()
        self.changes = self._connection.changes
        for (_, rows), result in zip(queue, results, strict=True):
            rows += result

    def roll_back_to(self, savepoint: str) -> None:
        if self._connection.is_open:
            self._queue, self._has_failed = (
                [((f"ROLLBACK TO {savepoint}",), []), ((f"RELEASE {savepoint}",), [])],
                False,
            )
            self.send()

    def _rolled_back(self) -> RolledBack:
        return RolledBack(f"{self._why_lost} Nothing of the transaction was written, so it can be made again.")
