"""Reads the JSON that a model wrote, with the slips that leave no doubt about its meaning.

What a validator would drop or take for something else goes back to the model: a key that is repeated or unknown,
`true` for a number, "nan", or digits for a date.
"""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, Self, TypeAlias, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_graph.errors import explain, summary
from perdure_graph.redaction import scrubbed

from .descriptions import SchemaWithoutTitles

Place: TypeAlias = tuple[str | int, ...]
T = TypeVar("T")

_OPENING_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*(?:[A-Za-z]\w*)?")
_TYPE_NAMES: dict[type, str] = {dict: "object", list: "array", str: "string"}
_DECIMAL = "python-decimal"
_TIME_FORMATS = ("date-time", "date", "time")
# With one of these, an object may take keys that its `properties` do not list.
_OTHER_KEYS = {
    "patternProperties",
    "unevaluatedProperties",
    "dependentSchemas",
    "if",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
}


class _Fraction(float):
    """A number that remembers its digits, since only its schema can say whether a float will do for it."""

    exact: Decimal

    def __new__(cls, digits: str) -> Self:
        number = super().__new__(cls, digits)
        if not math.isfinite(number):
            raise ValueError(f"the number {digits:.40} is too large")
        number.exact = Decimal(digits)
        return number


def without_fence(text: str) -> str:
    """The text inside a Markdown fence, which may be left unclosed. Other text is only trimmed."""
    text = text.removeprefix("\ufeff").strip()
    fence = _OPENING_FENCE.match(text)
    return text[fence.end() :].rstrip(fence[1][0]) if fence else text


def parse_arguments(text: str) -> dict[str, Any]:
    """A call's arguments. Some models write `null` for none, and some encode the whole object twice.

    Its fractions keep their digits for a check. `with_plain_numbers` gives a form that can be stored.
    """
    try:
        arguments = _loads(without_fence(text) or "{}")
    except ValueError as error:
        raise InvalidInput(f"The arguments are not valid JSON: {error}.") from error
    if isinstance(arguments, str):
        arguments = _decoded(arguments, {"type": "object"}, {})
    if not isinstance(arguments, dict | None):
        raise InvalidInput(f"The arguments must be a JSON object, not {text:.60}.")
    return arguments or {}


def with_plain_numbers(value: T) -> T:
    copied: T = json.loads(json.dumps(value))
    return copied


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r:.60} more than once")
    return found


_DECODER = json.JSONDecoder(parse_float=_Fraction, object_pairs_hook=_unique)


def _loads(text: str) -> Any:
    from_json(text, allow_inf_nan=False)  # which is the stricter: it refuses lone surrogates and deep nesting too
    try:
        return _DECODER.decode(text)
    except ArithmeticError:
        raise ValueError("a number's exponent is out of range") from None


class TypedReader:
    """Makes a value of a Python type from what a model wrote. `schema` is the one that the model was shown.

    With `allows_remarks`, an unknown key is passed over in an object that has all of its fields, where it cannot be a
    misspelling.
    """

    def __init__(self, adapter: TypeAdapter[Any], schema: Mapping[str, Any], *, allows_remarks: bool = False) -> None:
        self._adapter, self._schema, self._allows_remarks = adapter, schema, allows_remarks

    def read_text(self, text: str) -> Any:
        try:
            value = _loads(without_fence(text))
        except ValueError as error:
            raise InvalidInput(f"Invalid JSON: {error}") from error
        return self.read(value)

    def read(self, value: Any) -> Any:
        return validated(value, self._schema, self._validate)

    @functools.cached_property
    def _marked_schema(self) -> dict[str, Any]:
        return self._adapter.json_schema(schema_generator=_MarkedSchema)

    def _validate(self, value: Any) -> Any:
        reading = Reading(self._marked_schema, value, allows_remarks=self._allows_remarks)
        text = json.dumps(reading.value)  # a strict type takes its JSON form only as JSON
        result = self._adapter.validate_json(text)
        if reading.unknown_keys:  # only pydantic knows whether an alias or a validator takes them
            try:
                self._adapter.validate_json(text, extra="forbid")
            except ValidationError as error:
                extra = [each["loc"] for each in error.errors() if each["type"].startswith(("extra_", "unexpected_"))]
                for place, complaint in reading.unknown_keys.items():
                    if any(where[-1] == place[-1] and _is_within(place, where) for where in extra):
                        raise InvalidInput(complaint) from None
        return result


