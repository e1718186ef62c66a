"""Compares the results of two trials, leaving out what differs between any two runs."""

import dataclasses
import functools
import inspect
import json
import re
from collections import Counter, deque
from collections.abc import Collection, ItemsView, Iterator, KeysView, Mapping, ValuesView
from datetime import datetime
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from pydantic import BaseModel

from perdure_checkpoint.codec import Json, to_plain_json

from ..agents import AgentState, Message

# A random UUID with or without its dashes, or what may be a step's key or a run's id.
_ID = re.compile(r"([0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12})|[0-9a-f]{32}|[0-9a-f]{20}")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MEASURED = ("duration_ms", "usage")  # of a message
_NOTHING = "<nothing>"
_SHOWN = 200  # characters of a value


class Difference(NamedTuple):
    path: str
    expected: Json
    found: Json

    def __str__(self) -> str:
        """Long values are shown from a little before the place where they part."""
        found, expected = repr(self.found), repr(self.expected)
        start = sum(1 for _ in takewhile(bool, map(eq, found, expected))) - _SHOWN // 4
        if start > 0 and max(len(found), len(expected)) > _SHOWN:
            found, expected = f"...{found[start:]}", f"...{expected[start:]}"
        return f"{self.path} is {found:.{_SHOWN}}, and not {expected:.{_SHOWN}}"


class Ids:
    """Numbers ids in the order that they appear, so that it still shows when two that should be equal are not."""

    def __init__(self, known: Collection[str]) -> None:
        self._known = known
        self._numbers: dict[str, int] = {}
        self._inside: set[int] = set()  # the objects being read, since fakes may refer to each other

    def plain(self, value: Any, *, numbering: bool = True) -> Json:
        """Without `numbering`, as for things in no fixed order, an id that is new gets no number."""

        def replace(match: re.Match[str]) -> str:
            name = match[0].replace("-", "")
            if not match[1] and name not in self._known:
                return match[0]
            if numbering:
                self._numbers.setdefault(name, len(self._numbers) + 1)
            return f"<id {self._numbers[name]}>" if name in self._numbers else "<id>"

        def entries(mapping: Mapping[Any, Any]) -> Json:
            items = list(mapping.items())
            if any(_ID.search(str(key)) for key in mapping):  # they may be in the order of their ids, which is random
                items.sort(key=lambda item: json.dumps(self.plain(item, numbering=False), sort_keys=True))
            found, seen = {}, Counter[str]()
            for key, item in items:
                seen[name := str(walk(key))] += 1  # keys that differ only in an id with no number are still two
                found[name if seen[name] == 1 else f"{name} ({seen[name]})"] = walk(item)
            return found

        def walk(value: Any) -> Json:
            if isinstance(value, str):
                return _ID.sub(replace, _ADDRESS.sub("", value))
            if isinstance(value, Message):
                timed = ("content", "internal") if value.tool_name == "check_task" else ()
                return {name: walk(item) for name, item in value if name not in (*_MEASURED, *timed)}
            if isinstance(value, AgentState):  # `internal` has positions in the messages
                return walk({name: item for name, item in value if name != "internal"})
            if isinstance(value, BaseModel):
                return walk(dict(value))
            if dataclasses.is_dataclass(value) and not isinstance(value, type):
                return {field.name: walk(getattr(value, field.name)) for field in dataclasses.fields(value)}
            if isinstance(value, Mapping):
                return entries(value)
            if isinstance(value, set | frozenset):
                return sorted((self.plain(item, numbering=False) for item in value), key=repr)
            if isinstance(value, list | tuple | deque | KeysView | ValuesView | ItemsView):
                return [walk(item) for item in value if not _is_unasked_report(item)]
            if id(value) not in self._inside and (attributes := _attributes(value)):
                self._inside.add(id(value))
                found = {type(value).__name__: walk(attributes)}
                self._inside.remove(id(value))
                return found
            plain = value.isoformat() if isinstance(value, datetime) else to_plain_json(value)
            return walk(plain) if isinstance(plain, str | list | dict) else plain

        return walk(value)


def _is_unasked_report(value: Any) -> bool:
    """Whether and where a background task's result joins a conversation depends on timing, as `check_task`'s does."""
    return isinstance(value, Message) and value.role == "user" and (value.internal or {}).get("tool") == "check_task"


def says_nothing(value: Any) -> bool:
    """Whether it would compare the same whatever had happened: None, a function that was not called, or a handle."""
    if value is None or inspect.isroutine(value) or isinstance(value, type | functools.partial):
        return True
    return _has_default_repr(value) and not isinstance(value, Collection | Iterator) and not _attributes(value)


def _has_default_repr(value: Any) -> bool:
    """Whether an object's text gives only its class, and so would equal that of any other."""
    kind: Any = type(value)
    return bool(kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__)


def _attributes(value: Any) -> Any:
    try:
        return object.__getstate__(value) if _has_default_repr(value) else None
    except TypeError:  # its content is in C, like a connection's
        return None


def first_difference(expected: Json, found: Json, path: str = "") -> Difference | None:
    if isinstance(expected, dict) and isinstance(found, dict):
        pairs = [(f"{path}.{key}", expected.get(key, _NOTHING), found.get(key, _NOTHING)) for key in expected | found]
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        pairs = [(f"{path}[{index}]", *pair) for index, pair in enumerate(zip(expected, found, strict=True))]
    else:
        return None if expected == found else Difference(path.removeprefix("."), expected, found)
    return next(filter(None, (first_difference(one, other, where) for where, one, other in pairs)), None)
