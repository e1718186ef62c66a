"""From the calls in a model's reply to the tasks that answer them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.definition import Graph

from ...context import Context
from ..conversation import READ_RESULT, ToolCall
from ..engine import detached_arguments
from ..tools import ApprovalMode, Offer, Tool
from . import notes
from .child_runs import ChildRunTool
from .long_results import read_result_tool
from .members import AnAgent, Handoff, Member


@dataclass(frozen=True)
class Job:
    """The argument of a tool task: a call, and what was true when the model made it, since the code may change."""

    call: ToolCall
    agent: str
    approval: ApprovalMode = "never"
    delegated: bool = False
    refusal: str | None = None
    idempotent: bool = True  # and so it may begin before there is any record of that


def jobs_for(calls: Iterable[ToolCall], offer: Offer, agent: str, ctx: Context) -> Iterator[Job]:
    successor, waiting = None, detached_arguments(ctx)
    for call in calls:
        tool = offer.runnable.get(call.name)
        if tool is None:
            yield Job(call, agent, refusal=offer.why_not_runnable(call.name))
        elif any(notes.is_same_call(call, job.call) for job, _ in waiting):
            yield Job(call, agent, refusal=notes.ALREADY_WAITING)
        elif any(has_doubt and call.name == job.call.name for job, has_doubt in waiting):  # in whatever words
            yield Job(call, agent, refusal=notes.STILL_IN_DOUBT)
        elif isinstance(tool, Handoff) and successor:
            yield Job(call, agent, refusal=f"The conversation has already gone to {successor}.")
        else:
            mode: ApprovalMode = "sometimes" if callable(tool.approval) else "always" if tool.approval else "never"
            yield Job(call, agent, mode, isinstance(tool, ChildRunTool), idempotent=tool.idempotent)
            if isinstance(tool, Handoff):
                successor = tool.agent.name


async def tool_for(job: Job, agent: Member) -> Tool[..., Any] | None:
    """None if the agent no longer has it."""
    if (tool := await agent.toolbox.find(job.call.name)) is None and job.call.name == READ_RESULT:
        return read_result_tool(agent.max_result_chars, agent.context_tokens)
    return tool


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
