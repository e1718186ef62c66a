"""`Agent`: a graph that calls a model, and the tools that it asks for, until it answers."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, NoReturn, TypeAlias, get_args

from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_graph.definition import END, START, Command, Graph, NodeFunction, Steering, Update, takes, writing
from perdure_graph.errors import GraphError
from perdure_graph.functions import Workflow
from perdure_graph.runs import Limits, Run, RunFailed
from perdure_graph.state import fields_of
from perdure_session.tools import frozen_prefix_change

from ...context import Context
from ..conversation import (
    Message,
    Model,
    ToolCall,
    check_ready,
    result_of,
    unanswered,
)
from ..engine import detached_arguments, failed_with, is_detached, is_steered, may_have_run_before
from ..providers import resolve
from ..tools import (
    Approval,
    ApprovalMode,
    Offer,
    Tool,
    Toolbox,
    Toolset,
    answer_call,
    declare_stored_types,
    name_of_tool,
)
from . import notes
from .child_runs import CHILD_ERRORS, ChildRunTool, WorkflowTool
from .input import read_input
from .instructions import Instructions, InstructionsFunction
from .middleware import Middleware, with_middleware
from .output import OutputType
from .parent_conversation import continuing_node
from .state import AgentState, Internal, Output
from .stopped_runs import Report, missing_results, results_of_detached
from .turn import RecentTurns, Speaker, Turn, require_price

log = logging.getLogger("perdure")

OnNewInstructions: TypeAlias = Literal["keep", "replace", "refuse"]


@dataclass(frozen=True)
class Job:
    """The argument of a tool task: a call, and what was true when the model made it, since the code may change."""

    call: ToolCall
    agent: str
    approval: ApprovalMode = "never"
    delegated: bool = False
    refusal: str | None = None


# pydantic turns `AgentState[Output]` into `AgentState`, so without `Generic` the class would take no parameter.
class Agent(Graph[AgentState[Output], Output], Generic[Output]):
    """A model with instructions and tools. Its input is text or messages, and `Run.output` is its answer.

    - `instructions` are text, or a function of `ctx` that is called once for each run and returns text.
    - `tools` are functions, `@tool`s, workflows, other agents and toolsets. `handoffs` may take the conversation over.
    - `output` is the type of the answer. One that does not fit is sent back, up to `output_repairs` times.
    - Past `context_tokens`, the oldest messages are left out, or summarized if `compact` is True or a model.
    - `inbox` names a signal whose values join the conversation at the next turn.
    - A thread takes new instructions at its next run, unless `on_new_instructions` says otherwise. With
      `retain_recorded_tools` it goes on listing the tools that the agent no longer has.
    """

    _kind = "agent"

    def __init__(
        self,
        name: str,
        model: Model | str,
        instructions: Instructions = "",
        tools: "Iterable[Callable[..., Any] | Agent[Any] | Workflow[Any] | Toolset]" = (),
        *,
        description: str = "",
        output: type[Output] | None = None,
        output_repairs: int = 2,
        handoffs: "Iterable[Agent[Any]]" = (),
        middleware: Iterable[Middleware] = (),
        inbox: str | None = None,
        context_tokens: int | None = None,
        compact: bool | Model | str = False,
        max_result_chars: int | None = 50_000,
        retain_recorded_tools: bool = False,
        on_new_instructions: OnNewInstructions = "replace",
        version: int = 1,
    ) -> None:
        for option, given in {"tools": tools, "handoffs": handoffs, "middleware": middleware}.items():
            if not isinstance(given, Iterable) or isinstance(given, str):
                raise GraphError(f"The {option} of agent {name!r} are a list, as in {option}=[...], not {given!r:.60}.")
        self._output_type = OutputType(output or str)
        state: Any = AgentState.__class_getitem__(self._output_type.annotation)
        super().__init__(name, state, version, input=self._read_input, output="output")
        if callable(instructions) and not takes(instructions, None):
            raise GraphError(f"The instructions function of agent {name!r} takes one argument: lambda ctx: ...")
        self.instructions = InstructionsFunction(name, instructions) if callable(instructions) else instructions
        self.description = description
        self._output_repairs, self._inbox = output_repairs, inbox
        self._context_tokens, self._max_result_chars = context_tokens, max_result_chars
        self._retain_recorded_tools, self._on_new_instructions = retain_recorded_tools, on_new_instructions
        self._model = _resolved(model)
        self._summarizer = self._model if compact is True else _resolved(compact) if compact else None
        self._middleware = list(middleware)
        self._recent_turns = RecentTurns()
        self._toolbox = Toolbox(name, map(_as_source, tools))
        self._check_options()
        for other in handoffs:
            self.add_handoff(other)

        self._steering = Steering("inbox", inbox, notes.as_notes, lambda job: notes.still_waiting(job.call))
        self.add_node("begin", self._begin)
        self.add_node("inbox", self._read_notes, to=["model", END])
        self.add_node("model", self._take_turn, to=["tool", "model", "inbox", END])
        self.add_node("tool", self._call_tool)
        self.add_edge(START, "begin")
        self.add_edge("begin", "model")
        self.add_edge("tool", "model")

    def add_handoff(self, agent: "Agent[Any]") -> None:
        """Let this agent give the conversation to another. For two that hand over to each other, one needs this."""
        if not isinstance(agent, Agent):
            raise GraphError(f"Agent {self.name!r} can hand over to an Agent, not to {agent!r:.60}.")
        self._toolbox.add(Handoff(agent))

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        approval: Approval = False,
        approval_timeout: float | None = None,
    ) -> Tool[..., Any]:
        """This agent as a tool, for when `tools=[agent]` is not enough. Its one argument is `task`."""
        return Delegate(self, name, description, approval=approval, approval_timeout=approval_timeout)

    def as_node(
        self,
        *,
        prompt: Callable[[Any], Any] | None = None,
        output: str | Callable[[Run[AgentState[Output]]], Update] | None = None,
        messages: str | None = None,
        input: Callable[[Any], Any] | None = None,
    ) -> NodeFunction:
        """A node that runs this agent as a child on `prompt(state)`, and puts its answer in the field `output`.

        With `messages`, it continues the conversation in that field, and adds the prompt and its own messages to it.
        `input` is another name for `prompt`, as a graph calls it.
        """
        prompt = prompt or input
        if prompt is not None and not callable(prompt):
            raise GraphError(f"as_node takes a function as prompt, as in prompt=lambda state: {prompt!r:.60}.")
        if messages is not None:
            node = writing(continuing_node(self, messages, prompt, output), output)
        elif prompt is not None:
            node = super().as_node(input=prompt, output=output)
        else:
            raise GraphError(f"Say what {self.name!r} is to answer: as_node(prompt=...) or as_node(messages=...).")
        return declare_stored_types(node, Message, self._output_type.annotation)

    def _as_node_of(self, parent: Graph[Any]) -> NodeFunction:
        if "messages" not in fields_of(parent.State):
            raise GraphError(
                f"The state of {parent.name!r} has no `messages` for agent {self.name!r} to continue. "
                "Use agent.as_node(prompt=..., output=...)."
            )
        return self.as_node(messages="messages")

    # The nodes.

    async def _begin(self, state: AgentState[Any], ctx: Context) -> Update:
        added = [*await notes.left_unread(ctx), *state.internal.get("incoming", ()), *state.incoming]
        if has_detached := state.internal.get("has_detached"):
            ended = await results_of_detached(ctx, has_tool_middleware=self._has_tool_middleware())
            added[:0] = (notes.late_result(call, result, self._max_result_chars) for call, result in ended)
        if calls := unanswered(state.messages):
            added[:0] = await missing_results(calls, ctx, has_tool_middleware=self._has_tool_middleware())
        internal = Internal(incoming=[], run_from=len(state.messages) + len(added))
        if has_detached:
            internal["has_detached"] = False
        update = {"messages": added, "incoming": [], "internal": internal}
        given = state.internal.get("given_instructions", "")
        agent = self._team().get(state.agent or "")
        first = agent or self
        text = await first._instructions_text(ctx)
        written = {first.name: text} if isinstance(first.instructions, InstructionsFunction) else {}
        if written or state.internal.get("written_instructions"):
            internal["written_instructions"] = written
        if state.internal.get("needs_instructions"):  # the last run stopped just after a handoff
            internal["needs_instructions"] = False
            if agent is not None:
                return update | {"instructions": text}
        if agent is not None:
            # If the agent has no instructions and the thread has some, they may have come with an input.
            wanted = text or (given if agent is self and state.instructions else "")
            return update | agent._instructions_update(state, wanted, ctx)
        if state.agent is not None:
            log.warning("Thread %r was with agent %r, which is gone. %r takes it.", ctx.thread, state.agent, self.name)
        return update | self._takeover_update(text or given)

    async def _read_notes(self, state: AgentState[Any], ctx: Context) -> Update:
        if messages := await notes.read_notes(ctx, self._inbox):
            return Command({"messages": messages}, "model")
        has_answered = (
            len(state.messages) > state.internal.get("run_from", 0) and state.messages[-1].role == "assistant"
        )
        return Command(goto=END if has_answered else "model")

    async def _take_turn(self, state: AgentState[Any], ctx: Context) -> Update:
        agent = self._member(state.agent)
        if state.internal.get("needs_instructions"):
            return Command(await agent._instructions_after_handoff(state, ctx), "model")
        if await notes.has_notes(ctx, self._inbox):
            return Command(goto="inbox")
        offer = await agent._toolbox.offer(
            state.tools, state.internal.get("exact_tools"), retain=agent._retain_recorded_tools
        )
        # After a handoff, the agent that was run still decides the type of the answer.
        speaker = Speaker(
            name=agent.name,
            model=agent._model,
            summarizer=agent._summarizer,
            middleware=self._middleware_for(agent),
            context_tokens=agent._context_tokens,
            max_result_chars=agent._max_result_chars,
            output_type=self._output_type,
            output_repairs=self._output_repairs,
        )
        waiting = [job.call for job in detached_arguments(ctx)]
        turn = Turn(speaker, offer, state, ctx, self._recent_turns)
        command = await turn.take(lambda calls: agent._jobs_for(calls, offer, waiting))
        await notes.look_for_steering(ctx)
        return command

    async def _call_tool(self, job: Job, ctx: Context) -> Update:
        agent = self._member(job.agent)
        tool = None if job.refusal else await agent._toolbox.find(job.call.name)
        layers = [middleware.tool for middleware in self._middleware_for(agent)]
        update: dict[str, Any] = {}

        async def perform(call: ToolCall) -> Message:
            if is_steered(ctx):
                is_unsure = tool and tool.idempotent and may_have_run_before(ctx)
                return result_of(call, notes.NOT_FINISHED if is_unsure else notes.NOT_BEGUN, tool_is_error=True)
            result = await _answer(job, tool, call, ctx, ends_task=not layers)
            # The handoff happens here and not in the model's turn, so that a middleware can prevent it.
            if isinstance(tool, Handoff) and not result.tool_is_error:
                update.update(tool.agent._handoff_update())
            return result

        result = await with_middleware(perform, layers, ctx)(job.call)
        if not isinstance(result, Message):
            raise GraphError(f"A middleware's `tool` returns a Message, not {result!r:.80}. Fix it, and resume.")
        if is_detached(ctx):
            return {"messages": [notes.late_result(job.call, result, agent._max_result_chars)]}
        # The message must answer this call, whatever a middleware changed.
        link = {"role": "tool", "tool_call_id": job.call.id, "tool_name": job.call.name}
        return update | {"messages": [result.model_copy(update=link)]}

    # What the nodes ask of an agent.

    def _jobs_for(self, calls: Iterable[ToolCall], offer: Offer, waiting: list[ToolCall]) -> Iterator[Job]:
        successor = None
        for call in calls:
            tool = offer.runnable.get(call.name)
            if tool is None:
                yield Job(call, self.name, refusal=offer.why_not_runnable(call.name))
            elif any(notes.is_same_call(call, other) for other in waiting):
                yield Job(call, self.name, refusal=notes.ALREADY_WAITING)
            elif isinstance(tool, Handoff) and successor:
                yield Job(call, self.name, refusal=f"The conversation has already gone to {successor}.")
            else:
                mode: ApprovalMode = "sometimes" if callable(tool.approval) else "always" if tool.approval else "never"
                yield Job(call, self.name, mode, isinstance(tool, ChildRunTool))
                if isinstance(tool, Handoff):
                    successor = tool.agent.name

    def _takeover_update(self, instructions: str) -> dict[str, Any]:
        return {"agent": self.name, "instructions": instructions, "tools": None}

    def _handoff_update(self) -> dict[str, Any]:
        if isinstance(self.instructions, str):
            return self._takeover_update(self.instructions) | {"internal": Internal(exact_tools=None)}
        # A tool's task does not see the state, which may have this run's text already. The next task does.
        return self._takeover_update("") | {"internal": Internal(exact_tools=None, needs_instructions=True)}

    async def _instructions_text(self, ctx: Context) -> str:
        return self.instructions if isinstance(self.instructions, str) else await self.instructions.text(ctx)

    async def _instructions_after_handoff(self, state: AgentState[Any], ctx: Context) -> dict[str, Any]:
        written = state.internal.get("written_instructions", {})
        text = written[self.name] if self.name in written else await self._instructions_text(ctx)
        internal = Internal(needs_instructions=False, written_instructions={**written, self.name: text})
        return {"instructions": text, "internal": internal}

    def _instructions_update(self, state: AgentState[Any], wanted: str, ctx: Context) -> dict[str, Any]:
        old, new = ([Message(role="user", content=text or "")] for text in (state.instructions, wanted))
        committed_turns = int(any(message.agent for message in reversed(state.messages)))
        if self._on_new_instructions == "replace" or not frozen_prefix_change(old, new, committed_turns):
            return {"instructions": wanted}
        what = f"Thread {ctx.thread!r} began with other instructions than agent {self.name!r} now has"
        remedy = 'Start a new thread, or change them with Agent(on_new_instructions="replace").'
        if self._on_new_instructions == "refuse":
            raise InvalidInput(f"{what}. {remedy}")
        log.warning("%s, and keeps its own. %s", what, remedy)
        return {}

    def _team(self) -> "dict[str, Agent[Any]]":
        """This agent, and all that a conversation can reach from it by handoffs."""
        team: dict[str, Agent[Any]] = {self.name: self}
        members: list[Agent[Any]] = [self]
        for member in members:
            for other in member._linked_agents(Handoff):
                if other.name not in team:
                    members.append(other)
                if team.setdefault(other.name, other) is not other:
                    raise GraphError(
                        f"Agent {self.name!r} can hand over to two agents named {other.name!r}. Rename one."
                    )
        return team

    def _member(self, name: str | None) -> "Agent[Any]":
        if name is None or name == self.name:
            return self
        if name not in (team := self._team()):
            raise GraphError(f"The conversation is with agent {name!r}. Restore the handoff to it, and resume the run.")
        return team[name]

    def _linked_agents(self, kind: "type[Handoff | Delegate]") -> "Iterator[Agent[Any]]":
        return (tool.agent for tool in self._toolbox.fixed.values() if isinstance(tool, kind))

    def _middleware_for(self, speaker: "Agent[Any]") -> list[Middleware]:
        """This agent's middleware still applies after a handoff, outside that of the agent that is speaking."""
        return self._middleware + [layer for layer in speaker._middleware if layer not in self._middleware]

    def _has_tool_middleware(self) -> bool:
        """Whether this agent, or one that it can reach by handoffs or as a tool, has middleware around its tools."""
        agents: list[Agent[Any]] = [self]
        for agent in agents:
            reached = dict.fromkeys([*agent._linked_agents(Handoff), *agent._linked_agents(Delegate)])
            agents += [other for other in reached if other not in agents]
        return any(type(layer).tool is not Middleware.tool for agent in agents for layer in agent._middleware)

    # What the Runtime asks of a graph.

    def _read_input(self, given: Any) -> dict[str, Any]:
        update = read_input(given)
        for name in update["internal"].get("exact_tools") or ():
            if not any(member._toolbox.may_have(name) for member in self._team().values()):
                raise self._toolbox.lacks(name, self._toolbox.fixed)
        return update

    def _preflight(self, limits: Limits) -> None:
        for member in self._team().values():
            member._toolbox.check()
            for model in filter(None, (member._model, member._summarizer)):
                check_ready(model)
                require_price(member.name, model, limits)

    def _children(self) -> "Iterator[Graph[Any]]":
        tools = (tool for member in self._team().values() for tool in member._toolbox.fixed.values())
        return (tool.graph for tool in tools if isinstance(tool, ChildRunTool))

    def _check_options(self) -> None:
        def refuse(what: str) -> GraphError:
            return GraphError(f"In agent {self.name!r}, {what}")

        if not isinstance(self.instructions, str | InstructionsFunction):
            raise refuse(f"instructions must be text or a function of ctx, not {self.instructions!r:.60}.")
        sizes = {"context_tokens": self._context_tokens, "max_result_chars": self._max_result_chars}
        for option, size in sizes.items():
            if size is not None and not (isinstance(size, int) and size > 0):
                raise refuse(f"{option} must be a whole number from 1 up, or None, not {size!r}.")
        if not isinstance(self._output_repairs, int) or self._output_repairs < 0:
            raise refuse(f"output_repairs must be a whole number from 0 up, not {self._output_repairs!r}.")
        if self._summarizer and self._context_tokens is None:
            raise refuse("compact= needs context_tokens=, which says when to summarize.")
        if self._on_new_instructions not in (choices := get_args(OnNewInstructions)):
            hint = did_you_mean(self._on_new_instructions, choices)
            raise refuse(f"on_new_instructions cannot be {self._on_new_instructions!r}. {hint}")
        if not isinstance(self._inbox, str | None):
            raise refuse(f'inbox is the name of a signal, as in inbox="message", not {self._inbox!r}.')
        for layer in self._middleware:
            if not isinstance(layer, Middleware):
                raise refuse(f"middleware are instances of subclasses of Middleware, not {layer!r:.60}.")


