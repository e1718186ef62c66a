"""How a conversation records its background tasks.

The message that gave the model a task's id, and each that told it how the task ended, has the id and that status in
`internal["task"]`. So a result is marked as delivered in the same commit that delivers it.
"""

import re
from collections.abc import Sequence
from operator import attrgetter

from ..conversation import Message, ToolCall, cut_middle

GONE = "unknown"
ENDINGS = ("completed", "failed", "cancelled", GONE)

_HEADING = re.compile(r"Task (\w+) \((\w+)\)")


def heading(task_id: str, status: str) -> str:
    return f"Task {task_id} ({status})"


def mark_of_start(task_id: str) -> dict[str, list[str]]:
    return {"task": [task_id, "started"]}


def mark_of_report(text: str) -> dict[str, list[str]] | None:
    """For a text that begins with a `heading`. None unless it tells of an ending."""
    found = _HEADING.match(text)
    return {"task": [found[1], found[2]]} if found and found[2] in ENDINGS else None


def tasks_in(messages: Sequence[Message]) -> dict[str, str]:
    """What the model was last told of each task that the conversation has started."""
    told: dict[str, str] = {}
    for internal in filter(None, map(attrgetter("internal"), messages)):
        match internal:
            case {"task": [str(task_id), str(status)]} if status == "started" or task_id in told:
                told[task_id] = status
    return told


def open_tasks(messages: Sequence[Message]) -> dict[str, str]:
    """Those that may have more to tell. One that failed may yet be resumed."""
    return {task_id: told for task_id, told in tasks_in(messages).items() if told in ("started", "failed")}


def task_reminders(left_out: Sequence[Message]) -> list[str]:
    """A model that has lost a task's id could not wait for it, and might start it again."""
    going_on = {task_id for task_id, told in open_tasks(left_out).items() if told == "started"}
    calls, lines = dict[str | None, ToolCall](), []
    for message in left_out if going_on else ():
        calls |= {call.id: call for call in message.tool_calls}
        match message.internal:
            case {"task": [str(task_id), "started"], **others} if task_id in going_on:
                call = calls.get(message.tool_call_id or str(others.get("result_of")))
                lines.append(f"- {task_id}" + (f": {call.name}({cut_middle(call.arguments, 200)})" if call else ""))
    return ["\n".join(["You have started these background tasks:", *lines])] if lines else []
