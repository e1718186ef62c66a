"""What the key-value store needs from a database. Values are opaque bytes here: the store gives them meaning."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ..errors import InvalidInput

T = TypeVar("T")

# A packed namespace ends each part with a zero byte, and writes a zero inside a part as 00 FF. UTF-8 has no FF, so
# namespaces sort as their tuples do, and those under a prefix are exactly the range from it to it plus FF.
PAST_CHILDREN = b"\xff"
_END_OF_PART = re.compile(rb"\x00(?!\xff)")


def pack_text(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def unpack_text(packed: bytes) -> str:
    return packed.decode(errors="surrogatepass")


def pack_namespace(parts: Sequence[str]) -> bytes:
    return b"".join(pack_text(part).replace(b"\x00", b"\x00\xff") + b"\x00" for part in parts)


def unpack_namespace(packed: bytes) -> tuple[str, ...]:
    return tuple(unpack_text(part.replace(b"\x00\xff", b"\x00")) for part in _END_OF_PART.split(packed)[:-1])


def just_after(packed: bytes) -> bytes:
    """The first bytes that sort after these."""
    return packed + b"\x00"


def walk_namespaces(
    seek: Callable[[bytes], Sequence[bytes]], prefix: bytes, depth: int | None, after: bytes | None
) -> Iterator[bytes]:
    """`StoreBackend.namespaces`, given a way to find those of the next few items. It skips the rest of each one's."""

    def past(namespace: bytes) -> bytes:
        parts = unpack_namespace(namespace)
        cut = depth is not None and len(parts) >= depth
        return pack_namespace(parts[:depth]) + PAST_CHILDREN if cut else just_after(namespace)

    start = prefix if after is None else max(prefix, past(after))
    while found := seek(start):
        for namespace in found:
            if namespace >= start:
                yield pack_namespace(unpack_namespace(namespace)[:depth])
                start = past(namespace)


POST_RECORD = """INSERT INTO mail (run_id, address, kind, payload, checksum)
SELECT id, ?3, 'record', ?4, ?5 FROM runs WHERE id = ?1 AND +owner = ?2"""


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


class StoreBackend(Protocol):
    """Every method blocks, and may be called from any thread.

    Each read sees one committed moment, and no item whose `expires_at` is at or before `now`. A prefix is a packed
    namespace, and covers itself and all below it. A `limit` of `None` is no limit.
    """

    def write(self, addresses: Collection[Address], change: Callable[[StoreWriter], T]) -> T:
        """Call `change`, while nobody else can write these addresses, present or not. It touches no others.

        It may be called on another thread, and more than once. What one call did is on disk when this returns, and
        nothing is if it raised.
        """

    def get(self, addresses: Sequence[Address], now: float) -> list[ItemRow]:
        """Those that exist, in the order given."""

    def keys(self, namespace: bytes, now: float, *, after: bytes | None, limit: int | None) -> list[bytes]: ...

    def namespaces(
        self, prefix: bytes, now: float, *, depth: int | None, after: bytes | None, limit: int | None
    ) -> list[bytes]:
        """Those that hold an item, each cut to `depth` parts, once each and in order."""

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

    def require_vectors(self) -> None:
        """Raise an error that says what to install, if `nearest` could not work."""

    def nearest(
        self, prefix: bytes, now: float, accept: Callable[[ItemRow], bool], vector: Vector, limit: int
    ) -> list[tuple[ItemRow, float]]:
        """The accepted items that are most like a vector, best first, each with its cosine similarity."""
