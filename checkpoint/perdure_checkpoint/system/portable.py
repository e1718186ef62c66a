"""All that differs between operating systems: locks, permissions, syncing, renaming, clocks, sockets and `fork()`."""

import os
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

if sys.platform == "win32":
    import msvcrt

    def try_lock(fd: int, *, shared: bool = False) -> bool:
        """Lock an open file without waiting, until it is closed. Windows has no shared form."""
        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def replace(source: Path, target: Path) -> None:
        """Rename over a file or an empty folder. Windows refuses while a reader has the file open, so wait a little."""
        if target.is_dir():
            target.rmdir()
        for _ in range(200):
            with suppress(PermissionError):
                os.replace(source, target)
                return
            time.sleep(0.01)
        os.replace(source, target)

else:
    import fcntl

    def try_lock(fd: int, *, shared: bool = False) -> bool:
        """Lock an open file without waiting, until it is closed."""
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def replace(source: Path, target: Path) -> None:
        """Rename over a file or an empty folder."""
        os.replace(source, target)


LOCKS_BELONG_TO_PROCESS = sys.platform != "win32"  # those that SQLite takes


def share_bytes(fd: int, start: int, length: int) -> bool:
    """Take a read lock that belongs to this descriptor, if the system has those. False if another is in the way."""
    return _lock_bytes(fd, "F_RDLCK", start, length)


def unshare_bytes(fd: int, start: int = 0, length: int = 0) -> None:
    """A length of 0 goes to the end of the file."""
    _lock_bytes(fd, "F_UNLCK", start, length)


def _lock_bytes(fd: int, kind: str, start: int, length: int) -> bool:
    if sys.platform != "win32" and (command := getattr(fcntl, "F_OFD_SETLK", None)):
        if sys.platform == "linux":
            request = struct.pack("hhqqi0q", getattr(fcntl, kind), os.SEEK_SET, start, length, 0)
        else:
            request = struct.pack("qqihh", start, length, 0, getattr(fcntl, kind), os.SEEK_SET)
        try:
            fcntl.fcntl(fd, command, request)
        except OSError as error:  # any other means that the kernel or the file system has no such locks
            return not isinstance(error, BlockingIOError | PermissionError)
    return True


def create_private_folder(folder: Path) -> None:
    """Create a folder, and those above it, for their owner alone. Any that exists keeps its permissions."""
    if not folder.parent.exists() and folder.parent != folder:
        create_private_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)


def create_private_file(path: Path) -> None:
    """Create an empty file for its owner alone. One that exists is not even opened."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def match_folder(fd: int, folder: Path) -> None:
    """Let those who may use a folder use a new file in it, even if `sudo` or another user of the folder made it."""
    if sys.platform != "win32":
        with suppress(OSError):  # not every file system has owners
            status = folder.stat()
            os.fchmod(fd, status.st_mode & 0o666)
            os.fchown(fd, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)


def sync_file(file: IO[bytes]) -> None:
    file.flush()
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        with suppress(OSError):  # which not every file system can flush
            fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)
            return
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def uptime() -> float:
    """A monotonic clock that, on Linux, goes on while the machine is suspended."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


def is_another_user(client_port: int, server_port: int) -> bool:
    """Whether a local connection to this process comes from someone other than its own user or root.

    Only Linux can tell. It is false elsewhere, and where the port is not a real one, as with a test's client.
    """
    if sys.platform != "linux":
        return False
    established, listening, client, server = "01", "0A", f":{client_port:04X}", f":{server_port:04X}"
    for _ in range(3):  # since a listing can skip a socket while others come and go
        sockets = [(row[1][-5:], row[2][-5:], row[3], int(row[7])) for row in _tcp_sockets()]
        if users := {user for *ends, user in sockets if ends == [client, server, established]}:
            return not users <= {os.geteuid(), 0}
    # A client that has already hung up is nobody that we know.
    return any((port, state) == (server, listening) for port, _, state, _ in sockets)


def _tcp_sockets() -> list[list[str]]:
    lines: list[str] = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError, PermissionError):
            lines += Path(table).read_text().splitlines()[1:]
    return [line.split() for line in lines]


_FORK_WAITS_SECONDS = 10


class _ForkGate:
    """Makes `fork()` wait for work that a child could neither finish nor undo, such as a transaction or an import.

    `with no_fork:` nests, and never waits for anything but a fork.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depths: dict[int, int] = {}
        self.interrupted = False  # in a child: whether the fork came in the middle of such work after all

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, *exception: object) -> None:
        self.leave(threading.get_ident())

    def enter(self) -> int:
        """For a generator, which another thread may be the one to finish."""
        thread = threading.get_ident()
        if depth := self._depths.get(thread):
            self._depths[thread] = depth + 1
        else:
            with self._lock:
                self._depths[thread] = 1
        return thread

    def leave(self, thread: int) -> None:
        if (depth := self._depths.get(thread, 0)) > 1:
            self._depths[thread] = depth - 1
        else:
            self._depths.pop(thread, None)

    def shut(self) -> None:
        self._lock.acquire()
        deadline = time.monotonic() + _FORK_WAITS_SECONDS
        while self._depths and threading.get_ident() not in self._depths and time.monotonic() < deadline:
            time.sleep(0.0005)

    def open(self) -> None:
        self._lock.release()

    def open_in_child(self) -> None:
        self.interrupted = bool(self._depths)
        self._lock, self._depths = threading.RLock(), {}


no_fork = _ForkGate()
_lock_files: set[int] = set()


def in_forked_child(callback: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def reset_signals_in_forked_child(numbers: set[signal.Signals], reset: Callable[[], object]) -> None:
    """These signals wait until `reset` has run. Python would drop one that came for the parent's handler before."""
    if sys.platform == "win32":
        return
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers - vars(forking).pop("mask", numbers))

    os.register_at_fork(after_in_child=reset)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


def open_lock_file(path: Path, flags: int) -> int:
    """A descriptor to lock. A forked child closes its copy, which would keep the lock for as long as it lived."""
    with no_fork:
        _lock_files.add(fd := os.open(path, flags, 0o600))
    return fd


def close_lock_file(fd: int) -> None:
    with no_fork:
        _lock_files.remove(fd)
        os.close(fd)


def _close_lock_files() -> None:
    while _lock_files:
        os.close(_lock_files.pop())


if sys.platform != "win32":
    os.register_at_fork(before=no_fork.shut, after_in_parent=no_fork.open, after_in_child=no_fork.open_in_child)
in_forked_child(_close_lock_files)
