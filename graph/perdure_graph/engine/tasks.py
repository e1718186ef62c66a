"""Runs one task until it finishes, waits or fails, and records which."""

import asyncio
import inspect
import random
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure_checkpoint.codec import Json, ReadOnlyState, brief
from perdure_checkpoint.errors import InvalidInput, NotStorable

from ..calls.attempt import Attempt
from ..calls.context import context_of
from ..calls.current import CURRENT, INSIDE_STEP
from ..calls.failures import ask_about_doubts, prepare_next_try
from ..calls.mismatches import require_no_skipped_cleanup
from ..calls.secrets import scrubbed
from ..calls.waits import stop_listening
from ..definition.plan import Node, choices
from ..definition.retry import retry_at
from ..definition.routing import END, Command, Send
from ..errors import GraphError, LimitExceeded, ReplayMismatch, Suspended, summary
from ..progress.fold import Task
from .ownership import assured

if TYPE_CHECKING:
    from .execution import Execution

_NOT_WORTH_RETRYING = (GraphError, LimitExceeded, NotStorable, ReadOnlyState, ReplayMismatch)


async def run_task(execution: "Execution", task: Task) -> None:
    node = execution.plan.nodes[task.activation.node]
    INSIDE_STEP.set(None)
    while not task.result and not task.waiting:
        if task.until is not None:
            await execution.pause(task.until, for_task=True)
        if task.lingering:
            await execution.outlast(task.lingering)
        if not execution.engine.backend.has_lease(execution.engine.owner):
            await assured(execution)
        if execution.halted:
            return
        attempt = execution.attempts[task.id] = Attempt(execution, task)
        CURRENT.set(attempt)
        try:
            with execution.observing(attempt) as report:
                report(await _try(attempt, node))
        except asyncio.CancelledError:
            await attempt.abort()
            raise
        finally:
            del execution.attempts[task.id]
        if not task.result and not task.waiting:  # the next try may replay only what is on disk
            with suppress(Exception):
                await execution.journal.commit()


async def _try(attempt: Attempt, node: Node) -> BaseException | None:
    """What the attempt failed with, if anything."""
    execution, task = attempt.execution, attempt.task
    if task.calls and ask_about_doubts(attempt):
        return None
    timer = attempt.timer = asyncio.timeout(node.timeout) if node.timeout else None
    result: Any = None
    error: BaseException | None = None
    try:
        if timer:
            async with timer:
                result, error = await _call(attempt, node)
        else:
            result, error = await _call(attempt, node)
    except TimeoutError:
        pass
    if timer and timer.expired():
        if await _settle_after_timeout(attempt):
            return None
        attempt.suspended = False
        error = TimeoutError(f"Node {node.name!r} took longer than its timeout of {node.timeout} seconds.")
    error = attempt.doom or error
    if attempt.suspended and not attempt.doom:
        if not attempt.stale and not execution.stopping:
            attempt.record_suspension(attempt.until)
        return None
    if error is None:
        try:
            done = _done(attempt, node, result)
            if attempt.unawaited.error:
                raise attempt.unawaited.error
            if task.calls:
                require_no_skipped_cleanup(attempt)
                await stop_listening(attempt)
            execution.finish(task, done)
            return None
        except Exception as invalid:
            error = invalid
    _fail(attempt, node, error)
    return error


async def _call(attempt: Attempt, node: Node) -> tuple[Any, BaseException | None]:
    """What the node returned or raised, once every call that it started has ended."""
    execution, task = attempt.execution, attempt.task
    result, error = None, None
    try:
        if task.arg:
            argument = execution.codec.decode(task.arg[0], frozen=True)
        else:
            argument = execution.plan.schema.view(task.activation.view.values)
        attempt.enter(argument)
        if node.is_async:
            result = node.call(argument, lambda: context_of(attempt))
        else:
            work = execution.engine.threads.run(_on_its_thread, attempt, node, argument)
            try:
                result = await work
            except asyncio.CancelledError:
                execution.record({"k": "linger", "task": task.id, "owner": execution.engine.lingering.add([work])})
                raise
        if node.is_async or (type(result) is not dict and inspect.isawaitable(result)):
            result = await result
    except GeneratorExit:
        raise
    except BaseException as raised:
        current = asyncio.current_task()
        if attempt.evicted and current:
            current.uncancel()
        if isinstance(raised, asyncio.CancelledError) and current and current.cancelling():
            raise
        if node.is_async and isinstance(raised, KeyboardInterrupt):
            raise
        error = raised
    if error is None:
        attempt.leave()
    attempt.close()
    while attempt.operations:
        await asyncio.wait(attempt.operations)
    return result, error


def _on_its_thread(attempt: Attempt, node: Node, argument: Any) -> Any:
    if attempt.closed:  # while it waited for the thread, so the task may have finished elsewhere by now
        raise Suspended
    attempt.thread = threading.get_ident()
    return node.call(argument, lambda: context_of(attempt))


async def _settle_after_timeout(attempt: Attempt) -> bool:
    """Look into the steps that a timeout cut short. True if the task goes on, with their outcomes or a question."""
    await attempt.abort()
    settled = [not await step.settle() for step in attempt.performing.values()]
    if any(attempt.call(key).question for key in attempt.performing):
        attempt.record_suspension(None)
    return any(settled)


def _done(attempt: Attempt, node: Node, result: Any) -> Json:
    execution, task = attempt.execution, attempt.task
    update, goto = (result.update, result.goto) if isinstance(result, Command) else (result, None)
    record: dict[str, Json] = {"k": "done", "task": task.id, "node": node.name, "patch": {}}
    if update is not None:
        if type(update) is not dict:
            _refuse_a_route(node, update)
        values = task.activation.view.values
        record["patch"], deltas = execution.plan.schema.change(
            execution.codec, values, update, f"The update from node {node.name!r}"
        )
        if deltas and not execution.progress.is_alone(task.activation):
            record["deltas"] = deltas
    if goto is not None:
        record["goto"] = choices(execution.codec, goto, node.to, f"Node {node.name!r}")
    return record


def _refuse_a_route(node: Node, result: Any) -> None:
    first = result[0] if isinstance(result, list | tuple) and result else result
    if isinstance(first, Send) or (isinstance(first, str) and first in (END, *node.to)):
        raise InvalidInput(
            f"Node {node.name!r} returned {brief(result)}, and a node returns a dict of updates. To say where to go, "
            "return Command(goto=...), or give the function to add_conditional_edges."
        )


def _fail(attempt: Attempt, node: Node, error: BaseException) -> None:
    execution, task = attempt.execution, attempt.task
    until = None
    if not isinstance(error, _NOT_WORTH_RETRYING):
        until = retry_at(node.retry, error, task.failures + 1, execution.engine.clock(), random.random())
    record = {"task": task.id, "node": node.name, "fatal": prepare_next_try(attempt, error)}
    if until is None:
        error.add_note(f"in node {node.name!r} of run {execution.row.id}")
        execution.fail(error, record)
    else:
        execution.engine.secrets.notice(error)
        execution.record({"k": "fail", **record, "error": scrubbed(summary(error), task), "until": until})
        execution.journal.flush()
