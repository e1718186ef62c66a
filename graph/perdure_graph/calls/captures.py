"""What a step is about besides its plain arguments: its closure, its defaults, its `self`, and ordinary objects.

`lambda: pay(who)` is another call for each payee, so `who` must count. But the same places hold clients, counters and
lists of results, which differ on every try and must not. So each variable is read into *leaves*, a short hash for each
scalar that it leads to, leaving out what is known to vary. Two calls agree unless some leaf that both have differs.
That lets a list grow, and a class gain a field.
"""

import dis
import functools
import re
import sys
import sysconfig
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from datetime import datetime
from enum import Enum
from itertools import islice, pairwise
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from perdure_checkpoint._scalars import WRITERS
from perdure_checkpoint._sketch import sketch

from .._cached import cached_property
from .._secrets import attributes_of
from .current import is_our_module

Leaves: TypeAlias = dict[str, str]
Captured: TypeAlias = dict[str, Leaves]  # by variable

_NAME = ""  # the leaf that has the name of a long-lived object
_MOST_READ, _MOST_KEPT, _DEEPEST = 100, 12, 5  # for each variable: values, separate leaves, and levels
_MOST_BYTES = 1024 * 1024  # of one text or array; of a larger one, the two ends are read
_MOST_FUNCTIONS = 200
_IDS = ("id", "pk", "_id", "uuid")
_CREDENTIAL = re.compile(
    r"(^|_)(api_?key|secret(_key)?|password|passwd|credentials?|auth|authorization|headers|cookies|jwt"
    r"|(access|api|auth|bearer|refresh|session)_token)$",
    re.IGNORECASE,
)
_SETS_UP = re.compile(r"_*(init|post_init|new|set|with|load|from|update|model_post_init)(_|$)")
_MACHINERY = ("asyncio", "threading", "queue", "concurrent", "multiprocessing", "logging", "unittest")
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


def agree(recorded: Captured, present: Captured) -> bool:
    for variable in recorded.keys() & present.keys():
        theirs, ours = recorded[variable], present[variable]
        is_same_object = _NAME in ours and ours[_NAME] == theirs.get(_NAME)
        if not is_same_object and any(theirs.get(path, leaf) != leaf for path, leaf in ours.items() if path != _NAME):
            return False
    # Other variables may have been renamed, or gathered in an object. Then one side has all of the other's values.
    before, now = _other_values(recorded, present), _other_values(present, recorded)
    return before <= now or now <= before


def _other_values(captured: Captured, other: Captured) -> set[str]:
    unshared = (leaves for variable, leaves in captured.items() if variable not in other and _NAME not in leaves)
    return {leaf for leaves in unshared for leaf in leaves.values()}


def is_credential(name: object) -> bool:
    return isinstance(name, str) and bool(_CREDENTIAL.search(name))


