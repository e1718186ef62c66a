"""One try at a task: its records, its calls under way, and how it ends."""

import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, NoReturn, TypeVar

from perdure_checkpoint.codec import Codec, Json, find_unknown
from perdure_checkpoint.errors import Fenced
from perdure_checkpoint.storage import Mail

from ..cached import cached_property
from ..current import INSIDE_STEP
from ..errors import IncompatibleGraph, Suspended
from ..progress import WRITE, CallState, Task, address_of, call_id, is_step_or_child, records
from .awaiting import Unawaited
from .host import Host
from .matching import Fingerprints, Lane, Lanes, Matcher, Surroundings
from .pacing import Pacer

T = TypeVar("T")
R = TypeVar("R", bound=records.OfCall)

# Seconds that an async node gets to unwind once it has suspended or has a fatal error, before it is cancelled.
_UNWIND_SECONDS = 2.0
_NO_RECORD = CallState()


class Raised(NamedTuple):
    """The exception of a call, as it went to the node."""

    error: BaseException
    key: str
    task: Any
    calls_before: int
    lanes_before: int


class Made(NamedTuple):
    """A call that the node made, as a failure of the task needs to know it."""

    key: str
    lane: Lane
    handling: BaseException | None
    undoes_nothing: bool
    doubt: Callable[[str], Json] | None  # for a step or child, the question of whether a clean-up has undone it


