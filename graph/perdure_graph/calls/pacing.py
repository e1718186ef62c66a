"""Decides when each `ctx` call of a node may return, and when the task suspends.

Outcomes reach the node one at a time, in the order of their positions, both the first time and on every replay. After
each, the event loop turns a few times, so that whoever waited for it reacts before the next. A race between calls
therefore has the same winner every time.

asyncio cannot say whether a coroutine is stuck. So everything else is decided when the node is *quiet*: when the loop
has turned a while with no lane starting, ending or making a call.
"""

import asyncio
import contextvars
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import GraphError
from ..progress import EMIT, SPEND, TIMER, CallState, name_in
from .matching import THREADS, Lane, RecordQuery, State, Timeout, stem_of

if TYPE_CHECKING:
    from .attempt import Attempt

# Seconds that a call waits for a lane to come to its records, counted from the last time that any lane came to one.
DEADLINE_SECONDS = 10.0
# Seconds given to a lane that may be at work, or may only be waiting for other lanes.
PATIENCE_SECONDS = 2.0
_QUIET_TURNS = 20
_THREAD_SECONDS = 0.002  # what a thread gets to react to an outcome, where a coroutine gets turns of the loop

_MADE, _ENDED = 0, 1


@dataclass(eq=False)
class _Waiter:
    lane: Lane
    future: asyncio.Future[bool]
    since: float
    key: str = ""
    until: float | None = None
    awaited: Callable[[], Iterable[Lane]] = tuple
    outlasts_timeouts: bool = False


