"""One step, from finding its record to having its outcome."""

import asyncio
import functools
import inspect
import random
from contextlib import nullcontext
from itertools import chain
from typing import Any

from perdure_checkpoint.codec import Codec, Json, can_take_apart, encode_any, hints_of
from perdure_checkpoint.errors import InvalidInput, PerdureError, StorageError
from perdure_checkpoint.system import bound, call_soon, running_loop

from ...current import INSIDE_STEP
from ...definition import Undo, covers, is_async, retry_at, unwrapped
from ...errors import GraphError, LimitExceeded, ReplayMismatch, Suspended, check_name, summary
from ...introspection import label_of
from ...progress import REPORTED, records
from ...runs import Outcome, schema_of
from ..active_call import ActiveCall
from ..attempt import Attempt
from ..exceptions import rebuild, reported, with_members
from ..failures import ShownStep, call_anew
from ..from_thread import Runner
from ..matching import Function, Lane, Likeness, digest
from ..mismatches import require_leave_to_go_on, require_new, require_same_or_new
from ..questions import open_question, refuse_ignored_edit, typed
from ..retries import forget_lost_changes, note_unsettled, require_own_result
from ..step_info import StepInfo
from .changes import changes_for
from .long_lived import LongLivedWrites, writes_by
from .options import Options
from .outcomes import Outcomes, Try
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
        for each in args if self._returns is None else ():  # it may return what it is given
            self._codec = self._codec.knowing(type(each)) if can_take_apart(type(each)) else self._codec
        self._objects: dict[str, Any] = {}  # the arguments that hold objects which a fingerprint cannot cover
        self._raised: Exception | None = None
        self._unknown_because: Exception | None = None  # why the try that has just ended left no outcome
        self._post_error: Exception | None = None  # why its `Begin` record could not be stored
        self._has_begun = False
        self._retrying: Retrying | None = None
        self._outcomes: Outcomes  # once its key is settled
        self._writes: LongLivedWrites | None = None
        self._work: asyncio.Task[Any] | None = None  # its latest try
        self._shown = ShownStep(attempt, name, fn, args)
        self.key = ""

    async def run(self) -> Any:
        attempt, active, options = self._attempt, self._active, self._options
        self.key = self._shown.key = key = await self._find()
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
        changes = changes_for(attempt, self._fn, self._arguments) if options.is_users else None
        self._writes = writes_by(attempt, key, self._fn, self._args) if options.is_users else None
        undo_arguments = functools.partial(_undo_arguments, self._fn, self._args, options)
        self._outcomes = Outcomes(attempt, key, self._name, options, self._codec, changes, undo_arguments)
        call = await active.outcome(key, self._obtain, self._withdraw, self._note_unsettled)
        if not self._outcomes.restore_changes():  # the node may take the work for undone, and ask for it again
            note_unsettled(active, key, None, self._likeness(), active.lane)
            await require_leave_to_go_on(active, self._name, self._outcomes.stale_names())
        elif self._writes and call.result and self._writes.are_missed():
            note_unsettled(active, key, None, self._likeness(), active.lane)
        elif (changes or self._writes) and attempt.unsettled:
            forget_lost_changes(active, key)
        if call.result:
            if call.successor or attempt.returned_early:
                require_own_result(active, key)
            what = f"result of step {self._name!r}"
            result = attempt.replayed(self._codec, call.result[0], what, ", or name it in the step's returns=")
            return self._outcomes.with_nodes_objects(result)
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
            self._outcomes.record_result(outcome.value)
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
        self._work, outcomes = asyncio.current_task(), self._outcomes
        info, was_keyed = StepInfo(self._name, attempt, key), attempt.call(key).keyed
        info._is_looked_up = options.recover is not None
        # An earlier try gave out its key and has no outcome. An error now says nothing about that try.
        is_unsettled = was_keyed and not (attempt.call(key).error or attempt.call(key).answer)
        if wrap := self._process.wrap_step:
            fn = wrap(info, fn, options.idempotent)
        if not options.harmless:
            attempt.consume_signals()
        undoable, follows_doubt = outcomes.intent_to_undo(), False
        if undoable:
            attempt.undoable.add(key)
        if not options.idempotent:
            attempt.record(key, records.Call(**undoable))
            attempt.performing[key] = self.settle
            await attempt.commit()
        else:
            if undoable or options.undoes:  # either must be known to have begun
                call = attempt.call(key)
                follows_doubt = bool(call.undo and not (call.untaken or call.answer))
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
        identity, lingering = call.identity or attempt.origin(key).get("identity"), call.lingering
        outcomes.begin(this_try := Try(info, call.tries, identity, key in attempt.task.calls, follows_doubt))
        if self._writes:
            self._writes.note_made()
        self._unknown_because = None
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
            cause, is_lost = self._timeout() if timed_out else error, timed_out or outcomes.leaves_doubt(error)
            this_try.has_ended = not is_lost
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
            this_try.has_ended = True
            self._outcomes.record_result(value)
        attempt.performing.pop(key, None)
        attempt.undoable.discard(key)
        outcomes.post_if_commit_fails()
        call = attempt.call(key)
        if call.result and options.leads_to_step and options.leads_to_step():
            attempt.commit_with_next_effect()
        elif not (options.last and call.result):  # or else the task's own commit will take it
            await attempt.commit()

    def _must_record_its_key(self) -> bool:
        """A `call_id` gives the same key on every try. But after a failure, a try may go another way and miss it."""
        options, attempt = self._options, self._attempt
        may_be_missed = not options.call_id or attempt.has_read or attempt.given_up
        return bool(options.resend or (may_be_missed and not options.stable))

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
        fields = self._outcomes.latest.fields
        fields |= {} if keyed == call.keyed else {"keyed": keyed}
        unchanged = captured and self._attempt.captures.capture(self._fn, self._objects, again=captured)
        if unchanged != captured:
            fields["captured"] = unchanged

    async def _invoke(self, fn: Any, info: StepInfo) -> Any:
        try:
            with bound(INSIDE_STEP, info):
                if is_async(fn):
                    return await fn(*self._args)
                work = self._runner(fn, *self._args)
                try:
                    value = await work
                except asyncio.CancelledError:
                    self._outcomes.leave_function_behind(work)
                    raise
                return await value if inspect.isawaitable(value) else value
        except BaseException:
            if running := [job for job in info._threads if not job.is_over]:
                self._outcomes.leave_threads_behind(running)
            raise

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
        self._raised, self._unknown_because = error, None
        self._outcomes.record_error(error, harmless=harmless)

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
            self._outcomes.record_encoded(self._codec.encode(value, "the value"))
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


def _undo_arguments(fn: Any, args: tuple[Any, ...], options: Options, undo: Undo) -> Any:
    given = options.undo_arguments
    return undo.arguments_from(fn, args) if given is None else undo.wanted_of(given)


def _return_type(fn: Any) -> Any:
    target = unwrapped(fn)
    if isinstance(target, type):
        return target
    annotation = getattr(target, "__annotations__", {}).get("return")
    return annotation if isinstance(annotation, type | None) else hints_of(target).get("return")
