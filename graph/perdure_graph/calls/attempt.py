"""One attempt at a task: it writes the task's records, tracks the calls in progress, and suspends or fails the node."""

import asyncio
import contextvars
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, NoReturn, TypeVar

from perdure_checkpoint.codec import Codec, Json, find_unknown
from perdure_checkpoint.errors import Fenced
from perdure_checkpoint.storage import Mail
from perdure_checkpoint.system import shield

from ..cached import cached_property
from ..current import INSIDE_STEP
from ..definition import Node
from ..errors import IncompatibleGraph, Suspended
from ..progress import KEYS_IN_A_ROUND, TIMER, WRITE, CallState, Task, address_of, call_id, is_step_or_child, records
from .awaiting import Unawaited
from .host import Host
from .matching import CaptureReader, Fingerprints, Lane, Lanes, Likeness, Matcher
from .pacing import Pacer

T = TypeVar("T")
R = TypeVar("R", bound=records.OfCall)

# Seconds that an async node gets to unwind once it has suspended or has a fatal error, before it is cancelled.
_UNWIND_SECONDS = 2.0
_DEFERRED_SECONDS = 0.05
_NO_RECORD = CallState()


class RaisedError(NamedTuple):
    """An exception that a call raised in the node, with how many calls and lanes there were at that moment."""

    error: BaseException
    key: str
    task: Any
    calls_before: int
    lanes_before: int


class MadeCall(NamedTuple):
    """A call that this attempt made. If the task fails, `failures` uses these to tell which calls were clean-ups."""

    key: str
    lane: Lane
    handling: BaseException | None  # the exception whose `except` or `finally` block made the call
    undoes_nothing: bool
    doubt: Callable[[str], Json] | None  # for a step or child: builds the question of whether a clean-up undid it
    arguments: Callable[[], Json] | None  # for a step: its arguments as they are shown to a person


class Unsettled(NamedTuple):
    """A call that `retries` may find again, with how many calls preceded its end, and how many lanes its start."""

    key: str
    lane: Lane
    calls_before: int
    lanes_before: int
    context: contextvars.Context | None  # None if it is not sure that the node has given the call up
    work: asyncio.Task[Any] | None
    likeness: Likeness

    @property
    def is_at_work(self) -> bool:
        return self.work is not None and not self.work.done()


class Edit(NamedTuple):
    key: str
    decision: Any
    replaced: list[Json]  # the values that the approver changed
    question: Json