class Surroundings:
    """What all of a node's calls share, and so tells none of them apart: all that was there before the node began."""

    def __init__(self, node: Any, is_shared: Callable[[Any], bool]) -> None:
        self._node, self._is_shared = node, is_shared
        self._names: dict[int, str] = {}  # of long-lived objects, by their address
        self._modules_read: set[int] = set()

    def capture(self, fn: Any, objects: Mapping[str, Any], *, again: Captured | None = None) -> Captured:
        """With `again`, only what is still as it was then: a step's own changes say nothing of which call it was."""
        captured = {}
        for variable, value in (*self._variables(fn, "", set()), *objects.items()):
            if self._is_shared(value):
                continue
            leaves = self._leaves(value, fn)
            if again is not None:
                before = again.get(variable, {})
                is_collecting = isinstance(value, list | set | deque) and leaves != before
                leaves = {path: v for path, v in before.items() if leaves.get(path) == v and not is_collecting}
            captured[variable] = leaves
        return captured

    def classes_near(self, fn: Any) -> Iterator[type]:
        """The classes that a step or its node closes over."""
        return (value for _, _, value in _closed_over([fn, self._node]) if isinstance(value, type))

    def _variables(self, fn: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
        if id(fn) in seen or len(seen) > _MOST_FUNCTIONS:
            return
        seen.add(id(fn))
        found: dict[str, Any] = {}
        if isinstance(fn, functools.partial):
            # Those of the step's own partial are among its arguments.
            found = {str(index): value for index, value in enumerate(fn.args)} | fn.keywords if prefix else {}
            found["func"] = fn.func
        elif isinstance(fn, FunctionType):
            if "<" in fn.__qualname__ and not is_our_module(fn.__globals__.get("__name__")):
                found = self._own_variables(fn)
        elif not isinstance(receiver := getattr(fn, "__self__", fn), list | set | deque):
            yield f"{prefix}self", receiver
        for name, value in found.items():
            if isinstance(value, FunctionType | MethodType | BuiltinMethodType | functools.partial):
                yield from self._variables(value, f"{prefix}{name}.", seen)
            elif not is_credential(name):
                yield f"{prefix}{name}", value

    def _own_variables(self, fn: FunctionType) -> dict[str, Any]:
        code = fn.__code__
        found = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False))
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            if id(cell) not in self._outer_cells and name not in _changed_by(code):
                with suppress(ValueError):  # not assigned yet
                    found[name] = cell.cell_contents
        return found | (fn.__kwdefaults__ or {})

    def _leaves(self, value: Any, fn: Any) -> Leaves:
        if _is_scalar(value):
            return {"0": digest} if (digest := _hash_of_scalar(value)) else {}
        self._read_globals(fn)
        name, leaves = self._names.get(id(value)), dict[str, str]()
        # It may be shared with threads that change it, or be a library's mapping that fails when it is read.
        with suppress(Exception):
            _Reader(self, _DEEPEST if name is None else 1).read("", value, leaves, _DEEPEST)
        return _shortened(leaves) | ({} if name is None else {_NAME: name})

    def is_long_lived(self, value: Any) -> bool:
        return id(value) in self._names or self._is_shared(value)

    def is_users(self, cls: type) -> bool:
        return _package(cls.__module__) == self._package or not _is_installed(cls.__module__)

    def _read_globals(self, fn: Any) -> None:
        self._names = self._names or self._long_lived
        for function in _functions_of([self._node, fn]):
            if id(function.__globals__) not in self._modules_read:
                self._modules_read.add(id(function.__globals__))
                for name, value in list(function.__globals__.items()):
                    self._names.setdefault(id(value), name)

    @cached_property
    def _outer_cells(self) -> set[int]:
        return {id(cell) for _, cell, _ in _closed_over([self._node])}

    @cached_property
    def _long_lived(self) -> dict[int, str]:
        owner = getattr(self._node, "__self__", self._node)
        attributes = {id(value): f"self.{name}" for name, value in getattr(owner, "__dict__", {}).items()}
        return {id(owner): "self"} | attributes | {id(value): name for name, _, value in _closed_over([self._node])}

    @cached_property
    def _package(self) -> str:
        return next((_package(function.__module__) for function in _functions_of([self._node])), "")


class _Live(Exception):
    """A library's object holds a connection, a lock or the like. It is a client, and nothing in it counts."""


class _Reader:
    def __init__(self, surroundings: Surroundings, levels: int) -> None:
        self._surroundings, self._floor, self._room = surroundings, _DEEPEST - levels, _MOST_READ
        self._in_library = 0
        self._met_live = False

    def read(self, path: str, value: Any, leaves: Leaves, level: int) -> None:
        self._room -= 1
        if _is_scalar(value):
            leaves.update({path: digest} if (digest := _hash_of_scalar(value)) else {})
        elif isinstance(value, type | ModuleType | FunctionType) or is_our_class(type(value)):
            pass
        elif _package(type(value).__module__) in _MACHINERY or (path and self._surroundings.is_long_lived(value)):
            self._live()
        elif (data := _bytes_of(value)) is not None:
            leaves[path] = _hash(data)
        elif level <= self._floor:
            pass
        elif isinstance(value, Mapping):
            entries = dict(islice(value.items(), _MOST_READ))
            leaves.update({f"{path}{{": _hash(sketch(key)) for key in islice(entries, 1)} if len(entries) == 1 else {})
            self._read_fields(path, entries, leaves, level)
        elif isinstance(value, AbstractSet):
            leaves[f"{path}{{{len(value)}"] = _hash(sketch(frozenset(value if len(value) < _MOST_READ else ())))
        elif isinstance(value, Sequence) or (hasattr(type(value), "tolist") and getattr(value, "ndim", 0) == 1):
            self._read_fields(path, dict(enumerate(islice(value, _MOST_READ))), leaves, level)
        else:
            self._read_object(path, value, leaves, level)

    def _read_fields(self, path: str, fields: dict[Any, Any], leaves: Leaves, level: int) -> None:
        # A row is known by its id, since reading it again may show what earlier steps have changed.
        ids = [name for name in _IDS if fields.get(name) is not None and _is_scalar(fields[name])]
        for name in ids[:1] or fields:
            if self._room <= 0 and self._in_library:
                raise _Live
            if self._room > 0 and _is_scalar(name) and not is_credential(name):
                self.read(f"{path}.{name}", fields[name], leaves, level - 1)

    def _read_object(self, path: str, value: Any, leaves: Leaves, level: int) -> None:
        cls: type = type(value)
        fields = attributes_of(value)
        if self._surroundings.is_users(cls):
            changing, met_live_before, self._met_live = _changing(cls), self._met_live, False
            leaves[path] = _hash(cls.__name__.encode())
            self._read_fields(path, {k: v for k, v in fields.items() if k not in changing}, leaves, level)
            if changing or self._met_live:  # a client's token is a credential, where a card's says which card
                leaves.pop(f"{path}.token", None)
                leaves.pop(f"{path}._token", None)
            self._met_live |= met_live_before
        elif not hasattr(value, "__dict__") and not fields:
            self._live()
        else:
            own: Leaves = {}
            self._in_library += 1
            try:
                self._read_fields(path, fields, own, level)
                leaves.update(own)
            except _Live:
                if self._in_library > 1:
                    raise
                self._met_live = True
            finally:
                self._in_library -= 1

    def _live(self) -> None:
        self._met_live = True
        if self._in_library:
            raise _Live


