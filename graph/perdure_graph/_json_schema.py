"""Checks plain data against a JSON Schema, which may have been stored, or written by someone else."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any


def misfit(schema: Mapping[str, Any], value: Any, *, formats: bool = False) -> str | None:
    """What is wrong with the value, if anything."""
    import jsonschema
    import referencing

    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    checker = jsonschema.FormatChecker() if formats else None
    # An empty registry, so that a reference is never fetched.
    validator = _with_any_pattern(draft)(schema, format_checker=checker, registry=referencing.Registry())
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    except referencing.exceptions.Unresolvable as unresolvable:
        return f"the schema refers to {unresolvable.ref}, which is not in it"
    except jsonschema.exceptions.UnknownType as unknown:
        return f"the schema names the type {unknown.type!r}, which JSON does not have"
    except re.error as unreadable:
        return f"the schema has the pattern {unreadable.pattern!r}, which Python cannot read"
    if error is None:
        return None
    where = ".".join(map(str, error.absolute_path))
    return f"{where}{': ' if where else ''}{error.message:.300}"


@cache
def _with_any_pattern(draft: Any) -> Any:
    r"""JavaScript and pydantic have patterns that `re` lacks, such as `\p{L}`. Those are left to the schema's owner."""
    import jsonschema

    def pattern(*given: Any) -> Iterator[Any]:
        with suppress(re.error):
            yield from draft.VALIDATORS["pattern"](*given)

    return jsonschema.validators.extend(draft, {"pattern": pattern})  # type: ignore[no-untyped-call]
