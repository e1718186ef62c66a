"""Finds what has changed inside some objects, and makes the same changes to others.

A *holder* is a list, dict, set, variable or object that can change. A *path* leads to one: the name of a root, and then
indexes, keys and attributes.
"""

import operator
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import takewhile
from types import CellType
from typing import Any, Literal, NamedTuple, TypeAlias

from ...introspection import attributes_of

Path: TypeAlias = tuple[Any, ...]

_ATOMS = frozenset([str, int, float, bool, bytes, type(None)])
_OF_PYDANTIC = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
VARIABLE = "cell_contents"  # the one member of a closure's cell


class Change(NamedTuple):
    """`where` is a key or attribute. For `splice` it is how many items stay at the start, and how many at the end."""

    operation: Literal["set", "delete", "extend", "splice", "add", "discard"]
    path: Path
    where: Any
    values: list[Any]


class _Held(NamedTuple):
    holder: Any
    parent: "_Held | None"
    key: Any
    members: Any  # a shallow copy

    @property
    def path(self) -> Path:
        return tuple(each.key for each in self.lineage())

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
                if type(value) in _ATOMS or id(value) in self._held or left <= 0 or not may_enter(value):
                    continue
                held = self._held[id(value)] = _Held(value, parent, key, copy := _members(value))
                left -= len(copy)
                if type(copy) is not set and not _ATOMS.issuperset(map(type, _values(copy))):
                    parts: Iterable[tuple[Any, Any]] = copy.items() if type(copy) is dict else enumerate(copy)
                    if names is not None and _has_attributes(value):
                        parts = [(name, part) for name, part in parts if name in names or name in _OF_PYDANTIC]
                    pending.append((held, parts))
        self.is_whole = left > 0

    @property
    def holders(self) -> list[Any]:
        return [held.holder for held in self._held.values()]

    def path_to(self, value: Any) -> Path | None:
        held = self._held.get(id(value))
        return held and held.path

    def changes(self) -> Iterator[tuple[Change, list[str]]]:
        """Each with the names of the attributes on the way to it."""
        for held in self._held.values():
            if _is_unchanged(held.members, now := _members(held.holder)):
                continue
            names = [each.key for each in held.lineage() if each.parent and _has_attributes(each.parent.holder)]
            for change in _differences(held.path, held.members, now):
                yield change, [*names, change.where] if _has_attributes(held.holder) else names


def follow(roots: Mapping[str, Any], path: Path) -> Any:
    """Raises `LookupError` if the objects are of another shape now."""
    value = roots[path[0]]
    for key in path[1:]:
        if isinstance(value, dict) and key not in value:  # which a `defaultdict` would add
            raise KeyError(key)
        try:
            value = value[key] if isinstance(value, dict | list | tuple | deque) else _members(value)[key]
        except TypeError as error:
            raise LookupError(key) from error
    return value


def apply(holder: Any, change: Change) -> None:
    """Applied twice, a change counts once, since two steps that overlap may both have seen it."""
    operation, _, where, values = change
    if operation in ("extend", "splice"):
        items = list(holder)
        start, end = (where, 0) if operation == "extend" else where
        middle = slice(start, max(start, len(items) - end))
        items[middle] = _with_present(values, items[middle]) if operation == "extend" else values
        holder.clear()
        holder.extend(items)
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
    elif where in _members(holder):
        object.__delattr__(holder, where)


def _with_present(added: list[Any], present: list[Any]) -> list[Any]:
    merged = [present.pop(present.index(item)) if item in present else item for item in added]
    return merged + present


def _members(holder: Any) -> Any:
    """A shallow copy: a list, a set, or else a dict."""
    cls: type = type(holder)
    return _copier(cls)(holder)


@lru_cache(1024)
def _copier(cls: type) -> Callable[[Any], Any]:
    for kinds, copy in ((dict, dict), (list | tuple | deque, list), (set, set), (CellType, _variable)):
        if issubclass(cls, kinds):
            return copy
    if hasattr(cls, "__pydantic_fields__"):
        return lambda model: vars(model) | {name: getattr(model, name, None) for name in _OF_PYDANTIC}
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__) or not cls.__dictoffset__
    return attributes_of if has_slots else lambda holder: vars(holder).copy()


def _variable(cell: CellType) -> dict[str, Any]:
    try:
        return {VARIABLE: cell.cell_contents}
    except ValueError:  # it has yet to be assigned
        return {}


def _has_attributes(holder: Any) -> bool:
    return not isinstance(holder, dict | list | tuple | deque | set | CellType)


def _values(members: Any) -> Iterable[Any]:
    values: Iterable[Any] = members.values() if type(members) is dict else members
    return values


def _is_unchanged(before: Any, now: Any) -> bool:
    if type(before) is set:
        return bool(before == now)
    is_same = len(before) == len(now) and all(map(operator.is_, _values(before), _values(now)))
    return is_same and (type(before) is list or before.keys() == now.keys())


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in _ATOMS and before == now)


def _differences(path: Path, before: Any, now: Any) -> Iterator[Change]:
    if type(before) is dict:
        yield from (Change("delete", path, key, []) for key in before if key not in now)
        for key, value in now.items():
            if key not in before or not _is_same(before[key], value):
                yield Change("set", path, key, [value])
    elif type(before) is set:
        yield from [Change("discard", path, None, list(before - now))] if before - now else ()
        yield from [Change("add", path, None, list(now - before))] if now - before else ()
    elif (start := _alike_at_first(before, now)) == len(before):
        yield from [Change("extend", path, start, now[start:])] if now[start:] else ()
    else:
        end = _alike_at_first(before[start:][::-1], now[start:][::-1])
        yield Change("splice", path, [start, end], now[start : len(now) - end])


def _alike_at_first(before: list[Any], now: list[Any]) -> int:
    return sum(takewhile(bool, map(_is_same, before, now)))
