"""Search by meaning with pgvector: exact under a prefix with few items, and by an HNSW index under one with many.

The index covers the whole store and knows no filter, so it may offer too few items that a search accepts. A ranking
therefore goes on from its candidates to an exact comparison, which is paid for only if the page is not yet full.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from ..errors import StorageError
from ..storage import ITEM, LIVE_IN_RANGE, Address, ItemRow, Ranking
from .connection import Connection, ConnectionLost, Contended, Statement
from .server import Server, Transaction

log = logging.getLogger("perdure")

EXACT_UP_TO = 5000  # items under the prefix
_CANDIDATES = (100, 500)  # for each try. It explores twice as many, and pgvector allows 1,000.
# The index holds 16-bit numbers, which halves it and doubles the dimensions that it can have. Scores use all 32 bits.
_MOST_DIMENSIONS, _OLDEST_PGVECTOR = 4000, (0, 7)
_SECONDS_BETWEEN_BUILDS, _LONGEST_BUILD_SECONDS = 60, 86_400

_EXTENSION = "SELECT extnamespace::regnamespace::text, extversion FROM pg_extension WHERE extname = 'vector'"
_IS_LARGE = f"SELECT 1 FROM store_items WHERE {LIVE_IN_RANGE} OFFSET ? LIMIT 1"
_INDEXES = """SELECT relname::text, indisvalid FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
WHERE indrelid = 'store_vectors'::regclass AND relname ~ '^store_vectors_hnsw_[0-9]+$'"""


class VectorSearch:
    def __init__(self, server: Server, *, on_growing_large: Callable[[], None]) -> None:
        self._server, self._on_growing_large = server, on_growing_large
        self._pgvector, version = _extension(server)  # the schema that it is in
        self._can_index = tuple(map(int, version.split(".")[:2])) >= _OLDEST_PGVECTOR
        self._building = threading.Lock()
        self._next_build = -math.inf

    def rank(self, sql: Transaction, vector: list[float], scope: tuple[bytes, bytes, float], expected: int) -> Ranking:
        seen: set[Address] = set()
        for query in self._queries(sql, vector, scope, expected):
            for distance, *columns in sql.stream(*query, expected=expected):
                # A vector of zeros has no distance to anything.
                if not math.isnan(distance) and (row := ItemRow._make(columns)).address not in seen:
                    seen.add(row.address)
                    yield row, distance

    def _queries(
        self, sql: Transaction, vector: list[float], scope: tuple[bytes, bytes, float], expected: int
    ) -> Iterator[Statement]:
        """Ever wider searches, of which the last compares every vector in the scope."""
        pgvector, size = self._pgvector, len(vector)
        cosine = f"{pgvector}.cosine_distance(vector::{pgvector}.vector, (SELECT ?::float4[]::{pgvector}.vector))"
        select, order = f"SELECT {cosine}, {ITEM}", f"WHERE {LIVE_IN_RANGE} ORDER BY 1, namespace, key"
        if self._uses_index(sql, size, scope):
            half = f"{pgvector}.halfvec({size})"
            candidates = f"""(
                SELECT item, vector FROM store_vectors WHERE cardinality(vector) = {size}
                ORDER BY vector::{half} OPERATOR({pgvector}.<=>) ?::float4[]::{half} LIMIT ?
            ) near, LATERAL (SELECT * FROM store_items WHERE n = item OFFSET 0) items"""
            for count in _CANDIDATES:
                if count >= expected:
                    sql.execute(f"SET LOCAL hnsw.ef_search = {2 * count}")
                    yield f"{select} FROM {candidates} {order}", vector, vector, count, *scope
        yield f"{select} FROM store_items JOIN store_vectors ON item = n {order}", vector, *scope

    def _uses_index(self, sql: Transaction, size: int, scope: tuple[bytes, bytes, float]) -> bool:
        """The first search that could use the index starts to build it, so other stores never pay for its upkeep."""
        if not self._can_index or size > _MOST_DIMENSIONS or not sql.rows(_IS_LARGE, *scope, EXACT_UP_TO):
            return False
        if (_index_name(size), True) in sql.rows(_INDEXES):
            return True
        if time.monotonic() >= self._next_build and self._building.acquire(blocking=False):
            threading.Thread(target=self._build_or_warn, args=(size,), name="perdure-vectors", daemon=True).start()
        return False

    def _build_or_warn(self, size: int) -> None:
        try:
            self._on_growing_large()
            with closing(Connection(self._server.settings)) as connection:
                self._build(connection, size)
        except Contended:
            pass  # another process is building it, or the table is being vacuumed
        except StorageError as error:
            log.warning("Search by meaning stays exact for now, because its index could not be built. %s", error)
        finally:
            self._next_build = time.monotonic() + _SECONDS_BETWEEN_BUILDS
            self._building.release()

    def _build(self, connection: Connection, size: int) -> None:
        """Writes go on meanwhile. What a failed build left is dropped first, as is an index for another size."""
        schema, pgvector, name = f'"{self._server.settings.schema}"', self._pgvector, _index_name(size)
        no_other_build = ("LOCK TABLE store_vectors IN SHARE UPDATE EXCLUSIVE MODE NOWAIT",)
        _, indexes = self._server.fetch_on(connection, [no_other_build, (_INDEXES,)], self._server.timeout)
        if (name, True) in indexes:
            return
        statements = [
            *(["SET statement_timeout = 0", "SET lock_timeout = 0"] if connection.is_direct else []),
            *(f"DROP INDEX CONCURRENTLY IF EXISTS {schema}.{stale}" for stale, _ in indexes),
            f"""CREATE INDEX CONCURRENTLY IF NOT EXISTS {name} ON {schema}.store_vectors
            USING hnsw ((vector::{pgvector}.halfvec({size})) {pgvector}.halfvec_cosine_ops)
            WHERE cardinality(vector) = {size}""",
        ]
        for statement in statements:  # one at a time, since CONCURRENTLY cannot share a transaction
            connection.exchange([(statement,)], _LONGEST_BUILD_SECONDS)


def _index_name(size: int) -> str:
    return f"store_vectors_hnsw_{size}"


def _extension(server: Server) -> tuple[str, str]:
    """The schema and version of pgvector, which is created if it is missing."""
    if not (found := server.rows(_EXTENSION)):
        try:
            *_, found = server.fetch(
                ("SELECT pg_advisory_xact_lock(hashtextextended('pgvector', 0))",),
                ("CREATE EXTENSION IF NOT EXISTS vector SCHEMA public",),
                (_EXTENSION,),
            )
        except ConnectionLost:
            raise
        except StorageError as error:
            raise StorageError(
                f"Search by meaning needs pgvector in {server.settings}. Install it on the server, and have "
                "a superuser run: CREATE EXTENSION vector"
            ) from error
    [(schema, version)] = found
    return schema, version
