"""One step, from finding its record to having its outcome."""

import asyncio
import functools
import inspect
import random
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

from msgspec import UNSET

from perdure_checkpoint.codec import Codec, Json, encode_any, hints_of
from perdure_checkpoint.errors import InvalidInput, NotStorable, PerdureError, StorageError
from perdure_checkpoint.system import Job, bound, call_soon, running_loop

from ...current import INSIDE_STEP
from ...definition import Undo, covers, is_async, lost_reply, names, retry_at, unwrapped
from ...errors import GraphError, LimitExceeded, OutcomeUnknown, ReplayMismatch, Suspended, check_name, summary
from ...introspection import label_of
from ...progress import REPORTED, records
from ...redaction import kept_for_undo
from ...runs import Outcome, schema_of
from ..active_call import ActiveCall
from ..attempt import Attempt
from ..exceptions import describe, rebuild, reported, with_members
from ..failures import ShownStep, call_anew
from ..from_thread import Runner
from ..host import LateReport
from ..matching import Function, Lane, Likeness, digest
from ..mismatches import require_new, require_same_or_new
from ..questions import open_question, refuse_ignored_edit, typed
from ..retries import forget_lost_changes, note_unsettled, require_own_result
from ..step_info import StepInfo
from .changes import LOST, Changes, changes_for
from .options import Options
from .recovery import ask_recover
from .retrying import Retrying

_OPAQUE = (b"?", b'"?"')  # how a part of `deps` is serialized, and an object that cannot be stored
_TRAITS = "traits"  # the captured variable under which those of a `Naming` are stored


async def call_step(
    attempt: Attempt, name: str, fn: Any, args: tuple[Any, ...], options: Options, runner: Runner | None = None
) -> Any:
    with ActiveCall(attempt, outlasts_timeouts=options.outlasts_timeouts) as active:
        return await attempt.process.make_step(active, name, fn, args, options, runner).run()


