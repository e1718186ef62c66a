"""A step's arguments as they may be stored: for a person to read, or for an undo. Nothing of `deps` is among them."""

import dataclasses
import inspect
import os
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

from perdure_checkpoint.codec import Codec, Json, encode_any, to_plain_json
from perdure_checkpoint.errors import NotStorable

from ..current import CURRENT, is_our_module
from ..definition import Undo, module_of, unwrapped
from ..introspection import attributes_of
from .deps_contents import names_a_credential
from .secrets import HIDDEN, Secrets

_DEEPEST, _MOST_SEARCHED = 3, 5000
_PROCESS = int.from_bytes(os.urandom(8))


def shown_arguments(fn: Any, args: tuple[Any, ...], keywords: dict[str, Any], secrets: Secrets) -> dict[str, Json]:
    """By name, as plain JSON. Their text has yet to be scrubbed."""
    try:
        named = dict(inspect.signature(fn).bind(*args).arguments)
    except (TypeError, ValueError):
        named = {str(index): value for index, value in enumerate(args)}
    shown: dict[str, Json] = {}
    for name, value in (keywords | named).items():
        with suppress(ValueError):  # which leaves out live objects
            if isinstance(value, bytes) and secrets.scrubbed(text := value.decode("latin-1")) != text:
                shown[name] = HIDDEN
            elif not secrets.holds(value):
                shown[name] = to_plain_json(Codec().decode_plainly(encode_any(value, name)))
            elif isinstance(value, bytes | dict | list | tuple | set | frozenset):  # data, which a client is not
                shown[name] = HIDDEN
    return shown


def kept_for_undo(undo: Undo, given: Mapping[str, Any], codec: Codec, deps: Any, secrets: Secrets) -> Json:
    """What a record must say for any process to undo a call. A live object or a secret is stored by where it is."""
    arguments, places, codec = {}, {}, codec.knowing(undo.annotation)
    for name, value in given.items():
        is_credential = isinstance(value, str) and secrets.scrubbed(value, only_credentials=True) != value
        try:
            if is_credential or (deps is not None and (_is_part(deps, value) or secrets.holds(value))):
                raise NotStorable(f"`{name}` comes from deps, which is never stored.")
            arguments[name] = codec.encode(value, f"`{name}`")
        except NotStorable as error:
            if (place := _place_of(value, deps, undo)) is None:
                raise NotStorable(
                    f"Step {undo.name!r} was not called, since what its undo needs cannot be stored. {error} Keep "
                    "a live object in deps or in a variable of its module, where the undo can find it again."
                ) from None
            places[name] = place
    return undo.described | {"arguments": arguments} | ({"places": places} if places else {})


def object_at(place: Json, deps: Any) -> Any:
    """Raises `LookupError` unless the object that was there is there still, as far as can be told."""
    value = _module(place["module"]) if "module" in place else deps
    for name in place["path"]:
        value = _parts(value)[name]
    if place["object"] != _identity(value) and place["check"] != _check(value, place["path"]):
        raise LookupError(f"what is at {place['path']} now is not what the step was given")
    return value


def _place_of(value: Any, deps: Any, undo: Undo) -> Json:
    """Nearest first. Modules are those of the step and of the node, and only their own variables are searched."""
    attempt = CURRENT.get()
    functions = [undo.step, *([attempt.node.fn, getattr(attempt.host.plan.graph, "fn", None)] if attempt else ())]
    modules = dict.fromkeys(module_of(unwrapped(fn)) for fn in functions if fn)
    roots = [({}, deps), *(({"module": name}, _module(name)) for name in modules if not is_our_module(name))]
    for where, root in roots:
        found: list[tuple[list[str | int], Any]] = [([], root)]
        for path, each in islice(found, _MOST_SEARCHED):
            if each is value:
                return where | {"path": path, "object": _identity(value), "check": _check(value, path)}
            if len(path) < _DEEPEST and (each is root or not isinstance(each, ModuleType | type | FunctionType)):
                parts = islice(_parts(each).items(), _MOST_SEARCHED)
                found += [
                    ([*path, name], part) for name, part in parts if type(name) in (str, int) and name != "__builtins__"
                ]
    return None


def _module(name: str) -> ModuleType:
    """A script is `__main__` in one process, and has its own name in another."""
    return sys.modules.get(name) or sys.modules["__main__"]


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value[:_MOST_SEARCHED]))
    return value if isinstance(value, dict) else attributes_of(value)


def _is_part(deps: Any, value: Any) -> bool:
    is_object = not isinstance(value, str | bytes | int | float | Enum | None)
    return is_object and (value is deps or any(part is value for part in _parts(deps).values()))


def _identity(value: Any) -> int:
    """Tells an object in this process from any other."""
    return hash((_PROCESS, os.getpid(), id(value))) & 0xFFFFFFFF


def _check(value: Any, path: list[str | int]) -> int:
    """Twelve bits, too few to confirm a guess, of what would make another object the wrong one.

    For plain data that is its numbers, such as a price. For an item of a list, which may have moved, it is its names.
    """
    parts = {} if isinstance(value, list | tuple) or not path else _parts(value)
    is_data = isinstance(value, dict | BaseModel) or (
        dataclasses.is_dataclass(value) and vars(type(value)).get("__hash__")
    )
    kinds: tuple[type, ...] = (int, float, Decimal) if is_data else ()
    kinds += (str,) if path and type(path[-1]) is int else ()
    facts = sorted(
        (str(name), str(part))
        for name, part in parts.items()
        if type(part) in kinds and not names_a_credential(str(name))
    )
    return zlib.crc32(ascii(facts).encode()) & 0xFFF
