"""Perdure as a durable engine of pydantic-ai.

pydantic-ai hands an engine *operations*: model requests, tool calls and the durable methods of capabilities. It makes
operations only of the calls of toolsets that the agent was built with and that have ids. So it is shown one empty
toolset, the relay, and every call of every toolset is passed through that.
"""

import copy
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import ValidationError
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolApproved, ToolDefinition, ToolDenied
from pydantic_ai.agent import AbstractAgent, EventStreamHandler, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    BoundDurableOperation,
    CapabilityOperationId,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
    JournalOperationNamer,
    ModelRequestId,
    ToolsetCallToolId,
    ToolsetCallToolParams,
    conversation_id_from_run_id,
    durable_unit_scope,
)
from pydantic_ai.exceptions import ApprovalRequired, ModelRetry, SkipToolValidation, ToolFailed
from pydantic_ai.messages import ModelResponse, SystemPromptPart, ToolCallPart, UserPromptPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import (
    AbstractToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_core import SchemaValidator, core_schema

from perdure_checkpoint.system import bound
from perdure_graph.errors import GraphError, ReplayMismatch, Suspended

from ...agents import CallingNode, plain
from ..bodies import stop_if_lost
from ..calls import Call, Reply, Result
from ..fresh import fresh_places
from ..runs import AgentRun, records_of
from ..settings import ToolSettings
from .inner_runs import note_adapted, watching_inner_runs
from .messages import message_of, text_of
from .outputs import output_functions, recorded_output

_ANY_ARGUMENTS = SchemaValidator(core_schema.any_schema())
_RETURNED = "tool_return"  # the kind of pydantic-ai's record of a call that returned

_CALL: ContextVar[ToolCallPart | None] = ContextVar("perdure_pydantic_ai_call", default=None)


class PerdureDurability(BaseDurabilityCapability[Any]):
    """A capability that records an agent's model calls and tool calls, whenever it runs inside a node or workflow.

    `tools` gives a tool, by name, the options of `@tool`. The other parameters are those of pydantic-ai's own engines.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Perdure",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        control_flow_error_types=(Suspended,),
        nondeterminism_error_types=(ReplayMismatch,),
    )

    def __init__(
        self,
        *,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[Any] | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._settings, self._relay, self._lent = ToolSettings(tools), _Relay(id="perdure"), Counter[str]()
        self._run: AgentRun | None = None  # set on the copy that one run has
        self._models: dict[str, Model] = {}

    @property
    def in_durable_context(self) -> bool:
        return self._run is not None or CallingNode.find() is not None

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        return super().for_agent(_WithRelay(agent, self._relay))

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        if (run := self._begin(ctx)) is None:
            return self
        note_adapted(ctx)
        # Before pydantic-ai starts tasks of its own. A mismatch would wait to see whether one came for the record.
        try:
            await records_of(run).start()
        except BaseException:
            run.fail()
            raise
        own = copy.copy(self)
        own._run, own._models = run, {}
        return own

    def get_default_conversation_id(self, run_id: str) -> str | None:
        """An id that is made here is new on each try. So it is noted, to tell it from one that a caller gives.

        pydantic-ai calls this for every run, and in the caller's task, which `for_run` is not in.
        """
        if (node := CallingNode.find()) is None:
            return None
        node.memory["own conversation", made := conversation_id_from_run_id(run_id)] = True
        node.memory["fresh ids", run_id] = fresh_places()
        return made

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _Backend(self._perform)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        relay = super().get_wrapper_toolset(self._relay)
        return _Recorded(toolset, self._run, relay) if self._run and relay else None

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        try:
            self._lend(ctx.model)
            return await super().wrap_run(ctx, handler=handler)
        except BaseException:
            if self._run:
                self._run.fail()
            raise
        finally:
            for key in self._models:
                self._lent[key] -= 1
                if not self._lent[key]:
                    self.register_model(key, _NO_MODEL)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        self._lend(request_context.model)
        return await super().wrap_model_request(ctx, request_context=request_context, handler=handler)

    async def wrap_tool_execute(self, ctx: RunContext[Any], *, call: ToolCallPart, **others: Any) -> Any:
        if (
            self._run
            and not ctx.tool_call_approved
            and records_of(self._run).was_held(call.tool_name, call.tool_call_id)
        ):
            raise ApprovalRequired
        with bound(_CALL, call):
            return await super().wrap_tool_execute(ctx, call=call, **others)

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        try:
            return await handler(args)
        except (ValidationError, ModelRetry, ToolFailed):
            # A validator may refuse a call because it was made, or the tool may have other parameters by now.
            if self._run and records_of(self._run).is_on_record(call.tool_name, call.tool_call_id):
                raise SkipToolValidation(_Unchecked(call.args_as_dict())) from None
            raise

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        if not (self._run and output_context.has_function) or ctx.partial_output:
            return await handler(output)
        return await recorded_output(self._run, ctx, output_context, output, handler, PerdureDurability.from_agent)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Approvals that nothing else would handle go to the inbox."""
        if not self._run or not requests.approvals:
            return None
        for call in requests.approvals:
            await records_of(self._run).hold(call.tool_call_id)
        if not ctx.agent or _returns_requests(ctx.agent.output_type):
            return None
        approvals: dict[str, Any] = {}
        for call in requests.approvals:
            tool = ctx.tool_manager and ctx.tool_manager.get_tool_def(call.tool_name)
            arguments, schema = call.args_as_dict(), tool.parameters_json_schema if tool else {}
            function = _function_of((ctx.tool_manager.tools or {}).get(call.tool_name)) if ctx.tool_manager else None
            decision = await self._run.approve(
                Call(call.tool_call_id, call.tool_name, arguments, schema, function=function)
            )
            if isinstance(decision, Result):
                approvals[call.tool_call_id] = ToolDenied(decision.text)
            else:
                edited = None if decision == arguments else dict(decision)
                approvals[call.tool_call_id] = ToolApproved(override_args=edited)
        return requests.build_results(approvals=approvals)

    def _begin(self, ctx: RunContext[Any]) -> AgentRun | None:
        parts = [ctx.prompt] if isinstance(ctx.prompt, str) else list(ctx.prompt or ())
        prompt = [part if isinstance(part, str) else getattr(part, "identifier", None) for part in parts]
        earlier = [getattr(part, "content", None) for message in ctx.messages for part in message.parts]
        conversation = hash(tuple(each for each in earlier if isinstance(each, str)))
        ids = {"metadata": ctx.metadata, "user_id": ctx.user_id}
        memory = node.memory if (node := CallingNode.find()) else {}
        if ("own conversation", ctx.conversation_id) not in memory:
            ids["conversation_id"] = ctx.conversation_id
        fresh, settings = memory.pop(("fresh ids", ctx.run_id), ()), self._settings
        users = (part for message in ctx.messages for part in message.parts if isinstance(part, UserPromptPart))
        said, before = text_of(parts), [text_of(part.content) for part in users]
        return AgentRun.begin(
            self.name,
            prompt,
            said,
            settings,
            context=ctx.deps,
            conversation=conversation,
            owner=settings,
            ids=ids,
            fresh=fresh,
            said_before=before,
        )

    def _lend(self, model: Any) -> None:
        """pydantic-ai takes only models that are registered, and a run may bring its own. It is, until the run ends."""
        key = f"perdure-{id(model)}"
        if self._run and key not in self._models and not (self.agent and model is self.agent.model):
            self._models[key] = model
            self._lent[key] += 1
            self.register_model(key, model)

    async def _perform(self, operation: DurableOperation[Any, Any, Any], params: Any) -> Any:
        kind, codec = operation.operation_id, operation.result_codec
        ctx = getattr(params, "run_context", None) or params.ctx
        own = PerdureDurability.from_run_context(ctx) or self
        if (run := own._run or self._begin(ctx)) is None:
            return await operation.handler(params)

        async def unit(given: Any = params) -> Any:
            with durable_unit_scope():
                return codec.dump(await operation.handler(given))

        live: list[Any] = []

        async def request() -> Reply:
            with durable_unit_scope():
                live.append(result := await operation.handler(params))
            response = result if isinstance(result, ModelResponse) else result.response
            return Reply(codec.dump(result), message_of(response, ctx.agent and ctx.agent.name))

        if isinstance(kind, ToolsetCallToolId):
            return codec.load(await _call_tool(run, params, unit))
        if isinstance(kind, ModelRequestId):
            data = await run.model(request, _instructions_in(params))
            return live[-1] if live else codec.load(data)
        # What a capability does may be an effect. The rest only asks a model, or reports events.
        name = JournalOperationNamer("").operation_name(kind).removeprefix("__")
        place = call.tool_call_id if (call := _CALL.get()) else ""
        return codec.load(await run.step(name, place, unit, idempotent=not isinstance(kind, CapabilityOperationId)))


def _instructions_in(params: Any) -> str:
    """Less those that a function gives. They come from the context, or from data that the run's own calls change."""
    parts = [part for part in params.model_request_parameters.instruction_parts or () if not part.dynamic]
    parts += (part for first in params.messages[:1] for part in first.parts if isinstance(part, SystemPromptPart))
    return "\n".join(part.content for part in parts)


def _no_model(*request: object) -> ModelResponse:
    raise GraphError("The agent has no model. Give one to it, or to its run.")


_NO_MODEL = FunctionModel(_no_model)


class _WithRelay(WrapperAgent[Any, Any]):
    """The agent as the base class sees it, which would refuse one with no name or no model."""

    def __init__(self, wrapped: AbstractAgent[Any, Any], relay: AbstractToolset[Any]) -> None:
        super().__init__(wrapped)
        self._toolsets = [relay]

    toolsets = property(lambda self: self._toolsets)
    name = property(lambda self: self.wrapped.name or "agent")
    model = property(lambda self: self.wrapped.model or _NO_MODEL)


class _Backend(DurableOperationBackend[Any]):
    def __init__(self, perform: Callable[[DurableOperation[Any, Any, Any], Any], Awaitable[Any]]) -> None:
        self._perform = perform

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> BoundDurableOperation[Any, Any, Any]:
        return _Bound(operation, self._perform)

    def config_for_tool(
        self, operation: Any, *, tool: object | None, tool_name: str
    ) -> dict[str, Any] | Literal[False]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


class _Bound(BoundDurableOperation[Any, Any, Any]):
    def __init__(self, operation: DurableOperation[Any, Any, Any], perform: Callable[..., Awaitable[Any]]) -> None:
        self._operation, self._perform = operation, perform

    @property
    def operation(self) -> DurableOperation[Any, Any, Any]:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        return await self._perform(self._operation, params)


class _Unchecked(dict[str, Any]):
    """Arguments that have yet to be validated, if the call turns out to need making."""


@dataclass(kw_only=True)
class _Relayed(ToolsetTool[Any]):
    """`original` is None for a tool that has been removed."""

    original: ToolsetTool[Any] | None


class _Relay(FunctionToolset[Any]):
    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        if tool.original is None:
            raise ToolFailed(f"The tool {name!r} is no longer available.")
        if isinstance(tool_args, _Unchecked):
            try:
                tool_args = tool.args_validator.validate_python(dict(tool_args), context=ctx.validation_context)
            except ValidationError as error:
                raise ModelRetry(str(error)) from None
        try:
            with watching_inner_runs(ctx):
                return await tool.toolset.call_tool(name, tool_args, ctx, tool.original)
        except Exception as error:
            stop_if_lost(error)  # a tool's timeout arrives here as a ModelRetry
            raise


@dataclass
class _Recorded(WrapperToolset[Any]):
    run: AgentRun
    relay: AbstractToolset[Any]

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = dict(await super().get_tools(ctx))
        if renamed := {name: names for name, tool in tools.items() if (names := _former_names(name, tool))}:
            self.run.tools = self.run.tools.renamed(renamed)
        functions = {name: _function_of(tool) for name, tool in tools.items()}
        functions |= {fn.__name__: fn for fn in output_functions(ctx.agent.output_type)} if ctx.agent else {}
        self.run.check_tools(list(functions), functions | _instruction_functions(ctx.agent))
        for name in await records_of(self.run).removed_tools(tools):
            about = {"tool_def": ToolDefinition(name=name), "max_retries": 1, "args_validator": _ANY_ARGUMENTS}
            tools[name] = _Relayed(toolset=self, original=None, **about)  # type: ignore[arg-type]
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not isinstance(tool, _Relayed):
            about = {"max_retries": tool.max_retries, "args_validator": tool.args_validator}
            # The relay would not pass on a call that opts out, which may still need an approval.
            definition = replace(tool.tool_def, durable=None) if tool.tool_def.durable is False else tool.tool_def
            tool = _Relayed(toolset=self.wrapped, tool_def=definition, original=tool, **about)  # type: ignore[arg-type]
        return await self.relay.call_tool(name, tool_args, ctx, tool)


def _function_of(tool: Any) -> Any:
    """The user's function, or else the toolset that has the tool, such as an MCP server."""
    while source := getattr(tool, "source_tool", None):
        tool = source
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return getattr(schema, "function", None) or (tool and tool.toolset)


def _instruction_functions(agent: Any) -> dict[str, Any]:
    given = [getattr(each, "instruction", each) for each in getattr(agent, "_instructions", ())]
    given += [runner.function for runner in getattr(agent, "_system_prompt_functions", ())]
    return {f"instructions {number}": fn for number, fn in enumerate(filter(callable, given), 1)}


def _former_names(name: str, tool: Any) -> list[str]:
    """What a tool was called before each toolset that prefixed or renamed it."""
    names, seen = [name], set()
    while tool is not None:
        toolset = tool.toolset
        while toolset is not None and id(toolset) not in seen:
            seen.add(id(toolset))
            if isinstance(toolset, PrefixedToolset):
                names.append(names[-1].removeprefix(f"{toolset.prefix}_"))
            elif isinstance(toolset, RenamedToolset):
                names.append(toolset.name_map.get(names[-1], names[-1]))
            toolset = getattr(toolset, "wrapped", None)
        tool = getattr(tool, "source_tool", None)
    return names[1:]


async def _call_tool(run: AgentRun, params: ToolsetCallToolParams, unit: Callable[[Any], Awaitable[Any]]) -> Any:
    """pydantic-ai's record of the call. That of a plain result is stored as the result alone."""
    assert isinstance(params.tool, _Relayed)
    made, definition = _CALL.get(), (params.tool.original or params.tool).tool_def
    # What the model wrote is the same on every try, which a default or a validator's result need not be.
    arguments = made.args_as_dict() if made and made.tool_name == params.name else plain(params.tool_args)
    call = Call(
        params.ctx.tool_call_id or "",
        params.name,
        arguments,
        definition.parameters_json_schema,
        function=_function_of(params.tool.original),
    )

    async def invoke(edited: Mapping[str, Any] | None) -> Result:
        data = await unit(params if edited is None else replace(params, tool_args=_Unchecked(edited)))
        if "result" in data:
            rest = {key: value for key, value in data.items() if key != "result" and value is not None}
            return Result(data["result"], None if rest == {"kind": _RETURNED} else rest)
        return Result(data.get("message", data["kind"]), data, is_error=True)

    result = await run.tool(replace(call, values=params.tool_args, runs_an_agent=definition.durable is False), invoke)
    if result.is_error:
        return result.data or {"kind": "tool_failed", "message": result.text}
    if result.edited is not None and not (isinstance(result.value, dict) and "kind" in result.value):
        return (result.data or {}) | {"kind": _RETURNED, "result": result.text}
    return (result.data or {"kind": _RETURNED}) | {"result": result.value}


def _returns_requests(output_type: Any) -> bool:
    members = output_type if isinstance(output_type, Sequence) else getattr(output_type, "__args__", ())
    return output_type is DeferredToolRequests or any(map(_returns_requests, members))