class Pacer:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt, self._loop, self._calls = attempt, attempt.loop, attempt.task.calls
        self._lanes, self._matcher = attempt.lanes, attempt.matcher
        self.active: dict[str, Lane] = {}  # the calls that have their keys, and have not returned
        self.working = 0  # calls that are under way, and not waiting here
        self.in_doubt: dict[object, Lane] = {}  # the calls that are finding out whether they took effect
        self._delivered: set[str] = set()  # the calls whose outcomes have reached the node
        self._order: list[tuple[int, int, str]] = []  # a heap of what is still to happen: position, event and key
        self._held: list[tuple[int, int, _Waiter]] = []
        self._timers: list[tuple[float, int, _Waiter]] = []
        self._waiters: dict[State, dict[_Waiter, None]] = {
            state: {} for state in (State.MATCHING, State.HELD, State.PARKED, State.WITHDRAWN)
        }
        self._parked: dict[str, _Waiter] = {}
        self._numbers = itertools.count()
        self._overtaken: set[str] = set()  # outcomes that a later one went ahead of, when time ran out
        self._passed_over: dict[Lane, list[tuple[int, int, str]]] = {}  # entries skipped for an absent lane
        self._given_up_on: set[Lane] = set()
        self._progress_at = self._loop.time()
        self.is_overdue = False  # the deadline for matching has passed
        self._ticking = False
        self._gap_turns = self._quiet_turns = (
            0  # turns of the loop: to wait before the next outcome, and since the last activity
        )
        self._gap_until = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        for key, call in self._calls.items():
            if not (call.aside or call.missed or call.fatal or name_in(key) in (EMIT, SPEND)):
                self._order += [(call.began, _MADE, key)] if call.began else []
                self._order += [(position, _ENDED, key)] if (position := _turn_of(call)) else []
        heapq.heapify(self._order)
        self._has_timers = attempt.has_recorded_timers

    # What happens to calls.

    def record_added(self, key: str) -> None:
        """A call has a new record."""
        call = self._calls.get(key)
        if call and call.ended == self._attempt.task.position and not call.turn:
            self._first_in_order()  # this drops finished entries, so that the heap does not grow in a long loop
            heapq.heappush(self._order, (call.ended, _ENDED, key))

    def mail_came(self, key: str) -> None:
        if waiter := self._parked.get(key):
            self._release(waiter, State.PARKED)

    def entered(self, lane: Lane, key: str) -> None:
        """A call has got its key. If its lane was skipped, as behind a lock, put its entries back in the order."""
        self.active[key] = lane
        self._delivered.discard(key)
        for each in lane.lineage() if self._passed_over else ():
            for entry in self._passed_over.pop(each, ()):
                heapq.heappush(self._order, entry)

    def left(self, key: str) -> None:
        self.active.pop(key, None)
        self._delivered.add(key)

    def timer_expired(self, lane: Lane, key: str) -> None:
        lane.timed.expired_at = self._calls[key].began
        self.progressed()
        self._deliver(lane, key)

    def _next_timer(self) -> Timeout | None:
        """The running timer whose recorded expiry is next in the order, if any."""
        first = self._first_in_order() if self._has_timers else None
        if first is None or not first[2].startswith(TIMER):
            return None
        lane = self._matcher.expected_lane(self._calls[first[2]])
        timers = (timer for timer in (*lane.timeouts, *lane.sleeps) if first[2].startswith(f"{timer.stem}#"))
        return (
            next(timers, None) if self._matcher.own_record(RecordQuery(lane, stem_of(first[2]))) == first[2] else None
        )

    def progressed(self) -> None:
        self._progress_at, self.is_overdue = self._loop.time(), False

    def note_activity(self) -> None:
        """Restart the count of quiet turns, and start ticking if anything waits."""
        self._quiet_turns = 0
        if not self._ticking and (self._gap_turns or any(self._waiters.values()) or self._next_timer()):
            self._ticking = True
            self._loop.call_soon(self._tick)

    def close(self) -> None:
        """Wake every call that waits. Each then finds that the attempt is over."""
        for state, waiters in self._waiters.items():
            for waiter in list(waiters):
                self._release(waiter, state)
        self._set_alarm(None)

    def has_outcome_for(self, lane: Lane) -> bool:
        """Whether a call of this lane, or of one that it started, has its outcome and is about to return."""
        first, limit = self._first_in_order(), math.inf
        if first and first[2] in self._matcher.unused and self._matcher.expected_lane(self._calls[first[2]]) is lane:
            limit = first[0]  # the lane did something else before any later outcome, so it did not wait for those
        calls = (
            self._attempt.call(key) for key, caller in self.active.items() if caller is lane or lane.is_above(caller)
        )
        return any(0 < _turn_of(call) < limit and not call.withdrawn for call in calls)

    def is_matching_in(self, lane: Lane) -> bool:
        """Whether a call of this lane, or of one that it started, will know by the deadline if it is a repeat."""
        if self._attempt.operations:  # the deadline does not pass while a step runs
            return False
        return any(waiter.lane is lane or lane.is_above(waiter.lane) for waiter in self._waiters[State.MATCHING])

    def outlasts_timeouts(self, lane: Lane) -> bool:
        """Whether a call of this lane or one that it started is in doubt, or all wait in a way that is not timed."""
        raced = lane.timed
        if any(each is raced or raced.is_above(each) or each.place == THREADS for each in self.in_doubt.values()):
            return True
        untimed = {waiter.lane for waiter in self._waiters[State.PARKED] if waiter.outlasts_timeouts}
        callers = {caller for caller in self.active.values() if caller is lane or lane.is_above(caller)}
        return bool(callers) and callers <= untimed

    def waits_for_replay(self, lane: Lane, expiry: str | None, due: float) -> bool:
        """Whether to put off a timeout that an earlier try met later or never. The node might retry a finished step."""
        if self._matcher.has_overrun or not self._matcher.was_in_time(lane, expiry):
            return False
        self._matcher.has_overrun = self._loop.time() > due + DEADLINE_SECONDS
        return not self._matcher.has_overrun

    def overtaken_below(self, lane: Lane) -> list[str]:
        """Recorded outcomes that were skipped because a coroutine started by this lane was too slow to reach them."""
        missing = (key for key in self._overtaken if key in self._matcher.unused)
        return sorted(key for key in missing if lane.is_above(self._matcher.expected_lane(self._calls[key])))

    # How calls wait.

    async def take_turn(self, lane: Lane, key: str) -> None:
        """Wait until all that came before this call's outcome, or its withdrawal, has reached the node."""
        if self._lanes.alone and not self._has_timers:
            return
        position = _turn_of(self._calls[key])
        if self._gap_turns or self._waiters[State.HELD] or not self._is_next(position):
            waiter = self._waiter(lane, key)
            heapq.heappush(self._held, (position, next(self._numbers), waiter))
            await self._wait(waiter, State.HELD)
        else:
            self._deliver(lane, key)

    async def await_recorded_timers(self, lane: Lane, *, before_any_call: bool = False, found: str = "") -> None:
        """Before a call goes ahead, expire the timeouts around it that an earlier attempt saw expire before then.

        If it has `found` a record from after an expiry, that is the record of a later round. One that expired
        `before_any_call` has no place in the order.
        """
        if not self._has_timers:
            return
        for above in reversed(lane.lineage()):
            for timer in list(above.timeouts):
                key = self._matcher.own_record(RecordQuery(above, timer.stem))
                if key and self._calls[key].aside == before_any_call and (not found or self._came_after(found, key)):
                    if not before_any_call:
                        await self.take_turn(lane, key)
                    if timer in above.timeouts:
                        timer.expire()
                    await _let_cancellation_reach(lane)
        if any(above.timed_out for above in lane.lineage()):  # for a call beside this one
            await _let_cancellation_reach(lane)

    def _came_after(self, key: str, timer: str) -> bool:
        """A step's first record follows the expiry if that came just as it began. The same expiry then withdrew it."""
        call, expiry = self._calls[key], self._calls[timer]
        if call.began < expiry.began or not call.withdrawn:
            return call.began > expiry.began
        timers = (each for other, each in self._calls.items() if other.startswith(TIMER) and each.place == expiry.place)
        return any(expiry.began < each.began < call.withdrawn for each in timers)

    async def await_cancelled_twin(self, key: str) -> None:
        """If the node has just cancelled the equal call before this one, let that call see it."""
        stem, _, number = key.rpartition("#")
        twin = self.active.get(f"{stem}#{int(number) - 1}")
        if twin and any(lane.is_being_cancelled for lane in twin.lineage()):
            await _let_cancellation_reach(twin)

    def note_timeout(self, lane: Lane) -> None:
        """A timeout is about to cancel what this lane waits for. Calls in threads or under a shield will go on."""
        for key, tell in self._attempt.on_timeout.items():
            if lane.is_above(caller := self.active[key]) or caller.place == THREADS:
                tell(lane)

    async def let_others_match(self, lane: Lane, awaited: Callable[[], Iterable[Lane]]) -> None:
        """Wait until the node is quiet and `awaited()` is empty, or those lanes are stuck too, or the deadline."""
        while not self._lanes.alone and not self.is_overdue:
            waiter = self._waiter(lane)
            waiter.awaited = awaited
            if not await self._wait(waiter, State.MATCHING) or not any(awaited()):
                return

    async def park(
        self,
        lane: Lane,
        key: str,
        ready: Callable[[], object],
        until: float | None = None,
        *,
        outlasts_timeouts: bool = False,
    ) -> None:
        """Wait for mail or a time: in place while the task has other work under way, and else by suspending it."""
        clock = self._attempt.process.clock
        while not ready() and (until is None or clock() < until):
            waiter = self._parked[key] = self._waiter(lane, key)
            waiter.until, waiter.outlasts_timeouts = until, outlasts_timeouts
            if until is not None:
                heapq.heappush(self._timers, (until, next(self._numbers), waiter))
            try:
                await self._wait(waiter, State.PARKED)
            finally:
                del self._parked[key]

    async def await_withdrawal(self, lane: Lane, key: str) -> None:
        """Wait for the node to cancel a call as it did before. This returns only if the node does not."""
        await self.take_turn(lane, key)
        if 0 < (number := self._calls[key].timeout) <= len(timeouts := lane.timeouts_around()):
            timeouts[number - 1].expire()
        await self._wait(self._waiter(lane, key), State.WITHDRAWN)
        self._delivered.discard(key)

    def _waiter(self, lane: Lane, key: str = "") -> _Waiter:
        return _Waiter(lane, self._loop.create_future(), self._loop.time(), key)

    async def _wait(self, waiter: _Waiter, state: State) -> bool:
        self._attempt.require_running()
        self._waiters[state][waiter], waiter.lane.state = None, state
        self.working -= 1
        self.note_activity()
        try:
            outcome = await waiter.future
        finally:
            self._waiters[state].pop(waiter, None)
            waiter.lane.state = State.WORKING
            self.working += 1
            self.note_activity()
        self._attempt.require_running()
        return outcome

    def _release(self, waiter: _Waiter, state: State, outcome: bool = True) -> None:
        self._waiters[state].pop(waiter, None)
        self._quiet_turns = 0
        if not waiter.future.done():
            waiter.future.set_result(outcome)

    # The order of outcomes.

    def _first_in_order(self) -> tuple[int, int, str] | None:
        """The earliest recorded call or outcome that this attempt has not reached yet."""
        while self._order:
            position, event, key = first = self._order[0]
            call = self._calls.get(key)
            if event == _MADE and key in self._matcher.unused:
                return first
            is_to_come = key not in self._delivered and (key in self.active or key in self._matcher.unused)
            if event == _ENDED and is_to_come and call and _turn_of(call) == position:
                return first
            heapq.heappop(self._order)
        return None

    def _is_next(self, position: int) -> bool:
        return (first := self._first_in_order()) is None or position <= first[0]

    def _first_held(self) -> tuple[int, _Waiter] | None:
        while self._held and self._held[0][2].future.done():
            heapq.heappop(self._held)
        return (self._held[0][0], self._held[0][2]) if self._held else None

    def _deliver(self, lane: Lane, key: str) -> None:
        self._delivered.add(key)
        self._gap_turns = 4 * lane.depth + 2  # an outcome takes three turns to pass each task on its way to the node
        if lane.place == THREADS:
            self._gap_until = self._loop.time() + _THREAD_SECONDS
        self.note_activity()

    def _tick(self) -> None:
        """Once per turn of the loop, deliver the next outcome, expire the next timer, or count a quiet turn."""
        self._ticking = False
        if self._attempt.is_over:
            self.close()
            return
        self._release_due_waits()
        if self._gap_turns:
            self._gap_turns -= 1
        elif (held := self._first_held()) and self._is_next(held[0]):
            if self._loop.time() < self._gap_until:
                self._set_alarm(self._gap_until - self._loop.time())
                return
            self._release(held[1], State.HELD)
            self._deliver(held[1].lane, held[1].key)
        elif timer := self._next_timer():
            self._quiet_turns += 1
            if self._quiet_turns > _QUIET_TURNS:
                timer.expire()
        elif not (held or self._waiters[State.MATCHING]) and (self._is_busy() or not any(self._waiters.values())):
            self._set_alarm(None)
            return
        elif self._quiet_turns < _QUIET_TURNS and not self._lanes.alone:
            self._quiet_turns += 1
        elif (seconds := self._when_quiet()) != 0:
            self._set_alarm(seconds)
            return
        if not self._ticking:
            self._ticking = True
            self._loop.call_soon(self._tick)

    def _is_busy(self) -> bool:
        return bool(self.working or self._attempt.operations)

    def _release_due_waits(self) -> None:
        timers, clock = self._timers, self._attempt.process.clock
        while timers and (timers[0][2].future.done() or timers[0][0] <= clock()):
            self._release(heapq.heappop(timers)[2], State.PARKED)

    def _set_alarm(self, seconds: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        waits = [] if seconds is None else [seconds]
        if self._timers and not self._attempt.is_over:
            waits.append(self._attempt.process.seconds_until(self._timers[0][0]))
        # In an empty context: a cancelled timer stays in the loop for a while, and would keep the run in memory.
        self._alarm = (
            self._loop.call_later(min(waits), self.note_activity, context=contextvars.Context()) if waits else None
        )

    # When the node is quiet. These return 0 to go on now, the seconds until the next check, or None for no check.

    def _when_quiet(self) -> float | None:
        """Unblock the node: first calls that are matching, then held outcomes, then withdrawn calls. Or suspend it."""
        matching = self._waiters[State.MATCHING]
        awaited = {waiter: _most_runnable(waiter.awaited()) for waiter in matching}
        if settled := [waiter for waiter, lane in awaited.items() if lane is None]:
            for waiter in settled:
                self._release(waiter, State.MATCHING)
            return 0
        if held := self._first_held():
            return self._pass_over_absent(*held)
        states = {State.RUNNING if lane.place == THREADS else lane.state for lane in awaited.values() if lane}
        if states == {State.MATCHING}:  # they wait for one another
            self._release(next(iter(matching)), State.MATCHING, False)
            return 0
        if states - {State.MATCHING, State.PARKED, State.WITHDRAWN} or (matching and self._is_busy()):
            if (left := self._time_left(next(iter(matching)), DEADLINE_SECONDS)) == 0:
                if not self._is_busy() and all(map(self._is_behind_a_wait, filter(None, awaited.values()))):
                    return self._suspend()
                self.is_overdue = True
                for waiter in list(matching):
                    self._release(waiter, State.MATCHING, False)
            return left
        if self._is_busy():
            return None
        if withdrawn := self._waiters[State.WITHDRAWN]:
            return self._revive(min(withdrawn, key=lambda waiter: self._calls[waiter.key].withdrawn))
        return self._suspend() if self._waiters[State.PARKED] else None

    def _is_behind_a_wait(self, lane: Lane) -> bool:
        """Whether a lane may want a lock that another holds while it waits. It can come to its records after that."""
        holders = (waiter.lane for waiter in self._waiters[State.PARKED])
        return lane.state is State.RUNNING and any(map(lane.may_be_locked_out_by, holders))

    def _time_left(self, waiter: _Waiter, seconds: float) -> float | None:
        if self._attempt.operations:  # a lane may be waiting for that step, however long it takes
            return None
        return max(0.0, max(waiter.since, self._progress_at) + seconds - self._loop.time())

    def _pass_over_absent(self, position: int, waiter: _Waiter) -> float | None:
        """Stop holding an outcome back for earlier records that no lane is coming to. A running timer is coming."""
        while (first := self._first_in_order()) and first[0] < position and not self._next_timer():
            if (left := self._time_for(first[2], waiter)) != 0:
                return left
            heapq.heappop(self._order)
            expected = self._matcher.expected_lane(call := self._calls[first[2]])
            if first[2] not in self.active and call.began > expected.passed and not expected.is_above(waiter.lane):
                self._passed_over.setdefault(expected, []).append(first)
        return 0

    def _time_for(self, key: str, waiter: _Waiter) -> float | None:
        """How much longer `waiter` waits for the lane that should reach the record `key`. 0 if it is not coming."""
        if caller := self.active.get(key):
            return None if caller.state is State.WORKING else 0
        call, asker = self._calls[key], waiter.lane
        expected = self._matcher.expected_lane(call)
        if expected.place == THREADS:
            seconds = PATIENCE_SECONDS
        elif expected.state is State.WORKING and call.began > expected.passed:
            return None
        elif expected.state is not State.RUNNING or call.began <= expected.passed:
            return 0
        elif self._matcher.sleeps(expected):
            seconds = DEADLINE_SECONDS
        elif expected.may_be_locked_out_by(asker) or (not call.beside and self._is_past(expected, call, asker)):
            return 0
        else:
            seconds = PATIENCE_SECONDS if expected.children and not expected.timeouts else DEADLINE_SECONDS
        if expected in self._given_up_on or (left := self._time_left(waiter, seconds)) == 0:
            self._given_up_on.add(expected)
            self._overtaken.update([key] if call.ended and not call.withdrawn else [])
            return 0
        return _sooner(left, expected.sleeps_until - self._loop.time())

    def _is_past(self, expected: Lane, call: CallState, asker: Lane) -> bool:
        """Whether a lane waits for coroutines of its own that have gone further than this record."""
        below = (key for key, lane in self.active.items() if expected.is_above(lane)) if expected.children else ()
        return expected.is_above(asker) or any(self._attempt.call(key).began > call.began for key in below)

    def _revive(self, waiter: _Waiter) -> float | None:
        """Let a withdrawn call go ahead, once the node has had time to cancel it again and has not."""
        running = any(lane.state is State.RUNNING for lane in self._lanes.living) or waiter.lane.timeouts_around()
        if running and (left := self._time_left(waiter, PATIENCE_SECONDS)) != 0:
            return left
        if (left := self._time_for_others(waiter, lambda call: not call.aside)) != 0:
            return left
        self._release(waiter, State.WITHDRAWN)
        return 0

    def _time_for_others(self, waiter: _Waiter, matters: Callable[[CallState], object]) -> float | None:
        times = (self._time_for(key, waiter) for key in self._matcher.unused if matters(self._calls[key]))
        return next((left for left in times if left != 0), 0)

    def _suspend(self) -> float | None:
        """Suspend the task, unless a lane may still make a call. Fail it if it would wait under an asyncio timer."""
        parked = self._waiters[State.PARKED]
        first = next(iter(parked))
        # A wait whose answer has come, or whose time will, must be reached, or nothing would wake the task for it.
        left = self._time_for_others(first, lambda call: not call.has_outcome and (call.ended or call.is_timer))
        if left != 0:
            return left
        left = self._time_left(first, PATIENCE_SECONDS)
        if left and (soon := next(self._signs_of_work(self._loop.time() + left), None)):
            return _sooner(left, soon - self._loop.time())
        is_raced = any(lane.is_a_sleep for lane in self._lanes.living)
        for waiter in () if self.in_doubt else parked:  # a person's answer will bring the task back
            if not waiter.outlasts_timeouts and (is_raced or waiter.lane.timeouts_around()):
                self._attempt.fail_soon(_endless_timeout(waiter.key))
                return None
        self._attempt.mark_suspended(min((waiter.until for waiter in parked if waiter.until is not None), default=None))
        return None

    def _signs_of_work(self, limit: float) -> Iterator[float]:
        """For each lane that may make another call before `limit`, when to look at it again."""
        main, clock = self._lanes.main, self._attempt.process.clock
        for waiter in self._waiters[State.PARKED]:
            for timeout in () if waiter.outlasts_timeouts else waiter.lane.timeouts_around():
                ends_soon = waiter.until is not None and waiter.until - clock() < PATIENCE_SECONDS
                # One that is further up may surround other work than this call.
                if timeout.when() <= limit or ends_soon or timeout not in waiter.lane.timeouts:
                    yield limit
        for lane in self._lanes.living:
            if lane.state is not State.RUNNING or lane.place == THREADS:
                continue
            if self._matcher.sleeps(lane):
                is_wanted = main.state is not State.PARKED or lane.is_a_sleep
                yield from [lane.sleeps_until] if lane.sleeps_until <= limit and is_wanted else ()
            elif not lane.children and main.state is not State.PARKED:  # one with children is taken to wait for them
                yield limit


async def _let_cancellation_reach(lane: Lane) -> None:
    for _ in range(4 * lane.depth + 2):
        await asyncio.sleep(0)


def _turn_of(call: CallState) -> int:
    return call.withdrawn or call.turn or call.ended


def _most_runnable(lanes: Iterable[Lane]) -> Lane | None:
    """One of these lanes that can still make progress. Failing that, a stuck one, preferably not a matching one."""
    stuck = None
    for lane in lanes:
        if lane.place == THREADS or lane.state in (State.RUNNING, State.WORKING, State.HELD):
            return lane
        stuck = lane if stuck is None or lane.state is not State.MATCHING else stuck
    return stuck


def _sooner(left: float | None, seconds: float) -> float | None:
    """Check again just after a lane's `asyncio.sleep` ends, since what it does next may not wake the pacer."""
    return left if seconds <= 0 else min(left or seconds, seconds) + 1e-4


def _endless_timeout(key: str) -> GraphError:
    what = key.partition("#")[0]
    what = what.split()[0] if what.startswith("ctx.") else f"step {what!r}"
    return GraphError(
        f"The run has to wait in {what}, under an asyncio timeout or beside an asyncio.sleep. A run that waits is not "
        "in memory, so that timer would never fire. Give ctx.ask, ctx.approve or ctx.wait_for a timeout= instead, or "
        "race the call against ctx.sleep."
    )
