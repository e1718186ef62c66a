"""What a node can do besides return an update. `SyncContext` only carries each call over to the `Context`."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any, NoReturn, TypedDict, TypeVar, TypeVarTuple, Unpack, cast, overload
from uuid import UUID, uuid4

from perdure_checkpoint.codec import encode_any
from perdure_checkpoint.storage import decode_labels
from perdure_checkpoint.system import blocking, call_soon, running_loop

from ..current import INSIDE_STEP
from ..definition import Graph, Retry
from ..errors import GraphError, check_name
from ..progress import EMIT, NEW_UUID, NOW, SPEND, records
from ..runs import Approve, Deny, Limits, Run, Usage
from ..state import Field
from . import questions, waits
from .active_call import ActiveCall
from .attempt import Attempt
from .awaiting import must_await
from .children import Child, Join
from .from_thread import Runner, on_loop
from .host import Observation
from .step_info import NothingToAwait
from .steps import Options, Recover, call_step, with_declared
from .undo import undo_task

S = TypeVar("S")
Output = TypeVar("Output")
T = TypeVar("T")
Args = TypeVarTuple("Args")


class _StepOptions(TypedDict, total=False):
    idempotent: bool
    recover: Recover | None
    retry: Retry | None
    returns: Any
    timeout: float | None
    call_id: str | None
    undoes_nothing: bool


class ContinuedAsNew(BaseException):
    """Unwinds a workflow's function, as a `return` would."""


class _RunProperties:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def run_id(self) -> str:
        return self._attempt.host.row.id

    @property
    def thread(self) -> str:
        return self._attempt.host.row.thread

    @property
    def limits(self) -> Limits:
        """The limits that this run shares with its root."""
        return self._attempt.host.budget.limits

    @property
    def deps(self) -> Any:
        """The Runtime's `deps`, or what its `deps_for` gave for this tree. It is never stored."""
        return self._attempt.host.deps

    @property
    def labels(self) -> dict[str, str]:
        """The thread's labels, which say whom the run is for."""
        return decode_labels(self._attempt.host.row.labels)

    @property
    def context(self) -> Any:
        """The `context` of the root run. It is read-only."""
        return self._attempt.host.given_context

    @property
    def scheduled_at(self) -> datetime | None:
        """The time of the tick, if a schedule started the root run."""
        tick = self._attempt.host.progress.scheduled_at
        return None if tick is None else datetime.fromtimestamp(tick, UTC)


