"""What a Runtime has open, and what it lends to nodes."""

import asyncio
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perdure_checkpoint.errors import InvalidInput, NotFound, PerdureError, StorageError
from perdure_checkpoint.opening import open_backend
from perdure_checkpoint.storage import Backend, Labels
from perdure_checkpoint.system import (
    Threads,
    create_private_folder,
    in_forked_child,
    no_fork,
    replace,
    running_loop,
    sync_folder,
)
from perdure_graph.calls import Attempt
from perdure_graph.definition import Graph
from perdure_graph.engine import Catalog, DepsFor, Engine

from ..context import Context, SyncContext
from ..store import AsyncStore, Embeddings, Namespace, Store
from ..telemetry import add_source, remove_source
from . import termination, upkeep, verifying
from .erasing import erase_items, erase_threads
from .monitor import Monitor
from .notices import Notifier, Notify, subscribe
from .recorder import Recorder
from .steering import SteeringMessage
from .streams import Streams
from .upkeep import Problem

if TYPE_CHECKING:
    from perdure_session import History

    from .history import AsyncHistory


class Workspace:
    def __init__(
        self,
        path: str | os.PathLike[str],
        graphs: Iterable[Graph[Any]],
        database: str | None,
        deps: Any,
        deps_for: DepsFor | None,
        notify: Notify | None,
        types: Iterable[Any],
        embeddings: Embeddings | None,
        clock: Callable[[], float],
        grace: float,
        max_crashes: int | None,
    ) -> None:
        self._max_crashes, self._deps_for, self.notify = max_crashes, deps_for, notify
        self.path, self._deps, self.clock, self._grace = Path(path).expanduser().absolute(), deps, clock, grace
        self.catalog = Catalog(self._reading, types, clock)
        self.catalog.add_all(graphs)
        self._open_backend = partial(open_backend, self.path, database)
        self.backend = self._open_backend()
        try:
            self.blocking_store = Store._attach(self.backend.store, self.catalog.shared_codec, clock, embeddings)
            if notify:
                subscribe(self.backend, clock())
            self._owner = self.backend.register_owner()
        except BaseException:
            self.backend.close()
            raise
        self.threads = Threads()
        self.store = AsyncStore._attach(self.blocking_store, self.threads)
        self.streams = Streams()
        self.recorder = Recorder(self.path, self.backend, clock)
        name = repr(self.backend) if self.backend.server else os.path.realpath(self.path)
        self.monitor = Monitor(name, self.backend, self.recorder, self.catalog, clock)
        self._history: History | None = None
        self._history_lock = threading.Lock()
        self.closed = self._hung_up = False
        self._engine: Engine | None = None
        self._notifier: Notifier | None = None
        self._inherited = False
        _open.add(self)
        add_source(self.monitor)
        termination.acquire()

    def require_open(self) -> None:
        if self._inherited:
            raise StorageError("This Runtime was opened before the process forked. Open a new one in each process.")
        if self.closed:
            raise StorageError("The Runtime has been closed. Open a new one.")

    @property
    def is_stopping(self) -> bool:
        """Whether it is draining its runs, or has closed."""
        return self.closed or termination.under_way or bool(self._engine and self._engine.closing)

    @property
    def engine(self) -> Engine:
        """The engine, which belongs to the event loop that first asks for it."""
        self.require_open()
        if self._engine is None:
            self._engine = Engine(
                self.backend,
                self._owner,
                self.threads,
                self.catalog,
                deps=self._deps,
                deps_for=self._deps_for,
                make_context=self._context,
                on_live_event=self.streams.publish,
                clock=self.clock,
                grace=self._grace,
                max_crashes=self._max_crashes,
            )
            self._engine.steer = lambda *message: SteeringMessage(self.engine, *message).send()
            self._engine.committer.listeners.add(self.recorder.wake)
            self._notifier = Notifier(self._engine, self.notify) if self.notify else None
            termination.watch(self._engine)
        elif self._engine.loop is not running_loop():
            raise PerdureError("An AsyncRuntime belongs to one event loop. Open one for each, or share a Runtime.")
        return self._engine

    def _context(self, attempt: Attempt, blocking: bool) -> Context | SyncContext:
        return (SyncContext if blocking else Context)(attempt, self.blocking_store)

    def history(self) -> "History":
        with no_fork:
            from .history import CurrentHistory

        def catch_up() -> None:
            self.require_open()
            self.recorder.catch_up()

        self.require_open()
        with no_fork, self._history_lock:
            try:
                self._history = self._history or CurrentHistory(self.recorder.place, catch_up, self.clock)
            except StorageError as error:
                raise self.recorder.explained(error) from error.__cause__
            return self._history

    def async_history(self) -> "AsyncHistory":
        with no_fork:
            from .history import AsyncHistory

        return AsyncHistory(self.history, self.threads)

    def prune(self, before: float, keep_last: int) -> int:
        return upkeep.prune(self.backend, before, keep_last, self.recorder.secure())

    async def delete_thread(self, thread: str) -> int:
        await self.threads.run(self.recorder.secure)  # what was spent outlives the journal
        (count,) = await self._delete_from_journal([thread])
        if isinstance(count, BaseException):
            # History outlasts a journal that was replaced, and has the rows that a host wrote under this name.
            if isinstance(count, NotFound) and await self.threads.run(self.recorder.erase, thread):
                return 0
            raise count
        try:
            await self.threads.run(self.recorder.erase, thread)
        except StorageError as error:
            raise StorageError(
                f"Thread {thread!r} was deleted, but its history stays until that can next be written. {error}"
            ) from error
        await self.threads.run(self.backend.shrink)
        return count

    async def erase(self, labels: Labels, namespace: Namespace | None) -> int:
        count = await erase_threads(self.engine, self.recorder, labels, self._delete_from_journal)
        if namespace is not None:
            await self.threads.run(erase_items, self.blocking_store, namespace)
        await self.threads.run(self.recorder.erase_labelled, labels)
        return count

    async def _delete_from_journal(self, threads: list[str]) -> list[int | BaseException]:
        """For each thread, how many runs went, or why none did."""
        delete, outcomes = partial(self.engine.committer.write, self.backend.delete), dict[str, int | BaseException]()
        for _ in range(2):  # since a run may end on a thread just after history has caught up
            if left := [thread for thread in threads if thread not in outcomes]:
                # History keeps a thread's spending by model and day, which only its records say.
                up_to = await self.threads.run(self.recorder.secure)
                tried = await asyncio.gather(*(delete(thread, up_to) for thread in left), return_exceptions=True)
                outcomes |= {thread: each for thread, each in zip(left, tried, strict=True) if each is not None}
        await self.threads.run(self._forget_deleted)
        return [outcomes[thread] if thread in outcomes else _history_is_behind(thread) for thread in threads]

    def _forget_deleted(self) -> None:
        """What has been deleted must not stay in memory either. A deletion takes children's threads with it."""
        warm = self.catalog.warm
        warm.forget([thread for thread in warm.threads() if not self.backend.last_started(thread)])

    def backup(self, destination: Path) -> Path:
        """Made under another name and then renamed, so that a folder by this name is always a whole backup."""
        destination = destination.expanduser().absolute()
        if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
            raise InvalidInput(f"{destination} exists already. A backup needs a new or empty folder.")
        try:
            create_private_folder(destination.parent)
            with tempfile.TemporaryDirectory(prefix=f".{destination.name}-", dir=destination.parent) as scratch:
                create_private_folder(copy := Path(scratch, "workspace"))
                # History goes first: a copy that is behind its journal catches up, as it would after a crash.
                self.recorder.backup(copy)
                self.backend.backup(copy / "checkpoints.db")
                # Or a power cut could bring back the copies' deleted journals, which would roll them back.
                for folder in (*copy.glob("*/"), copy):
                    sync_folder(folder)
                replace(copy, destination)
            for folder in destination.parents:
                sync_folder(folder)
        except OSError as error:
            raise StorageError(f"Cannot write to {destination}: {error.strerror}. Choose another folder.") from error
        return destination

    def verify(self) -> list[Problem]:
        try:
            lines = self.blocking_store.verify()
        except StorageError as error:
            lines = [str(error)]
        lines += self.recorder.verify()
        return verifying.verify(self.backend) + [Problem(line) for line in lines]

    async def stop(self) -> None:
        if self.notify and not self.closed and not self.is_stopping:
            await self.engine.drain()
            assert self._notifier
            await self._notifier.flush()
        if self._engine and not self.closed:
            await self._engine.close()
            termination.forget(self._engine)
        remove_source(self.monitor)
        if not self.closed:
            await self.threads.run(self._close_history)
            await self.threads.run(self._hang_up)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            remove_source(self.monitor)
            self.threads.close()
            self._hang_up()
            termination.release()

    def _hang_up(self) -> None:
        if not self._hung_up:
            self._hung_up = True
            self.backend.unregister_owner(self._engine.ownership.token if self._engine else self._owner)
            self.backend.close()

    def _close_history(self) -> None:
        with self._history_lock:
            self.recorder.close()
            if self._history:
                self._history.close()

    @contextmanager
    def _reading(self) -> Iterator[Backend]:
        if self.closed or self._hung_up:
            with closing(self._open_backend()) as backend:
                yield backend
        else:
            yield self.backend


def _history_is_behind(thread: str) -> StorageError:
    return StorageError(
        f"Thread {thread!r} was not deleted, because history does not have all of it yet. Try again when nothing "
        "has history locked, or after `perdure rebuild-history` if it is damaged."
    )


def _disown_in_child() -> None:
    # All that it has open is the parent's, so closing it must do nothing.
    for workspace in _open:
        workspace._inherited = workspace.closed = True


_open: weakref.WeakSet[Workspace] = weakref.WeakSet()
in_forked_child(_disown_in_child)
