"""Watches the tasks, timers and threads that a node starts on the event loop.

asyncio cannot be asked afterwards who started a task, or whether a timeout surrounds a call. So a task factory is
chained to the host's, and three public methods of the loop are wrapped, for as long as a Runtime uses the loop. Code
that runs outside a node passes straight through.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import partial
from itertools import chain
from typing import Any

from perdure_checkpoint.system import Job

from ..current import CURRENT, INSIDE_STEP
from ..progress import TIMER, records
from .attempt import Attempt
from .matching import Lane, RecordQuery, is_engine_coroutine

_WRAPPED = ("call_at", "call_later", "run_in_executor")
_SETS_TIMEOUTS = ("asyncio.timeouts", "asyncio.tasks")
_SLEEPS = "asyncio.futures"  # the module of the callback that ends an `asyncio.sleep`
_RECHECK_SECONDS = 0.01

# Told of each task that is started where this is set, before the task has run, on any loop given to `watch_tasks`.
# It may return a list, to which the task is then added.
TASK_OBSERVER: ContextVar[Callable[[], list[asyncio.Task[Any]] | None] | None] = ContextVar(
    "perdure_task_observer", default=None
)


class LoopHooks:
    """One for each loop, shared by the Runtimes on it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._users = loop, 0
        self._original: dict[str, Any] = {name: getattr(loop, name) for name in _WRAPPED}
        self._shadowed = {name: value for name, value in vars(loop).items() if name in _WRAPPED}
        for name in _WRAPPED:
            setattr(loop, name, getattr(self, name))

    @staticmethod
    def attach(loop: asyncio.AbstractEventLoop) -> "LoopHooks":
        found = getattr(loop.call_at, "__self__", None)
        hooks = found if isinstance(found, LoopHooks) else LoopHooks(loop)
        hooks._users += 1
        watch_tasks(loop)
        return hooks

    def detach(self) -> None:
        self._users -= 1
        if self._users:
            return
        if isinstance(factory := self._loop.get_task_factory(), _TaskFactory):
            self._loop.set_task_factory(factory.previous)
        for name in _WRAPPED:
            if vars(self._loop).get(name) == getattr(self, name):  # or someone else has wrapped it since
                delattr(self._loop, name)
                vars(self._loop).update({name: self._shadowed[name]} if name in self._shadowed else {})

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        timeout = CURRENT.get() and self._recorded_timer(when, callback, args, context)
        return timeout or self._original["call_at"](when, callback, *args, context=context)

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        timeout = CURRENT.get() and self._recorded_timer(self._loop.time() + delay, callback, args, context)
        return timeout or self._original["call_later"](delay, callback, *args, context=context)

    def run_in_executor(self, executor: Executor | None, fn: Callable[..., Any], *args: Any) -> Any:
        """A thread that a step starts goes on when the step is cancelled, so the step keeps track of it."""
        if (step := INSIDE_STEP.get()) is None or not isinstance(executor, ThreadPoolExecutor | None):
            return self._original["run_in_executor"](executor, fn, *args)
        job = Job(fn, *args)

        def call() -> None:
            if job.cancelled():  # while it was queued
                job.refuse(RuntimeError("cancelled"))
            else:
                job.call()

        def dropped(queued: asyncio.Future[None]) -> None:
            if queued.cancelled():  # the executor was shut down
                job.cancel()
                call()

        self._original["run_in_executor"](executor, call).add_done_callback(dropped)
        step._threads[:] = [*(other for other in step._threads if not other.is_over), job]
        return job

    def _recorded_timer(self, when: float, callback: Any, args: tuple[Any, ...], context: Any) -> "Timer | None":
        attempt, module = CURRENT.get(), getattr(callback, "__module__", None)
        if (module == _SLEEPS or module in _SETS_TIMEOUTS) and (lane := _running_lane(attempt, self._loop)):
            if module == _SLEEPS:
                lane.sleeps_until = when
            if module != _SLEEPS or lane.is_a_sleep:
                return Timer(attempt, lane, when, partial(callback, *args), context)
        return None


