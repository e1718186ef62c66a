"""A transaction for code that runs in a `with` block, such as an operation of history."""

from typing import Any

from ..errors import RolledBack, StorageError
from .connection import Connection, ConnectionLost, Rows, Statement


class OpenTransaction:
    """A transaction that its caller holds open. Statements are queued, and travel together when they are sent."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout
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
            raise _rolled_back("The connection to PostgreSQL was lost.")
        if self._has_failed:  # the server would take a COMMIT for a ROLLBACK, and say nothing
            raise StorageError("A statement of this transaction has failed, so none of it is written. Start again.")
        try:
            results = self._connection.exchange([statement for statement, _ in queue], self._timeout)
        except BaseException as error:
            self._has_failed = True
            if isinstance(error, ConnectionLost):
                raise _rolled_back(str(error)) from None
            raise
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


def _rolled_back(cause: str) -> RolledBack:
    return RolledBack(f"{cause} Nothing of the transaction was written, so it can be made again.")
