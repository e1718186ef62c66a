"""The store for async code."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import Threads
from perdure_graph.calls import must_await

from .arguments import shown
from .store import Store

P = ParamSpec("P")
T = TypeVar("T")


def _awaitable(
    method: Callable[Concatenate[Store, P], T],
) -> Callable[Concatenate["AsyncStore", P], Coroutine[Any, Any, T]]:
    @must_await("ctx.store")
    @wraps(method)
    async def call(self: "AsyncStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._call(method.__name__, args, kwargs)
        return result

    return call


class AsyncStore:
    """The methods of a `Store`, awaitable. Each runs on a thread, so cancelling one does not stop its write."""

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise InvalidInput(f"AsyncStore wraps a Store, not {shown(store)}. Write AsyncStore(Store(workspace)).")
        self._store, self._threads, self._owns_threads = store, Threads(), True

    @classmethod
    def _attach(cls, store: Store, threads: Threads) -> Self:
        """The store on threads that its caller has started, and will end."""
        attached = cls.__new__(cls)
        attached._store, attached._threads, attached._owns_threads = store, threads, False
        return attached

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the `Store`."""
        await self._threads.run(self._store.close)
        if self._owns_threads:
            self._threads.close()

    def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        return self._threads.run(partial(getattr(self._store, method), *args, **kwargs))

    get = _awaitable(Store.get)
    item = _awaitable(Store.item)
    items = _awaitable(Store.items)
    put = _awaitable(Store.put)
    delete = _awaitable(Store.delete)
    increment = _awaitable(Store.increment)
    apply = _awaitable(Store.apply)
    keys = _awaitable(Store.keys)
    namespaces = _awaitable(Store.namespaces)
    search = _awaitable(Store.search)
    reindex = _awaitable(Store.reindex)
    sweep = _awaitable(Store.sweep)
    verify = _awaitable(Store.verify)
