"""Journal records as typed events. Reading them needs none of the user's code."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from msgspec import UNSET

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.storage import RecordRow, Status

from ..runs import Question, question_of
from . import records
from .call_fold import name_in
from .fold import UNDO_NODE

# One record can start many tasks. The low bits of an event's offset tell those events apart.
OFFSET_BITS = 20


@dataclass(frozen=True)
class _Event:
    run_id: str
    offset: int
    at: datetime


@dataclass(frozen=True)
class RunEvent(_Event):
    """A run began, went on, or stopped."""

    status: Status
    kind: Literal["run"] = field(default="run", init=False)


@dataclass(frozen=True)
class TaskEvent(_Event):
    """`fields` names what a completed task updated."""

    node: str
    task_id: int
    status: Literal["started", "completed", "waiting", "retrying", "failed"]
    fields: tuple[str, ...] = ()
    error: str | None = None
    kind: Literal["task"] = field(default="task", init=False)


@dataclass(frozen=True)
class StepEvent(_Event):
    """An idempotent step has no `started` event."""

    name: str
    task_id: int
    status: Literal["started", "completed", "failed"]
    error: str | None = None
    kind: Literal["step"] = field(default="step", init=False)


@dataclass(frozen=True)
class QuestionEvent(_Event):
    """A run asked, and now waits for the answer."""

    question: Question
    kind: Literal["question"] = field(default="question", init=False)


@dataclass(frozen=True)
class CustomEvent(_Event):
    """A value from `ctx.emit`. One that was not stored has the offset of the stored event before it."""

    node: str
    task_id: int
    value: Any
    kind: Literal["custom"] = field(default="custom", init=False)


Event: TypeAlias = RunEvent | TaskEvent | StepEvent | QuestionEvent | CustomEvent


def last_event_at(record_offset: int) -> int:
    """An offset that no event of this record or an earlier one is past."""
    return ((record_offset + 1) << OFFSET_BITS) - 1


def events_of(row: RecordRow, record: records.Record, codec: Codec) -> Iterator[Event]:
    run_id, offset, at = row.run_id, row.offset << OFFSET_BITS, datetime.fromtimestamp(row.at, UTC)
    match record:
        case records.Run() | records.Reset(fork=str()):
            yield RunEvent(run_id, offset, at, "running")
        case records.Status(status):
            yield RunEvent(run_id, offset, at, status)
        case records.Start(first, node, count):
            yield from (TaskEvent(run_id, offset + i, at, node, first + i, "started") for i in range(count))
        case records.Done(task, node, patch):
            yield TaskEvent(run_id, offset, at, node, task, "completed", tuple(patch))
        case records.Detach(_, node, task):
            yield TaskEvent(run_id, offset, at, node, task, "started")
        case records.Undo(task):
            yield TaskEvent(run_id, offset, at, UNDO_NODE, task, "started")
        case records.UndoEnded(task):
            yield TaskEvent(run_id, offset, at, UNDO_NODE, task, "completed")
        case records.Suspend(task, node):
            yield TaskEvent(run_id, offset, at, node, task, "waiting")
        case records.Fail(error, task, str(node), until=until):
            yield TaskEvent(run_id, offset, at, node, task, "failed" if until is None else "retrying", error=error)
        case records.Ask(question_id, question=body):
            yield QuestionEvent(run_id, offset, at, question_of(question_id, run_id, row.at, body))
        case records.Emit(node, value):
            yield CustomEvent(run_id, offset, at, node, record.task, codec.decode_plainly(value))
        case records.OfCall(key=key) if key.startswith("ctx."):
            pass
        case records.Call():
            yield StepEvent(run_id, offset, at, name_in(record.key), record.task, "started")
        case records.Error(error={"message": message}) | records.Late(error={"message": message}):
            yield StepEvent(run_id, offset, at, name_in(record.key), record.task, "failed", message)
        case records.Result(value) | records.Late(value=value) if value is not UNSET:
            yield StepEvent(run_id, offset, at, name_in(record.key), record.task, "completed")
