"""The one reader and writer of JSON lines. Each format decides for itself what a bad line means."""

import codecs
import json
import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json

from perdure_checkpoint.errors import NotStorable

from ..atomic import as_storage_error, write_at, write_whole
from ..errors import DamagedFile

MAX_LINE_BYTES = 32 * 1024 * 1024
MAX_DOCUMENT_BYTES = 256 * 1024 * 1024
MAX_DEPTH = 100

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# A power cut can leave zeros at the end of a file.
_PADDING = b" \t\r\n\x00"
# How a line ends if it counts only with the next. To any other reader of JSON it is mere white space.
_CONTINUED = b" \t}"
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


@dataclass(frozen=True)
class Damage:
    """Something in a file that could not be read. `line` counts from 1, and is None for the file as a whole."""

    path: Path
    line: int | None
    problem: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.problem}" if self.line else f"{self.path}: {self.problem}"


class Line(NamedTuple):
    """A line's object, or else its problem. It is `torn` if it ends the file and its writer never finished it.

    It is `continued` if it was appended together with the next line, and counts only if that does.
    """

    number: int
    fields: dict[str, Any]
    problem: str | None = None
    torn: bool = False
    continued: bool = False


class _TooDeep(Exception):
    pass


def files_in(folder: Path) -> list[Path]:
    """The JSONL files of a folder, by name. Hidden ones, such as those that macOS adds to a copy, are left out."""
    with as_storage_error(folder):
        return sorted(path for path in folder.iterdir() if path.suffix == ".jsonl" and not path.name.startswith("."))


def read_lines(path: Path) -> Generator[Line, None, None]:
    """Every line that is not blank, each decoded by itself. A line past a limit raises `DamagedFile`."""
    with as_storage_error(path), path.open("rb") as file:
        pieces = iter(partial(file.readline, MAX_LINE_BYTES + 1), b"")
        # `readline` does not stop at a carriage return by itself, which ends the lines of some files.
        for number, raw in enumerate((raw for piece in pieces for raw in _lines_in(piece)), 1):
            if number == 1:
                _require_utf8(path, raw)
            if line := _parse_line(path, number, raw):
                yield line


def _lines_in(piece: bytes) -> list[bytes]:
    """A piece that is past the limit stays whole, to be refused, since its last line was cut."""
    return [piece] if len(piece) > MAX_LINE_BYTES else piece.splitlines(keepends=True)


