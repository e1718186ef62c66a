"""What a node can do besides return an update. `SyncContext` only carries each call over to the `Context`."""

import asyncio
import queue
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, cast, overload
from uuid import UUID, uuid4

from perdure_checkpoint._codec import encode_any
from perdure_checkpoint._threads import Job, call_soon, running_loop

from . import _asking
from ._attempt import INSIDE_STEP, Attempt
from ._awaiting import must_await
from ._builder import Graph
from ._children import run_child
from ._errors import Suspended
from ._fields import Field
from ._limits import Limits, Usage
from ._observing import Observation
from ._questions import Approve, Deny
from ._retry import Retry
from ._run import Run
from ._steps import Done, Options, Recover, Runner, Step

if TYPE_CHECKING:
    from perdure.store import AsyncStore, Store

S = TypeVar("S")
T = TypeVar("T")
Args = TypeVarTuple("Args")


class _Facts:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def run_id(self) -> str:
        return self._attempt.execution.row.id

    @property
    def thread(self) -> str:
        return self._attempt.execution.row.thread

    @property
    def limits(self) -> Limits:
        """The limits that this run shares with its root."""
        return self._attempt.execution.budget.limits

    @property
    def deps(self) -> Any:
        """What the Runtime was given as `deps`. It is never stored."""
        return self._attempt.execution.engine.host.deps


class Context(_Facts):
    """The second argument of an async node. Each call is recorded, and gives the same result when the node reruns."""

    @property
    def store(self) -> "AsyncStore":
        """The KV store. It is live: what a node does with it outside a step is done again when the node reruns."""
        store: AsyncStore = self._attempt.execution.engine.host.store
        return store

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        idempotent: bool = False,
        recover: Recover | None = None,
        retry: Retry | None = None,
        returns: Any = None,
        timeout: float | None = None,
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], T],
        *args: *Args,
        idempotent: bool = False,
        recover: Recover | None = None,
        retry: Retry | None = None,
        returns: Any = None,
        timeout: float | None = None,
    ) -> T: ...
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
    ) -> Any:
        """Call `fn(*args)` once and record what it returns or raises.

        If it is cut short, it is called again only if it is `idempotent` or `recover(key, operation_id)` says that it
        did not happen. Otherwise the run waits on an `unknown_outcome` question.
        """
        options = Options(idempotent, recover, retry, returns, timeout, handling=sys.exception())
        return await self._step(name, fn, args, options)

    @overload
    async def ask(self, prompt: str) -> str: ...
    @overload
    async def ask(self, prompt: str, type: type[T]) -> T: ...
    @overload
    async def ask(self, prompt: str, type: Any) -> Any: ...
    @must_await("ctx")
    async def ask(self, prompt: str, type: Any = str) -> Any:
        """Wait for an answer of this type."""
        with self._attempt.calling():
            return await _asking.ask(self._attempt, prompt, type)

    @must_await("ctx")
    async def approve(
        self,
        tool: str,
        arguments: Mapping[str, Any],
        *,
        schema: Mapping[str, Any] | None = None,
        prompt: str | None = None,
    ) -> Approve | Deny:
        """Wait for a decision on one call. `Approve` has the arguments to use; edited ones must fit `schema`."""
        with self._attempt.calling():
            return await _asking.approve(self._attempt, tool, arguments, schema, prompt)

    @must_await("ctx")
    async def run(self, graph: Graph[S], input: Any, *, thread: str | None = None) -> Run[S]:
        """Run a graph as a child and return it once completed, or raise `RunFailed`."""
        with self._attempt.calling():
            return await run_child(self._attempt, graph, input, thread)

    @must_await("ctx")
    async def sleep(self, seconds: float) -> None:
        """Wait, holding nothing in memory."""
        with self._attempt.calling():
            await _asking.sleep(self._attempt, seconds)

    @must_await("ctx")
    async def wait_for(self, name: str, timeout: float | None = None, *, type: Any = Any) -> Any:
        """The value of a signal to this run's thread or an ancestor's, even one sent earlier; or `TimeoutError`."""
        with self._attempt.calling():
            return await _asking.wait_for(self._attempt, name, timeout, type)

    @must_await("ctx")
    async def now(self) -> datetime:
        """The time, in UTC."""
        return await self._recorded(
            "ctx.now", lambda: datetime.fromtimestamp(self._attempt.execution.engine.clock(), UTC)
        )

    @must_await("ctx")
    async def uuid(self) -> UUID:
        """A random UUID."""
        return await self._recorded("ctx.uuid", uuid4)

    def emit(self, value: Any, *, store: bool = True) -> Awaitable[None]:
        """Send a custom event to streams. With `store=False` only this process's streams see it, as it happens."""
        attempt, encoded = self._attempt, encode_any(value, "the event") if store else None
        execution, step = attempt.execution, INSIDE_STEP.get()
        value = value if store else _as_it_is_now(value)

        def emit() -> None:
            if not store:
                execution.engine.host.live(execution, attempt.task, value)
            elif not attempt.closed:
                # A step's body is not replayed, so its events are told apart from the node's.
                key = attempt.records.key_now("ctx.emit", step and step.key, encoded)
                if key not in attempt.task.calls:
                    attempt.record("emit", key, node=attempt.task.activation.node, value=encoded)
                    execution.journal.flush()

        return self._on_loop(emit)

    def spend(self, usage: Usage, *, model: str | None = None) -> Awaitable[None]:
        """Count tokens and cost. Call it where they are spent: unlike the others, it counts each time it is called."""
        return self._on_loop(lambda: self._attempt.execution.spend(self._attempt.task, usage, model))

    def _blocking(self) -> "SyncContext":
        """This context, for plain code on a thread."""
        return SyncContext(self._attempt)

    def _fields(self) -> Mapping[str, Field]:
        """The fields of the state of this node's graph."""
        return self._attempt.execution.plan.schema.fields

    def _observing(self, subject: Any, detail: Any) -> Observation:
        """Wraps work that is not a step, such as a model's call, for telemetry."""
        return self._attempt.execution.observing(subject, detail)

    def _on_loop(self, work: Callable[[], None]) -> Done:
        """`emit` and `spend` may be called from a plain step's thread, and only the loop may touch the journal."""
        if running_loop() is self._attempt.loop:
            work()
        else:
            call_soon(self._attempt.loop, work)
        return Done()

    async def _step(
        self, name: str, fn: Any, args: tuple[Any, ...], options: Options, runner: Runner | None = None
    ) -> Any:
        with self._attempt.calling():
            return await Step(self._attempt, name, fn, args, options, runner).run()

    async def _recorded(self, name: str, make: Callable[[], T]) -> T:
        attempt, codec = self._attempt, self._attempt.execution.codec
        with attempt.calling():
            key = await attempt.records.key_for(name)
            if not attempt.call(key).result:
                attempt.record("result", key, value=codec.encode(make()))
                await attempt.commit()
            value: T = codec.decode((attempt.call(key).result or [None])[0])
            return value


