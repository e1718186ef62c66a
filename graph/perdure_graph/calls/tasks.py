"""Runs one task until it finishes, waits or fails, and records which."""

import asyncio
import inspect
import logging
import random
import threading
from contextlib import suppress
from typing import Any

from perdure_checkpoint.codec import ReadOnlyState, brief, encode_any
from perdure_checkpoint.errors import InvalidInput, NotStorable

from ..current import CURRENT, INSIDE_STEP
from ..definition import END, Command, Node, Send, choices, retry_at
from ..errors import GraphError, LimitExceeded, ReplayMismatch, Suspended, summary
from ..progress import UNDO_NODE, Task, records
from ..redaction import scrubbed
from ..runs import is_resumable
from .attempt import Attempt
from .failures import ask_about_doubts, cleaned_up_with, fatal_calls, prepare_next_try
from .host import Host
from .loop_hooks import watch_tasks
from .mismatches import require_no_skipped_cleanup
from .questions import refuse_ignored_edit
from .undo import require_no_skipped_undo, undo_calls, undo_effects
from .waits import stop_listening

_NOT_WORTH_RETRYING = (GraphError, LimitExceeded, NotStorable, ReadOnlyState, ReplayMismatch)
_UNDO = Node.of(UNDO_NODE, undo_effects, None, None, [])

log = logging.getLogger("perdure")


async def run_task(host: Host, task: Task) -> None:
    node = _UNDO if task.undoes else host.plan.nodes[task.activation.node]
    INSIDE_STEP.set(None)
    while not task.result and not task.waiting:
        if host.progress.undos and host.progress.waits_for_undo(task):
            return
        if task.until is not None:
            await host.pause(task.until, for_task=True)
        if task.lingering:
            await host.outlast(task.lingering)
        if host.is_held_back or not host.is_surely_ours():
            await host.wait_for_turn()
        if host.stopping if task.undoes else host.halted:
            return
        if task.afresh:
            host.record(records.Afresh(task.id))
        attempt = host.attempts[task.id] = Attempt(host, task, node)
        CURRENT.set(attempt)
        try:
            with host.observing(attempt) as report:
                report(await _try(attempt, node))
        except asyncio.CancelledError:
            await attempt.abort()
            raise
        finally:
            del host.attempts[task.id]
        if not task.result and not task.waiting:  # the next try may replay only what is on disk
            with suppress(Exception):
                await host.commit()


async def _try(attempt: Attempt, node: Node) -> BaseException | None:
    """What the attempt failed with, if anything."""
    host, task = attempt.host, attempt.task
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
        # A run that is being let go may have lost track of a call, whose mail its next owner will find.
        if await _settle_after_timeout(attempt) or host.stopping:
            return None
        attempt.suspended = False
        error = TimeoutError(f"Node {node.name!r} took longer than its timeout of {node.timeout} seconds.")
    error = attempt.fatal_error or error
    if attempt.suspended and not attempt.fatal_error:
        if not attempt.has_new_mail and not host.stopping:
            attempt.record_suspension(attempt.until)
        return None
    if task.undoes:
        _end_undo(attempt, error)
        return error
    if error is None:
        try:
            done = _done(attempt, node, result)
            if attempt.unawaited.error:
                raise attempt.unawaited.error
            if attempt.edits and refuse_ignored_edit(attempt):
                return None
            if task.calls:
                require_no_skipped_undo(attempt)
                require_no_skipped_cleanup(attempt)
                await stop_listening(attempt)
            if done.anew:
                host.recount_steps()
            host.record(done)
            attempt.was_last = True
            return None
        except Exception as invalid:
            error = invalid
    _fail(attempt, node, error)
    return error


async def _call(attempt: Attempt, node: Node) -> tuple[Any, BaseException | None]:
    """What the node returned or raised, once every call that it started has ended."""
    host, task = attempt.host, attempt.task
    result, error = None, None
    try:
        if task.undoes:
            argument: Any = attempt
        elif task.arg:
            argument = host.codec.decode(task.arg[0], frozen=True)
        else:
            argument = host.plan.schema.view(task.activation.view.values)
        watch_tasks(attempt.loop)
        attempt.enter(argument)
        if node.is_async:
            result = node.call(argument, attempt.context)
        else:
            threads = attempt.process.threads
            run = threads.run_while_idle if node.ctx is None and host.has_loop_to_itself else threads.run
            work = run(_on_its_thread, attempt, node, argument)
            try:
                result = await work
            except asyncio.CancelledError:
                host.record(records.Linger(attempt.process.abandon([work]), task=task.id))
                raise
        if node.is_async or (type(result) is not dict and inspect.isawaitable(result)):
            result = await result
    except GeneratorExit:
        raise
    except BaseException as raised:
        current = asyncio.current_task()
        if attempt.was_cancelled and current:
            current.uncancel()
        if isinstance(raised, asyncio.CancelledError) and current and await _is_cancelled(attempt, current):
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


