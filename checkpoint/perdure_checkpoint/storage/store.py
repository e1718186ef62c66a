"""The key-value store's rows, and the SQL that both databases share. Values are opaque bytes at this layer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

from ..errors import InvalidInput
from .queries import at_most

T = TypeVar("T")

# A packed namespace ends each part with a zero byte, and writes a zero inside a part as 00 FF. UTF-8 has no FF, so
# namespaces sort as their tuples do, and those under a prefix are exactly the range from it to it plus FF.
_PAST_CHILDREN = b"\xff"
_END_OF_PART = re.compile(rb"\x00(?!\xff)")


def pack_text(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def unpack_text(packed: bytes) -> str:
    return packed.decode(errors="surrogatepass")


def pack_namespace(parts: Sequence[str]) -> bytes:
    return b"".join(pack_text(part).replace(b"\x00", b"\x00\xff") + b"\x00" for part in parts)


def unpack_namespace(packed: bytes) -> tuple[str, ...]:
    return tuple(unpack_text(part.replace(b"\x00\xff", b"\x00")) for part in _END_OF_PART.split(packed)[:-1])


def _just_after(packed: bytes) -> bytes:
    """The first bytes that sort after these."""
    return packed + b"\x00"


def _walk_namespaces(
    seek: Callable[[bytes], Sequence[bytes]], prefix: bytes, depth: int | None, after: bytes | None
) -> Iterator[bytes]:
    """Yield each namespace once, skipping its other items. `seek` gives those of the first few items from a start."""

    def past(namespace: bytes) -> bytes:
        parts = unpack_namespace(namespace)
        cut = depth is not None and len(parts) >= depth
        return pack_namespace(parts[:depth]) + _PAST_CHILDREN if cut else _just_after(namespace)

    start = prefix if after is None else max(prefix, past(after))
    while found := seek(start):
        for namespace in found:
            if namespace >= start:
                yield pack_namespace(unpack_namespace(namespace)[:depth])
                start = past(namespace)


class Address(NamedTuple):
    """A packed namespace and key. Addresses are ordered by their bytes."""

    namespace: bytes
    key: bytes


class ItemRow(NamedTuple):
    """An item of the KV store, as it is stored."""

    namespace: bytes
    key: bytes
    version: int
    created_at: float
    updated_at: float
    expires_at: float | None
    checksum: bytes
    body: bytes

    @property
    def address(self) -> Address:
        return Address(self.namespace, self.key)


class Vector(NamedTuple):
    """An embedding. `space` says how it was made: only vectors of one space can be compared."""

    space: str
    values: Sequence[float]


def require_space(stored: str | None, vector: Vector) -> None:
    if stored not in (None, vector.space):
        raise InvalidInput(
            f"The store's vectors were made with {stored}, but these embeddings have {vector.space}. "
            "Go back to the earlier embeddings, or call store.reindex() to embed every item anew."
        )


# The cast lets a body that was edited by hand, and so became text, reach the test of its checksum.
ITEM = ", ".join("CAST(body AS BLOB)" if name == "body" else name for name in ItemRow._fields)
AT = "namespace = ? AND key = ?"
LIVE = "(expires_at IS NULL OR expires_at > ?)"
LIVE_IN_RANGE = f"namespace >= ? AND namespace < ? AND {LIVE}"
POST_RECORD = """INSERT INTO mail (run_id, address, kind, payload, checksum)
SELECT id, ?3, 'record', ?4, ?5 FROM runs WHERE id = ?1 AND +owner = ?2"""

Ranking = Generator[tuple[ItemRow, float], None, None]


class Sql(Protocol):
    """One transaction of either database."""

    def rows(self, sql: str, /, *values: Any) -> list[Any]: ...

    def stream(self, sql: str, /, *values: Any, expected: int | None = None) -> Generator[Any, None, None]:
        """Yield rows as they are needed. `expected` is how many are likely to be enough."""


class StoreWriter(Protocol):
    """The store within one write. It reads what it has written."""

    def get(self, address: Address, now: float) -> ItemRow | None: ...

    def put(self, address: Address, body: bytes, checksum: bytes, now: float, expires_at: float | None) -> int:
        """Write an item, drop its vector, and return its version: higher than any that this address ever had."""

    def delete(self, address: Address) -> None: ...

    def set_vector(self, address: Address, version: int, vector: Vector) -> None:
        """Give an item a vector if it still has this version. The first vector fixes the space (`require_space`)."""

    def reset_vectors(self, space: str) -> None:
        """Drop every vector, and accept only this space from now on."""

    def sweep(self, now: float, limit: int) -> int:
        """Remove up to `limit` expired items, at a cost that follows their number, and count them."""

    def post(self, run_id: str, owner: str, address: str, payload: bytes, checksum: bytes) -> int | None:
        """Leave a run's own record as mail of the kind `record`, and return the mail's id.

        None, and no mail, unless `owner` has the run.
        """


class StoreBackend(ABC):
    """Every method blocks, and may be called from any thread.

    Each read sees one committed moment, and no item whose `expires_at` is at or before `now`. A prefix is a packed
    namespace, and covers itself and all below it. A `limit` of `None` is no limit.
    """

    _items_per_seek = 1  # in listing namespaces; more pay only where each query is a round trip

    @abstractmethod
    def write(self, addresses: Collection[Address], change: Callable[[StoreWriter], T]) -> T:
        """Call `change`, while nobody else can write these addresses, present or not. It touches no others.

        It may be called on another thread, and more than once. What one call did is on disk when this returns, and
        nothing is if it raised.
        """

    @abstractmethod
    def get(self, addresses: Sequence[Address], now: float) -> list[ItemRow]:
        """Those that exist, in the order given."""

    def keys(self, namespace: bytes, now: float, *, after: bytes | None, limit: int | None) -> list[bytes]:
        rows = self._rows(
            f"SELECT key FROM store_items WHERE namespace = ? AND key >= ? AND {LIVE} ORDER BY key LIMIT ?",
            *(namespace, b"" if after is None else _just_after(after), now, at_most(limit)),
        )
        return [key for (key,) in rows]

    def namespaces(
        self, prefix: bytes, now: float, *, depth: int | None, after: bytes | None, limit: int | None
    ) -> list[bytes]:
        """Those that hold an item, each cut to `depth` parts, once each and in order."""
        query = f"SELECT namespace FROM store_items WHERE {LIVE_IN_RANGE} ORDER BY 1 LIMIT {self._items_per_seek}"

        def read(sql: Sql) -> list[bytes]:
            def seek(start: bytes) -> list[bytes]:
                return [namespace for (namespace,) in sql.rows(query, start, prefix + _PAST_CHILDREN, now)]

            return list(islice(_walk_namespaces(seek, prefix, depth, after), limit))

        return self._view(read)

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
        """The accepted items in order of address."""
        start = (prefix, b"") if after is None else max((prefix, b""), (after.namespace, _just_after(after.key)))
        query = f"WHERE (namespace, key) >= (?, ?) AND namespace < ? AND {LIVE}"
        if without_vector:
            query += " AND NOT EXISTS (SELECT 1 FROM store_vectors WHERE item = n)"
        query += " ORDER BY namespace, key"

        def read(sql: Sql) -> list[ItemRow]:
            select = f"SELECT {ITEM} FROM {self._may_lack_vector(sql) if without_vector else 'store_items'} {query}"
            with closing(sql.stream(select, *start, prefix + _PAST_CHILDREN, now, expected=limit)) as rows:
                return list(islice(filter(accept, map(ItemRow._make, rows)), limit))

        return self._view(read)

    @abstractmethod
    def require_vectors(self) -> None:
        """Raise an error that says what to install, if `nearest` could not work."""

    def nearest(
        self, prefix: bytes, now: float, accept: Callable[[ItemRow], bool], vector: Vector, limit: int
    ) -> list[tuple[ItemRow, float]]:
        """The accepted items that are most like a vector, best first, each with its cosine similarity."""
        self.require_vectors()

        def read(sql: Sql) -> list[tuple[ItemRow, float]]:
            require_space(vector_space(sql), vector)
            with closing(self._rank(sql, vector, (prefix, prefix + _PAST_CHILDREN, now), limit)) as ranking:
                page = islice(((row, 1 - distance) for row, distance in ranking if accept(row)), limit)
                return sorted(page, key=lambda found: -found[1])

        return self._view(read)

    @abstractmethod
    def _view(self, read: Callable[[Sql], T]) -> T:
        """Call `read` with a transaction that sees one committed moment."""

    @abstractmethod
    def _rank(self, sql: Any, vector: Vector, scope: tuple[bytes, bytes, float], expected: int) -> Ranking:
        """Yield items with their cosine distance, nearest first, except that one which an index missed comes late.

        `scope` has the values for `LIVE_IN_RANGE`.
        """

    def _may_lack_vector(self, sql: Sql) -> str:
        """A FROM clause that has every item with no vector, and perhaps others."""
        return "store_items"

    def _rows(self, query: str, *values: Any) -> list[Any]:
        return self._view(lambda sql: sql.rows(query, *values))


def vector_space(sql: Sql) -> str | None:
    space: str | None = sql.rows("SELECT vector_space FROM store_state")[0][0]
    return space
