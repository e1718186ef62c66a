"""Records what tools change in a framework's context object, since a replay skips their bodies."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel

from perdure_checkpoint.codec import Codec, Json, dumps, encode_any
from perdure_checkpoint.errors import NotStorable
from perdure_graph.calls import is_credential

_DEEPEST = 6
_NAMES_ITS_OBJECT = re.compile(r"id|pk|uuid|name|email|[a-z]\w*_id")


class Branch(NamedTuple):
    kind: type
    members: dict[str | int, Any]


class ContextChanges:
    """A change is a path of keys and attributes, a digest of what was there, an operation and a value.

    It is applied only where it finds what was there before. An object that outlived the earlier try, such as a
    module's, has it already, and may have later ones that must stay.
    """

    def __init__(self, context: Any, deps: Any) -> None:
        parts = deps.values() if isinstance(deps, dict) else getattr(deps, "__dict__", {}).values()
        self._never_stored = {id(part) for part in (deps, *parts) if not isinstance(part, str | int | float | None)}
        self.context, self._running = context, 0
        self._seen: Any = None

    def __enter__(self) -> None:
        """Calls that overlap share one picture of the context, so that each change is recorded once."""
        if not self._running:
            self._seen = self._picture(self.context, 0)
        self._running += 1

    def __exit__(self, *exception: object) -> None:
        self._running -= 1

    def picture(self) -> Any:
        """The context as it is now, to compare with another. What cannot be stored is known by its ids."""
        return self._picture(self.context, 0, with_ids=True)

    def take(self) -> list[Json]:
        """The changes since the last time."""
        before, self._seen = self._seen, self._picture(self.context, 0)
        return list(_differences([], before, self._seen, self.context))

    def apply(self, changes: list[Json]) -> None:
        for path, digest, operation, data in changes:
            with suppress(LookupError, AttributeError):  # the context is of another shape now
                holders = [{"": self.context}]
                for key in ["", *path][:-1]:
                    holders.append(_members(holders[-1])[key])
                members, key = _members(holders[-1]), ["", *path][-1]
                if _digest(self._picture(members.get(key), len(path))) == digest:
                    codec = _codec(*map(type, [*holders, members.get(key)]))
                    _change(members, key, operation, codec.decode_plainly(data))
        if changes and self._running:
            self._seen = self._picture(self.context, 0)

    def _picture(self, value: Any, depth: int, *, with_ids: bool = False) -> Any:
        """A copy to compare with later. What cannot be stored, such as a client, is left out as `...`."""
        if id(value) in self._never_stored:
            return ...
        is_data = isinstance(value, dict | BaseModel | SimpleNamespace) or dataclasses.is_dataclass(type(value))
        if depth < _DEEPEST and (is_data or not depth) and (members := _members(value)) is not _NO_MEMBERS:
            kept = ((key, part) for key, part in list(members.items()) if isinstance(key, str | int))
            parts = {
                key: self._picture(part, depth + 1, with_ids=with_ids) for key, part in kept if not is_credential(key)
            }
            return Branch(type(value), parts)
        if (encoded := _encoded(value)) is not ... or not with_ids or depth >= _DEEPEST:
            return encoded
        if isinstance(value, list | tuple):
            return [self._picture(part, depth + 1, with_ids=True) for part in value]
        ids = {
            key: _encoded(part) for key, part in list(_members(value).items()) if _NAMES_ITS_OBJECT.fullmatch(str(key))
        }
        return Branch(type(value), ids) if ids else ...


_NO_MEMBERS: dict[Any, Any] = {}


def _members(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(type(value)) and not hasattr(value, "__dict__"):
        return _Slots(value)
    return _NO_MEMBERS if isinstance(value, list | set | type) else getattr(value, "__dict__", _NO_MEMBERS)


class _Slots(dict[str, Any]):
    def __init__(self, holder: Any) -> None:
        super().__init__((field.name, getattr(holder, field.name, None)) for field in dataclasses.fields(holder))
        self._holder = holder

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._holder, name, value)


def _encoded(value: Any) -> Any:
    try:
        return encode_any(value, "the context")
    except NotStorable:
        return ...


def _differences(path: list[str | int], old: Any, new: Any, value: Any) -> Iterator[Json]:
    if new is ... or old is ... or old == new:
        return
    if isinstance(old, Branch) and isinstance(new, Branch) and old.kind is new.kind:
        members = _members(value)
        for key, part in new.members.items():
            if part is None and key not in old.members:
                yield [[*path, key], _digest(None), "set", None]
            elif key in members:
                yield from _differences([*path, key], old.members.get(key), part, members[key])
        for key in old.members.keys() - new.members.keys():
            yield [[*path, key], _digest(old.members[key]), "delete", None]
    elif isinstance(old, list) and isinstance(new, list) and new[: len(old)] == old:
        yield [path, _digest(old), "extend", new[len(old) :]]
    elif (data := _encoded(value)) is not ...:
        yield [path, _digest(old), "set", data]


def _change(members: Any, key: str | int, operation: str, value: Any) -> None:
    """A list or a set changes in place, since others may hold it."""
    old = members.get(key)
    if operation == "delete":
        members.pop(key, None)
    elif operation == "extend":
        old.extend(value)
    elif type(old) is type(value) is list:
        old[:] = value
    elif type(old) is type(value) is set:
        old.clear()
        old.update(value)
    else:
        members[key] = value


def _digest(picture: Any) -> str:
    data = picture.kind.__name__ if isinstance(picture, Branch) else "..." if picture is ... else picture
    return hashlib.blake2b(dumps(data), digest_size=6).hexdigest()


@lru_cache(64)
def _codec(*classes: Any) -> Codec:
    return Codec(classes)
