"""Keeps the rest of this process from deleting a SQLite file's live write-ahead log.

SQLite uses POSIX locks, which belong to a process: they do not hold against the process itself, and it loses them all
when it closes any descriptor of the file. apsw has its own copy of SQLite. So the standard `sqlite3` module would take
itself for the file's only user, and delete the log as it closed. Every later commit would go to a file with no name.

There are two defences, and each covers a gap in the other:

- An idle `sqlite3` connection stays open. That copy of SQLite then knows that the file is in use, and closes none of
  its descriptors, so that the lock of a transaction under way survives too.
- Where the system has locks that belong to a descriptor, they repeat the two that SQLite holds on a file in use. They
  hold against anything else that opens the file, such as `shutil.copy` or a third copy of SQLite.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import apsw

from ..system import (
    LOCKS_BELONG_TO_PROCESS,
    close_lock_file,
    create_private_file,
    in_forked_child,
    no_fork,
    open_lock_file,
    share_bytes,
    unshare_bytes,
)

if TYPE_CHECKING:
    import sqlite3

_SHARED_RANGE = (0x40000002, 510)  # of the database. Whoever can lock it alone may delete the log.
_IN_USE_BYTE = (128, 1)  # of the -shm file. Whoever can lock it alone may empty that file.
_FOLDING_BYTE = (123, 1)  # of the -shm file. Whoever can lock it alone may fold the log into the database.
_WAL_MARK = (18, b"\2")  # in the database's header

_lock = threading.RLock()
_guards: dict[tuple[int, int], "LogGuard"] = {}
_inherited: list["sqlite3.Connection"] = []


class LogGuard:
    """One for each file, however many have it open, since closing a descriptor would take the others' locks."""

    def __init__(self, path: Path, identity: tuple[int, int]) -> None:
        self._path, self._identity = path, identity
        self._users = self._long_reads = 0
        self._descriptors: dict[str, int] = {}
        self._idle: sqlite3.Connection | None = None

    @classmethod
    def join(cls, path: Path) -> "LogGuard":
        """Call it before connecting, and `leave` afterwards. A missing file is created, private to its owner."""
        with no_fork, _lock:
            while _inherited:
                _inherited.pop().close()
            create_private_file(path := path.resolve())
            identity = ((status := path.stat()).st_dev, status.st_ino)
            guard = _guards.setdefault(identity, cls(path, identity))
            guard._users += 1
            if LOCKS_BELONG_TO_PROCESS:
                with suppress(OSError):  # SQLite has the better words for a file that cannot be read
                    guard._lock_if_in_wal_mode()
            return guard

    def hold(self) -> None:
        """Call it once a connection has read the file in WAL mode."""
        with no_fork, _lock:
            if LOCKS_BELONG_TO_PROCESS:
                share_bytes(self._descriptor(""), *_SHARED_RANGE)
                share_bytes(self._descriptor("-shm"), *_IN_USE_BYTE)
                self._idle = self._idle or _idle_connection(self._path)

    @contextmanager
    def long_read(self, try_again: Callable[[int], bool]) -> Iterator[None]:
        """Keep the log from being folded into the file under a reader.

        SQLite has a lock for that, but a `sqlite3` connection that reads at the same time lets go of it for both.
        """
        with _lock:
            self._long_reads += 1
        try:
            tries = 0
            while not self._stop_folding() and try_again(tries):
                tries += 1
            yield
        finally:
            with _lock:
                self._long_reads -= 1
                if not self._long_reads and (fd := self._shared_memory()) is not None:
                    unshare_bytes(fd, *_FOLDING_BYTE)

    def leave(self, last: apsw.Connection | None = None) -> None:
        """Close the caller's `last` connection, which may fold the log into the file if nobody else has that open."""
        with no_fork, _lock:
            if _guards.get(self._identity) is not self:  # it is the parent's
                return
            self._users -= 1
            try:
                if not self._users:
                    del _guards[self._identity]
                    for fd in self._descriptors.values():
                        unshare_bytes(fd)
                if last:
                    last.close()
            finally:
                if not self._users:
                    if self._idle:
                        self._idle.close()
                    for fd in self._descriptors.values():
                        close_lock_file(fd)

    def _stop_folding(self) -> bool:
        with _lock:
            return (fd := self._shared_memory()) is None or share_bytes(fd, *_FOLDING_BYTE)

    def _shared_memory(self) -> int | None:
        return self._descriptors.get("-shm") if _guards.get(self._identity) is self else None

    def _lock_if_in_wal_mode(self) -> None:
        """The log is then safe from the first moment. On any other file, the lock would keep it out of WAL mode."""
        fd, (offset, mark) = self._descriptor(""), _WAL_MARK
        os.lseek(fd, offset, os.SEEK_SET)
        # A kill during the change to WAL mode leaves the mark with a journal, and to roll that back needs the lock.
        if os.read(fd, len(mark)) == mark and not os.path.exists(f"{self._path}-journal"):
            share_bytes(fd, *_SHARED_RANGE)

    def _descriptor(self, suffix: str) -> int:
        if suffix not in self._descriptors:
            self._descriptors[suffix] = open_lock_file(Path(f"{self._path}{suffix}"), os.O_RDONLY)
        return self._descriptors[suffix]


def _idle_connection(path: Path) -> "sqlite3.Connection | None":
    try:
        import sqlite3
    except ImportError:  # Python can be built without it
        return None
    if not apsw.using_amalgamation and sqlite3.sqlite_version == apsw.sqlite_lib_version():
        return None  # both use the system's copy, which keeps track of its own connections
    con = None
    with suppress(sqlite3.Error):  # a fault of the file, which apsw will meet and report
        # Read-only, so that it can never be the one to delete the log.
        con = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, check_same_thread=False)
        con.execute("PRAGMA user_version").fetchall()
    return con


def _start_afresh_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    # They are closed only when the child opens a file, since another thread may have been inside SQLite at the fork.
    _inherited.extend(guard._idle for guard in _guards.values() if guard._idle)
    _guards.clear()


in_forked_child(_start_afresh_in_child)
