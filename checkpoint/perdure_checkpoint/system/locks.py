"""File locks, on each operating system."""

import os
import struct
import sys
from pathlib import Path

from .fork import in_forked_child, no_fork

LOCKS_BELONG_TO_PROCESS = sys.platform != "win32"  # those that SQLite takes

_lock_files: set[int] = set()

if sys.platform == "win32":
    import msvcrt

    def try_lock(fd: int, *, shared: bool = False) -> bool:
        """Lock an open file without waiting, until it is closed. Windows has no shared form."""
        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True


else:
    import fcntl

    def try_lock(fd: int, *, shared: bool = False) -> bool:
        """Lock an open file without waiting, until it is closed."""
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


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


in_forked_child(_close_lock_files)