class Delegate(ChildRunTool):
    """An agent as a tool. Each call is a child run on a thread of its own."""

    def __init__(self, agent: "Agent[Any]", name: str | None = None, description: str | None = None, **options: Any):
        def delegate(task: str) -> NoReturn:
            """
            Args:
                task: What to do, with all that is needed to do it. The agent sees nothing else of this conversation.
            """
            raise TypeError("An agent cannot be called. Run it: rt.run(agent, task).")

        description = description or agent.description or f"Give a task to the agent {agent.name}."
        super().__init__(agent, delegate, name=name or name_of_tool(agent), description=description, **options)
        self.agent = agent

    def _input(self, values: Mapping[str, Any]) -> Any:
        return values["task"]

    def _is_for_model(self, error: RunFailed, report: Report) -> bool:
        return failed_with(error.run, *CHILD_ERRORS)

    def _has_tool_middleware(self) -> bool:
        return self.agent._has_tool_middleware()


class Handoff(Tool[..., Any]):
    """Gives the conversation to another agent. It only tells the model: the node that calls it changes the state."""

    def __init__(self, agent: "Agent[Any]") -> None:
        async def transfer() -> str:
            return f"{agent.name} has the conversation now."

        description = f"Hand the conversation over to the agent {agent.name}. {agent.description}".strip()
        super().__init__(
            transfer, name=f"transfer_to_{name_of_tool(agent)}"[:64], description=description, idempotent=True
        )
        self.agent = agent
        self._its_tools = agent._toolbox  # they run in this agent's runs, and the search for an undo stops at a graph

    def _checked(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        return {}


async def _answer(job: Job, tool: Tool[..., Any] | None, call: ToolCall, ctx: Context, *, ends_task: bool) -> Message:
    """Answer `call`, which is the job's own call as the middleware passed it on."""
    if not isinstance(call, ToolCall) or call.name != job.call.name:
        raise GraphError(
            f"A middleware passed on {call!r:.80} for a call of {job.call.name!r}. It may change the arguments, or "
            "answer the call itself, but not call another tool."
        )
    if job.refusal:
        return result_of(call, job.refusal, tool_is_error=True)
    if tool is None and job.delegated:  # its run may be half done, and only it can say how far it got
        raise GraphError(f"Agent {job.agent!r} is waiting for the agent {call.name!r}. Restore that tool, and resume.")
    return await answer_call(tool, call, job.approval, ctx, ends_task=ends_task)


def _as_source(given: Any) -> Any:
    return (
        Delegate(given) if isinstance(given, Agent) else WorkflowTool(given) if isinstance(given, Workflow) else given
    )


def _resolved(model: Model | str) -> Model:
    if isinstance(model, str):
        return resolve(model)
    if isinstance(model, type):
        raise GraphError(f"A model is an instance, and {model.__name__} is a class. Write {model.__name__}(...).")
    if not isinstance(model, Model):
        raise GraphError(f'A model is a string like "openai:gpt-5.5", or has a `complete` method, not {model!r:.60}.')
    return model


def model_of(agent: "Agent[Any]") -> Model:
    return agent._model


async def why_call_cannot_run(graph: Graph[Any], job: object, arguments: Mapping[str, Any] | None = None) -> str | None:
    """For `check` and `replay`: why this code would refuse a stored tool task. `arguments` replace the model's."""
    if not isinstance(graph, Agent) or not isinstance(job, Job) or job.refusal:
        return None
    if (agent := graph._team().get(job.agent)) is None:
        return f"The agent {job.agent!r}, which called {job.call.name!r}, is gone."
    if (tool := await agent._toolbox.find(job.call.name)) is None:
        return f"Agent {job.agent!r} no longer has the tool {job.call.name!r}."
    try:
        tool._checked(json.loads(job.call.arguments or "{}") if arguments is None else arguments, from_json=True)
    except (InvalidInput, ValueError) as error:
        return str(error)
    return None
