"""How large a value is, found without expanding it.

A list that holds another twice, sixty times over, takes no memory. Yet it has no end for anything that walks it: the
codec, pydantic or `repr`.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ._errors import NotStorable
from ._objects import can_take_apart, take_apart

MAX_DEPTH = 100
MAX_BYTES = 64 * 1024 * 1024
MAX_RECORD_BYTES = 256 * 1024 * 1024
ITEM_BYTES = 16
TOO_LARGE = f"it is larger than {MAX_BYTES >> 20} MiB. Keep it in a file, and store the file's name"

_MOST_ITEMS = MAX_BYTES // ITEM_BYTES
_NEW = frozenset((list, tuple, dict, set, frozenset, range))  # and not their read-only forms, which were stored before
_CONTAINERS = tuple(_NEW)


def weigh(value: Any, depth: int = 0, known: dict[int, int] | None = None) -> int:
    """About how many bytes it would take to store. A part counts each time that it occurs, and a cycle once."""
    cls = type(value)
    if cls is str or cls is bytes:
        return len(value)
    if cls is int:
        return int(value.bit_length()) >> 3
    if depth > MAX_DEPTH or not (isinstance(value, _CONTAINERS) or can_take_apart(cls)):
        return 0
    if cls is range:
        return _length(value) * ITEM_BYTES
    known = {} if known is None else known
    if id(value) not in known:
        known[id(value)] = 0
        parts = _parts(value)
        items = len(value) if isinstance(value, _CONTAINERS) else len(parts)
        known[id(value)] = items * ITEM_BYTES + sum([weigh(part, depth + 1, known) for part in parts])
    return known[id(value)]


def require_one_record(value: Any, what: str) -> None:
    """For values that are encoded apart, and stored together."""
    if weigh(value) > MAX_RECORD_BYTES:
        raise NotStorable(f"{what} would be larger than {MAX_RECORD_BYTES >> 20} MiB. Keep large values in files.")


def bounded(value: Any, path: str) -> Any:
    """The value, if pydantic can safely copy it. An iterator comes back as one that fails before it fills memory."""
    if type(value) in _NEW:
        if _count(value, 0, {}) > _MOST_ITEMS:
            raise NotStorable(f"Cannot store {path}: {TOO_LARGE}.")
    elif hasattr(value, "__next__") and not hasattr(value, "read"):
        return _drawn(value)
    return value


def showable(value: Any, path: str) -> Any:
    """As `bounded`, for a value that will be written out whole as plain JSON."""
    if weigh(value) > MAX_BYTES:
        raise NotStorable(f"Cannot store {path}: {TOO_LARGE}.")
    if type(value) is dict:
        return {key: bounded(item, path) for key, item in value.items()}
    return bounded(value, path)


def brief(value: Any, width: int = 60) -> str:
    """The start of a `repr`, for a message. It ends, and never raises."""
    try:
        if weigh(value) <= MAX_BYTES:
            return repr(value)[:width]
    except Exception:  # it is too deep or has too many digits, or its own `__repr__` is at fault
        pass
    return f"<{type(value).__name__} that cannot be shown>"


def _parts(value: Any) -> Any:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, _CONTAINERS):
        return value
    return [item for part in take_apart(value).values() for item in (part.values() if type(part) is dict else [part])]


def _count(value: Any, depth: int, known: dict[int, int]) -> int:
    if type(value) is range:
        return _length(value)
    parts = value.values() if type(value) is dict else value
    if depth > MAX_DEPTH or _NEW.isdisjoint(map(type, parts)):
        return len(value)
    known[id(value)] = 0
    total = len(value)
    for part in parts:
        if type(part) in _NEW:
            if id(part) not in known:
                known[id(part)] = _count(part, depth + 1, known)
            total += known[id(part)]
    return total


def _length(numbers: range) -> int:
    try:
        return len(numbers)
    except OverflowError:
        return sys.maxsize


def _drawn(items: Iterable[Any]) -> Iterator[Any]:
    for number, item in enumerate(items):
        if number == _MOST_ITEMS:
            raise NotStorable(f"it has more than {_MOST_ITEMS:,} items, and may have no end")
        yield item
