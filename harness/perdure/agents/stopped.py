"""What a run that stopped short had done, in words for a model, which would otherwise do it again."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.storage import RunRow
from perdure_graph import (
    APPROVE,
    Call,
    Context,
    Progress,
    Task,
    as_record,
    is_step_or_child,
    load,
    merged_values,
    name_in,
)

from .messages import Message, ToolCall, result_of
from .results import as_text, plain
from .window import NO_RESULT, cut, unanswered

if TYPE_CHECKING:
    from .agent import Agent

_MOST_LISTED = 40
_LIST_CHARS = 16_000  # for the arguments and results of all the calls together
_IN_DOUBT = "may or may not have taken effect. Do not have it made again until that has been checked"


class Work(NamedTuple):
    text: str
    is_in_doubt: bool


class _Made(NamedTuple):
    """A call that was begun. `detail` is its result or its error."""

    agent: str
    tool: str
    arguments: str
    ending: str
    detail: str = ""


async def work_of_child(agent: "Agent[Any]", run_id: str, ctx: Context) -> Work:
    """The tool calls of a run of this agent, and of the runs under it."""
    records = _Records(ctx, shows_raw=not agent._filters_results(), shows_messages=True)
    return await records.threads.run(records.work_of, [run_id])


async def missing_results(agent: "Agent[Any]", messages: Sequence[Message], ctx: Context) -> list[Message]:
    """A result for each call that the thread's last run left without one, with what its records say of the call."""
    if not (calls := unanswered(messages)):
        return []
    shows = not agent._filters_results()  # these messages pass no middleware on their way to the model
    records = _Records(ctx, shows_raw=shows, shows_messages=shows)
    return await records.threads.run(records.results_for, calls, ctx.thread, ctx.run_id)


