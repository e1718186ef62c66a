"""From the calls in a model's reply to the tasks that answer them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.definition import Graph

from ...context import Context
from ..conversation import READ_RESULT, ToolCall
from ..engine import detached_arguments
from ..tools import ApprovalMode, Offer, Tool, parse_arguments
from . import notes
from .background_tasks import has_task_in_doubt
from .child_runs import ChildRunTool
from .long_results import read_result_tool
from .members import AnAgent, Handoff, Member
from .withdrawal import WITHDRAW_TOOL


@dataclass(frozen=True)
class Job:
    """The argument of a tool task: a call, and what was true when the model made it, since the code may change."""

    call: ToolCall
    agent: str
    approval: ApprovalMode = "never"
    delegated: bool = False
    refusal: str | None = None
    idempotent: bool = True  # and so it may begin before there is any record of that


async def jobs_for(calls: Iterable[ToolCall], offer: Offer, agent: str, ctx: Context) -> list[Job]:
    jobs, successor, waiting = [], None, detached_arguments(ctx)
    in_doubt = [job.call.name for job, has_doubt in waiting if has_doubt]
    for call in calls:
        tool = offer.runnable.get(call.name)
        if tool is None:
            jobs.append(Job(call, agent, refusal=offer.why_not_runnable(call.name)))
        elif any(_is_same_call(tool, call, job.call) for job, _ in waiting):
            jobs.append(Job(call, agent, refusal=notes.ALREADY_WAITING))
        elif call.name in in_doubt or await _is_child_in_doubt(tool, map(offer.runnable.get, in_doubt), ctx):
            jobs.append(Job(call, agent, refusal=notes.STILL_IN_DOUBT))  # in whatever words
        elif isinstance(tool, Handoff) and successor:
            jobs.append(Job(call, agent, refusal=f"The conversation has already gone to {successor}."))
        else:
            mode: ApprovalMode = "sometimes" if callable(tool.approval) else "always" if tool.approval else "never"
            jobs.append(Job(call, agent, mode, isinstance(tool, ChildRunTool), idempotent=tool.idempotent))
            if isinstance(tool, Handoff):
                successor = tool.agent.name
    return jobs


def _is_same_call(tool: Tool[..., Any], one: ToolCall, other: ToolCall) -> bool:
    """Whether the tool would get the same values, however the model has written them."""

    def values(call: ToolCall) -> dict[str, Any]:
        return {**tool._parameters.presets, **tool._checked(parse_arguments(call.arguments), from_json=True)}

    if one.name != other.name:
        return False
    try:
        # A default may differ each time that it is made, so what the model wrote is compared too.
        return parse_arguments(one.arguments) == parse_arguments(other.arguments) or values(one) == values(other)
    except Exception:  # the call's own task reports whatever a validator makes of it
        return False


async def _is_child_in_doubt(tool: Tool[..., Any], in_doubt: Iterable[Tool[..., Any] | None], ctx: Context) -> bool:
    """Whether the tool would give work to a graph whose earlier work, through any tool, has an unknown outcome."""
    if not isinstance(tool, ChildRunTool):
        return False
    is_same_graph = any(isinstance(other, ChildRunTool) and other.graph is tool.graph for other in in_doubt)
    return is_same_graph or await has_task_in_doubt(ctx, tool.graph.name)


async def tool_for(job: Job, agent: Member) -> Tool[..., Any] | None:
    """None if the agent no longer has it."""
    if (tool := await agent.toolbox.find(job.call.name)) is None and job.call.name == READ_RESULT:
        return read_result_tool(agent.max_result_chars, agent.context_tokens)
    return tool or (WITHDRAW_TOOL if job.call.name == WITHDRAW_TOOL.name else None)


async def why_call_cannot_run(graph: Graph[Any], job: object, arguments: Mapping[str, Any] | None = None) -> str | None:
    """For `check` and `replay`: why this code would refuse a stored tool task. `arguments` replace the model's."""
    if not isinstance(graph, AnAgent) or not isinstance(job, Job) or job.refusal:
        return None
    if (agent := graph._as_member().team().get(job.agent)) is None:
        return f"The agent {job.agent!r}, which called {job.call.name!r}, is gone."
    if (tool := await tool_for(job, agent)) is None:
        return f"Agent {job.agent!r} no longer has the tool {job.call.name!r}."
    try:
        tool._checked(json.loads(job.call.arguments or "{}") if arguments is None else arguments, from_json=True)
    except (InvalidInput, ValueError) as error:
        return str(error)
    return None
