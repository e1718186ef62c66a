"""Reads the JSON that a model wrote, with the slips that leave no doubt about its meaning."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.errors import explain, summary
from perdure_graph.redaction import scrubbed

T = TypeVar("T")

_OPENING_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*(?:[A-Za-z]\w*)?")
_TYPE_NAMES: dict[type, str] = {dict: "object", list: "array", str: "string"}


def without_fence(text: str) -> str:
    """The text inside a Markdown fence, which may be left unclosed. Other text is only trimmed."""
    text = text.removeprefix("\ufeff").strip()
    fence = _OPENING_FENCE.match(text)
    return text[fence.end() :].rstrip(fence[1][0]) if fence else text


def parse_arguments(text: str) -> dict[str, Any]:
    """A call's arguments. Some models write `null` for none, and some encode the whole object twice."""
    try:
        arguments = from_json(without_fence(text) or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInput(f"The arguments are not valid JSON: {error}.") from error
    if isinstance(arguments, str):
        arguments = _decoded(arguments, {"type": "object"}, {})
    if not isinstance(arguments, dict | None):
        raise InvalidInput(f"The arguments must be a JSON object, not {text:.60}.")
    return arguments or {}


def validated(text: str, schema: Mapping[str, Any], validate: Callable[[str], T]) -> T:
    """`validate(text)`, or `InvalidInput` with what to tell the model, whatever a user's validator raised.

    Text that does not pass as it is gets a second try, with any object or list that was sent as JSON text decoded.
    """
    try:
        try:
            return validate(text)
        except Exception:
            if (mended := _decoded_text(text, schema)) is None:
                raise
        return validate(mended)
    except InvalidInput:
        raise
    except ValidationError as error:
        raise InvalidInput(explain(error)) from error
    except Exception as error:
        raise InvalidInput(f"a validator raised {scrubbed(summary(error))}") from error


def _decoded_text(text: str, schema: Mapping[str, Any]) -> str | None:
    with suppress(ValueError, RecursionError):
        if (mended := _decoded(given := from_json(text), schema, schema)) != given:
            return json.dumps(mended)
    return None


def _decoded(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """The value, with text decoded wherever the schema wants an object or a list and would take no text."""
    if type(value) not in _TYPE_NAMES:
        return value
    forms = list(_forms(schema, root, set()))
    if isinstance(value, str):
        if any(_takes(form, value) for form in forms):
            return value
        try:
            inner = from_json(value, allow_inf_nan=False)
        except ValueError:
            return value
        if not (isinstance(inner, dict | list) and any(_takes(form, inner) for form in forms)):
            return value
        value = inner
    forms = [form for form in forms if _takes(form, value)]

    def part(key: str | int) -> Any:
        schemas = {id(each := _schema_at(form, key)): each for form in forms}  # once each, or they would multiply
        return _decoded(value[key], {"anyOf": list(schemas.values())}, root)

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
    wanted = form.get("type")
    return wanted is None or _TYPE_NAMES[type(value)] in (wanted if isinstance(wanted, list) else [wanted])


def _schema_at(form: Mapping[str, Any], key: str | int) -> Any:
    if isinstance(key, str):
        listed = form.get("properties")
        return listed[key] if isinstance(listed, Mapping) and key in listed else form.get("additionalProperties")
    leading = form.get("prefixItems") or form.get("items")  # until draft 2020-12, `items` could be a list
    return leading[key] if isinstance(leading, list) and key < len(leading) else form.get("items")