class BaseContext(_RunProperties):
    """`perdure.Context` without its `store`, which this package knows nothing of."""

    @overload
    async def step(
        self, name: str, fn: Callable[[*Args], Awaitable[T]], *args: *Args, **options: Unpack[_StepOptions]
    ) -> T: ...
    @overload
    async def step(self, name: str, fn: Callable[[*Args], T], *args: *Args, **options: Unpack[_StepOptions]) -> T: ...
    @must_await("ctx")  # type: ignore[misc]  # mypy cannot match variadic overloads
    async def step(
        self,
        name: str,
        fn: Any,
        *args: Any,
        idempotent: bool = False,
        recover: Recover | None = None,
        retry: Retry | None = None,
        returns: Any = None,
        timeout: float | None = None,
        call_id: str | None = None,
        undoes_nothing: bool = False,
    ) -> Any:
        """Call `fn(*args)` once and record what it returns or raises.

        If it is cut short, it is called again only if it is `idempotent` or `recover(key, operation_id)` says that it
        did not happen. Otherwise the run waits on an `unknown_outcome` question.

        `call_id` says which of the task's calls of this name it is. `undoes_nothing` is for a step in an `except` or
        `finally` block that leaves the node's earlier steps standing.
        """
        options = Options(idempotent, recover, retry, returns, timeout, call_id, undoes_nothing)
        return await self._step(name, fn, args, options)

    @overload
    async def ask(self, prompt: str, *, timeout: float | None = None) -> str: ...
    @overload
    async def ask(self, prompt: str, type: type[T], *, timeout: float | None = None) -> T: ...
    @overload
    async def ask(self, prompt: str, type: Any, *, timeout: float | None = None) -> Any: ...
    @must_await("ctx")
    async def ask(self, prompt: str, type: Any = str, *, timeout: float | None = None) -> Any:
        """Wait for an answer of this type. After `timeout` seconds, raise `TimeoutError`."""
        with ActiveCall(self._attempt) as active:
            return await questions.ask(active, prompt, type, timeout)

    @must_await("ctx")
    async def approve(
        self,
        tool: str,
        arguments: Mapping[str, Any],
        *,
        schema: Mapping[str, Any] | None = None,
        prompt: str | None = None,
        timeout: float | None = None,
        call_id: str | None = None,
    ) -> Approve | Deny:
        """Wait for a decision on one call. `Approve` has the arguments to use; edited ones must fit `schema`.

        After `timeout` seconds, raise `TimeoutError`. `call_id` says which of the task's approvals it is.
        """
        with ActiveCall(self._attempt) as active:
            return await questions.approve(active, tool, arguments, schema, prompt, timeout, call_id=call_id)

    @must_await("ctx")
    async def run(
        self,
        graph: Graph[S, Output],
        input: Any,
        *,
        thread: str | None = None,
        call_id: str | None = None,
        undoes_nothing: bool = False,
    ) -> Run[S, Output]:
        """Run a graph as a child and return it once completed, or raise `RunFailed`."""
        with ActiveCall(self._attempt) as active:
            return await Child(active, graph, input, thread).run(call_id, undoes_nothing)

    @must_await("ctx")
    async def start(
        self,
        graph: Graph[Any],
        input: Any,
        *,
        thread: str | None = None,
        call_id: str | None = None,
        undoes_nothing: bool = False,
    ) -> str:
        """Start a child in the background, once, and return its run's id.

        It may outlive this run. It has this run's labels, spends from its limits, and is cancelled with it.
        """
        with ActiveCall(self._attempt) as active:
            return await Child(active, graph, input, thread).start(call_id, undoes_nothing)

    @must_await("ctx")
    async def join(self, run_id: str, timeout: float | None = None) -> Run[Any]:
        """Wait for a child that `start` began, and return it once completed. Raises `RunFailed` or `TimeoutError`."""
        return await self._join(run_id, timeout, until_steered=False)

    @must_await("ctx")
    async def sleep(self, seconds: float) -> None:
        """Wait, holding nothing in memory."""
        with ActiveCall(self._attempt) as active:
            await waits.sleep(active, seconds)

    @must_await("ctx")
    async def wait_for(self, name: str, timeout: float | None = None, *, type: Any = Any) -> Any:
        """The value of a signal to this run's thread or an ancestor's, even one sent earlier; or `TimeoutError`."""
        with ActiveCall(self._attempt) as active:
            return await waits.wait_for(active, name, timeout, type)

    @must_await("ctx")
    async def now(self) -> datetime:
        """The time, in UTC."""
        return await self._recorded(NOW, lambda: datetime.fromtimestamp(self._attempt.process.clock(), UTC))

    @must_await("ctx")
    async def uuid(self) -> UUID:
        """A random UUID."""
        return await self._recorded(NEW_UUID, uuid4)

    @must_await("ctx")
    async def undo(self) -> None:
        """Take back this task's steps that have an `undo=`, and those of its children, newest first.

        If the task then fails, its next try starts afresh.
        """
        with ActiveCall(self._attempt) as active:
            await undo_task(active)

    @must_await("ctx")
    async def patched(self, name: str) -> bool:
        """False in a task that went past this point under code that lacked this call, and otherwise True."""
        attempt, task = self._attempt, self._attempt.task
        check_name("A patch's name", name, GraphError)
        with ActiveCall(attempt) as active:
            if name not in (task.patches or ()):
                attempt.note_before_effect(
                    records.Patched(task.id, name, not attempt.matcher.is_replaying(active.lane))
                )
        return (task.patches or {}).get(name, True)

    @must_await("ctx")
    async def continue_as_new(self, input: Mapping[str, Any]) -> NoReturn:
        """Start the workflow's function again with this input, as a new task that has nothing to replay."""
        attempt, plan = self._attempt, self._attempt.host.plan
        with ActiveCall(attempt):
            if plan.shape.kind != "workflow":
                attempt.fail(GraphError("ctx.continue_as_new is for a @workflow. A graph loops with an edge."))
            attempt.continuation = plan.read_input(input)
        raise ContinuedAsNew

    def emit(self, value: Any, *, store: bool = True) -> Awaitable[None]:
        """Send a custom event to streams. With `store=False` only this process's streams see it, as it happens."""
        attempt, step = self._attempt, INSIDE_STEP.get()
        if not store:
            return self._on_loop(partial(attempt.host.emit_live, attempt.task, _shallow_snapshot(value)))
        encoded = encode_any(value, "the event")

        def emit() -> None:
            if not attempt.closed:
                # A step's body is not replayed, so its events are told apart from the node's.
                key = attempt.matcher.next_key(f"{EMIT}#{attempt.fingerprints.of([step and step._key, encoded])}")
                if key not in attempt.task.calls:
                    attempt.record(key, records.Emit(attempt.task.activation.node, encoded))
                    attempt.host.flush()

        return self._on_loop(emit)

    def spend(self, usage: Usage, *, model: str | None = None, agent: str | None = None) -> Awaitable[None]:
        """Count tokens and cost, under this model and agent. A replay does not count them again.

        Inside a step, each call counts.
        """
        attempt = self._attempt
        if attempt.is_inside_step:
            return self._spend_now(usage, model, agent)

        def spend() -> None:
            if attempt.closed and not attempt.was_last:  # this outlived its attempt, and a later one counts it
                return
            key = attempt.matcher.next_key(f"{SPEND}#{attempt.fingerprints.of([vars(usage), model])}")
            if key not in attempt.task.calls:
                # Format 1 counted spending without a key, so what a replay of it spends was counted already.
                lanes, matcher = attempt.lanes, attempt.matcher
                was_counted = attempt.in_node and matcher.is_replaying_format_1(lanes.running() or lanes.main)
                record = records.Spend(model, vars(Usage() if was_counted else usage), agent)
                attempt.host.record(attempt.complete(key, record))

        return self._on_loop(spend)

    def _spend_now(self, usage: Usage, model: str | None, agent: str | None) -> Awaitable[None]:
        """For what is spent anew each time that the node runs, such as an agent's call of its model."""
        record = records.Spend(model, vars(usage), agent, task=self._attempt.task.id)
        return self._on_loop(partial(self._attempt.host.record, record))

    async def _approve(
        self,
        tool: str,
        arguments: Mapping[str, Any],
        schema: Mapping[str, Any],
        timeout: float | None,
        check: Callable[[dict[str, Any]], object],
    ) -> Approve | Deny:
        """As `approve`, for a caller that converts edited arguments itself. `check` refuses them by raising."""
        with ActiveCall(self._attempt) as active:
            return await questions.approve(active, tool, arguments, schema, None, timeout, check)

    async def _join(self, run_id: str, timeout: float | None, *, until_steered: bool) -> Run[Any]:
        with ActiveCall(self._attempt) as active:
            return await Join(active, run_id, timeout, until_steered).wait()

    def _has_asked_approval(self, tool: str, arguments: Mapping[str, Any]) -> bool:
        return questions.has_asked_approval(self._attempt, tool, arguments)

    @property
    def _fields(self) -> Mapping[str, Field]:
        """The fields of the state of this node's graph."""
        return self._attempt.host.plan.schema.fields

    @property
    def _was_sent(self) -> bool:
        """Whether the node's argument came from a `Send`, and is not the state."""
        return bool(self._attempt.task.arg)

    def _observing(self, subject: Any, detail: Any) -> Observation:
        """Wraps work that is not a step, such as a model's call, for telemetry."""
        return self._attempt.host.observing(subject, detail)

    def _on_loop(self, work: Callable[[], None]) -> NothingToAwait:
        """`emit` and `spend` may be called from a plain step's thread, and only the loop may touch the journal."""
        if running_loop() is self._attempt.loop:
            work()
        else:
            call_soon(self._attempt.loop, work)
        return NothingToAwait()

    async def _step(
        self, name: str, fn: Any, args: tuple[Any, ...], options: Options, runner: Runner | None = None
    ) -> Any:
        fn, options = with_declared(fn, options)
        return await call_step(self._attempt, name, fn, args, options, runner)

    async def _recorded(self, name: str, make: Callable[[], T]) -> T:
        attempt, codec = self._attempt, self._attempt.host.codec
        with ActiveCall(attempt) as active:
            key = await active.find(name, attempt.fingerprints.of([]), has_arguments=False)

            async def obtain() -> None:
                if not attempt.call(key).result:
                    attempt.record(key, records.Result(codec.encode(make())))
                    await attempt.commit()

            value: T = codec.decode(((await active.outcome(key, obtain)).result or [None])[0])
            return value


