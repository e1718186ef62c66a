"""Records the calls of the SDK's tools. Those that OpenAI runs itself are part of a reply, and need nothing."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

from agents import (
    AgentsException,
    ApplyPatchResult,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    LocalShellTool,
    ShellResult,
    ShellTool,
    Tool,
    ToolOriginType,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    ToolTimeoutError,
)
from agents.function_schema import function_schema
from agents.tool import (
    get_function_tool_origin,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from perdure_checkpoint.codec import Codec, hints_of
from perdure_checkpoint.errors import NotStorable
from perdure_graph.errors import GraphError

from ...agents import CallingNode, ModelError, plain
from ..calls import Call, Result
from ..runs import AgentRun, records_of
from ..tool_calls import NOT_FOR_A_MODEL

_OUTPUTS = (ToolOutputText, ToolOutputImage, ToolOutputFileContent, ShellResult, ApplyPatchResult)

# A `RunState` keeps its tools from one run to the next, so a tool looks for its run when it is called.
CurrentRun: TypeAlias = Callable[[], AgentRun]


def recorded_tool(tool: Tool, run: CurrentRun) -> Tool:
    if isinstance(tool, FunctionTool):
        return _function_tool(tool, run)
    if isinstance(tool, ComputerTool):
        raise GraphError(
            "A ComputerTool's actions cannot be recorded, so a replay would repeat them. Run it in a step."
        )
    made: Any = copy.copy(tool)
    if getattr(tool, "executor", True):  # a shell with none runs at OpenAI
        _keep_approvals(made, run)
    if isinstance(tool, CustomTool):
        made.on_invoke_tool = _local(run, tool.name, tool.on_invoke_tool, lambda _, text: {"input": text})
    elif isinstance(tool, ShellTool | LocalShellTool) and tool.executor:
        made.executor = _local(run, tool.name, tool.executor, lambda request: plain(request.data.action))
    elif isinstance(tool, ApplyPatchTool):
        made.editor = _Editor(run, tool)
    return made  # type: ignore[no-any-return]


def function_of(tool: Tool) -> Any:
    """The user's function, or else the agent that the tool runs, or else the tool."""
    return getattr(tool, "__wrapped__", None) or getattr(tool, "_agent_instance", None) or tool


def removed_tool(name: str, run: CurrentRun) -> Tool:
    async def gone(context: ToolContext[Any], arguments: str) -> str:
        return f"The tool {name!r} is no longer available."

    return _function_tool(FunctionTool(name, "", {"type": "object"}, gone, strict_json_schema=False), run)


def _function_tool(tool: FunctionTool, run: CurrentRun) -> FunctionTool:
    """The SDK would turn an error or a timeout into a result before the step saw it, so both are handled out here."""
    made, bare = copy.copy(tool), set_function_tool_failure_error_function(copy.copy(tool), None)
    origin = get_function_tool_origin(tool)
    runs_an_agent = bool(origin and origin.type is ToolOriginType.AGENT_AS_TOOL)
    timeout = None if runs_an_agent else tool.timeout_seconds
    fn = getattr(tool, "__wrapped__", None)
    codec = _codec(fn if inspect.isroutine(fn) else None)

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        async def call(edited: Mapping[str, Any] | None) -> Result:
            output = await bare.on_invoke_tool(context, text if edited is None else json.dumps(edited))
            return Result(output) if runs_an_agent else _result_of(output, codec)

        about = Call(
            context.tool_call_id, tool.name, _parsed(text), tool.params_json_schema, None, timeout, runs_an_agent, fn
        )
        if inspect.isfunction(fn) and run().tools.of(tool.name):
            about = about.validated_by(function_schema(fn, strict_json_schema=False).params_pydantic_model)
        try:
            return _output_of(await run().tool(about, call), codec)
        except (*NOT_FOR_A_MODEL, ModelError) as error:
            if isinstance(error, AgentsException):
                raise
            raise _let_through(error) from error.__cause__
        except Exception as error:
            if timeout and type(error) is TimeoutError:
                return await _timed_out(tool, context, ToolTimeoutError(tool.name, timeout))
            told = await maybe_invoke_function_tool_failure_error_function(
                function_tool=tool, context=context, error=error
            )
            if told is None:
                raise
            return told

    made.on_invoke_tool, made.timeout_seconds = invoke, None
    _keep_approvals(made, run)
    return made