class _MarkedSchema(SchemaWithoutTitles):
    """Tells a Decimal from a number or text, and leaves a single value to any validator that reads it first."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "number", "format": _DECIMAL}

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        return self._unless_single(super().function_before_schema(schema))

    def function_wrap_schema(self, schema: Any) -> dict[str, Any]:
        return self._unless_single(super().function_wrap_schema(schema))

    def _unless_single(self, described: dict[str, Any]) -> dict[str, Any]:
        has_parts = described.keys() & {"properties", "items", "additionalProperties", "$ref"}
        return described if has_parts else {}


class Reading:
    """A value beside its schema. `InvalidInput` if a validator would take a part of it for something else.

    `value` is plain JSON, with text for a decimal whose digits a float would lose. `unknown_keys` has a complaint for
    each key that its object's schema does not list.
    """

    def __init__(self, schema: Mapping[str, Any], value: Any, *, allows_remarks: bool = False) -> None:
        self._root, self._allows_remarks = schema, allows_remarks
        self.unknown_keys: dict[Place, str] = {}
        self.value = self._read(value, schema, ())

    def _read(self, value: Any, schema: Any, place: Place) -> Any:
        forms = list(_forms(schema, self._root, set()))
        if not isinstance(value, dict | list):
            return _single_value(value, forms, place)
        forms = [form for form in forms if _takes(form, value)]
        if isinstance(value, list):
            return [self._read(item, _schemas_at(forms, at), (*place, at)) for at, item in enumerate(value)]
        if forms and all(map(_lists_its_keys, forms)):
            listed = [key for form in forms for key in _keys_of(form)]
            for key in value if not (self._allows_remarks and value.keys() >= set(listed)) else ():
                if key not in listed:
                    complaint = f"the key {key!r:.60} is unknown ({did_you_mean(key, listed)})"
                    self.unknown_keys[*place, key] = _at(place, complaint)
        return {key: self._read(item, _schemas_at(forms, key), (*place, key)) for key, item in value.items()}


def _single_value(value: Any, forms: list[Mapping[str, Any]], place: Place) -> Any:
    types = {name for form in forms for name in _types_of(form)} - {"null"}
    is_numeric = bool(types) and types <= {"integer", "number"}
    if isinstance(value, bool):
        if types & {"integer", "number"} and not types & {"boolean", None}:
            raise InvalidInput(_at(place, f"{json.dumps(value)} is not a number"))
    elif isinstance(value, str | int | float):
        if is_numeric and isinstance(value, str) and _is_not_finite(value):
            raise InvalidInput(_at(place, f"{value!r:.40} is not a finite number"))
        if is_numeric and isinstance(value, str) and "_" in value:  # which Python would pass over
            raise InvalidInput(_at(place, f"{value!r:.40} is not a number"))
        formats = {str(form.get("format")) for form in forms if form.get("type") != "null"}
        if formats and formats <= set(_TIME_FORMATS) and not is_numeric and re.fullmatch(r"[-+]?[\d.]+", str(value)):
            raise InvalidInput(_at(place, f"{value!r:.40} is not a {min(formats)} like those in 2026-01-31T09:30:00Z"))
    if not isinstance(value, _Fraction):
        return value
    number, exact = float(value), value.exact
    if is_numeric and {form.get("format") for form in forms if form.get("type") == "number"} == {_DECIMAL}:
        return number if str(exact) == repr(number) else str(exact)
    if exact in (Decimal(repr(number)), Decimal(f"{number:.17g}")) and abs(number) < 2**53:  # as programs write floats
        return number
    if types == {"integer"} and exact == exact.to_integral_value():
        return int(exact)
    # A server that uses pydantic describes a Decimal as a number or text.
    return str(exact) if types == {"number", "string"} and exact != Decimal(repr(number)) else number


def _is_not_finite(text: str) -> bool:
    with suppress(ValueError):
        return not math.isfinite(float(text))
    return False


def _lists_its_keys(form: Mapping[str, Any]) -> bool:
    """JSON Schema allows other keys unless it says otherwise, but most schemas are silent and their tools drop them."""
    is_closed = form.get("additionalProperties", False) is False and _OTHER_KEYS.isdisjoint(form)
    return is_closed and isinstance(form.get("properties"), Mapping) and bool(form["properties"])


def _keys_of(form: Mapping[str, Any]) -> list[str]:
    required = form.get("required")
    return list(dict.fromkeys([*form["properties"], *(required if isinstance(required, list) else ())]))


def _is_within(place: Place, location: Place) -> bool:
    """Pydantic's location of an error also names each member of a union on the way."""
    steps = iter(location)
    return all(step in steps for step in place)


