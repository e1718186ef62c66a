"""Canonical bytes for a call's arguments. A replayed call finds its own record by their hash."""

import json
from collections import deque
from collections.abc import Callable
from datetime import datetime, time
from typing import Any

from .bounds import MAX_BYTES
from .objects import can_take_apart
from .scalars import is_standard_zone, is_time_of_a_library
from .values import NO_TYPES, Encoder, Json, Unencodable, dumps

# These and their subclasses cannot be stored, but as arguments they count by their content.
_AS_PLAIN: dict[type, Callable[[Any], Any]] = {
    **{cls: cls for cls in (list, tuple, set, frozenset)},
    dict: lambda value: dict(dict.items(value)),
    deque: list,
    range: lambda value: (value.start, value.stop, value.step),
    bytes: bytes.__bytes__,
    bytearray: bytes,
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}


def canonical_bytes(value: Any) -> bytes:
    """Canonical bytes for as much of a value as could be stored, to tell one call's arguments from another's."""
    try:
        data = _CanonicalEncoder(NO_TYPES).encode_within(value, 0, MAX_BYTES)
    except Unencodable:
        return b"?"
    try:
        return dumps(data)
    except ValueError:  # this form nests deeper than its value, and can be too deep for pydantic
        return json.dumps(data, ensure_ascii=False, separators=(",", ":"), default=bytes.decode).encode()


class _CanonicalEncoder(Encoder):
    """Ignores what does not make two values differ: the order of keys, a class's module, and live objects.

    Hashes of its bytes are stored, so they must never change, with Perdure or with Python or pydantic.
    """

    def encode(self, value: Any, depth: int) -> Json:
        if type(value) is float:  # which pydantic writes as 1e16 or as 1e+16, by version
            return {"$": "float", "v": repr(value)}
        if type(value) in (datetime, time) and not is_standard_zone(value.tzinfo):
            return "?"  # format 1 could not store such a time, and so stored hashes have it as a live object
        return Encoder.encode(self, value, depth)

    def _dict(self, value: dict[Any, Any], depth: int, step: str = "") -> Json:
        pairs = [(dumps(self.encode(key, depth + 1)), self.encode(item, depth + 1)) for key, item in value.items()]
        return {"v": [part for pair in sorted(pairs, key=lambda pair: pair[0]) for part in pair]}

    def _instance(self, value: Any, cls: type, depth: int) -> Json:
        if not can_take_apart(cls) and (plain := next(filter(None, map(_AS_PLAIN.get, cls.__mro__)), None)):
            return self.encode(plain(value), depth)
        if is_time_of_a_library(cls) and not can_take_apart(cls):
            return "?"  # as with another library's zone
        return super()._instance(value, cls, depth)

    def _accepts(self, cls: type) -> bool:
        return can_take_apart(cls)

    def _name(self, cls: type) -> str:
        return cls.__name__.partition("[")[0]  # pydantic words a generic model's parameters as it likes

    def _unstorable(self, reason: str) -> Json:
        return "?"
