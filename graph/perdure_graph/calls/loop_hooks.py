"""Watches the tasks, timers and threads that a node starts on the event loop.

asyncio cannot be asked afterwards who started a task, or whether a timeout surrounds a call. So a task factory is
chained to the host's, and three public methods of the loop are wrapped, for as long as a Runtime uses the loop. Code
that runs outside a node passes straight through.
"""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import partial
from itertools import chain, islice
from typing import Any

from perdure_checkpoint.system import Job

from ..current import CURRENT, INSIDE_STEP, is_our_module
from ..progress import TIMER, records
from .attempt import Attempt
from .matching import Lane, RecordQuery, digest, is_engine_coroutine, is_third_party

_WRAPPED = ("call_at", "call_later", "run_in_executor")
_SETS_TIMEOUTS = ("asyncio.timeouts", "asyncio.tasks")
_SLEEPS = "asyncio.futures"  # the module of the callback that ends an `asyncio.sleep`
_BEGIN_A_TIMEOUT = ("__aenter__", "wait_for")  # and not `wait` or `as_completed`
_END_A_TIMEOUT = ("__aexit__", "wait_for")  # the functions of asyncio that cancel a timer, and may raise TimeoutError
_RECHECK_SECONDS = 0.01
_MOST_ASIDE = 100
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# Told of each task that is started where this is set, before the task has run, on any loop given to `watch_tasks`.
TASK_OBSERVER: ContextVar[Callable[[], None] | None] = ContextVar("perdure_task_observer", default=None)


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

    A timeout of the user's may also expire before the first call inside it. That record is set aside, since the timeout
    may surround no call at all. It counts only if a replay comes to one.
    """

    def __init__(
        self, attempt: Attempt, lane: Lane, when: float, callback: Callable[[], None], context: Context | None
    ) -> None:
        self._attempt, self._lane, self._when, self._callback = attempt, lane, when, callback
        self._context = context or copy_context()
        self._timer = attempt.loop.call_at(when, self._due)
        self._seconds = max(when - attempt.loop.time(), _RECHECK_SECONDS)
        self._calls_before, self._lanes_before = len(attempt.calls_made), len(attempt.lanes.by_place)
        self._handling, self._was_put_off, self._was_replayed = sys.exception(), False, False
        self._new_key: str | None = None  # of its record, if this try made that
        # Each function's timers are numbered apart, since a library sets more of them when it has yet to connect.
        # So are those inside each timeout, since a replay may get further before that one expires.
        function, is_users, self._cancels = _setter()
        setter = function + "".join(around.stem for around in lane.timeouts[-1:])
        lane.timers_set.update([setter, f"all of {function}"])
        self.stem = f"{TIMER}#{digest([setter.encode()])}.{lane.timers_set[setter]}"
        number = lane.timers_set[f"all of {function}"]
        # A worker gets other jobs on a replay, and a loop that polls for hours must not fill the journal.
        self._is_always_recorded = is_users and number <= _MOST_ASIDE and not (lane.is_a_sleep or lane.is_worker)
        (lane.sleeps if lane.is_a_sleep else lane.timeouts).append(self)
        attempt.wake_waiters()

    def when(self) -> float:
        return self._when

    def cancel(self) -> None:
        was_running = self in self._lane.timeouts
        self._stop()
        if sys._getframe(1).f_code.co_name not in _END_A_TIMEOUT or sys.exception() is not self._handling:
            return
        if self._new_key and not self._attempt.is_over:  # `wait_for` takes a result that comes just after the expiry
            self._attempt.record_before_effect(self._new_key, records.Forget())
        elif self._was_replayed and not self._attempt.is_over:  # and the earlier try got no such result
            raise TimeoutError
        elif was_running and self._expired_after_its_calls():  # so this try was quicker, and must still be late
            self._record_expiry()
            raise TimeoutError

    def _expired_after_its_calls(self) -> bool:
        attempt = self._attempt
        if attempt.is_over or not attempt.has_recorded_timers or not attempt.matcher.own_record(self._query):
            return False
        callers = (made.lane for made in attempt.calls_made[self._calls_before :])
        inside = (lane for lane in callers if lane is self._lane or lane.number >= self._lanes_before)
        return any(self._lane in lane.lineage() for lane in inside)

    def _stop(self) -> None:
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
        if self._cancels and self._attempt.on_timeout:
            self._attempt.pacer.note_timeout(lane)
        self._record_expiry()
        self._stop()
        self._context.run(self._callback)

    def _due(self) -> None:
        pacer = self._attempt.pacer
        # An outcome that waits for its turn came in time. And the time that matching takes is not the call's own.
        if pacer.has_outcome_for(self._lane) or pacer.is_matching_in(self._lane):
            self._timer = self._attempt.loop.call_later(_RECHECK_SECONDS, self._due)
        elif self._waits_for_replay():
            self._timer, self._was_put_off = self._attempt.loop.call_later(_RECHECK_SECONDS, self._due), True
        elif (self._was_put_off and not self._attempt.matcher.has_overrun) or pacer.outlasts_timeouts(self._lane):
            self._was_put_off = False  # the work that follows a slow replay gets the whole time
            self._timer = self._attempt.loop.call_later(self._seconds, self._due)
        else:
            self.expire()

    def _waits_for_replay(self) -> bool:
        attempt, lane = self._attempt, self._lane
        if attempt.is_over or lane.is_a_sleep:
            return False
        expiry = attempt.matcher.own_record(self._query)
        would_be_recorded = bool(expiry) or self._is_always_recorded or self._is_near_a_call()
        return would_be_recorded and attempt.pacer.waits_for_replay(lane, expiry, self._when)

    @property
    def _query(self) -> RecordQuery:
        return RecordQuery(self._lane, self.stem, has_arguments=False)

    def _record_expiry(self) -> None:
        attempt, query = self._attempt, self._query
        key = attempt.matcher.own_record(query)
        attempt.matcher.has_new_cancellations |= not key
        if key:
            self._was_replayed = attempt.matcher.take(key, self._lane)
        elif not attempt.is_over and ((is_near := self._is_near_a_call()) or self._is_always_recorded):
            self._new_key = key = attempt.matcher.new_key(query)
            attempt.record_before_effect(key, records.Result(None))
            if not is_near:
                attempt.record_before_effect(key, records.Aside())
        else:
            return
        if self._cancels:
            self._lane.begin_round()
        attempt.given_up[key] = len(attempt.calls_made)
        attempt.pacer.timer_expired(self._lane, key)

    def _is_near_a_call(self) -> bool:
        lane = self._lane.timed
        since = (made.lane for made in self._attempt.calls_made[self._calls_before :])
        callers = chain(self._attempt.pacer.active.values(), since)
        return any(caller is lane or lane.is_above(caller) for caller in callers)


def _setter() -> tuple[str, bool, bool]:
    """The name of the coroutine function that is setting a timer, whether it is the user's, and whether it cancels.

    The outermost of a lane has no name here, so that a node or workflow may be renamed.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_flags & _ASYNC)
    innermost = list(islice(frames, 1))
    cancels = any(frame.f_code.co_name in _BEGIN_A_TIMEOUT for frame in innermost)
    outside = (frame for frame in chain(innermost, frames) if not _is_plumbing(frame.f_globals.get("__name__")))
    frame, caller = next(outside, None), next(outside, None)
    is_users = not (frame and is_third_party(frame.f_globals.get("__name__")))
    return frame.f_code.co_name if frame and caller else "", is_users, cancels


def _is_plumbing(module: object) -> bool:
    return str(module).partition(".")[0] in ("asyncio", "contextlib") or is_our_module(module)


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
        if observe := TASK_OBSERVER.get():
            observe()
        create = partial(self.previous or _plain_task, loop, coroutine, **options)
        attempt = CURRENT.get()
        return attempt.lanes.start(coroutine, create) if _running_lane(attempt, loop) else create()


def _plain_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    return asyncio.Task(coroutine, loop=loop, **options)


def _running_lane(attempt: Attempt | None, loop: asyncio.AbstractEventLoop) -> Lane | None:
    if attempt is None or not attempt.in_node or attempt.loop is not loop or INSIDE_STEP.get():
        return None
    return attempt.lanes.running()