class BaseSyncContext(_RunProperties):
    """The calls of `BaseContext`, blocking."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._context = BaseContext(attempt)

    @overload
    def step(
        self, name: str, fn: Callable[[*Args], Awaitable[T]], *args: *Args, **options: Unpack[_StepOptions]
    ) -> T: ...
    @overload
    def step(self, name: str, fn: Callable[[*Args], T], *args: *Args, **options: Unpack[_StepOptions]) -> T: ...
    def step(  # type: ignore[misc]
        self,
        name: str,
        fn: Any,
        *args: Any,
        idempotent: bool = False,
        recover: Recover | None = None,
        retry: Retry | None = None,
        returns: Any = None,
        timeout: float | None = None,
        call_id: str | None = None,
        undoes_nothing: bool = False,
    ) -> Any:
        options = Options(idempotent, recover, retry, returns, timeout, call_id, undoes_nothing)
        return self._from_thread(lambda runner: self._context._step(name, fn, args, options, runner))

    @overload
    def ask(self, prompt: str, *, timeout: float | None = None) -> str: ...
    @overload
    def ask(self, prompt: str, type: type[T], *, timeout: float | None = None) -> T: ...
    @overload
    def ask(self, prompt: str, type: Any, *, timeout: float | None = None) -> Any: ...
    def ask(self, prompt: str, type: Any = str, *, timeout: float | None = None) -> Any:
        return self._from_thread(lambda _: self._context.ask(prompt, type, timeout=timeout))

    approve = blocking(BaseContext.approve)
    run = blocking(BaseContext.run)
    start = blocking(BaseContext.start)
    join = blocking(BaseContext.join)
    sleep = blocking(BaseContext.sleep)
    wait_for = blocking(BaseContext.wait_for)
    now = blocking(BaseContext.now)
    uuid = blocking(BaseContext.uuid)
    undo = blocking(BaseContext.undo)
    patched = blocking(BaseContext.patched)
    continue_as_new = blocking(BaseContext.continue_as_new)
    emit = blocking(BaseContext.emit)
    spend = blocking(BaseContext.spend)

    def _bridge(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._from_thread(lambda _: getattr(self._context, name)(*args, **kwargs))

    def _from_thread(self, begin: Callable[[Runner | None], Awaitable[T]]) -> T:
        if running_loop() is self._attempt.loop:  # an async function behind a lambda or a decorator, which will await
            return cast(T, begin(None))
        return on_loop(self._attempt, begin)


def _shallow_snapshot(value: Any, depth: int = 4) -> Any:
    """A copy of the plain containers in an event, which the node may go on filling before a reader sees it."""
    if depth and type(value) is dict:
        return {key: _shallow_snapshot(item, depth - 1) for key, item in value.items()}
    if depth and type(value) in (list, tuple, set):
        return type(value)(_shallow_snapshot(item, depth - 1) for item in value)
    return value
