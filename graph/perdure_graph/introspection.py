"""What can be told about the user's functions, classes and objects without calling them."""

import dis
import functools
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from .current import is_our_module

__all__ = ["codes_in", "is_users_module"]

ATOMS = frozenset([str, int, float, bool, bytes, type(None)])
MOST_FUNCTIONS = 200
SETS_UP = re.compile(r"_*(init|post_init|new|set|with|load|from|update|model_post_init)(_|$)")
_LOADS_A_METHOD = ("LOAD_METHOD", "LOAD_ATTR")
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object stores, in its `__dict__` or its slots. No property is run."""
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            with suppress(AttributeError):  # not assigned yet
                found |= {name: member.__get__(value)} if isinstance(member, MemberDescriptorType) else {}
    return {name: part for name, part in found.items() if not name.startswith("__")}


def cells_of(fn: FunctionType) -> Iterator[tuple[str, Any, Any]]:
    """The name, cell and value of each variable that a function closes over, and that has been assigned."""
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell, cell.cell_contents


def functions_of(callables: Iterable[Any]) -> Iterator[FunctionType]:
    """The plain functions behind partials, methods, decorators and callable objects."""
    for fn in callables:
        if isinstance(fn, functools.partial):
            yield from functions_of([fn.func, *filter(callable, fn.args)])
        elif isinstance(fn := getattr(fn, "__func__", fn), FunctionType):
            yield fn
            yield from functions_of([vars(fn)["__wrapped__"]] if "__wrapped__" in vars(fn) else [])
        elif isinstance(call := type(fn).__call__, FunctionType):
            yield call


def closed_over(callables: Iterable[Any]) -> Iterator[tuple[str, Any, Any]]:
    """As `cells_of`, for these callables and for the functions in their closures."""
    functions = list(functions_of(callables))
    for function in islice(functions, MOST_FUNCTIONS):
        for name, cell, value in cells_of(function):
            yield name, cell, value
            if isinstance(value, FunctionType | MethodType | functools.partial):
                functions += [inner for inner in functions_of([value]) if inner not in functions]


def label_of(fn: Any) -> str:
    """A function's name. A lambda has none, so it is known by the names and constants in it."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name: str = getattr(fn, "__name__", type(fn).__name__)
    return _label_of_code(fn.__code__) if name == "<lambda>" and isinstance(fn, FunctionType) else name


def labels_within_reach(node: Any, without: Any) -> set[str]:
    """The labels of the functions that a node may call, itself or through the user's helpers other than `without`."""
    functions, labels = list(functions_of([node])), set[str]()
    skipped = {function.__code__ for function in functions_of([without])}
    owner = getattr(node, "__self__", node)
    for function in islice(functions, MOST_FUNCTIONS):
        codes = list(codes_in(function.__code__, skipped))
        names = {name for code in codes for name in code.co_names}
        labels |= names | set(map(_label_of_code, codes[1:]))
        values = [function.__globals__.get(name) for name in names] + [vars(type(owner)).get(name) for name in names]
        values += [value for name, _, value in closed_over([function]) if _is_used(name, codes)]
        for value in list(values):  # tables of functions
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            values += islice(items, MOST_FUNCTIONS)
        for value in values:
            if isinstance(value, FunctionType | MethodType | functools.partial):
                labels.add(label_of(value))
                helpers = (each for each in functions_of([value]) if not is_installed(each.__module__))
                functions += [each for each in helpers if each not in functions and each.__code__ not in skipped]
    return labels


def names_used_by(fn: Any) -> frozenset[str]:
    """Its own name, and every global and attribute that it mentions."""
    return frozenset().union(*(_names_in(function.__code__) for function in functions_of([fn])))


@functools.lru_cache(4096)
def changing_attributes(cls: type, used: frozenset[str] | None = None) -> frozenset[str]:
    """The attributes that a class's methods change once an instance is set up; or only the methods that are `used`."""
    bases = [base for base in cls.__mro__ if not is_installed(base.__module__) or base is cls]
    members = [item for base in bases for item in vars(base).items()]
    names = {name for name, member in members if isinstance(member, functools.cached_property)}
    methods: dict[str, list[CodeType]] = {}
    for name, member in members:
        if isinstance(function := member.fget if isinstance(member, property) else member, FunctionType):
            methods.setdefault(name, []).extend(inner.__code__ for inner in functions_of([function]))
    called = [name for name in methods if used is None or name in used]
    for name in called:
        for code in methods[name]:
            called += (_names_in(code) & methods.keys()).difference(called)
            names |= frozenset() if SETS_UP.match(name) else changed_names(code, "ATTR")
    return frozenset(names)


@functools.lru_cache(4096)
def changed_names(code: CodeType, kind: str, methods: tuple[str, ...] = ()) -> frozenset[str]:
    """The attributes ("ATTR") or closure variables ("DEREF") that some code assigns, or calls these methods of."""
    return frozenset(
        one.argval
        for one, following in pairwise(dis.get_instructions(code))
        if one.opname == f"STORE_{kind}"
        or (one.opname == f"LOAD_{kind}" and following.opname in _LOADS_A_METHOD and following.argval in methods)
    )


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


@functools.lru_cache(1024)
def is_installed(module: str) -> bool:
    """Whether it is a library's. One may lie beside the user's code, as `pip install --target` leaves it."""
    if (package := package_of(module)) in sys.stdlib_module_names:
        return True
    if module == "__main__" or not (file := getattr(sys.modules.get(module), "__file__", None)):
        return False
    path = Path(file)
    if file.startswith(_LIBRARIES) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    return any(package in _installed_in(each.parent) for each in (path, *path.parents) if each.stem == package)


@functools.lru_cache(256)
def _installed_in(folder: Path) -> frozenset[str]:
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_bytes().splitlines())
    return frozenset(re.split(rb"[/.]", line, maxsplit=1)[0].decode(errors="replace") for line in lines)


def is_users_module(module: str, package: str) -> bool:
    """`package` is that of the user's node, which may be installed too."""
    return (package_of(module) == package or not is_installed(module)) and not is_our_module(module)


@functools.lru_cache(4096)
def _label_of_code(code: CodeType) -> str:
    if code.co_name != "<lambda>":
        return code.co_name
    # Only what every version of Python compiles alike: from 3.12, a comprehension is part of its function.
    codes = list(codes_in(code, set()))
    constants = {repr(value) for each in codes for value in each.co_consts if type(value) in (str, int, float)}
    words = sorted({*constants, *code.co_freevars, *(name for each in codes for name in each.co_names)})
    return f"{zlib.crc32(' '.join(words).encode(errors='surrogatepass')):x}"


def codes_in(code: CodeType, skipped: set[CodeType]) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner not in skipped:
            yield from codes_in(inner, skipped)


def _is_used(variable: str, codes: list[CodeType]) -> bool:
    loads = (each for code in codes for each in dis.get_instructions(code) if each.opname == "LOAD_DEREF")
    return any(each.argval == variable for each in loads)


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in codes_in(code, set()) for name in (each.co_name, *each.co_names))


def names_used(code: CodeType) -> Iterator[str]:
    """The globals and attributes that some code mentions, nested functions included."""
    return (name for each in codes_in(code, set()) for name in each.co_names)
