"""The kinds of value that a step can change, and how to take a shallow copy of each.

Besides containers and the user's own objects, these count. A *carrier* only leads to other values, as a dict's view or
a callback does. A *stream* is read from a position, which a replay can go back to. Of a table, a queue or a generator,
Perdure can only tell that it has changed.
"""

import functools
import gc
import io
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain, count, islice
from queue import Queue
from types import BuiltinMethodType, CellType, FunctionType, GeneratorType, MethodType, SimpleNamespace
from typing import Any

from ...introspection import attributes_of, package_of

VARIABLE = "cell_contents"  # the one member of a closure's cell
POSITION, SIGNS = "position", "signs"  # the members that say where a stream is, and what shows that another has changed
OF_PYDANTIC = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_ENDED = "ended"
_MOST_CELLS = 1_000_000  # of a table that is compared

_COLLECTIONS: tuple[Iterable[Any], ...] = ([], (), range(0), {}, {}.values(), {}.items(), set(), reversed([]))
_ITERATORS = {type(iter(each)) for each in _COLLECTIONS}
_CARRIERS = {type({}.values()), type({}.items()), map, filter, zip, enumerate, chain, islice, functools.partial}
_CALLBACKS = {FunctionType, MethodType, BuiltinMethodType}
_STREAMS = {io.StringIO, io.BytesIO, io.TextIOWrapper, io.BufferedReader}
CONTAINERS = {list, dict, set, tuple, deque, defaultdict, OrderedDict, Counter, SimpleNamespace, CellType}


@functools.lru_cache(1024)
def is_special(cls: type) -> bool:
    """Whether it is a carrier or a stream, or can only be told to have changed."""
    is_table = package_of(cls.__module__) in ("numpy", "pandas") and cls.__name__ in ("ndarray", "DataFrame", "Series")
    return is_table or cls in {*_ITERATORS, *_CARRIERS, *_CALLBACKS, *_STREAMS, count, GeneratorType, Queue}


def has_attributes(holder: Any) -> bool:
    cls: type = type(holder)
    return not (isinstance(holder, dict | list | tuple | deque | set | CellType) or is_special(cls))


def members_of(holder: Any) -> Any:
    """A list, a set, or else a dict."""
    cls: type = type(holder)
    return _copier(cls)(holder)


def advance(stream: Any, position: Any) -> None:
    if position == _ENDED:
        stream.close()
    elif type(stream) in _STREAMS:
        if (content := position[1]) is not None:
            stream.seek(0)
            stream.truncate()
            stream.write(content)
        stream.seek(position[0])
    else:
        while members_of(stream)[POSITION] < position:
            next(stream)


def moved_to(before: dict[Any, Any], now: dict[Any, Any]) -> tuple[bool, Any]:
    """From a special value's members: whether it has changed, and the position to `advance` it to, if any."""
    old, new = before.get(SIGNS), now.get(SIGNS)
    if POSITION in now:
        position = now[POSITION]
        is_same_content = type(position) is list and before.get(POSITION, [None])[1:] == position[1:]
        return position != before.get(POSITION), [position[0], None] if is_same_content else position
    return new is not None and not (new.equals(old) if hasattr(new, "equals") else new == old), None


@functools.lru_cache(1024)
def _copier(cls: type) -> Callable[[Any], Any]:
    if is_special(cls):
        return _special_members
    for kinds, copy in ((dict, dict), (list | tuple | deque, list), (set, set), (CellType, _variable)):
        if issubclass(cls, kinds):
            return copy
    if hasattr(cls, "__pydantic_fields__"):
        return lambda model: vars(model) | {name: getattr(model, name, None) for name in OF_PYDANTIC}
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__) or not cls.__dictoffset__
    return attributes_of if has_slots else lambda holder: vars(holder).copy()


def _variable(cell: CellType) -> dict[str, Any]:
    try:
        return {VARIABLE: cell.cell_contents}
    except ValueError:  # it has yet to be assigned
        return {}


def _special_members(value: Any) -> dict[Any, Any]:
    cls = type(value)
    if cls is FunctionType:
        return dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    if cls in _CALLBACKS:
        return {"self": value.__self__}
    if cls in _CARRIERS:
        return dict(enumerate(gc.get_referents(value)))
    if cls in _ITERATORS:
        return dict(enumerate(gc.get_referents(value))) | {POSITION: -operator.length_hint(value)}
    if cls is count:
        start = repr(value).removeprefix("count(").removesuffix(")").partition(",")[0]
        return {POSITION: int(start) if start.isdigit() else 0}
    if cls is GeneratorType:
        if (frame := value.gi_frame) is None:
            return {POSITION: _ENDED}
        variables = {f"its {name}": each for name, each in frame.f_locals.items()}
        return variables | {SIGNS: str([frame.f_lasti, *map(id, variables.values())])}
    if cls in _STREAMS:
        return _members_of_stream(value)
    if cls is Queue:
        return {SIGNS: str(list(map(id, value.queue.copy())))}
    if value.size > _MOST_CELLS:
        return {}
    return {SIGNS: value.copy() if hasattr(value, "equals") else value.tobytes()}


def _members_of_stream(stream: Any) -> dict[str, Any]:
    """A file that is being written is part of the outside world."""
    if stream.closed or not stream.seekable() or (stream.writable() and not hasattr(stream, "getvalue")):
        return {}
    try:
        return {POSITION: [stream.tell(), stream.getvalue() if hasattr(stream, "getvalue") else None]}
    except OSError:  # `next` has read ahead in it
        return {SIGNS: str(stream.buffer.tell())}