class Timer:
    """Replaces the loop's timer for a timeout or a bare `asyncio.sleep` task, so that a replay expires it as before.

    A timeout that cancels a call is noted with that call's withdrawal. But `asyncio.wait` and `shield` cancel nothing,
    and a timeout may expire between two calls. So an expiry near any call has its own record and position.
    """

    def __init__(
        self, attempt: Attempt, lane: Lane, when: float, callback: Callable[[], None], context: Context | None
    ) -> None:
        self._attempt, self._lane, self._when, self._callback = attempt, lane, when, callback
        self._context = context or copy_context()
        self._timer = attempt.loop.call_at(when, self._due)
        self._seconds = max(when - attempt.loop.time(), _RECHECK_SECONDS)
        self._calls_before = len(attempt.calls_made)
        lane.timers_set += 1
        self.stem = f"{TIMER}#{lane.timers_set}"
        (lane.sleeps if lane.is_a_sleep else lane.timeouts).append(self)
        attempt.wake_waiters()

    def when(self) -> float:
        return self._when

    def cancel(self) -> None:
        self._timer.cancel()
        for timers in (self._lane.timeouts, self._lane.sleeps):
            if self in timers:
                timers.remove(self)

    def cancelled(self) -> bool:
        return self._timer.cancelled()

    def expire(self) -> None:
        lane = self._lane
        if lane.is_a_sleep:
            lane.sleeps_until = 0.0
        else:
            lane.timed_out = lane.timeouts_around().index(self) + 1
        self._record_expiry()
        self.cancel()
        self._context.run(self._callback)

    def _due(self) -> None:
        pacer = self._attempt.pacer
        # An outcome that waits for its turn came in time. And the time that matching takes is not the call's own.
        if pacer.has_outcome_for(self._lane) or pacer.is_matching_in(self._lane):
            self._timer = self._attempt.loop.call_later(_RECHECK_SECONDS, self._due)
        elif pacer.outlasts_timeouts(self._lane):
            self._timer = self._attempt.loop.call_later(self._seconds, self._due)
        else:
            self.expire()

    def _record_expiry(self) -> None:
        attempt, query = self._attempt, RecordQuery(self._lane, self.stem, has_arguments=False)
        key = attempt.matcher.own_record(query)
        attempt.matcher.has_new_cancellations |= not key
        if key:
            attempt.matcher.take(key, self._lane)
        elif not attempt.is_over and self._is_near_a_call():
            attempt.record_before_effect(key := attempt.matcher.new_key(query), records.Result(None))
        else:
            return
        attempt.given_up[key] = len(attempt.calls_made)
        attempt.pacer.timer_expired(self._lane, key)

    def _is_near_a_call(self) -> bool:
        lane = self._lane.parent if self._lane.is_a_sleep and self._lane.parent else self._lane
        since = (made.lane for made in self._attempt.calls_made[self._calls_before :])
        callers = chain(self._attempt.pacer.active.values(), since)
        return any(caller is lane or lane.is_above(caller) for caller in callers)


def watch_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Called before each node too, since the host may set its own factory at any time."""
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory))


class _TaskFactory:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __getattr__(self, name: str) -> Any:
        """Libraries look at the host's factory, as anyio does to tell whether it is eager."""
        return getattr(self.previous, name)

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        if self.previous and is_engine_coroutine(coroutine):  # the host's tasks may be eager, and ours must begin later
            return _plain_task(loop, coroutine, **options)
        observed = observe() if (observe := TASK_OBSERVER.get()) else None
        create = partial(self.previous or _plain_task, loop, coroutine, **options)
        attempt = CURRENT.get()
        task = attempt.lanes.start(coroutine, create) if _running_lane(attempt, loop) else create()
        if observed is not None:
            observed.append(task)
        return task


def _plain_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    return asyncio.Task(coroutine, loop=loop, **options)


def _running_lane(attempt: Attempt | None, loop: asyncio.AbstractEventLoop) -> Lane | None:
    if attempt is None or not attempt.in_node or attempt.loop is not loop or INSIDE_STEP.get():
        return None
    return attempt.lanes.running()
