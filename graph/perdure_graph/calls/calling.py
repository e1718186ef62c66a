"""One `ctx` call in progress: it finds the call's record, and hands over its outcome when its turn has come."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self

from perdure_checkpoint.codec import Json

from ..current import INSIDE_STEP
from ..errors import GraphError, ReplayMismatch, check_name
from ..progress import CallState, is_step_or_child, records
from .attempt import Attempt, Made
from .matching import Captured, Function, State, Wanted, named_stem


class Calling:
    def __init__(self, attempt: Attempt) -> None:
        if attempt.is_inside_step:
            name = INSIDE_STEP.get().name
            attempt.fail(GraphError(f"Step {name!r} used ctx, but a replay skips its body. Do that in the node."))
        if attempt.unawaited.error:
            attempt.fail(attempt.unawaited.error)
        attempt.require_running()
        self.attempt = attempt
        self.lane = lane = attempt.lanes.current()
        self.handling = attempt.handling(lane)
        self.wanted = Wanted(lane, "")
        self._keys: list[str] = []
        self._lock: asyncio.Lock | None = None

    def __enter__(self) -> Self:
        pacer, lane = self.attempt.pacer, self.lane
        lane.state, lane.sleeps_until, lane.timed_out = State.WORKING, 0.0, 0
        pacer.working += 1
        pacer.stir()
        return self

    def __exit__(self, *exception: object) -> None:
        pacer = self.attempt.pacer
        self.lane.state = State.RUNNING
        pacer.working -= 1
        for key in self._keys:
            pacer.left(key)
        if self._lock:
            self._lock.release()
        pacer.stir()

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
        doubt: Callable[[str], Json] | None = None,
    ) -> str:
        """The key of this call, which has a record if the call was made before."""
        attempt, matcher = self.attempt, self.attempt.matcher
        self.wanted = wanted = Wanted(self.lane, f"{name}#{fingerprint}", captured, has_arguments, None, function)
        if call_id is not None:
            key = await self._named(name, fingerprint, call_id)
        else:
            found = matcher.own(wanted)
            if not found and matcher.has_unused(wanted.stem):
                if wanted.has_subject:
                    matcher.passed_over(wanted)
                await attempt.pacer.let_others_match(self.lane, lambda: matcher.rivals(wanted))
                found = matcher.free(wanted)
            if not found:
                await attempt.pacer.await_recorded_timers(self.lane)
            key = found or matcher.new(wanted)
        self.adopt(key)
        if self.handling and not undoes_nothing and is_step_or_child(key):
            attempt.origin(key)["cleanup"] = True
        attempt.made.append(Made(key, self.lane, self.handling, undoes_nothing, doubt))
        return key

    def adopt(self, key: str) -> None:
        """Make a key this call's."""
        if self.attempt.matcher.take(key, self.lane):
            self.attempt.pacer.progressed()
        self.attempt.pacer.entered(self.lane, key)
        self._keys.append(key)

    async def _named(self, name: str, fingerprint: str, given_id: str) -> str:
        attempt, matcher, unnamed = self.attempt, self.attempt.matcher, self.wanted
        check_name("A call_id", given_id, GraphError)
        stem = named_stem(name, attempt.fingerprints.of([given_id]))
        self.wanted, key = Wanted(self.lane, stem, arguments=fingerprint), f"{stem}#1"
        if key not in attempt.task.calls and key not in matcher.given:
            # The call may have been recorded before the code gave it an id.
            if not self.lane.is_worker and (earlier := matcher.own(unnamed)):
                return earlier
            matcher.new(self.wanted)
        lock = attempt.named_calls.setdefault(key, asyncio.Lock())
        if lock.locked():  # by the same call, from another coroutine
            attempt.pacer.working -= 1
            try:
                await lock.acquire()
            finally:
                attempt.pacer.working += 1
        else:
            await lock.acquire()
        self._lock, call = lock, attempt.call(key)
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

    async def park(self, key: str, ready: Callable[[], object], until: float | None = None) -> None:
        await self.attempt.pacer.park(self.lane, key, ready, until)

    async def outcome(
        self, key: str, obtain: Callable[[], Awaitable[None]], withdraw: Callable[[int], None] | None = None
    ) -> CallState:
        """Have `obtain` bring about the call's outcome, then wait for its turn. If the node gives up, record that."""
        attempt, pacer = self.attempt, self.attempt.pacer
        before = attempt.call(key)
        # An outcome from an earlier try has its place in the order. But format 1 gave signals to a race's losers too.
        was_known = (
            before.has_outcome
            and not before.withdrawn
            and not (before.place is None and key.startswith("ctx.wait_for#"))
        )
        try:
            if attempt.call(key).withdrawn:
                await pacer.await_withdrawal(self.lane, key)
                attempt.decide(key, records.Revive())
            await obtain()
            await pacer.take_turn(self.lane, key)
        except asyncio.CancelledError:
            attempt.given_up[key] = len(attempt.made)
            is_nodes_doing = not attempt.is_over and not (attempt.timer and attempt.timer.expired())
            if is_nodes_doing and not was_known and not attempt.call(key).withdrawn:
                (withdraw or partial(self.withdraw, key))(self._timeout_to_blame())
            raise
        return attempt.call(key)

    def withdraw(self, key: str, timeout: int) -> None:
        self.attempt.decide(key, records.Withdraw(timeout))
        self.attempt.host.flush()

    def _timeout_to_blame(self) -> int:
        """The timeout that cancelled this call, or 0. Of the calls that one timeout cancels, the first notes it."""
        for lane in self.lane.lineage():
            if number := lane.timed_out:
                lane.timed_out = 0
                return number
        return 0
