"""`durable`, and the runner that begins an `AgentRun` for each run of such an agent.

An agent alone cannot tell when a run begins, and a `RunConfig` may replace its model. The SDK's runner sees both.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from agents import Agent, Handoff, Model, RunConfig, RunContextWrapper, Tool
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from perdure_checkpoint.system import bound
from perdure_graph.errors import GraphError

from ...agents import CallingNode
from ..fresh import fresh_places
from ..runs import AgentRun, records_of
from ..settings import ToolSettings
from .models import RecordedModel, RecordedProvider, Turn, responses_up_to
from .sessions import RecordedSession, id_of
from .tools import function_of, recorded_tool, removed_tool

A = TypeVar("A", bound=Agent[Any])


class _Scope:
    """What the agents of one run share."""

    def __init__(self, run: AgentRun, agent: str) -> None:
        self.turn, self.settings = Turn(run, agent), run.tools
        self.tools: dict[int, Tool] = {}  # the recorded form of each of the agents' own tools


_SCOPE: ContextVar[_Scope | None] = ContextVar("perdure_openai_agents_run", default=None)


def _current_run() -> AgentRun:
    if (scope := _SCOPE.get()) is None:
        raise GraphError("This RunState comes from a workflow. Go on with it in one, or load it again with from_json.")
    return scope.turn.run


def durable(agent: A, *, tools: Mapping[str, Mapping[str, Any]] | None = None) -> A:
    """A copy of an agent whose model calls and tool calls are recorded, whenever it runs inside a node or workflow.

    That covers the agents that it hands off to, or runs as tools or guardrails. `tools` gives a tool of any of them, by
    name, the options of `@tool`.
    """
    if not isinstance(agent, Agent):
        raise GraphError(f"durable takes an Agent of the OpenAI Agents SDK, not {agent!r:.60}.")
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))
    return _copy(agent, ToolSettings(tools), weakref.WeakValueDictionary())


def _copy(agent: A, settings: ToolSettings, family: "weakref.WeakValueDictionary[int, Any]") -> A:
    """`family` has the copies that were made for one call of `durable`, so that a handoff back finds the same one."""
    made: Any = copy.copy(agent)
    made.__class__ = type(agent) if isinstance(agent, _Durable) else _durable_class(made.__class__)
    made._original, made._settings, made._family = agent, settings, family
    family[id(agent)] = made
    return made  # type: ignore[no-any-return]


@functools.cache
def _durable_class(cls: Any) -> type:
    return type(cls.__name__, (_Durable, cls), {})


class _Durable(Agent[Any]):
    _settings: ToolSettings
    _family: "weakref.WeakValueDictionary[int, Any]"

    @property
    def model(self) -> Any:
        model, scope = vars(self)["model"], _SCOPE.get()
        return RecordedModel(model, scope.turn) if scope and isinstance(model, Model) else model

    @model.setter
    def model(self, model: Any) -> None:
        vars(self)["model"] = model.wrapped if isinstance(model, RecordedModel) else model

    @property
    def handoffs(self) -> Any:
        handoffs = vars(self)["handoffs"]
        if not hasattr(self, "_family") or CallingNode.find() is None:
            return handoffs
        return [self._handoff(each) if isinstance(each, Handoff) else self._relative(each) for each in handoffs]

    @handoffs.setter
    def handoffs(self, handoffs: Any) -> None:
        vars(self)["handoffs"] = handoffs

    def clone(self, **changes: Any) -> Any:
        made: Any = super().clone(**{"handoffs": vars(self)["handoffs"]} | changes)
        made._settings, made._family = self._settings, self._family
        return made

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        tools = await super().get_all_tools(run_context)
        if (scope := _SCOPE.get()) is None:
            if CallingNode.find() is None:
                return tools
            if not isinstance(get_default_agent_runner(), _Runner):
                raise GraphError("The SDK's default runner was replaced after durable() had set it. Replace it first.")
            return [recorded_tool(tool, _current_run) for tool in tools]  # for a `RunState` that is being loaded
        run, names, own = scope.turn.run, [tool.name for tool in tools], set(map(id, self.tools))
        scope.turn.agent, run.tools = self.name, self._settings.over(scope.settings)
        scope.turn.instructions = self.instructions if isinstance(self.instructions, str) else ""
        if not scope.tools:
            run.tools.warn_of_misspellings({*names, *_tools_within_reach(self, set())})
        functions = {tool.name: function_of(tool) for tool in tools}
        functions |= {f"handoff {number}": each for number, each in enumerate(vars(self)["handoffs"], 1)}
        run.check_tools(names, functions | ({"instructions": self.instructions} if callable(self.instructions) else {}))
        recorded = [scope.tools.get(id(tool)) or recorded_tool(tool, _current_run) for tool in tools]
        scope.tools |= {id(tool): each for tool, each in zip(tools, recorded, strict=True) if id(tool) in own}
        handoffs = [
            each.tool_name if isinstance(each, Handoff) else Handoff.default_tool_name(each)
            for each in vars(self)["handoffs"]
        ]
        removed = await records_of(run).removed_tools(names, handoffs)
        return recorded + [removed_tool(name, _current_run) for name in removed]

    def _relative(self, agent: Any) -> Any:
        if isinstance(agent, _Durable) or not isinstance(agent, Agent):
            return agent
        return self._family.get(id(agent)) or _copy(agent, self._settings, self._family)

    def _handoff(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        made: Any = copy.copy(handoff)

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Any:
            return self._relative(await handoff.on_invoke_handoff(context, arguments))

        # A saved `RunState` finds its agent again through this reference.
        if target := (reference := getattr(handoff, "_agent_ref", None)) and reference():
            made._target = self._relative(target)
            made._agent_ref = weakref.ref(made._target)
        made.on_invoke_handoff = invoke
        return made  # type: ignore[no-any-return]


class _Runner(AgentRunner):
    """Passes each run on to the runner that was there before, and changes only those of durable agents in a node."""

    def __init__(self, wrapped: AgentRunner) -> None:
        self._wrapped = wrapped

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        with _recording(starting_agent, input, options) as agent:
            return await self._wrapped.run(agent, input, **options)

    def run_sync(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        with _recording(starting_agent, input, options) as agent:
            return self._wrapped.run_sync(agent, input, **options)

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        with _recording(starting_agent, input, options) as agent:
            result = self._wrapped.run_streamed(agent, input, **options)
            if (scope := _SCOPE.get()) and (task := result.run_loop_task):
                run = scope.turn.run
                task.add_done_callback(lambda _: run.fail() if task.cancelled() or task.exception() else None)
            return result


@contextmanager
def _recording(agent: Any, input: Any, options: dict[str, Any]) -> Iterator[Any]:
    """Begins a run, puts recording forms of its models and session in `options`, and gives the agent to run."""
    around, run, owner = _SCOPE.get(), None, getattr(agent, "_original", agent)
    if around and not isinstance(agent, _Durable):
        agent = _copy(agent, around.settings, weakref.WeakValueDictionary())
    elif not isinstance(agent, _Durable) and CallingNode.find() and _leads_to_durable(agent, set()):
        agent = _copy(agent, ToolSettings(), weakref.WeakValueDictionary())
    if isinstance(agent, _Durable):
        context = options.get("context")
        context = context.context if isinstance(context, RunContextWrapper) else context
        settings = agent._settings.over(around.settings) if around else agent._settings
        given, session = options.get("run_config") or {}, options.get("session")
        config = given if isinstance(given, RunConfig) else RunConfig(**given)
        ids: dict[str, Any] = {"session_id": id_of(session), "conversation_id": options.get("conversation_id")}
        ids |= {"group_id": config.group_id, "trace_metadata": config.trace_metadata}
        kept_in = ids["session_id"] or id(session), str(getattr(session, "db_path", ""))
        conversation = _earlier_items(input), kept_in, ids["conversation_id"], options.get("previous_response_id")
        *earlier, prompt = _user_contents(input) or [""]
        before = [*responses_up_to(options.get("previous_response_id")), *map(_text_of, earlier)]
        run = AgentRun.begin(
            agent.name,
            prompt,
            _text_of(prompt),
            settings,
            context=context,
            conversation=conversation,
            owner=owner,
            ids=ids,
            fresh=fresh_places(),
            said_before=before,
        )
    if scope := run and _Scope(run, agent.name):
        model = RecordedModel(config.model, scope.turn) if isinstance(config.model, Model) else config.model
        provider = RecordedProvider(config.model_provider, scope.turn)
        options["run_config"] = dataclasses.replace(config, model=model, model_provider=provider)
        if session is not None:
            options["session"] = RecordedSession(session, scope.turn.run)
    try:
        with bound(_SCOPE, scope or None):
            yield agent
    except BaseException:
        if run:
            run.fail()
        raise


def _leads_to_durable(agent: Any, seen: set[int]) -> bool:
    """Whether a handoff can reach a durable agent. Its calls can be found again only if those before them can."""
    if isinstance(agent, Handoff):
        agent = (reference := getattr(agent, "_agent_ref", None)) and reference()
    if not isinstance(agent, Agent) or id(agent) in seen:
        return False
    seen.add(id(agent))
    return isinstance(agent, _Durable) or any(_leads_to_durable(each, seen) for each in agent.handoffs)


def _tools_within_reach(agent: Any, seen: set[int]) -> Iterator[str]:
    """The names of an agent's tools, and of those of the agents that it hands off to or runs as tools."""
    if isinstance(agent, Handoff):
        agent = (reference := getattr(agent, "_agent_ref", None)) and reference()
    if isinstance(agent, Agent) and id(agent) not in seen:
        seen.add(id(agent))
        yield from (tool.name for tool in agent.tools)
        for other in (*vars(agent)["handoffs"], *(getattr(tool, "_agent_instance", None) for tool in agent.tools)):
            yield from _tools_within_reach(other, seen)


def _earlier_items(input: Any) -> int | None:
    """Stands for all of the input but the prompt that ends it."""
    if not isinstance(input, list):
        return None if isinstance(input, str) else id(input)
    ends_in_prompt = bool(input) and isinstance(input[-1], dict) and input[-1].get("role") == "user"
    return hash(repr(input[:-1] if ends_in_prompt else input))


def _user_contents(input: Any) -> list[Any]:
    """Those of the user's messages, of which the last is the prompt. A run that goes on from a `RunState` has none."""
    items = input if isinstance(input, list) else [{"role": "user", "content": input}] * isinstance(input, str)
    return [item.get("content") or "" for item in items if isinstance(item, dict) and item.get("role") == "user"]


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if isinstance(part, dict) and "text" in part)
