"""The `ctx` that nodes and tools are given: the engine's recorded calls, and the store."""

from typing import cast

from perdure_checkpoint.system import running_loop
from perdure_graph.calls import Attempt, BaseContext, BaseSyncContext
from perdure_graph.current import CURRENT

from .store import AsyncStore, Store, async_node_store, blocking_node_store

__all__ = ["Context", "SyncContext", "current_context"]


class Context(BaseContext):
    """The second argument of an async node. Each call is recorded, and gives the same result when the node reruns."""

    def __init__(self, attempt: Attempt, store: Store) -> None:
        super().__init__(attempt)
        self._store = store

    @property
    def store(self) -> AsyncStore:
        """The KV store. A node's reads and writes are recorded and replayed. Inside a step they are live."""
        return async_node_store(self._store, self._attempt)


class SyncContext(BaseSyncContext):
    """The second argument of a plain node, which runs in a thread. Its methods are those of `Context`, blocking."""

    def __init__(self, attempt: Attempt, store: Store) -> None:
        super().__init__(attempt)
        self._store = store

    @property
    def store(self) -> Store:
        if running_loop() is self._attempt.loop:  # an async function behind a lambda or a decorator, which will await
            return cast(Store, async_node_store(self._store, self._attempt))
        return blocking_node_store(self._store, self._attempt)


def current_context() -> Context | SyncContext | None:
    """The `ctx` of the node that is running, or None outside a node."""
    attempt: Attempt | None = CURRENT.get()
    return attempt.context() if attempt and attempt.in_node else None
