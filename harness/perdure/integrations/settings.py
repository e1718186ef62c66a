"""The `tools=` of an adapter: the options of `@tool`, for each tool by its name."""

import copy
import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from typing import Any

from perdure_checkpoint.codec import hints_of
from perdure_graph.definition import Undo, is_async
from perdure_graph.errors import GraphError
from perdure_graph.state import adapter_for

from ..agents import CallingNode, option_error, rule_arguments
from .objects import this_try

log = logging.getLogger("perdure")

OWN_RESULT = "perdure_result"  # marks what a tool returned, as against a value that a person or `recover` gave
_SAFEGUARDS = ("approval", "recover", "timeout", "undo")
_NO_SUCH_TOOL = (
    "tools= has options for %r, which is no tool of the agent. They do nothing, unless a tool of that name comes later "
    "or belongs to an inner agent. %s"
)


class ToolSettings:
    """Checks an adapter's `tools=`. Beside the options of `@tool`, `"step": False` says that a call is not a step."""

    def __init__(self, tools: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        example = 'as in tools={"refund": {"approval": True}}'
        if not isinstance(tools, Mapping | None):
            raise GraphError(f"tools= maps the name of a tool to its options, {example}. It is not {tools!r:.60}.")
        CallingNode.follow_threads()
        self._made_in = (node := CallingNode.find()) and this_try(node)
        self._options: dict[str, dict[str, Any]] = {}
        for name, given in (tools or {}).items():
            if not (isinstance(name, str) and isinstance(given, Mapping)):
                raise GraphError(f"tools= maps names to options, {example}. It has {name!r:.60}: {given!r:.60}.")
            options = dict(given)
            undo, is_step = options.pop("undo", None), options.pop("step", True)
            if wrong := option_error(options):
                raise GraphError(f"In tool {name!r}, {wrong}")
            if not is_step and (undo or options.keys() - {"approval", "approval_timeout"}):
                raise GraphError(f'Tool {name!r} has "step": False, so it takes no option but those of an approval.')
            undo = undo and _undo(name, undo, options.get("recover"))
            self._options[name] = options | {"step": is_step, "undo": undo}
        self._unseen = [set(self._options)]  # shared with its copies, so that each name is warned of once

    def of(self, name: str) -> Mapping[str, Any]:
        """The options of one tool."""
        return self._options.get(name, {})

    def over(self, others: "ToolSettings") -> "ToolSettings":
        """These options, and those of `others` for the tools that have none here. Its approvals hold for all."""
        merged = copy.copy(others)
        merged._options, merged._unseen = others._options | self._options, [*others._unseen, *self._unseen[-1:]]
        merged._made_in = self._made_in
        return merged.within(others) if self._options and self is not others else others

    def within(self, outer: "ToolSettings") -> "ToolSettings":
        """These options, with the approvals that an outer agent asks for, where a tool has no rule of its own."""
        merged = copy.copy(self)
        merged._options = dict(self._options)
        for name, options in outer._options.items():
            if options.get("approval") and "approval" not in self.of(name):
                wanted = {key: options[key] for key in ("approval", "approval_timeout") if key in options}
                merged._options[name] = wanted | dict(self.of(name))
        return merged

    def renamed(self, former_names: Mapping[str, Collection[str]]) -> "ToolSettings":
        """For tools that the model knows by another name than their own: options under either name apply."""
        merged = copy.copy(self)
        merged._options = dict(self._options)
        for name, formers in former_names.items():
            for unseen in self._unseen:
                unseen.difference_update(formers)
            for former in formers:
                merged._options[name] = {**self.of(former), **merged.of(name)}
        return merged

    def warn_of_misspellings(self, offered: Collection[str]) -> None:
        """Warn once of a name that no tool has. It is no error, since a tool may come later, or be an inner agent's."""
        for unseen in self._unseen:
            unseen.difference_update(offered)
            for name in unseen.copy():
                free = [each for each in offered if each not in self._options]
                meant = get_close_matches(name, free, 1, 0.8)
                if meant or any(map(self.of(name).get, _SAFEGUARDS)):
                    unseen.discard(name)
                    hint = f"Is it {meant[0]!r}?" if meant else f"Its tools are {sorted(offered)!r:.300}."
                    log.warning(_NO_SUCH_TOOL, name, hint)


def were_made_in(settings: ToolSettings, node: CallingNode) -> bool:
    """Whether this try of the node has made them, and so has built their agent."""
    return settings._made_in is this_try(node)


def _undo(name: str, fn: Any, recover: Any) -> Undo:
    """The framework has the tool's function, so the call's arguments are stored as JSON, and `fn` gives them types."""
    if not callable(fn):
        raise GraphError(f"The undo of tool {name!r} must be a function, not {fn!r:.60}.")

    def call(arguments: dict[str, Any], result: Any, ctx: Any) -> Any:
        is_own = isinstance(result, dict) and OWN_RESULT in result
        named = rule_arguments(fn, arguments | {"result": result[OWN_RESULT] if is_own else result}, ctx)
        hints = {key: hint for key, hint in hints_of(inspect.unwrap(fn)).items() if key in named and key != "ctx"}
        return fn(**named | {key: adapter_for(hint).validate_python(named[key]) for key, hint in hints.items()})

    async def call_async(arguments: dict[str, Any], result: Any, ctx: Any) -> Any:
        return await call(arguments, result, ctx)

    def step(arguments: dict[str, Any]) -> None: ...

    undo: Callable[..., Any] = call_async if is_async(fn) else call
    for stand_in in (step, undo):  # another process finds an undo by these
        stand_in.__module__, stand_in.__qualname__ = fn.__module__, getattr(fn, "__qualname__", name)
    return Undo(name, step, undo, recover)