class Attempt:
    def __init__(self, host: Host, task: Task, node: Node) -> None:
        self.host, self.process, self.task = host, host.process, task
        self.node = node
        self.loop = self.process.loop
        self.began = time.time()  # by the clock that the node's own code reads, whatever the Runtime's is
        self.main = asyncio.current_task()
        self.thread: int | None = None  # the thread that runs a plain node
        self.timer: asyncio.Timeout | None = None  # the node's own timeout
        self._context: Any = None
        self.in_node = False
        self.suspended = False
        self.until: float | None = None  # the earliest timer that it suspended on
        self.has_new_mail = False  # mail came after it suspended, so the task must run again at once
        self.closed = False
        self.was_last = False  # it finished its task
        self.fatal_error: BaseException | None = None  # fails the task even if the node swallows it
        self.was_cancelled = False  # the node was cancelled because it did not unwind in time
        self.performing: dict[str, Callable[[], Awaitable[bool]]] = {}  # by key, how to settle each step under way
        self.undoable: set[str] = set()  # the keys of the steps under way that have an undo
        self.continuation: dict[str, Any] | None = None  # the input that it gave to `continue_as_new`
        self.operations: set[asyncio.Task[Any]] = set()
        self.watches: dict[asyncio.Task[Any], bool] = {}  # operations that only wait, and whether steering ends each
        self.calls_made: list[MadeCall] = []
        self.given_up: dict[str, int] = {}  # for each cancelled call or expired timer, how many calls preceded it
        self.unsettled: dict[str, dict[str, Unsettled]] = {}  # by name and key
        self.returned_early: set[str] = set()  # the retries whose results the node got from the calls that they retried
        self.on_timeout: dict[str, Callable[[Lane], None]] = {}  # by key, for calls that a timeout may leave running
        self.outliving: dict[str, dict[int, Any]] = {}  # by a step's name, the objects that its replay must not change
        self.has_read = False  # the store
        self.raised: list[RaisedError] = []
        self.unconsumed_signals: list[str] = []  # the keys of waits whose signals can still go back to the thread
        self.edits: list[Edit] = []  # that approvers made to the arguments of `ctx.approve`
        self.named_calls: dict[str, asyncio.Lock] = {}  # so that two calls with one call_id take turns
        self.unawaited = Unawaited()
        self._argument: Any = None
        self._cancel_timer: asyncio.TimerHandle | None = None
        # How many records must be on disk before an effect, and how many of them are.
        self._required, self._committed = int(node.starts_early), 0
        self._has_pacer = False
        self._outer_exception = sys.exception()  # what the caller of the Runtime is handling, if anything
        self._handling: dict[Any, BaseException | None] = {}  # by the task that makes a call for a plain node

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.host.deps, self._argument)

    @cached_property
    def captures(self) -> CaptureReader:
        argument, is_from_deps = self._argument, self.fingerprints.is_from_deps
        return CaptureReader(
            self.node.fn, lambda value: is_from_deps(value) or (value is argument and value is not None)
        )

    @cached_property
    def lanes(self) -> Lanes:
        return Lanes(self.main, self.fingerprints.of, self.wake_waiters)

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.task.calls, self.lanes, self.loop.time, self.task.round * KEYS_IN_A_ROUND)

    @cached_property
    def pacer(self) -> Pacer:
        self._has_pacer = True
        return Pacer(self)

    @cached_property
    def has_recorded_timers(self) -> bool:
        return any(key.startswith(TIMER) for key in self.task.calls)

    @cached_property
    def last_effect(self) -> int:
        """The position of the last step, child or write to the store that an earlier try began."""
        calls = self.task.calls.items()
        return max((call.began for key, call in calls if is_step_or_child(key) or key.startswith(WRITE)), default=0)

    @property
    def is_over(self) -> bool:
        """Whether the node may make no more calls."""
        return bool(self.fatal_error or self.closed or self.suspended or self.host.stopping)

    @property
    def has_effect_under_way(self) -> bool:
        return bool(self.operations and (self.performing or self.undoable))

    @property
    def is_inside_step(self) -> bool:
        return bool((step := INSIDE_STEP.get()) and step._attempt is self)

    def enter(self, argument: Any) -> None:
        """The node's own code is about to run."""
        self._argument, self.in_node = argument, True
        if self.task.calls:
            for key in self.task.overdue_waits(self.process.clock()):
                self.record_before_effect(key, records.Ended(format=records.FORMAT))

    def context(self) -> Any:
        """The node's `ctx`, which is made only if it is asked for."""
        context = self._context or self.process.make_context(self, not self.node.is_async)
        self._context = None if self.closed else context
        return context

    def leave(self) -> None:
        """The node has returned."""
        if self.unawaited.names:
            tasks = (lane.task for lane in self.lanes.living)
            self.unawaited.check(task.get_coro() for task in tasks if task and task.cancelling())

    # Records.

    def call(self, key: str) -> CallState:
        return self.task.calls.get(key, _NO_RECORD)

    def address(self, key: str) -> str:
        return address_of(self.task.id, key)

    def id_for(self, key: str, *parts: object) -> str:
        """A step's idempotency key, or with `parts` another id that is the same on every try."""
        identity = None if parts else self.call(key).identity or self.origin(key).get("identity")
        return identity or call_id(self.host.row.id, self.task.id, key, *parts)

    def origin(self, key: str) -> records.Origin:
        """The fields that say which lane made a call. Only its first record has them, so afterwards this is empty."""
        return {} if key in self.task.calls else self.matcher.origins[key]

    def complete(self, key: str, record: R) -> R:
        """Fill in a record's task, key and origin."""
        record.task, record.key = self.task.id, key
        for name, value in self.origin(key).items():
            if name == "format" or getattr(record, name) is None:
                setattr(record, name, value)
        return record

    def record(self, key: str, record: records.CallRecord) -> None:
        self.host.record(self.complete(key, record))
        self.record_added(key)

    def record_before_effect(self, key: str, record: records.CallRecord) -> None:
        """Record something that the node sees at once. It is committed before the node's next effect."""
        self.record(key, record)
        self._required += 1

    def note_before_effect(self, record: records.Record) -> None:
        """The same, for a record about the task as a whole."""
        self.host.record(record)
        self._required += 1

    def commit_with_next_effect(self) -> None:
        """Leave what has been recorded to the commit before the node's next effect, unless that is slow to come."""
        self._required += 1
        self.loop.call_later(_DEFERRED_SECONDS, self._flush_up_to, self._required)

    def _flush_up_to(self, required: int) -> None:
        if self._committed < required and not self.closed:
            self.host.flush()

    def record_added(self, key: str) -> None:
        if self._has_pacer:
            self.pacer.record_added(key)

    def take_posted(self, key: str, mail: Mail) -> None:
        self.host.mailbox.take_posted(mail)
        self.record_added(key)

    def give_up_run(self, error: Exception) -> None:
        """Let the run go because posting mail failed. It may have been stored anyway, and the next owner will see."""
        self.host.stop(None if isinstance(error, Fenced) else error, grace=0)

    async def commit(self) -> None:
        required = self._required
        try:
            await self.host.commit()
        except Exception:
            self.suspend()  # the run is lost to this process, which is no error for the node to handle
        self._committed = max(self._committed, required)

    def consume_signals(self) -> None:
        """Call this before an effect. The signals that the node has read can then no longer go back to the thread."""
        if self.unconsumed_signals:
            self.host.mailbox.consume_signals(map(self.address, self.unconsumed_signals))
            self.unconsumed_signals, self._required = [], self._required + 1

    async def commit_before_effect(self) -> None:
        if self._committed < self._required:
            await self.commit()

    def record_suspension(self, until: float | None) -> None:
        self.host.record(records.Suspend(self.task.id, self.node.name, until))

    def replayed(self, codec: Codec, data: Json, what: str, otherwise: str = "") -> Any:
        """Decode a recorded value. If its class no longer fits, stop the run for the earlier code to continue."""
        before = codec.unknowns
        value = codec.decode(data)
        if codec.unknowns != before and (unknown := find_unknown(value)):
            self.host.stop(
                IncompatibleGraph(
                    f"Run {self.host.row.id} needs the recorded {what}, but {unknown.why}. "
                    f"Restore that class{otherwise}."
                )
            )
            self.suspend()
        return value

    # Calls.

    def handling(self, lane: Lane) -> BaseException | None:
        """The exception that the code which is making a call is handling, if any."""
        handling = self._handling.get(asyncio.current_task()) or sys.exception() or lane.handling
        return None if handling is self._outer_exception else handling

    def call_for_thread(self, thread: int, handling: BaseException | None) -> None:
        """Note that the running asyncio task makes one call on behalf of a plain node's thread."""
        task: Any = asyncio.current_task()
        self.lanes.run_for_thread(task, own_thread=thread == self.thread)
        if handling is None and thread != self.thread:  # a pool's thread works for whatever the node is doing
            found = sys._current_exceptions().get(self.thread or 0)
            handling = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
        if handling:
            self._handling[task] = handling
            task.add_done_callback(self._handling.pop)

    def note_raised(self, key: str, error: Exception) -> Exception:
        """Note which call an exception comes from, to tell later whether it failed the task."""
        self.raised.append(
            RaisedError(error, key, asyncio.current_task(), len(self.calls_made), len(self.lanes.by_place))
        )
        self.unawaited.call_raised()
        return error

    async def shielded(self, operation: Coroutine[Any, Any, T]) -> T:
        """Run an operation to its end, so that its outcome is recorded even if the node stops waiting for it."""
        task = self.loop.create_task(operation)
        self.operations.add(task)
        task.add_done_callback(self._operation_ended)
        return await shield(task)

    async def watching(self, watch: asyncio.Task[T], *, until_steered: bool) -> T | None:
        """Keep the task from suspending while something else is at work. None if a steering message came first."""
        self.operations.add(watch)
        self.watches[watch] = until_steered
        watch.add_done_callback(self._operation_ended)
        self.wake_waiters()
        try:
            await asyncio.wait([watch])
        finally:
            del self.watches[watch]
            watch.cancel()
        self.require_running()
        return None if watch.cancelled() else watch.result()

    def mail_came(self, key: str) -> None:
        self.has_new_mail = self.suspended
        if self._has_pacer:
            self.pacer.record_added(key)
            self.pacer.mail_came(key)
        self.wake_waiters()

    def wake_waiters(self) -> None:
        """Have waiting calls check again. Before the first call, only a recorded timer can be waiting."""
        for watch, until_steered in self.watches.items():
            if self.is_over or (until_steered and self.host.progress.is_rung):
                watch.cancel()
        if self._has_pacer or (not self.closed and self.has_recorded_timers):
            self.pacer.note_activity()

    def _operation_ended(self, task: asyncio.Task[Any]) -> None:
        self.operations.discard(task)
        _retrieve(task)
        self.pacer.progressed()
        self.wake_waiters()

    # The end of the attempt.

    def require_running(self) -> None:
        if self.is_over:
            self.suspend()

    def stop_if_rehearsal(self) -> None:
        """Call this before touching the world by any other way than a step."""
        if self.host.is_rehearsal:
            self.suspend()

    def suspend(self) -> NoReturn:
        self.mark_suspended(None)
        self._raise(Suspended)

    def mark_suspended(self, until: float | None) -> None:
        if not self.suspended and not self.closed:
            self.suspended, self.until = True, until
            self._cancel_node_in(_UNWIND_SECONDS)
            self.wake_waiters()

    def fail(self, error: BaseException) -> NoReturn:
        self.fail_soon(error)
        self._raise(error)

    def _raise(self, error: BaseException | type[BaseException]) -> NoReturn:
        if (task := asyncio.current_task()) and task is not self.main:
            task.add_done_callback(_retrieve)
        raise error

    def fail_soon(self, error: BaseException) -> None:
        """Mark the task as failed. If the error is raised in another coroutine, the node is cancelled at once."""
        if not self.fatal_error and not self.closed:
            self._cancel_node_in(_UNWIND_SECONDS if asyncio.current_task() is self.main else 0)
        self.fatal_error = self.fatal_error or error
        self.wake_waiters()

    def close(self) -> None:
        """Refuse new calls. The started ones go on."""
        self.closed, self.in_node = True, False
        self.main = self._context = None  # both refer back to this attempt, and would keep it in memory
        if self._cancel_timer:
            self._cancel_timer.cancel()
        for watch in self.watches:
            watch.cancel()
        if self._has_pacer:
            self.pacer.close()

    async def abort(self) -> None:
        self.close()
        for operation in self.operations:
            operation.cancel()
        if self.operations:
            await asyncio.wait(self.operations)

    def _cancel_node_in(self, seconds: float) -> None:
        if self._cancel_timer:
            if seconds:
                return
            self._cancel_timer.cancel()
        # In an empty context: a cancelled timer stays in the loop for a while, and would keep the run in memory.
        self._cancel_timer = self.loop.call_later(seconds, self._cancel_node, context=contextvars.Context())

    def _cancel_node(self) -> None:
        """Cancel a node that has not unwound. It may be waiting on a queue that its suspended coroutines served."""
        self._cancel_timer = None
        if self.operations and not self.fatal_error:
            self._cancel_node_in(_UNWIND_SECONDS)
        elif self.main and self.node.is_async and not self.host.stopping and not self.was_cancelled:
            self.was_cancelled = True
            self.main.cancel()


def _retrieve(task: asyncio.Task[Any]) -> None:
    """Read a task's exception, so that asyncio does not log that nobody did."""
    if not task.cancelled():
        task.exception()
