"""Tells apart graphs of one name that were built around different values, as an agent is for each user.

A run stores the *stamp* of the object that it was started with. Its first part is a digest of what that object's
functions close over, so that an equal object in another process is recognised. That part is empty if they close over
something that cannot be compared, such as a connection. Its second part is a random id of that one object.
"""

import functools
import hashlib
import inspect
import itertools
import secrets
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from perdure_checkpoint.codec import WRITERS, canonical_bytes

from ..current import is_our_module
from ..definition import Graph
from ..introspection import attributes_of, cells_of, changed_names

_MOST_VALUES = 20_000
_CACHES = ("_plan", "_settled", "_parameters", "spec")  # Perdure's own attributes that are only caches
_CHANGES_A_COLLECTION = ("append", "appendleft", "extend", "add", "insert", "pop", "popleft", "setdefault", "update")
_SAME_FOR_EVERYONE = ("_thread", "threading", "asyncio", "_asyncio")  # the modules of a model's locks and loops
# The attributes in which the SDKs' clients and httpx's say whose account they use.
_ACCOUNT = ("api_key", "auth_token", "organization", "project", "_custom_headers", "_custom_query", "_headers", "_auth")


class _Incomparable(Exception):
    pass


def stamp_of(graph: Graph[Any]) -> str:
    """Worked out when the graph is first used, since what it closes over may go on changing."""
    if "_stamp" not in vars(graph):
        digest = ""
        with suppress(_Incomparable, RuntimeError):  # too deep, or changed by another thread meanwhile
            digest = _digest(_Reader(graph.name).read(graph, is_ours=True))[:8].hex()
        vars(graph)["_stamp"] = f"{digest}:{secrets.token_hex(6)}"
    stamp: str = vars(graph)["_stamp"]
    return stamp


def are_equal(stamp: str, other: str) -> bool:
    digest = stamp.partition(":")[0]
    return stamp == other or (digest != "" and digest == other.partition(":")[0])


class _Reader:
    """Digests a value as a tree, from its label and the digests of its parts, so that their order matters."""

    def __init__(self, name: str) -> None:
        self._salt = canonical_bytes(name)
        self._seen: dict[tuple[int, bool], tuple[bytes, Any]] = {}  # with the value, so that its id is not used again
        self._depth, self._in_model = 0, False

    def read(self, value: Any, *, is_ours: bool) -> bytes:
        """Inside Perdure's own objects, only the user's functions and objects count. The rest gives no bytes."""
        if value is None or type(value) in WRITERS or isinstance(value, str | int | float | Enum):
            return b"" if is_ours else _digest(canonical_bytes(value))
        if (key := (id(value), is_ours)) not in self._seen:
            if len(self._seen) > _MOST_VALUES:
                raise _Incomparable
            self._seen[key] = b"" if is_ours else _digest(b"cycle %d" % self._depth), value
            self._depth += 1
            is_model = _is_model(value, is_ours)
            digest = self._read_model(value) if is_model else self._joined(*self._parts(value, is_ours))
            self._depth -= 1
            self._seen[key] = digest, value
        return self._seen[key][0]

    def _joined(self, label: str, parts: list[Any], is_ours: bool) -> bytes:
        data = b"".join([self.read(part, is_ours=is_ours) for part in parts])
        return _digest(ascii(label).encode() + data) if label or data else b""

    def _read_model(self, model: Any) -> bytes:
        """A model is identified by the account that it uses. It may be shared, so what its calls change is ignored."""
        attributes, outer, self._in_model = attributes_of(model), self._in_model, True
        if not is_our_module(type(model).__module__):
            parts = _settings_of(model, attributes)
        elif "_endpoint" in attributes:
            parts = _account_of(attributes["_endpoint"])
        else:
            parts = attributes.get("_models", [])
        digest = self._joined("", parts, False)
        self._in_model = outer
        return digest and _slow_digest(digest, self._salt)

    def _parts(self, value: Any, is_ours: bool) -> tuple[str, list[Any], bool]:
        """A value's label, its parts, and whether those are Perdure's own."""
        if isinstance(value, type | ModuleType):
            return "" if is_ours else value.__name__, [], is_ours
        if isinstance(value, FunctionType):
            is_ours = is_our_module(value.__globals__.get("__name__"))
            # A module's own function is the same for everyone, whatever its decorators hold.
            parts = _bound_values(value) if is_ours or "<" in value.__qualname__ else []
            return "" if is_ours else value.__qualname__, parts, is_ours
        if isinstance(value, MethodType | BuiltinFunctionType):
            owner = value.__self__
            return "", [getattr(value, "__func__", value.__name__), owner], is_our_module(type(owner).__module__)
        if isinstance(value, functools.partial):
            return "", [value.func, value.args, value.keywords], is_our_module(getattr(value.func, "__module__", ""))
        label = "" if is_ours else type(value).__name__
        if isinstance(value, Mapping):
            return label, [part for entry in value.items() for part in entry], is_ours
        if isinstance(value, set | frozenset):
            return label, sorted(value, key=canonical_bytes), is_ours
        if isinstance(value, list | tuple):
            return label, list(value), is_ours
        return self._parts_of_object(value, is_ours)

    def _parts_of_object(self, value: Any, is_ours: bool) -> tuple[str, list[Any], bool]:
        cls, attributes = type(value), attributes_of(value)
        package = cls.__module__.partition(".")[0]
        if package == "logging" or (self._in_model and (package in _SAME_FOR_EVERYONE or cls is itertools.count)):
            return "", [], is_ours
        if self._in_model and "_base_url" in attributes and hasattr(cls, "base_url"):  # a client, with its connections
            return cls.__name__, [str(value.base_url), *map(attributes.get, _ACCOUNT)], False
        if cls.__module__.startswith("perdure.toolsets."):  # a memory's namespace says whose it is
            return cls.__name__, [attributes.get("_namespace")], False
        if is_our_module(package) and hasattr(cls, "list_tools"):  # an MCP server, perhaps with a user's token
            raise _Incomparable
        if isinstance(value, Graph) or (is_our_module(package) and not hasattr(cls, "__pydantic_fields__")):
            parts = [part for name, part in attributes.items() if name not in _CACHES]
            return str(attributes.get("instructions", "")), parts, True
        if is_ours and not _is_code(value):
            return "", [], True
        if not attributes and not hasattr(value, "__dict__"):
            raise _Incomparable
        return cls.__name__, [part for entry in attributes.items() for part in entry], False


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


