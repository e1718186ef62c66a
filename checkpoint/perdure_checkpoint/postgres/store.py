"""The key-value store on PostgreSQL.

An address has no row to lock until it is written, so writers lock its stripe: the first byte of its hash. They take
their stripes in order and all at once, and a sweep only tries for others, so they cannot deadlock.

Each search by meaning first looks for items that lack a vector. In a store that is large enough for an index that would
take longer than the search, so from then on writers keep a list of those items.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from ..storage import (
    AT,
    ITEM,
    POST_RECORD,
    Address,
    ItemRow,
    Ranking,
    Sql,
    StoreBackend,
    StoreWriter,
    Vector,
    require_space,
)
from .connection import Statement
from .server import Server, Transaction
from .vectors import VectorSearch

T = TypeVar("T")

_GET = f"""SELECT {ITEM}
FROM unnest(?::bytea[], ?::bytea[]) WITH ORDINALITY wanted (its_namespace, its_key, place)
CROSS JOIN LATERAL (SELECT * FROM store_items WHERE (namespace, key) = (its_namespace, its_key) OFFSET 0) found
ORDER BY place"""
_TABLE = "'store_items'::regclass::oid::int"
_LOCK = f"SELECT pg_advisory_xact_lock({_TABLE}, stripe) FROM unnest(?::int[]) stripe"
_PUT = f"""INSERT INTO store_items ({", ".join(ItemRow._fields)}) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)
ON CONFLICT (namespace, key) DO UPDATE
SET version = ?3, created_at = ?4, updated_at = ?5, expires_at = ?6, checksum = ?7, body = ?8"""
_RETIRE = "UPDATE store_state SET retired_version = ?1 WHERE retired_version < ?1"
_SWEEP = f"""DELETE FROM store_items WHERE expires_at + 0 <= ?1 AND n = ANY(ARRAY(
    SELECT n FROM (SELECT n, namespace, key FROM store_items WHERE expires_at <= ?1 ORDER BY expires_at LIMIT ?2) old
    WHERE pg_try_advisory_xact_lock({_TABLE}, get_byte(sha256(namespace || key), 0))
)) RETURNING version"""
_LIST_UNEMBEDDED = "INSERT INTO store_unembedded SELECT namespace, key FROM store_items WHERE {} ON CONFLICT DO NOTHING"
_HAS_VECTOR = "EXISTS (SELECT FROM store_vectors WHERE item = n)"
_UNEMBEDDED = f"""store_unembedded listed, LATERAL (
    SELECT n, {", ".join(ItemRow._fields[2:])} FROM store_items WHERE (namespace, key) = (listed.namespace, listed.key)
    OFFSET 0
) items"""
_STATE = """SELECT retired_version, vector_space, lists_unembedded, (SELECT min(expires_at) FROM store_items)
FROM store_state"""


class PostgresStore(StoreBackend):
    _items_per_seek = 500

    def __init__(self, server: Server) -> None:
        self._server = server
        self._vectors: VectorSearch | None = None

    def write(self, addresses: Collection[Address], change: Callable[[StoreWriter], T]) -> T:
        return self._server.transact(lambda transaction: change(_Writer(transaction, addresses)))

    def get(self, addresses: Sequence[Address], now: float) -> list[ItemRow]:
        return [row for row in map(ItemRow._make, self._server.rows(*_get(addresses))) if _is_live(row, now)]

    def require_vectors(self) -> None:
        self._vectors = self._vectors or VectorSearch(self._server, on_growing_large=self._list_unembedded)

    def _list_unembedded(self) -> None:
        self._server.commit_idempotent(lambda transaction: _Writer(transaction, ()).list_unembedded())

    def _may_lack_vector(self, sql: Sql) -> str:
        return _UNEMBEDDED if sql.rows("SELECT 1 FROM store_state WHERE lists_unembedded") else "store_items"

    def _view(self, read: Callable[[Transaction], T]) -> T:
        return self._server.view(read)

    def _rows(self, query: str, *values: Any) -> list[Any]:
        return self._server.rows(query, *values)  # in one round trip, where a view takes two

    def _rank(self, sql: Transaction, vector: Vector, scope: tuple[bytes, bytes, float], expected: int) -> Ranking:
        assert self._vectors, "nearest() has required them"
        return self._vectors.rank(sql, _floats(vector), scope, expected)


class _Writer:
    """Reads all of its addresses at the start, so that its writes need no answer and travel with the commit."""

    def __init__(self, transaction: Transaction, addresses: Collection[Address]) -> None:
        self._transaction = transaction
        stripes = sorted({hashlib.sha256(namespace + key).digest()[0] for namespace, key in addresses})
        _, rows, [state] = transaction.fetch(
            (_LOCK, stripes),
            _get(list(addresses)),
            (_STATE,),
        )
        self._rows = {row.address: row for row in map(ItemRow._make, rows)}
        self._retired, self._space, self._lists_unembedded, self._first_expiry = state

    def get(self, address: Address, now: float) -> ItemRow | None:
        return row if (row := self._rows.get(address)) and _is_live(row, now) else None

    def put(self, address: Address, body: bytes, checksum: bytes, now: float, expires_at: float | None) -> int:
        old = self._rows.get(address)
        version: int = (old.version if old else self._retired) + 1
        created_at = old.created_at if old and _is_live(old, now) else now
        row = self._rows[address] = ItemRow(*address, version, created_at, now, expires_at, checksum, body)
        self._transaction.execute(_PUT, *address, version, float(created_at), float(now), *row[5:])
        if old:
            self._transaction.execute(
                f"DELETE FROM store_vectors WHERE item = (SELECT n FROM store_items WHERE {AT})", *address
            )
        if self._lists_unembedded:
            self._transaction.execute(_LIST_UNEMBEDDED.format(AT), *address)
        return version

    def delete(self, address: Address) -> None:
        if old := self._rows.pop(address, None):
            self._transaction.execute(f"DELETE FROM store_items WHERE {AT}", *address)
            self._retire(old.version)

    def set_vector(self, address: Address, version: int, vector: Vector) -> None:
        if self._space is None:
            [(self._space,)] = self._transaction.rows(
                "UPDATE store_state SET vector_space = coalesce(vector_space, ?) RETURNING vector_space", vector.space
            )
        require_space(self._space, vector)
        self._transaction.execute(
            f"INSERT INTO store_vectors SELECT n, ?::float4[] FROM store_items WHERE {AT} AND version = ?"
            " ON CONFLICT (item) DO UPDATE SET vector = excluded.vector",
            *(_floats(vector), *address, version),
        )
        if self._lists_unembedded and (row := self._rows.get(address)) and row.version == version:
            self._transaction.execute(f"DELETE FROM store_unembedded WHERE {AT}", *address)

    def reset_vectors(self, space: str) -> None:
        self._space = space
        self._transaction.execute(_LOCK, list(range(256)))
        self._transaction.execute("DELETE FROM store_vectors")
        self._transaction.execute("UPDATE store_state SET vector_space = ?", space)
        self._transaction.execute(_LIST_UNEMBEDDED.format("(SELECT lists_unembedded FROM store_state)"))

    def list_unembedded(self) -> None:
        if not self._lists_unembedded:
            self._transaction.execute(_LOCK, list(range(256)))
            self._transaction.execute(_LIST_UNEMBEDDED.format(f"NOT {_HAS_VECTOR}"))
            self._transaction.execute("UPDATE store_state SET lists_unembedded = true")

    def sweep(self, now: float, limit: int) -> int:
        if self._first_expiry is None or self._first_expiry > now:
            return 0
        swept = self._transaction.rows(_SWEEP, float(now), limit)
        self._retire(max((version for (version,) in swept), default=0))
        return len(swept)

    def post(self, run_id: str, owner: str, address: str, payload: bytes, checksum: bytes) -> int | None:
        # Whoever holds a run's lock takes no stripe, so this cannot deadlock.
        self._transaction.lock(runs=[run_id])
        rows = self._transaction.rows(
            f"{POST_RECORD} AND EXISTS (SELECT FROM owners WHERE token = ?2) RETURNING id",
            *(run_id, owner, address, payload, checksum),
        )
        return int(rows[0][0]) if rows else None

    def _retire(self, version: int) -> None:
        if version > self._retired:
            self._retired = version
            self._transaction.execute(_RETIRE, version)


def _get(addresses: Sequence[Address]) -> Statement:
    return _GET, [address.namespace for address in addresses], [address.key for address in addresses]


def _is_live(row: ItemRow, now: float) -> bool:
    return row.expires_at is None or row.expires_at > now


def _floats(vector: Vector) -> list[float]:
    return [value if abs(value) > 1e-44 else 0.0 for value in map(float, vector.values)]  # or float4 would refuse it
