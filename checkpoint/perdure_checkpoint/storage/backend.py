"""What the engine needs from a database: the reads, the transitions, and here its commits, owners and upkeep."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from .fairness import Fairness
from .outbox import Outbox
from .retention import Retention
from .rows import Batch
from .schedules import Schedules
from .store import StoreBackend

T = TypeVar("T")


class Backend(Fairness, Outbox, Retention, Schedules):
    """Methods may be called from any thread, and block unless they say otherwise. A fault is a `StorageError`.

    Records and values are opaque bytes, and times come from the caller. The defaults suit SQLite, where a file lock
    shows at once whether an owner is alive.
    """

    store: StoreBackend
    server: Any = None  # the connections to a database that machines share, which history uses too
    poll_seconds = 0.05  # how often an idle worker looks for runs

    @abstractmethod
    def transact(self, work: Callable[[], T], *, wait: bool = True) -> T:
        """Call `work`, on this thread and as often as it takes, and commit one call: wholly, once, and to disk.

        Without `wait`, raise `WouldWait` at once if this could be held up by another writer or by a network.
        """

    def extend(self, owner: str, batch: Batch, now: float) -> bool:
        """An optional shortcut, outside `transact`, to commit one batch that `only_extends`.

        True if it is on disk. Otherwise the batch is given to `append`, which must not write it a second time.
        """
        return False

    def start_extending(self, owner: str, batch: Batch, now: float, done: Callable[[bool], None]) -> bool:
        """As `extend`, but on the running event loop, which it never blocks. False if it cannot be started so.

        Otherwise the loop later calls `done` with whether the batch is on disk.
        """
        return False

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def register_owner(self) -> str:
        """A new token, alive until it is unregistered or this process is taken for dead. It does not block."""

    @abstractmethod
    def unregister_owner(self, owner: str) -> None:
        """End a token's life. It does not block, and works after `close` too."""

    def has_lease(self, owner: str) -> bool:
        """Whether this process's token is sure to be alive now, with no need to ask the database. It does not block."""
        return True

    def wait_for_heartbeats(self) -> None:
        """Wait until every other owner of a run has either renewed its lease or been taken for dead."""

    def listening(self, wake: Callable[[], None]) -> AbstractContextManager[object]:
        """While open, may call `wake` from any thread when a run has become due. It does not block."""
        return nullcontext()

    @abstractmethod
    def overwrite_deleted(self) -> bool:
        """Leave no byte of a deleted row in the backend's own files. False if a reader is in the way for now."""

    @abstractmethod
    def shrink(self) -> None:
        """Give freed space back. Not inside a transaction."""

    @abstractmethod
    def backup(self, destination: Path) -> None:
        """Copy one committed moment to a new SQLite file, while others keep writing. See `RunRow.restored`."""
