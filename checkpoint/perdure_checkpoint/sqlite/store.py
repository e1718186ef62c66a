"""The key-value store on SQLite."""

import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeVar

import apsw

from ..errors import MissingExtra, StorageError
from ..storage import (
    AT,
    ITEM,
    LIVE,
    LIVE_IN_RANGE,
    POST_RECORD,
    Address,
    ItemRow,
    Ranking,
    StoreBackend,
    StoreWriter,
    Vector,
    require_space,
    vector_space,
)
from .database import Database

T = TypeVar("T")

_PUT = """
INSERT INTO store_items (namespace, key, body, checksum, version, created_at, updated_at, expires_at)
VALUES (?1, ?2, ?3, ?4, (SELECT retired_version + 1 FROM store_state), ?5, ?5, ?6)
ON CONFLICT (namespace, key) DO UPDATE SET
    body = ?3, checksum = ?4, version = version + 1,
    created_at = iif(expires_at <= ?5, ?5, created_at), updated_at = ?5, expires_at = ?6
RETURNING version
"""
_RANK = f"""
SELECT n, vec_distance_cosine(vector, ?) AS distance FROM store_items CROSS JOIN store_vectors ON item = n
WHERE {LIVE_IN_RANGE} ORDER BY distance NULLS LAST, namespace, key
"""


class _Request(NamedTuple):
    change: Callable[[StoreWriter], Any]
    outcome: Future[Any]


class SqliteStore(StoreBackend):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[_Request] = deque()
        self._commit_lock = threading.Lock()
        self._extended: weakref.WeakSet[apsw.Connection] = weakref.WeakSet()

    def write(self, addresses: Collection[Address], change: Callable[[StoreWriter], T]) -> T:
        self._database.require_open()  # in a forked child, a thread that no longer exists may hold the lock
        # Whichever thread has the lock commits for all that wait, so that they share one fsync.
        outcome: Future[T] = Future()
        request = _Request(change, outcome)
        self._waiting.append(request)
        try:
            with self._commit_lock:
                if not outcome.done():
                    self._commit_waiting()
        finally:
            outcome.cancel()  # after Ctrl-C, no other thread should make a change that has not begun
        return outcome.result()

    def get(self, addresses: Sequence[Address], now: float) -> list[ItemRow]:
        return self._view(lambda sql: [row for address in addresses if (row := sql.get(address, now))])

    def require_vectors(self) -> None:
        self._view(lambda sql: self._load_extension(sql.con))

    def _view(self, read: Callable[["_Transaction"], T]) -> T:
        with self._database.snapshot() as con:
            return read(_Transaction(con))

    def _rank(self, sql: "_Transaction", vector: Vector, scope: tuple[bytes, bytes, float], expected: int) -> Ranking:
        self._load_extension(sql.con)
        with closing(sql.con.execute(_RANK, (pack_floats(vector.values), *scope))) as ranking:
            for n, distance in ranking:
                if distance is None:  # a vector of zeros has no distance to anything, and these sort last
                    return
                yield ItemRow(*sql.rows(f"SELECT {ITEM} FROM store_items WHERE n = ?", n)[0]), distance

    def _commit_waiting(self) -> None:
        group: list[_Request] = []
        try:
            for _ in range(len(self._waiting)):
                request = self._waiting.popleft()
                if request.outcome.set_running_or_notify_cancel():
                    group.append(request)
            with self._database.transaction() as con:
                results = [_attempt(con, request.change) for request in group]
            for request, (value, refusal) in zip(group, results, strict=True):
                if refusal is None:
                    request.outcome.set_result(value)
                else:
                    request.outcome.set_exception(refusal)
        except BaseException as error:
            interrupted = StorageError("A write to the store was interrupted. Read the item to see if it was made.")
            for request in group:
                with suppress(InvalidStateError):
                    request.outcome.set_exception(error if isinstance(error, Exception) else interrupted)
            raise

    def _load_extension(self, con: apsw.Connection) -> None:
        if con in self._extended:
            return
        try:
            import sqlite_vec  # type: ignore[import-untyped]
        except ImportError as error:
            raise MissingExtra("Search by meaning", "vectors") from error
        # This switch, unlike enable_load_extension, does not let SQL load extensions too.
        con.config(apsw.SQLITE_DBCONFIG_ENABLE_LOAD_EXTENSION, 1)
        con.load_extension(sqlite_vec.loadable_path())
        self._extended.add(con)


class _Transaction:
    """Both the `Sql` of a read and the `StoreWriter` of a write. Triggers retire versions and drop stale vectors."""

    def __init__(self, con: apsw.Connection) -> None:
        self.con = con

    def rows(self, sql: str, *values: Any) -> list[Any]:
        return self.con.execute(sql, values).fetchall()

    def stream(self, sql: str, *values: Any, expected: int | None = None) -> Generator[Any, None, None]:
        yield from self.con.execute(sql, values)

    def get(self, address: Address, now: float) -> ItemRow | None:
        row = self.con.execute(f"SELECT {ITEM} FROM store_items WHERE {AT} AND {LIVE}", (*address, now)).get
        return None if row is None else ItemRow(*row)

    def put(self, address: Address, body: bytes, checksum: bytes, now: float, expires_at: float | None) -> int:
        return int(self.con.execute(_PUT, (*address, body, checksum, now, expires_at)).get)

    def delete(self, address: Address) -> None:
        self.con.execute(f"DELETE FROM store_items WHERE {AT}", address)

    def set_vector(self, address: Address, version: int, vector: Vector) -> None:
        space = vector_space(self)
        require_space(space, vector)
        if space is None:
            self.reset_vectors(vector.space)
        self.con.execute(
            f"REPLACE INTO store_vectors SELECT n, ? FROM store_items WHERE {AT} AND version = ?",
            (pack_floats(vector.values), *address, version),
        )

    def reset_vectors(self, space: str) -> None:
        self.con.execute("DELETE FROM store_vectors; UPDATE store_state SET vector_space = ?", (space,))

    def sweep(self, now: float, limit: int) -> int:
        self.con.execute(
            "DELETE FROM store_items WHERE n IN (SELECT n FROM store_items WHERE expires_at <= ? LIMIT ?)", (now, limit)
        )
        return self.con.changes()

    def post(self, run_id: str, owner: str, address: str, payload: bytes, checksum: bytes) -> int | None:
        rows = self.rows(f"{POST_RECORD} RETURNING id", run_id, owner, address, payload, checksum)
        return int(rows[0][0]) if rows else None


def _attempt(con: apsw.Connection, change: Callable[[StoreWriter], Any]) -> tuple[Any, Exception | None]:
    """Make one change of a group. If it refuses, it alone is undone; a fault of the database ends the whole group."""
    con.execute("SAVEPOINT change")
    try:
        value = change(_Transaction(con))
    except apsw.Error:
        raise
    except Exception as refusal:
        con.execute("ROLLBACK TO change; RELEASE change")
        return None, refusal
    con.execute("RELEASE change")
    return value, None


def pack_floats(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)
