"""Tells a model what a stopped run had already done, so that the model does not have it done again."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...context import Context
from ..conversation import Message, ToolCall, cut_middle, no_result, result_of
from ..engine import StoredCall, StoredRun, StoredRuns, StoredTask
from ..tools import as_text, plain

_MOST_LISTED = 40
_LIST_CHARS = 16_000  # for the arguments and results of all the calls together
_IN_DOUBT = "may or may not have taken effect. Do not have it made again until that has been checked"


class Report(NamedTuple):
    text: str
    is_in_doubt: bool
    is_half_done: bool  # a call failed one of the runs after others had been made


class _BegunCall(NamedTuple):
    """`detail` is the call's result or its error."""

    agent: str
    tool: str
    arguments: str
    ending: str
    detail: str = ""


async def report_on_child(run_id: str, ctx: Context, *, has_tool_middleware: bool) -> Report:
    """List the tool calls of a child run, and of the runs under it."""
    runs = StoredRuns(ctx, Message)
    reporter = _Reporter(runs, shows_raw=not has_tool_middleware, shows_messages=True)
    return await runs.in_thread(reporter.report, [run_id])


async def missing_results(calls: list[ToolCall], ctx: Context, *, has_tool_middleware: bool) -> list[Message]:
    """A result for each of the calls that the thread's last run left open, with what its records say of the call."""
    runs = StoredRuns(ctx, Message)
    shows = not has_tool_middleware  # these messages pass no middleware on their way to the model
    reporter = _Reporter(runs, shows_raw=shows, shows_messages=shows)
    return await runs.in_thread(reporter.results_for, calls, ctx.thread, ctx.run_id)


async def results_of_detached(ctx: Context, *, has_tool_middleware: bool) -> list[tuple[ToolCall, Message]]:
    """The same, for the calls that the last run had gone on without, and that were still waiting when it stopped."""
    runs = StoredRuns(ctx, Message)
    reporter = _Reporter(runs, shows_raw=not has_tool_middleware, shows_messages=not has_tool_middleware)
    return await runs.in_thread(reporter.results_of_detached, ctx.thread, ctx.run_id)


