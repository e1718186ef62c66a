"""What the code of a user's function mentions, and which objects the user's modules hold."""

import builtins
import dis
import functools
import gc
from collections.abc import Callable, Iterable
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .current import is_our_module
from .introspection import (
    ATOMS,
    MOST_FUNCTIONS,
    SETS_UP,
    cells_of,
    codes_in,
    functions_of,
    is_installed,
    names_used,
)

__all__ = ["Reach", "held_by", "mentioned_by", "reach_of"]

_MOST_OBJECTS = 100_000
_FUNCTIONS = (FunctionType, MethodType, functools.partial, staticmethod, classmethod)
_CACHE = type(functools.cache(len))
_PLAIN_HOLDERS = (dict, list, tuple, set, CellType, MethodType, SimpleNamespace, functools.partial, _CACHE)


class Reach(NamedTuple):
    names: set[str]  # of globals and attributes
    values: list[Any]  # of the globals that it names, and of the variables that it closes over
    functions: list[FunctionType]


def reach_of(fn: Any, objects: Iterable[Any] = ()) -> Reach:
    """That of a function and of the user's helpers which it names, among them these objects and their methods."""
    objects = list(objects)
    callbacks = (each for each in objects if type(each) in (FunctionType, MethodType))
    reach = Reach(set(), [], list(dict.fromkeys(functions_of([fn, *callbacks]))))
    classes = {base for cls in {*map(type, objects), type(getattr(fn, "__self__", None))} for base in cls.__mro__}
    for function in islice(reach.functions, MOST_FUNCTIONS):
        names = set(names_used(function.__code__))
        values = [function.__globals__[name] for name in names & function.__globals__.keys()]
        values += (value for _, _, value in cells_of(function))
        for holder in [*values, *classes]:
            members = vars(holder if issubclass(type(holder), type | ModuleType) else type(holder))
            values += (members[name] for name in names & members.keys())
        reach.names.update(names)
        reach.values.extend(values)
        helpers = functions_of(value for value in values if type(value) in _FUNCTIONS)
        reach.functions.extend(
            [each for each in dict.fromkeys(helpers) if _is_users(each, function) and each not in reach.functions]
        )
    return reach


def _is_users(helper: FunctionType, caller: FunctionType) -> bool:
    """Perdure's own code calls a workflow's function, which may be in an installed package too."""
    if is_our_module(helper.__module__):
        return False
    is_near = is_our_module(caller.__module__) or helper.__globals__ is caller.__globals__
    return is_near or not is_installed(helper.__module__ or "")


def mentioned_by(functions: Iterable[FunctionType], without: Iterable[FunctionType]) -> set[str]:
    """The attributes, texts and shared variables in these functions, other than those that set an object up."""
    skipped = {function.__code__ for function in without}
    tops = (each.__code__ for each in functions if each.__code__ not in skipped and not SETS_UP.match(each.__name__))
    codes = [code for top in tops for code in codes_in(top, skipped)]
    return set[str]().union(*map(_mentions, codes))


@functools.lru_cache(4096)
def _mentions(code: CodeType) -> frozenset[str]:
    shared = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_DEREF")
    return frozenset(name for name in (*shared, *code.co_names, *code.co_consts) if type(name) is str)


def held_by(roots: Iterable[Any], is_users: Callable[[str], bool]) -> dict[int, Any]:
    """The objects that these lead to, by `id`. It passes only through the modules that `is_users` accepts."""

    def holds_users_objects(value: Any) -> bool:
        if issubclass(cls := type(value), _PLAIN_HOLDERS):
            return True
        if is_our_module(cls.__module__):  # of which only a `@step` leads to the user's code
            return "__wrapped__" in getattr(value, "__dict__", ())
        named = (
            value.__name__ if cls is ModuleType else (value if issubclass(cls, type | FunctionType) else cls).__module__
        )
        return is_users(str(named))

    found: dict[int, Any] = {}
    level = list(roots)
    while level and len(found) < _MOST_OBJECTS:
        new = {id(each): each for each in level if id(each) not in found}
        found |= new
        # A function refers to the builtins, which hold nothing of the user's.
        parts = gc.get_referents(*filter(holds_users_objects, new.values()))
        level = [
            each for each in islice(parts, _MOST_OBJECTS) if type(each) not in ATOMS and each is not vars(builtins)
        ]
    return found
