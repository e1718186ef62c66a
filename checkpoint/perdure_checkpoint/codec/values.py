"""Values to JSON and back, with their types. What cannot come back as it was is refused on the way in.

JSON's own values stand for themselves. `{"$": tag, "v": payload}` is another built-in value, and `{"@": name, ...}` an
instance of a known class.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CoroutineType
from typing import Any, TypeAlias

from pydantic import Secret, SecretBytes, SecretStr
from pydantic_core import from_json, to_json, to_jsonable_python

from ..errors import CorruptJournal, NotStorable
from ..system import is_utf8
from .bounds import ITEM_BYTES, MAX_BYTES, MAX_DEPTH, TOO_LARGE, brief, estimate_size
from .classes import KnownTypes, name_of
from .frozen import FrozenDict, FrozenList, FrozenSet, kind_of
from .objects import (
    Misfit,
    Parts,
    Unknown,
    can_take_apart,
    has_hidden_content,
    models_as_dicts,
    put_together,
    take_apart,
)
from .scalars import READERS, WRITERS, as_standard_time, is_time_of_a_library

Json: TypeAlias = Any

_LARGEST = 2**63
_SMALL_BYTES = 128 * 1024
_PRINTABLE_BITS = 14_000  # Python refuses to print an integer of over 4,300 digits
_NESTED = (dict, list)
MALFORMED = (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError)


def dumps(data: Json) -> bytes:
    return to_json(data)


def loads(text: bytes | str) -> Json:
    try:
        return from_json(text)
    except ValueError:  # nested deeper than the quick parser goes, or damaged
        return json.loads(text)


def unreadable(what: str, error: Exception) -> CorruptJournal:
    return CorruptJournal(
        f"A stored {what} cannot be read ({type(error).__name__}: {error}). If it needs a class or time zone that has "
        "changed or is missing here, restore that. Otherwise restore the workspace from a backup."
    )


def to_plain_json(value: Any, fallback: Callable[[Any], Any] = str) -> Json:
    """A value as ordinary JSON, for people and other programs. Types are lost.

    `fallback` converts a part that JSON has no form for.
    """
    try:
        return _printable(_jsonable(value, fallback))
    except UnicodeDecodeError:  # a model writes its bytes as UTF-8, whatever is asked
        return _printable(_jsonable(models_as_dicts(value), fallback))


def _jsonable(value: Any, fallback: Callable[[Any], Any]) -> Json:
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", by_alias=False, fallback=fallback)


def _printable(data: Json) -> Json:
    if type(data) is list:
        return list(map(_printable, data))
    if type(data) is dict:
        return dict(zip(data, map(_printable, data.values()), strict=True))
    return hex(data) if type(data) is int and data.bit_length() > _PRINTABLE_BITS else data


class Codec:
    """Encodes and decodes built-in values, and instances of the classes that `annotations` mention."""

    def __init__(self, annotations: Iterable[Any] = ()) -> None:
        self._annotations = tuple(annotations)
        self.types = KnownTypes(self._annotations)
        self.unknowns = 0  # how many it has decoded, so that a caller knows when there is no need to look for one
        self._wider: dict[Any, Codec] = {}

    def knowing(self, annotation: Any) -> "Codec":
        """A codec that knows one more annotation."""
        if annotation is None or annotation in (Any, str, int, float, bool, bytes, dict, list):
            return self
        try:
            if annotation not in self._wider:
                if len(self._wider) > 500:  # a node that defines a class makes a new one each time
                    self._wider.clear()
                self._wider[annotation] = Codec((*self._annotations, annotation))
        except TypeError:  # not hashable
            return Codec((*self._annotations, annotation))
        return self._wider[annotation]

    def encode(self, value: Any, path: str = "value", *, depth: int = 0, limit: float = MAX_BYTES) -> Json:
        """The JSON for a value. `NotStorable` names the offending part, starting from `path`."""
        if type(value) is int and -_LARGEST <= value < _LARGEST:  # as most counters and `Send` arguments are
            return value
        return _encode(Encoder(self.types), value, path, depth, limit)

    def encode_items(self, items: Sequence[Any], path: str, *, first: int, depth: int = 0) -> Json:
        """The JSON for the part of a list that starts at index `first`."""
        try:
            return self.encode(list(items), path, depth=depth)
        except NotStorable:
            for index, item in enumerate(items, first):
                self.encode(item, f"{path}[{index}]", depth=depth + 1)
            raise

    def decode(self, data: Json, *, frozen: bool = False) -> Any:
        """The value for some JSON. An instance that cannot be rebuilt comes back as an `Unknown`."""
        cls = type(data)
        if cls is list:
            items = [self.decode(item, frozen=frozen) if type(item) in _NESTED else item for item in data]
            return FrozenList(items) if frozen else items
        if cls is not dict:
            return data
        try:
            if "$" in data:
                return self._decode_tagged(data["$"], data["v"], frozen)
            if "@" in data:
                parts = {key: self.decode(part, frozen=frozen) for key, part in data.items() if key != "@"}
                return self.rebuild(data["@"], parts, frozen=frozen)
        except MALFORMED as error:
            raise unreadable("value", error) from error
        entries = {key: self.decode(v, frozen=frozen) if type(v) in _NESTED else v for key, v in data.items()}
        return FrozenDict(entries) if frozen else entries

    def rebuild(self, name: str, parts: Parts, *, frozen: bool) -> Any:
        cls = self.types.find(name)
        try:
            if cls is None or not can_take_apart(cls):
                raise Misfit("is not known")
            return put_together(cls, parts, frozen=frozen)
        except Misfit as misfit:
            if "v" not in parts or not all(isinstance(parts[key], dict) for key in parts.keys() - {"v"}):
                raise ValueError(f"the parts of a {name} are malformed") from None
            self.unknowns += 1
            return Unknown(name, parts, f"the class {name} {misfit}")

    def thaw(self, value: Any) -> Any:
        """A deep copy that may be changed, with each `Unknown` as a plain dict or value."""
        return self.decode_plainly(self.encode(value, limit=math.inf))

    def decode_plainly(self, data: Json) -> Any:
        """The value for some JSON, with a plain dict or value for each instance that cannot be rebuilt."""
        before = self.unknowns
        value = self.decode(data)
        return value if self.unknowns == before else _without_unknowns(value)

    def _decode_tagged(self, tag: str, payload: Json, frozen: bool) -> Any:
        if tag in READERS:
            return READERS[tag](payload)
        if tag not in ("tuple", "set", "frozenset", "dict"):
            raise ValueError(f"unknown tag {tag!r:.60}")
        items = [self.decode(item, frozen=frozen) for item in payload]
        if tag == "dict":
            return (FrozenDict if frozen else dict)(zip(items[::2], items[1::2], strict=True))
        if tag == "set":
            return FrozenSet(items) if frozen else set(items)
        return tuple(items) if tag == "tuple" else frozenset(items)


def encode_any(value: Any, path: str) -> Json:
    """As `Codec.encode`, for a value whose reader will know which classes to expect, though its writer does not."""
    return _encode(_AnyClassEncoder(NO_TYPES), value, path, 0, MAX_BYTES)


def _encode(encoder: "Encoder", value: Any, path: str, depth: int, limit: float) -> Json:
    try:
        return encoder.encode_within(value, depth, limit)
    except Unencodable as refusal:
        inner = "".join(reversed(refusal.path[-12:]))
        raise NotStorable(f"Cannot store {path}{inner}: {refusal}.") from None
    except Exception as error:  # from the value's own code, such as a property or a time zone, or from another thread
        raise NotStorable(f"Cannot store {path}: reading it raised {brief(error, 200)}.") from error


def find_unknown(value: Any) -> Unknown | None:
    """The first part of a decoded value that could not be rebuilt."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | int | float | None):
            continue
        if isinstance(item, Unknown):
            return item
        if isinstance(item, dict):
            pending += (*item, *item.values())
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
        elif can_take_apart(type(item)):
            pending += take_apart(item).values()
    return None