def _at(place: Place, complaint: str) -> str:
    return f"{'.'.join(map(str, place))}: {complaint}" if place else complaint


def validated(value: Any, schema: Mapping[str, Any], validate: Callable[[Any], T]) -> T:
    """`validate(value)`, or `InvalidInput` with what to tell the model, whatever a user's validator raised.

    A value that does not pass as it is gets a second try, with any object or list that was sent as JSON text decoded.
    """
    try:
        try:
            return validate(value)
        except Exception:
            if (mended := _decoded(value, schema, schema)) == value:
                raise
        return validate(mended)
    except InvalidInput:
        raise
    except ValidationError as error:
        raise InvalidInput(explain(error)) from error
    except Exception as error:
        raise InvalidInput(f"a validator raised {scrubbed(summary(error))}") from error


def _decoded(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """The value, with text decoded wherever the schema wants an object or a list and would take no text."""
    if type(value) not in _TYPE_NAMES:
        return value
    forms = list(_forms(schema, root, set()))
    if isinstance(value, str):
        if any(_takes(form, value) for form in forms):
            return value
        try:
            inner = _loads(value)
        except ValueError:
            return value
        if not (isinstance(inner, dict | list) and any(_takes(form, inner) for form in forms)):
            return value
        value = inner
    forms = [form for form in forms if _takes(form, value)]

    def part(key: str | int) -> Any:
        return _decoded(value[key], _schemas_at(forms, key), root)

    return {key: part(key) for key in value} if isinstance(value, dict) else list(map(part, range(len(value))))


def _forms(schema: Any, root: Mapping[str, Any], followed: set[str]) -> Iterator[Mapping[str, Any]]:
    """The alternatives that a schema allows, with references followed."""
    if not isinstance(schema, Mapping):
        yield from [] if schema is False else [{}]
    elif "type" in schema or "properties" in schema:
        yield schema
    elif isinstance(reference := schema.get("$ref"), str):
        if reference not in followed:
            yield from _forms(referred_to(reference, root), root, followed | {reference})
    elif isinstance(members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list):
        for member in members:
            yield from _forms(member, root, followed)
    else:
        yield schema


def referred_to(reference: str, root: Mapping[str, Any]) -> Any:
    """The part of a schema that a reference such as `#/$defs/Slot` names, or None."""
    import referencing.exceptions

    resolver = referencing.Registry().resolver_with_root(referencing.Resource.opaque(root))
    with suppress(referencing.exceptions.Unresolvable, TypeError, ValueError):
        return resolver.lookup(reference).contents
    return None


def _takes(form: Mapping[str, Any], value: Any) -> bool:
    return not {None, _TYPE_NAMES[type(value)]}.isdisjoint(_types_of(form))


def _types_of(form: Mapping[str, Any]) -> list[str | None]:
    """None stands for any type."""
    wanted = form.get("type")
    return [name if isinstance(name, str) else None for name in (wanted if isinstance(wanted, list) else [wanted])]


def _schemas_at(forms: list[Mapping[str, Any]], key: str | int) -> dict[str, Any]:
    schemas = {id(each := _schema_at(form, key)): each for form in forms}  # once each, or they would multiply
    return {"anyOf": list(schemas.values())}


def _schema_at(form: Mapping[str, Any], key: str | int) -> Any:
    if isinstance(key, str):
        listed = form.get("properties")
        return listed[key] if isinstance(listed, Mapping) and key in listed else form.get("additionalProperties")
    leading = form.get("prefixItems") or form.get("items")  # until draft 2020-12, `items` could be a list
    return leading[key] if isinstance(leading, list) and key < len(leading) else form.get("items")
