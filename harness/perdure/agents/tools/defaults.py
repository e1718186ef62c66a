"""What a call leaves out, so that whoever approves it sees all that will run."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.state import left_out, objects_in

from .model_json import Place

Values = dict[str, Any]
Check = Callable[[Mapping[str, Any]], Values]

_NOT_THERE = (LookupError, AttributeError, TypeError, ValueError)


class Default(NamedTuple):
    place: Place
    value: Any  # as JSON
    is_made: bool = True  # by a factory, which may make another each time that the arguments are checked


def defaults_in(form: Mapping[str, Any], shown: Any, values: Mapping[str, Any]) -> Iterator[Default]:
    """What the checked `values` have for each key that `shown` lacks."""
    for place, listed in left_out(form, shown):
        try:
            holder = reduce(_part, place[:-1], values)
            if isinstance(holder, BaseModel) and _name(holder, place[-1]) in holder.model_fields_set:
                continue  # it was given under another of its aliases
            value = to_jsonable_python(_part(holder, place[-1]), inf_nan_mode="strings")
        except _NOT_THERE:  # it has none, or none that JSON can carry
            value = listed
        if value is not None:
            yield Default(place, value, listed is None and value not in ([], {}))


def _part(holder: Any, step: Any) -> Any:
    return holder[step] if isinstance(holder, Mapping | list | tuple) else getattr(holder, _name(holder, step))


def _name(holder: Any, key: Any) -> str:
    for name, field in getattr(type(holder), "__pydantic_fields__", {}).items():
        if key in getattr(field.validation_alias, "choices", [field.validation_alias]):
            return str(name)
    return str(key)


def repeatable(made: list[Default], arguments: Mapping[str, Any], values: Values, check: Check) -> list[Default]:
    """Those of `made` that, written out, give their values again. A secret, for one, does not."""
    try:
        again = check(_filled(arguments, made))
    except InvalidInput:  # the JSON of one of them is no valid input, which says nothing about the others
        return [each for each in made if len(made) > 1 and repeatable([each], arguments, values, check)]
    return [each for each in made if _is_same_at(each.place, again, values)]


def _is_same_at(place: Place, one: Values, other: Values) -> bool:
    with suppress(*_NOT_THERE):
        return bool(reduce(_part, place, one) == reduce(_part, place, other))
    return False


def values_with(
    made: list[Default], now: list[Default], arguments: Mapping[str, Any], values: Values, check: Check
) -> Values:
    """The values with what was `made` for the approver, should the factories have made something else by `now`."""
    return values if all(each in now for each in made) else check(_filled(arguments, made))


def _filled(arguments: Mapping[str, Any], defaults: list[Default]) -> dict[str, Any]:
    """The arguments with these defaults written out. Only what holds one is copied."""

    def put(holder: Any, place: Place, value: Any) -> Any:
        holder = list(holder) if isinstance(holder, tuple) else copy.copy(holder)
        holder[place[0]] = put(holder[place[0]], place[1:], value) if place[1:] else value
        return holder

    result = dict(arguments)
    for default in defaults:
        result = put(result, default.place, default.value)
    return result


def with_keys_of(shown: Any, by_alias: dict[str, Any], by_name: Mapping[str, Any]) -> dict[str, Any]:
    """The schema `by_alias`, with a field listed under its name where the call gave it so. A form then has it once."""
    form, given = copy.deepcopy(by_alias), list(objects_in(shown))
    for title, model in form.get("$defs", {}).items():
        fields, names = model.get("properties", {}), by_name.get("$defs", {}).get(title, {}).get("properties", {})
        if len(fields) != len(names) or model.get("additionalProperties"):  # there, the name may be an extra key
            continue
        used = {key for each in given if each.keys() <= {*fields, *names} for key in each}
        keys = {
            alias: name if name in used and name not in fields and alias not in used else alias
            for alias, name in zip(fields, names, strict=True)
        }
        if fields:
            model["properties"] = {keys[alias]: field for alias, field in fields.items()}
        if "required" in model:
            model["required"] = [keys.get(alias, alias) for alias in model["required"]]
    return form
