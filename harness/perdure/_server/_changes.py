"""Values as plain JSON, and the differences between two of them."""

from dataclasses import fields, is_dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, RootModel

from ..store._untyped import as_json


class Change(NamedTuple):
    """For `appended`, `after` holds only the new items."""

    path: list[str]
    kind: Literal["added", "removed", "replaced", "appended"]
    before: Any
    after: Any


def plain(value: Any) -> Any:
    """An instance shows its fields and not what its own serializers make of them, as it would without its class."""
    return as_json(_opened(value))


def _opened(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, RootModel):
        return _opened(value.root)
    if isinstance(value, BaseModel):
        value = {name: getattr(value, name) for name in type(value).model_fields} | (value.model_extra or {})
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, dict):
        return {key: _opened(item) for key, item in value.items()}
    return [_opened(item) for item in value] if isinstance(value, list | tuple) else value


def changes(before: Any, after: Any, path: tuple[str, ...] = ()) -> list[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        found = [Change([*path, key], "removed", value, None) for key, value in before.items() if key not in after]
        for key, value in after.items():
            found += (
                changes(before[key], value, (*path, key))
                if key in before
                else [Change([*path, key], "added", None, value)]
            )
        return found
    if type(before) is type(after) and before == after:
        return []
    if isinstance(before, list) and isinstance(after, list) and after[: len(before)] == before:
        return [Change(list(path), "appended", None, after[len(before) :])]
    return [Change(list(path), "replaced", before, after)]
