"""Liveness by file lock: the OS drops a process's locks the moment it dies, however it dies.

This is the only module with code for particular operating systems.
"""

import os
import re
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from ._errors import StorageError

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


_TOKEN = re.compile(r"[0-9a-f]{32}")
_held: dict[str, int] = {}


class Owners:
    """A folder of lock files, one for each living owner. An owner is known by its token, which is never reused."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def enter(self) -> str:
        """A new token, alive until `leave` or the end of this process."""
        while True:
            token = uuid.uuid4().hex
            path = self._folder / token
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
            except OSError as error:
                raise StorageError(
                    f"Cannot write to {self._folder}: {error.strerror}. Choose a workspace that you can write to."
                ) from error
            # A sweep may take the file for a dead owner's in the instant before it is locked.
            if try_lock(fd) and path.exists():
                _held[token] = fd
                return token
            os.close(fd)

    def leave(self, token: str) -> None:
        if (fd := _held.pop(token, None)) is not None:
            os.close(fd)
            with suppress(OSError):
                (self._folder / token).unlink()

    def is_alive(self, token: str | None) -> bool:
        """Whether the owner lives. The file of a dead one is removed."""
        if token is None or not _TOKEN.fullmatch(token):
            return False
        path = self._folder / token
        try:
            fd = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            if not try_lock(fd, shared=True):
                return True
            with suppress(OSError):
                path.unlink()
            return False
        finally:
            os.close(fd)

    def sweep(self) -> None:
        """Remove the files that dead owners left."""
        with suppress(FileNotFoundError):
            for path in self._folder.iterdir():
                self.is_alive(path.name)


def _forget_in_child() -> None:
    # A forked child shares its parent's locks, and would keep a dead parent looking alive.
    while _held:
        os.close(_held.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
