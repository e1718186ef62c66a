"""An approver sees a call's arguments as JSON, and edits them so. This gives the edit their keys and types again."""

from collections.abc import Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from perdure_checkpoint.codec import Json, brief, can_take_apart, dumps, kind_of, to_plain_json
from perdure_checkpoint.errors import InvalidInput

from ..errors import explain
from ..state import adapter_for, misfit_of_answer
from .questions import schema_of

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_SEQUENCES = (list, tuple, set, frozenset)


def schema_for(arguments: Mapping[str, Any], shown: Json, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The given schema, in which each argument that it does not list is required, and of the type that it has now."""
    schema = dict(given or {"type": "object"})
    listed = schema.get("properties", {})
    if unlisted := {name: _schema_like(arguments.get(name), shown[name]) for name in shown if name not in listed}:
        if given and given.keys() & {"$ref", "allOf", "anyOf", "oneOf", "additionalProperties", "patternProperties"}:
            return schema  # which may describe them in another way
        schema["required"] = list(dict.fromkeys([*schema.get("required", ()), *unlisted]))
    return schema | {"properties": {**listed, **unlisted}} if unlisted or not given else schema


def with_untouched(arguments: Mapping[str, Any], shown: Json, edited: dict[str, Any]) -> dict[str, Any]:
    """Whoever edits one argument sends the others back as they were shown, which for bytes or a date is as text."""
    untouched = (name for name in shown if name in edited and repr(edited[name]) == repr(shown[name]))
    return edited | {name: arguments[name] for name in untouched if name in arguments}


def with_types(
    arguments: Mapping[str, Any], shown: Json, edited: dict[str, Any], given: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Each edited argument as the type that it had, or `InvalidInput`. A given schema may allow other JSON types."""
    listed = (given or {}).get("properties", {})
    return {name: _like(arguments.get(name), shown.get(name), edited[name], name, name in listed) for name in edited}


def _schema_like(value: Any, shown: Json) -> dict[str, Any]:
    cls = kind_of(value)
    if cls in _JSON_TYPES:
        return {"type": _JSON_TYPES[cls]} if type(shown) is cls else {}
    schema = None if shown is None or isinstance(shown, dict | list) else schema_of(cls)
    return schema if schema and not misfit_of_answer(schema, shown) else {}


def _like(old: Any, shown: Json, new: Any, path: str, is_free: bool) -> Any:
    if old is None or (new is None and is_free):
        return new
    if repr(new) == repr(shown):
        return old
    cls = kind_of(old)
    if isinstance(old, Mapping) and isinstance(new, dict) and isinstance(shown, dict):
        keys = dict(zip(shown, old, strict=False))
        return {
            keys.get(text, text): _like(old.get(keys.get(text, text)), shown.get(text), item, f"{path}.{text}", is_free)
            for text, item in new.items()
        }
    if cls in _SEQUENCES and isinstance(new, _SEQUENCES) and isinstance(shown, list):
        pairs = zip(_forerunners(list(zip(old, shown, strict=False)), list(new)), new, strict=True)
        return cls(_like(*before, item, f"{path}.{i}", is_free) for i, (before, item) in enumerate(pairs))
    if cls is kind_of(new):
        return new
    if cls in _JSON_TYPES:
        if (cls, type(new)) == (float, int) or (cls is int and type(new) is float and new.is_integer()):
            return cls(new)
        if is_free:
            return new
        raise InvalidInput(f"{path}: {brief(new)} is not of type {_JSON_TYPES[cls]!r}")
    return _converted(old, shown, new, path)


def _forerunners(old: list[tuple[Any, Json]], new: list[Any]) -> list[tuple[Any, Json]]:
    """For each new item, the old one whose type it takes: the same item, the one in its place, or any if all agree."""
    by_text = {repr(shown): (item, shown) for item, shown in old}
    usual = old[0] if len({kind_of(item) for item, _ in old}) == 1 else (None, None)
    return [by_text.get(repr(item), old[i] if len(old) == len(new) else usual) for i, item in enumerate(new)]


def _converted(old: Any, shown: Json, new: Any, path: str) -> Any:
    cls = kind_of(old)
    try:
        if cls is bytes:
            return TypeAdapter(bytes, config={"val_json_bytes": "base64"}).validate_json(dumps(to_plain_json(new)))
        if can_take_apart(cls) and isinstance(new, dict) and isinstance(shown, dict):
            computed = getattr(cls, "model_computed_fields", {})
            new = {name: item for name, item in new.items() if name not in computed}
            new = with_untouched({name: getattr(old, name) for name in shown if hasattr(old, name)}, shown, new)
        is_open = getattr(cls, "model_config", {}).get("extra") == "allow"
        return adapter_for(cls).validate_python(new, by_name=True, extra=None if is_open else "forbid")
    except ValidationError as error:
        raise InvalidInput(f"{path}: {brief(new)} is not a valid {cls.__name__}: {explain(error)}") from error
    except PydanticUserError as error:
        raise InvalidInput(f"{path}: a {cls.__name__} cannot be edited") from error
