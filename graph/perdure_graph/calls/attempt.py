"""One try at a task: its records, its calls under way, and how it ends."""

import asyncio
import contextvars
import sys
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from perdure_checkpoint.codec import Codec, Json, dumps, find_unknown
from perdure_checkpoint.errors import Fenced
from perdure_checkpoint.journal import FORMAT
from perdure_checkpoint.storage import Mail, StoreWriter, fenced, mail_checksum

from ..cached import cached_property
from ..errors import IncompatibleGraph, Suspended
from ..progress.call_fold import WRITE, Call, call_id, is_step_or_child
from ..progress.fold import Task
from .awaiting import Unawaited
from .captures import Surroundings
from .current import INSIDE_STEP
from .identity import Fingerprints
from .lanes import Lane, Lanes
from .matching import Matcher
from .pacing import Pacer

if TYPE_CHECKING:
    from ..engine.execution import Execution
    from .steps import Step

T = TypeVar("T")

# Seconds that an async node gets to unwind once it has suspended or is doomed, before it is cancelled.
_UNWIND_SECONDS = 2.0
_NO_RECORD = Call()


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
    def __init__(self, execution: "Execution", task: Task) -> None:
        self.execution = execution
        self.task = task
        self.node = execution.plan.nodes[task.activation.node]
        self.loop: asyncio.AbstractEventLoop = execution.loop
        self.main = asyncio.current_task()
        self.thread: int | None = None  # of a plain node
        self.timer: asyncio.Timeout | None = None  # the node's own timeout
        self.context: Any = None
        self.in_node = False
        self.suspended = False
        self.until: float | None = None  # the earliest timer that it suspended on
        self.stale = False  # mail came after it suspended
        self.closed = False
        self.doom: BaseException | None = None  # fails the task even if the node swallows it
        self.evicted = False
        self.performing: dict[str, Step] = {}
        self.operations: set[asyncio.Task[Any]] = set()
        self.made: list[Made] = []
        self.given_up: dict[str, int] = {}  # cancelled calls and expired timers, with how many had been made by then
        self.raised: list[Raised] = []
        self.borrowed: list[str] = []  # the waits whose signals the node has read, and has yet to act on
        self.named_calls: dict[str, asyncio.Lock] = {}  # so that two calls with one call_id take turns
        self.unawaited = Unawaited()
        self._owner = execution.engine.owner
        self._argument: Any = None
        self._eviction: asyncio.TimerHandle | None = None
        self._decided = self._stored = 0
        self._paced = False
        self._position_at_start = task.position
        self._ambient = sys.exception()  # what the caller of the Runtime is handling, if anything
        self._handling: dict[Any, BaseException | None] = {}  # by the task that makes a call for a plain node

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.execution.engine.host.deps, self._argument)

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
        return bool(self.doom or self.closed or self.suspended or self.execution.stopping)

    @property
    def is_inside_step(self) -> bool:
        return bool((step := INSIDE_STEP.get()) and step._attempt is self)

    def enter(self, argument: Any) -> None:
        """The node's own code is about to run."""
        self._argument, self.in_node = argument, True
        self.execution.engine.hooks.watch_tasks()
        if self.task.calls:
            note_due_timers(self.execution, self.task, self.execution.engine.clock())
            self._decided += self.task.position != self._position_at_start

    def leave(self) -> None:
        """The node has returned."""
        if self.unawaited.names:
            tasks = (lane.task for lane in self.lanes.living)
            self.unawaited.check(task.get_coro() for task in tasks if task and task.cancelling())

    # Records.

    def call(self, key: str) -> Call:
        return self.task.calls.get(key, _NO_RECORD)

    def address(self, key: str) -> str:
        return f"{self.task.id}/{key}"

    def id_for(self, key: str, *parts: object) -> str:
        """A step's idempotency key, or with `parts` another id that is the same on every try."""
        identity = None if parts else self.call(key).identity or self.origin(key).get("identity")
        return identity or call_id(self.execution.row.id, self.task.id, key, *parts)

    def origin(self, key: str) -> Json:
        """What a call's first record says of whose call it is."""
        return {} if key in self.task.calls else self.matcher.given[key]

    def record(self, kind: str, key: str, **fields: Json) -> None:
        self.execution.record({"k": kind, "task": self.task.id, "key": key, **self.origin(key), **fields})
        self.noticed(key)

    def decide(self, kind: str, key: str, **fields: Json) -> None:
        """Record something that the node may act on at once. It goes to disk before the node's next effect."""
        self.record(kind, key, **fields)
        self._decided += 1

    def noticed(self, key: str) -> None:
        if self._paced:
            self.pacer.noticed(key)

    def post(self, writer: StoreWriter, key: str, fields: Json) -> Mail:
        """Leave a record as mail, inside a transaction of the store, on any thread. `take_posted` follows."""
        execution, address, payload = self.execution, self.address(key), dumps(fields)
        run_id, checksum = execution.row.id, mail_checksum(execution.row.id, address, "record", payload)
        # A run that this process has let go may be in its name again, under another execution.
        mail_id = None if execution.ended.done() else writer.post(run_id, self._owner, address, payload, checksum)
        if mail_id is None:
            raise fenced(run_id)
        return Mail(mail_id, address, "record", payload, checksum)

    def take_posted(self, key: str, mail: Mail) -> None:
        self.execution.take_own(mail)
        self.noticed(key)

    def lose(self, error: Exception) -> None:
        """A post failed, or may have. Whoever takes the run next finds its mail, or finds none."""
        self.execution.stop(None if isinstance(error, Fenced) else error, grace=0)

    async def commit(self) -> None:
        decided = self._decided
        try:
            await self.execution.journal.commit()
        except Exception:
            self.suspend()  # the run is lost to this process, which is no error for the node to handle
        self._stored = max(self._stored, decided)

    def act(self) -> None:
        """The node is about to take an effect, so the signals that it has read are its own for good."""
        if self.borrowed:
            self.execution.journal.batch.spent += map(self.address, self.borrowed)
            self.borrowed, self._decided = [], self._decided + 1

    async def commit_decisions(self) -> None:
        if self._stored < self._decided:
            await self.commit()

    def record_suspension(self, until: float | None) -> None:
        self.execution.record({"k": "suspend", "task": self.task.id, "node": self.node.name, "until": until})
        # A child that the node gave up has now gone as far as it can. A failure would have brought it back.
        given_up = (key for key, call in self.task.calls.items() if call.withdrawn and call.child and not call.result)
        self.execution.journal.batch.abandoned += map(self.address, given_up)

    def replayed(self, codec: Codec, data: Json, what: str, otherwise: str = "") -> Any:
        """A recorded value. One whose class no longer fits stops the run, which the earlier code can still continue."""
        before = codec.unknowns
        value = codec.decode(data)
        if codec.unknowns != before and (unknown := find_unknown(value)):
            self.execution.stop(
                IncompatibleGraph(
                    f"Run {self.execution.row.id} needs the recorded {what}, but {unknown.why}. "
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
        self.doom_with(error)
        if (task := asyncio.current_task()) and task is not self.main:
            task.add_done_callback(_retrieve)
        raise error

    def doom_with(self, error: BaseException) -> None:
        """Fail the task. Unless the node itself is told, it is cancelled, since it may be waiting for anything."""
        if not self.doom and not self.closed:
            self._evict_in(_UNWIND_SECONDS if asyncio.current_task() is self.main else 0)
        self.doom = self.doom or error
        self.pulse()

    def close(self) -> None:
        """Refuse new calls. The started ones go on."""
        self.closed, self.in_node = True, False
        self.main = self.context = None  # which refer back to this, in a cycle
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
        if self.operations and not self.doom:
            self._evict_in(_UNWIND_SECONDS)
        elif self.main and self.node.is_async and not self.execution.stopping and not self.evicted:
            self.evicted = True
            self.main.cancel()


def note_due_timers(execution: "Execution", task: Task, now: float) -> None:
    """Give a place in the order of outcomes to each wait whose deadline has passed, earliest first."""
    due = [(call.until, key) for key, call in task.calls.items() if call.is_timer and call.until and call.until <= now]
    for _, key in sorted(due):
        execution.record({"k": "ended", "task": task.id, "key": key, "format": FORMAT})
        if attempt := execution.attempts.get(task.id):
            attempt.noticed(key)


def _retrieve(task: asyncio.Task[Any]) -> None:
    if not task.cancelled():
        task.exception()
