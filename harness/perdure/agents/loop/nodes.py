"""The four nodes of an agent's graph."""

import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

from perdure_graph.definition import END, Command, Update
from perdure_graph.errors import GraphError

from ...context import Context
from ..conversation import Message, ToolCall, result_of, unanswered
from ..engine import (
    commit_reply,
    has_calls,
    hold_for_model,
    is_detached,
    is_steered,
    may_have_run_before,
    was_withdrawn,
)
from ..tools import Tool, answer_call, parse_arguments
from . import notes
from .background_tasks import TaskTool, check_task, ended_tasks, has_ended_tasks
from .child_runs import BackgroundDelegate
from .instructions import InstructionsFunction
from .jobs import Job, tool_for
from .members import Handoff, Member
from .middleware import Middleware, with_middleware
from .state import AgentState, Internal
from .stopped_runs import missing_results, results_of_detached
from .task_marks import mark_of_report, mark_of_start
from .turn import Answering, RecentTurns, Turn
from .withdrawal import WITHDRAW_TOOL, WITHDRAWN

log = logging.getLogger("perdure")


class Setup(NamedTuple):
    """The agent that was run. Its `answering` and `inbox` hold for the whole thread, whoever has the conversation."""

    first: Member
    answering: Answering
    inbox: str | None
    recent_turns: RecentTurns


class Nodes:
    """`setup` is a function, so that the nodes hold nothing that an agent's stamp would count a second time."""

    def __init__(self, setup: Callable[[], Setup]) -> None:
        self._setup = setup

    async def begin(self, state: AgentState[Any], ctx: Context) -> Update:
        """Close what the thread's last run left open, and add the input."""
        first = self._setup().first
        added = [*await notes.left_unread(ctx), *state.internal.get("incoming", ()), *state.incoming]
        if has_detached := state.internal.get("has_detached"):
            ended = await results_of_detached(ctx, has_tool_middleware=first.has_tool_middleware())
            added[:0] = (notes.late_result(call, result) for call, result in ended)
        if calls := unanswered(state.messages):
            added[:0] = await missing_results(calls, ctx, has_tool_middleware=first.has_tool_middleware())
        internal = Internal(incoming=[], run_from=len(state.messages) + len(added))
        if has_detached:
            internal["has_detached"] = False
        update = {"messages": added, "incoming": [], "internal": internal}
        given = state.internal.get("given_instructions", "")
        agent = first.team().get(state.agent or "")
        speaker = agent or first
        text = await speaker.instructions_text(ctx)
        written = {speaker.name: text} if isinstance(speaker.instructions, InstructionsFunction) else {}
        if written or state.internal.get("written_instructions"):
            internal["written_instructions"] = written
        if state.internal.get("needs_instructions"):  # the last run stopped just after a handoff
            internal["needs_instructions"] = False
            if agent is not None:
                return update | {"instructions": text}
        if agent is not None:
            # If the agent has no instructions and the thread has some, they may have come with an input.
            wanted = text or (given if agent is first and state.instructions else "")
            return update | agent.instructions_update(state, wanted, ctx)
        if state.agent is not None:
            log.warning("Thread %r was with agent %r, which is gone. %r takes it.", ctx.thread, state.agent, first.name)
        return update | first.takeover_update(text or given)

    async def inbox(self, state: AgentState[Any], ctx: Context) -> Update:
        """Add the results of background tasks, and then what the agent has been sent."""
        first, _, inbox, _ = self._setup()
        layers = first.middleware_for(first.teammate(state.agent))
        messages = [await _unasked_report(*ended, layers, ctx) for ended in (await ended_tasks(ctx)).items()]
        if messages := [*messages, *await notes.read_notes(ctx, inbox)]:
            return Command({"messages": messages}, "model")
        has_answered = (
            len(state.messages) > state.internal.get("run_from", 0) and state.messages[-1].role == "assistant"
        )
        return Command(goto=END if has_answered else "model")

    async def model(self, state: AgentState[Any], ctx: Context) -> Update:
        first, answering, inbox, recent_turns = self._setup()
        agent = first.teammate(state.agent)
        if state.internal.get("needs_instructions"):
            return Command(await agent.instructions_after_handoff(state, ctx), "model")
        speaker = agent if agent is first else replace(agent, middleware=first.middleware_for(agent))
        turn = Turn(speaker, answering, state, ctx, recent_turns)
        if await notes.has_notes(ctx, inbox) or await has_ended_tasks(ctx, turn.tally.of_tasks):
            return Command(goto="inbox")
        command = await turn.take()
        await notes.look_for_steering(ctx)
        return command

    async def tool(self, job: Job, ctx: Context) -> Update:
        await hold_for_model(ctx)
        first = self._setup().first
        agent = first.teammate(job.agent)
        layers = first.middleware_for(agent)
        # Middleware, toolsets and child runs may wait or act outside a step. Any other call commits with its intent.
        if layers or job.delegated or job.call.name not in agent.toolbox.fixed:
            await commit_reply(ctx)
        tool = None if job.refusal else await tool_for(job, agent)
        update: dict[str, Any] = {}
        mark: dict[str, Any] = {}

        async def perform(call: ToolCall) -> Message:
            if is_steered(ctx):
                is_unsure = tool and tool.idempotent and may_have_run_before(ctx)
                return result_of(call, notes.NOT_FINISHED if is_unsure else notes.NOT_BEGUN, tool_is_error=True)
            result = await _answer(job, tool, call, ctx, ends_task=not layers)
            if result.tool_is_error:
                return result
            # The handoff happens here and not in the model's turn, so that a middleware can prevent it.
            if isinstance(tool, Handoff):
                update.update(tool.agent._as_member().handoff_update())
            elif isinstance(tool, BackgroundDelegate):
                mark.update(mark_of_start(result.content))
            elif isinstance(tool, TaskTool):
                mark.update(mark_of_report(result.content) or {})
            elif tool is WITHDRAW_TOOL and result.content == WITHDRAWN:
                mark.update(handle=parse_arguments(call.arguments)["handle"])
            return result

        result = await _through(layers, perform, job.call, ctx)
        # The message must answer this call, and keep its mark, whatever a middleware changed.
        if layers or mark:
            link: dict[str, Any] = {"role": "tool", "tool_call_id": job.call.id, "tool_name": job.call.name}
            result = result.model_copy(update=link | ({"internal": (result.internal or {}) | mark} if mark else {}))
        if not is_detached(ctx):
            return update | {"messages": [result]}
        if was_withdrawn(ctx) and not has_calls(ctx, job.call.name):  # as the model has been told
            return None
        return {"messages": [notes.late_result(job.call, result)]}


async def _unasked_report(task_id: str, report: str, layers: list[Middleware], ctx: Context) -> Message:
    """A middleware may be there to hide results from the model, so it sees this one as that of `check_task`."""
    call = ToolCall(id=task_id, name=check_task.__name__, arguments=json.dumps({"task_id": task_id}))

    async def perform(call: ToolCall) -> Message:
        return result_of(call, report)

    result = (await _through(layers, perform, call, ctx)).model_copy(update={"internal": mark_of_report(report)})
    return notes.told_later("(A task that you started in the background has ended:)", call, result)


async def _through(
    middleware: list[Middleware], perform: Callable[[ToolCall], Awaitable[Message]], call: ToolCall, ctx: Context
) -> Message:
    result = await with_middleware(perform, [layer.tool for layer in middleware], ctx)(call)
    if not isinstance(result, Message):
        raise GraphError(f"A middleware's `tool` returns a Message, not {result!r:.80}. Fix it, and resume.")
    return result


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
