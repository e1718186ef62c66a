"""Files that several processes share: locking one, replacing it whole, and adding to its end."""

import os
import random
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

from perdure_checkpoint.errors import InvalidInput, StorageError
from perdure_checkpoint.system import (
    close_lock_file,
    create_private_folder,
    open_lock_file,
    replace,
    sync_file,
    sync_folder,
    try_lock,
)

__all__ = ["StrPath", "as_storage_error", "file_name", "is_file_name", "locked", "write_at", "write_new", "write_whole"]

StrPath: TypeAlias = str | os.PathLike[str]

LOCK_SECONDS = 30.0
MAX_NAME_BYTES = 200

# A colon names a drive on Windows, and a leading dot covers ".." as well as this module's own files.
_UNSAFE = re.compile(r"\A\.|[/\\:\x00-\x1f\ud800-\udfff]")
_jitter = random.SystemRandom()


def is_file_name(name: str) -> bool:
    return isinstance(name, str) and not _UNSAFE.search(name) and 0 < len(name.encode()) <= MAX_NAME_BYTES


def file_name(name: str) -> str:
    """`name`, if it can only ever name a file directly inside a folder."""
    if not is_file_name(name):
        raise InvalidInput(
            f"{name!r:.80} cannot name a session's file. Use 1 to {MAX_NAME_BYTES} bytes, with no slash, "
            "backslash, colon, control character or leading dot."
        )
    return name


@contextmanager
def as_storage_error(path: Path) -> Iterator[None]:
    """Raise faults of the disk as `StorageError`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot use {path}: {error.strerror or error}. Check the path, its permissions and the free space."
        ) from error


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep every other thread and process that asks for `path` waiting. Creates its folder. Does not nest."""
    with as_storage_error(path):
        # The lock is on a file beside it, since replacing `path` would leave a lock on `path` behind.
        real = Path(os.path.realpath(path))
        lock = real.with_name(f".{real.name}.lock")
        create_private_folder(lock.parent)
        fd, holder = _acquire(lock, path), os.getpid()
        try:
            yield
        finally:
            if os.getpid() == holder:
                with suppress(OSError):
                    lock.unlink()
                close_lock_file(fd)


def _acquire(lock: Path, path: Path) -> int:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        fd = open_lock_file(lock, os.O_RDWR | os.O_CREAT)
        try:
            # The last holder removes the file, so a lock counts only while its file still has the name.
            with suppress(FileNotFoundError):
                if try_lock(fd) and os.path.samestat(os.fstat(fd), lock.stat()):
                    return fd
        except BaseException:
            close_lock_file(fd)
            raise
        close_lock_file(fd)
        time.sleep(_jitter.uniform(0.0002, 0.003))
    raise StorageError(f"Another writer has held {path} for {LOCK_SECONDS:g} seconds. Try again, or stop that process.")


def write_whole(path: Path, data: bytes) -> None:
    """Create or replace a file, so that a reader or a crash sees all of the old one or all of the new.

    The caller holds the lock. A new file is private to its owner, and one that is replaced keeps its permissions.
    """
    path = Path(os.path.realpath(path))
    # The lock makes one name enough, and the next write clears away what a killed writer left.
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.unlink(missing_ok=True)
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(data)
            sync_file(file)
        replace(draft, path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    sync_folder(path.parent)


def write_new(path: Path, data: bytes) -> None:
    """Create a file whole, or refuse if it exists. Takes the lock itself."""
    with locked(path):
        if os.path.lexists(path):
            raise InvalidInput(f"{path} already exists. Move it away, or choose another place.")
        write_whole(path, data)


def write_at(path: Path, offset: int, data: bytes) -> None:
    """Make `data` the end of a file from `offset` on. A write that fails is undone. The caller holds the lock."""
    with path.open("r+b", buffering=0) as file:
        if file.seek(0, os.SEEK_END) > offset:
            file.truncate(offset)
            file.seek(offset)
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
            sync_file(file)
        except BaseException:
            with suppress(OSError):
                file.truncate(offset)
            raise
