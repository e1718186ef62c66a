"""Keeps C code, and above all `heapq`, from changing the lists that tasks share.

C code changes a list without calling its methods, so a read-only list cannot refuse it. The only defence is to hand out
a copy. To copy every list for every task would cost as much as the state is large, so that is done only for a graph
whose code can be seen to use heaps. Any other gets copies of its short fields, which cost next to nothing.
"""

import functools
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from perdure_checkpoint.codec import (
    FrozenDict,
    FrozenList,
    Unknown,
    can_take_apart,
    is_ours,
    kind_of,
    put_together,
    take_apart,
)

from ..introspection import cells_of, is_installed, names_used

_SHORT = 1000
_MOST_SEARCHED = 10_000
_HEAP_FUNCTIONS = frozenset(
    name + end for name in ("heapify", "heappush", "heappop", "heappushpop", "heapreplace") for end in ("", "_max")
)


def copy_lists(values: dict[str, Any], *, every_list: bool) -> dict[str, Any]:
    """A state's values with their lists copied. The copies are read-only too, but no other task shares them."""
    copied = values.copy()
    for name, value in values.items():
        if type(value) is FrozenList and (every_list or len(value) <= _SHORT):
            copied[name] = copy = FrozenList(map(_with_own_lists, value) if every_list else value)
            copy.source = value
        elif every_list:
            copied[name] = _with_own_lists(value)
    return copied


def _with_own_lists(value: Any) -> Any:
    """A part that holds no list is shared as it is."""
    cls = kind_of(value)
    if cls is list:
        return FrozenList(map(_with_own_lists, value))
    if cls is dict:
        entries = FrozenDict(zip(value, map(_with_own_lists, value.values()), strict=True))
        return value if all(entries[key] is item for key, item in value.items()) else entries
    if cls is tuple:
        items = tuple(map(_with_own_lists, value))
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if can_take_apart(cls) and cls is not Unknown:
        parts = take_apart(value)
        return value if (own := _with_own_lists(parts)) is parts else put_together(cls, own, frozen=True)
    return value


def uses_heaps(code: Iterable[Any]) -> bool:
    """Whether these functions and classes lead to one of `heapq`'s functions that change a list."""
    pending, seen = list(code), set[int]()
    home = {_package_of(item) for item in pending if isinstance(item, type | types.FunctionType)}
    for item in pending:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is types.BuiltinFunctionType and item.__name__ in _HEAP_FUNCTIONS:
            return True
        if type(item) is types.FunctionType and _is_users(item, home):
            names = set(names_used(item.__code__))
            if names & _HEAP_FUNCTIONS:
                return True
            named = [item.__globals__.get(name, sys.modules.get(name)) for name in names]
            for found in named:  # the list grows, to follow `package.module.function`
                if type(found) is types.ModuleType and len(named) < _MOST_SEARCHED:
                    members = (vars(found)[name] for name in names & vars(found).keys())
                    named += [member for member in members if not any(member is other for other in named)]
            pending += named
        if len(pending) < _MOST_SEARCHED:
            pending += _held_by(item, home)
    return False


def _held_by(item: Any, home: set[str]) -> Iterator[Any]:
    """What an object refers to. This goes by its real type, since reading a proxy's attribute may run any code."""
    cls = type(item)
    if cls is types.FunctionType:
        yield from item.__defaults__ or ()
        yield from (value for _, _, value in cells_of(item))
    elif cls is functools.partial:
        yield from (item.func, *item.args, *item.keywords.values())
    elif cls in (types.MethodType, staticmethod, classmethod):
        yield from (item.__func__, getattr(item, "__self__", None))
    elif cls is property:
        yield item.fget
    elif cls in (dict, list, tuple):
        yield from list(item.values() if cls is dict else item) if len(item) <= _SHORT else ()
    elif issubclass(cls, type):
        yield from (member for base in item.__mro__ if _is_users(base, home) for member in list(vars(base).values()))
    elif cls.__module__ != "builtins":
        with suppress(AttributeError):
            attributes = object.__getattribute__(item, "__dict__")
            yield from list(attributes.values()) if _is_users(cls, home) else [attributes.get("__wrapped__")]
        yield cls


def _is_users(code: Any, home: set[str]) -> bool:
    """Libraries keep heaps of their own, as asyncio does, and are too large to search."""
    package = _package_of(code)
    if not package or is_ours(code):
        return False
    return package in home or not is_installed(str(code.__module__))


def _package_of(code: Any) -> str:
    return str(code.__module__ or "").partition(".")[0]