def read_document(path: Path) -> Any:
    """The one JSON value that a file holds, or None if it is blank."""
    with as_storage_error(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_DOCUMENT_BYTES:
            raise DamagedFile(path, None, f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
        raw = file.read(size)
    _require_utf8(path, raw)
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        return _parse(raw) if raw.strip() else None
    except _TooDeep:
        raise DamagedFile(path, None, _TOO_DEEP) from None
    except ValueError as error:
        problem, _, place = str(error).partition(" at line ")
        raise DamagedFile(path, int(place.split()[0]) if place else None, _not_json(raw, problem)) from None


def parse_embedded(text: str) -> Any:
    """The JSON value that a string holds, or None if it holds anything else."""
    try:
        return _parse(text.encode())
    except (ValueError, _TooDeep):
        return None


def _require_utf8(path: Path, start: bytes) -> None:
    if start.startswith(_WIDE_MARKS):
        raise DamagedFile(path, 1, "it was saved as UTF-16 or UTF-32, and must be saved as UTF-8")


def encode(value: Any, *, indent: int | None = None) -> bytes:
    """JSON that the readers here will accept."""
    separators = None if indent else (",", ":")
    try:
        raw = json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent, separators=separators).encode()
        if len(raw) > MAX_DOCUMENT_BYTES:
            raise ValueError(f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
        if _parse(raw) != value:
            raise ValueError("it holds a tuple, or a key that is not text")
    except (_TooDeep, RecursionError):
        raise NotStorable(f"Cannot store the value: {_TOO_DEEP}. Flatten it.") from None
    except (TypeError, ValueError) as error:
        raise NotStorable(f"Cannot store the value as JSON: {error}. Give plain JSON values and valid text.") from error
    return raw


def encode_lines(rows: Iterable[dict[str, Any]]) -> bytes:
    lines = [encode(row) + b"\n" for row in rows]
    if any(len(line) + len(_CONTINUED) - 1 > MAX_LINE_BYTES for line in lines):
        raise NotStorable(f"A line would be longer than {MAX_LINE_BYTES:,} bytes. Store large content elsewhere.")
    return b"".join(lines)


def append_lines(path: Path, data: bytes, *, discard_torn: bool = False) -> None:
    """Add whole lines to a file, or create it with them. A last line that lacks its end is ended first.

    Lines that are added together count together: each but the last is marked as continued, and those that a crash
    left without their last are removed. The caller holds the lock.
    """
    if not path.exists():
        write_whole(path, data)
        return
    with path.open("rb") as file:
        _require_utf8(path, file.read(4))
        end = _end_of_finished(path, file)
        tail = _unended_tail(file, end)
    data = data.replace(b"}\n", _CONTINUED + b"\n", data.count(b"\n") - 1)
    if tail:
        line = _parse_line(path, 0, tail)
        if discard_torn and line and line.torn:
            end -= len(tail)
        else:
            data = b"\n" + data
    write_at(path, end, data)


def _end_of_finished(path: Path, file: BinaryIO) -> int:
    """Where the continued lines begin whose last line is missing or torn, or else where the file ends."""
    end = file.seek(0, os.SEEK_END)
    tail = _unended_tail(file, end)
    line, start = _parse_line(path, 0, tail), end - len(tail)
    if line and line.continued:
        end = start
    elif line and not line.torn:
        return end
    while start and (earlier := _unended_tail(file, start - 1)).endswith(_CONTINUED):
        end = start = start - 1 - len(earlier)
    return end


def _unended_tail(file: BinaryIO, end: int) -> bytes:
    size = 4096
    while True:
        file.seek(max(0, end - size))
        block = file.read(min(size, end))
        cut = max(block.rfind(b"\n"), block.rfind(b"\r"))
        if cut >= 0 or size >= end or size > MAX_LINE_BYTES:
            return block[cut + 1 :]
        size *= 4


def _parse_line(path: Path, number: int, raw: bytes) -> Line | None:
    if len(raw) > MAX_LINE_BYTES:
        raise DamagedFile(path, number, f"the line is longer than {MAX_LINE_BYTES:,} bytes")
    # Files that were joined together have a mark at the start of each.
    text = raw.removeprefix(codecs.BOM_UTF8).strip(_PADDING)
    if not text:
        return None
    try:
        fields = _parse(text)
    except _TooDeep:
        raise DamagedFile(path, number, _TOO_DEEP) from None
    except ValueError as error:
        problem = str(error).partition(" at line ")[0]
        if not (text.startswith(b"{") and problem.startswith("EOF")):
            return Line(number, {}, _not_json(text, problem))
        return Line(number, {}, "the line is cut short", torn=not raw.endswith((b"\n", b"\r")))
    if not isinstance(fields, dict):
        return Line(number, {}, "it is not a JSON object")
    return Line(number, fields, continued=text.endswith(_CONTINUED))


def _not_json(raw: bytes, problem: str) -> str:
    try:
        raw.decode()
    except UnicodeDecodeError:
        return "it is not valid UTF-8"
    return f"it is not valid JSON ({problem})"


def _parse(raw: bytes) -> Any:
    try:
        value = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _TooDeep from None
        raise
    if raw.count(b"{") + raw.count(b"[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [inner for outer in level for inner in _containers_in(outer)]
        if level:
            raise _TooDeep
    return value


def _containers_in(value: Any) -> list[Any]:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [member for member in members if isinstance(member, dict | list)]
