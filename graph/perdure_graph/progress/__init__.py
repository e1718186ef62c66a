"""A journal's records, and what they add up to. Nothing here does I/O or calls the user's code."""

from . import records
from .call_fold import (
    APPROVE,
    ASK,
    READ,
    REPORTED,
    TIMER,
    WAIT_FOR,
    WRITE,
    CallState,
    address_of,
    call_id,
    is_denial,
    is_step_or_child,
    name_in,
    prompt_checksum,
    task_at,
)
from .events import OFFSET_BITS, CustomEvent, Event, QuestionEvent, RunEvent, StepEvent, TaskEvent, events_of
from .fold import Activation, Progress, Task, task_arguments
from .scheduler import in_merge_order, next_arrivals
from .snapshots import capture, fold, restore
from .views import Link, View, Write, merge

__all__ = [
    "APPROVE",
    "ASK",
    "OFFSET_BITS",
    "READ",
    "REPORTED",
    "TIMER",
    "WAIT_FOR",
    "WRITE",
    "Activation",
    "CallState",
    "CustomEvent",
    "Event",
    "Link",
    "Progress",
    "QuestionEvent",
    "RunEvent",
    "StepEvent",
    "Task",
    "TaskEvent",
    "View",
    "Write",
    "address_of",
    "call_id",
    "capture",
    "events_of",
    "fold",
    "in_merge_order",
    "is_denial",
    "is_step_or_child",
    "merge",
    "name_in",
    "next_arrivals",
    "prompt_checksum",
    "records",
    "restore",
    "task_arguments",
    "task_at",
]
