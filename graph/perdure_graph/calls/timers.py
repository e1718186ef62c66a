"""The timers of `asyncio` that decide which way a node goes. Each expires on a replay if and only if it did before.

A timeout that cancels a call is noted with that call's withdrawal. But `asyncio.wait` and `shield` cancel nothing, and
a timeout may expire between two calls. So an expiry near any call has a record of its own, and a place in the order.
"""

from collections.abc import Callable
from contextvars import Context, copy_context
from itertools import chain

from ..progress import TIMER, records
from .attempt import Attempt
from .matching import Lane, Wanted

_SECONDS_BETWEEN_LOOKS = 0.01


class Timer:
    """Stands in for the loop's timer of a timeout, or of a task that is nothing but an `asyncio.sleep`."""

    def __init__(
        self,
        attempt: Attempt,
        lane: Lane,
        when: float,
        callback: Callable[[], None],
        context: Context | None,
    ) -> None:
        self._attempt, self._lane, self._when, self._callback = attempt, lane, when, callback
        self._context = context or copy_context()
        self._timer = attempt.loop.call_at(when, self._due)
        self._calls_before = len(attempt.made)
        lane.timers_set += 1
        self.stem = f"{TIMER}#{lane.timers_set}"
        (lane.sleeps if lane.is_a_sleep else lane.timeouts).append(self)
        attempt.pulse()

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
        self._note()
        self.cancel()
        self._context.run(self._callback)

    def _due(self) -> None:
        if self._attempt.pacer.has_outcome_for(self._lane):  # which came in time, and only waits for its turn
            self._timer = self._attempt.loop.call_later(_SECONDS_BETWEEN_LOOKS, self._due)
        else:
            self.expire()

    def _note(self) -> None:
        attempt, wanted = self._attempt, Wanted(self._lane, self.stem, has_arguments=False)
        if key := attempt.matcher.own(wanted):
            attempt.matcher.take(key, self._lane)
        elif not attempt.is_over and self._is_near_a_call():
            attempt.decide(key := attempt.matcher.new(wanted), records.Result(None))
        else:
            return
        attempt.given_up[key] = len(attempt.made)
        attempt.pacer.timer_expired(self._lane, key)

    def _is_near_a_call(self) -> bool:
        lane = self._lane.parent if self._lane.is_a_sleep and self._lane.parent else self._lane
        since = (made.lane for made in self._attempt.made[self._calls_before :])
        callers = chain(self._attempt.pacer.active.values(), since)
        return any(caller is lane or lane.is_above(caller) for caller in callers)
