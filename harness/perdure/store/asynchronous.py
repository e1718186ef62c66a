"""The store for async code."""

from collections.abc import Awaitable
from typing import Any, Self

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import Threads, awaitable
from perdure_graph.calls import must_await

from .arguments import shown
from .store import Store

_checked = must_await("ctx.store")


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

    def _bridge(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        return self._threads.run(lambda: getattr(self._store, name)(*args, **kwargs))

    get = _checked(awaitable(Store.get))
    item = _checked(awaitable(Store.item))
    items = _checked(awaitable(Store.items))
    put = _checked(awaitable(Store.put))
    delete = _checked(awaitable(Store.delete))
    increment = _checked(awaitable(Store.increment))
    apply = _checked(awaitable(Store.apply))
    keys = _checked(awaitable(Store.keys))
    namespaces = _checked(awaitable(Store.namespaces))
    search = _checked(awaitable(Store.search))
    reindex = _checked(awaitable(Store.reindex))
    sweep = _checked(awaitable(Store.sweep))
    verify = _checked(awaitable(Store.verify))
