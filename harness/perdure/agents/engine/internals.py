"""What agents need from the engine and users do not get. No other folder here uses the engine's private parts."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from perdure_checkpoint.codec import Json, Patch
from perdure_checkpoint.errors import NotStorable, StorageError
from perdure_graph.calls import Declared, Options, current_step, needs_replay, with_declared
from perdure_graph.definition import Retry
from perdure_graph.progress import (
    View,
    name_in,
    records,
    steering_signal,
)
from perdure_graph.redaction import HIDDEN, scrubbed, texts_in
from perdure_graph.runs import Approve, Deny, Run, Usage

from ...context import Context, SyncContext
from .waiting_calls import hold_for_model, is_withdrawn

T = TypeVar("T")


class ToolUse(NamedTuple):
    """What telemetry is told of a step that is a tool's call. `call_id` is the model's, and None in a tool node."""

    call_id: str | None
    arguments: Mapping[str, Any]


async def tool_step(
    ctx: Context, name: str, call: Callable[[], Any], use: ToolUse, *, ends_task: bool, **options: Any
) -> Any:
    """As `ctx.step` with these options. `ends_task` lets the result be committed together with the task's update."""
    step = Options(**options)
    # A reply that is lost under a key is asked for again under that key. A model that tried again would get a new one.
    resend = dataclasses.replace(step.retry or Retry(), on=Exception) if step.idempotent else None
    # A model's arguments are on record, whereas a tool node works out its own on each try.
    by_model = use.call_id is not None
    untyped = by_model and not (step.undo and "result" in step.undo.parameters)
    step = step._replace(resend=resend, last=ends_task, stable=by_model, untyped=untyped, about=use)
    return await ctx._step(name, call, (), step)


async def commit_reply(ctx: Context) -> None:
    """A tool's task begins before the model's reply is on disk. This waits until it is."""
    await ctx._attempt.commit_before_effect()


def options_of_step(fn: Any) -> dict[str, Any]:
    """The options that `@step` gave a function and that a tool has too. Empty for any other function."""
    if not isinstance(fn, Declared):
        return {}
    _, options = with_declared(fn, Options())
    given = {name: getattr(options, name) for name in ("idempotent", "recover", "retry", "timeout")}
    return {name: value for name, value in (given | {"undo": options.undo and options.undo.fn}).items() if value}


def can_store(ctx: Context, value: Any, annotation: Any) -> bool:
    """Whether a step with this return type could record the value as it is."""
    try:
        ctx._attempt.host.codec.knowing(annotation).encode(value)
    except NotStorable:
        return False
    return True


async def pure_step(ctx: Context, name: str, compute: Callable[[], Any]) -> Any:
    """Record the result of a function that has no effect, and whose name is the same on every try."""
    return await ctx._step(name, compute, (), Options(idempotent=True, stable=True, harmless=True))


def step_key_was_read() -> bool:
    """Whether the running step has read its idempotency key."""
    return current_step()._key_was_read


def step_is_repeated() -> bool:
    """Whether the running step has been tried before. If it is not idempotent, someone has then allowed this try."""
    step = current_step()
    return step._attempt.call(step._call).tries > 1


async def approve_with_check(
    ctx: Context,
    tool: str,
    arguments: Mapping[str, Any],
    schema: Mapping[str, Any],
    timeout: float | None,
    check: Callable[[Mapping[str, Any]], object],
) -> Approve | Deny:
    """As `ctx.approve`, but `check` may refuse edited arguments by raising."""
    decision = await ctx._approve(tool, arguments, schema, timeout, check)
    await hold_for_model(ctx)  # a message may have come while the answer was being recorded
    return decision


def has_asked_approval(ctx: Context, tool: str, arguments: Mapping[str, Any]) -> bool:
    """Whether an earlier try of this task asked for this call's approval."""
    return ctx._has_asked_approval(tool, arguments)


def record_model_call(
    ctx: Context, usage: Usage | None, model: str | None, agent: str, call: Json, request: Patch | None
) -> None:
    """As `ctx.spend`, but counted again when the node reruns, because the model is then called again."""
    spent = vars(usage) if usage else {}
    ctx._attempt.host.record(records.Spend(model, spent, agent, call, request, task=ctx._attempt.task.id))


def last_request(ctx: Context) -> View:
    """What the `request` patches of the thread's model calls add up to."""
    return ctx._attempt.host.progress.request


