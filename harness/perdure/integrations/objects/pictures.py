"""Copies what a run of an agent was given, to compare it with what another run or another try was given."""

import dataclasses
import re
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel

from perdure_checkpoint.codec import encode_any
from perdure_checkpoint.errors import NotStorable
from perdure_graph.calls import is_credential
from perdure_graph.introspection import is_users_module

from ...agents import CallingNode

_DEEPEST = 6
_NAMES_ITS_OBJECT = re.compile(r"id|pk|uuid|name|email|[a-z]\w*_id")


class Branch(NamedTuple):
    kind: type
    members: dict[str | int, Any]


def picture_of(node: CallingNode, given: Any, *, whole: bool = False) -> Any:
    """Credentials and the Runtime's `deps` are left out. What cannot be stored is known by its ids, or else is `...`.

    With `whole`, such an object of the user's own class is known by all its public attributes.
    """
    is_from_deps = node._attempt.fingerprints.is_from_deps

    def picture(value: Any, depth: int) -> Any:
        if is_from_deps(value):
            return ...
        is_data = isinstance(value, dict | BaseModel | SimpleNamespace) or dataclasses.is_dataclass(type(value))
        if depth < _DEEPEST and (is_data or not depth) and (members := _members(value)) is not None:
            kept = ((key, part) for key, part in members.items() if isinstance(key, str | int))
            return Branch(type(value), {key: picture(part, depth + 1) for key, part in kept if not is_credential(key)})
        if (data := encoded(value)) is not ... or depth >= _DEEPEST:
            return data
        if isinstance(value, list | tuple):
            return [picture(part, depth + 1) for part in value]
        is_open = whole and is_users(node, value) and not node.is_long_lived(value)
        known = {
            key: encoded(part)
            for key, part in (_members(value) or {}).items()
            if _NAMES_ITS_OBJECT.fullmatch(str(key)) or (is_open and key[:1] != "_" and not is_credential(key))
        }
        return Branch(type(value), known) if known else ...

    return picture(given, 0)


def is_users(node: CallingNode, value: Any) -> bool:
    return is_users_module(type(value).__module__, node._attempt.captures.package)


def encoded(value: Any) -> Any:
    try:
        return encode_any(value, "the context")
    except NotStorable:
        return ...


def _members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | set | type):
        return None
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None
