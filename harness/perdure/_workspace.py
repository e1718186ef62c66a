"""What a Runtime has open, and what it lends to nodes."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from perdure_checkpoint._backend import Backend
from perdure_checkpoint._errors import InvalidInput, PerdureError, StorageError
from perdure_checkpoint._sqlite import SqliteBackend
from perdure_checkpoint._threads import Threads, running_loop
from perdure_graph._builder import Graph
from perdure_graph._catalog import Catalog
from perdure_graph._engine import Engine

from . import _termination, _upkeep
from ._streams import Streams
from ._upkeep import Problem
from .store import AsyncStore, Embeddings, Store


class Workspace:
    def __init__(
        self,
        path: str | os.PathLike[str],
        graphs: Iterable[Graph[Any]],
        database: str | None,
        deps: Any,
        types: Iterable[Any],
        embeddings: Embeddings | None,
        clock: Callable[[], float],
        grace: float,
    ) -> None:
        if database is not None:
            raise InvalidInput("This version keeps its journal in the workspace, on SQLite. Leave `database` out.")
        self.path, self.deps, self.clock, self._grace = Path(path).expanduser().absolute(), deps, clock, grace
        self.catalog = Catalog(self._reading, types)
        self.catalog.add_all(graphs)
        self.backend = SqliteBackend(self.path)
        try:
            self.blocking_store = Store._attach(self.backend.database, self.catalog.shared_codec, clock, embeddings)
            self._owner = self.backend.enter()
        except BaseException:
            self.backend.close()
            raise
        self.threads = Threads()
        self.store = AsyncStore(self.blocking_store, self.threads)
        self.streams = Streams()
        self.live: Callable[..., None] = self.streams.live
        self.closed = False
        self._engine: Engine | None = None
        self._pid = os.getpid()
        _termination.acquire()

    def require_open(self) -> None:
        if self.closed:
            raise StorageError("The Runtime has been closed. Open a new one.")
        if self._pid != os.getpid():
            raise PerdureError("This Runtime was opened before the process forked. Open a new one in each process.")

    @property
    def engine(self) -> Engine:
        """The engine, which belongs to the event loop that first asks for it."""
        self.require_open()
        if self._engine is None:
            self._engine = Engine(self.backend, self._owner, self.threads, self.catalog, self, self.clock, self._grace)
            _termination.watch(self._engine)
        elif self._engine.loop is not running_loop():
            raise PerdureError("An AsyncRuntime belongs to one event loop. Open one for each, or share a Runtime.")
        return self._engine

    def backup(self, destination: Path) -> Path:
        """Made under another name and then renamed, so that a folder by this name is always a whole backup."""
        destination = destination.expanduser().absolute()
        if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
            raise InvalidInput(f"{destination} exists already. A backup needs a new or empty folder.")
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=f".{destination.name}-", dir=destination.parent) as scratch:
                (copy := Path(scratch, "workspace")).mkdir()
                self.backend.backup(copy / "checkpoints.db")
                copy.replace(destination)
        except OSError as error:
            raise StorageError(f"Cannot write to {destination}: {error.strerror}. Choose another folder.") from error
        return destination

    def verify(self) -> list[Problem]:
        return _upkeep.verify(self.backend) + [Problem(line) for line in self.blocking_store.verify()]

    async def stop(self) -> None:
        if self._engine and not self.closed:
            await self._engine.close()
            _termination.forget(self._engine)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.threads.close()
            self.backend.leave(self._owner)
            self.backend.close()
            _termination.release()

    @contextmanager
    def _reading(self) -> Iterator[Backend]:
        if self.closed:
            with closing(SqliteBackend(self.path)) as backend:
                yield backend
        else:
            yield self.backend
