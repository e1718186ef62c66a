"""How a step takes over the earlier call that it is a retry of. `retries` finds that call."""

from ...progress import REPORTED, name_in, records
from ..active_call import ActiveCall
from ..failures import ShownStep
from ..matching import Likeness
from ..questions import open_question
from ..retries import cleanup_since, outlast, retried_by, retry_after
from .options import Options


class Retrying:
    def __init__(self, active: ActiveCall, likeness: Likeness, options: Options, shown: ShownStep) -> None:
        self._active, self._attempt, self._key = active, active.attempt, shown.key
        self._likeness, self._options, self._shown = likeness, options, shown

    async def go_on(self) -> bool:
        """Take over the earlier call, or wait for it, or ask about it. False if there is none."""
        attempt, options, call = self._attempt, self._options, self._attempt.call(self._key)
        if not call.has_outcome and (holder := attempt.task.holder_of(self._key)) != self._key:
            await self._take_over(holder)  # the node wants this call after all, and not its retry
            return True
        is_new = not (call.tries or call.keyed or call.identity or call.result or call.error)
        if not (is_new and (found := retried_by(self._active, self._key, self._likeness))):
            return False
        earlier, is_sure = found
        cleanup = None if options.call_id else cleanup_since(self._active, earlier)
        if options.idempotent and not options.undo:
            is_plain = is_sure and not cleanup
            if not (attempt.call(earlier.key).keyed or options.call_id or (is_plain and earlier.is_at_work)):
                return False
            if is_plain:  # it is safe to send again at once, under the same key
                self._record(earlier.key)
                return True
        if not (is_sure or call.answer):
            self._ask_whether_retry(earlier.key, was_replayed=earlier.work is None)
        elif call.answer and call.answer[0]["outcome"] != "done":
            return False
        elif earlier.is_at_work:
            self._active.note_doubt(False)
            await outlast(self._active, self._key, earlier)
        elif earlier.key in attempt.pacer.active and not attempt.call(earlier.key).has_outcome:
            return False  # that call is settling its own doubt
        else:
            await self._take_over(earlier.key, None if call.answer else cleanup)
        return True

    def _ask_whether_retry(self, of: str, *, was_replayed: bool) -> None:
        earlier = self._attempt.call(of)
        lacks = "changes to its objects" if earlier.changes and not earlier.withdrawn else "result"
        which = f"whose {lacks} its node did not get"
        if was_replayed and earlier.result and not (earlier.changes or earlier.withdrawn):
            which = "which noted its work in a module's or a class's variable, in another process"
        prompt = (
            f"This call of step {name_in(self._key)!r} may be a retry of an earlier one, {which}. "
            "Is it done by that call? If so, it gets that call's outcome. If not, it is made as a new effect."
        )
        open_question(self._attempt, self._key, self._shown.question(prompt, {}) | {"key": self._attempt.id_for(of)})

    async def _take_over(self, of: str, cleanup: str | None = None) -> None:
        """Go on with the outcome of the call `of`, or with its doubt. `cleanup` may have taken its effect back."""
        attempt, options, key, earlier = self._attempt, self._options, self._key, self._attempt.call(of)
        error, doubt = earlier.error, earlier.doubt
        is_unsettled = bool(error and not earlier.repeatable and error["type"] != REPORTED)
        is_refusal = is_unsettled and earlier.withdrawn and not (error.get("lost") or earlier.fatal)
        # A node that has seen the error asks for another try, as `Retry` does.
        must_check = earlier.withdrawn or earlier.fatal or options.recover or options.undo
        self._record(of, is_in_doubt=bool(earlier.open or (is_unsettled and not is_refusal and must_check)))
        if earlier.result:
            attempt.record(key, records.Result(earlier.result[0], unstored=earlier.unstored or None))
        if is_refusal:
            attempt.record(key, records.Error(error))
        elif cleanup or doubt:
            prompt = cleanup and retry_after(f"Step {name_in(key)!r}", cleanup)
            attempt.record(key, records.Doubt(self._shown.question(prompt, {}) if prompt else doubt))
            open_question(attempt, key, attempt.call(key).doubt)
        await attempt.commit()

    def _record(self, of: str, *, is_in_doubt: bool = False) -> None:
        attempt = self._attempt
        attempt.record_before_effect(self._key, records.TakeOver(of, is_in_doubt, identity=attempt.id_for(of)))
        if self._options.undo:
            attempt.host.undoing.remember(attempt.id_for(of), self._options.undo)
