"""The open database that every group of operations works on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from threading import get_ident
from typing import Self

import apsw

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.sqlite import Database

from ..atomic import StrPath
from .owners import own_token
from .schema import SCHEMA
from .word_index import WordIndex

_REFUSED = (apsw.ConstraintError, OverflowError, UnicodeEncodeError)


def db_path(workspace: StrPath) -> Path:
    """Where the workspace keeps its history and run ledger."""
    return Path(workspace) / "session_db" / "sessions.db"


def _now() -> datetime:
    return datetime.now(UTC)


class Store:
    """Each group of operations is a subclass, which reaches the database through `_read` and `_write`."""

    _busy_seconds = 5.0

    def __init__(self, workspace: StrPath, *, clock: Callable[[], datetime] = _now, fsync: bool = True) -> None:
        """Open the workspace's history, creating it if need be.

        Without `fsync`, a power cut may undo the latest transactions, each one whole. A crash of the process does not.
        """
        self.workspace = Path(workspace).absolute()
        self._owners_folder = self.workspace / "owners"
        self._clock = clock
        self._schema = SCHEMA if fsync else replace(SCHEMA, synchronous="normal")
        self._db = self._connect()
        self._transactions: dict[int, apsw.Connection] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database. What this process started or claimed is still its own."""
        self._db.close()

    def with_connection(self) -> AbstractContextManager[apsw.Connection]:
        """The connection, for your own SQL. Each statement commits by itself."""
        return self._db.connection()

    @contextmanager
    def with_transaction(self) -> Iterator[apsw.Connection]:
        """Take the write lock, then commit at the end or roll back on an error. This thread's operations join in."""
        thread = get_ident()
        with self._db.transaction() as con:
            if thread in self._transactions:
                yield con
                return
            self._transactions[thread] = con
            try:
                yield con
                WordIndex(con).catch_up()
            finally:
                del self._transactions[thread]

    def _connect(self) -> Database:
        return Database(db_path(self.workspace), self._schema, busy_seconds=self._busy_seconds)

    @contextmanager
    def _write(self, *, one_statement: bool = False) -> Iterator[apsw.Connection]:
        """A transaction for one operation. Inside a larger one, a lone statement is atomic without a savepoint."""
        try:
            if one_statement and (con := self._transactions.get(get_ident())):
                yield con
            else:
                with self.with_transaction() as con:
                    yield con
        except _REFUSED as error:
            raise _refusal(error) from error

    @contextmanager
    def _read(self) -> Iterator[apsw.Connection]:
        """One moment of the database, which includes the writes of this thread's open transaction."""
        try:
            if con := self._transactions.get(get_ident()):
                yield con
            else:
                with self._db.snapshot() as con:
                    yield con
        except _REFUSED as error:
            raise _refusal(error) from error

    def _owner(self, owned: bool = True) -> str | None:
        return own_token(self._owners_folder) if owned else None


def reading(store: Store) -> AbstractContextManager[apsw.Connection]:
    """A connection for reads that are no operation of `History`. Unlike `with_connection`, it holds up no writer."""
    return store._read()


def _refusal(error: Exception) -> InvalidInput:
    return InvalidInput(f"History cannot take that value ({error}). Correct it and try again.")