class Step:
    def __init__(
        self, active: ActiveCall, name: str, fn: Any, args: tuple[Any, ...], options: Options, runner: Runner | None
    ) -> None:
        self._active = active
        self._attempt = attempt = active.attempt
        if not callable(fn):
            if inspect.iscoroutine(fn):
                fn.close()
            attempt.fail(GraphError("A step takes a name, a function and its arguments: ctx.step('pay', pay, order)."))
        check_name("A step's name", name, GraphError)
        self._name, self._fn, self._args, self._options = name, fn, args, options
        self._process = attempt.process
        # A plain node's steps run on its own thread, where its connections work, unless a timeout may abandon them.
        self._runner = runner if runner and options.timeout is None else self._process.threads.run
        self._returns = options.returns if options.returns is not None else _return_type(fn)
        self._codec: Codec = attempt.host.codec.knowing(self._returns)
        self._objects: dict[str, Any] = {}  # the arguments that hold objects which a fingerprint cannot cover
        self._raised: Exception | None = None
        self._unknown_because: Exception | None = None  # why the try that has just ended left no outcome
        self._post_error: Exception | None = None  # why its `Begin` record could not be stored
        self._try_number = 0
        self._identity: str | None = None  # its idempotency key, if it is being made anew
        self._outcome_fields: dict[str, Any] = {}  # extra fields for the record of its outcome
        self._has_begun = self._has_ended = False  # its function, in this attempt
        self._retrying: Retrying | None = None
        self._changes: Changes | None = None
        self._work: asyncio.Task[Any] | None = None  # its latest try
        self._try: tuple[StepInfo, bool]  # what that try knows, and whether it began with a record
        self._follows_doubt = False  # an earlier try of this idempotent step may have taken effect
        self._shown = ShownStep(attempt, name, fn, args)
        self.key = ""

    async def run(self) -> Any:
        attempt, active, options = self._attempt, self._active, self._options
        self.key = self._shown.key = key = await self._find()
        self._changes = changes_for(attempt, self._fn, self._arguments) if options.is_users else None
        if options.undo:
            attempt.host.undoing.remember(attempt.id_for(key), options.undo)
        if options.undoes:
            if key not in attempt.task.calls:
                attempt.origin(key).update({"subject": options.undoes.identity, "order": attempt.host.next_order()})
        elif not options.harmless:
            if (
                attempt.edits
                and key not in attempt.task.calls
                and refuse_ignored_edit(attempt, self._shown.arguments())
            ):
                attempt.has_new_mail = True
                attempt.suspend()
            if options.naming:
                if options.naming.traits:
                    attempt.origin(key)["captured"] = {_TRAITS: options.naming.traits}
                key, other = await require_same_or_new(active, key, options.naming)
                self.key = self._shown.key = key
            else:
                is_effect = not options.idempotent
                other = await require_new(active, key, is_effect=is_effect, did_not_happen=self._did_not_happen)
            if other:
                self._ask(f" It may be {other}.")
        call = await active.outcome(key, self._obtain, self._withdraw, self._note_unsettled)
        if self._changes:
            self._restore_changes(self._changes)
        if call.result:
            if call.successor or attempt.returned_early:
                require_own_result(active, key)
            what = f"result of step {self._name!r}"
            return attempt.replayed(self._codec, call.result[0], what, ", or name it in the step's returns=")
        if call.error.get("lost") and (call.keyed or options.recover or options.undo):
            self._note_unsettled()
        raise attempt.note_raised(key, self._rebuilt(call.error)) from self._raised

    async def _find(self) -> str:
        attempt, fn, options = self._attempt, self._fn, self._options
        preset = [*fn.args, *chain(*sorted(fn.keywords.items()))] if isinstance(fn, functools.partial) else []
        self._arguments = arguments = [*self._args, *preset]
        serialized = list(map(attempt.fingerprints.serialize, arguments))
        self._objects = {str(index): arguments[index] for index, each in enumerate(serialized) if b'"?"' in each}
        captured = function = None
        if not options.stable:
            captured = attempt.captures.capture(fn, self._objects)
            function = Function(label_of(fn), functools.partial(attempt.captures.also_calls, fn))
        elif options.naming and options.naming.compared:
            captured = {_TRAITS: options.naming.compared}
        return await self._active.find(
            self._name,
            digest(serialized),
            captured=captured,
            function=function,
            has_arguments=any(each not in _OPAQUE for each in serialized),
            call_id=options.call_id,
            undoes_nothing=options.undoes_nothing,
            may_retry=options.is_users,
            doubt=None if options.harmless else self._shown.doubt,
            arguments=self._shown.arguments,
        )

    async def _obtain(self) -> None:
        """Go on until the step has an outcome: wait for an answer, apply one, settle a doubt, or call the function."""
        attempt, key = self._attempt, self.key
        while not (call := attempt.call(key)).has_outcome or call.doubt or call.unstored or self._is_failed_undo():
            attempt.require_running()
            self._active.note_doubt(True)
            if call.question:
                await attempt.commit_before_effect()
                await self._active.park(key, lambda: attempt.call(key).question is None)
            elif (self._name in attempt.unsettled or call.successor) and await self._retries_earlier_call():
                continue
            elif call.unstored and not call.doubt:
                self._ask_for_result()
            elif call.answer and call.answer[0]["outcome"] != "retry":
                self._accept(call.answer[0])
                await attempt.commit()
            elif call.doubt:
                call_anew(attempt, key)
            elif not call.answer and self._is_failed_undo():
                self._ask(" The other undos wait for this one.")
            elif not call.answer and self._in_doubt() and not await self.settle():
                await attempt.commit()
            elif call.identity in attempt.host.progress.shared and not self._options.idempotent:
                # The source's call did not happen, so this one is the fork's own. Under that key both would undo it.
                call_anew(attempt, key)
                if self._options.undo:
                    attempt.host.undoing.remember(attempt.id_for(key), self._options.undo)
            elif await self._may_start():
                if catch_up := attempt.host.budget.pool.catch_up:
                    await catch_up()
                    attempt.require_running()
                if not (self._options.harmless or self._options.undoes or self._active.handling):
                    await self._require_shared_steps()
                    self._check_limits()
                self._has_begun = True
                await attempt.shielded(self._perform())
        self._active.note_doubt(False)

    def _restore_changes(self, changes: Changes) -> None:
        """A node that lacks one of them may take the work for undone, and ask for it again. So a person is asked."""
        stored = self._attempt.call(self.key).changes or []
        is_whole = (self._has_ended or LOST not in stored) if changes.are_live else changes.restore(stored, self._name)
        if is_whole:
            forget_lost_changes(self._active, self.key)
        else:
            note_unsettled(self._active, self.key, None, self._likeness(), self._active.lane)

    def _take_changes(self, *, has_ended: bool) -> Json:
        """For the record of an outcome. None if there is nothing to say."""
        call = self._attempt.call(self.key)
        found = self._changes and self._changes.take(has_ended=has_ended, was_given_up=bool(call.withdrawn))
        return found or ([] if call.changes else None)

    def _note_unsettled(self, timed_out: Lane | None = None) -> None:
        if self._options.is_users and (self._attempt.call(self.key).tries or self._options.idempotent):
            note_unsettled(self._active, self.key, self._work, self._likeness(), timed_out)

    def _likeness(self) -> Likeness:
        attempt = self._attempt
        arguments = ((each, attempt.fingerprints.of([each])) for each in self._arguments)
        return attempt.captures.likeness(self._fn, self._objects, arguments)

    async def _retries_earlier_call(self) -> bool:
        if not self._options.is_users:
            return False
        self._retrying = self._retrying or Retrying(self._active, self._likeness(), self._options, self._shown)
        return await self._retrying.go_on()

    def _is_failed_undo(self) -> bool:
        call = self._attempt.call(self.key)
        return bool(self._options.undoes and call.has_outcome and call.error and call.error["type"] != REPORTED)

    def _check_limits(self) -> None:
        """Checked at each step, so that a loop inside one node stops too. A clean-up is let through."""
        try:
            self._attempt.host.budget.check()
        except LimitExceeded as error:
            self._attempt.fail(error)

    async def _require_shared_steps(self) -> None:
        """A fork must not ship an order whose charge its source has refunded since."""
        attempt = self._attempt
        try:
            undone = await attempt.host.undoing.undone_by_source()
        except StorageError as error:
            attempt.give_up_run(error)
            attempt.suspend()
        attempt.require_running()
        if undone:
            attempt.fail(
                ReplayMismatch(
                    f"This fork builds on the step {undone[1]!r} of run {undone[0]}, which was undone later, so step "
                    f"{self._name!r} was not called. Cancel the fork, and fork a checkpoint from before {undone[1]!r}."
                )
            )

    def _withdraw(self, timeout: int) -> None:
        if self._has_begun or self.key in self._attempt.task.calls:
            self._active.withdraw(self.key, timeout)

    async def settle(self) -> bool:
        """Find out what became of a call in doubt. True if it did not happen; else record an outcome or ask."""
        attempt = self._attempt
        call = attempt.call(self.key)
        if call.lingering is not None and await self._process.is_alive(call.lingering):
            outcome, trouble = None, " It timed out and is still running."
        else:
            outcome, trouble = await self._recover(self.key)
        if not (call.open or call.fatal or (self._is_restored() and not call.has_outcome)):  # its late outcome came
            return False
        if outcome is None:
            self._ask(trouble)
        elif outcome.kind == "retry" and self._is_unknown_to_backup():
            self._ask(" Its recover function knows nothing of this key, but the original may have used another.")
        elif outcome.kind == "done":
            self._record_result(outcome.value)
        elif outcome.kind == "failed":
            attempt.record(self.key, records.Error(reported(outcome.value)))
        elif self._unknown_because:
            self._record_error(self._unknown_because, harmless=True)
        else:
            return True
        return False

    def _in_doubt(self) -> bool:
        """Whether an earlier try may have taken effect, so that the function must not simply be called again."""
        call = self._attempt.call(self.key)
        if self._options.idempotent:
            resend = self._options.resend
            is_lost = resend and call.open and call.keyed and (call.tries >= resend.attempts or call.lingering)
            return bool(is_lost) or self._is_unknown_to_backup()
        if self._is_restored():
            return True
        return call.open or (
            call.fatal and not call.repeatable and not covers(self._options.retry, self._rebuilt(call.error))
        )

    def _is_restored(self) -> bool:
        """Whether another run may have made this call: a backup's original, or a child that had begun this undo."""
        undoes = self._options.undoes
        return (self._attempt.host.is_restored or bool(undoes and undoes.undo_began)) and not self._has_begun

    def _is_unknown_to_backup(self) -> bool:
        """Whether the backup has no trace of this call. The original may then have made it under another key."""
        call = self._attempt.call(self.key)
        return self._is_restored() and not (call.tries or call.keyed or call.error or self._options.harmless)

    def _rebuilt(self, error: Json) -> Exception:
        seen = [type(each) for each in with_members(self._raised)] if self._raised else []
        return rebuild(self._codec, error, [*seen, *self._attempt.captures.classes_near(self._fn)])

    async def _may_start(self) -> bool:
        """Wait out a retry's delay, and an earlier try that is still running. False if that one settled the call."""
        attempt, call = self._attempt, self._attempt.call(self.key)
        self._active.note_doubt(False)
        until = call.until
        if self._unknown_because:
            until = retry_at(
                self._options.resend, self._unknown_because, call.tries, self._process.clock(), random.random()
            )
        if until is not None:
            await attempt.host.pause(until)
        if call.lingering:
            failures = call.failures
            await attempt.host.outlast(call.lingering)
            if call.result or call.failures != failures:
                return False
        attempt.require_running()
        return True

    async def _perform(self) -> None:
        """Make one try: commit the intent, call the function, and commit its outcome."""
        attempt, key, options, fn = self._attempt, self.key, self._options, self._fn
        self._work = asyncio.current_task()
        info, was_keyed = StepInfo(self._name, attempt, key), attempt.call(key).keyed
        info._is_looked_up = options.recover is not None
        # An earlier try gave out its key and has no outcome. An error now says nothing about that try.
        is_unsettled = was_keyed and not (attempt.call(key).error or attempt.call(key).answer)
        if wrap := self._process.wrap_step:
            fn = wrap(info, fn, options.idempotent)
        if not options.harmless:
            attempt.consume_signals()
        undoable = self._undo_fields()
        if undoable:
            attempt.undoable.add(key)
        if not options.idempotent:
            attempt.record(key, records.Call(**undoable))
            attempt.performing[key] = self.settle
            await attempt.commit()
        else:
            if undoable or options.undoes:  # either must be known to have begun
                call = attempt.call(key)
                self._follows_doubt = bool(call.undo and not (call.untaken or call.answer))
                attempt.record_before_effect(key, records.Begin(**undoable))
            elif not was_keyed and self._must_record_its_key():
                if self._name in self._process.key_readers:
                    attempt.record_before_effect(key, records.Begin())
                else:
                    begin = attempt.complete(key, records.Begin())
                    info._before_key_is_read = functools.partial(self._post_begin, begin)
            await attempt.commit_before_effect()
        if not attempt.host.is_surely_ours() and not await attempt.host.confirm_ownership():
            attempt.suspend()
        call = attempt.call(key)
        self._unknown_because, self._try_number, self._identity = (
            None,
            call.tries,
            call.identity or attempt.origin(key).get("identity"),
        )
        self._try = info, key in attempt.task.calls
        lingering, self._has_ended = call.lingering, False
        if self._changes:
            self._changes.watch()
        timer = None if options.timeout is None else asyncio.timeout(options.timeout)
        try:
            with attempt.host.observing(info, options.about) as report:
                async with timer or nullcontext():
                    try:
                        report(value := await self._invoke(fn, info))
                    finally:
                        info._before_key_is_read = None
                        self._note_outcome_fields(
                            was_keyed or info._key_was_read or attempt.call(key).lingering != lingering
                        )
        except Exception as error:
            timed_out = timer is not None and timer.expired()
            self._has_ended = not timed_out and not self._leaves_doubt(error)
            cause, is_lost = self._timeout() if timed_out else error, timed_out or self._leaves_doubt(error)
            if not options.idempotent and is_lost:
                self._unknown_because = cause
            elif options.resend and (is_unsettled or (is_lost and info._key_was_read)):
                self._unknown_because = cause
                attempt.record(key, records.Call(keyed=True))
            else:
                self._record_error(cause)
        except Suspended:
            if self._post_error:
                attempt.give_up_run(self._post_error)
                attempt.suspend()
            raise
        except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
            # The first two would stop the event loop and every run on it, and the last would pass for a cancellation.
            if isinstance(error, asyncio.CancelledError) and (me := asyncio.current_task()) and me.cancelling():
                raise
            attempt.fail(GraphError(f"Step {self._name!r} raised {summary(error)}. Raise an Exception instead."))
        else:
            self._has_ended = True
            self._record_result(value)
        attempt.performing.pop(key, None)
        attempt.undoable.discard(key)
        call = attempt.call(key)
        if self._keeps_its_key() and (call.result or call.error):
            outcome = (call.result[0], None, call.unstored or None) if call.result else (UNSET, call.error, None)
            # If this process has lost the run, the outcome still reaches the next owner as mail.
            attempt.host.if_next_commit_fails(lambda: self._post_late(*outcome))
        if call.result and options.leads_to_step and options.leads_to_step():
            attempt.commit_with_next_effect()
        elif not (options.last and call.result):  # or else the task's own commit will take it
            await attempt.commit()

    def _keeps_its_key(self) -> bool:
        """False if the next owner may give this key to another call, which must not get this one's late outcome."""
        info, had_record = self._try
        return bool(had_record or info._key_was_read or self._options.call_id or self._options.stable)

    def _must_record_its_key(self) -> bool:
        """A `call_id` gives the same key on every try. But after a failure, a try may go another way and miss it."""
        options, attempt = self._options, self._attempt
        may_be_missed = not options.call_id or attempt.has_read or attempt.given_up
        return bool(options.resend or (may_be_missed and not options.stable))

    def _leaves_doubt(self, error: Exception) -> bool:
        options = self._options
        if any(isinstance(member, OutcomeUnknown) for member in with_members(error)):
            return True
        # After a lost reply, a retry for any exception might take a second effect, of which the undo takes back one.
        is_retried = options.undo and covers(options.retry, error) and not names(options.retry, error)
        return bool(is_retried and lost_reply(error))

    def _undo_fields(self) -> dict[str, Any]:
        if (undo := self._options.undo) is None:
            return {}
        try:
            stored = self._kept_for_undo(undo)
        except NotStorable as error:
            self._attempt.fail(error)
        return {"undo": stored, "order": self._attempt.host.next_order(), "untaken": False}

    def _kept_for_undo(self, undo: Undo) -> Json:
        host, given = self._attempt.host, self._options.undo_arguments
        arguments = undo.arguments_from(self._fn, self._args) if given is None else undo.wanted_of(given)
        return kept_for_undo(undo, arguments, self._codec, host.deps, host.secrets)

    def _post_begin(self, begin: records.Begin) -> None:
        """An idempotent step is safe to repeat only under the same key, so a replay must know that it had one.

        This blocks until that is on disk. If it blocks the loop, steps of this name write it beforehand from now on.
        """
        attempt, key = self._attempt, self.key
        try:
            mail = attempt.host.mailbox.post(attempt.address(key), begin)
        except PerdureError as error:
            self._post_error = error
            raise Suspended from error
        if running_loop() is attempt.loop:
            self._process.key_readers.add(self._name)
            attempt.take_posted(key, mail)
        else:
            call_soon(attempt.loop, attempt.take_posted, key, mail)

    def _note_outcome_fields(self, keyed: bool) -> None:
        call, captured = self._attempt.call(self.key), None if self._options.stable else self._active.query.captured
        self._outcome_fields = {} if keyed == call.keyed else {"keyed": keyed}
        unchanged = captured and self._attempt.captures.capture(self._fn, self._objects, again=captured)
        if unchanged != captured:
            self._outcome_fields["captured"] = unchanged

    async def _invoke(self, fn: Any, info: StepInfo) -> Any:
        try:
            with bound(INSIDE_STEP, info):
                if is_async(fn):
                    return await fn(*self._args)
                work = self._runner(fn, *self._args)
                try:
                    value = await work
                except asyncio.CancelledError:
                    self._leave_behind([work], self._report_late)
                    raise
                return await value if inspect.isawaitable(value) else value
        except BaseException:
            if running := [job for job in info._threads if not job.is_over]:
                self._leave_behind(running, self._report_ended)
            raise

    def _leave_behind(self, threads: Sequence[Job[Any]], report: LateReport) -> None:
        """Threads that outlive this try may yet read its key."""
        self._attempt.record(self.key, records.Linger(self._process.abandon(threads, report), keyed=True))

    def _report_ended(self, _: asyncio.Future[Any]) -> asyncio.Future[None] | None:
        """What the step's thread returned is not the step's result. But `recover` can now tell what happened."""
        return self._post_late() if self._options.recover else None

    def _report_late(self, work: asyncio.Future[Any]) -> asyncio.Future[None] | None:
        error, self._has_ended = work.exception(), True
        if error is None and inspect.isawaitable(rest := work.result()):  # as from `lambda: pay()`, with `pay` async
            if inspect.iscoroutine(rest):
                rest.close()
            return self._report_ended(work)
        if self._attempt.host.stopping and not self._keeps_its_key():  # its `Linger` record may have been lost
            return None
        if error is None:
            try:
                return self._post_late(self._codec.encode(work.result()))
            except NotStorable as why:
                return None if self._options.idempotent else self._post_late(None, unstored=self._why_unstored(why))
        if not isinstance(error, Exception) or (not self._options.idempotent and self._leaves_doubt(error)):
            return None
        return self._post_late(error=self._describe(error))

    def _post_late(self, value: Json = UNSET, error: Json = None, unstored: str | None = None) -> asyncio.Future[None]:
        late = records.Late(self._try_number, self._identity, value, error, unstored=unstored)
        late.changes = self._take_changes(has_ended=True) if error or value is not UNSET else None
        return self._attempt.host.mailbox.post_late(self._attempt.address(self.key), late)

    def _record_result(self, value: Any) -> None:
        try:
            self._record_encoded(
                None if self._options.undoes else self._codec.encode(value, f"the result of {self._name!r}")
            )
        except NotStorable as error:
            if not self._options.idempotent:  # which is simply called again once it is mended
                self._record_encoded(None, unstored=self._why_unstored(error))
            self._attempt.fail(error)

    def _why_unstored(self, error: NotStorable) -> str:
        return str(self._attempt.host.secrets.scrubbed(str(error), self._attempt.task))

    def _record_encoded(self, value: Json, unstored: str | None = None) -> None:
        attempt, result = self._attempt, records.Result(value, unstored=unstored, **self._outcome_fields)
        result.changes = self._take_changes(has_ended=self._has_ended)
        if self._options.undo:
            result.undo = None if attempt.call(self.key).undo else self._undo_fields()["undo"]
            if result.changes and self._has_ended:  # its undo is given the arguments as it left them
                with suppress(NotStorable):
                    result.undo = self._kept_for_undo(self._options.undo)
            result.order = attempt.host.next_order()
        attempt.record(self.key, result)

    def _ask_for_result(self) -> None:
        """The step has returned, so it is in no doubt. But its node cannot go on without a value."""
        attempt, call, rejected = self._attempt, self._attempt.call(self.key), None
        returns = Any if self._returns is None else self._returns
        if call.answer:
            try:
                value = self._codec.encode(typed(self._codec, call.answer[0], returns), "the value")
                return attempt.record_before_effect(self.key, records.Result(value, unstored=""))
            except ValueError as error:
                rejected = str(error)
        prompt = (
            f"Step {self._name!r} has returned, and will not be called again. But its result was lost. {call.unstored} "
            "What should its node be given in place of that result?"
        )
        open_question(
            attempt, self.key, {"kind": "ask", "prompt": prompt, "schema": schema_of(returns) or {}}, rejected
        )

    def _record_error(self, error: Exception, *, harmless: bool = False) -> None:
        failures = self._attempt.call(self.key).failures + 1
        is_handed_on = isinstance(error, self._options.hands_on)
        retry = None if is_handed_on else self._options.retry
        until = retry_at(retry, error, failures, self._process.clock(), random.random())
        self._raised, self._unknown_because = error, None
        described = self._describe(error) | ({"repeatable": True} if harmless else {})
        record = records.Error(described, until=until, **self._outcome_fields)
        record.changes = self._take_changes(has_ended=True)
        if self._options.undo:
            is_named = names(self._options.retry, error) and not self._attempt.call(self.key).lingering
            # An idempotent step names a lost reply because it is safe to send again, and not because nothing happened.
            is_named = is_named and not (self._options.idempotent and lost_reply(error))
            record.untaken = harmless or is_handed_on or (is_named and not self._follows_doubt)
        self._attempt.record(self.key, record)

    def _describe(self, error: Exception) -> Json:
        repeatable = self._options.idempotent or covers(self._options.retry, error)
        described = describe(self._codec, error, self._attempt.task, self._attempt.host.secrets)
        return described | {"repeatable": repeatable} | ({"lost": True} if lost_reply(error) else {})

    def _timeout(self) -> TimeoutError:
        return TimeoutError(f"Step {self._name!r} took longer than its timeout of {self._options.timeout} seconds.")

    def _accept(self, answer: Json) -> None:
        if answer["outcome"] == "failed":
            self._attempt.record(self.key, records.Error(reported(self._codec.decode(answer["value"]))))
            return
        if answer["value"] is None and (recorded := self._attempt.call(self.key).result):  # it still stands
            self._attempt.record(self.key, records.Result(recorded[0]))
            return
        try:
            value = typed(self._codec, answer["value"], Any if self._returns is None else self._returns)
            self._record_encoded(self._codec.encode(value, "the value"))
        except ValueError as error:
            self._ask("", rejected=str(error))

    async def _recover(self, key: str) -> tuple[Outcome | None, str]:
        attempt = self._attempt
        about = self._options.recover, attempt.id_for(key), attempt.call(key).operation
        outcome, trouble = await ask_recover(attempt, self._name, key, *about)
        has_type = self._returns is not None and not self._options.untyped and schema_of(self._returns) is not None
        if outcome and outcome.kind == "done" and has_type:
            try:
                return Outcome.done(typed(self._codec, encode_any(outcome.value, "the value"), self._returns)), ""
            except InvalidInput as error:
                return None, f" Its recover function found {outcome.value!r:.60}, which is not of its type: {error}."
        return outcome, trouble

    async def _did_not_happen(self, key: str) -> bool:
        outcome, _ = await self._recover(key)
        return outcome is not None and outcome.kind == "retry"

    def _ask(self, trouble: str, rejected: str | None = None) -> None:
        attempt, call = self._attempt, self._attempt.call(self.key)
        began = call.tries or call.error or call.result or self._is_restored()
        event = "was cut short" if call.tries else "has no record"
        if self._is_restored() and not call.tries:
            event = "had not begun when the backup was made, but may have since"
            event = event if attempt.host.is_restored else "was begun by a child run that was then cancelled"
        if call.error:
            event = f"failed with {summary(self._rebuilt(call.error))}"
        if self._unknown_because and (self._options.timeout is None or type(self._unknown_because) is not TimeoutError):
            event = f"raised {summary(self._unknown_because)}"
        prompt = f"Step {self._name!r} {event.rstrip('.')}, and may have taken effect.{trouble} Did it?"
        if self._options.undoes and call.error and call.error["type"].endswith(".UndoMissing"):
            prompt = f"Step {self._options.undoes.name!r} was not undone: {call.error['message']} Has anyone undone it?"
        schema = (self._returns is not None and schema_of(self._returns)) or {}
        # No service has seen the key of a step that never began, so showing that key would mislead.
        body = self._shown.question(prompt, schema) | ({} if began else {"key": None})
        open_question(attempt, self.key, call.doubt or body, rejected)


def _return_type(fn: Any) -> Any:
    target = unwrapped(fn)
    if isinstance(target, type):
        return target
    annotation = getattr(target, "__annotations__", {}).get("return")
    return annotation if isinstance(annotation, type | None) else hints_of(target).get("return")
