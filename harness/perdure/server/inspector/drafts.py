"""A form as it comes back to the person who filled it in: what they typed, and what is wrong with each field."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from perdure_checkpoint.errors import InvalidInput, PerdureError
from perdure_graph.state import misfit_of_answer, objects_in

from ..core import Problem, problem_of
from .fields import MISSING, Field, Typed
from .forms import EXAMPLES

REFUSALS = (PerdureError, Problem)  # after any of these, a form is shown again as it was typed

_TYPES = {"integer": "a whole number", "number": "a number", "array": "a JSON list", "object": "a JSON object"}
_RULES = {
    "minimum": "must be at least {}",
    "exclusiveMinimum": "must be more than {}",
    "maximum": "must be at most {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be a multiple of {}",
    "minLength": "is too short: the fewest characters allowed is {}",
    "maxLength": "is too long: the most characters allowed is {}",
    "minItems": "has too few items: the fewest allowed is {}",
    "maxItems": "has too many items: the most allowed is {}",
    "uniqueItems": "has the same item twice",
    "format": "is not a valid {}",
    "pattern": "must match the pattern {}",
}


class Draft(NamedTuple):
    """`errors` go beside the fields that they name, and `complaint` above the form's buttons."""

    typed: Typed = {}
    errors: Mapping[str, str] = {}
    complaint: str = ""
    status: int = 200


def refused(typed: Typed, error: Exception, *fields: Field) -> Draft:
    """Explain a refusal by all that is wrong in these fields, since the error itself may name only the first.

    The fields' schemas are consulted only now. The real types decide, and may take more than their schemas say.
    """
    problem, errors = problem_of(error), {}
    for field, path in (each for root in fields for each in root.walk(typed)):
        if found := _own_error(field, typed) or _finding(field, path, problem.message):
            errors[field.name] = found
    reasons = [] if errors and problem.code == "invalid_input" else [problem.message]
    return Draft(typed, errors, " ".join([*reasons, *errors.values()]), problem.status)


def _own_error(field: Field, typed: Typed) -> str | None:
    if field.kind == "group" or (field.original is not MISSING and field.is_untouched(typed)):
        return None
    if field.kind == "list":  # whose rows have errors of their own
        rows = field.parts(typed)
        return _broken_rule(field, list(range(len(rows)))) if rows or field.must_be_filled else None
    try:
        value = field.read(typed)
    except InvalidInput as error:
        return str(error)
    shown_keys = {key for part in objects_in(field.original) for key in part}
    if value is MISSING or not (why := misfit_of_answer(field.schema, value, shown_keys)):
        return None
    if (wanted := field.rules.get("type")) in _TYPES and misfit_of_answer({"type": wanted}, value):
        return f"{field.label} must be {_TYPES[wanted]}."
    if field.or_number and isinstance(value, str):
        return f"{field.label} takes a number, like 1200 or 12.5, not {value!r:.40}."
    return _broken_rule(field, value) or f"{field.label}: {why}."


def _broken_rule(field: Field, value: Any) -> str | None:
    for keyword, words in _RULES.items():
        if keyword in field.rules and misfit_of_answer({keyword: (limit := field.rules[keyword])}, value):
            example = f", like {EXAMPLES[limit]}" if keyword == "format" and limit in EXAMPLES else ""
            return f"{field.label} {words.format(limit)}{example}."
    return None


def _finding(field: Field, path: str, reason: str) -> str | None:
    """What a validator said about the field. It may have run in another process, so only its words are at hand."""
    pattern = rf"(?:^|[:;] ){re.escape(path)}: (?:Value error, |Assertion failed, )?(.+?)"
    if not path or not (found := re.search(rf"{pattern}(?: \(got |; |\. It is still open|\.?$)", reason, re.DOTALL)):
        return None
    if found[1] == "Field required":
        return f"{field.label} needs a value."
    words = found[1].rstrip(".")
    return f"{field.label}{words.removeprefix('Input') if words.startswith('Input should') else f': {words}'}."
