"""The one way that Perdure opens, migrates and shares a SQLite file."""

import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import apsw

from ..errors import NewerFormat, StorageError, WouldWait
from ..system import create_private_file, create_private_folder, in_forked_child, no_fork, sync_folder
from .log_guard import LogGuard

_REMEDIES: dict[type[Exception], str] = {
    apsw.BusyError: "Another process has held its write lock for too long; try again, or stop that process.",
    apsw.CorruptError: "The file is damaged; restore it from a backup.",
    apsw.FullError: "Free some disk space and try again.",
    UnicodeDecodeError: "The file is damaged; restore it from a backup.",
    apsw.NotADBError: "It is not a SQLite database; move it away, or choose another folder.",
}
_USUAL_REMEDY = "Check that the disk works and that you can write to the folder."
_FAULTS: tuple[type[Exception], ...] = (
    *_REMEDIES,
    apsw.CantOpenError,
    apsw.IOError,
    apsw.PermissionsError,
    apsw.ReadOnlyError,
)
_IDLE_READERS = 4
_jitter = random.SystemRandom()  # which leaves the seeded sequences of the program alone
_open: "weakref.WeakSet[Database]" = weakref.WeakSet()
_abandoned: set[Path] = set()  # files that this process can no longer use safely


@dataclass(frozen=True)
class Schema:
    """What a file holds. Its format version is the number of migrations applied to it."""

    name: str
    application_id: int
    migrations: Sequence[str]
    synchronous: str = "full"


