"""`ctx.store`: the store, with each read and write of a node recorded."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

from perdure_checkpoint.storage import unpack_namespace, unpack_text
from perdure_checkpoint.system import Threads
from perdure_graph.calls import Attempt, NodeStoreCalls

from .asynchronous import AsyncStore
from .batch import Batch, Write, writes_of
from .items import Item
from .store import Store

_READS = ("get", "item", "items", "keys", "namespaces", "search")
_WRITES = ("put", "delete", "increment", "apply")


def blocking_node_store(store: Store, attempt: Attempt) -> Store:
    return _NodeStore(store, NodeStoreCalls(attempt))


def async_node_store(store: Store, attempt: Attempt) -> AsyncStore:
    return _AsyncNodeStore(_NodeStore(store, NodeStoreCalls(attempt)), attempt.process.threads)


class _NodeStore(Store):
    """Shares the database of the Runtime's store. The loop at the end of this module overrides its methods."""

    def __init__(self, store: Store, calls: NodeStoreCalls) -> None:
        vars(self).update(vars(store))
        self._unrecorded, self._calls = store, calls

    async def _record(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method in _READS:
            fetch = partial(getattr(self._unrecorded, method), *args, **kwargs)
            return await self._calls.read(method, [args, kwargs], fetch, self._codec().knowing(Item))
        if method == "apply":
            return await self._write(writes_of(*args, **kwargs))
        return (await self._write(writes_of(getattr(Batch(), method)(*args, **kwargs))))[0]

    def _write(self, writes: list[Write]) -> Awaitable[list[Any]]:
        only_increments = all(write.kind == "increment" for write in writes)
        return self._calls.write(
            [(write.kind, *write.address) for write in writes],
            [write.value for write in writes if write.kind == "put"],
            partial(self._apply, writes),
            partial(self._totals, writes) if only_increments else None,
        )

    def _totals(self, writes: list[Write]) -> list[Any]:
        addresses = (write.address for write in writes)
        return [self._unrecorded.get(unpack_namespace(space), unpack_text(key), default=0) for space, key in addresses]


class _AsyncNodeStore(AsyncStore):
    def __init__(self, store: _NodeStore, threads: Threads) -> None:
        self._store, self._threads, self._owns_threads = store._unrecorded, threads, False
        self._calls, self._record = store._calls, store._record

    def _bridge(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        if self._calls.is_live or name not in (*_READS, *_WRITES):
            return super()._bridge(name, args, kwargs)
        return self._record(name, args, kwargs)


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: _NodeStore, /, *args: Any, **kwargs: Any) -> Any:
        if self._calls.is_live:
            return method(self._unrecorded, *args, **kwargs)
        return self._calls.blocking(partial(self._record, method.__name__, args, kwargs))

    return call


for _name in (*_READS, *_WRITES):
    setattr(_NodeStore, _name, _recorded(getattr(Store, _name)))
