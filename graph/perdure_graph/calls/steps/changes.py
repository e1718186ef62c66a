"""Records what a step changes in its node's objects, and changes them again on a replay, which skips the step's body.

Those are the objects among its arguments, its `self` and its closure. An object that outlives the node, as in `deps` or
a module, has had the change already, unless the process has restarted. It is then changed again only if the step was
given it as data. A service that the step belongs to may keep work to be done, such as letters to send.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from queue import Queue
from types import CodeType, FunctionType
from typing import Any

from msgspec import UNSET
from pydantic import BaseModel

from perdure_checkpoint.codec import MAX_BYTES, Codec, Json, can_take_apart, dumps
from perdure_checkpoint.errors import NotStorable

from ...introspection import changed_names, functions_of, is_users_module
from ...reach import Reach, held_by, mentioned_by, reach_of
from ...writes import may_write, writes_of
from ..attempt import Attempt
from .clients import Logins, is_cache, is_login, is_upkeep
from .copies import Copies
from .credentials import have_a_secret, may_name_a_secret, surely_names_a_secret
from .holders import CONTAINERS, VARIABLE, is_special
from .long_lived import note_made_here
from .objects import Change, Picture, apply, fits, follow

LOST = "lost"  # stands for the changes that could not be recorded
_MISSING, _RESULT = "missing", "result"  # what those were changes of; and a result that has some of the node's objects

_FEW_VALUES, _MOST_VALUES = 500, 500_000
_NEUTRAL_BASES = ("builtins", "abc", "typing")


class Changes:
    def __init__(self, attempt: Attempt, fn: Any, roots: dict[str, Any]) -> None:
        self._attempt, self._fn, self._roots = attempt, fn, roots
        self._picture: Picture | None = None
        self._was_alone, self._may_write, self._has_run = True, False, False
        self._unrestored: set[str] = set()
        self.result: Any = UNSET  # what the step returned, if that has any of the node's own objects

    @property
    def are_live(self) -> bool:
        """Whether the step has run on these very objects."""
        return self._has_run

    # When the step runs.

    def watch(self) -> None:
        """Call this before each try."""
        with suppress(Exception):  # as in `take`
            self._picture = self._picture or self._new_picture()
        self._has_run = True
        self._was_alone &= self._attempt.lanes.alone

    def take(self, *, has_ended: bool, was_given_up: bool, result: Any = None) -> list[Json]:
        """The changes since `watch`, for a record. Unless the function `has_ended` here, some may be missing."""
        # Another thread may be changing the objects, or their own code may raise. The outcome must still be recorded.
        with suppress(Exception):
            return self._take(has_ended and self._picture is not None, was_given_up, result)
        return [LOST, [_MISSING, [""]]]

    def _take(self, has_ended: bool, was_given_up: bool, result: Any) -> list[Json]:
        picture, stored, unstored = self._picture or self._new_picture(), list[Json](), list[Change]()
        found = list(picture.changes())
        returned = Picture({"": result}, self._is_the_nodes, _MOST_VALUES).mutable if picture.mutable else []
        if returned and not picture.is_whole and not found:
            picture = self._large_picture(reach_of(self._fn, picture.holders))
        if found or any(map(picture.path_to, returned)):
            reach = reach_of(self._fn, picture.holders)
            codec, copies = self._tools(picture, reach)
            logins = Logins(reach.functions, [change for change, _ in found])
            for change in self._made_by_step(found, reach, was_given_up):
                if self._is_clients_own(change, logins):
                    continue
                try:
                    stored += self._written(change, picture, logins, codec, copies)
                except NotStorable:
                    unstored.append(change)
            if any(picture.path_to(each) or copies.has_written(each) for each in returned):
                with suppress(NotStorable):
                    self.result = result
                    stored.append([_RESULT, *copies.write([result], picture.path_to)])
        if stored and len(dumps(stored)) > MAX_BYTES:
            stored, unstored = [], [change for change, _ in found]
        outliving = self._outliving() if unstored else {}
        unstored = [change for change in unstored if id(self._holder_of(change)) not in outliving]
        missing = {name for change in unstored for name in (change.name, *filter(may_name_a_secret, change.path))}
        if picture.holders and not (has_ended and (picture.is_whole or not self._may_write)):
            missing |= self._may_have_changed()
        return [*stored, LOST, [_MISSING, sorted(missing)]] if missing else stored

    def _new_picture(self) -> Picture:
        picture = Picture(self._roots, self._is_the_nodes, _FEW_VALUES)
        if picture.is_whole:
            return picture
        # A step whose code changes nothing is not made to pay for a large object.
        reach = reach_of(self._fn, picture.holders)
        self._may_write = any(may_write(each.__code__) for each in reach.functions)
        return self._large_picture(reach) if self._may_write else picture

    def _large_picture(self, reach: Reach) -> Picture:
        """Only of the parts that the step's code mentions."""
        return Picture(self._roots, self._is_the_nodes, _MOST_VALUES, reach.names)

    def _made_by_step(
        self, found: list[tuple[Change, list[str]]], reach: Reach, was_given_up: bool
    ) -> Iterator[Change]:
        """While the node does other things too, a change is the step's only if its code could have made it."""
        is_alone = self._was_alone and self._attempt.lanes.alone and not was_given_up
        assigned = {name for each in reach.functions for name in changed_names(each.__code__, "DEREF")}
        for change, names in found:
            is_queue = change.operation == "advance" and type(self._holder_of(change)) is Queue
            if is_queue and reach.names.isdisjoint(["get", "get_nowait"]):  # what it put there is for someone else
                continue
            if change.operation == "set" and change.where == VARIABLE and change.path[-1] not in assigned:
                continue
            if is_alone or all(name in reach.names or name.startswith("__") for name in names):
                yield change

    def _is_clients_own(self, change: Change, logins: Logins) -> bool:
        keys = (*change.path, change.where)
        if logins.caches_tokens(keys):
            return True
        is_part = not any(map(may_name_a_secret, keys)) and logins.is_part(change, self._holder_of(change))
        return is_part and not self._node_reads(change.name)

    def _node_reads(self, name: str) -> bool:
        """Whether the node's code mentions it, outside of the step and of the methods of the step's objects."""
        holders = Picture(self._roots, self._is_the_nodes, _FEW_VALUES).holders
        members = (each for cls in set(map(type, holders)) for base in cls.__mro__ for each in vars(base).values())
        skipped = [*reach_of(self._fn, holders).functions, *(each for each in members if type(each) is FunctionType)]
        functions = reach_of(node := self._attempt.node.fn).functions
        return name in mentioned_by(functions, without=set(skipped).difference(functions_of([node])))

    def _written(self, change: Change, picture: Picture, logins: Logins, codec: Codec, copies: Copies) -> list[Json]:
        """Nothing for a client or a token, which a step gets again when it needs one, unless that is all it does."""
        if credentials := set(filter(may_name_a_secret, (*change.path, change.where))):
            if all(map(surely_names_a_secret, credentials)) and not any(map(is_login, functions_of([self._fn]))):
                return []
            raise NotStorable("It is a credential.")
        if change.operation == "advance" and change.where is None:
            raise NotStorable("It can only be told to have changed.")
        if logins.may_cache_tokens((*change.path, change.where)):
            raise NotStorable("It may be a credential.")
        secrets = self._attempt.host.secrets
        new = Picture(
            {"": change.values}, lambda value: self._is_holder(value) and not picture.path_to(value), _MOST_VALUES
        )
        try:
            if any(map(secrets.has_always_held, (*change.values, *new.holders))):
                raise NotStorable("It comes from deps.")
            if have_a_secret(new.members, picture.members_now(_FEW_VALUES), secrets):
                raise NotStorable("It has a credential in it.")
            where = codec.encode(list(change.path)), codec.encode(change.where)
            return [[change.operation, *where, copies.write(change.values, picture.path_to), change.found]]
        except NotStorable:
            if any(type(value) in CONTAINERS or self._attempt.captures.is_data(value) for value in change.values):
                raise
            return []

    def _holder_of(self, change: Change) -> Any:
        """None if the step has moved it."""
        with suppress(LookupError):
            return follow(self._roots, change.path)

    def _may_have_changed(self) -> set[str]:
        """The variables, attributes and keys that the step's code writes to, as far as it shows."""
        outliving = self._outliving()
        picture = Picture(
            self._roots, lambda value: self._is_the_nodes(value) and id(value) not in outliving, _FEW_VALUES
        )
        own = {function.__code__ for function in functions_of([self._fn])}
        variables = {name for name, value in self._roots.items() if picture.has_root(value)}
        if any(map(str.isdigit, variables)):
            parameters = {name for code in own for name in _parameters_of(code)}
            variables |= parameters - ({"self"} if hasattr(self._fn, "__self__") else set())
        members = {name for each in picture.members if type(each) is dict for name in each}
        found = set[str]()
        functions = reach_of(self._fn, picture.holders).functions
        for function in functions:
            for bases, name in writes_of(function.__code__):
                if function.__code__ in own and (bases & variables):
                    found |= {name} if name else bases & variables
                elif name in members:
                    found.add(name)
        if not any(map(is_login, functions_of([self._fn]))):
            logins = Logins(functions)
            found = {name for name in found if not (logins.may_set(name) or may_name_a_secret(name))}
        return {name for name in found if not is_upkeep(name)}

    # On a replay.

    def restore(self, stored: list[Json], name: str, call_id: str) -> bool:
        """Make recorded changes again. False if any of them is lost."""
        if not (entries := [each for each in stored if each != LOST and each[0] != _MISSING]):
            return not stored
        attempt, ready = self._attempt, []
        picture = Picture(self._roots, self._is_the_nodes, _FEW_VALUES)
        _, copies = self._tools(picture, reach_of(self._fn, picture.holders))
        find = functools.partial(follow, self._roots)
        for operation, *parts in entries:  # each path is from before the first change
            if operation == _RESULT:
                with suppress(LookupError):
                    self.result = copies.read(parts[0], find)
                continue
            change = Change(operation, (), None, [])
            try:
                change = Change(operation, copies.plain(parts[0]), copies.plain(parts[1]), [], parts[3])
                change.values.extend([copies.read(each, find) for each in parts[2]])
                ready.append((find(change.path), change))
            except LookupError:
                self._unrestored.add(change.name)
        if ready and name not in attempt.outliving:
            attempt.outliving[name] = self._outliving()
        is_new_here = note_made_here(call_id)
        for holder, change in ready:
            try:
                if id(holder) not in attempt.outliving[name]:
                    apply(holder, change)
                elif is_new_here and self._is_data(change.path[0]):
                    if not (self._may_repeat(change) and fits(holder, change)):
                        raise LookupError(change.name)
                    apply(holder, change)
            except (AttributeError, LookupError, OSError, TypeError, ValueError):  # it is another kind of object now
                self._unrestored.add(change.name)
        return not self._unrestored and LOST not in stored

    def _is_data(self, root: str) -> bool:
        """An argument of another class may be a client, whose counters every run changes."""
        cls = type(self._roots[root])
        return root.isdigit() and (cls in CONTAINERS or can_take_apart(cls))

    def _may_repeat(self, change: Change) -> bool:
        """For an object that outlives the node. Something may have taken an item from a list, and acted on it."""
        return change.operation in ("set", "delete")

    def stale(self, stored: list[Json]) -> list[str]:
        """The names of what lacks a change, and is used by other code of the node than the step's own."""
        missing = {name for each in stored if each[0] == _MISSING for name in each[1]} | self._unrestored
        holders = Picture(self._roots, self._is_the_nodes, _FEW_VALUES).holders
        own = reach_of(self._fn, holders).functions
        used = mentioned_by(reach_of(self._attempt.node.fn, holders).functions, without=own)
        variables = {name for each in functions_of([self._fn]) for name in _parameters_of(each.__code__)}
        stale = (name for name in missing if name in used or name in variables or not name or name.isdigit())
        return sorted(name for name in stale if not is_cache(name) or self._node_reads(name))  # a client refills it

    def _outliving(self) -> dict[int, Any]:
        """Looked for on the replay, since the step itself may have put its argument in a module's list."""
        attempt, package = self._attempt, self._attempt.captures.package
        modules = (sys.modules.get(each.__module__) for each in functions_of([attempt.node.fn, self._fn]))
        return held_by(
            [attempt.host.deps, attempt.node.fn, *modules], functools.partial(is_users_module, package=package)
        )

    # For both.

    def _is_the_nodes(self, value: Any) -> bool:
        captures, secrets = self._attempt.captures, self._attempt.host.secrets
        return self._is_holder(value) and not (captures.is_long_lived(value) or secrets.has_always_held(value))

    def _is_holder(self, value: Any) -> bool:
        """Whether it can be looked into. A library's object, such as a client or a row, keeps its own state."""
        cls: type = type(value)
        if cls is FunctionType:
            return bool(value.__closure__) and is_users_module(str(value.__module__), self._attempt.captures.package)
        if cls in CONTAINERS or is_special(cls):
            return True
        return _is_plain_class(cls, self._attempt.captures.package) and _is_thawed(value)

    def _tools(self, picture: Picture, reach: Reach) -> tuple[Codec, Copies]:
        """They know the classes which the step's objects have, and those which its code names."""
        named = (value for value in reach.values if issubclass(type(value), type))
        classes: list[type] = sorted({*map(type, picture.mutable), *named} - CONTAINERS, key=id)
        codec, package = self._attempt.host.codec, self._attempt.captures.package
        codec = functools.reduce(Codec.knowing, classes, codec)
        plain = [cls for cls in (*codec.types.annotated(), *classes) if _is_plain_class(cls, package)]
        return codec, Copies(codec, plain)


def changes_for(attempt: Attempt, fn: Any, arguments: list[Any]) -> Changes | None:
    """None if the step has nothing of its node's to change."""
    roots = {str(index): value for index, value in enumerate(arguments) if type(value) not in (str, int)}
    roots |= attempt.captures.changeable(fn)
    return Changes(attempt, fn, roots) if roots else None


@functools.lru_cache(1024)
def _is_plain_class(cls: type, package: str) -> bool:
    """A class of the user's that builds on no library's, except pydantic's."""
    bases = (base for base in cls.__mro__ if base is not BaseModel and base.__module__ not in _NEUTRAL_BASES)
    is_no_holder = issubclass(cls, type | str | int | float | bytes | BaseException)
    return (
        is_users_module(cls.__module__, package)
        and not is_no_holder
        and all(is_users_module(base.__module__, package) for base in bases)
    )


def _parameters_of(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _is_thawed(value: Any) -> bool:
    return type(getattr(value, "__dict__", {})) is dict
