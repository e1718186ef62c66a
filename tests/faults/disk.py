"""A SQLite VFS that knows which writes have been synced, can say what a power cut would leave, and fails on demand.

Files are real, and stand for the OS's cache. What the disk itself holds is kept here, in memory.
"""

import itertools
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import apsw

SECTOR = 512


class Content:
    """One file: what is safely on the disk, and the changes since, each an offset and data, or a size and None."""

    def __init__(self, safe=b""):
        self.safe, self.unsynced = safe, []

    def sync(self):
        self.safe, self.unsynced = self.with_changes(self.unsynced), []

    def with_changes(self, changes):
        data = bytearray(self.safe)
        for offset, written in changes:
            data += bytes(max(0, offset - len(data)))
            data[offset : len(data) if written is None else offset + len(written)] = written or b""
        return bytes(data)

    def after_cut(self, way, chance):
        changes = (
            [] if way == "lose" else [change for change in self.unsynced if way == "keep" or chance.random() < 0.7]
        )
        if way == "tear":
            changes = [piece for change in changes for piece in _sectors(*change) if chance.random() < 0.9]
        return self.with_changes(changes)


def _sectors(offset, data):
    if data is None:
        return [(offset, None)]
    edges = [0, *range(SECTOR - offset % SECTOR, len(data), SECTOR), len(data)]
    return [(offset + start, data[start:end]) for start, end in itertools.pairwise(edges)]


class Disk(apsw.VFS):
    """`before(operation, path)` is called ahead of each read, write and sync, and may return the name of a fault."""

    def __init__(self, root, before):
        self.root, self.before, self.lock = root, before, threading.RLock()
        self.files = {}  # by path, as the OS sees them
        self.safe_files = {}  # as the folders on the disk list them
        self.safe_folders = {root}
        super().__init__("faulty", base="", makedefault=True)

    def xOpen(self, name, flags):
        path = name and Path(name.filename() if isinstance(name, apsw.URIFilename) else name)
        if not path or not path.is_relative_to(self.root):
            return apsw.VFSFile("unix", name, flags)
        with self.lock:
            return File(self, path, name, flags)

    def xDelete(self, name, syncdir):
        with self.lock:
            super().xDelete(name, False)
            self.files.pop(Path(name), None)
            if syncdir:
                self.sync_folder(Path(name).parent)

    def sync_folder(self, folder):
        with self.lock:
            self.safe_files = {path: file for path, file in self.safe_files.items() if path.parent != folder}
            self.safe_files |= {path: file for path, file in self.files.items() if path.parent == folder}
            self.safe_folders |= {path for path in folder.iterdir() if path.is_dir()}

    def power_cut(self, way, chance):
        """The files that would be there, by their paths under the root. The disk itself goes on unharmed."""
        with self.lock:
            files = self.files if way == "keep" else self.safe_files
            if way in ("some", "tear"):
                files = chance.choice([self.files, files])
            return {
                path.relative_to(self.root): content.after_cut(way, chance)
                for path, content in files.items()
                if files is self.files
                or all(p in self.safe_folders for p in path.parents if p.is_relative_to(self.root))
            }


class File(apsw.VFSFile):
    def __init__(self, disk, path, name, flags):
        # SQLite's own VFS syncs the folder along with the first sync of a journal that it may have created.
        self.syncs_folder = bool(flags[0] & (apsw.SQLITE_OPEN_WAL | apsw.SQLITE_OPEN_MAIN_JOURNAL))
        super().__init__("unix", name, flags)
        self.disk, self.path = disk, path
        self.content = disk.files.setdefault(path, Content())

    def xRead(self, amount, offset):
        with self.disk.lock:
            if self.disk.before("read", self.path) == "read error":
                raise apsw.IOError("disk I/O error")
        return super().xRead(amount, offset)

    def xWrite(self, data, offset):
        with self.disk.lock:
            fault, data = self.disk.before("write", self.path), bytes(data)
            error = None
            if fault == "write error":
                data, error = data[: len(data) // 2], apsw.IOError("disk I/O error")
            elif fault == "full" and offset + len(data) > (size := self.xFileSize()):
                data, error = data[: max(0, size - offset)], apsw.FullError("database or disk is full")
            if data:
                super().xWrite(data, offset)
                self.content.unsynced.append((offset, data))
            if error:
                raise error

    def xTruncate(self, size):
        with self.disk.lock:
            super().xTruncate(size)
            self.content.unsynced.append((size, None))

    def xSync(self, flags):
        with self.disk.lock:
            fault = self.disk.before("sync", self.path) or ""
            if fault == "sync error, pages dropped":  # as Linux does: they read back, and never reach the disk
                self.content.unsynced = []
            elif fault != "sync error":
                self.content.sync()
            if fault.startswith("sync error"):
                raise apsw.IOError("disk I/O error")
            if self.syncs_folder:
                self.syncs_folder = False
                self.disk.sync_folder(self.path.parent)


def write_out(files, root):
    """Put what a power cut left in a folder, on a sound disk."""
    for path, data in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return root


@contextmanager
def faulty_disk(root, before):
    """Every database that is opened under `root`, an empty folder, is on a `Disk`."""
    disk, fsync = Disk(root, before), os.fsync

    def sync(fd):
        for folder in (root, *(path for path in root.rglob("*") if path.is_dir())):
            if os.path.samestat(os.fstat(fd), folder.stat()):
                return disk.sync_folder(folder)
        fsync(fd)

    def checkpoint_often(con):
        con.wal_autocheckpoint(60)

    apsw.connection_hooks.append(checkpoint_often)
    try:
        with mock.patch("os.fsync", sync):
            yield disk
    finally:
        apsw.connection_hooks.remove(checkpoint_often)
        disk.unregister()
