"""Reads JSON so that nothing in it is lost: neither a decimal's digits nor one of two values for a key."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn, TypeAlias

from ...display import JSON_TYPES

Schema: TypeAlias = Mapping[str, Any]


class _Form(NamedTuple):
    """One alternative of a JSON Schema, and the definitions that its references name."""

    schema: Schema
    definitions: Schema


def loads(text: str, schema: Callable[[], Schema] = dict) -> Any:
    """The value, or `ValueError`. A fraction is a `Decimal` where the schema takes one, and otherwise a float.

    Where the schema is silent, a number that no float can hold stays a `Decimal`. `schema` is called only if a float
    would be written with other digits, since making one takes time.
    """
    undecided = []

    def fraction(digits: str) -> float | Decimal:
        if repr(number := float(digits)) == digits:
            return number
        undecided.append(digits)
        return Decimal(digits)

    value = json.loads(text, parse_float=fraction, parse_constant=_refuse_constant, object_pairs_hook=_object)
    return _decided(value, list(_forms(schema(), {}))) if undecided else value


def types_in(schema: Schema) -> set[str]:
    """The JSON types that a schema allows. It is empty if the schema does not say."""
    return _types(list(_forms(schema, {})))


def _decided(value: Any, forms: list[_Form]) -> Any:
    if isinstance(value, dict):
        return {key: _decided(item, _inside(forms, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_decided(item, _inside(forms, index)) for index, item in enumerate(value)]
    if not isinstance(value, Decimal):
        return value
    number = float(value)
    if types := _types(forms) & {"number", "integer", "string"}:
        # pydantic describes a Decimal as a number or a string.
        return value if types == {"number", "string"} else number
    # Programs write a float with its shortest digits, or with 17.
    return number if value in (Decimal(repr(number)), Decimal(f"{number:.17g}")) else value


def _inside(forms: list[_Form], place: str | int) -> list[_Form]:
    """The forms of what is under a key or at an index."""
    inner: list[_Form] = []
    for schema, definitions in forms:
        if isinstance(place, str):
            part = schema.get("properties", {}).get(place, schema.get("additionalProperties"))
        else:
            listed = schema.get("prefixItems", ())
            part = listed[place] if place < len(listed) else schema.get("items")
        inner += _forms(part, definitions)
    return inner


def _forms(schema: object, definitions: Schema, followed: frozenset[str] = frozenset()) -> Iterator[_Form]:
    if not isinstance(schema, Mapping):
        return
    definitions = schema.get("$defs", definitions)
    yield _Form(schema, definitions)
    if (name := schema.get("$ref", "").rpartition("/")[2]) and name not in followed:
        yield from _forms(definitions.get(name), definitions, followed | {name})
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _forms(option, definitions, followed)


def _types(forms: list[_Form]) -> set[str]:
    types: set[str] = set()
    for schema, _ in forms:
        declared = schema.get("type", ())
        types.update([declared] if isinstance(declared, str) else declared)
        types.update(JSON_TYPES.get(type(value), "null") for value in schema.get("enum", ()))
    return types


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r:.60} more than once")
    return found


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")
