"""Tells apart graphs of one name that were built around different values, as an agent is for each user.

A run stores the *stamp* of the object that it was started with. Its first part is a digest of what that object's
functions close over, so that an equal object in another process is recognised. That part is empty if they close over
something that cannot be compared, such as a connection. Its second part stands for the very object.
"""

import functools
import hashlib
import secrets
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from perdure_checkpoint._scalars import WRITERS
from perdure_checkpoint._sketch import sketch

from ._builder import Graph
from ._secrets import attributes_of
from .calls import is_our_module

_MOST_VALUES = 20_000
_WORKED_OUT = ("_plan", "_settled", "_parameters", "spec")  # attributes of ours that only remember things


class _Incomparable(Exception):
    pass


def stamp_of(graph: Graph[Any]) -> str:
    """Worked out when the graph is first used, since what it closes over may go on changing."""
    if "_stamp" not in vars(graph):
        reader, digest = _Reader(), ""
        with suppress(_Incomparable, RuntimeError):  # too deep, or changed by another thread meanwhile
            reader.read(graph, is_ours=True)
            digest = reader.hash.hexdigest()
        vars(graph)["_stamp"] = f"{digest}:{secrets.token_hex(6)}"
    stamp: str = vars(graph)["_stamp"]
    return stamp


def are_equal(stamp: str, other: str) -> bool:
    digest = stamp.partition(":")[0]
    return stamp == other or (digest != "" and digest == other.partition(":")[0])


class _Reader:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=8)
        self._seen: dict[int, Any] = {}

    def read(self, value: Any, *, is_ours: bool) -> None:
        """Inside Perdure's own objects, only the user's functions and objects count."""
        if value is None or type(value) in WRITERS or isinstance(value, str | int | float | Enum):
            self._note(None if is_ours else sketch(value))
            return
        if id(value) in self._seen:
            return
        if len(self._seen) > _MOST_VALUES:
            raise _Incomparable
        self._seen[id(value)] = value
        parts, is_ours = self._parts(value, is_ours)
        for part in parts:
            self.read(part, is_ours=is_ours)

    def _parts(self, value: Any, is_ours: bool) -> tuple[list[Any], bool]:
        if isinstance(value, type | ModuleType):
            self._note(None if is_ours else value.__name__.encode())
            return [], is_ours
        if isinstance(value, FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, MethodType | BuiltinFunctionType):
            owner = value.__self__
            return [getattr(value, "__func__", value.__name__), owner], is_our_module(type(owner).__module__)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords], is_our_module(getattr(value.func, "__module__", ""))
        if isinstance(value, Mapping):
            return [part for entry in value.items() for part in entry], is_ours
        if isinstance(value, set | frozenset):
            return sorted(value, key=sketch), is_ours
        if isinstance(value, list | tuple):
            return list(value), is_ours
        return self._parts_of_object(value, is_ours)

    def _parts_of_function(self, fn: FunctionType) -> tuple[list[Any], bool]:
        is_ours = is_our_module(fn.__globals__.get("__name__"))
        self._note(None if is_ours else fn.__qualname__.encode())
        parts = [fn.__defaults__, fn.__kwdefaults__]
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                parts.append(cell.cell_contents)
        # A module's own function is the same for everyone, whatever its decorators hold.
        return parts if is_ours or "<" in fn.__qualname__ else [], is_ours

    def _parts_of_object(self, value: Any, is_ours: bool) -> tuple[list[Any], bool]:
        cls, attributes = type(value), attributes_of(value)
        if cls.__module__.partition(".")[0] == "logging" or hasattr(
            cls, "complete"
        ):  # a model keeps clients and counts
            return [], is_ours
        if is_our_module(cls.__module__) and hasattr(cls, "list_tools"):  # an MCP server, perhaps with a user's token
            raise _Incomparable
        if isinstance(value, Graph) or (is_our_module(cls.__module__) and not hasattr(cls, "__pydantic_fields__")):
            self._note(sketch(attributes["instructions"]) if "instructions" in attributes else None)
            return [part for name, part in attributes.items() if name not in _WORKED_OUT], True
        if is_ours and not (callable(value) or hasattr(cls, "list_tools") or _is_middleware(cls)):
            return [], True
        if not attributes and not hasattr(value, "__dict__"):
            raise _Incomparable
        self._note(cls.__name__.encode())
        return list(attributes.values()), False

    def _note(self, data: bytes | None) -> None:
        if data is not None:
            self.hash.update(data + b"\0")


def _is_middleware(cls: type) -> bool:
    """A class of the user's that derives from one of ours."""
    return not is_our_module(cls.__module__) and any(is_our_module(base.__module__) for base in cls.__mro__)