class _Reporter:
    """Describes the calls of stored runs. Its methods block.

    A middleware may be there to hide a result from models. So the caller says whether to show the results that are
    already messages of their own runs, and the raw results that no middleware has seen yet.
    """

    def __init__(self, runs: StoredRuns, *, shows_raw: bool, shows_messages: bool) -> None:
        self._runs, self._shows_raw, self._shows_messages = runs, shows_raw, shows_messages

    def results_for(self, calls: list[ToolCall], thread: str, run_id: str) -> list[Message]:
        tasks = {call.id: task for call, task in self._open_calls(thread, run_id) if not task.is_detached}
        return [self._result_for(call, tasks.get(call.id)) for call in calls]

    def results_of_detached(self, thread: str, run_id: str) -> list[tuple[ToolCall, Message]]:
        return [
            (call, self._result_for(call, task)) for call, task in self._open_calls(thread, run_id) if task.is_detached
        ]

    def _open_calls(self, thread: str, run_id: str) -> list[tuple[ToolCall, StoredTask]]:
        # A run that was stopped in its first task did nothing, so the open calls belong to an earlier one.
        for run in self._runs.stopped_before(thread, run_id):
            if any(task.node != "begin" for task in run.tasks):
                return [(call, task) for task in run.tasks if (call := _call_of(task))]
        return []

    def report(self, run_ids: list[str]) -> Report:
        runs, some_are_gone = self._runs.trees(run_ids)
        taken_back = {key for run in runs for key in run.taken_back}
        begun = [call for run in runs for call in (*self._answered(run), *self._unfinished(run, taken_back))]
        is_agent = not runs or runs[0].is_agent
        text = _listed(begun) if begun else "It made no tool calls." if is_agent else "None of its steps stands."
        if some_are_gone:
            text = f"{text if begun else ''}\nSome of its records are gone, so tools may or may not have run.".strip()
        has_failed_call = any(call.has_failed_task for run in runs for task in run.tasks for call in task.calls())
        return Report(text, any(call.ending == _IN_DOUBT for call in begun), bool(begun) and has_failed_call)

    def _result_for(self, call: ToolCall, task: StoredTask | None) -> Message:
        if task is None:
            return no_result(call)
        for stored in task.calls():
            if stored.name == call.name and stored.read_result:
                text = self._raw_result(stored) or "The tool ran, but the run stopped before its result came back."
                return result_of(call, text, tool_args=_edited_arguments(task))
        children = [stored.child for stored in task.calls() if stored.child]
        if not (children and _job_of(task).get("delegated")):
            return no_result(call)
        text = f"The run stopped before this agent's answer came back.\n{self.report(children).text}"
        return result_of(call, text, tool_args=_edited_arguments(task), tool_is_error=True)

    def _answered(self, run: StoredRun) -> Iterator[_BegunCall]:
        if not run.is_agent:
            return
        messages, internal = run.fields("messages", "internal")
        asked: dict[str | None, tuple[str, ToolCall]] = {}
        for message in messages[internal.get("run_from", 0) :]:
            asked |= {call.id: (message.agent or run.graph, call) for call in message.tool_calls}
            if message.role == "tool" and message.tool_call_id in asked:
                agent, call = asked[message.tool_call_id]
                ending = "gave an error" if message.tool_is_error else "completed"
                detail = message.content if self._shows_messages else ""
                yield _BegunCall(agent, call.name, message.tool_args or call.arguments, ending, detail)

    def _unfinished(self, run: StoredRun, taken_back: set[str]) -> Iterator[_BegunCall]:
        """A child's calls are left out here, because they are listed with its own run."""
        for task in run.tasks:
            call = _call_of(task)
            for stored in task.calls():
                if stored.identity in taken_back:
                    continue
                if call and stored.name == call.name:
                    begun = _job_of(task)["agent"], call.name, _edited_arguments(task) or call.arguments
                    if stored.read_result:
                        yield _BegunCall(*begun, "completed", self._raw_result(stored))
                    elif stored.is_in_doubt_or_unfinished_under_key:
                        yield _BegunCall(*begun, _IN_DOUBT)
                elif stored.is_effect_in_doubt:  # a step of a middleware or a workflow
                    yield _BegunCall(run.graph, stored.name, "", _IN_DOUBT)
                elif stored.is_step and stored.read_result and not run.is_agent:
                    yield _BegunCall(run.graph, stored.name, "", "completed")

    def _raw_result(self, call: StoredCall) -> str:
        return as_text(call.read_result()) if self._shows_raw and call.read_result else ""


def _job_of(task: StoredTask) -> dict[str, Any]:
    """The fields of a tool task's `Job`. Empty for any other task."""
    job = plain(task.argument()) if task.node == "tool" else None
    return job if isinstance(job, dict) and job.keys() >= {"call", "agent", "delegated"} else {}


def _call_of(task: StoredTask) -> ToolCall | None:
    return ToolCall(**job["call"]) if (job := _job_of(task)) else None


def _edited_arguments(task: StoredTask) -> str | None:
    arguments = task.edited_arguments()
    return None if arguments is None else json.dumps(plain(arguments), ensure_ascii=False)


def _listed(made: list[_BegunCall]) -> str:
    """Of too many calls, show those in doubt and then each tool's latest, so that many look-ups hide no payment."""
    later = Counter[str]()
    ranks = {}
    for index, each in reversed(list(enumerate(made))):
        ranks[index] = each.ending != _IN_DOUBT, later[each.tool]
        later[each.tool] += 1
    shown = sorted(sorted(ranks, key=ranks.__getitem__)[:_MOST_LISTED])
    chars = _LIST_CHARS // len(shown) // 2
    lines = ["Its tool calls were not rolled back, so do not have a completed one made again:"]
    for each in (made[index] for index in shown):
        detail = f": {cut_middle(each.detail, chars)}" if each.detail else "."
        lines.append(
            f"- {each.agent} called {each.tool}({cut_middle(each.arguments, chars)}), which {each.ending}{detail}"
        )
    left_out = later - Counter(made[index].tool for index in shown)
    lines += (f"- Calls of {tool} that are not listed: {count}." for tool, count in left_out.items())
    return "\n".join(lines)
