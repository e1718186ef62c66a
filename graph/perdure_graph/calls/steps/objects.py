"""Finds what has changed inside some objects, and makes the same changes to others.

A *holder* is a value that can change, or that leads to one: see `holders`. A *path* leads to one: the name of a
root, and then keys, attributes and indexes. An index comes with a checksum of its item, since the list may have moved.
"""

import operator
import zlib
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import islice, takewhile
from types import CellType
from typing import Any, Literal, NamedTuple, TypeAlias

from ...introspection import ATOMS
from ..matching import identifies_row, is_scalar
from .holders import OF_PYDANTIC, POSITION, SIGNS, VARIABLE, advance, has_attributes, is_special, members_of, moved_to

Path: TypeAlias = tuple[Any, ...]


class Change(NamedTuple):
    """`where` is a key, an attribute or a position. For `splice` it is how many items stay at the start and the end."""

    operation: Literal["set", "delete", "extend", "splice", "add", "discard", "advance"]
    path: Path
    where: Any
    values: list[Any]
    found: int = 0  # a checksum of the value that it replaced, or the length of the list that it spliced

    @property
    def name(self) -> str:
        """The last variable, attribute or key on the way to what changed."""
        keys = (*self.path, self.where) if self.operation in ("set", "delete") else self.path
        return ["", *(key for key in keys if type(key) is str and key != VARIABLE and not key.startswith("__"))][-1]


class _Held(NamedTuple):
    holder: Any
    parent: "_Held | None"
    key: Any
    members: Any  # a shallow copy

    @property
    def path(self) -> Path:
        return tuple(
            (each.key, _check(each.members)) if each.parent and type(each.parent.members) is list else each.key
            for each in self.lineage()
        )

    def lineage(self) -> list["_Held"]:
        found = [self]
        while above := found[-1].parent:
            found.append(above)
        return found[::-1]


class Picture:
    """A shallow copy of each holder that the roots lead to, nearest first, up to `most` members in all."""

    def __init__(
        self, roots: Mapping[str, Any], may_enter: Callable[[Any], bool], most: int, names: Container[str] | None = None
    ) -> None:
        """With `names`, it goes through no other attributes."""
        self._held: dict[int, _Held] = {}
        pending: deque[tuple[_Held | None, Iterable[tuple[Any, Any]]]] = deque([(None, roots.items())])
        left = most
        while pending and left > 0:
            parent, members = pending.popleft()
            for key, value in members:
                if type(value) in ATOMS or id(value) in self._held or left <= 0 or not may_enter(value):
                    continue
                held = self._held[id(value)] = _Held(value, parent, key, copy := members_of(value))
                left -= len(copy)
                if type(copy) is not set and not ATOMS.issuperset(map(type, _values(copy))):
                    parts: Iterable[tuple[Any, Any]] = copy.items() if type(copy) is dict else enumerate(copy)
                    if _is_special(value):
                        parts = [(name, part) for name, part in parts if name not in (POSITION, SIGNS)]
                    elif names is not None and has_attributes(value):
                        parts = [(name, part) for name, part in parts if name in names or name in OF_PYDANTIC]
                    pending.append((held, parts))
        self.is_whole = left > 0

    @property
    def holders(self) -> list[Any]:
        return [held.holder for held in self._held.values()]

    @property
    def mutable(self) -> list[Any]:
        return [holder for holder in self.holders if type(holder) not in (tuple, CellType) and not _is_special(holder)]

    @property
    def members(self) -> list[Any]:
        """The copies."""
        return [held.members for held in self._held.values()]

    def members_now(self, most: int) -> Iterator[Any]:
        return (members_of(held.holder) for held in islice(self._held.values(), most))

    def has_root(self, value: Any) -> bool:
        """For a variable, whether it was read and has more than a library's or a long-lived object."""
        held = self._held.get(id(value))
        content = held.members.get(VARIABLE) if held and type(value) is CellType else None
        return bool(held) and (type(content) in ATOMS or id(content) in self._held)

    def path_to(self, value: Any) -> Path | None:
        held = None if type(value) is tuple else self._held.get(id(value))
        return held and held.path

    def changes(self) -> Iterator[tuple[Change, list[str]]]:
        """Each with the names of the attributes on the way to it."""
        for held in self._held.values():
            if _is_unchanged(held.members, now := members_of(held.holder)):
                continue
            names = [each.key for each in held.lineage() if each.parent and has_attributes(each.parent.holder)]
            if _is_special(held.holder):
                has_moved, position = moved_to(held.members, now)
                if has_moved:
                    yield Change("advance", held.path, position, []), names
                continue
            for change in _differences(held.path, held.members, now):
                yield change, [*names, change.where] if has_attributes(held.holder) else names