class SyncContext(_Facts):
    """The second argument of a plain node, which runs in a thread. Its methods are those of `Context`, blocking."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._context = Context(attempt)
        self._thread = threading.get_ident()

    @property
    def store(self) -> "Store":
        host = self._attempt.execution.engine.host
        store: Store = host.store if running_loop() is self._attempt.loop else host.blocking_store
        return store

    @overload
    def step(
        self,
        name: str,
        fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        idempotent: bool = False,
        recover: Recover | None = None,
        retry: Retry | None = None,
        returns: Any = None,
        timeout: float | None = None,
    ) -> T: ...
    @overload
    def step(
        self,
        name: str,
        fn: Callable[[*Args], T],
        *args: *Args,
        idempotent: bool = False,
        recover: Recover | None = None,
        retry: Retry | None = None,
        returns: Any = None,
        timeout: float | None = None,
    ) -> T: ...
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
    ) -> Any:
        options = Options(idempotent, recover, retry, returns, timeout, handling=sys.exception())
        return self._cross(lambda runner: self._context._step(name, fn, args, options, runner))

    @overload
    def ask(self, prompt: str) -> str: ...
    @overload
    def ask(self, prompt: str, type: type[T]) -> T: ...
    @overload
    def ask(self, prompt: str, type: Any) -> Any: ...
    def ask(self, prompt: str, type: Any = str) -> Any:
        return self._cross(lambda _: self._context.ask(prompt, type))

    def approve(
        self,
        tool: str,
        arguments: Mapping[str, Any],
        *,
        schema: Mapping[str, Any] | None = None,
        prompt: str | None = None,
    ) -> Approve | Deny:
        return self._cross(lambda _: self._context.approve(tool, arguments, schema=schema, prompt=prompt))

    def run(self, graph: Graph[S], input: Any, *, thread: str | None = None) -> Run[S]:
        return self._cross(lambda _: self._context.run(graph, input, thread=thread))

    def sleep(self, seconds: float) -> None:
        return self._cross(lambda _: self._context.sleep(seconds))

    def wait_for(self, name: str, timeout: float | None = None, *, type: Any = Any) -> Any:
        return self._cross(lambda _: self._context.wait_for(name, timeout, type=type))

    def now(self) -> datetime:
        return self._cross(lambda _: self._context.now())

    def uuid(self) -> UUID:
        return self._cross(lambda _: self._context.uuid())

    def emit(self, value: Any, *, store: bool = True) -> None:
        return self._cross(lambda _: self._context.emit(value, store=store))

    def spend(self, usage: Usage, *, model: str | None = None) -> None:
        return self._cross(lambda _: self._context.spend(usage, model=model))

    def _cross(self, begin: Callable[[Runner | None], Awaitable[T]]) -> T:
        """Make a call on the event loop. While this thread waits, it runs what the call hands back to it."""
        loop = self._attempt.loop
        if running_loop() is loop:  # an async function behind a lambda or a decorator, which will await this
            return cast(T, begin(None))
        inbox: queue.SimpleQueue[Callable[[], None] | tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def runner(fn: Callable[..., Any], *args: Any) -> Job[Any]:
            job = Job(fn, *args)
            inbox.put(job.call)
            return job

        async def call() -> None:
            try:
                inbox.put((await begin(runner), None))
            except BaseException as error:
                inbox.put((None, Suspended() if isinstance(error, asyncio.CancelledError) else error))

        if threading.get_ident() != self._thread and INSIDE_STEP.get() is None:
            self._attempt.records.threaded = True
        try:
            loop.call_soon_threadsafe(lambda: self._attempt.execution.engine.spawn(call()))
        except RuntimeError:  # the loop has closed
            raise Suspended from None
        while callable(item := inbox.get()):
            item()
        if item[1] is not None:
            raise item[1]
        value: T = item[0]
        return value


def _as_it_is_now(value: Any, depth: int = 4) -> Any:
    """A copy of the plain containers in an event, which the node may go on filling before a reader sees it."""
    if depth and type(value) is dict:
        return {key: _as_it_is_now(item, depth - 1) for key, item in value.items()}
    if depth and type(value) in (list, tuple, set):
        return type(value)(_as_it_is_now(item, depth - 1) for item in value)
    return value
