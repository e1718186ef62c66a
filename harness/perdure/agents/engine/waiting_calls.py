"""Tool calls that have waited for a person: holding one until the model has had its turn, and withdrawing one."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal, cast

from perdure_checkpoint.storage import RunRow
from perdure_graph.calls import Attempt
from perdure_graph.engine import Engine, holds_calls
from perdure_graph.progress import APPROVE, CallState, Task, address_of, name_in, records

from ...context import Context
from .stand_in import STAND_IN

Withdrawal = Literal["withdrawn", "stopped", "begun", "ended"]

_WITHDRAWN = {"approved": False, "reason": "The model withdrew the call."}


async def hold_for_model(ctx: Context) -> None:
    """Suspend a tool task whose answer has come, if the model has a message to read or a turn to finish."""
    attempt = ctx._attempt
    host, task = attempt.host, attempt.task
    if not (task.calls and task.arg and host.plan.steering) or host.is_rehearsal or STAND_IN.get() or task.has_doubt:
        return
    has_answer = any(call.answer or call.result for _, call in _approvals_before_start(attempt, task))
    if (has_answer or await _waiting_child(attempt, task)) and holds_calls(host.plan, host.progress):
        host.record(records.Hold(task.id))
        attempt.suspend()


async def withdraw(ctx: Context, is_meant: Callable[[Any], bool]) -> Withdrawal:
    """Deny the approval of the detached task whose argument `is_meant`, or cancel the child run that it waits for."""
    attempt = ctx._attempt
    host = attempt.host
    detached = (task for task in host.progress.tasks.values() if task.detached and task.arg)
    if not (task := next((each for each in detached if each.arg and is_meant(host.codec.decode(each.arg[0]))), None)):
        return "ended"
    # A task that has just got its answer is on its way to being held.
    while task.id in host.attempts and not host.halted and _approvals_before_start(attempt, task):
        await asyncio.sleep(0.005)
    attempt.require_running()
    if task.result:
        return "ended"
    if is_withdrawn(task):
        return "withdrawn"
    if task.id not in host.attempts and (approvals := _approvals_before_start(attempt, task)):
        key = approvals[-1][0]
        host.mailbox.close(address_of(task.id, key))
        host.record(records.Result(_WITHDRAWN, task=task.id, key=key))
        host.record(records.Hold(task.id))  # so that it is woken once this task has ended
        return "withdrawn"
    if not task.has_doubt and (child := await _waiting_child(attempt, task)):
        await cast(Engine, attempt.process).cancel(child)
        return "stopped"
    return "begun"


def was_withdrawn(ctx: Context) -> bool:
    return is_withdrawn(ctx._attempt.task)


def is_withdrawn(task: Task) -> bool:
    return any(name_in(key) == APPROVE and call.result == [_WITHDRAWN] for key, call in task.calls.items())


def _approvals_before_start(attempt: Attempt, task: Task) -> list[tuple[str, CallState]]:
    """The task's approvals, oldest first, or none unless its records show that its tool has not begun."""
    approvals = [(key, call) for key, call in task.calls.items() if name_in(key) == APPROVE]
    if not (approvals and task.arg):
        return []
    job = attempt.host.codec.decode(task.arg[0])
    if any(call.child or name_in(key) == job.call.name for key, call in task.calls.items()):
        return []
    # An idempotent tool begins with no record, as soon as its task has taken the answer.
    return [] if job.idempotent and not job.delegated and approvals[-1][1].result else approvals


async def _waiting_child(attempt: Attempt, task: Task) -> RunRow | None:
    """The row of the task's child run, if that stands still and no step of its tree is in doubt."""
    for call in task.calls.values():
        if call.child and not (call.result or call.doubt_below or call.inherited):
            row = await attempt.host.children.row(call.child)
            return row if row and row.status == "waiting" and row.parent_id else None
    return None
