"""What the code of a user's function mentions, together with that of the user's helpers which it names."""

import functools
import inspect
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from perdure_graph.current import is_our_module

_MOST_FUNCTIONS = 200
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


class Reach(NamedTuple):
    names: set[str]  # of globals and attributes
    values: list[Any]  # of the globals that it names, and of the variables that it closes over


def reach_of(fn: Any) -> Reach:
    reach, functions = Reach(set(), []), list(_functions_in(fn))
    for function in islice(functions, _MOST_FUNCTIONS):
        names = set(_names_in(function.__code__))
        values = [function.__globals__[name] for name in names & function.__globals__.keys()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has yet to be assigned
                values.append(cell.cell_contents)
        for holder in [*values, getattr(fn, "__self__", None)]:
            members = vars(holder if issubclass(type(holder), type | ModuleType) else type(holder))
            values += (members[name] for name in names & members.keys())
        reach.names.update(names)
        reach.values.extend(values)
        helpers = (each for value in values for each in _functions_in(value) if _is_users(each, function))
        functions += [each for each in dict.fromkeys(helpers) if each not in functions]
    return reach


def _is_users(helper: FunctionType, caller: FunctionType) -> bool:
    """Perdure's own code calls a workflow's function, which may be in an installed package too."""
    if is_our_module(helper.__module__):
        return False
    is_near = is_our_module(caller.__module__) or helper.__globals__ is caller.__globals__
    return is_near or not helper.__code__.co_filename.startswith(_LIBRARIES)


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """Those behind a partial, a method or a decorator."""
    if type(value) is functools.partial:
        yield from _functions_in(value.func)
    elif inspect.ismethod(value) or type(value) in (staticmethod, classmethod):
        yield from _functions_in(value.__func__)
    elif type(value) is FunctionType:
        yield value
        yield from _functions_in(vars(value).get("__wrapped__"))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()
