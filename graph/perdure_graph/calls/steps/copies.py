"""The values that a step puts in its node's objects, as JSON. Unlike the codec, this keeps which objects are the same.

Text, numbers and null stand for themselves. Anything else is one of:

["at", PATH]                 an object that was there before the step
["new", N, KIND, PARTS]      the Nth new container or instance
["again", N]                 that one once more
["value", DATA]              as the codec stores it
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

from perdure_checkpoint.codec import Codec, Json, find_unknown
from perdure_checkpoint.errors import NotStorable

from .holders import members_of
from .objects import Change, Path, apply

_DEEPEST = 25
_FACTORIES = (int, float, str, list, set, dict, Decimal, Counter)
_CONTAINERS: dict[str, Callable[[], Any]] = {
    **{cls.__name__: cls for cls in (list, set, dict, deque, Counter, OrderedDict, SimpleNamespace)},
    **{f"defaultdict {factory.__name__}": partial(defaultdict, factory) for factory in _FACTORIES},
}


class Copies:
    """One writes the values of a step's changes, and another reads them, in the same order."""

    def __init__(self, codec: Codec, classes: Iterable[type]) -> None:
        """`classes` are those whose instances may be stored by their attributes."""
        self._codec, self._classes = codec, {cls.__qualname__: cls for cls in classes}
        self._numbers: dict[int, int] = {}  # by `id`
        self._made: dict[int, Any] = {}  # by number

    def has_written(self, value: Any) -> bool:
        return id(value) in self._numbers

    def write(self, values: list[Any], path_to: Callable[[Any], Path | None]) -> list[Json]:
        """Raises `NotStorable`, and then nothing of these values counts as written."""
        before = len(self._numbers)
        try:
            return [self._write(value, path_to, 0) for value in values]
        except NotStorable:
            while len(self._numbers) > before:
                self._numbers.popitem()
            raise

    def read(self, data: Json, follow: Callable[[Path], Any]) -> Any:
        """Raises `LookupError` if a class or an object is no longer there."""
        match data:
            case ["at", path]:
                return follow(self.plain(path))
            case ["again", number]:
                return self._made[number]
            case ["value", stored]:
                return self.plain(stored)
            case ["new", _, "tuple", parts]:
                return tuple(self.read(part, follow) for part in parts)
            case ["new", number, kind, parts]:
                made = _CONTAINERS[kind]() if kind in _CONTAINERS else object.__new__(self._classes[kind])
                self._made[number] = made
                _fill(made, [self.read(part, follow) for part in parts])
                return made
        return data

    def plain(self, data: Json) -> Any:
        """As the codec decodes it."""
        if unknown := find_unknown(value := self._codec.decode(data)):
            raise LookupError(unknown.why)
        return value

    def _write(self, value: Any, path_to: Callable[[Any], Path | None], depth: int) -> Json:
        if depth > _DEEPEST:
            raise NotStorable("It is nested too deep.")
        if path := path_to(value):
            return ["at", self._codec.encode(list(path))]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if not (kind := self._kind_of(value)):
            data = self._codec.encode(value)
            return ["value", data] if type(data) in (list, dict) else data
        number = len(self._numbers)
        if kind != "tuple":
            self._numbers[id(value)] = number
        members = members_of(value)
        parts = chain.from_iterable(members.items()) if type(members) is dict else members
        return ["new", number, kind, [self._write(part, path_to, depth + 1) for part in parts]]

    def _kind_of(self, value: Any) -> str | None:
        cls = type(value)
        if self._classes.get(cls.__qualname__) is cls and not isinstance(value, list | tuple | set | dict):
            return cls.__qualname__
        if cls is defaultdict:
            return f"defaultdict {value.default_factory.__name__}" if value.default_factory in _FACTORIES else None
        is_plain = cls is tuple or (_CONTAINERS.get(cls.__name__) is cls and not (cls is deque and value.maxlen))
        return cls.__name__ if is_plain else None


def _fill(made: Any, parts: list[Any]) -> None:
    if isinstance(made, list | deque):
        made.extend(parts)
    elif isinstance(made, set):
        made.update(parts)
    else:
        for name, part in zip(parts[::2], parts[1::2], strict=True):
            apply(made, Change("set", (), name, [part]))
