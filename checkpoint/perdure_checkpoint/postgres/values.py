"""Values as PostgreSQL takes them. psycopg's adapters do this for any type, at a cost that was a third of a commit."""

import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

TEXT, BINARY = 0, 1
_UNKNOWN = 0  # a type that the server takes from the statement
_NULL = struct.pack("!i", -1)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_length = struct.Struct("!i").pack
_array_header = struct.Struct("!5i").pack  # dimensions, whether it has a NULL, type, length, first index


def _text(value: str) -> bytes:
    """Names have nothing that PostgreSQL's text cannot hold, but an error's text may."""
    return (value if value.isascii() and "\0" not in value else _UNSTORABLE.sub("\ufffd", value)).encode()


def for_lookup(value: Any) -> Any:
    """Turn text that cannot be stored into NULL. With U+FFFD put in, it could match a different name."""
    return None if isinstance(value, str) and _UNSTORABLE.search(value) else value


# Each type's id, that of an array of it, and its binary form. Of a list with several, the first here wins.
_TYPES: dict[type, tuple[int, int, Callable[[Any], bytes]]] = {
    str: (25, 1009, _text),
    bytes: (17, 1001, bytes),
    float: (701, 1022, struct.Struct("!d").pack),
    bool: (16, 1000, struct.Struct("?").pack),
    int: (20, 1016, struct.Struct("!q").pack),
}


def dump(value: Any) -> tuple[bytes | None, int, int]:
    """The bytes, their type and their format."""
    if value is None:
        return None, _UNKNOWN, TEXT
    if isinstance(value, str):
        return _text(value), _UNKNOWN, TEXT
    if type(value) is not list:
        oid, _, pack = _TYPES.get(type(value)) or _entry_for({type(value)})
        return pack(value), oid, BINARY
    if not (kinds := set(map(type, value)) - {type(None)}):
        return b"{%b}" % b",".join([b"NULL"] * len(value)), _UNKNOWN, TEXT
    oid, array_oid, pack = _entry_for(kinds)
    parts = [_array_header(1, None in value, oid, len(value), 1)]
    for item in value:
        parts += (_NULL,) if item is None else (_length(len(packed := pack(item))), packed)
    return b"".join(parts), array_oid, BINARY


def columns(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Rows as one array for each column, which `unnest` makes rows again."""
    return [list(column) for column in zip(*rows, strict=True)]


def _entry_for(kinds: set[type]) -> tuple[int, int, Callable[[Any], bytes]]:
    for known, entry in _TYPES.items():
        for kind in kinds:
            if issubclass(kind, known):
                return entry
    raise TypeError(f"PostgreSQL was given a value of type {kinds.pop().__name__}.")
