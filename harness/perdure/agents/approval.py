"""A tool's approval rule: a function that takes, by name, any of the call's arguments and `ctx`."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias

from perdure_checkpoint.errors import did_you_mean
from perdure_graph import GraphError

from .arguments import fixed_in

Approval: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]


def check_rule(rule: Approval, tool: str, names: Iterable[str]) -> None:
    known = [*names, "ctx"]
    for wanted in _parameters(rule) if callable(rule) else ():
        if wanted.kind is not wanted.VAR_KEYWORD and wanted.name not in known:
            raise GraphError(
                f"The approval function of tool {tool!r} takes {wanted.name!r}, but it is given the tool's "
                f"arguments by name. {did_you_mean(wanted.name, known)}"
            )


def arguments_for(rule: Callable[..., Any], given: Mapping[str, Any], ctx: object) -> dict[str, Any]:
    """An argument that is not given is the rule's own default, or else None."""
    named: dict[str, Any] = {}
    for wanted in _parameters(rule):
        if wanted.kind is wanted.VAR_KEYWORD:
            named = {name: value for name, value in given.items() if name not in fixed_in(rule)} | named
        elif wanted.name == "ctx":
            named["ctx"] = ctx
        elif wanted.name in given or wanted.default is wanted.empty:
            named[wanted.name] = given.get(wanted.name)
    return named


def _parameters(rule: Callable[..., Any]) -> list[inspect.Parameter]:
    return [each for each in inspect.signature(rule).parameters.values() if each.name not in fixed_in(rule)]
