"""Where a session's transcripts are kept: a file for each generation, or memory."""

import copy
import os
import re
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path

from perdure_checkpoint.errors import InvalidInput, NotStorable

from ..atomic import StrPath, as_storage_error, file_name, locked
from ..jsonl import append_lines, encode_lines, format_time
from ..records import Malformed
from ..tools import ToolSnapshot
from .format import TRANSCRIPTS_FOLDER, AnyRecord, TranscriptMeta, read_record, write_record
from .reader import Transcript, read_transcript, replay

_GENERATION = re.compile(r"(.+)\.g([1-9][0-9]{0,8})", re.DOTALL)


def split_generation(stem: str) -> tuple[str, int]:
    match = _GENERATION.fullmatch(stem)
    return (match[1], int(match[2])) if match else (stem, 0)


def with_generation(stem: str, generation: int) -> str:
    base = split_generation(stem)[0]
    return f"{base}.g{generation}" if generation else base


def encode_records(records: Sequence[AnyRecord]) -> tuple[bytes, list[AnyRecord]]:
    """The lines for some records, and the records as a reader of those lines will see them."""
    now = format_time(datetime.now(UTC))
    rows = [write_record(record) | ({"ts": now} if isinstance(record, ToolSnapshot) else {}) for record in records]
    data = encode_lines(rows)
    try:
        return data, [read_record(row) for row in rows]
    except Malformed as error:
        raise NotStorable(f"A record would not read back: {error}. Correct that field.") from None


class InMemory:
    """Holds the newest generation alone. Reading and writing need the lock."""

    def __init__(self) -> None:
        self.generation = 0
        self._transcript: Transcript | None = None
        self._lock = threading.Lock()

    @property
    def path(self) -> Path | None:
        return None

    def lock(self) -> AbstractContextManager[object]:
        return self._lock

    def exists(self) -> bool:
        return self._transcript is not None

    def reopened(self) -> "InMemory":
        """The same storage, with a generation of its own."""
        return self

    def find_newest(self) -> None:
        pass

    def has_successor(self) -> bool:
        return False

    def read(self) -> Transcript | None:
        return self._transcript

    def append(self, records: Sequence[AnyRecord], *, new_generation: bool = False) -> Transcript:
        """Write the records as one piece. A new transcript's first record is its metadata."""
        data, as_read = encode_records(records)
        start = None if new_generation else self.read()
        if start is None:
            assert isinstance(as_read[0], TranscriptMeta)
            start = Transcript(as_read[0])
        self._write(self.generation + new_generation, data)
        self.generation += new_generation
        self._transcript = replay(start, as_read)
        return self._transcript

    def _write(self, generation: int, data: bytes) -> None:
        pass


class OnDisk(InMemory):
    """Reads the file again only when someone else has changed it, so that a turn costs what it adds."""

    def __init__(self, workspace: StrPath, stem: str) -> None:
        super().__init__()
        base, generation = split_generation(file_name(stem))
        if generation:
            raise InvalidInput(f"{stem!r} names one generation of a session. Give {base!r}, which opens the newest.")
        self._folder = Path(workspace).absolute() / TRANSCRIPTS_FOLDER
        self._stem = stem
        self._seen: tuple[int, ...] | None = None

    @property
    def path(self) -> Path:
        return self._path(self.generation)

    def lock(self) -> AbstractContextManager[object]:
        # One lock covers every generation, so nobody appends to a file while its successor is being made.
        return locked(self._path(0))

    def exists(self) -> bool:
        return os.path.exists(self.path) or self._newest() > 0

    def reopened(self) -> "OnDisk":
        return copy.copy(self)

    def find_newest(self) -> None:
        self.generation = self._newest()

    def has_successor(self) -> bool:
        return self._path(self.generation + 1).exists()

    def read(self) -> Transcript | None:
        signature = self._signature(self.generation)
        if signature != self._seen:
            self._transcript = read_transcript(self.path) if signature else None
            self._seen = signature
        return self._transcript

    def _write(self, generation: int, data: bytes) -> None:
        append_lines(self._path(generation), data)
        self._seen = self._signature(generation)

    def _path(self, generation: int) -> Path:
        return self._folder / f"{with_generation(self._stem, generation)}.jsonl"

    def _signature(self, generation: int) -> tuple[int, ...] | None:
        try:
            status = self._path(generation).stat()
        except FileNotFoundError:
            return None
        return generation, status.st_ino, status.st_size, status.st_mtime_ns

    def _newest(self) -> int:
        # The folder is listed because older generations may have been deleted.
        with as_storage_error(self._folder):
            names = os.listdir(self._folder) if self._folder.exists() else []
        stems = (
            name.removesuffix(".jsonl") for name in names if name.startswith(self._stem) and name.endswith(".jsonl")
        )
        return max((number for base, number in map(split_generation, stems) if base == self._stem), default=0)
