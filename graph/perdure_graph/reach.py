"""What the code of a user's function mentions and writes to, and which objects the user's modules hold."""

import builtins
import dis
import functools
import gc
import re
from collections.abc import Callable, Iterable
from itertools import islice, pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .current import is_our_module
from .introspection import (
    MOST_FUNCTIONS,
    SETS_UP,
    cells_of,
    changed_names,
    codes_in,
    functions_of,
    is_installed,
    names_used,
)

__all__ = ["Reach", "held_by", "mentioned_by", "reach_of", "writes_of"]

_MOST_OBJECTS = 100_000
_ATOMS = (str, int, float, bytes, bool, type(None))
_FUNCTIONS = (FunctionType, MethodType, functools.partial, staticmethod, classmethod)
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_LOADS_A_MEMBER = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATOR = re.compile("append(left)?|extend|insert|pop(left|item)?|remove|clear|add|discard|update|setdefault|sort")
_BUILDS = re.compile("BUILD_(MAP|CONST_KEY_MAP|LIST|SET)|LIST_EXTEND|DICT_UPDATE")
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
    shared = (each.argval for code in codes for each in dis.get_instructions(code) if each.opname == "LOAD_DEREF")
    return {*shared, *(name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str)}


@functools.lru_cache(4096)
def writes_of(code: CodeType) -> tuple[tuple[frozenset[str], str], ...]:
    """Where some code changes an object in place: the variables in each target, and its last attribute or key.

    For `order.lines["tax"] = 1` that is `order` and "tax". A target that begins with a global, or is a
    container that the code has just made, is left out.
    """
    found = [(frozenset([name]), "") for name in changed_names(code, "DEREF") & {*code.co_freevars}]
    for inner in codes_in(code, set()):
        instructions = list(dis.get_instructions(inner))
        found += [(frozenset(), "")] if "setattr" in inner.co_names else []
        fresh = _fresh_variables(inner, instructions)
        for write in instructions:
            is_call = write.opname in _LOADS_A_MEMBER and _MUTATOR.fullmatch(write.argval)
            if is_call or write.opname in _STORES:
                target = [each for each in instructions if _is_part(each, write) and not (is_call and each is write)]
                loads = [each for each in target if each.opname.startswith("LOAD_")]
                variables = [name for each in target for name in _variables_of(each)]
                names = [each.argval for each in target if type(each.argval) is str and _names_a_member(each)]
                is_own = len(names) < 2 and not fresh.isdisjoint(variables)
                if not (is_own or (loads and loads[0].opname == "LOAD_GLOBAL")):
                    found.append((frozenset(variables), ["", *names][-1]))
    return tuple(found)


def _fresh_variables(code: CodeType, instructions: list[dis.Instruction]) -> set[str]:
    """The local variables that are only ever given a new list, dict or set, such as the body of a request."""
    fresh, others = set[str](), set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for before, store in pairwise(instructions):
        if store.opname.startswith("STORE_FAST"):
            name = store.argval[0] if type(store.argval) is tuple else store.argval
            (fresh if _BUILDS.match(before.opname) else others).add(name)
    return fresh - others


def _is_part(instruction: dis.Instruction, whole: dis.Instruction) -> bool:
    """By their places in the source. From Python 3.13, one instruction may load two variables, and has one's place."""
    part, around = instruction.positions, whole.positions
    if not (part and around and part.lineno and part.lineno == around.end_lineno):
        return False
    starts = (around.col_offset or 0) if around.lineno == around.end_lineno else 0
    is_inside = starts <= (part.col_offset or 0) and (part.end_col_offset or 0) <= (around.end_col_offset or 0)
    return is_inside or (type(instruction.argval) is tuple and "LOAD_FAST" in instruction.opname)


def _names_a_member(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" or instruction.opname.endswith(("_ATTR", "_METHOD"))


def _variables_of(instruction: dis.Instruction) -> tuple[str, ...]:
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return ()
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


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
            each for each in islice(parts, _MOST_OBJECTS) if type(each) not in _ATOMS and each is not vars(builtins)
        ]
    return found