class Attempt:
    def __init__(self, host: Host, task: Task) -> None:
        self.host, self.process, self.task = host, host.process, task
        self.node = host.plan.nodes[task.activation.node]
        self.loop = self.process.loop
        self.main = asyncio.current_task()
        self.thread: int | None = None  # of a plain node
        self.timer: asyncio.Timeout | None = None  # the node's own timeout
        self._context: Any = None
        self.in_node = False
        self.suspended = False
        self.until: float | None = None  # the earliest timer that it suspended on
        self.stale = False  # mail came after it suspended
        self.closed = False
        self.fatal_error: BaseException | None = None  # fails the task even if the node swallows it
        self.evicted = False
        self.performing: dict[str, Callable[[], Awaitable[bool]]] = {}  # by key, how to settle each step under way
        self.operations: set[asyncio.Task[Any]] = set()
        self.made: list[Made] = []
        self.given_up: dict[str, int] = {}  # cancelled calls and expired timers, with how many had been made by then
        self.raised: list[Raised] = []
        self.borrowed: list[str] = []  # the waits whose signals the node has read, and has yet to act on
        self.named_calls: dict[str, asyncio.Lock] = {}  # so that two calls with one call_id take turns
        self.unawaited = Unawaited()
        self._argument: Any = None
        self._eviction: asyncio.TimerHandle | None = None
        self._decided = self._stored = 0
        self._paced = False
        self._position_at_start = task.position
        self._ambient = sys.exception()  # what the caller of the Runtime is handling, if anything
        self._handling: dict[Any, BaseException | None] = {}  # by the task that makes a call for a plain node

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.process.deps, self._argument)

    @cached_property
    def surroundings(self) -> Surroundings:
        argument, is_from_deps = self._argument, self.fingerprints.is_from_deps
        return Surroundings(
            self.node.fn, lambda value: is_from_deps(value) or (value is argument and value is not None)
        )

    @cached_property
    def lanes(self) -> Lanes:
        return Lanes(self.main, self.fingerprints.of, self.pulse)

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.task.calls, self.lanes, self.loop.time)

    @cached_property
    def pacer(self) -> Pacer:
        self._paced = True
        return Pacer(self)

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
    def is_inside_step(self) -> bool:
        return bool((step := INSIDE_STEP.get()) and step._attempt is self)

    def enter(self, argument: Any) -> None:
        """The node's own code is about to run."""
        self._argument, self.in_node = argument, True
        if self.task.calls:
            for key in self.task.overdue_waits(self.process.clock()):
                self.record(key, records.Ended(format=records.FORMAT))
            self._decided += self.task.position != self._position_at_start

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
        """What a call's first record says of whose call it is."""
        return {} if key in self.task.calls else self.matcher.given[key]

    def complete(self, key: str, record: R) -> R:
        """Fill in whose record it is."""
        record.task, record.key = self.task.id, key
        for name, value in self.origin(key).items():
            if name == "format" or getattr(record, name) is None:
                setattr(record, name, value)
        return record

    def record(self, key: str, record: records.CallRecord) -> None:
        self.host.record(self.complete(key, record))
        self.noticed(key)

    def decide(self, key: str, record: records.CallRecord) -> None:
        """Record something that the node may act on at once. It goes to disk before the node's next effect."""
        self.record(key, record)
        self._decided += 1

    def noticed(self, key: str) -> None:
        if self._paced:
            self.pacer.noticed(key)

    def take_posted(self, key: str, mail: Mail) -> None:
        self.host.mailbox.take_posted(mail)
        self.noticed(key)

    def lose(self, error: Exception) -> None:
        """A post failed, or may have. Whoever takes the run next finds its mail, or finds none."""
        self.host.stop(None if isinstance(error, Fenced) else error, grace=0)

    async def commit(self) -> None:
        decided = self._decided
        try:
            await self.host.commit()
        except Exception:
            self.suspend()  # the run is lost to this process, which is no error for the node to handle
        self._stored = max(self._stored, decided)

    def act(self) -> None:
        """The node is about to take an effect, so the signals that it has read are its own for good."""
        if self.borrowed:
            self.host.mailbox.consume_signals(map(self.address, self.borrowed))
            self.borrowed, self._decided = [], self._decided + 1

    async def commit_decisions(self) -> None:
        if self._stored < self._decided:
            await self.commit()

    def record_suspension(self, until: float | None) -> None:
        self.host.record(records.Suspend(self.task.id, self.node.name, until))

    def replayed(self, codec: Codec, data: Json, what: str, otherwise: str = "") -> Any:
        """A recorded value. One whose class no longer fits stops the run, which the earlier code can still continue."""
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
        return None if handling is self._ambient else handling

    def call_for_thread(self, thread: int, handling: BaseException | None) -> None:
        """The running task makes one call for a plain node, from this thread."""
        task: Any = asyncio.current_task()
        self.lanes.lend(task, own_thread=thread == self.thread)
        if handling is None and thread != self.thread:  # a pool's thread works for whatever the node is doing
            found = sys._current_exceptions().get(self.thread or 0)
            handling = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
        if handling:
            self._handling[task] = handling
            task.add_done_callback(self._handling.pop)

    def raising(self, key: str, error: Exception) -> Exception:
        """Note which call an exception comes from, to tell later whether it failed the task."""
        self.raised.append(Raised(error, key, asyncio.current_task(), len(self.made), len(self.lanes.by_place)))
        self.unawaited.call_raised()
        return error

    async def shielded(self, operation: Coroutine[Any, Any, T]) -> T:
        """Run to the end, and be recorded, even if the node stops waiting."""
        task = self.loop.create_task(operation)
        self.operations.add(task)
        task.add_done_callback(self._operation_ended)
        return await asyncio.shield(task)

    def mail_came(self, key: str) -> None:
        self.stale = self.suspended
        if self._paced:
            self.pacer.noticed(key)
            self.pacer.mail_came(key)
        self.pulse()

    def pulse(self) -> None:
        """Have everything that waits look again."""
        if self._paced or (self.task.calls and not self.closed):
            self.pacer.stir()

    def _operation_ended(self, task: asyncio.Task[Any]) -> None:
        self.operations.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have gone, and asyncio would log that
        self.pacer.progressed()
        self.pulse()

    # The end of the attempt.

    def require_running(self) -> None:
        if self.is_over:
            self.suspend()

    def suspend(self) -> NoReturn:
        self.mark_suspended(None)
        if (task := asyncio.current_task()) and task is not self.main:
            task.add_done_callback(_retrieve)  # or asyncio would log that nobody caught this
        raise Suspended

    def mark_suspended(self, until: float | None) -> None:
        if not self.suspended and not self.closed:
            self.suspended, self.until = True, until
            self._evict_in(_UNWIND_SECONDS)
            self.pulse()

    def fail(self, error: BaseException) -> NoReturn:
        self.fail_soon(error)
        if (task := asyncio.current_task()) and task is not self.main:
            task.add_done_callback(_retrieve)
        raise error

    def fail_soon(self, error: BaseException) -> None:
        """Fail the task. Unless the node itself is told, it is cancelled, since it may be waiting for anything."""
        if not self.fatal_error and not self.closed:
            self._evict_in(_UNWIND_SECONDS if asyncio.current_task() is self.main else 0)
        self.fatal_error = self.fatal_error or error
        self.pulse()

    def close(self) -> None:
        """Refuse new calls. The started ones go on."""
        self.closed, self.in_node = True, False
        self.main = self._context = None  # which refer back to this, in a cycle
        if self._eviction:
            self._eviction.cancel()
        if self._paced:
            self.pacer.close()

    async def abort(self) -> None:
        self.close()
        for operation in self.operations:
            operation.cancel()
        if self.operations:
            await asyncio.wait(self.operations)

    def _evict_in(self, seconds: float) -> None:
        if self._eviction and seconds:
            return
        if self._eviction:
            self._eviction.cancel()
        # In an empty context: a cancelled timer stays in the loop for a while, and would keep the run in memory.
        self._eviction = self.loop.call_later(seconds, self._evict, context=contextvars.Context())

    def _evict(self) -> None:
        """A node may be waiting on something else, such as a queue that its suspended coroutines were serving."""
        self._eviction = None
        if self.operations and not self.fatal_error:
            self._evict_in(_UNWIND_SECONDS)
        elif self.main and self.node.is_async and not self.host.stopping and not self.evicted:
            self.evicted = True
            self.main.cancel()


def _retrieve(task: asyncio.Task[Any]) -> None:
    if not task.cancelled():
        task.exception()
