"""How large a value is, found without expanding it.

A list that holds another twice, sixty times over, takes no memory. Yet anything that walks it (the codec, pydantic
or `repr`) would never finish.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from ..errors import NotStorable
from .objects import can_take_apart, take_apart
from .scalars import WRITERS

MAX_DEPTH = 100
MAX_BYTES = 64 * 1024 * 1024
MAX_RECORD_BYTES = 256 * 1024 * 1024
ITEM_BYTES = 16
TOO_LARGE = f"it is larger than {MAX_BYTES >> 20} MiB. Keep it in a file, and store the file's name"

_MOST_ITEMS = MAX_BYTES // ITEM_BYTES
_PLAIN_CONTAINERS = frozenset((list, tuple, dict, set, frozenset, range))  # read-only forms were checked already
_CONTAINERS = tuple(_PLAIN_CONTAINERS)
_ATOMS = frozenset((str, bytes, int, float, bool, type(None)))
_OBJECT_BYTES = 1024  # about what a small model takes in memory


def estimate_size(value: Any, depth: int = 0, known: dict[int, int] | None = None) -> int:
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
        known[id(value)] = items * ITEM_BYTES + sum([estimate_size(part, depth + 1, known) for part in parts])
    return known[id(value)]


def require_one_record(value: Any, what: str) -> None:
    """For values that are encoded apart, and stored together."""
    if estimate_size(value) > MAX_RECORD_BYTES:
        raise NotStorable(f"{what} would be larger than {MAX_RECORD_BYTES >> 20} MiB. Keep large values in files.")


def bounded(value: Any, path: str, *, only_iterators: bool = False) -> Any:
    """The value, if pydantic can safely copy it. Each iterator in it is one that fails before it fills memory.

    So is any other iterable of no known length, which validation would draw from too, though serialization would not.
    """
    cls: Any = type(value)
    if cls in _PLAIN_CONTAINERS:
        lazy: list[Any] = []
        if _count(value, 0, {}, lazy) > _MOST_ITEMS:
            raise NotStorable(f"Cannot store {path}: {TOO_LARGE}.")
        if not lazy:
            return value
    elif not _is_lazy(cls):
        return value
    budget = _Budget()

    def bound(items: Any) -> Any:
        return items if only_iterators and not hasattr(items, "__next__") else _BoundedIterable(items, budget)

    return _map_lazy(value, bound, 0, {})


def with_lists(value: Any) -> Any:
    """What `bounded` gave, with a list for each iterator, so that it can be read more than once."""
    lazy: list[Any] = []
    _count([value], 0, {}, lazy)
    try:
        return _map_lazy(value, _listed, 0, {}) if lazy else value
    except NotStorable as error:
        raise NotStorable(f"Cannot store an iterator: {error}.") from None


def showable(value: Any, path: str) -> Any:
    """As `bounded`, for a value that will be written out whole as plain JSON."""
    if estimate_size(value) > MAX_BYTES:
        raise NotStorable(f"Cannot store {path}: {TOO_LARGE}.")
    return bounded(value, path, only_iterators=True)


def brief(value: Any, width: int = 60) -> str:
    """The start of a `repr`, for a message. It ends, and never raises."""
    try:
        if estimate_size(value) <= MAX_BYTES:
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


def _count(value: Any, depth: int, known: dict[int, int], lazy: list[Any]) -> int:
    """The items at every depth. `lazy` gets the classes of the iterators among them."""
    if type(value) is range:
        return _length(value)
    parts = value.values() if type(value) is dict else value
    classes = set(map(type, parts))
    lazy += filter(_is_lazy, classes)
    if depth > MAX_DEPTH or _PLAIN_CONTAINERS.isdisjoint(classes):
        return len(value)
    known[id(value)] = 0
    total = len(value)
    for part in parts:
        if type(part) in _PLAIN_CONTAINERS:
            if id(part) not in known:
                known[id(part)] = _count(part, depth + 1, known, lazy)
            total += known[id(part)]
    return total


def _length(numbers: range) -> int:
    try:
        return len(numbers)
    except OverflowError:
        return sys.maxsize


@lru_cache(1024)
def _is_lazy(cls: type) -> bool:
    """Whether it gives items without knowing how many. A file does too, and is refused as what it is."""
    is_storable = cls in WRITERS or can_take_apart(cls)  # as an IP network and a model are
    return hasattr(cls, "__iter__") and not (hasattr(cls, "__len__") or hasattr(cls, "read") or is_storable)


def _map_lazy(value: Any, change: Callable[[Any], Any], depth: int, done: dict[int, Any]) -> Any:
    cls: Any = type(value)
    if _is_lazy(cls):
        return change(value)
    if cls not in (list, tuple, dict) or depth > MAX_DEPTH:
        return value
    if id(value) not in done:
        done[id(value)] = value  # in case it holds itself
        parts = [_map_lazy(part, change, depth + 1, done) for part in (value.values() if cls is dict else value)]
        done[id(value)] = dict(zip(value, parts, strict=True)) if cls is dict else cls(parts)
    return done[id(value)]


def _listed(items: Any) -> Any:
    return [with_lists(item) for item in items] if hasattr(items.__class__, "__next__") else items


class _Budget:
    """What all the iterators in one value may yield between them."""

    def __init__(self) -> None:
        self._items, self._memory = _MOST_ITEMS, MAX_RECORD_BYTES

    def draw(self, source: Iterable[Any]) -> Iterator[Any]:
        """Nothing is given before the end is reached, since pydantic keeps a large error for each wrong item."""
        items = []
        for item in source:
            self._items -= 1
            self._memory -= sys.getsizeof(item)
            if type(item) not in _ATOMS:
                self._memory -= 4 * estimate_size(item) + (_OBJECT_BYTES if hasattr(item, "__dict__") else 0)
                if self._memory >= 0:
                    item = _map_lazy(item, lambda inner: _BoundedIterable(inner, self), 0, {})
            if self._items < 0:
                raise NotStorable(f"it has more than {_MOST_ITEMS:,} items, and may have no end")
            if self._memory < 0:
                raise NotStorable(f"its items fill more than {MAX_RECORD_BYTES >> 20} MiB, and it may have no end")
            items.append(item)
        yield from items


class _BoundedIterable:
    """Looks like its lazy source to validators and in errors, but raises once the budget is spent."""

    def __init__(self, source: Any, budget: _Budget) -> None:
        self._source, self._budget = source, budget
        self._items = budget.draw(source)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._source)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    def __iter__(self) -> Iterator[Any]:
        return self._items if hasattr(self._source, "__next__") else self._budget.draw(self._source)

    def __next__(self) -> Any:
        return next(self._items)

    def __repr__(self) -> str:
        return repr(self._source)
