"""What agents need from the engine and users do not get. No other module here uses the engine's private parts."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from perdure_checkpoint.codec import Codec, Json, Patch
from perdure_checkpoint.errors import NotStorable, StorageError
from perdure_checkpoint.storage import RunRow
from perdure_graph.calls import Declared, Options, current_step, needs_replay, with_declared
from perdure_graph.definition import Retry
from perdure_graph.engine import Engine, as_record, load, merged_values
from perdure_graph.progress import (
    APPROVE,
    Progress,
    Task,
    View,
    call_id,
    is_step_or_child,
    name_in,
    records,
    steering_signal,
)
from perdure_graph.redaction import HIDDEN, scrubbed, texts_in
from perdure_graph.runs import Approve, Deny, Run, Usage

from ...context import Context, SyncContext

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
    return await ctx._approve(tool, arguments, schema, timeout, check)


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


def steering_name(ctx: Context) -> str:
    return steering_signal(ctx.thread)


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


def detached_arguments(ctx: Context) -> list[Any]:
    """What the run's detached tasks were sent."""
    host = ctx._attempt.host
    return [host.codec.decode(task.arg[0]) for task in host.progress.tasks.values() if task.detached and task.arg]


async def join_until_steered(ctx: Context, run_id: str, timeout: float | None) -> Run[Any]:
    """As `ctx.join`, but a steering message ends the wait too, with `TimeoutError`."""
    return await ctx._join(run_id, timeout, until_steered=True)


def failed_with(run: Run[Any], *classes: type[Exception]) -> bool:
    return run._failed_with(*classes)


def was_undone(run: Run[Any]) -> bool:
    return run._was_undone


class StoredCall(NamedTuple):
    """A recorded call of a task. `read_result` is None if it has no result, and `child` is the id of a child run."""

    name: str
    read_result: Callable[[], Any] | None
    child: str | None
    is_effect_in_doubt: bool
    is_in_doubt_or_unfinished_under_key: bool
    is_step: bool
    has_failed_task: bool
    identity: str


class StoredTask:
    """A task that a stored run did not finish. Its values are decoded without the user's classes."""

    def __init__(self, run_id: str, task: Task, codec: Codec) -> None:
        self._run_id, self._task, self._decode = run_id, task, codec.decode_plainly
        self.node, self.is_detached = task.activation.node, task.detached

    def argument(self) -> Any:
        return self._decode(self._task.arg[0]) if self._task.arg else None

    def calls(self) -> Iterator[StoredCall]:
        for key, call in self._task.calls.items():
            yield StoredCall(
                name_in(key),
                partial(self._decode, call.result[0]) if call.result else None,
                call.child,
                call.is_in_doubt and is_step_or_child(key),
                call.is_in_doubt or bool(call.keyed and not call.error),
                not key.startswith("ctx."),
                call.fatal,
                call.identity or call_id(self._run_id, self._task.id, key),
            )

    def edited_arguments(self) -> Any:
        """The arguments that a person put in an approval, or None."""
        for key, call in self._task.calls.items():
            if name_in(key) == APPROVE and call.result and (arguments := call.result[0].get("arguments")):
                return self._decode(arguments)
        return None


class StoredRun:
    def __init__(self, row: RunRow, progress: Progress, codec: Codec) -> None:
        self._progress, self._codec = progress, codec
        self.graph, self.is_agent = row.graph, progress.shape.kind == "agent"
        self.tasks = [StoredTask(row.id, task, codec) for task in progress.tasks.values() if not task.undoes]
        # The keys of the steps of its tree that it has undone, or has found to have taken no effect.
        self.taken_back = {key for key, (_, name) in progress.undone.items() if name}
        self.taken_back |= {key for key, result in progress.settled.items() if not result}

    def fields(self, *names: str) -> list[Any]:
        """The values of these fields of the state, with the updates of the tasks that finished."""
        values = merged_values(self._progress, None)
        return [self._codec.thaw(values[name]) for name in names]


class StoredRuns:
    """Reads other runs from inside a node. Its methods block, so they are called through `in_thread`."""

    def __init__(self, ctx: Context, *classes: type) -> None:
        engine = cast(Engine, ctx._attempt.process)
        self._backend, self._threads, self._codec = engine.backend, engine.threads, Codec(classes)

    async def in_thread(self, read: Callable[..., T], *args: Any) -> T:
        return await self._threads.run(read, *args)

    def trees(self, run_ids: list[str]) -> tuple[list[StoredRun], bool]:
        """These runs and their descendants, oldest first, and whether the records of any are gone."""
        found = self._backend.runs_by_id(run_ids)
        rows = [row for run_id in found for row in self._backend.tree(run_id).runs]
        runs = [self._load(row) for row in sorted(rows, key=lambda row: row.created_at) if row.head]
        return [run for run in runs if run], len(found) < len(run_ids) or not all(runs)

    def stopped_before(self, thread: str, run_id: str) -> Iterator[StoredRun]:
        """The thread's earlier runs, latest first, back to one that completed or whose records are gone."""
        while rows := self._backend.runs(thread=thread, before=run_id, limit=1):
            row, run_id = rows[0], rows[0].id
            if not row.head:
                continue
            if row.status == "completed" or not (run := self._load(row)):
                return
            yield run

    def _load(self, row: RunRow) -> StoredRun | None:
        if not (loaded := load(self._backend, row.id, self._codec)):
            return None
        for mail in self._backend.mail(row.id):  # outcomes that came after a cancel are only in the mail
            loaded.progress.apply(as_record(row, mail))
        return StoredRun(row, loaded.progress, self._codec)
