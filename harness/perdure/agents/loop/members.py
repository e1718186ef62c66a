"""The agents that can have a conversation: the one that was run, and those that it can reach by handoffs."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.errors import GraphError
from perdure_session.tools import frozen_prefix_change

from ...context import Context
from ..conversation import Message, Model
from ..tools import Tool, Toolbox, name_of_tool
from .instructions import InstructionsFunction
from .middleware import Middleware
from .state import AgentState, Internal

log = logging.getLogger("perdure")

OnNewInstructions: TypeAlias = Literal["keep", "replace", "refuse"]


@runtime_checkable
class AnAgent(Protocol):
    name: str
    description: str

    def _as_member(self) -> "Member": ...


@dataclass(frozen=True, slots=True)
class Member:
    """What an agent brings to a conversation while it has it."""

    name: str
    instructions: str | InstructionsFunction
    on_new_instructions: OnNewInstructions
    model: Model
    summarizer: Model | None
    toolbox: Toolbox
    retains_tools: bool
    middleware: list[Middleware]
    context_tokens: int | None
    max_result_chars: int | None

    def is_same(self, other: "Member") -> bool:
        return self.toolbox is other.toolbox

    def team(self) -> dict[str, "Member"]:
        """This agent, and all that a conversation can reach from it by handoffs."""
        team, members = {self.name: self}, [self]
        for member in members:
            for other in member._linked(Handoff):
                if other.name not in team:
                    members.append(other)
                if not team.setdefault(other.name, other).is_same(other):
                    raise GraphError(
                        f"Agent {self.name!r} can hand over to two agents named {other.name!r}. Rename one."
                    )
        return team

    def teammate(self, name: str | None) -> "Member":
        if name is None or name == self.name:
            return self
        if name not in (team := self.team()):
            raise GraphError(f"The conversation is with agent {name!r}. Restore the handoff to it, and resume the run.")
        return team[name]

    def middleware_for(self, speaker: "Member") -> list[Middleware]:
        """This agent's middleware still applies after a handoff, outside that of the agent that is speaking."""
        return self.middleware + [layer for layer in speaker.middleware if layer not in self.middleware]

    def has_tool_middleware(self) -> bool:
        """Whether this agent, or one that it can reach by handoffs or as a tool, has middleware around its tools."""
        members = [self]
        for member in members:
            for other in member._linked(AgentTool):
                members += [] if any(map(other.is_same, members)) else [other]
        return any(type(layer).tool is not Middleware.tool for member in members for layer in member.middleware)

    def _linked(self, kind: "type[AgentTool]") -> Iterator["Member"]:
        return (tool.agent._as_member() for tool in self.toolbox.fixed.values() if isinstance(tool, kind))

    # The updates of the state that put its instructions in force.

    def takeover_update(self, instructions: str) -> dict[str, Any]:
        return {"agent": self.name, "instructions": instructions, "tools": None}

    def handoff_update(self) -> dict[str, Any]:
        if isinstance(self.instructions, str):
            return self.takeover_update(self.instructions) | {"internal": Internal(exact_tools=None)}
        # A tool's task does not see the state, which may have this run's text already. The next task does.
        return self.takeover_update("") | {"internal": Internal(exact_tools=None, needs_instructions=True)}

    async def instructions_text(self, ctx: Context) -> str:
        return self.instructions if isinstance(self.instructions, str) else await self.instructions.text(ctx)

    async def instructions_after_handoff(self, state: AgentState[Any], ctx: Context) -> dict[str, Any]:
        written = state.internal.get("written_instructions", {})
        text = written[self.name] if self.name in written else await self.instructions_text(ctx)
        internal = Internal(needs_instructions=False, written_instructions={**written, self.name: text})
        return {"instructions": text, "internal": internal}

    def instructions_update(self, state: AgentState[Any], wanted: str, ctx: Context) -> dict[str, Any]:
        old, new = ([Message(role="user", content=text or "")] for text in (state.instructions, wanted))
        committed_turns = int(any(message.agent for message in reversed(state.messages)))
        if self.on_new_instructions == "replace" or not frozen_prefix_change(old, new, committed_turns):
            return {"instructions": wanted}
        what = f"Thread {ctx.thread!r} began with other instructions than agent {self.name!r} now has"
        remedy = 'Start a new thread, or change them with Agent(on_new_instructions="replace").'
        if self.on_new_instructions == "refuse":
            raise InvalidInput(f"{what}. {remedy}")
        log.warning("%s, and keeps its own. %s", what, remedy)
        return {}


def has_tool_middleware(graph: object) -> bool:
    """As `Member.has_tool_middleware`. True if the graph is no agent, since there is then no telling."""
    return not isinstance(graph, AnAgent) or graph._as_member().has_tool_middleware()


class AgentTool(Tool[..., Any]):
    """A tool that leads to another agent."""

    agent: AnAgent


class Handoff(AgentTool):
    """Gives the conversation to another agent. It only tells the model: the node that calls it changes the state."""

    def __init__(self, agent: AnAgent) -> None:
        async def transfer() -> str:
            return f"{agent.name} has the conversation now."

        description = f"Hand the conversation over to the agent {agent.name}. {agent.description}".strip()
        super().__init__(
            transfer, name=f"transfer_to_{name_of_tool(agent)}"[:64], description=description, idempotent=True
        )
        self.agent = agent
        # They run in this agent's runs, and the search for an undo stops at a graph.
        self._its_tools = agent._as_member().toolbox

    def _checked(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        return {}
