"""The `where` of a search.

Filters run here and not in SQL, which would round a Decimal and compare times in different zones as text. So they also
mean the same on every database, and no part of one ever reaches a query.
"""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

from pydantic_core import SchemaValidator, core_schema

from perdure_checkpoint.codec import encode_any
from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_checkpoint.storage import ItemRow

from .arguments import shown
from .items import data_of
from .untyped import MISSING, as_json, field, steps_of, untyped

# The keys are field paths. A Mapping is invariant in its keys, so naming them would turn away a dict[str, Any].
Where: TypeAlias = Mapping[Any, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_COLLECTIONS = (list, tuple, set, frozenset)
_JSON = (str, int, float, bool, type(None), dict, *_COLLECTIONS)


def matcher(where: Where | None) -> Callable[[ItemRow], bool]:
    """A test of whether an item meets every condition. A malformed filter is refused here, before any is read."""
    if where is not None and not isinstance(where, Mapping):
        raise InvalidInput(f"where maps fields to conditions, like {{'total': {{'$gt': 5}}}}, not {shown(where)}.")
    conditions = [
        (steps_of(path), *_condition(path, name, operand))
        for path, wanted in (where or {}).items()
        for name, operand in _operators(wanted).items()
    ]

    def matches(row: ItemRow) -> bool:
        data = data_of(row)
        return all(test(field(data, steps), operand) for steps, test, operand in conditions)

    return matches if conditions else lambda row: True


def _operators(wanted: Any) -> Mapping[Any, Any]:
    named = isinstance(wanted, Mapping) and any(isinstance(key, str) and key.startswith("$") for key in wanted)
    return wanted if named else {"$eq": wanted}


def _condition(path: Any, name: str, operand: Any) -> tuple[Callable[[Any, Any], bool], Any]:
    about = f"the filter on {shown(path)}"
    if name not in _TESTS:
        raise InvalidInput(
            f"There is no operator {shown(name)}, in {about}. {did_you_mean(name, _TESTS)} "
            "To match a dict that has such keys, put it under '$eq'."
        )
    if name == "$in":
        if not isinstance(operand, _COLLECTIONS):
            raise InvalidInput(f"$in takes a list of choices, not {shown(operand)}, in {about}.")
        operand = list(operand)
    operand = untyped(encode_any(operand, about))
    if name == "$exists" and not isinstance(operand, bool):
        raise InvalidInput(f"$exists takes True or False, not {shown(operand)}, in {about}.")
    if name in _ORDERINGS and (operand is None or isinstance(operand, bool | dict) or type(operand) in _COLLECTIONS):
        raise InvalidInput(f"{name} takes a number, a time or text, not {shown(operand)}, in {about}.")
    return _TESTS[name], operand


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return _compare(operator.eq, a, b)


def _compare(comparison: Callable[[Any, Any], Any], a: Any, b: Any) -> bool:
    """Values of different kinds are neither equal nor ordered."""
    if a is MISSING or isinstance(a, bool) != isinstance(b, bool):
        return False
    try:
        return bool(comparison(*_comparable(a, b)))
    except (TypeError, ArithmeticError):  # the latter is Decimal's objection to ordering a NaN
        return False


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """Two values in the forms in which people would compare them."""
    if type(a) is str and type(b) not in _JSON:
        a, b = _with_text(a, b)
    elif type(b) is str and type(a) not in _JSON:
        b, a = _with_text(b, a)
    kinds = {type(a), type(b)}
    if kinds == {float, Decimal}:
        return Decimal(str(a)), Decimal(str(b))  # 19.99 means 19.99, and not the binary fraction nearest to it
    if kinds == {date, datetime}:
        return a.toordinal(), b.toordinal()
    if kinds in ({datetime}, {time}) and (a.tzinfo is None) != (b.tzinfo is None):
        raise InvalidInput(
            f"A filter cannot compare {a} with {b}, since only one has a time zone. "
            "Give the filter a time with a zone if the stored ones have one, and without if not."
        )
    if kinds == {datetime} and a.tzinfo:
        return a - _EPOCH, b - _EPOCH  # Python compares wall clocks within a zone, which is wrong when they go back
    return a, b


def _with_text(text: str, typed: Any) -> tuple[Any, Any]:
    """Text beside a value that JSON lacks stands for such a value, since a command line can give nothing else."""
    if type(typed) not in _PARSERS:
        return text, as_json(typed)
    for parse in _PARSERS[type(typed)]:
        with suppress(ValueError, ArithmeticError):
            return parse(text), typed
    return text, typed


_DATES = (date.fromisoformat, datetime.fromisoformat)
_PARSERS: dict[type, tuple[Callable[[str], Any], ...]] = {
    Decimal: (Decimal,),
    date: _DATES,
    datetime: _DATES,
    time: (time.fromisoformat,),
    timedelta: (SchemaValidator(core_schema.timedelta_schema()).validate_python,),
}
_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": _equal,
    "$ne": lambda value, other: not _equal(value, other),
    **{name: partial(_compare, comparison) for name, comparison in _ORDERINGS.items()},
    "$in": lambda value, choices: any(_equal(value, choice) for choice in choices),
    "$contains": lambda value, wanted: isinstance(value, _COLLECTIONS) and any(_equal(item, wanted) for item in value),
    "$exists": lambda value, wanted: (value is not MISSING) == wanted,
}