def is_our_class(cls: type) -> bool:
    """Perdure's own objects, other than its records of data, such as an `Item` or a `Message`."""
    is_data = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__pydantic_fields__")
    return is_our_module(cls.__module__) and not is_data


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in WRITERS or issubclass(type(value), str | int | float | bytes | Enum)


def _hash_of_scalar(value: Any) -> str | None:
    """None for what says nothing of which call it is: no value yet, or a reading of the clock."""
    if type(value) is str:
        ends = value if len(value) <= _MOST_BYTES else value[: _MOST_BYTES // 2] + value[-_MOST_BYTES // 2 :]
        return _hash(ends.encode(errors="surrogatepass"))
    if value is None or _is_now(value):
        return None
    return _hash(_bytes_of(value) if isinstance(value, bytes) else sketch(value))  # type: ignore[arg-type]


def _is_now(value: Any) -> bool:
    if type(value) is float:
        return round(value, 4) != value and min(abs(value - time.time()), abs(value - time.monotonic())) < 3600
    return type(value) is datetime and value.microsecond > 0 and abs(datetime.now(value.tzinfo) - value).seconds < 60


def _bytes_of(value: Any) -> bytes | None:
    """The content of an array, unless it holds addresses."""
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        return None
    with view:
        if "O" in view.format:
            return None
        if view.nbytes <= _MOST_BYTES or not view.c_contiguous:
            return view.tobytes()
        with view.cast("B") as flat:
            return bytes(flat[: _MOST_BYTES // 2]) + bytes(flat[-_MOST_BYTES // 2 :])


def _hash(data: bytes) -> str:
    return f"{zlib.crc32(data):x}"


def _shortened(leaves: Leaves) -> Leaves:
    """Each path as a hash. Past a dozen, the rest make one leaf, which counts when both calls have the same paths."""
    items = list(leaves.items())
    if rest := items[_MOST_KEPT:]:
        items[_MOST_KEPT:] = [(" ".join(path for path, _ in rest), _hash(" ".join(v for _, v in rest).encode()))]
    return {_hash(path.encode(errors="surrogatepass")): value for path, value in items}


@functools.lru_cache(1024)
def _changing(cls: type) -> frozenset[str]:
    """The attributes that a class's methods change once an instance is set up."""
    members = [
        item for base in cls.__mro__ if not _is_installed(base.__module__) or base is cls for item in vars(base).items()
    ]
    names = {name for name, member in members if isinstance(member, functools.cached_property)}
    for name, member in members:
        function = member.fget if isinstance(member, property) else member
        if not _SETS_UP.match(name):
            for inner in _functions_of([function] if isinstance(function, FunctionType) else []):
                names |= _assigned(inner.__code__, "STORE_ATTR")
    return frozenset(names)


@functools.lru_cache(4096)
def _assigned(code: CodeType, operation: str) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == operation)


@functools.lru_cache(4096)
def _changed_by(code: CodeType) -> frozenset[str]:
    """The variables of a closure that its function assigns, or collects things in."""
    pairs = pairwise(dis.get_instructions(code))
    filled = {first.argval for first, then in pairs if first.opname == "LOAD_DEREF" and _is_filling(then)}
    return _assigned(code, "STORE_DEREF") | filled


def _is_filling(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") and instruction.argval in ("append", "extend")


def _functions_of(callables: Iterable[Any]) -> Iterator[FunctionType]:
    """The plain functions behind partials, methods, decorators and callable objects."""
    for fn in callables:
        if isinstance(fn, functools.partial):
            yield from _functions_of([fn.func, *filter(callable, fn.args)])
        elif isinstance(fn := getattr(fn, "__func__", fn), FunctionType):
            yield fn
            yield from _functions_of([vars(fn)["__wrapped__"]] if "__wrapped__" in vars(fn) else [])
        elif isinstance(call := type(fn).__call__, FunctionType):
            yield call


def _closed_over(callables: Iterable[Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name, cell and value of each variable in their closures, and in those of the functions there."""
    functions = list(_functions_of(callables))
    for function in islice(functions, _MOST_FUNCTIONS):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                yield name, cell, (value := cell.cell_contents)
                if isinstance(value, FunctionType | MethodType | functools.partial):
                    functions += [inner for inner in _functions_of([value]) if inner not in functions]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@functools.lru_cache(1024)
def _is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return _package(module) in sys.stdlib_module_names or (module != "__main__" and path.startswith(_LIBRARIES))
