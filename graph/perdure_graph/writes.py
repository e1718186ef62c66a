"""Where a function's code changes objects in place, and under which conditions, as far as its bytecode shows."""

import dis
import functools
import re
from collections.abc import Iterator
from itertools import pairwise, takewhile
from types import CodeType
from typing import NamedTuple

from .introspection import changed_names, codes_in, names_used

__all__ = ["Branch", "branch_around", "may_write", "names_tested", "writes_of", "writes_to_globals"]

_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_LOADS_A_MEMBER = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATOR = re.compile(
    "(append|extend|pop)(left)?|(difference_)?update|insert|popitem|remove|clear|add|discard|setdefault|sort|reverse"
    "|rotate"
)
_MUTATING_FUNCTION = re.compile(r"_*(set|del)(attr|item)_*|shuffle|heap\w+|insort\w*|next|move_to_end|subtract")
_TESTS = ("POP_JUMP", "JUMP_IF", "CONTAINS_OP", "COMPARE_OP")
_HARMLESS = {"json", "get", "time", "monotonic", "now", "utcnow", "timedelta", "int", "float"}
_BUILDS = re.compile("BUILD_(MAP|CONST_KEY_MAP|LIST|SET)|LIST_EXTEND|DICT_UPDATE")


class Branch(NamedTuple):
    """Some statements that run together."""

    names: frozenset[str]  # of the attributes, keys and variables in them
    tested: frozenset[str] | None  # those in its condition, if it has one
    uses_old_value: bool  # of the name that it was found by
    is_followed_by_a_call: bool


@functools.lru_cache(4096)
def writes_of(code: CodeType) -> tuple[tuple[frozenset[str], str], ...]:
    """Where some code changes an object in place: the variables in each target, and its last attribute or key.

    For `order.lines["tax"] = 1` that is `order` and "tax". A target that begins with a global, or is a
    container that the code has just made, is left out.
    """
    variables = [(frozenset([name]), "") for name in changed_names(code, "DEREF") & {*code.co_freevars}]
    return (*variables, *((bases, name) for bases, name, root in _targets_in(code) if not root))


@functools.lru_cache(4096)
def writes_to_globals(code: CodeType) -> frozenset[str]:
    """The globals that some code assigns or changes, and the last attribute or key of each such change."""
    names = (each for _, name, root in _targets_in(code) if root for each in (root, name) if each)
    return changed_names(code, "GLOBAL").union(names)


def _targets_in(code: CodeType) -> Iterator[tuple[frozenset[str], str, str]]:
    """The variables in each, its last attribute or key, and the global that it begins with, if any."""
    for inner in codes_in(code, set()):
        instructions = list(dis.get_instructions(inner))
        fresh = _fresh_variables(inner, instructions)
        for write in instructions:
            is_call = write.opname in _LOADS_A_MEMBER and _MUTATOR.fullmatch(write.argval)
            if is_call or write.opname in _STORES:
                target = [each for each in instructions if _is_part(each, write) and not (is_call and each is write)]
                loads = [each for each in target if each.opname.startswith("LOAD_")]
                variables = [name for each in target for name in _variables_of(each)]
                names = [each.argval for each in target if type(each.argval) is str and _names_a_member(each)]
                root = loads[0].argval if loads and loads[0].opname == "LOAD_GLOBAL" else ""
                if len(names) > 1 or fresh.isdisjoint(variables):
                    yield frozenset(variables), ["", *names][-1], root


@functools.lru_cache(4096)
def branch_around(code: CodeType, name: str, *, past_calls: bool) -> Branch:
    """The body of the innermost `if` that sets `name`, or else the whole function.

    It ends where `name` is used. Unless `past_calls`, it also ends at the next call that may have an effect.
    """
    instructions = list(dis.get_instructions(code))
    writes = (each for each in instructions if each.opname in _STORES or each.opname == "STORE_DEREF")
    at = next((each.offset for each in writes if _sets(each, name, instructions)), instructions[-1].offset)
    tests = (each for each in instructions if each.opname.startswith("POP_JUMP") and each.offset < at < each.argval)
    start, end = max(((each.offset, each.argval) for each in tests), default=(0, len(code.co_code)))
    inside = [each for each in instructions if start < each.offset < end]
    harmless = {_line_of(each) for each in instructions if type(each.argval) is str and each.argval in _HARMLESS}

    def goes_on(each: dis.Instruction) -> bool:
        may_act = each.opname.startswith("CALL") and _line_of(each) not in harmless
        return each.offset <= at or (each.argval != name and (past_calls or not may_act))

    names = frozenset(each.argval for each in takewhile(goes_on, inside) if type(each.argval) is str)
    test = {_line_of(each) for each in instructions if each.offset <= start}
    tested = _names_on({max(filter(None, test))}, instructions) if start else None
    uses_old = any(each.opname == "LOAD_ATTR" and each.argval == name for each in inside if each.offset < at)
    is_followed = any(each.offset >= end and each.opname.startswith("CALL") for each in instructions)
    return Branch(names, tested, uses_old, is_followed)


@functools.lru_cache(4096)
def names_tested(code: CodeType) -> frozenset[str]:
    """The globals, attributes and keys on the lines where it decides something, or looks something up."""
    instructions = [each for inner in codes_in(code, set()) for each in dis.get_instructions(inner)]
    tests = (each for each in instructions if each.opname.startswith(_TESTS) or each.argval == "get")
    lines = set(map(_line_of, tests))
    return _names_on(lines, instructions)


def _names_on(lines: set[int | None], instructions: list[dis.Instruction]) -> frozenset[str]:
    named = (each for each in instructions if each.opname == "LOAD_GLOBAL" or _names_a_member(each))
    return frozenset(each.argval for each in named if type(each.argval) is str and _line_of(each) in lines)


def _line_of(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def _sets(write: dis.Instruction, name: str, instructions: list[dis.Instruction]) -> bool:
    keys = (each.argval for each in instructions if each.opname == "LOAD_CONST" and _is_part(each, write))
    return write.argval == name or name in keys


@functools.lru_cache(4096)
def may_write(code: CodeType) -> bool:
    """As `writes_of`, and also where the target does not show, as with `heappush(queue, job)` or `items += more`."""
    steps = (each for inner in codes_in(code, set()) for each in dis.get_instructions(inner))
    is_augmented = any(each.opname == "BINARY_OP" and each.argrepr.endswith("=") for each in steps)
    return is_augmented or bool(writes_of(code)) or any(map(_MUTATING_FUNCTION.fullmatch, names_used(code)))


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