class Database:
    """A SQLite file in WAL mode that any number of threads and processes may use at once.

    Opening creates or migrates the file. One that belongs to another program, or to a later version, is refused
    before anything is written. Faults of the disk or the file are raised as `StorageError`. A new file, and
    any new folder above it, is private to its owner. SQLite gives the log the permissions of the file.

    A forked child inherits SQLite's record of the locks that it holds on a file, but not the locks. So a fork waits
    until no connection is in use, and the child closes them all, after which it can open the file afresh.
    """

    def __init__(
        self,
        path: Path,
        schema: Schema,
        *,
        busy_seconds: float = 5.0,
        prepare: Callable[[apsw.Connection], None] | None = None,
    ) -> None:
        self.path = path.absolute()
        self.closed = self._inherited = False
        self._schema = schema
        self._busy_seconds = busy_seconds
        self._busy_handler = _BusyHandler(busy_seconds)  # of the writing connection
        self._prepare = prepare
        self._write_lock = threading.RLock()
        self._readers_lock = threading.Lock()
        self._readers: list[apsw.Connection] = []
        try:
            create_private_folder(self.path.parent)
        except OSError as error:
            raise StorageError(
                f"Cannot create the folder {self.path.parent}: {error.strerror}. Choose a folder that you can write to."
            ) from error
        if _abandoned and self.path.resolve() in _abandoned:
            raise StorageError(
                f"{self.path} was in use when this process was forked, so it cannot be opened here. Fork outside any "
                "transaction, or use multiprocessing's spawn method."
            )
        inherits_log = os.path.exists(f"{self.path}-wal")
        with self._in_use():
            with self._opening():
                self._guard = LogGuard.join(self.path)
            self._leave_guard = weakref.finalize(self, self._guard.leave)
            self._leave_guard.atexit = False  # since other threads may still be writing
            try:
                self._writer = self._connect()
            except BaseException:
                self._leave_guard()
                raise
            self._writer.set_busy_handler(self._busy_handler)
            _open.add(self)
            try:
                self._migrate()
                if inherits_log and schema.synchronous == "full":
                    # After a failed fsync, the OS may hold pages of the log that it will never write. They read back
                    # well, but a power cut would take them, and with them every commit that was added behind.
                    with suppress(apsw.FullError):  # since making room may be why it is being opened
                        self._empty_log(0.1)
            except BaseException:
                self.close()
                raise

    @contextmanager
    def connection(self) -> Iterator[apsw.Connection]:
        """The writing connection, held by this thread alone. Each statement commits by itself."""
        with self._in_use(), self._write_lock:
            self.require_open()
            yield self._writer

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator[apsw.Connection]:
        """Take the write lock first, then commit at the end or roll back on an error. Nests as a savepoint.

        Without `wait`, a lock that another holds raises `WouldWait`.
        """
        thread, locked = no_fork.enter(), False
        try:
            if not (locked := self._write_lock.acquire(blocking=wait)):
                raise WouldWait
            self.require_open()
            con = self._writer
            if con.in_transaction:
                with con:
                    yield con
                return
            self._begin(wait)
            try:
                yield con
                con.execute("COMMIT")
            finally:
                if con.in_transaction:
                    con.execute("ROLLBACK")
        except _FAULTS as error:
            raise self._storage_error(error) from error
        except apsw.SQLError:
            self._require_tables()
            raise
        finally:
            if locked:
                self._write_lock.release()
            no_fork.leave(thread)

    @contextmanager
    def snapshot(self) -> Iterator[apsw.Connection]:
        """A connection whose reads all see one committed moment. It never waits for a writer."""
        with self._in_use():
            con = self._take_reader()
            try:
                con.execute("BEGIN")
                yield con
            finally:
                self._release_reader(con)

    def rows(self, sql: str, values: Sequence[Any]) -> list[Any]:
        """Read with one statement, which sees one moment by itself."""
        with self._in_use():
            con = self._take_reader()
            try:
                return con.execute(sql, values).fetchall()
            finally:
                self._release_reader(con)

    def backup(self, destination: Path) -> None:
        """Copy one committed moment to a new, private file, while others keep writing."""
        with self._opening(destination):
            create_private_file(destination)
        with (
            self._long_snapshot() as con,
            closing(apsw.Connection(str(destination))) as copy,
            copy.backup("main", con, "main") as pages,
        ):
            pages.step(-1)

    def shrink(self) -> None:
        """Give the space of deleted rows back to the file system, a little at a time so that other writers get in."""
        while True:
            with self.transaction() as con:
                free = con.pragma("freelist_count")
                con.execute("PRAGMA incremental_vacuum(2000)").fetchall()
                if con.pragma("freelist_count") in (0, free):
                    break
        with self.connection():
            self._empty_log(1)

    def damage(self) -> list[str]:
        """What SQLite's own integrity check finds."""
        with self._long_snapshot() as con:
            return [line for (line,) in con.execute("PRAGMA integrity_check") if line != "ok"]

    def altered_tables(self) -> list[str]:
        """Describe each definition that differs from the migrations'. SQLite's integrity check cannot see those."""
        listing = "SELECT name, CAST(sql AS BLOB) FROM sqlite_schema"
        with no_fork, closing(apsw.Connection(":memory:")) as model, closing(self._connect()) as con:
            for script in self._schema.migrations[: con.pragma("user_version")]:
                model.execute(script).fetchall()
            altered = set(model.execute(listing)) - set(con.execute(listing))
        return [f"the definition of {name} was altered" for name, _ in sorted(altered)]

    def close(self) -> None:
        with no_fork, self._write_lock, self._readers_lock:
            if not self.closed:
                self.closed = True
                self._leave_guard.detach()
                while self._readers:
                    with suppress(*_FAULTS):
                        self._readers.pop().close()
                with suppress(*_FAULTS):  # in folding the log into the file, which the next to open it will do
                    self._guard.leave(self._writer)

    def require_open(self) -> None:
        if self._inherited:
            raise StorageError(f"{self.path} was opened before the process forked. Open it again in each process.")
        if self.closed:
            raise StorageError(f"{self.path} has been closed. Open it again to use it.")

    @contextmanager
    def _long_snapshot(self) -> Iterator[apsw.Connection]:
        with self._guard.long_read(_BusyHandler(self._busy_seconds)), self.snapshot() as con:
            yield con

    def close_in_child(self) -> None:
        self._write_lock, self._readers_lock = threading.RLock(), threading.Lock()
        self.closed = self._inherited = True
        for con in (self._writer, *self._readers):
            if no_fork.interrupted:
                import ctypes

                # Never closed, even at exit: that would roll back the parent's transaction in their shared memory.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(con))
                _abandoned.add(self.path.resolve())
            else:
                con.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
                con.close()

    def _empty_log(self, seconds: float) -> None:
        """Fold the log into the file. It waits up to `seconds` for readers, and holds up writers meanwhile."""
        self._writer.set_busy_handler(_BusyHandler(seconds))
        try:
            self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            self._writer.set_busy_handler(self._busy_handler)

    def _begin(self, wait: bool) -> None:
        self._busy_handler.waits = wait
        try:
            self._writer.execute("BEGIN IMMEDIATE")
        except apsw.BusyError:
            if wait:
                raise
            raise WouldWait from None
        finally:
            self._busy_handler.waits = True

    def _take_reader(self) -> apsw.Connection:
        self.require_open()
        with self._readers_lock:
            idle = self._readers.pop() if self._readers else None
        return idle or self._connect()

    def _release_reader(self, con: apsw.Connection) -> None:
        if con.in_transaction:
            con.execute("ROLLBACK")
        with self._readers_lock:
            # A cursor left half read would pin this moment for the next reader.
            if self.closed or len(self._readers) >= _IDLE_READERS or con.txn_state() != apsw.SQLITE_TXN_NONE:
                con.close()
            else:
                self._readers.append(con)

    def _connect(self) -> apsw.Connection:
        # A process that uses every feature has more statements than the 100 that apsw keeps prepared by default.
        con = apsw.Connection(str(self.path), flags=apsw.SQLITE_OPEN_READWRITE, statementcachesize=300)
        try:
            con.set_busy_handler(_BusyHandler(self._busy_seconds))
            # fullfsync matters on macOS alone, where a plain fsync does not reach the disk.
            con.execute(f"PRAGMA foreign_keys=ON; PRAGMA fullfsync=ON; PRAGMA synchronous={self._schema.synchronous}")
            if self._prepare:
                self._prepare(con)
        except BaseException:
            con.close()
            raise
        return con

    def _migrate(self) -> None:
        con, latest = self._writer, len(self._schema.migrations)
        with con:
            version = self._version()
        if con.readonly("main"):
            raise apsw.ReadOnlyError("the file is read-only")
        self._enter_wal(fresh=version == 0)
        con.pragma("user_version")  # a read, which opens the log
        with self._opening():
            self._guard.hold()
        # An fsync that overwrites the log is cheaper than one that lengthens it, and each process starts with none.
        con.pragma("wal_autocheckpoint", 250)
        if version == latest:
            return
        # SQLite syncs the file's folder, but a power cut could still take a new folder out of the one above.
        for folder in self.path.parents:
            sync_folder(folder)
        with self.transaction():
            for script in self._schema.migrations[self._version() :]:
                con.execute(script).fetchall()
            con.execute(f"PRAGMA application_id={self._schema.application_id}; PRAGMA user_version={latest}")

    def _version(self) -> int:
        con, schema = self._writer, self._schema
        mark, version = con.pragma("application_id"), con.pragma("user_version")
        if mark != schema.application_id and (mark or version or con.execute("SELECT count(*) FROM sqlite_schema").get):
            raise StorageError(f"{self.path} is not a Perdure {schema.name}. Move it away, or choose another folder.")
        if version > len(schema.migrations):
            raise NewerFormat(
                f"{self.path} has format version {version}, and this Perdure reads up to version "
                f"{len(schema.migrations)}. Upgrade Perdure to open it."
            )
        return int(version)

    def _enter_wal(self, *, fresh: bool) -> None:
        # SQLite skips the busy handler here when two processes switch at once, so wait by hand.
        wait, tries = _BusyHandler(self._busy_seconds), 0
        while True:
            try:
                if fresh:
                    self._writer.pragma("auto_vacuum", "incremental")
                self._writer.pragma("journal_mode", "wal")
                return
            except apsw.BusyError:
                if not wait(tries):
                    raise
                tries += 1

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        thread = no_fork.enter()
        try:
            yield
        except _FAULTS as error:
            raise self._storage_error(error) from error
        except apsw.SQLError:
            self._require_tables()
            raise
        finally:
            no_fork.leave(thread)

    @contextmanager
    def _opening(self, path: Path | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot use {path or self.path}: {error.strerror}. {_USUAL_REMEDY}") from error

    def _require_tables(self) -> None:
        """A statement that SQLite refuses is the statement's fault, unless the file's tables have been altered."""
        with suppress(apsw.Error, UnicodeDecodeError):
            if altered := self.altered_tables():
                raise self._storage_error(apsw.CorruptError(altered[0]))

    def _storage_error(self, error: Exception) -> StorageError:
        remedy = _REMEDIES.get(type(error), _USUAL_REMEDY)
        return StorageError(f"Cannot use {self.path}: {error}. {remedy}")


def _close_all_in_child() -> None:
    for database in list(_open):
        if not database.closed:
            database.close_in_child()


in_forked_child(_close_all_in_child)


class _BusyHandler:
    """A busy handler that polls often. SQLite's own backs off to 100 ms, which lets a busy writer starve the rest."""

    def __init__(self, seconds: float) -> None:
        self.waits = True
        self._seconds, self._deadline = seconds, 0.0

    def __call__(self, tries: int) -> bool:
        if not self.waits:
            return False
        if tries == 0:
            self._deadline = time.monotonic() + self._seconds
        time.sleep(_jitter.uniform(0.0002, 0.003))
        return time.monotonic() < self._deadline
