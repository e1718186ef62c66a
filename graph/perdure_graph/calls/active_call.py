"""One `ctx` call in progress: it finds the call's record, and returns its outcome in the recorded order."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count, dropwhile, filterfalse
from typing import Self

from perdure_checkpoint.codec import Json

from ..current import INSIDE_STEP
from ..errors import GraphError, ReplayMismatch, check_name
from ..progress import EMIT, SPEND, TIMER, UNDO, WAIT_FOR, CallState, is_step_or_child, name_in, records
from .attempt import Attempt, MadeCall
from .matching import Captured, Function, Lane, RecordQuery, State, named_stem


def needs_replay(key: str, call: CallState) -> bool:
    """Whether a record shows that the node came as far as this call, and would come to it again."""
    return not call.aside and not key.startswith((EMIT, SPEND, TIMER))


class ActiveCall:
    def __init__(self, attempt: Attempt, *, outlasts_timeouts: bool = False) -> None:
        """A call that `outlasts_timeouts` may wait for a person under an asyncio timeout, which is then put off."""
        if attempt.is_inside_step:
            name = INSIDE_STEP.get().name
            attempt.fail(GraphError(f"Step {name!r} used ctx, but a replay skips its body. Do that in the node."))
        if attempt.unawaited.error:
            attempt.fail(attempt.unawaited.error)
        attempt.require_running()
        self.attempt, self._outlasts_timeouts = attempt, outlasts_timeouts
        self.lane = lane = attempt.lanes.current()
        self.handling, self._passed_before = attempt.handling(lane), lane.passed
        self.query, self.lanes_before = RecordQuery(lane, ""), len(attempt.lanes.by_place)
        self.was_revived = False  # an earlier try gave this call up, and this one has not
        self._keys: list[str] = []
        self._locks: list[asyncio.Lock] = []

    @property
    def last_key(self) -> str:
        return self._keys[-1]

    def __enter__(self) -> Self:
        pacer, lane = self.attempt.pacer, self.lane
        lane.state, lane.sleeps_until, lane.timed_out = State.WORKING, 0.0, 0
        pacer.working += 1
        pacer.note_activity()
        return self

    def __exit__(self, *exception: object) -> None:
        pacer = self.attempt.pacer
        self.lane.state = State.RUNNING
        pacer.working -= 1
        pacer.in_doubt.pop(self, None)
        for key in self._keys:
            pacer.left(key)
            self.attempt.on_timeout.pop(key, None)
        for lock in self._locks:
            lock.release()
        if isinstance(exception[1], asyncio.CancelledError) and not any(map(self.attempt.task.calls.get, self._keys)):
            self.attempt.matcher.has_new_cancellations = True
        pacer.note_activity()
        if self.attempt.host.is_rehearsal and not isinstance(exception[1], asyncio.CancelledError | GeneratorExit):
            self._stop_after_last_record()

    def note_doubt(self, is_in_doubt: bool) -> None:
        """No asyncio timeout expires around a call in doubt. The node would take it for one that had no effect."""
        if is_in_doubt:
            self.attempt.pacer.in_doubt[self] = self.lane
        else:
            self.attempt.pacer.in_doubt.pop(self, None)

    def _stop_after_last_record(self) -> None:
        """The code that follows it has never run, and a check must not be the first to run it."""
        attempt = self.attempt
        if not any(needs_replay(key, attempt.call(key)) for key in attempt.matcher.unused) and not attempt.is_over:
            attempt.suspend()

    async def find(
        self,
        name: str,
        fingerprint: str,
        *,
        captured: Captured | None = None,
        function: Function | None = None,
        has_arguments: bool = True,
        call_id: str | None = None,
        undoes_nothing: bool = False,
        may_retry: bool = False,
        doubt: Callable[[str], Json] | None = None,
        arguments: Callable[[], Json] | None = None,
    ) -> str:
        """Return this call's key: that of its record if it was made before, or else a new one.

        One that `may_retry` does not share the record of a call with its id that the node has given up, or of
        a child that it has seen fail.
        """
        attempt, matcher = self.attempt, self.attempt.matcher
        self.query = query = RecordQuery(self.lane, f"{name}#{fingerprint}", captured, has_arguments, None, function)
        await attempt.pacer.await_recorded_timers(self.lane, before_any_call=True)
        if call_id is not None:
            key = await self._named(name, fingerprint, call_id, may_retry)
        else:
            found = matcher.own_record(query)
            if found and attempt.has_recorded_timers and (attempt.call(found).tries or attempt.call(found).child):
                await attempt.pacer.await_recorded_timers(self.lane, found=found)
                found = matcher.own_record(query)
            if not found and matcher.has_unused(query.stem):
                skipped = matcher.skip_record(query) if query.has_subject else None
                await attempt.pacer.let_others_match(self.lane, lambda: matcher.rivals(query))
                found = matcher.free_record(query, skipped)
            if not found:
                await attempt.pacer.await_recorded_timers(self.lane)
            key = found or matcher.new_key(query)
            if not found and not attempt.lanes.alone:
                await attempt.pacer.await_cancelled_twin(key)
        self.adopt(key)
        for lane in self.lane.lineage() if attempt.matcher.unused and key not in attempt.task.calls else ():
            lane.has_new_calls = True
        if self.handling and not undoes_nothing and is_step_or_child(key):
            attempt.origin(key)["cleanup"] = True
        attempt.calls_made.append(MadeCall(key, self.lane, self.handling, undoes_nothing, doubt, arguments))
        return key

    def adopt(self, key: str) -> None:
        """Claim a key for this call, so that no other call is matched with its record."""
        if self.attempt.matcher.take(key, self.lane):
            self.attempt.pacer.progressed()
        self.attempt.pacer.entered(self.lane, key)
        self._keys.append(key)

    async def _named(self, name: str, fingerprint: str, given_id: str, may_retry: bool) -> str:
        """The key of a call with a `call_id`. Calls with the same id take turns, and must have the same arguments."""
        attempt, matcher, unnamed = self.attempt, self.attempt.matcher, self.query
        check_name("A call_id", given_id, GraphError)
        stem = named_stem(name, attempt.fingerprints.of([given_id]))
        keys = (f"{stem}#{number}" for number in count(matcher.numbered_from + 1))
        if may_retry and (attempt.given_up or attempt.raised):
            keys = (key for key in keys if not self._was_given_up(key, fingerprint))
        is_told = may_retry and unnamed.has_arguments and not unnamed.captured
        self.query = RecordQuery(self.lane, stem, arguments=fingerprint, is_told_by_arguments=is_told)
        key = next(filterfalse(self.was_undone, keys))
        if key not in attempt.task.calls and key not in matcher.origins:
            # The call may have been recorded before the code gave it an id.
            if not self.lane.is_worker and (earlier := matcher.own_record(unnamed)):
                return earlier
            await attempt.pacer.await_recorded_timers(self.lane)
        if key not in attempt.task.calls and key not in matcher.origins:
            matcher.new_key(self.query)
        lock = attempt.named_calls.setdefault(key, asyncio.Lock())
        is_taken = lock.locked()  # by the same call in another coroutine, and waiting for that is not work
        attempt.pacer.working -= is_taken
        try:
            await lock.acquire()
        finally:
            attempt.pacer.working += is_taken
        self._locks.append(lock)
        call = attempt.call(key)
        recorded = call.arguments or attempt.origin(key).get("arguments")
        if recorded != fingerprint and call.fatal and call.repeatable and attempt.task.edited:
            attempt.record(key, records.Revive(arguments=fingerprint))
        elif recorded != fingerprint:
            attempt.fail(
                ReplayMismatch(
                    f"Node {attempt.node.name!r} of run {attempt.host.row.id} called {name!r} with the call_id "
                    f"{given_id!r:.80} and other arguments than before. Make the arguments the same on every try "
                    "(ctx.now() and ctx.uuid() are), or give each call its own call_id. Then resume."
                )
            )
        return key

    def _was_given_up(self, key: str, fingerprint: str) -> bool:
        attempt, call = self.attempt, self.attempt.call(key)
        has_failed = call.child and any(each.key == key for each in attempt.raised)
        return bool(has_failed or (key in attempt.given_up and call.withdrawn)) and call.arguments == fingerprint

    def was_undone(self, key: str) -> bool:
        """Whether the node has made this call and then called `ctx.undo`. Its id then names a new call."""
        if not ((call := self.attempt.call(key)).undo or call.child):
            return False
        since = dropwhile(lambda each: each.key != key, self.attempt.calls_made)
        return any(name_in(each.key) == UNDO for each in since)

    async def park(self, key: str, ready: Callable[[], object], until: float | None = None) -> None:
        pacer = self.attempt.pacer
        await pacer.park(
            self.lane, key, ready, until, outlasts_timeouts=self._outlasts_timeouts or self in pacer.in_doubt
        )

    async def outcome(
        self,
        key: str,
        obtain: Callable[[], Awaitable[None]],
        withdraw: Callable[[int], None] | None = None,
        note_unsettled: Callable[[Lane | None], None] | None = None,
    ) -> CallState:
        """Run `obtain` to get the outcome, then wait for its turn. If the node cancels the call, record that.

        `note_unsettled` is called if the call is withdrawn, or with the lane whose timeout may leave it running.
        """
        attempt, pacer = self.attempt, self.attempt.pacer
        if note_unsettled and self.lane.parent:
            attempt.on_timeout[key] = note_unsettled
        before = attempt.call(key)
        # An outcome from an earlier try has its place in the order. But format 1 gave signals to a race's losers too.
        is_format_1_wait = before.has_outcome and before.place is None and name_in(key) == WAIT_FOR
        was_known = before.has_outcome and not before.withdrawn and not is_format_1_wait
        try:
            if before.withdrawn:
                await pacer.await_withdrawal(self.lane, key)
                attempt.record_before_effect(key, records.Revive())
                self.was_revived = True
            await obtain()
            await pacer.take_turn(self.lane, key)
        except asyncio.CancelledError:
            attempt.given_up[key] = len(attempt.calls_made)
            by_node = not attempt.is_over and not (attempt.timer and attempt.timer.expired())
            # A crash may have come between the record of a timeout and that of the withdrawal which it caused.
            was_known &= not before.began < max(lane.expired_at for lane in self.lane.lineage()) < before.ended
            if by_node and not was_known and not attempt.call(key).withdrawn:
                (withdraw or partial(self.withdraw, key))(self._timeout_to_blame())
            elif by_node and was_known:
                # The earlier try got this outcome. So the record may be of a later, equal call, such as a retry.
                attempt.matcher.give_back(key)
                self.lane.passed = self._passed_before
            if note_unsettled:
                attempt.unsettled.get(name_in(key), {}).pop(key, None)
                if attempt.call(key).withdrawn:
                    note_unsettled(None)
            raise
        return attempt.call(key)

    def withdraw(self, key: str, timeout: int) -> None:
        self.attempt.record_before_effect(key, records.Withdraw(timeout))
        self.attempt.host.flush()

    def _timeout_to_blame(self) -> int:
        """The timeout that cancelled this call, or 0. Of the calls that one timeout cancels, the first notes it."""
        for lane in self.lane.lineage():
            if number := lane.timed_out:
                lane.timed_out = 0
                return number
        return 0