async def _is_cancelled(attempt: Attempt, job: asyncio.Task[Any]) -> bool:
    """Whether the engine, the node's timeout or the end of the event loop has cancelled a node's asyncio task.

    Requests of the node's own are taken back. Before Python 3.13, a `TaskGroup` that fails may leave one behind.
    """
    if not job.cancelling():
        return False
    host, has_timed_out = attempt.host, bool(attempt.timer and attempt.timer.expired())
    for _ in range(0 if has_timed_out or host.has_cancelled(attempt.task) else 2):
        await asyncio.sleep(0)  # a loop that ends cancels all its tasks at once, and one of them then stops the run
    if host.has_cancelled(attempt.task) or host.stopping:
        return True
    while job.cancelling() > has_timed_out:
        job.uncancel()
    return has_timed_out


def _on_its_thread(attempt: Attempt, node: Node, argument: Any) -> Any:
    if attempt.closed:  # while it waited for the thread, so the task may have finished elsewhere by now
        raise Suspended
    attempt.thread = threading.get_ident()
    return node.call(argument, attempt.context)


async def _settle_after_timeout(attempt: Attempt) -> bool:
    """Look into the steps that a timeout cut short. True if the task goes on, with their outcomes or a question."""
    await attempt.abort()
    settled = [not await settle() for settle in attempt.performing.values()]
    if any(attempt.call(key).question for key in attempt.performing):
        attempt.record_suspension(None)
    return any(settled)


def _done(attempt: Attempt, node: Node, result: Any) -> records.Done:
    host, task = attempt.host, attempt.task
    update, goto = (result.update, result.goto) if isinstance(result, Command) else (result, None)
    record = records.Done(task.id, node.name, {}, anew=attempt.continuation is not None)
    if task.detached:
        record.steering = encode_any(update, "the update")
    elif update is not None:
        if type(update) is not dict:
            _refuse_a_route(node, update)
        values, source = task.activation.view.values, f"The update from node {node.name!r}"
        record.patch, deltas = host.plan.schema.change(host.codec, values, update, source)
        if deltas and not host.progress.is_alone(task.activation):
            record.deltas = deltas
    if goto is not None:
        record.goto = choices(host.codec, goto, node.to, f"Node {node.name!r}")
    return record


def _refuse_a_route(node: Node, result: Any) -> None:
    first = result[0] if isinstance(result, list | tuple) and result else result
    if isinstance(first, Send) or (isinstance(first, str) and first in (END, *node.to)):
        raise InvalidInput(
            f"Node {node.name!r} returned {brief(result)}, and a node returns a dict of updates. To say where to go, "
            "return Command(goto=...), or give the function to add_conditional_edges."
        )


def _end_undo(attempt: Attempt, error: BaseException | None) -> None:
    """An undo that raises becomes a question, so this is a fault of another kind. The task never gives up."""
    if error is None:
        attempt.host.undoing.finish(attempt.task)
    else:
        attempt.record_suspension(postpone_undo(attempt.host, error))


def postpone_undo(host: Host, error: BaseException) -> float:
    """When to try again."""
    host.secrets.notice(error)
    log.error("Run %s will try its undo again in a minute. %s", host.row.id, host.secrets.scrubbed(summary(error)))
    return host.process.clock() + 60


def _fail(attempt: Attempt, node: Node, error: BaseException) -> None:
    host, task, until = attempt.host, attempt.task, None
    if not isinstance(error, _NOT_WORTH_RETRYING):
        until = retry_at(node.retry, error, task.failures + 1, attempt.process.clock(), random.random())
    undos = undo_calls(attempt)
    # A failure that can be resumed replays an earlier undo. But one that the undo was for cannot go on from there.
    must_restart = any(call.missed for call in undos.values()) or (undos and cleaned_up_with(attempt, error, undos))
    if undos and (must_restart or not is_resumable(error)):
        fatal = [key for key in fatal_calls(attempt, error) if key in task.calls]
        host.undoing.start(task.id, afresh=True)  # for whatever took effect after its undo
    else:
        fatal = prepare_next_try(attempt, error)
    if until is None:
        error.add_note(f"in node {node.name!r} of run {host.row.id}")
        host.fail(error, task, fatal)
    else:
        host.secrets.notice(error)
        host.record(records.Fail(scrubbed(summary(error), task), task.id, node.name, fatal, until))
        host.flush()
