"""The function that takes back a step's effect, and how a process that did not make the step finds it."""

import functools
import inspect
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from difflib import get_close_matches
from enum import Enum
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from perdure_checkpoint.codec import hints_of
from perdure_checkpoint.errors import did_you_mean

from ..current import CURRENT, is_our_module
from ..errors import GraphError
from ..introspection import attributes_of, cells_of, is_installed, names_used
from .builder import Graph
from .plan import unwrapped

_MOST_SEARCHED, _LARGEST_TABLE = 20_000, 500
_LOCAL = "<locals>"


class Undo:
    """`fn` undoes the step `name`, which calls `step`. `origin` tells that step from others of its name."""

    def __init__(
        self,
        name: str,
        step: Callable[..., Any],
        fn: Callable[..., Any],
        recover: Callable[..., Any] | None,
        *,
        is_bound: bool = False,
    ) -> None:
        """With `is_bound`, `fn` belongs to one object, so no undo of another object may stand in for it."""
        if not callable(fn):
            raise GraphError(f"The undo of step {name!r} must be a function, not {fn!r:.60}.")
        self.name, self.step, self.fn, self.recover = name, step, fn, recover
        target = unwrapped(step)
        self.origin = f"{module_of(target)}:{getattr(target, '__qualname__', name)}"
        self.origin += f".{_LOCAL}" * is_bound
        self._signature = inspect.signature(step)
        offered, own = dict.fromkeys([*self._signature.parameters, "result"]), inspect.signature(fn).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in own.values())
        self.parameters = [each for each in offered if takes_any or each in own] + ["ctx"] * ("ctx" in own)
        for each in own.values():
            is_needed = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if is_needed and (each.name not in self.parameters or each.kind is each.POSITIONAL_ONLY):
                raise GraphError(
                    f"The undo of step {name!r} takes `{each.name}`, and is given only the step's parameters, `result` "
                    f"and `ctx`, by name. {did_you_mean(each.name, offered)}"
                )
            # With a default it would be accepted, and the undo would silently go without the step's value.
            if each.name not in self.parameters and (
                meant := get_close_matches(each.name, offered.keys() - own, 1, 0.8)
            ):
                raise GraphError(
                    f"The undo of step {name!r} takes `{each.name}`, and the step has `{meant[0]}`. Rename it."
                )
        values = [value for each in (step, fn) for value in _bound_values(each)]
        # A function that is made many times holds its own values as defaults, as in `lambda result, bank=bank: ...`.
        is_lambda, scope = getattr(fn, "__name__", "") == "<lambda>", getattr(fn, "__globals__", {})
        for each in (each for each in own.values() if each.default is not each.empty):
            is_copied = each.name in scope and scope[each.name] is each.default
            values += [each.default] * (is_copied or (each.name not in offered and (self.is_local or is_lambda)))
        plain = [value for value in values if isinstance(value, str | int | float | Decimal | Enum)]
        self._values = zlib.crc32(ascii(plain).encode())
        if self.is_local and not is_bound and CURRENT.get() and len(plain) < len(values):
            self._values = -id(self)  # it may close over this run's own objects, so no other stands in for it
        self.is_rebound = False
        self._note_closure()
        if not self.is_local:
            _of_modules[self.origin, name, self._values] = self

    def _note_closure(self) -> None:
        """Functions that one loop makes share their variables, so only the last of them keeps the values it had."""
        if isinstance(fn := unwrapped(self.fn), FunctionType):
            self._cells = [(cell, value) for _, cell, value in cells_of(fn) if not callable(value)]
            if earlier := _latest.get(fn.__code__):
                pairs = zip(earlier._cells, self._cells, strict=False)
                earlier.is_rebound |= any(old[0] is new[0] and old[1] is not new[1] for old, new in pairs)
            _latest[fn.__code__] = self

    @functools.cached_property
    def described(self) -> dict[str, Any]:
        """What is stored, for `find_undo`."""
        function = getattr(unwrapped(self.fn), "__qualname__", "").rpartition(f"{_LOCAL}.")[2]
        return {"step": self.name, "origin": self.origin, "function": function, "values": self._values}

    def for_object(self, instance: Any) -> Callable[..., Any]:
        """The undo as the class of the step's `self` has it, since a subclass may override the method."""
        name = getattr(self.fn, "__name__", "")
        is_method = instance is not None and any(vars(cls).get(name) is self.fn for cls in type(instance).__mro__)
        return getattr(type(instance), name) if is_method else self.fn

    def defaults(self) -> dict[str, Any]:
        """Those of the step's parameters that it takes."""
        parameters = self._signature.parameters.values()
        return self.wanted_of({each.name: each.default for each in parameters if each.default is not each.empty})

    def can_undo(self, recorded: "RecordedUndo") -> bool:
        """Whether it is for a step of that name and module, around the same values, and takes what was stored."""
        ours, theirs = (f".{each.partition(':')[0]}" for each in (self.origin, recorded.origin))
        is_alike = (self.name, self._values) == (recorded.step, recorded.values)
        # A parameter that is new since then has its default. One that was renamed must not.
        missing = {*self.parameters} - {"result", "ctx", *recorded.parameters}
        has_all = not missing or (missing <= self.defaults().keys() and {*recorded.parameters} <= {*self.parameters})
        return is_alike and has_all and (ours.endswith(theirs) or theirs.endswith(ours))

    @property
    def is_local(self) -> bool:
        """Whether its step was defined in a function, and so may be one of many that close over different values."""
        return _LOCAL in self.origin

    @property
    def returns(self) -> Any:
        return hints_of(unwrapped(self.step)).get("return", Any)

    @functools.cached_property
    def annotation(self) -> Any:
        """Mentions the class of each value that it may be given."""
        hints = [hints_of(unwrapped(fn)) for fn in (self.step, self.fn)]
        names = [each for each in self.parameters if each != "ctx"]
        return tuple[self.returns, *(each[name] for each in hints for name in names if name in each)]  # type: ignore[misc,name-defined]

    def arguments_from(self, fn: Any, args: tuple[Any, ...]) -> dict[str, Any]:
        """Those that it wants of a call of `fn`, which is its step, perhaps bound or partly applied."""
        kwargs: dict[str, Any] = {}
        while fn is not self.step and isinstance(fn, functools.partial | MethodType):
            if isinstance(fn, MethodType):
                fn, args = fn.__func__, (fn.__self__, *args)
            else:
                fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.wanted_of(bound.arguments)

    def wanted_of(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in self.parameters and name != "ctx"}


