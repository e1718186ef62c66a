"""One try at a task: it matches the node's `ctx` calls to their records, and decides when the task suspends."""

import asyncio
import contextvars
import gc
import hashlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from perdure_checkpoint._codec import Json, sketch

from ._errors import GraphError, ReplayMismatch, Suspended
from ._exceptions import causes
from ._progress import Call, Task

if TYPE_CHECKING:
    from ._executor import Execution
    from ._steps import Step

T = TypeVar("T")

CURRENT: contextvars.ContextVar["Attempt"] = contextvars.ContextVar("perdure_attempt")
INSIDE_STEP: contextvars.ContextVar[Any] = contextvars.ContextVar("perdure_step", default=None)

# Turns of the event loop that a task's other coroutines get to make a call of their own, before it suspends.
_QUIET_TURNS = 20
# Seconds that a call with no record waits for others to replay theirs: while other coroutines of the task are at
# work, and when they may only be waiting for this one.
_PATIENCE_BUSY, _PATIENCE_IDLE = 30.0, 0.5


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
        self.performing: dict[str, Step] = {}
        self._main = asyncio.current_task()
        self._counts: dict[str, int] = {}
        self._unconsumed = set(task.calls)
        self._raised: list[tuple[BaseException, str]] = []
        self._operations: set[asyncio.Task[Any]] = set()
        self._unmatched: set[Any] = set()
        self._timers: list[float] = []
        self._busy = 0
        self._changes = 0
        self._watchers: list[asyncio.Future[None]] = []

    def call(self, key: str) -> Call:
        return self.task.calls.get(key) or Call()

    def address(self, key: str) -> str:
        return f"{self.task.id}/{key}"

    def id_for(self, *parts: object) -> str:
        return call_id(self.execution.row.id, self.task.id, *parts)

    def record(self, kind: str, key: str, **fields: Json) -> None:
        self.execution.record({"k": kind, "task": self.task.id, "key": key, **fields})

    async def commit(self) -> None:
        try:
            await self.execution.journal.commit()
        except Exception:
            self.suspend()  # the run is lost to this process, which is no error for the node to handle

    def key_for(self, name: str, arguments: Any) -> str:
        """A call is known by its name, its arguments and its place among equal calls, not by the order of calls."""
        stem = f"{name}#{hashlib.blake2b(sketch(arguments), digest_size=8).hexdigest()}"
        self._counts[stem] = self._counts.get(stem, 0) + 1
        key = f"{stem}#{self._counts[stem]}"
        self._unconsumed.discard(key)
        return key

    def unconsumed(self, name: str) -> list[str]:
        return sorted(key for key in self._unconsumed if name_in(key) == name)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Wraps every recorded `ctx` call."""
        if (step := INSIDE_STEP.get()) and step._attempt is self:
            self.fail(GraphError(f"Step {step.name!r} used ctx, but a replay skips its body. Do that in the node."))
        self.require_running()
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self.pulse()

    def require_running(self) -> None:
        if self.doom:
            raise self.doom
        if self.closed or self.suspended or self.execution.stopping:
            self.suspend()

    def suspend(self) -> NoReturn:
        if not self.suspended and not self.closed:
            self.suspended, self.until = True, min(self._timers, default=None)
            self.pulse()
        raise Suspended

    def fail(self, error: BaseException) -> NoReturn:
        self.doom = self.doom or error
        raise error

    def raising(self, key: str, error: Exception) -> Exception:
        """Note which call an exception comes from, to tell later whether it failed the task."""
        self._raised.append((error, key))
        return error

    def calls_behind(self, error: BaseException) -> list[str]:
        chain = causes(error, [raised for raised, _ in self._raised])
        return [key for raised, key in self._raised if any(raised is link for link in chain)]

    async def require_match(self, key: str, excuse: Callable[[str], Awaitable[bool]] | None = None) -> None:
        """A call with no record may be new work, but not while it could be a recorded call with other arguments."""
        name = name_in(key)
        if key in self.task.calls or not self._contested(name):
            return
        self._unmatched.add(me := asyncio.current_task())
        try:
            left, since = 0, 0.0
            while contested := self._contested(name):
                self.require_running()
                if len(self._unconsumed) != left:
                    left, since = len(self._unconsumed), time.monotonic()
                if time.monotonic() - since >= self._patience():
                    break
                await self._change(0.01)
        finally:
            self._unmatched.discard(me)
        for other in contested:
            if not (excuse and self.task.calls[other].fatal and await excuse(other)):
                self.fail(
                    ReplayMismatch(
                        f"Node {self.task.activation.node!r} of run {self.execution.row.id} called {name!r} with other "
                        "arguments than it recorded, so this could repeat an effect. Make the arguments the same on "
                        "every try (ctx.now() and ctx.uuid() are), then resume; or start a new run."
                    )
                )
        self.require_running()

    async def shielded(self, operation: Coroutine[Any, Any, T]) -> T:
        """Run to the end, and be recorded, even if the node stops waiting."""
        task = self.loop.create_task(operation)
        self._operations.add(task)
        task.add_done_callback(self._operation_ended)
        return await asyncio.shield(task)

    async def park(self, ready: Callable[[], object], until: float | None = None) -> None:
        """Wait for mail or a time: in place while the task has other work under way, and else by suspending it."""
        clock, quiet, seen = self.execution.engine.clock, 0, self._changes
        self._busy -= 1
        self._timers += [] if until is None else [until]
        self.pulse()
        try:
            while not ready() and (until is None or clock() < until):
                self.require_running()
                if self._busy or self._operations:
                    await self._change(None if until is None else self.execution.engine.nap(until))
                    continue
                quiet, seen = quiet + 1 if seen == self._changes else 0, self._changes
                if quiet > _QUIET_TURNS:
                    self.suspend()
                await asyncio.sleep(0)
        finally:
            self._busy += 1
            if until is not None:
                self._timers.remove(until)

    def mail_came(self) -> None:
        self.stale = self.suspended
        self.pulse()

    def pulse(self) -> None:
        """Have everything that waits look again."""
        self._changes += 1
        while self._watchers:
            if not (watcher := self._watchers.pop()).done():
                watcher.set_result(None)

    async def drain(self) -> None:
        """Refuse new calls, and wait for the started ones."""
        self.closed = True
        self.pulse()
        while self._operations:
            await asyncio.wait(self._operations)

    async def abort(self) -> None:
        self.closed = True
        self.pulse()
        for operation in self._operations:
            operation.cancel()
        if self._operations:
            await asyncio.wait(self._operations)

    def _operation_ended(self, task: asyncio.Task[Any]) -> None:
        self._operations.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have gone, and asyncio would log that
        self.pulse()

    async def _change(self, timeout: float | None) -> None:
        self._watchers.append(watcher := self.loop.create_future())
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await watcher

    def _contested(self, name: str) -> list[str]:
        return [key for key in self.unconsumed(name) if not self.task.calls[key].may_be_dropped()]

    def _patience(self) -> float:
        ours = {task for task in asyncio.all_tasks() if _context_of(task).get(CURRENT) is self}
        others = ours - self._unmatched - self._operations
        return _PATIENCE_BUSY if others - {self._main} else _PATIENCE_IDLE if others else 0.0


def call_id(run_id: str, task_id: int, *parts: object) -> str:
    """An id that is the same on every attempt, and differs between tasks and runs."""
    return hashlib.blake2b("\0".join(map(str, (run_id, task_id, *parts))).encode(), digest_size=16).hexdigest()


def name_in(key: str) -> str:
    return key.rsplit("#", 2)[0]


def _context_of(task: Any) -> contextvars.Context:
    if hasattr(task, "get_context"):  # Python 3.12 and later
        context: contextvars.Context = task.get_context()
        return context
    return next((r for r in gc.get_referents(task) if isinstance(r, contextvars.Context)), contextvars.Context())
