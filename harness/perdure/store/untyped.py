"""Reads encoded values with none of the user's classes, for filters, embeddings and plain JSON."""

import json
import math
from typing import Any, TypeAlias

from perdure_checkpoint.codec import MAX_DEPTH, Codec, Json, to_plain_json
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import escape_surrogates

from .arguments import shown

FieldPath: TypeAlias = str | tuple[str | int, ...]

MISSING = object()

_NO_CLASSES = Codec()


def untyped(data: Json) -> Any:
    """The value with each instance as a dict of its fields, and each enum member as its value."""
    return _NO_CLASSES.decode_plainly(data)


def steps_of(path: FieldPath) -> tuple[str, ...]:
    steps = path.split(".", MAX_DEPTH) if isinstance(path, str) else path
    if not isinstance(steps, tuple | list) or not all(isinstance(step, str) or type(step) is int for step in steps):
        raise InvalidInput(f"A field is named like 'address.city' or ('address', 'city'), not {shown(path)}.")
    if len(steps) > MAX_DEPTH:
        raise InvalidInput(f"The field {shown(path)} has over {MAX_DEPTH} steps, and no value is nested that deep.")
    return () if path == "" else tuple(map(_key_text, steps))


def field(data: Json, steps: tuple[str, ...]) -> Any:
    """One part of an encoded value, untyped, or `MISSING`. The rest is not decoded."""
    for step in steps:
        children = _children(data)
        if type(children) is list:
            children = {str(index): child for index, child in enumerate(children)}
        if type(children) is not dict or step not in children:
            return MISSING
        data = children[step]
    return untyped(data)


def as_json(value: Any) -> Json:
    """An untyped value as JSON that any program can write and read."""
    if isinstance(value, str):
        return escape_surrogates(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=json.dumps)
    if isinstance(value, dict):
        entries = {_key_text(key): as_json(item) for key, item in value.items()}
        # Keys such as 1 and "1" look alike in JSON, and neither entry may be hidden.
        return entries if len(entries) == len(value) else as_json(list(value.items()))
    return to_plain_json(value)


def _children(data: Json) -> Json:
    """The list or dict of a container's parts, which are still encoded."""
    if type(data) is not dict:
        return data
    if "@" in data:
        content = _children(data["v"])
        if type(content) is not dict:
            return content
        return content | _children(data.get("d", {})) | _children(data.get("x", {}))
    if data.get("$") == "dict":
        return {_key_text(untyped(key)): item for key, item in zip(data["v"][::2], data["v"][1::2], strict=True)}
    if "$" in data:
        return data["v"] if data["$"] == "tuple" else None
    return data


def _key_text(key: Any) -> str:
    plain = as_json(key)
    return plain if isinstance(plain, str) else json.dumps(plain)