_of_modules: WeakValueDictionary[tuple[str, str, int], Undo] = WeakValueDictionary()
_latest: WeakValueDictionary[CodeType, Undo] = WeakValueDictionary()


class RecordedUndo(NamedTuple):
    step: str
    origin: str
    function: str
    values: int
    parameters: tuple[str, ...]

    @staticmethod
    def of(stored: Mapping[str, Any]) -> "RecordedUndo":
        parameters = tuple(sorted([*stored["arguments"], *stored.get("places", ())]))
        return RecordedUndo(stored["step"], stored["origin"], stored["function"], stored["values"], parameters)


def find_undo(graph: Graph[Any] | None, deps: Any, recorded: RecordedUndo) -> Undo | None:
    """The undo of a recorded step. It never guesses, since the wrong one would give the wrong money back."""
    within = [undo for undo in _undos_within([graph, deps]) if undo.can_undo(recorded)]
    of_modules = [] if _LOCAL in recorded.origin else list(_of_modules.values())
    anywhere = [undo for undo in of_modules if undo.can_undo(recorded)]
    step = recorded.origin.partition(":")[2]
    for candidates in (
        [undo for undo in within if undo.origin.partition(":")[2] == step],
        [undo for undo in anywhere if undo.origin == recorded.origin],
        [undo for undo in (*within, *anywhere) if undo.described["function"] == recorded.function],
    ):
        if candidates:
            return candidates[0] if all(undo.fn == candidates[0].fn for undo in candidates) else None
    return None


def module_of(fn: Any) -> str:
    """A script has the name that it would be imported by."""
    module = str(getattr(fn, "__module__", ""))
    path = getattr(sys.modules.get(module), "__file__", None) if module in ("__main__", "__mp_main__") else None
    return Path(path).stem if path else module


def _bound_values(fn: Any, depth: int = 2) -> Iterator[Any]:
    """What a function closes over or is bound to, with the text that those objects have now."""
    values: list[Any] = []
    if isinstance(fn, functools.partial):
        values = [*fn.args, *fn.keywords.values(), *_bound_values(fn.func, depth)]
    elif isinstance(fn, MethodType):
        values = [fn.__self__]
    elif isinstance(inner := unwrapped(fn), FunctionType):
        values = [value for _, _, value in cells_of(inner)]
    for value in values:
        if callable(value):
            yield getattr(unwrapped(value), "__qualname__", "")
            yield from (
                (each for each in _bound_values(value, depth - 1) if isinstance(each, str | int | Enum))
                if depth
                else ()
            )
            continue
        yield value
        if not isinstance(value, Enum):
            yield from (part for part in attributes_of(value).values() if isinstance(part, str))


def _undos_within(items: list[Any]) -> Iterator[Undo]:
    """Those that these refer to, however indirectly, but not through another graph."""
    seen = set(map(id, items))
    for item in islice(items, _MOST_SEARCHED):
        if isinstance(item, Undo):
            yield item
            continue
        for part in _parts_of(item):
            if id(part) not in seen and not isinstance(part, Graph | str | int | float | None):
                seen.add(id(part))
                items.append(part)


def _parts_of(item: Any) -> list[Any]:
    if isinstance(item, FunctionType):
        module = item.__globals__.get("__name__", "")
        is_library = is_our_module(module) or is_installed(module)
        named = [] if is_library else [item.__globals__.get(name) for name in names_used(item.__code__)]
        return [*named, *(value for _, _, value in cells_of(item)), *(item.__defaults__ or ())]
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, dict | list | tuple):
        return list(item.values() if isinstance(item, dict) else item) if len(item) <= _LARGEST_TABLE else []
    cls = item if isinstance(item, type) else type(item)
    if is_our_module(cls.__module__):
        return [] if cls is item else list(attributes_of(item).values())
    if is_installed(cls.__module__):
        return []
    return list(vars(cls).values()) if cls is item else [cls, *attributes_of(item).values()]
