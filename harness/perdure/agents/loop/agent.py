"""`Agent`: a graph that calls a model, and the tools that it asks for, until it answers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, get_args

from perdure_checkpoint.errors import did_you_mean
from perdure_graph.definition import END, START, Graph, NodeFunction, Steering, Update, takes, writing
from perdure_graph.errors import GraphError
from perdure_graph.functions import Workflow
from perdure_graph.runs import Limits, Run
from perdure_graph.state import fields_of

from ..conversation import Message, Model, check_ready
from ..providers import resolve
from ..tools import Approval, Tool, Toolbox, Toolset, declare_stored_types
from . import notes
from .background_tasks import TASK_TOOLS
from .child_runs import BackgroundDelegate, ChildRunTool, Delegate, WorkflowTool
from .input import read_input
from .instructions import Instructions, InstructionsFunction
from .members import Handoff, Member, OnNewInstructions
from .middleware import Middleware
from .nodes import Nodes, Setup
from .output import OutputType
from .parent_conversation import continuing_node
from .state import AgentState, Output
from .turn import Answering, RecentTurns, require_price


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
        self._settled = RecentTurns()  # a stamp leaves out the attribute of this name
        self._toolbox = Toolbox(name, map(_as_source, tools))
        if any(isinstance(tool, BackgroundDelegate) for tool in self._toolbox.fixed.values()):
            for tool in TASK_TOOLS:
                self._toolbox.add(tool)
        self._check_options()
        for other in handoffs:
            self.add_handoff(other)

        self._steering = Steering(
            "inbox",
            inbox,
            notes.as_notes,
            lambda job: notes.still_waiting(job.call),
            lambda job: job.call.name == notes.WITHDRAW_CALL,
        )
        nodes = Nodes(self._setup)
        self.add_node("begin", nodes.begin)
        self.add_node("inbox", nodes.inbox, to=["model", END])
        self.add_node("model", nodes.model, to=["tool", "model", "inbox", END])
        self.add_node("tool", nodes.tool)
        self._nodes["tool"] = self._nodes["tool"]._replace(starts_early=True)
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
        background: bool = False,
    ) -> Tool[..., Any]:
        """This agent as a tool, for when `tools=[agent]` is not enough. Its one argument is `task`.

        With `background`, the call gives a task's id at once, and the result joins the conversation later. The model
        also gets `check_task`, `wait_for_task`, `message_task` and `cancel_task`.
        """
        kind = BackgroundDelegate if background else Delegate
        return kind(self, name, description, approval=approval, approval_timeout=approval_timeout)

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

    # What its nodes, and other agents, ask of it.

    def _as_member(self) -> Member:
        return Member(
            self.name,
            self.instructions,
            self._on_new_instructions,
            self._model,
            self._summarizer,
            self._toolbox,
            self._retain_recorded_tools,
            self._middleware,
            self._context_tokens,
            self._max_result_chars,
        )

    def _setup(self) -> Setup:
        return Setup(self._as_member(), Answering(self._output_type, self._output_repairs), self._inbox, self._settled)

    # What the Runtime asks of a graph.

    def _read_input(self, given: Any) -> dict[str, Any]:
        update = read_input(given)
        for name in update["internal"].get("exact_tools") or ():
            if not any(member.toolbox.may_have(name) for member in self._as_member().team().values()):
                raise self._toolbox.lacks(name, self._toolbox.fixed)
        return update

    def _preflight(self, limits: Limits) -> None:
        for member in self._as_member().team().values():
            member.toolbox.check()
            for model in filter(None, (member.model, member.summarizer)):
                check_ready(model)
                require_price(member.name, model, limits)

    def _children(self) -> "Iterator[Graph[Any]]":
        tools = (tool for member in self._as_member().team().values() for tool in member.toolbox.fixed.values())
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
