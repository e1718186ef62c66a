"""The open database that every group of operations works on."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, cast

import apsw

from perdure_checkpoint.errors import InvalidInput, RolledBack, ValueRefused
from perdure_checkpoint.sqlite import Database
from perdure_checkpoint.system import no_fork

from ..atomic import StrPath
from .index import word_index
from .owners import DatabaseLeases, FileLocks, Liveness, Ownership
from .schema import FOLD_COUNTS, SCHEMA
from .sql import Sql
from .sums import COUNT_UNCOUNTED, MOST_UNCOUNTED, count_later, update_sums

if TYPE_CHECKING:
    from perdure_checkpoint.postgres import Server

    from . import postgres

Place: TypeAlias = "StrPath | Server"  # a folder, a PostgreSQL URL, or a Runtime's connections

_REFUSED = (apsw.ConstraintError, OverflowError, UnicodeEncodeError, ValueRefused)
# Near misses too, such as SQLAlchemy's form. They are refused, and do not become a folder with a password in its name.
_URL = re.compile(r"\s*postgres(ql)?(\+\w+)?:/", re.IGNORECASE)
_RETRIES = 3

T = TypeVar("T")


def folder_of(place: Place) -> Path | None:
    """None if history is in PostgreSQL."""
    if hasattr(place, "open_transaction") or (isinstance(place, str) and _URL.match(place)):
        return None
    if not isinstance(place, str | os.PathLike):
        raise InvalidInput(f"Give a workspace's folder or a PostgreSQL URL as text, not {type(place).__name__}.")
    if _URL.match(str(folder := Path(place))):
        raise InvalidInput("A PostgreSQL URL must be given as text. As a Path it has lost a slash.")
    return folder


def db_path(workspace: StrPath) -> Path:
    """Where the workspace keeps its history and run ledger."""
    if (folder := folder_of(workspace)) is None:
        raise InvalidInput("History in PostgreSQL has no file. db_path takes a workspace's folder.")
    return folder / "session_db" / "sessions.db"


def _now() -> datetime:
    return datetime.now(UTC)


class Store:
    """Each group of operations is a subclass, which reaches the database through `_read` and `_write`."""

    _busy_seconds = 5.0
    _most_uncounted = MOST_UNCOUNTED

    def __init__(self, workspace: Place, *, clock: Callable[[], datetime] = _now, fsync: bool = True) -> None:
        """Open the history in a workspace's folder or at a PostgreSQL URL, creating it if need be.

        Without `fsync`, a power cut may undo a folder's latest transactions, each one whole. A crash of the process
        does not.
        """
        self._clock = clock
        self._place: Place = workspace
        self._schema = SCHEMA if fsync else replace(SCHEMA, synchronous="normal")
        self._transactions: dict[int, Sql] = {}
        self._snapshots: dict[int, Sql] = {}
        self._db: Database | postgres.PostgresDatabase
        self._liveness: Liveness
        if folder := folder_of(workspace):
            self.workspace: Path | None = folder.absolute()
            self._place = self.workspace
            self._db, self._liveness = self._connect(self.workspace), FileLocks(self.workspace)
        else:
            with no_fork:
                from .postgres import PostgresDatabase
            self.workspace, self._db = None, PostgresDatabase(cast("str | Server", workspace))
            self._liveness = DatabaseLeases(self._db.server)
        self._ownership = Ownership(self._place, self._liveness)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database. What this process started or claimed is still its own."""
        self._liveness.close()
        self._db.close()

    def with_connection(self) -> AbstractContextManager[Any]:
        """The connection, for your own SQL. Each statement commits by itself."""
        return self._db.connection()

    @contextmanager
    def with_transaction(self) -> Iterator[Any]:
        """Take the write lock, then commit at the end or roll back on an error. This thread's operations join in."""
        thread = get_ident()
        with self._db.transaction() as con:
            if thread in self._transactions:
                yield con
                return
            self._transactions[thread] = con
            try:
                yield con
                if not isinstance(con, apsw.Connection):
                    con.defers = True
                    con.execute(FOLD_COUNTS)
                uncounted = con.execute(COUNT_UNCOUNTED)  # read later, so that it shares the index's round trip
                word_index(con).catch_up()
                if uncounted.get > self._most_uncounted:
                    update_sums(con)
                self._liveness.before_commit(con)
            finally:
                del self._transactions[thread]

    def _connect(self, workspace: Path) -> Database:
        return Database(db_path(workspace), self._schema, busy_seconds=self._busy_seconds)

    @contextmanager
    def _write(self, *, one_statement: bool = False) -> Iterator[Sql]:
        """A transaction for one operation. Inside a larger one, SQLite undoes a lone statement without a savepoint."""
        try:
            if one_statement and isinstance(con := self._transactions.get(get_ident()), apsw.Connection):
                yield con
            else:
                with self.with_transaction() as con:
                    yield con
        except _REFUSED as error:
            raise _refusal(error) from error

    @contextmanager
    def _read(self) -> Iterator[Sql]:
        """One moment of the database, which includes the writes of this thread's open transaction."""
        thread = get_ident()
        try:
            if con := self._transactions.get(thread) or self._snapshots.get(thread):
                yield con
                return
            with self._db.snapshot() as self._snapshots[thread]:
                try:
                    yield self._snapshots[thread]
                finally:
                    del self._snapshots[thread]
        except _REFUSED as error:
            raise _refusal(error) from error

    @contextmanager
    def _read_upgraded(self) -> Iterator[Sql]:
        """As `_read`, once the rows that format 1 left are in the word index and the sums."""
        while True:
            with self._read() as con:
                if not word_index(con).has_old_rows():
                    yield con
                    return
            with self._write() as con:
                count_later(con, word_index(con).add_old_rows())
            time.sleep(0.005)  # so that other writers get a turn

    @contextmanager
    def _recovering(self) -> Iterator[Sql]:
        """A transaction in which each process that had died before it began is known to be dead."""
        if not self._is_in_transaction():  # whose lock must not be held for so long
            self._liveness.await_signs_of_life()
        with self._write() as con:
            yield con

    def _is_in_transaction(self) -> bool:
        return get_ident() in self._transactions or get_ident() in self._snapshots

    def _owner(self, con: Sql, owned: bool = True) -> str | None:
        return self._ownership.token(con) if owned else None


def reading(store: Store) -> AbstractContextManager[Sql]:
    """A connection for reads that are no operation of `History`. Unlike `with_connection`, it holds up no writer."""
    return store._read()


def outlasting_restarts(store: Store, work: Callable[[], T]) -> T:
    """A transaction that PostgreSQL cut off has written nothing, so `work` is called again once the server is back."""
    for _ in range(0 if store._is_in_transaction() else _RETRIES):
        with suppress(RolledBack):
            return work()
    return work()


def _refusal(error: Exception) -> InvalidInput:
    if isinstance(error, ValueRefused) and "index row" in str(error):
        return InvalidInput("An id or a name is too long for PostgreSQL to index. Keep it to 500 characters.")
    return InvalidInput(f"History cannot take that value ({error}). Correct it and try again.")
