"""`ctx.store`: the store, with each read and write of a node recorded."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

from perdure_checkpoint.storage import unpack_namespace, unpack_text
from perdure_checkpoint.system import Threads
from perdure_graph import Attempt, NodeStoreCalls

from .asynchronous import AsyncStore
from .batch import Batch, Write, writes_of
from .items import Item
from .store import Store

_READS = ("get", "item", "items", "keys", "namespaces", "search")
_WRITES = ("put", "delete", "increment", "apply")


def node_store(store: Store, threads: Threads, attempt: Attempt, blocking: bool) -> Store | AsyncStore:
    recorder = _Recorder(store, NodeStoreCalls(attempt))
    return _BlockingNodeStore(recorder) if blocking else _AsyncNodeStore(recorder, threads)


class _Recorder:
    def __init__(self, store: Store, calls: NodeStoreCalls) -> None:
        self.store, self.calls = store, calls

    async def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method in _READS:
            fetch = partial(getattr(self.store, method), *args, **kwargs)
            return await self.calls.read(method, [args, kwargs], fetch, self.store._codec().knowing(Item))
        if method == "apply":
            return await self._write(writes_of(*args, **kwargs))
        return (await self._write(writes_of(getattr(Batch(), method)(*args, **kwargs))))[0]

    def _write(self, writes: list[Write]) -> Awaitable[list[Any]]:
        only_increments = all(write.kind == "increment" for write in writes)
        return self.calls.write(
            [(write.kind, *write.address) for write in writes],
            [write.value for write in writes if write.kind == "put"],
            partial(self.store._apply, writes),
            partial(self._totals, writes) if only_increments else None,
        )

    def _totals(self, writes: list[Write]) -> list[Any]:
        addresses = (write.address for write in writes)
        return [self.store.get(unpack_namespace(space), unpack_text(key), default=0) for space, key in addresses]


class _AsyncNodeStore(AsyncStore):
    def __init__(self, recorder: _Recorder, threads: Threads) -> None:
        self._store, self._threads, self._owns_threads = recorder.store, threads, False
        self._recorder = recorder

    def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        if self._recorder.calls.is_live or method not in (*_READS, *_WRITES):
            return super()._call(method, args, kwargs)
        return self._recorder.call(method, args, kwargs)


class _BlockingNodeStore(Store):
    def __init__(self, recorder: _Recorder) -> None:
        vars(self).update(vars(recorder.store))
        self._recorder = recorder


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: _BlockingNodeStore, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if recorder.calls.is_live:
            return method(recorder.store, *args, **kwargs)
        return recorder.calls.blocking(partial(recorder.call, method.__name__, args, kwargs))

    return call


for _name in (*_READS, *_WRITES):
    setattr(_BlockingNodeStore, _name, _recorded(getattr(Store, _name)))
