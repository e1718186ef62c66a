"""Checks plain data against a JSON Schema, which may have been stored, or written by someone else."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache, partial
from typing import Any

from perdure_checkpoint.errors import did_you_mean

OTHER_KEYS = "x-other-keys"  # those that an object takes beside its `properties`

# With one of these, an object's keys may be listed in several places, so no one list is complete.
_COMPOSING = {"allOf", "if", "dependentSchemas", "dependencies", "patternProperties", "unevaluatedProperties"}
_ALTERNATIVES = {"anyOf", "oneOf", "$ref"}


def misfit(schema: Mapping[str, Any], value: Any) -> str | None:
    """What is wrong with the value, if anything."""
    return _misfit(_draft_of(schema), schema, value, None)


def misfit_of_answer(schema: Mapping[str, Any], value: Any, other_keys: Collection[str] = ()) -> str | None:
    """As `misfit`, for what a person typed. Formats are checked too, and so are keys.

    A key that an object's schema does not list would be dropped without a word. So it is refused, unless it is among
    `other_keys` or the schema has `additionalProperties`.
    """
    import jsonschema

    draft, formats = _draft_of(schema), jsonschema.FormatChecker()
    formats.checks("decimal", ArithmeticError)(_is_decimal)
    if not any(_is_composed(part) for part in objects_in(schema)):
        draft = _refusing_unlisted_keys(draft, frozenset(other_keys))
    return _misfit(draft, schema, value, formats)


@lru_cache(maxsize=64)  # making a validator's class takes a millisecond
def _refusing_unlisted_keys(draft: Any, other_keys: frozenset[str]) -> Any:
    import jsonschema

    closed = partial(_only_listed_keys, draft.VALIDATORS["properties"], other_keys)
    return jsonschema.validators.extend(draft, {"properties": closed})  # type: ignore[no-untyped-call]


def _is_decimal(text: object) -> bool:
    return not isinstance(text, str) or ("_" not in text and Decimal(text).is_finite())  # Python reads 1_0 as 10


def objects_in(data: Any) -> Iterator[Mapping[str, Any]]:
    """Each object in some JSON, at any depth."""
    if isinstance(data, Mapping):
        yield data
        data = list(data.values())
    for part in data if isinstance(data, list) else ():
        yield from objects_in(part)


def left_out(schema: Mapping[str, Any], value: Any) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """The path of each key that the schema lists and the value lacks, at any depth, with its default or None."""

    def forms(part: Any, followed: frozenset[str]) -> Iterator[Mapping[str, Any]]:
        if not isinstance(part, Mapping):
            return
        yield part
        if (name := str(part.get("$ref", "")).rpartition("/")[2]) and name not in followed:
            yield from forms((schema.get("$defs") or schema.get("definitions") or {}).get(name), followed | {name})
        for member in (*part.get("anyOf", ()), *part.get("oneOf", ()), *part.get("allOf", ())):
            yield from forms(member, followed)

    def walk(part: Any, data: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
        if isinstance(data, list):
            items = {"anyOf": [form.get("items") for form in forms(part, frozenset())]}
            for index, item in enumerate(data):
                yield from walk(items, item, (*path, index))
        elif isinstance(data, dict):
            objects = [
                form for form in forms(part, frozenset()) if form.get("type") == "object" or "properties" in form
            ]
            if len(objects) > 1:
                objects = [form for form in objects if not misfit({"$defs": schema.get("$defs", {}), **form}, data)]
            if len(objects) != 1:  # of several alternatives that fit, only the type can say which applies
                return
            listed = objects[0].get("properties") or {}
            for key in (key for key in listed if key not in data):
                yield (*path, key), listed[key].get("default") if isinstance(listed[key], Mapping) else None
            for key, item in data.items():
                yield from walk(listed.get(key, objects[0].get("additionalProperties")), item, (*path, key))

    return walk(schema, value, ())


def _misfit(draft: Any, schema: Mapping[str, Any], value: Any, formats: Any) -> str | None:
    import jsonschema
    import referencing

    # An empty registry, so that a reference is never fetched.
    validator = draft(schema, format_checker=formats, registry=referencing.Registry())
    try:
        errors = list(validator.iter_errors(value))
    except referencing.exceptions.Unresolvable as unresolvable:
        return f"the schema refers to {unresolvable.ref}, which is not in it"
    except jsonschema.exceptions.UnknownType as unknown:
        return f"the schema names the type {unknown.type!r}, which JSON does not have"
    except re.error as unreadable:
        return f"the schema has the pattern {unreadable.pattern!r}, which Python cannot read"
    # A misspelt key says more than the absence of the right one.
    error = next(_unknown_keys(errors), None) or jsonschema.exceptions.best_match(errors)
    if error is None:
        return None
    where = ".".join(map(str, error.absolute_path))
    return f"{where}{': ' if where else ''}{error.message:.300}"


def _unknown_keys(errors: list[Any]) -> Iterator[Any]:
    for error in errors:
        if error.validator == "properties":
            yield error
        elif len({inner.schema_path[0] for inner in error.context if inner.validator != "type" or inner.path}) == 1:
            yield from _unknown_keys(error.context)  # of the only alternative that has the value's type


def _is_composed(schema: Mapping[str, Any]) -> bool:
    return bool(schema.keys() & _COMPOSING or ("properties" in schema and schema.keys() & _ALTERNATIVES))


def _only_listed_keys(
    check: Any, other_keys: Collection[str], validator: Any, listed: Any, value: Any, schema: Any
) -> Iterator[Any]:
    import jsonschema

    if isinstance(value, dict) and not schema.get("additionalProperties") and schema.get("additionalProperties") != {}:
        for key in value:
            if key not in listed and key not in other_keys and key not in schema.get(OTHER_KEYS, ()):
                yield jsonschema.ValidationError(f"the key {key!r:.60} is unknown ({did_you_mean(key, listed)})")
    yield from check(validator, listed, value, schema)


def _draft_of(schema: Mapping[str, Any]) -> Any:
    import jsonschema

    return _with_lenient_keywords(jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator))


@cache
def _with_lenient_keywords(draft: Any) -> Any:
    import jsonschema

    def pattern(*given: Any) -> Iterator[Any]:
        r"""JavaScript and pydantic have patterns that `re` lacks, such as `\p{L}`. The real type checks those."""
        with suppress(re.error):
            yield from draft.VALIDATORS["pattern"](*given)

    def multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[Any]:
        if validator.is_type(value, "number") and not _is_multiple(value, step):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")

    keywords = {"pattern": pattern, "multipleOf": multiple_of}
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _is_multiple(value: float, step: float) -> bool:
    """Compares the decimal digits, since 19.99 / 0.01 is not whole in binary. A float gets a small tolerance."""
    if not step or (isinstance(value, float) and not math.isfinite(value)):
        return False
    times = (Fraction(str(value)) if isinstance(value, float) else Fraction(value)) / Fraction(str(step))
    return abs(times - round(times)) <= (1e-9 if isinstance(value, float) else 0)