def _without_unknowns(value: Any) -> Any:
    if isinstance(value, Unknown):
        return _without_unknowns(value.plain())
    if type(value) is dict:
        return {_hashable(key): _without_unknowns(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_unknowns, value))
    if type(value) in (set, frozenset):
        return type(value)(map(_hashable, value))
    return value


def _hashable(value: Any) -> Any:
    if not isinstance(value, Unknown | tuple | frozenset):
        return value
    plain = _without_unknowns(value)
    try:
        hash(plain)
    except TypeError:
        return str(plain)
    return plain


class Unencodable(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[str] = []


class Encoder:
    def __init__(self, types: KnownTypes) -> None:
        self._types = types
        self._bytes_left: float = _SMALL_BYTES

    def encode_within(self, value: Any, depth: int, limit: float) -> Json:
        """Encode up to `limit` bytes. A large value's size is estimated first, to refuse a huge one at once."""
        if limit < math.inf:
            try:
                return self.encode(value, depth)
            except Unencodable:
                if self._bytes_left >= 0:
                    raise
            if estimate_size(value) > limit:
                raise Unencodable(TOO_LARGE)
        self._bytes_left = limit
        return self.encode(value, depth)

    def encode(self, value: Any, depth: int) -> Json:
        cls = type(value)
        if cls is str:
            self._bytes_left -= len(value)
            if self._bytes_left >= 0 and (value.isascii() or is_utf8(value)):
                return value
        elif (
            value is None
            or cls is bool
            or (cls is int and -_LARGEST <= value < _LARGEST)
            or (cls is float and math.isfinite(value))
        ):
            return value
        cls = kind_of(value)
        if cls in (list, dict, tuple, set, frozenset, bytes):
            self._bytes_left -= len(value) * (1 if cls is bytes else ITEM_BYTES)
        elif cls is int:
            self._bytes_left -= value.bit_length() >> 3
        if self._bytes_left < 0:
            raise Unencodable(TOO_LARGE)
        if depth >= MAX_DEPTH:
            raise Unencodable(f"it is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it")
        if cls is list:
            return self._items(value, depth)
        if cls is dict:
            return self._dict(value, depth)
        if cls is tuple:
            return {"$": "tuple", "v": self._items(value, depth)}
        if cls is set or cls is frozenset:
            return {"$": cls.__name__, "v": sorted(self._items(value, depth), key=dumps)}
        if cls in WRITERS:
            tag, write = WRITERS[cls]
            try:
                return {"$": tag, "v": write(value)}
            except ValueError as error:
                return self._unstorable(str(error))
        return self._instance(value, cls, depth)

    def _items(self, values: Iterable[Any], depth: int) -> list[Json]:
        items: list[Json] = []
        try:
            for value in values:
                items.append(self.encode(value, depth + 1))
        except Unencodable as refusal:
            refusal.path.append(f"[{len(items)}]")
            raise
        return items

    def _dict(self, value: dict[Any, Any], depth: int, step: str = "[{!r:.60}]") -> Json:
        key = None
        try:
            entries = {}
            for key, item in value.items():
                entries[key] = self.encode(item, depth + 1)
            if "$" not in entries and "@" not in entries and self._are_text(entries):
                return entries
            pairs: list[Json] = []
            for key, item in entries.items():
                pairs += (self.encode(key, depth + 1), item)
            return {"$": "dict", "v": pairs}
        except Unencodable as refusal:
            refusal.path.append(step.format(key))
            raise

    def _are_text(self, keys: Collection[Any]) -> bool:
        if not {str}.issuperset(map(type, keys)) or not is_utf8(joined := "".join(keys)):
            return False
        self._bytes_left -= len(joined)
        return True

    def _instance(self, value: Any, cls: type, depth: int) -> Json:
        if not self._accepts(cls):
            if cls.__name__ == "TextAccessor" and cls.__module__.startswith("langchain_core."):
                return self.encode(str(value), depth)  # a message's `.text`: a str that older code may also call
            if is_time_of_a_library(cls) and not can_take_apart(cls):
                try:
                    return self.encode(as_standard_time(value), depth)
                except ValueError as error:
                    return self._unstorable(str(error))
            return self._unstorable(_why_not(cls))
        name = value.name if cls is Unknown else self._name(cls)
        if name is None:
            return self._unstorable(
                f"the class {name_of(cls)} is not known here (or another class has its name). Name it in an "
                "annotation that module level can resolve, in a step's returns=, or in Runtime(types=[...])"
            )
        encoded = {"@": name}
        self._bytes_left -= len(name)
        for key, part in take_apart(value).items():
            encoded[key] = self._dict(part, depth, ".{}") if isinstance(part, dict) else self.encode(part, depth + 1)
        return encoded

    def _accepts(self, cls: type) -> bool:
        return can_take_apart(cls) and not has_hidden_content(cls)

    def _name(self, cls: type) -> str | None:
        return self._types.name(cls)

    def _unstorable(self, reason: str) -> Json:
        raise Unencodable(reason)


class _AnyClassEncoder(Encoder):
    def _name(self, cls: type) -> str:
        return name_of(cls)


def _why_not(cls: type) -> str:
    if has_hidden_content(cls):
        return f"a {cls.__name__} derives from a built-in type, whose content would be lost. Use a plain dataclass"
    if issubclass(cls, Secret | SecretStr | SecretBytes):
        return "it is a secret. Pass secrets through the Runtime's deps, which are never stored"
    if cls is CoroutineType:
        return "it is a coroutine. Put `await` before the call that made it"
    return (
        f"a {cls.__name__} would not come back as it is. Use plain data, a pydantic model or a dataclass, and pass "
        "live objects through the Runtime's deps"
    )


NO_TYPES = KnownTypes(())
