"""Private files and folders, and syncing and renaming them, on each operating system."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

if sys.platform == "darwin":
    import fcntl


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


def replace(source: Path, target: Path) -> None:
    """Rename over a file or an empty folder."""
    if sys.platform == "win32":
        if target.is_dir():
            target.rmdir()
        for _ in range(200):  # Windows refuses while a reader has the file open
            with suppress(PermissionError):
                os.replace(source, target)
                return
            time.sleep(0.01)
    os.replace(source, target)
