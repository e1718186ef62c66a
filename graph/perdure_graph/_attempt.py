"""One try at a task: it keeps track of the node's `ctx` calls, and decides when the task suspends."""

import asyncio
import contextvars
import hashlib
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from perdure_checkpoint._codec import Codec, Json, find_unknown

from ._cached import cached_property
from ._errors import GraphError, IncompatibleGraph, Suspended
from ._exceptions import causes, with_members
from ._matching import Matcher
from ._progress import Call, Task

if TYPE_CHECKING:
    from ._executor import Execution
    from ._steps import Step

T = TypeVar("T")

INSIDE_STEP: contextvars.ContextVar[Any] = contextvars.ContextVar("perdure_step", default=None)

# Turns of the event loop that a task's other coroutines get to make a call of their own, before it suspends.
_QUIET_TURNS = 20
# Seconds that it gives those which are busy with something else.
_QUIET_SECONDS = 2.0
# Seconds that an async node gets to unwind once it has suspended or is doomed, before it is cancelled.
_UNWIND_SECONDS = 2.0


class Attempt:
    def __init__(self, execution: "Execution", task: Task) -> None:
        self.execution = execution
        self.task = task
        self.loop = execution.loop
        self.suspended = False
        self.until: float | None = None  # the earliest timer that it suspended on
        self.stale = False  # mail came after it suspended
        self.closed = False
        self.doom: BaseException | None = None  # fails the task even if the node swallows it
        self.forgotten: GraphError | None = None  # about a call that the node dropped without awaiting it
        self.performing: dict[str, Step] = {}
        self.main = asyncio.current_task()
        self.evicted = False
        self._eviction: asyncio.TimerHandle | None = None
        self._raised: list[tuple[BaseException, str, Any]] = []
        self.operations: set[asyncio.Task[Any]] = set()
        self._timers: list[float] = []
        self._busy = 0
        self.changes: int = 0
        self._watchers: list[asyncio.Future[None]] = []

    @cached_property
    def records(self) -> Matcher:
        return Matcher(self)

    def call(self, key: str) -> Call:
        return self.task.calls.get(key) or Call()

    def address(self, key: str) -> str:
        return f"{self.task.id}/{key}"

    def id_for(self, *parts: object) -> str:
        return call_id(self.execution.row.id, self.task.id, *parts)

    def record(self, kind: str, key: str, **fields: Json) -> None:
        if key not in self.task.calls and (lane := self.records.lanes.get(key)):
            fields["lane"] = lane
        self.execution.record({"k": kind, "task": self.task.id, "key": key, **fields})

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

    async def commit(self) -> None:
        try:
            await self.execution.journal.commit()
        except Exception:
            self.suspend()  # the run is lost to this process, which is no error for the node to handle

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Wraps every recorded `ctx` call."""
        if (step := INSIDE_STEP.get()) and step._attempt is self:
            self.fail(GraphError(f"Step {step.name!r} used ctx, but a replay skips its body. Do that in the node."))
        if self.forgotten:
            self.fail(self.forgotten)
        self.require_running()
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self.pulse()

    def require_running(self) -> None:
        if self.doom or self.closed or self.suspended or self.execution.stopping:
            self.suspend()

    def suspend(self) -> NoReturn:
        if not self.suspended and not self.closed:
            self.suspended, self.until = True, min(self._timers, default=None)
            self._evict_later()
            self.pulse()
        raise Suspended

    def fail(self, error: BaseException) -> NoReturn:
        self.doom = self.doom or error
        raise error

    def raising(self, key: str, error: Exception) -> Exception:
        """Note which call an exception comes from, to tell later whether it failed the task."""
        self._raised.append((error, key, asyncio.current_task()))
        return error

    def calls_behind(self, error: BaseException) -> list[str]:
        """The calls that failed the task. With one that did go those whose exceptions the node never got to catch."""
        chain = causes(error, [raised for raised, _, _ in self._raised])
        links = set(map(id, chain))
        keys = [key for raised, key, _ in self._raised if not links.isdisjoint(map(id, with_members(raised)))]
        if not keys:
            return []
        caught = {key for raised, key, task in self._raised if not _ended_with(task, raised)}
        failed = {key for _, key, _ in self._raised} | {key for key in self.records.lanes if self.call(key).error}
        return sorted({*keys, *(key for key in failed - caught if self.call(key).until is None)})

    async def shielded(self, operation: Coroutine[Any, Any, T]) -> T:
        """Run to the end, and be recorded, even if the node stops waiting."""
        task = self.loop.create_task(operation)
        self.operations.add(task)
        task.add_done_callback(self._operation_ended)
        return await asyncio.shield(task)

    async def park(self, ready: Callable[[], object], until: float | None = None) -> None:
        """Wait for mail or a time: in place while the task has other work under way, and else by suspending it."""
        clock, quiet, seen = self.execution.engine.clock, 0, self.changes
        self.records.stalled.add(me := asyncio.current_task())
        give_up = time.monotonic() + _QUIET_SECONDS
        self._busy -= 1
        self._timers += [] if until is None else [until]
        self.pulse()
        try:
            while not ready() and (until is None or clock() < until):
                self.require_running()
                if self._busy or self.operations:
                    await self.change(None if until is None else self.execution.engine.nap(until))
                    continue
                quiet, seen = quiet + 1 if seen == self.changes else 0, self.changes
                if quiet <= _QUIET_TURNS:
                    await asyncio.sleep(0)
                elif self._is_branch(me) and time.monotonic() < give_up and self.records.busy():
                    await self.change(0.01)
                else:
                    self.suspend()
        finally:
            self.records.stalled.discard(me)
            self._busy += 1
            if until is not None:
                self._timers.remove(until)

    def mail_came(self) -> None:
        self.stale = self.suspended
        self.pulse()

    def pulse(self) -> None:
        """Have everything that waits look again."""
        self.changes += 1
        while self._watchers:
            if not (watcher := self._watchers.pop()).done():
                watcher.set_result(None)

    def close(self) -> None:
        """Refuse new calls. The started ones go on."""
        self.closed, self.main = True, None  # whose context refers back to this, in a cycle
        if self._eviction:
            self._eviction.cancel()
        self.pulse()

    async def abort(self) -> None:
        self.close()
        for operation in self.operations:
            operation.cancel()
        if self.operations:
            await asyncio.wait(self.operations)

    def _operation_ended(self, task: asyncio.Task[Any]) -> None:
        self.operations.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have gone, and asyncio would log that
        self.pulse()

    async def change(self, timeout: float | None) -> None:
        self._watchers.append(watcher := self.loop.create_future())
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await watcher

    def _is_branch(self, task: Any) -> bool:
        return task is not self.main and self.execution.plan.nodes[self.task.activation.node].is_async

    def _evict_later(self) -> None:
        # In an empty context: a cancelled timer stays in the loop for a while, and would keep the run in memory.
        self._eviction = self.loop.call_later(_UNWIND_SECONDS, self._evict, context=contextvars.Context())

    def _evict(self) -> None:
        """A node may be waiting on something else, such as a queue that its suspended coroutines were serving."""
        if self.operations:
            self._evict_later()
        elif (
            self.main and self.execution.plan.nodes[self.task.activation.node].is_async and not self.execution.stopping
        ):
            self.evicted = True
            self.main.cancel()


def call_id(run_id: str, task_id: int, *parts: object) -> str:
    """An id that is the same on every attempt, and differs between tasks and runs."""
    return hashlib.blake2b("\0".join(map(str, (run_id, task_id, *parts))).encode(), digest_size=16).hexdigest()


def _ended_with(task: Any, error: BaseException) -> bool:
    return bool(task.done() and not task.cancelled() and task.exception() is error)