def state_field(ctx: Context, name: str) -> Any:
    """A field of the state as it was when this task was started, even for a task that was sent an argument."""
    return ctx._attempt.task.activation.view.values.get(name)


def observe_model_call(ctx: Context, model: object, request: object) -> AbstractContextManager[Callable[[Any], None]]:
    """A span for telemetry. It gives a function that takes the reply."""
    return ctx._observing(model, request)


def sync_context(ctx: Context) -> SyncContext:
    blocking: SyncContext = ctx._attempt.process.make_context(ctx._attempt, True)
    return blocking


def has_reducer(ctx: Context, field: str) -> bool | None:
    """Whether a field of the node's state has a reducer, or None if there is no such field."""
    declared = ctx._fields.get(field)
    return None if declared is None else bool(declared.reducer)


def without_secrets(ctx: Context, text: str) -> str:
    """An error's text, scrubbed as it would be if this task had failed with it."""
    return str(scrubbed(text, ctx._attempt.task))


def with_secrets_hidden(ctx: Context, data: Json, known: str) -> Json:
    """Plain JSON with each secret hidden, unless it is in the text `known`, which is stored anyway."""
    if data == known:
        return data
    search = ctx._attempt.host.secrets.search(texts_in(data), None)

    def hidden(part: Json) -> Json:
        if isinstance(part, str):
            pieces = enumerate(search.pieces(part))
            return "".join(HIDDEN if is_secret % 2 and piece not in known else piece for is_secret, piece in pieces)
        if isinstance(part, dict):
            return {key: hidden(value) for key, value in part.items()}
        return list(map(hidden, part)) if isinstance(part, list) else part

    return hidden(data)


def is_steered(ctx: Context) -> bool:
    """Whether a steering message may be waiting, in a task that has nothing left to replay."""
    attempt = ctx._attempt
    if not attempt.host.progress.is_rung or attempt.task.detached:
        return False
    return not any(needs_replay(key, attempt.call(key)) for key in attempt.matcher.unused)


def set_steered(ctx: Context, rings: bool) -> None:
    """While this is set, the run does not end or wait without going to the node that reads its messages."""
    if (host := ctx._attempt.host).progress.is_rung != rings:
        host.record(records.Bell(rings))


async def has_signal(ctx: Context, *names: str) -> bool:
    """Whether `ctx.wait_for` would return at once. It commits nothing, and a replay may get another answer."""
    attempt = ctx._attempt
    try:
        return not attempt.host.is_rehearsal and await attempt.host.mailbox.has_signal(names)
    except StorageError as error:  # which is not the node's fault
        attempt.give_up_run(error)
        attempt.suspend()


def steering_names(ctx: Context) -> list[str]:
    """The signals that this run reads: messages with no context, and those with the run's own."""
    context = ctx._attempt.host.progress.context
    return [steering_signal(ctx.thread), *([] if context is None else [steering_signal(ctx.thread, context)])]


def has_calls(ctx: Context, name: str | None = None) -> bool:
    """Whether this or an earlier try of the task has recorded a `ctx` call, or one of this name."""
    calls = ctx._attempt.task.calls
    return any(name in (None, name_in(key)) and needs_replay(key, call) for key, call in calls.items())


def may_have_run_before(ctx: Context) -> bool:
    """Whether an earlier process may have begun this task, without a record to show it."""
    return ctx._attempt.task.id < ctx._attempt.host.first_new_task


def is_detached(ctx: Context) -> bool:
    """Whether the run has gone on without this task. Its update is then delivered as a steering message."""
    return ctx._attempt.task.detached


def detached_arguments(ctx: Context) -> list[tuple[Any, bool]]:
    """What each of the run's detached tasks that go on was sent, and whether it now waits on an unknown outcome."""
    host = ctx._attempt.host
    tasks = (task for task in host.progress.tasks.values() if task.detached and not is_withdrawn(task))
    return [(host.codec.decode(task.arg[0]), task.has_doubt) for task in tasks if task.arg]


async def join_until_steered(ctx: Context, run_id: str, timeout: float | None) -> Run[Any]:
    """As `ctx.join`, but a steering message ends the wait too, with `TimeoutError`."""
    return await ctx._join(run_id, timeout, until_steered=True)


def failed_with(run: Run[Any], *classes: type[Exception]) -> bool:
    return run._failed_with(*classes)


def was_undone(run: Run[Any]) -> bool:
    return run._was_undone
