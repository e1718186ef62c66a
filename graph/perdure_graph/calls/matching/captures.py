"""What identifies a step besides its plain arguments: its closure, its defaults, its `self`, and ordinary objects.

`lambda: pay(who)` is another call for each payee, so `who` must count. But the same places hold clients, counters and
lists of results, which differ on every try and must not. So each variable is read into `leaves`. Two calls agree unless
some leaf that both have differs. That lets a list grow, and a class gain a field.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

from ...cached import cached_property
from ...current import is_our_module
from ...introspection import (
    MOST_FUNCTIONS,
    cells_of,
    changed_names,
    closed_over,
    functions_of,
    is_installed,
    label_of,
    labels_within_reach,
    names_used_by,
    package_of,
)
from .leaves import Leaves, is_incidental, is_scalar, leaves_of, leaves_of_scalar

Captured: TypeAlias = dict[str, Leaves]  # by variable

_NAME = ""  # the leaf that has the name of a long-lived object


class Likeness(NamedTuple):
    """A call as it is at one moment. Each argument and captured variable comes with its value."""

    function: str
    arguments: dict[str, tuple[Any, Leaves]]
    captured: dict[str, tuple[Any, Leaves]]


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


class CaptureReader:
    """Reads what a node's steps capture. What existed before the node began is shared, so it identifies no call."""

    def __init__(self, node: Any, is_shared: Callable[[Any], bool]) -> None:
        self._node, self._is_shared = node, is_shared
        self._names: dict[int, str] = {}  # of long-lived objects, by their `id`
        self._modules_read: set[int] = set()
        # The leaves that steps have changed, by the object's `id`. The object is kept so that its id is not reused.
        self._altered: dict[int, tuple[Any, set[str]]] = {}
        self._labels: dict[str, set[str]] = {}

    def capture(self, fn: Any, objects: Mapping[str, Any], *, again: Captured | None = None) -> Captured:
        """With `again`, keep only the leaves that are unchanged since then, as a replay will not see the changes."""
        captured = {}
        for variable, value in (*self._variables(fn, "", set()), *objects.items()):
            if self._is_shared(value):
                continue
            leaves = self._leaves(value, fn)
            if again is not None:
                before = again.get(variable, {})
                is_collecting = isinstance(value, list | set | deque) and leaves != before
                leaves = {path: v for path, v in before.items() if leaves.get(path) == v and not is_collecting}
                if (changed := before.keys() - leaves.keys()) and not is_scalar(value):
                    self._altered.setdefault(id(value), (value, set()))[1].update(changed - {_NAME})
            captured[variable] = leaves
        return captured

    def likeness(self, fn: Any, objects: Mapping[str, Any], arguments: Iterable[tuple[Any, str]]) -> Likeness:
        """`arguments` come with their fingerprints. Unlike `capture`, this keeps what has changed during a step."""
        variables = (
            each for each in (*self._variables(fn, "", set()), *objects.items()) if not self._is_shared(each[1])
        )
        return Likeness(
            label_of(fn),
            {f"argument {index}": (value, {"": digest}) for index, (value, digest) in enumerate(arguments)},
            {variable: (value, self._leaves(value, fn, whole=True)) for variable, value in variables},
        )

    def changeable(self, fn: Any) -> dict[str, Any]:
        """A step's `self`, and the cells of the variables that it shares with its node's own code, by name."""
        while isinstance(fn, functools.partial):
            fn = fn.func
        found = {} if isinstance(fn, FunctionType) else {"self": getattr(fn, "__self__", fn)}
        if any("<" in each.__qualname__ and each.__closure__ for each in functions_of([fn])):
            for name, cell, value in closed_over([fn]):
                if id(cell) not in self._outer_cells:
                    found.setdefault(name, cell)
                    if isinstance(value, MethodType | BuiltinMethodType):
                        found.setdefault(f"{name}.self", value.__self__)
        return found

    def is_data(self, value: Any) -> bool:
        """Whether a value has anything that could tell it from another, as a client or a lock does not."""
        return bool(leaves_of(value, self, frozenset(), shallow=False))

    def classes_near(self, fn: Any) -> Iterator[type]:
        """The classes that a step or its node closes over."""
        return (value for _, _, value in closed_over([fn, self._node]) if isinstance(value, type))

    def _variables(self, fn: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
        if id(fn) in seen or len(seen) > MOST_FUNCTIONS:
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
            elif not is_incidental(name):
                yield f"{prefix}{name}", value

    def _own_variables(self, fn: FunctionType) -> dict[str, Any]:
        code = fn.__code__
        found = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False))
        for name, cell, value in cells_of(fn):
            # A variable that the step assigns or collects results in differs on every try.
            if id(cell) not in self._outer_cells and name not in changed_names(code, "DEREF", ("append", "extend")):
                found[name] = value
        return found | (fn.__kwdefaults__ or {})

    def _leaves(self, value: Any, fn: Any, *, whole: bool = False) -> Leaves:
        if is_scalar(value):
            return leaves_of_scalar(value)
        self._read_globals(fn)
        name = self._names.get(id(value))
        leaves = leaves_of(value, self, names_used_by(fn), shallow=name is not None)
        if not whole and (altered := self._altered.get(id(value))):
            leaves = {path: leaf for path, leaf in leaves.items() if path not in altered[1]}
        return leaves | ({} if name is None else {_NAME: name})

    def also_calls(self, fn: Any, label: str) -> bool:
        """Whether the node has another function than `fn` with this label. If not, `fn` may have replaced that one."""
        if (own := label_of(fn)) not in self._labels:
            self._labels[own] = labels_within_reach(self._node, fn)
        return label in self._labels[own]

    def is_long_lived(self, value: Any) -> bool:
        if not self._names:
            self._read_globals(None)
        return id(value) in self._names or self._is_shared(value)

    def is_users(self, cls: type) -> bool:
        return package_of(cls.__module__) == self.package or not is_installed(cls.__module__)

    def _read_globals(self, fn: Any) -> None:
        self._names = self._names or self._long_lived
        for function in functions_of([self._node, fn]):
            if id(function.__globals__) not in self._modules_read:
                self._modules_read.add(id(function.__globals__))
                for name, value in list(function.__globals__.items()):
                    self._names.setdefault(id(value), name)

    @cached_property
    def _outer_cells(self) -> set[int]:
        return {id(cell) for _, cell, _ in closed_over([self._node])}

    @cached_property
    def _long_lived(self) -> dict[int, str]:
        owner = getattr(self._node, "__self__", self._node)
        attributes = {id(value): f"self.{name}" for name, value in getattr(owner, "__dict__", {}).items()}
        return {id(owner): "self"} | attributes | {id(value): name for name, _, value in closed_over([self._node])}

    @cached_property
    def package(self) -> str:
        return next((package_of(function.__module__) for function in functions_of([self._node])), "")
