"""The tools of one agent, and which of them a turn sends."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_graph.errors import GraphError
from perdure_session.tools import ToolSnapshot, tools_after_turn, tools_to_send

from ..conversation import Message, check_ready
from ..engine import STAND_IN
from .definition import Tool, Toolset


class Offer(NamedTuple):
    """The tools that a turn sends, those of them that can run, and the state update that records them."""

    sent: ToolSnapshot
    runnable: dict[str, Tool[..., Any]]
    update: dict[str, Any]

    def why_not_runnable(self, name: str) -> str:
        if name in self.sent.retained:
            return f"The tool {name!r} is no longer available, and did not run."
        return f"There is no tool {name!r:.80}. {did_you_mean(name, self.runnable)}"


class Toolbox:
    def __init__(self, owner: str, sources: Iterable[Tool[..., Any] | Toolset | Callable[..., Any]]) -> None:
        self._owner = owner
        self.fixed: dict[str, Tool[..., Any]] = {}
        self._toolsets: list[Any] = []
        self._recorded: tuple[ToolSnapshot, list[dict[str, Any]]] = ToolSnapshot(), []
        self._methods: list[Tool[..., Any]] = []  # of the toolsets, so that their undos are found without listing them
        for source in sources:
            if hasattr(source, "list_tools"):
                self._toolsets.append(source)
                declared = inspect.getmembers_static(type(source))
                self._methods += [
                    getattr(source, name) for name, each in declared if isinstance(each, Tool) and each.undo
                ]
            else:
                self.add(_as_tool(source))

    def add(self, tool: Tool[..., Any]) -> None:
        self._put(self.fixed, tool)

    def check(self) -> None:
        for toolset in self._toolsets:
            check_ready(toolset)

    def may_have(self, name: str) -> bool:
        return name in self.fixed or bool(self._toolsets)

    async def find(self, name: str) -> Tool[..., Any] | None:
        return self.fixed.get(name) or (await self._all()).get(name)

    def reminders(self, left_out: Sequence[Message]) -> list[str]:
        """What the toolsets want the model to be told of the messages that it is no longer sent."""
        return [text for each in self._toolsets if hasattr(each, "reminder") and (text := each.reminder(left_out))]

    async def offer(
        self,
        stored: list[dict[str, Any]] | None,
        exact: list[str] | None,
        extra: Iterable[Tool[..., Any]] = (),
        *,
        retain: bool,
    ) -> Offer:
        """`stored` are the tools that the thread has recorded, and `exact` names the only ones to send, if given.

        `extra` are sent too, unless the agent has tools of their names.
        """
        tools = {tool.name: tool for tool in extra} | await self._all()
        if exact is not None:
            for name in exact:
                if name not in tools:
                    raise self.lacks(name, tools)
            tools = {name: tools[name] for name in exact}
        offered = ToolSnapshot((tool.spec for tool in tools.values()), exact=exact is not None)
        recorded = self._snapshot_of(stored)
        sent = tools_to_send(offered, recorded, retain=retain)
        after = tools_after_turn(sent, recorded)
        return Offer(sent, tools, {} if after is None or after == recorded else {"tools": after.to_json()})

    def lacks(self, name: str, known: Iterable[str]) -> InvalidInput:
        return InvalidInput(f"Agent {self._owner!r} has no tool {name!r} for exact_tools. {did_you_mean(name, known)}")

    async def _all(self) -> dict[str, Tool[..., Any]]:
        tools, stand_in = dict(self.fixed), STAND_IN.get()
        for toolset in stand_in.toolsets(self._toolsets, self.fixed) if stand_in else self._toolsets:
            for listed in await toolset.list_tools():
                self._put(tools, _as_tool(listed))
        return tools

    def _put(self, tools: dict[str, Tool[..., Any]], tool: Tool[..., Any]) -> None:
        known = tools.setdefault(tool.spec.name, tool)  # making the spec checks the tool's signature
        if known is not tool and _identity(known) != _identity(tool):
            raise GraphError(f"Agent {self._owner!r} has two different tools named {tool.name!r}. Rename one.")

    def _snapshot_of(self, stored: list[dict[str, Any]] | None) -> ToolSnapshot | None:
        """Nearly every turn finds the tools of the one before, so they are parsed once."""
        if stored is None:
            return None
        recorded = self._recorded
        if stored != recorded[1]:
            recorded = self._recorded = ToolSnapshot(stored), stored
        return recorded[0]


def _as_tool(given: Any) -> Tool[..., Any]:
    return given if isinstance(given, Tool) else Tool(given)


def _identity(tool: Tool[..., Any]) -> tuple[Any, ...]:
    return tool.spec, getattr(tool, "graph", None) or getattr(tool, "agent", tool.fn), tool.approval
