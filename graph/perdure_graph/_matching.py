"""Finds the record of each `ctx` call when a node runs again. A call must never take another call's record.

A call's key is its name, a fingerprint of its arguments, and its place among equal calls. Equal calls made by
different coroutines may come in any order, so their records also note a lane: which coroutine, with what arguments.
"""

import asyncio
import contextvars
import gc
import hashlib
import time
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

from perdure_checkpoint._sketch import sketch

from ._errors import ReplayMismatch

if TYPE_CHECKING:
    from ._attempt import Attempt

CURRENT: contextvars.ContextVar["Attempt"] = contextvars.ContextVar("perdure_attempt")
_LANE: contextvars.ContextVar[tuple[Any, Any, str]] = contextvars.ContextVar("perdure_lane", default=(None, None, ""))

# Seconds that a call with no record waits for others to replay theirs: while other coroutines or threads of the task
# are at work, and when they may only be waiting for this one.
_PATIENCE_BUSY, _PATIENCE_IDLE = 30.0, 0.5


class Matcher:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt, self._calls = attempt, attempt.task.calls
        self.lanes: dict[str, str] = {}  # of the keys given out so far
        self.stalled: set[Any] = set()  # coroutines that wait inside a ctx call, and so replay nothing meanwhile
        self.threaded = False  # a plain node has called from a thread of its own
        self.cleanups: list[tuple[str, BaseException]] = []  # steps made while an exception was being handled
        self._choosing: set[Any] = set()  # stalled coroutines that will take a record in the end
        self._excused: set[str] = set()
        self._next: dict[str, int] = {}
        self._unused: dict[str, list[str]] = {}
        for key in sorted(self._calls, key=lambda key: int(key.rpartition("#")[2])):
            self._unused.setdefault(key.rpartition("#")[0], []).append(key)

    async def key_for(self, name: str, *arguments: Any) -> str:
        stem, lane = self._stem(name, arguments), self._lane()

        def of_other_lanes() -> list[str]:
            keys = self._unused.get(stem, [])
            return [] if any(self._calls[key].lane == lane for key in keys) else keys

        if stem in self._unused:
            # Live calls yield. If replayed ones did not, one coroutine could run ahead holding a lock that others need.
            await asyncio.sleep(0)
            self._choosing.add(me := asyncio.current_task())
            try:
                await self._let_others_replay(of_other_lanes)
            finally:
                self._choosing.discard(me)
        return self._take(stem, lane)

    def key_now(self, name: str, *arguments: Any) -> str:
        """For calls whose records are interchangeable."""
        return self._take(self._stem(name, arguments), "")

    def unused(self, name: str) -> list[str]:
        return [key for stem, keys in self._unused.items() if stem.rpartition("#")[0] == name for key in keys]

    def use(self, key: str) -> bool:
        """Take a record, unless another call has."""
        stem = key.rpartition("#")[0]
        if key not in self._unused.get(stem, ()):
            return False
        self._unused[stem].remove(key)
        if not self._unused[stem]:
            del self._unused[stem]
        self.lanes[key] = self._calls[key].lane
        return True

    async def require_match(self, key: str, harmless: Callable[[str], Awaitable[bool]]) -> None:
        """A call with no record may be new work, but not while it could be a recorded call with other arguments.

        `harmless` is asked about a call that failed its task: if that had no effect, this one may take its place.
        """
        attempt, name = self._attempt, name_in(key)
        if key in self._calls or not self._unused:
            return

        def contested() -> list[str]:
            return [other for other in self.unused(name) if not self._calls[other].may_be_dropped()]

        for other in await self._let_others_replay(contested):
            if not (self._calls[other].fatal and await harmless(other)):
                attempt.fail(
                    ReplayMismatch(
                        f"Node {attempt.task.activation.node!r} of run {attempt.execution.row.id} called {name!r} with "
                        "other arguments than it recorded, so this could repeat an effect. Make the arguments the same "
                        "on every try (ctx.now() and ctx.uuid() are), then resume; or start a new run."
                    )
                )
            attempt.record("aside", other)
        attempt.require_running()

    async def passed_over(self, key: str) -> list[str]:
        """For a call with no record, the records of effects that the task's coroutines have not come to either."""
        if key in self._calls or not self._unused:
            return []

        def effects() -> list[str]:
            unused = (other for keys in self._unused.values() for other in keys if other not in self._excused)
            return [other for other in unused if self._calls[other].must_be_replayed()]

        if not (keys := await self._let_others_replay(effects)):
            return []
        # A coroutine that is still at work may come to its own records yet, as when it waits for a lock held here.
        me = asyncio.current_task()
        self.stalled.add(me)
        busy, at_work = self.busy(), self.at_work()
        self.stalled.discard(me)
        for other in keys:
            lane = self._calls[other].lane
            if lane != self.lanes[key] and (busy if lane else at_work):
                self._excused.add(other)
        return effects()

    def at_work(self) -> set[Any]:
        """The task's coroutines that may yet make a call."""
        ours = {task for task in asyncio.all_tasks() if _context_of(task).get(CURRENT) is self._attempt}
        return ours - self.stalled - self._attempt.operations

    def busy(self) -> set[Any]:
        """Those of them, besides the node itself, that are not just waiting for others of the task's coroutines."""
        others = self.at_work() - {self._attempt.main}
        ours = others | self.stalled
        return {task for task in others if not (awaited := _awaited_by(task)) or not awaited <= ours}

    def live(self, argument: Any) -> bool:
        """Whether an argument is the Runtime's `deps` or a part of it, which is neither stored nor compared."""
        deps = self._attempt.execution.engine.host.deps
        if deps is None or isinstance(argument, str | bytes | int | float | Enum | None):
            return False
        parts = deps.values() if isinstance(deps, dict) else getattr(deps, "__dict__", {}).values()
        return argument is deps or any(argument is part for part in parts)

    def _stem(self, name: str, arguments: Sequence[Any]) -> str:
        return f"{name}#{self._fingerprint(arguments)}"

    def _fingerprint(self, values: Sequence[Any]) -> str:
        sketches = [b"?" if self.live(value) else sketch(value) for value in values]
        return hashlib.blake2b(b"\0".join(sketches), digest_size=8).hexdigest()

    def _take(self, stem: str, lane: str) -> str:
        if keys := self._unused.get(stem):
            self.use(key := next((key for key in keys if self._calls[key].lane == lane), keys[0]))
            return key
        while True:
            self._next[stem] = self._next.get(stem, 0) + 1
            if (key := f"{stem}#{self._next[stem]}") not in self._calls:
                self.lanes[key] = lane
                return key

    def _lane(self) -> str:
        task: Any = asyncio.current_task()
        if task is self._attempt.main:
            return ""
        attempt, known, lane = _LANE.get()
        lane = lane if attempt is self._attempt else ""
        frame = getattr(task.get_coro(), "cr_frame", None)
        # A task that is just a ctx call, as `gather` and `wait_for` make, stays in the lane of whoever made it.
        if known is not task and frame and frame.f_globals.get("__package__") != __package__:
            code, variables = frame.f_code, frame.f_locals
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            # Not lists, which are mostly where results are gathered, and so differ from one try to the next.
            arguments = [value for name in names if not isinstance(value := variables.get(name), list)]
            lane = self._fingerprint([code.co_name, *arguments])
            _LANE.set((self._attempt, task, lane))
        return lane

    async def _let_others_replay(self, remaining: Callable[[], list[str]]) -> list[str]:
        """The records that remain once the task's other coroutines have had their turn."""
        self.stalled.add(me := asyncio.current_task())
        try:
            taken, since = -1, 0.0
            while keys := remaining():
                self._attempt.require_running()
                if len(self.lanes) != taken:
                    taken, since = len(self.lanes), time.monotonic()
                others = self.at_work()
                busy = self.threaded or (others and self.busy()) or (self._choosing and me not in self._choosing)
                if time.monotonic() - since >= (_PATIENCE_BUSY if busy else _PATIENCE_IDLE if others else 0):
                    break
                await self._attempt.change(0.01)
            return keys
        finally:
            self.stalled.discard(me)


def name_in(key: str) -> str:
    return key.rsplit("#", 2)[0]


def _awaited_by(task: Any) -> set[Any]:
    """The unfinished futures that a task waits for, itself or through `gather`. asyncio has no public way to ask."""
    waiter: Any = getattr(task, "_fut_waiter", None)
    return {future for future in getattr(waiter, "_children", [waiter]) if future and not future.done()}


def _context_of(task: Any) -> contextvars.Context:
    if hasattr(task, "get_context"):  # Python 3.12 and later
        context: contextvars.Context = task.get_context()
        return context
    return next((r for r in gc.get_referents(task) if isinstance(r, contextvars.Context)), contextvars.Context())