def _let_through(error: Any) -> Exception:
    """The same error, of a class that the SDK takes for its own. It would wrap any other in a `UserError`."""
    made: Exception = Exception.__new__(_with_sdk_base(error.__class__))
    made.args, made.__dict__ = error.args, {"run_data": None, **vars(error)}
    return made.with_traceback(error.__traceback__)


@lru_cache(64)
def _with_sdk_base(cls: Any) -> Any:
    return type(cls.__name__, (cls, AgentsException), {"__module__": cls.__module__})


def _keep_approvals(tool: Any, run: CurrentRun) -> None:
    """Has `needs_approval` say of a call what it said on the first try, so that a replay is interrupted as that was."""
    if (rule := getattr(tool, "needs_approval", None)) is None or not (
        rule or ((node := CallingNode.find()) and node.has_records)
    ):
        return

    async def needs_approval(context: Any, arguments: Any, call_id: str) -> bool:
        if not records_of(run()).was_held(tool.name, call_id):
            if records_of(run()).is_on_record(tool.name, call_id):
                return False
            needed = rule(context, arguments, call_id) if callable(rule) else rule
            if not (await needed if inspect.isawaitable(needed) else needed):
                return False
        await records_of(run()).hold(call_id)
        return True

    tool.needs_approval = needs_approval


async def _timed_out(tool: FunctionTool, context: ToolContext[Any], error: ToolTimeoutError) -> Any:
    if tool.timeout_behavior == "raise_exception":
        raise error
    told = tool.timeout_error_function(context, error) if tool.timeout_error_function else str(error)
    return await told if inspect.isawaitable(told) else told


def _local(run: CurrentRun, name: str, fn: Callable[..., Any], describe: Callable[..., Any]) -> Callable[..., Any]:
    """For a tool whose arguments are not JSON. Its calls are known by their arguments, which cannot be edited."""

    async def invoke(*args: Any) -> Any:
        async def call(edited: Mapping[str, Any] | None) -> Result:
            if edited is not None:
                return Result(f"The call was not made, since those of {name!r} cannot be edited.", is_error=True)
            output = fn(*args)
            return _result_of(await output if inspect.isawaitable(output) else output, _codec(None))

        holder = getattr(args[0], "data", args[0])
        call_id = getattr(holder, "call_id", None) or getattr(holder, "tool_call_id", None) or name
        return _output_of(await run().tool(Call(call_id, name, describe(*args)), call), _codec(None))

    return invoke


class _Editor:
    def __init__(self, run: CurrentRun, tool: ApplyPatchTool) -> None:
        def describe(operation: Any) -> dict[str, Any]:
            names = (field.name for field in dataclasses.fields(operation) if field.name != "ctx_wrapper")
            return {name: getattr(operation, name) for name in names}

        for method in ("create_file", "update_file", "delete_file"):
            setattr(self, method, _local(run, tool.name, getattr(tool.editor, method), describe))


def _parsed(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return arguments
    return {"input": text}  # which the tool will refuse


@lru_cache(1024)
def _codec(fn: Callable[..., Any] | None) -> Codec:
    return Codec([*_OUTPUTS, *([hints_of(fn).get("return", Any)] if fn else [])])


def _result_of(output: Any, codec: Codec) -> Result:
    """A model is shown `str(output)`, and it may be the run's output. So it is kept with its type, or as text."""
    value = plain(output)
    try:
        typed = value if isinstance(output, str) else codec.encode(output)
    except NotStorable:
        typed = str(output)
    return Result(value, None if typed == value else [typed])


def _output_of(result: Result, codec: Codec) -> Any:
    if result.edited is not None:
        return result.text
    return codec.decode_plainly(result.data[0]) if result.data else result.value
