"""One tool call of a model, from its arguments to the message that answers it."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Unpack

from pydantic_core import from_json

from perdure_checkpoint.errors import InvalidInput, NotFound, PerdureError
from perdure_graph import Context, Deny, GraphError, OutcomeUnknown, RunFailed, storable_text

from .internals import failed_with, without_secrets
from .messages import Message, ToolCall, result_of
from .model import InvalidOutput, ModelRefused, ReplyTruncated
from .results import as_text, for_model, plain
from .stopped import report_on_child
from .tools import Tool, ToolOptions, name_of_tool

if TYPE_CHECKING:
    from .agent import Agent

Gate = Literal["never", "always", "sometimes"]

# What a child agent's own model did is news for its caller. Any other failure, such as an outage, fails the caller
# too: `resume` then continues the child, where a model that was told of it would start the work again.
_CHILD_ERRORS = (InvalidOutput, ModelRefused, ReplyTruncated)


@dataclass(frozen=True)
class Job:
    """A call with what was true when the model made it, since the code may have changed by the time that it runs."""

    call: ToolCall
    agent: str
    approval: Gate = "never"
    delegated: bool = False
    refusal: str | None = None


class Delegate(Tool[..., Any]):
    """An agent as a tool. Each call is a child run on a thread of its own."""

    def __init__(self, agent: "Agent[Any]", name: str | None = None, description: str | None = None, **options: Any):
        def delegate(task: str) -> NoReturn:
            """
            Args:
                task: What to do, with all that is needed to do it. The agent sees nothing else of this conversation.
            """
            raise TypeError("An agent cannot be called. Run it: rt.run(agent, task).")

        description = description or agent.description or f"Give a task to the agent {agent.name}."
        super().__init__(delegate, name=name or name_of_tool(agent), description=description, **options)
        self.agent = agent

    def _change(self, name: str | None, description: str | None, options: Mapping[str, Any]) -> None:
        if unusable := options.keys() - {"approval", "approval_timeout"}:
            raise GraphError(f"An agent's call is a child run, which takes no {min(unusable)}. Set that on its tools.")
        super()._change(name, description, options)

    async def _perform(
        self,
        ctx: Context,
        shown: Mapping[str, Any],
        values: Mapping[str, Any],
        keep: Callable[[Any], Any],
        last: bool = False,
        call_id: str | None = None,
    ) -> Any:
        return keep((await ctx.run(self.agent, values["task"])).output)


class Handoff(Tool[..., Any]):
    """Gives the conversation to another agent. The node that calls it makes the change; this only says so."""

    def __init__(self, agent: "Agent[Any]") -> None:
        async def transfer() -> str:
            return f"{agent.name} has the conversation now."

        description = f"Hand the conversation over to the agent {agent.name}. {agent.description}".strip()
        super().__init__(
            transfer, name=f"transfer_to_{name_of_tool(agent)}"[:64], description=description, idempotent=True
        )
        self.agent = agent

    def _checked(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        return {}


def job_for(call: ToolCall, agent: str, tool: Tool[..., Any]) -> Job:
    approval: Gate = "sometimes" if callable(tool.approval) else "always" if tool.approval else "never"
    return Job(call, agent, approval, isinstance(tool, Delegate))


async def answer(job: Job, tool: Tool[..., Any] | None, call: ToolCall, ctx: Context, last: bool) -> Message:
    """The result of a call. Whatever the model could act on is in it; an unknown outcome never is."""
    if not isinstance(call, ToolCall) or call.name != job.call.name:
        raise GraphError(
            f"A middleware passed on {call!r:.80} for a call of {job.call.name!r}. It may change the arguments, or "
            "answer the call itself, but not call another tool."
        )
    if job.refusal:
        return result_of(call, job.refusal, tool_is_error=True)
    if tool is None and job.delegated:  # its run may be half done, and only it can say how far it got
        raise GraphError(f"Agent {job.agent!r} is waiting for the agent {call.name!r}. Restore that tool, and resume.")
    tool = tool or _failing(call.name, NotFound(f"The tool {call.name!r} is no longer available."))
    edited = None
    try:
        arguments = _parsed(call)
    except InvalidInput as error:
        return result_of(call, str(error), tool_is_error=True)
    runs, values = _prepared(tool, arguments)
    had_rule = job.approval == "sometimes"
    if runs is tool and (job.approval == "always" or await tool._needs_approval(ctx, arguments, values, had_rule)):
        decision = await tool._decision(ctx, arguments, from_json=True)
        if isinstance(decision, Deny):
            reason = f" The reason given: {decision.reason}" if decision.reason else ""
            return result_of(call, f"The call was denied, and the tool did not run.{reason}", tool_is_error=True)
        if (approved := plain(decision.arguments)) != arguments:
            arguments, edited = approved, json.dumps(approved, ensure_ascii=False)
            runs, values = _prepared(tool, arguments)
    began = time.monotonic()
    try:
        content, failed = as_text(await runs._perform(ctx, arguments, values, for_model, last, call.id)), False
    except Exception as error:
        report = await _of_child(error, runs, ctx) if isinstance(runs, Delegate) else _described(error, runs)
        if report is None:
            raise
        content, failed = without_secrets(ctx, report), True
    duration = round((time.monotonic() - began) * 1000)
    return result_of(call, content, tool_args=edited, tool_is_error=failed, duration_ms=duration)


def _prepared(tool: Tool[..., Any], arguments: Mapping[str, Any]) -> tuple[Tool[..., Any], dict[str, Any]]:
    try:
        return tool, tool._checked(arguments, from_json=True)
    except InvalidInput as error:
        return _failing(tool.name, error, idempotent=tool.idempotent, recover=tool.recover), {}


def _failing(name: str, error: Exception, **options: Unpack[ToolOptions]) -> Tool[..., Any]:
    """Takes the place of a tool that cannot be called now, though an earlier try may have called it.

    The tool may have been removed since, or a validator may have changed its mind. This goes through the same
    records, so a result is replayed, and a call that was cut short is still asked about.
    """

    async def fail(arguments: dict[str, Any]) -> NoReturn:
        raise error

    return Tool.from_schema(fail, name=name, parameters={"type": "object"}, **options)


def _parsed(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments.strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInput(f"The arguments are not valid JSON: {error}.") from error
    if not isinstance(arguments, dict):
        raise InvalidInput(f"The arguments must be a JSON object, not {call.arguments:.60}.")
    return arguments


async def _of_child(error: Exception, tool: Delegate, ctx: Context) -> str | None:
    """What the model is told of an agent that gave no answer. None if that fails the caller too."""
    if not isinstance(error, RunFailed):
        return str(error) if isinstance(error, InvalidInput) else None
    is_cancelled = error.run.status == "cancelled"
    if not (is_cancelled or failed_with(error.run, *_CHILD_ERRORS)):
        return None
    work = await report_on_child(error.run.id, ctx, has_tool_middleware=tool.agent._filters_results())
    return None if work.is_in_doubt and not is_cancelled else f"{error}\n{work.text}"


def _described(error: Exception, tool: Tool[..., Any]) -> str:
    if isinstance(error, OutcomeUnknown) and not tool.idempotent:  # it gets here only once `recover` has said so
        return f"{storable_text(str(error)).rstrip('.')}. A check has since shown that the call did not take effect."
    return str(error) if isinstance(error, PerdureError) else f"{type(error).__name__}: {error}".removesuffix(": ")
