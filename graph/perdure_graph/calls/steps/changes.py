"""Records what a step changes in its node's objects, and changes them again on a replay, which skips the step's body.

Those are the objects among its arguments, its `self` and its closure. An object that outlives the node, as in `deps` or
a module, is part of the outside world. It has had the change already, and is left alone.
"""

import functools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from perdure_checkpoint.codec import MAX_BYTES, Codec, Json, dumps, find_unknown
from perdure_checkpoint.errors import NotStorable

from ...current import is_our_module
from ...introspection import changed_names, functions_of, is_installed, writes_in_place
from ...reach import Reach, held_by, reach_of
from ..attempt import Attempt
from ..matching import is_credential
from .objects import VARIABLE, Change, Picture, apply, follow

LOST = "lost"  # stands for the changes that could not be recorded

_FEW_VALUES, _MOST_VALUES = 500, 50_000
_CONTAINERS = frozenset([list, dict, set, tuple, deque, defaultdict, OrderedDict, Counter, SimpleNamespace, CellType])
_NEUTRAL_BASES = ("builtins", "abc", "typing")


class Changes:
    def __init__(self, attempt: Attempt, fn: Any, roots: dict[str, Any]) -> None:
        self._attempt, self._fn, self._roots = attempt, fn, roots
        self._picture: Picture | None = None
        self._was_alone = True

    @property
    def are_live(self) -> bool:
        """Whether the step has run on these very objects."""
        return self._picture is not None

    def watch(self) -> None:
        """Call this before each try."""
        self._picture = self._picture or self._new_picture()
        self._was_alone &= self._attempt.lanes.alone

    def take(self, *, has_ended: bool, was_given_up: bool) -> list[Json]:
        """The changes since `watch`, for a record. Unless the function `has_ended` here, some may be missing."""
        picture, stored = self._picture or self._new_picture(), list[Json]()
        if found := list(picture.changes()):
            reach = reach_of(self._fn, picture.holders)
            codec = self._codec(picture, reach)
            # While the node does other things too, a change is the step's only if its code could have made it.
            is_alone = self._was_alone and self._attempt.lanes.alone and not was_given_up
            assigned = {name for each in reach.functions for name in changed_names(each.__code__, "DEREF")}
            for change, names in found:
                is_variable = change.where == VARIABLE and len(change.path) == 1
                if is_variable and change.path[0] not in assigned:
                    continue
                if is_alone or all(name in reach.names or name.startswith("__") for name in names):
                    stored += self._stored(change, picture, codec)
        if stored and len(dumps(stored)) > MAX_BYTES:
            return [LOST]
        is_partial = LOST in stored or (not (has_ended and picture.is_whole) and self._may_change(picture))
        return [each for each in stored if each != LOST] + [LOST] * is_partial

    def restore(self, stored: list[Json], name: str) -> bool:
        """Make recorded changes again. False if any of them is lost."""
        if not (changes := [each for each in stored if each != LOST]):
            return not stored
        attempt, ready = self._attempt, []
        picture = Picture(self._roots, self._is_the_nodes, _FEW_VALUES)
        codec = self._codec(picture, reach_of(self._fn, picture.holders))
        if name not in attempt.outliving:
            attempt.outliving[name] = self._outliving()
        for operation, path, where, values in changes:  # each path is from before the first change
            with suppress(LookupError):
                path, where = codec.decode(path), codec.decode(where)
                items = [
                    follow(self._roots, codec.decode(data)) if is_path else codec.decode(data)
                    for is_path, data in values
                ]
                if not find_unknown(
                    [path, where, [item for item, each in zip(items, values, strict=True) if not each[0]]]
                ):
                    ready.append((follow(self._roots, path), Change(operation, path, where, items)))
        applied = 0
        for holder, change in ready:
            with suppress(AttributeError, TypeError):  # the code has changed, and this is another kind of object
                if id(holder) not in attempt.outliving[name]:
                    apply(holder, change)
                applied += 1
        return applied == len(stored)

    def _new_picture(self) -> Picture:
        """Of a large object, only the parts that the step's code mentions, and those only if it may change any."""
        picture = Picture(self._roots, self._is_the_nodes, _FEW_VALUES)
        if picture.is_whole or not self._may_change(picture):
            return picture
        return Picture(self._roots, self._is_the_nodes, _MOST_VALUES, reach_of(self._fn, picture.holders).names)

    def _stored(self, change: Change, picture: Picture, codec: Codec) -> Iterator[Json]:
        """Nothing for a credential or a client, which the step will get again if it needs one."""
        secrets = self._attempt.host.secrets
        if any(map(_is_secret, (*change.path, change.where))) or any(map(secrets.has_always_held, change.values)):
            return
        try:
            values = [
                [True, codec.encode(list(path))] if (path := picture.path_to(value)) else [False, codec.encode(value)]
                for value in change.values
            ]
            stored = [change.operation, codec.encode(list(change.path)), codec.encode(change.where), values]
        except NotStorable:
            if any(self._attempt.captures.is_data(value) for value in change.values):
                yield LOST
            return
        has_secret = any(map(_is_secret, _keys_in(stored))) or secrets.scrubbed(stored, only_credentials=True) != stored
        yield LOST if has_secret else stored

    def _is_the_nodes(self, value: Any) -> bool:
        """Whether to look inside a value. A library's object, such as a client or a row, keeps its own state."""
        captures = self._attempt.captures
        cls: type = type(value)
        if cls not in _CONTAINERS and not (_is_plain_class(cls, captures.package) and _is_thawed(value)):
            return False
        return not captures.is_long_lived(value) and not self._attempt.host.secrets.has_always_held(value)

    def _may_change(self, picture: Picture) -> bool:
        functions = reach_of(self._fn, picture.holders).functions if picture.holders else ()
        return any(writes_in_place(function.__code__) for function in functions)

    def _codec(self, picture: Picture, reach: Reach) -> Codec:
        """One that knows the classes which the step's objects have, and those which its code names."""
        named = (value for value in reach.values if issubclass(type(value), type))
        classes = {*map(type, picture.holders), *named} - _CONTAINERS
        return functools.reduce(Codec.knowing, sorted(classes, key=id), self._attempt.host.codec)

    def _outliving(self) -> dict[int, Any]:
        """Looked for on the replay, since the step itself may have put its argument in a module's list."""
        attempt, package = self._attempt, self._attempt.captures.package
        modules = (sys.modules.get(each.__module__) for each in functions_of([attempt.node.fn, self._fn]))
        return held_by([attempt.host.deps, attempt.node.fn, *modules], functools.partial(_is_users, package=package))