class _Records:
    """Reads stored runs. Its methods block.

    A middleware may be there to keep a result from models. So the caller says whether to show the results that are
    messages of their own runs, and the raw ones that have yet to become that.
    """

    def __init__(self, ctx: Context, *, shows_raw: bool, shows_messages: bool) -> None:
        engine = ctx._attempt.execution.engine
        self._backend, self.threads, self._codec = engine.backend, engine.threads, Codec([Message])
        self._shows_raw, self._shows_messages = shows_raw, shows_messages

    def results_for(self, calls: list[ToolCall], thread: str, run_id: str) -> list[Message]:
        tasks = {call.id: task for task in self._tasks_before(thread, run_id) if (call := self._call_of(task))}
        return [self._result_for(call, tasks.get(call.id)) for call in calls]

    def work_of(self, run_ids: list[str]) -> Work:
        made: list[_Made] = []
        found = self._backend.runs_by_id(run_ids)
        rows = [row for run_id in found for row in self._backend.tree(run_id).runs]
        progresses = [(row, self._progress(row)) for row in sorted(rows, key=lambda row: row.created_at) if row.head]
        for row, progress in progresses:
            if progress:
                made += self._answered(row, progress)
                made += (each for task in progress.tasks.values() for each in self._unfinished(row, task))
        text = _listed(made) if made else "It made no tool calls."
        if len(found) < len(run_ids) or not all(progress for _, progress in progresses):
            text = f"{text if made else ''}\nSome of its records are gone, so tools may or may not have run.".strip()
        return Work(text, any(each.ending == _IN_DOUBT for each in made))

    def _result_for(self, call: ToolCall, task: Task | None) -> Message:
        if task is None:
            return result_of(call, NO_RESULT, tool_is_error=True)
        for key, record in task.calls.items():
            if name_in(key) == call.name and record.result:
                text = self._result(record) or "The tool ran, but the run stopped before its result came back."
                return result_of(call, text, tool_args=self._edited(task))
        children = [record.child for record in task.calls.values() if record.child]
        if not (children and self._job_of(task).get("delegated")):
            return result_of(call, NO_RESULT, tool_is_error=True)
        text = f"The run stopped before this agent's answer came back.\n{self.work_of(children).text}"
        return result_of(call, text, tool_args=self._edited(task), tool_is_error=True)

    def _tasks_before(self, thread: str, run_id: str) -> list[Task]:
        """The unfinished tasks of the last run that got past its first."""
        while rows := self._backend.runs(thread=thread, before=run_id, limit=1):
            row, run_id = rows[0], rows[0].id
            if not row.head:
                continue
            if row.status == "completed" or not (progress := self._progress(row)):
                break
            if tasks := [task for task in progress.tasks.values() if task.activation.node != "begin"]:
                return tasks
        return []

    def _progress(self, row: RunRow) -> Progress | None:
        """With its mail, which has the outcomes that came after a cancel."""
        if not (loaded := load(self._backend, row.id, self._codec)):
            return None
        for mail in self._backend.mail(row.id):
            loaded.progress.apply(as_record(row, mail))
        return loaded.progress

    def _answered(self, row: RunRow, progress: Progress) -> Iterator[_Made]:
        if progress.shape.kind != "agent":
            return
        values = merged_values(progress, None)
        asked: dict[str | None, tuple[str, ToolCall]] = {}
        for message in self._codec.thaw(values["messages"])[values["internal"].get("run_from", 0) :]:
            asked |= {call.id: (message.agent or row.graph, call) for call in message.tool_calls}
            if message.role == "tool" and message.tool_call_id in asked:
                agent, call = asked[message.tool_call_id]
                ending = "gave an error" if message.tool_is_error else "completed"
                detail = message.content if self._shows_messages else ""
                yield _Made(agent, call.name, message.tool_args or call.arguments, ending, detail)

    def _unfinished(self, row: RunRow, task: Task) -> Iterator[_Made]:
        """A child's calls are listed with its own run."""
        call = self._call_of(task)
        for key, record in task.calls.items():
            if call and name_in(key) == call.name:
                made = self._job_of(task)["agent"], call.name, self._edited(task) or call.arguments
                if record.result:
                    yield _Made(*made, "completed", self._result(record))
                elif record.is_in_doubt or (record.keyed and not record.error):
                    yield _Made(*made, _IN_DOUBT)
            elif is_step_or_child(key) and record.is_in_doubt:  # a middleware's
                yield _Made(row.graph, name_in(key), "", _IN_DOUBT)

    def _job_of(self, task: Task) -> dict[str, Any]:
        """The fields of a tool task's `Job`. Empty for any other task."""
        job = plain(self._codec.decode_plainly(task.arg[0])) if task.arg and task.activation.node == "tool" else None
        return job if isinstance(job, dict) and job.keys() >= {"call", "agent", "delegated"} else {}

    def _call_of(self, task: Task) -> ToolCall | None:
        return ToolCall(**job["call"]) if (job := self._job_of(task)) else None

    def _edited(self, task: Task) -> str | None:
        """The arguments that a person put in place of the model's."""
        for key, record in task.calls.items():
            if name_in(key) == APPROVE and record.result and (arguments := record.result[0].get("arguments")):
                return json.dumps(plain(self._codec.decode_plainly(arguments)), ensure_ascii=False)
        return None

    def _result(self, record: Call) -> str:
        return as_text(self._codec.decode_plainly(record.result[0])) if self._shows_raw and record.result else ""


def _listed(made: list[_Made]) -> str:
    """Of too many calls, those in doubt come first and then each tool's latest, so that look-ups hide no payment."""
    later = Counter[str]()
    ranks = {}
    for index, each in reversed(list(enumerate(made))):
        ranks[index] = each.ending != _IN_DOUBT, later[each.tool]
        later[each.tool] += 1
    shown = sorted(sorted(ranks, key=ranks.__getitem__)[:_MOST_LISTED])
    chars = _LIST_CHARS // len(shown) // 2
    lines = ["Its tool calls were not rolled back, so do not have a completed one made again:"]
    for each in (made[index] for index in shown):
        detail = f": {cut(each.detail, chars)}" if each.detail else "."
        lines.append(f"- {each.agent} called {each.tool}({cut(each.arguments, chars)}), which {each.ending}{detail}")
    left_out = later - Counter(made[index].tool for index in shown)
    lines += (f"- Calls of {tool} that are not listed: {count}." for tool, count in left_out.items())
    return "\n".join(lines)
