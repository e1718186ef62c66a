"""A tool's approval rule: a function that takes, by name, any of the call's arguments and `ctx`."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from perdure_checkpoint._errors import did_you_mean
from perdure_graph._errors import GraphError

Approval: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]


def check_rule(rule: Approval, tool: str, schema: Mapping[str, Any]) -> None:
    known = [*schema.get("properties", ()), "ctx"]
    for wanted in _parameters(rule) if callable(rule) else ():
        if wanted.kind is not wanted.VAR_KEYWORD and wanted.name not in known:
            raise GraphError(
                f"The approval function of tool {tool!r} takes {wanted.name!r}, but it is given the tool's "
                f"arguments by name. {did_you_mean(wanted.name, known)}"
            )


def arguments_for(
    rule: Callable[..., Any], values: Mapping[str, Any], schema: Mapping[str, Any], ctx: object
) -> dict[str, Any]:
    """An argument that the model left out is the schema's default, or else the rule's own, or else None."""
    fields = schema.get("properties", {}).items()
    given = {name: field["default"] for name, field in fields if isinstance(field, dict) and "default" in field}
    given |= values
    named: dict[str, Any] = {}
    for wanted in _parameters(rule):
        if wanted.kind is wanted.VAR_KEYWORD:
            named = {name: value for name, value in given.items() if name not in _fixed(rule)} | named
        elif wanted.name == "ctx":
            named["ctx"] = ctx
        elif wanted.name in given or wanted.default is wanted.empty:
            named[wanted.name] = given.get(wanted.name)
    return named


def _parameters(rule: Callable[..., Any]) -> list[inspect.Parameter]:
    return [each for each in inspect.signature(rule).parameters.values() if each.name not in _fixed(rule)]


def _fixed(rule: Callable[..., Any]) -> Mapping[str, Any]:
    """What a partial has fixed is not the model's to choose."""
    return getattr(rule, "keywords", {})