def changes_for(attempt: Attempt, fn: Any, arguments: list[Any]) -> Changes | None:
    """None if the step has nothing of its node's to change."""
    roots = {str(index): value for index, value in enumerate(arguments) if type(value) not in (str, int)}
    roots |= attempt.captures.changeable(fn)
    return Changes(attempt, fn, roots) if roots else None


def _is_users(module: str, package: str) -> bool:
    is_own = module.partition(".")[0] == package or not is_installed(module)
    return is_own and not is_our_module(module)


@functools.lru_cache(1024)
def _is_plain_class(cls: type, package: str) -> bool:
    """A class of the user's that builds on no library's, except pydantic's."""
    bases = (base for base in cls.__mro__ if base is not BaseModel and base.__module__ not in _NEUTRAL_BASES)
    is_special = issubclass(cls, type | str | int | float | bytes | BaseException)
    return (
        _is_users(cls.__module__, package)
        and not is_special
        and all(_is_users(base.__module__, package) for base in bases)
    )


def _is_thawed(value: Any) -> bool:
    return type(getattr(value, "__dict__", {})) is dict


def _is_secret(name: Any) -> bool:
    return is_credential(name) or name in ("token", "_token")


def _keys_in(data: Json) -> Iterator[str]:
    """Those that have a value."""
    if type(data) is dict:
        yield from (key for key, value in data.items() if value)
    for part in data.values() if type(data) is dict else data if type(data) is list else ():
        yield from _keys_in(part)
