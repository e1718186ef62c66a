"""The key-value store on SQLite. `StoreBackend` says what each method means; here each is plain SQL."""

import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from itertools import islice, starmap
from typing import Any, NamedTuple, TypeVar

import apsw

from ..errors import MissingExtra, StorageError
from ..storage import (
    PAST_CHILDREN,
    POST_RECORD,
    Address,
    ItemRow,
    StoreWriter,
    Vector,
    just_after,
    require_space,
    walk_namespaces,
)
from .database import Database

T = TypeVar("T")

# The cast lets a body that was edited by hand, and so became text, reach the test of its checksum.
_ITEMS = (
    "SELECT namespace, key, version, created_at, updated_at, expires_at, checksum, CAST(body AS BLOB) FROM store_items"
)
_LIVE = "(expires_at IS NULL OR expires_at > ?)"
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
WHERE namespace >= ? AND namespace < ? AND {_LIVE} ORDER BY distance NULLS LAST, namespace, key
"""


class _Request(NamedTuple):
    change: Callable[[StoreWriter], Any]
    outcome: Future[Any]


class SqliteStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[_Request] = deque()
        self._turn = threading.Lock()
        self._extended: weakref.WeakSet[apsw.Connection] = weakref.WeakSet()

    def write(self, addresses: Collection[Address], change: Callable[[StoreWriter], T]) -> T:
        self._database.require_open()  # in a forked child, the turn may be that of a thread that is gone
        # Whichever thread has the turn commits for all that wait, so that they share one fsync.
        outcome: Future[T] = Future()
        request = _Request(change, outcome)
        self._waiting.append(request)
        try:
            with self._turn:
                if not outcome.done():
                    self._commit_waiting()
        finally:
            outcome.cancel()  # after Ctrl-C, no other thread should make a change that has not begun
        return outcome.result()

    def get(self, addresses: Sequence[Address], now: float) -> list[ItemRow]:
        with self._database.snapshot() as con:
            return [row for address in addresses if (row := _get(con, address, now))]

    def keys(self, namespace: bytes, now: float, *, after: bytes | None, limit: int | None) -> list[bytes]:
        with self._database.snapshot() as con:
            rows = con.execute(
                f"SELECT key FROM store_items WHERE namespace = ? AND key >= ? AND {_LIVE} ORDER BY key LIMIT ?",
                (namespace, b"" if after is None else just_after(after), now, -1 if limit is None else limit),
            )
            return [key for (key,) in rows]

    def namespaces(
        self, prefix: bytes, now: float, *, depth: int | None, after: bytes | None, limit: int | None
    ) -> list[bytes]:
        def seek(start: bytes) -> list[bytes]:
            rows = con.execute(
                f"SELECT namespace FROM store_items WHERE namespace >= ? AND namespace < ? AND {_LIVE}"
                " ORDER BY namespace LIMIT 1",
                (start, prefix + PAST_CHILDREN, now),
            )
            return [namespace for (namespace,) in rows]

        with self._database.snapshot() as con:
            return list(islice(walk_namespaces(seek, prefix, depth, after), limit))

    def scan(
        self,
        prefix: bytes,
        now: float,
        accept: Callable[[ItemRow], bool],
        *,
        after: Address | None = None,
        limit: int | None = None,
        without_vector: bool = False,
    ) -> list[ItemRow]:
        start = (prefix, b"") if after is None else max((prefix, b""), (after.namespace, just_after(after.key)))
        query = f"{_ITEMS} WHERE (namespace, key) >= (?, ?) AND namespace < ? AND {_LIVE}"
        if without_vector:
            query += " AND NOT EXISTS (SELECT 1 FROM store_vectors WHERE item = n)"
        with (
            self._database.snapshot() as con,
            closing(con.execute(f"{query} ORDER BY namespace, key", (*start, prefix + PAST_CHILDREN, now))) as rows,
        ):
            return list(islice(filter(accept, starmap(ItemRow, rows)), limit))

    def require_vectors(self) -> None:
        with self._database.snapshot() as con:
            self._extend(con)

    def nearest(
        self, prefix: bytes, now: float, accept: Callable[[ItemRow], bool], vector: Vector, limit: int
    ) -> list[tuple[ItemRow, float]]:
        found: list[tuple[ItemRow, float]] = []
        with self._database.snapshot() as con:
            self._extend(con)
            require_space(_space(con), vector)
            with closing(con.execute(_RANK, (_floats(vector), prefix, prefix + PAST_CHILDREN, now))) as ranking:
                for n, distance in ranking:
                    if distance is None or len(found) == limit:  # a vector of zeros has no distance to anything
                        break
                    row = ItemRow(*con.execute(f"{_ITEMS} WHERE n = ?", (n,)).get)
                    if accept(row):
                        found.append((row, 1 - distance))
        return found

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

    def _extend(self, con: apsw.Connection) -> None:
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


class _Writer:
    def __init__(self, con: apsw.Connection) -> None:
        self._con = con

    def get(self, address: Address, now: float) -> ItemRow | None:
        return _get(self._con, address, now)

    def put(self, address: Address, body: bytes, checksum: bytes, now: float, expires_at: float | None) -> int:
        return int(self._con.execute(_PUT, (*address, body, checksum, now, expires_at)).get)

    def delete(self, address: Address) -> None:
        self._con.execute("DELETE FROM store_items WHERE namespace = ? AND key = ?", address)

    def set_vector(self, address: Address, version: int, vector: Vector) -> None:
        space = _space(self._con)
        require_space(space, vector)
        if space is None:
            self.reset_vectors(vector.space)
        self._con.execute(
            "REPLACE INTO store_vectors SELECT n, ? FROM store_items WHERE namespace = ? AND key = ? AND version = ?",
            (_floats(vector), *address, version),
        )

    def reset_vectors(self, space: str) -> None:
        self._con.execute("DELETE FROM store_vectors; UPDATE store_state SET vector_space = ?", (space,))

    def sweep(self, now: float, limit: int) -> int:
        self._con.execute(
            "DELETE FROM store_items WHERE n IN (SELECT n FROM store_items WHERE expires_at <= ? LIMIT ?)", (now, limit)
        )
        return self._con.changes()

    def post(self, run_id: str, owner: str, address: str, payload: bytes, checksum: bytes) -> int | None:
        mail_id: int | None = self._con.execute(
            f"{POST_RECORD} RETURNING id", (run_id, owner, address, payload, checksum)
        ).get
        return mail_id


def _attempt(con: apsw.Connection, change: Callable[[StoreWriter], Any]) -> tuple[Any, Exception | None]:
    """Make one change of a group. If it refuses, it alone is undone; a fault of the database ends the whole group."""
    con.execute("SAVEPOINT change")
    try:
        value = change(_Writer(con))
    except apsw.Error:
        raise
    except Exception as refusal:
        con.execute("ROLLBACK TO change; RELEASE change")
        return None, refusal
    con.execute("RELEASE change")
    return value, None


def _get(con: apsw.Connection, address: Address, now: float) -> ItemRow | None:
    row = con.execute(f"{_ITEMS} WHERE namespace = ? AND key = ? AND {_LIVE}", (*address, now)).get
    return None if row is None else ItemRow(*row)


def _space(con: apsw.Connection) -> str | None:
    space: str | None = con.execute("SELECT vector_space FROM store_state").get
    return space


def _floats(vector: Vector) -> bytes:
    return struct.pack(f"<{len(vector.values)}f", *vector.values)