def follow(roots: Mapping[str, Any], path: Path) -> Any:
    """Raises `LookupError` if the objects are of another shape now."""
    value = roots[path[0]]
    for key in path[1:]:
        try:
            if isinstance(value, list | tuple | deque):
                value = _item(value, *key)
            else:
                value = dict.get(value, key, KeyError) if isinstance(value, dict) else members_of(value)[key]
        except (TypeError, ValueError) as error:
            raise LookupError(key) from error
        if value is KeyError:
            raise KeyError(key)
    return value


def _item(items: Any, index: int, check: int) -> Any:
    def is_it(item: Any) -> bool:
        return type(item) not in ATOMS and _check(members_of(item)) == check

    if index < len(items) and is_it(items[index]):
        return items[index]
    [item] = filter(is_it, items)
    return item


def _check(members: Any) -> int:
    """Of the ids and names in a holder, which tell it from the others in its list."""
    named = members.items() if type(members) is dict else ()
    return zlib.crc32(ascii(sorted(str(part) for name, part in named if identifies_row(name, part))).encode()) & 0xFFFFF


def apply(holder: Any, change: Change) -> None:
    """Applied twice, a change counts once, since two steps that overlap may both have seen it."""
    operation, _, where, values, _ = change
    if operation in ("extend", "splice"):
        items = list(holder)
        start, end = (where, 0) if operation == "extend" else where
        middle = slice(start, max(start, len(items) - end))
        items[middle] = _with_present(values, items[middle]) if operation == "extend" else values
        holder.clear()
        holder.extend(items)
    elif operation == "advance":
        advance(holder, where)
    elif operation == "add":
        holder.update(values)
    elif operation == "discard":
        holder.difference_update(values)
    elif isinstance(holder, dict) and operation == "set":
        holder[where] = values[0]
    elif isinstance(holder, dict):
        holder.pop(where, None)
    elif operation == "set":
        object.__setattr__(holder, where, *values)
    elif where in members_of(holder):
        object.__delattr__(holder, where)


def fits(holder: Any, change: Change) -> bool:
    """Whether a holder is as the change found or left it, so that to apply the change would undo no other."""
    if change.operation in ("set", "delete"):
        return _sign(members_of(holder).get(change.where)) in (change.found, _sign([*change.values, None][0]))
    if change.operation == "splice":
        return len(holder) == change.found
    return change.operation != "extend" or bool(len(holder) >= change.where)


def _sign(value: Any) -> int:
    return zlib.crc32(ascii(value if is_scalar(value) else type(value).__name__).encode()) & 0xFFFF


def _with_present(added: list[Any], present: list[Any]) -> list[Any]:
    merged = [present.pop(present.index(item)) if item in present else item for item in added]
    return merged + present


def _is_special(holder: Any) -> bool:
    cls: type = type(holder)
    return is_special(cls)


def _values(members: Any) -> Iterable[Any]:
    values: Iterable[Any] = members.values() if type(members) is dict else members
    return values


def _is_unchanged(before: Any, now: Any) -> bool:
    if type(before) is set:
        return bool(before == now)
    is_same = len(before) == len(now) and all(map(operator.is_, _values(before), _values(now)))
    return is_same and (type(before) is list or before.keys() == now.keys())


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in ATOMS and before == now)


def _differences(path: Path, before: Any, now: Any) -> Iterator[Change]:
    if type(before) is dict:
        yield from (Change("delete", path, key, [], _sign(before[key])) for key in before if key not in now)
        for key, value in now.items():
            if key not in before or not _is_same(before[key], value):
                yield Change("set", path, key, [value], _sign(before.get(key)))
    elif type(before) is set:
        yield from [Change("discard", path, None, list(before - now))] if before - now else ()
        yield from [Change("add", path, None, list(now - before))] if now - before else ()
    elif (start := _alike_at_first(before, now)) == len(before):
        yield from [Change("extend", path, start, now[start:])] if now[start:] else ()
    else:
        end = _alike_at_first(before[start:][::-1], now[start:][::-1])
        yield Change("splice", path, [start, end], now[start : len(now) - end], len(before))


def _alike_at_first(before: list[Any], now: list[Any]) -> int:
    return sum(takewhile(bool, map(_is_same, before, now)))
