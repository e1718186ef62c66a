"""The blocking store."""

import os
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from perdure_checkpoint.codec import Codec, bounded, loads, with_lists
from perdure_checkpoint.errors import InvalidInput, NotStorable
from perdure_checkpoint.opening import open_backend
from perdure_checkpoint.storage import (
    Address,
    Backend,
    ItemRow,
    StoreBackend,
    StoreWriter,
    unpack_namespace,
    unpack_text,
)

from .arguments import Namespace, address_of, label, packed_key, packed_namespace, shown, whole_number
from .batch import Batch, Number, Write, perform, writes_of
from .embeddings import Embeddings, Index
from .filters import Where, matcher
from .items import Item, body_of, damage_report, is_damaged, item_of, value_of

_DEFAULT_NEAREST = 10
_SWEPT_PER_WRITE = 16
_SWEPT_PER_COMMIT = 1000


class Store:
    """A workspace's key-value store. Any number of threads and processes may use it at once.

    `types` names the classes that values may have. Each write is on disk when it returns. With `plain=True`, a read
    gives values as ordinary JSON, and needs none of their classes.
    """

    _owned: Backend | None = None

    def __init__(
        self,
        workspace: str | os.PathLike[str],
        *,
        database: str | None = None,
        types: Iterable[Any] = (),
        embeddings: Embeddings | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if not isinstance(types, Iterable):
            raise InvalidInput(f"types is a list of classes, as in types=[Order], not {shown(types)}.")
        codec = Codec(types)
        backend = open_backend(Path(workspace), database)
        try:
            self._start(backend.store, lambda: codec, clock, embeddings)
        except BaseException:
            backend.close()
            raise
        self._owned = backend

    @classmethod
    def _attach(
        cls,
        backend: StoreBackend,
        codec: Callable[[], Codec],
        clock: Callable[[], float],
        embeddings: Embeddings | None,
    ) -> Self:
        """The store in a database that its caller has opened, and will close."""
        store = cls.__new__(cls)
        store._start(backend, codec, clock, embeddings)
        return store

    def _start(
        self,
        backend: StoreBackend,
        codec: Callable[[], Codec],
        clock: Callable[[], float],
        embeddings: Embeddings | None,
    ) -> None:
        self._backend = backend
        self._codec = codec
        self._clock = clock
        self._index = None if embeddings is None else Index(embeddings, backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database. The store of a Runtime stays open until the Runtime closes."""
        if self._owned:
            self._owned.close()

    def get(self, namespace: Namespace, key: str, *, default: Any = None, plain: bool = False) -> Any:
        """The value, or `default` if there is no such item."""
        rows = self._backend.get([address_of(namespace, key)], self._clock())
        return value_of(rows[0], self._codec_for(plain)) if rows else default

    def item(self, namespace: Namespace, key: str, *, plain: bool = False) -> Item | None:
        """The value with its version and times."""
        return next(iter(self.items(namespace, [key], plain=plain).values()), None)

    def items(self, namespace: Namespace, keys: Iterable[str], *, plain: bool = False) -> dict[str, Item]:
        """Those of the keys that exist, with their items, all as of one moment."""
        if isinstance(keys, str) or not isinstance(keys, Iterable):
            raise InvalidInput(f"items takes a list of keys. Write [{shown(keys)}], or call item().")
        packed = packed_namespace(namespace)
        rows = self._backend.get(
            [Address(packed, packed_key(key)) for key in with_lists(bounded(keys, "the keys"))], self._clock()
        )
        return {unpack_text(row.key): item_of(row, self._codec_for(plain)) for row in rows}

    def put(
        self,
        namespace: Namespace,
        key: str,
        value: Any,
        *,
        ttl: float | timedelta | None = None,
        if_version: int | None = None,
    ) -> int:
        """Store a value, for `ttl` seconds or for good, and return its version.

        With `if_version`, raise `VersionConflict` unless the item has that version. 0 means that it must not exist.
        """
        version: int = self.apply(Batch().put(namespace, key, value, ttl=ttl, if_version=if_version))[0]
        return version

    def delete(self, namespace: Namespace, key: str, *, if_version: int | None = None) -> bool:
        """Remove an item, and say whether there was one."""
        existed: bool = self.apply(Batch().delete(namespace, key, if_version=if_version))[0]
        return existed

    def increment(self, namespace: Namespace, key: str, by: Number = 1, *, ttl: float | timedelta | None = None) -> Any:
        """Add to a number, which starts from 0, and return the sum. `ttl` applies only if this creates the item."""
        return self.apply(Batch().increment(namespace, key, by, ttl=ttl))[0]

    def apply(self, batch: Batch) -> list[Any]:
        """Make all of a batch's writes or none, and return what each would have returned alone."""
        return self._apply(writes_of(batch))

    def _apply(
        self, writes: list[Write], before_commit: Callable[[StoreWriter, list[Any]], None] | None = None
    ) -> list[Any]:
        bodies = [self._body(write) if write.kind == "put" else b"null" for write in writes]
        vectors = self._index.vectors(map(loads, bodies)) if self._index else [None] * len(writes)

        def change(writer: StoreWriter) -> list[Any]:
            now = self._clock()  # read under the lock, or an item could expire during the wait and still be written on
            results = [perform(writer, now, *each) for each in zip(writes, bodies, vectors, strict=True)]
            writer.sweep(now, len(writes) + _SWEPT_PER_WRITE)  # more than was added, so that no backlog can grow
            if before_commit:
                before_commit(writer, results)
            return results

        return self._backend.write({write.address for write in writes}, change)

    def keys(self, namespace: Namespace, *, after: str | None = None, limit: int | None = None) -> list[str]:
        """The keys of exactly this namespace, in order. For the next page, pass the last one as `after`."""
        keys = self._backend.keys(
            packed_namespace(namespace),
            self._clock(),
            after=None if after is None else packed_key(after),
            limit=whole_number("limit", limit),
        )
        return [unpack_text(key) for key in keys]

    def namespaces(
        self,
        prefix: Namespace = (),
        *,
        depth: int | None = None,
        after: Namespace | None = None,
        limit: int | None = None,
    ) -> list[tuple[str, ...]]:
        """The namespaces at or under a prefix that hold items, in order, each cut to its first `depth` parts."""
        namespaces = self._backend.namespaces(
            packed_namespace(prefix),
            self._clock(),
            depth=whole_number("depth", depth, least=len(prefix)),
            after=None if after is None else packed_namespace(after),
            limit=whole_number("limit", limit),
        )
        return [unpack_namespace(namespace) for namespace in namespaces]

    def search(
        self,
        prefix: Namespace = (),
        *,
        where: Where | None = None,
        key: str | None = None,
        query: str | None = None,
        after: Item | tuple[Namespace, str] | None = None,
        limit: int | None = None,
        plain: bool = False,
        on_damage: Callable[[tuple[str, ...], str], object] | None = None,
    ) -> list[Item]:
        """The items at or under a prefix that match `where` and have any `key` given, in order of namespace and key.

        For the next page, pass the last item, or its namespace and key, as `after`. With `query`, the items closest to
        it in meaning come first, and `limit` is 10 unless given. A damaged item raises `CorruptJournal`, or is left out
        if there is an `on_damage` to call with its namespace and key.
        """
        packed, matches, limit = packed_namespace(prefix), matcher(where), whole_number("limit", limit)
        codec, wanted = self._codec_for(plain), None if key is None else packed_key(key)

        def accept(row: ItemRow) -> bool:
            if wanted not in (None, row.key):
                return False
            if on_damage and is_damaged(row):
                on_damage(unpack_namespace(row.namespace), unpack_text(row.key))
                return False
            return matches(row)

        if query is None:
            rows = self._backend.scan(packed, self._clock(), accept, after=_position(after), limit=limit)
            return [item_of(row, codec) for row in rows]
        if after is not None:
            raise InvalidInput("A search by meaning has no pages. Leave out after, and raise limit.")
        index = self._require_index()
        vector = index.query(query)
        index.catch_up(packed, self._clock())
        found = self._backend.nearest(
            packed, self._clock(), accept, vector, _DEFAULT_NEAREST if limit is None else limit
        )
        return [item_of(row, codec, score) for row, score in found]

    def reindex(self) -> int:
        """Embed every item anew, after a change of `Embeddings`, and count those that have text."""
        return self._require_index().rebuild(self._clock())

    def sweep(self) -> int:
        """Remove all expired items now, and count them. They are invisible already, and each write removes a few."""
        now, total = self._clock(), 0
        while swept := self._backend.write((), lambda writer: writer.sweep(now, _SWEPT_PER_COMMIT)):
            total += swept
        return total

    def verify(self) -> list[str]:
        """Test every item's checksum, and return a message for each that is damaged."""
        return [damage_report(row) for row in self._backend.scan(b"", self._clock(), is_damaged)]

    def _codec_for(self, plain: bool) -> Codec | None:
        return None if plain else self._codec()

    def _body(self, write: Write) -> bytes:
        try:
            return body_of(write.value, self._codec())
        except NotStorable as error:
            # The codec's advice is for users of a Runtime.
            alone = " For a Store on its own, that is Store(types=[...])." if "types=[" in str(error) else ""
            raise NotStorable(f"The item {label(write.address)} was not written. {error}{alone}") from None

    def _require_index(self) -> Index:
        if self._index is None:
            raise InvalidInput(
                "This store has no embedding function, so it cannot search by meaning. "
                "Pass embeddings=Embeddings(your_function) to the Store or Runtime."
            )
        return self._index


def _position(after: Item | tuple[Namespace, str] | None) -> Address | None:
    match after:
        case None:
            return None
        case Item(namespace=namespace, key=key):
            return address_of(namespace, key)
        case (namespace, key):
            return address_of(namespace, key)
    raise InvalidInput(f"after is the last item of a page, or its (namespace, key), not {shown(after)}.")