@functools.lru_cache(maxsize=10_000)
def _slow_digest(digest: bytes, salt: bytes) -> bytes:
    """A slow hash, as for a password, so that a stored stamp cannot be used to guess API keys quickly."""
    return hashlib.scrypt(digest, salt=salt, n=2**12, r=8, p=1, dklen=16)


def _bound_values(fn: FunctionType) -> list[Any]:
    values = {name: value for name, _, value in cells_of(fn)}
    return [fn.__defaults__, fn.__kwdefaults__, *map(values.get, fn.__code__.co_freevars)]


def _is_model(value: Any, is_ours: bool) -> bool:
    """A method named `complete` is not enough. An agent must hold the object, or the method must take a request."""
    if (complete := getattr(type(value), "complete", None)) is None:
        return False
    if is_ours and not _is_code(value):
        return True
    return inspect.iscoroutinefunction(complete) and list(inspect.signature(complete).parameters)[1:] == ["request"]


def _account_of(endpoint: Any) -> list[Any]:
    """What a provider's model was given. The environment's key and address are the same for every user."""
    given = [endpoint._base_url, endpoint._api_key, endpoint._own]
    return [] if all(part is None for part in given) else given


def _settings_of(model: Any, attributes: dict[str, Any]) -> list[Any]:
    """The attributes of a model of the user's own class, without its counters and logs of calls."""
    cls: type = type(model)
    changing = _changed_by_calls(cls)
    parts: list[Any] = [cls.__name__]
    for name, part in attributes.items():
        is_counter = isinstance(part, dict) and all(isinstance(count, int | float) for count in part.values())
        if name == "_endpoint" and is_our_module(type(part).__module__):
            parts += _account_of(part)
        elif name not in changing and not is_counter:
            parts += [name, part]
    if isinstance(complete := type(model).complete, FunctionType):  # its class may be made for each user
        parts += [part for part in _bound_values(complete) if isinstance(part, str)]
    return parts


@functools.lru_cache(maxsize=256)
def _changed_by_calls(cls: type) -> frozenset[str]:
    """The attributes that `complete`, or a method that it uses, assigns or adds to."""
    names, changed = ["complete"], set[str]()
    for name in names:
        for member in (vars(base)[name] for base in cls.__mro__ if name in vars(base)):
            if isinstance(member, functools.cached_property):
                changed.add(name)
            if not isinstance(fn := inspect.unwrap(getattr(member, "fget", member)), FunctionType):
                continue
            names += [used for used in fn.__code__.co_names if used not in names and used != "__init__"]
            changed |= changed_names(fn.__code__, "ATTR", _CHANGES_A_COLLECTION)
    return frozenset(changed)


def _is_code(value: Any) -> bool:
    """A tool, a toolset or a middleware."""
    return callable(value) or hasattr(type(value), "list_tools") or _is_middleware(type(value))


def _is_middleware(cls: type) -> bool:
    """A class of the user's that derives from one of ours."""
    return not is_our_module(cls.__module__) and any(is_our_module(base.__module__) for base in cls.__mro__)
