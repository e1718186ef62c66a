"""Liveness by file lock: the OS drops a process's locks the moment it dies, however it dies."""

import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

from ..errors import StorageError
from .files import create_private_folder, match_folder
from .fork import in_forked_child
from .locks import close_lock_file, open_lock_file, try_lock

_TOKEN = re.compile(r"[0-9a-f]{32}")
_held: dict[str, int] = {}
in_forked_child(_held.clear)


class Owners:
    """A folder of lock files, one for each living owner. An owner is known by its token, which is never reused."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def register(self) -> str:
        """A new token, alive until `unregister` or the end of this process."""
        while True:
            token = uuid.uuid4().hex
            path = self._folder / token
            try:
                create_private_folder(self._folder)
                fd = open_lock_file(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            except OSError as error:
                raise StorageError(
                    f"Cannot write to {self._folder}: {error.strerror}. Choose a workspace that you can write to."
                ) from error
            match_folder(fd, self._folder)
            # A sweep may take the file for a dead owner's in the instant before it is locked.
            if try_lock(fd) and path.exists():
                _held[token] = fd
                return token
            close_lock_file(fd)

    def unregister(self, token: str) -> None:
        if (fd := _held.pop(token, None)) is not None:
            close_lock_file(fd)
            with suppress(OSError):
                (self._folder / token).unlink()

    def is_alive(self, token: str | None) -> bool:
        """Whether the owner lives. The file of a dead one is removed."""
        if token is None or not _TOKEN.fullmatch(token):
            return False
        path = self._folder / token
        try:
            fd = open_lock_file(path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        except PermissionError:  # another user has only just made it
            return True
        try:
            if not try_lock(fd, shared=True):
                return True
            with suppress(OSError):  # while it is locked, so that `register` can tell
                path.unlink()
            return False
        finally:
            close_lock_file(fd)

    def sweep(self) -> int:
        """Remove the files that dead owners left, and count the living."""
        try:
            return sum(self.is_alive(path.name) for path in self._folder.iterdir())
        except FileNotFoundError:
            return 0
