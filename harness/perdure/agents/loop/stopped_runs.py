"""Tells a model what a stopped run had already done, so that the model does not have it done again."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from perdure_graph.progress import START_CHILD

from ...context import Context
from ..conversation import Message, ToolCall, cut_middle, no_result, result_of
from ..engine import StoredCall, StoredRun, StoredRuns, StoredTask
from ..tools import as_text, message_fields, plain
from .notes import handle_of
from .task_marks import mark_of_report, mark_of_start

_MOST_LISTED = 40
_LIST_CHARS = 16_000  # for the arguments and results of all the calls together
_NEVER_BEGAN = "The run stopped before this call began, so the tool did not run."
_NEVER_APPROVED = "The run stopped before anyone had approved this call, so the tool did not run."
_APPROVED_IN_VAIN = f"{_NEVER_BEGAN} It had been approved. If it is still wanted, make it again, for a new approval."
_DENIED = "The call was denied, and the tool did not run."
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
        if (run := self._last_run(thread, run_id)) is None:
            return list(map(no_result, calls))
        tasks = {call.id: task for call, task in _open_calls(run) if not task.is_detached}
        messages, internal = run.fields("messages", "internal")
        # Calls that came with an input were made elsewhere, if at all.
        own = {call.id for message in messages[internal.get("run_from", 0) :] for call in message.tool_calls}

        def result_for(call: ToolCall) -> Message:
            if call.id in tasks:
                return self._result_for(call, tasks[call.id], run)
            is_known = call.id in own and not run.is_restored
            return result_of(call, _NEVER_BEGAN, tool_is_error=True) if is_known else no_result(call)

        return list(map(result_for, calls))

    def results_of_detached(self, thread: str, run_id: str) -> list[tuple[ToolCall, Message]]:
        if (run := self._last_run(thread, run_id)) is None:
            return []
        return [(call, self._result_for(call, task, run)) for call, task in _open_calls(run) if task.is_detached]

    def _last_run(self, thread: str, run_id: str) -> StoredRun | None:
        """A run that stopped before its first task had ended did nothing, so open calls belong to an earlier one."""
        for run in self._runs.stopped_before(thread, run_id):
            incoming, internal = run.fields("incoming", "internal")
            if not (incoming or internal.get("incoming") or any(task.node == "begin" for task in run.tasks)):
                return run
        return None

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

    def _result_for(self, call: ToolCall, task: StoredTask, run: StoredRun) -> Message:
        for stored in task.calls():
            if stored.name == call.name and stored.read_result:
                fields = message_fields(stored.read_result()) if self._shows_raw else {}
                if not any(fields.values()):
                    fields = {"content": "The tool ran, but the run stopped before its result came back."}
                mark = mark_of_report(fields["content"])
                return result_of(call, tool_args=_edited_arguments(task), internal=mark, **fields)
        children = [stored.child for stored in task.calls() if stored.child]
        if not (children and _job_of(task).get("delegated")):
            why = None if run.is_restored else _why_not_begun(task)
            return result_of(call, why, tool_is_error=True) if why else no_result(call)
        if any(stored.name.startswith(START_CHILD) for stored in task.calls()):
            if not self._runs.exists(task_id := children[-1]):
                return result_of(call, _NEVER_BEGAN, tool_is_error=True)
            return result_of(call, task_id, tool_args=_edited_arguments(task), internal=mark_of_start(task_id))
        text = f"The run stopped before this agent's answer came back.\n{self.report(children).text}"
        return result_of(call, text, tool_args=_edited_arguments(task), tool_is_error=True)

    def _answered(self, run: StoredRun) -> Iterator[_BegunCall]:
        if not run.is_agent:
            return
        messages, internal = run.fields("messages", "internal")
        asked: dict[str | None, tuple[str, ToolCall]] = {}
        waiting: dict[str | None, tuple[str, ToolCall]] = {}  # the calls that the run went on without
        for message in messages[internal.get("run_from", 0) :]:
            asked |= {call.id: (message.agent or run.graph, call) for call in message.tool_calls}
            marks = message.internal or {}
            answered = asked.get(message.tool_call_id) if message.role == "tool" else None
            if answered and marks.get("waiting"):
                waiting[message.tool_call_id] = answered
            elif answered := answered or waiting.pop(marks.get("result_of"), None):
                agent, call = answered
                ending = "gave an error" if message.tool_is_error or marks.get("is_error") else "completed"
                detail = message.content if self._shows_messages else ""
                yield _BegunCall(agent, call.name, message.tool_args or call.arguments, ending, detail)
        still_open = {call.id for call, _ in _open_calls(run)}
        withdrawn = {message.internal.get("handle") for message in messages if message.internal}
        for agent, call in waiting.values():
            # It has ended, but the run stopped before it had read how.
            if call.id not in still_open and handle_of(call) not in withdrawn:
                yield _BegunCall(agent, call.name, call.arguments, _IN_DOUBT)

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


def _open_calls(run: StoredRun) -> list[tuple[ToolCall, StoredTask]]:
    return [(call, task) for task in run.tasks if (call := _call_of(task))]


def _why_not_begun(task: StoredTask) -> str | None:
    """What to tell the model if the records show that the tool did not run, nor a middleware in its place."""
    job, approval = _job_of(task), task.approval()
    if any(stored.is_effect or stored.name == job["call"]["name"] for stored in task.calls()):
        return None
    if job.get("refusal") or approval == "denied":
        return job.get("refusal") or _DENIED
    if approval == "open" or (approval is None and job.get("approval") == "always"):
        return _NEVER_APPROVED
    if job.get("idempotent", True) and not job["delegated"]:
        return None
    return _APPROVED_IN_VAIN if approval else _NEVER_BEGAN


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
