"""One task in full: what it was given, each call that it made, and how it failed. It needs none of the user's code."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from perdure_checkpoint.codec import Json
from perdure_graph.engine import StateAt
from perdure_graph.progress import APPROVE, ASK, JOIN, WAIT_FOR, CallState, Task, name_in, records

from ...display import plain
from .internals import Replay, stored_as_json

_KINDS: dict[str, Literal["question", "signal"]] = {ASK: "question", APPROVE: "question", WAIT_FOR: "signal"}


@dataclass
class CallDetail:
    """`arguments` are kept only for the steps of a task that failed. Values are plain JSON."""

    kind: Literal["step", "child", "join", "question", "signal"]
    name: str
    status: Literal["unfinished", "completed", "failed"] = "unfinished"
    arguments: Any = None
    result: Any = None
    error: str | None = None
    run_id: str | None = None  # of a child
    question_id: str | None = None  # the latest that it asked


@dataclass
class Failure:
    at: datetime
    error: str
    traceback: str | None
    retried: bool


@dataclass
class TaskDetail:
    """`state` is what it saw on its latest try. `scheduled_at` is the checkpoint of the task that led to it."""

    id: int
    node: str
    state: Any
    is_sent: bool
    argument: Any  # of its `Send`
    scheduled_at: str | None
    calls: list[CallDetail] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


def read_task(replay: Replay, task_id: int) -> TaskDetail | None:
    """None if the run has no such task, or that has been pruned. It blocks."""
    detail, seen = None, None
    checkpoints: dict[int, str] = {}  # the latest of each activation
    calls: dict[str, CallState] = {}  # which keeps those that a next try is to forget
    questions: dict[str, str] = {}
    joined: dict[str, str | None] = {}
    arguments: dict[str, Json] = {}
    for record, at, _ in replay:
        if (task := replay.task(task_id)) is None:
            if detail:
                break
            if finished := replay.finished():
                checkpoints[finished.activation.id] = replay.checkpoint_id
            continue
        if detail is None or isinstance(record, records.Reset):
            detail, calls = detail or _begun(task, checkpoints), calls | task.calls
        seen = seen if task.detached else task.activation.view
        if isinstance(record, records.OfCall) and record.task == task_id and record.key in task.calls:
            calls[record.key] = task.calls[record.key]
            if isinstance(record, records.Ask):
                questions[record.key] = record.id
            elif isinstance(record, records.Join):
                joined[record.key] = record.subject
        elif isinstance(record, records.Fail) and record.task == task_id:
            moment = datetime.fromtimestamp(at, UTC)
            detail.failures.append(Failure(moment, record.error, record.traceback, record.until is not None))
            arguments |= record.arguments
    if detail:
        detail.state = seen and plain(StateAt(seen.values, seen.codec, None).state())
        found = (
            _call(key, call, arguments.get(key), questions.get(key), joined.get(key)) for key, call in calls.items()
        )
        detail.calls = [call for call in found if call]
    return detail


def _begun(task: Task, checkpoints: dict[int, str]) -> TaskDetail:
    activation = task.activation
    before = max((each for each in activation.scope.values() if each in checkpoints), default=0)
    argument = stored_as_json(task.arg[0]) if task.arg else None
    return TaskDetail(task.id, activation.node, None, bool(task.arg), argument, checkpoints.get(before))


def _call(key: str, call: CallState, arguments: Json, question_id: str | None, joined: str | None) -> CallDetail | None:
    """None for a call that says little about a failure, such as `ctx.now`."""
    name = name_in(key)
    if call.child:
        detail = CallDetail("child", name.partition(" ")[2], run_id=call.child)
    elif name == JOIN:
        detail = CallDetail("join", "ctx.join", run_id=joined)
    elif name in _KINDS:
        detail = CallDetail(_KINDS[name], call.subject or name)
    elif name.startswith("ctx."):
        return None
    else:
        detail = CallDetail("step", name, arguments=plain(arguments))
    detail.question_id = question_id
    if call.result:
        detail.status, detail.result = "completed", None if detail.run_id else stored_as_json(call.result[0])
    elif call.error:
        kind = call.error["type"].rpartition(".")[2].rpartition(":")[2]
        detail.status, detail.error = "failed", f"{kind}: {call.error['message']}"
    elif call.child and (call.ended or call.fatal):
        detail.status = "failed"
    return detail
