"""Journal records as typed events. Reading them needs none of the user's code."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from perdure_checkpoint.codec import Codec, loads
from perdure_checkpoint.storage import Record, Status

from ..questions import Question, question_of
from .call_fold import name_in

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


def events_of(record: Record, codec: Codec) -> Iterator[Event]:
    data, run_id = loads(record.body), record.run_id
    offset, at = record.offset << OFFSET_BITS, datetime.fromtimestamp(record.at, UTC)
    match data:
        case {"k": "run"} | {"k": "reset", "fork": _}:
            yield RunEvent(run_id, offset, at, "running")
        case {"k": "status", "status": status}:
            yield RunEvent(run_id, offset, at, status)
        case {"k": "start", "id": first, "node": node, "tasks": count}:
            yield from (TaskEvent(run_id, offset + i, at, node, first + i, "started") for i in range(count))
        case {"k": "done", "task": task, "node": node, "patch": patch}:
            yield TaskEvent(run_id, offset, at, node, task, "completed", tuple(patch))
        case {"k": "suspend", "task": task, "node": node}:
            yield TaskEvent(run_id, offset, at, node, task, "waiting")
        case {"k": "fail", "task": task, "node": node, "error": error}:
            yield TaskEvent(run_id, offset, at, node, task, "retrying" if "until" in data else "failed", error=error)
        case {"k": "ask", "id": question_id, "question": body}:
            yield QuestionEvent(run_id, offset, at, question_of(question_id, run_id, record.at, body))
        case {"k": "emit", "task": task, "node": node, "value": value}:
            yield CustomEvent(run_id, offset, at, node, task, codec.decode_plainly(value))
        case {"k": "call" | "result" | "error" | "late", "task": task, "key": key} if not key.startswith("ctx."):
            if error := data.get("error"):
                yield StepEvent(run_id, offset, at, name_in(key), task, "failed", error["message"])
            elif "value" in data or data["k"] == "call":
                yield StepEvent(run_id, offset, at, name_in(key), task, "completed" if "value" in data else "started")
