"""Records what a step's function returned, raised and changed: at once, or by mail if it has outlived its try."""

import asyncio
import inspect
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import UNSET

from perdure_checkpoint.codec import Codec, Json
from perdure_checkpoint.errors import NotStorable
from perdure_checkpoint.system import Job

from ...definition import Undo, covers, lost_reply, names, retry_at
from ...errors import OutcomeUnknown
from ...progress import records
from ...redaction import kept_for_undo
from ..attempt import Attempt
from ..exceptions import describe, with_members
from ..host import LateReport
from ..step_info import StepInfo
from .changes import LOST, Changes
from .long_lived import note_made_here
from .options import Options


@dataclass(slots=True)
class Try:
    """One call of a step's function."""

    info: StepInfo | None = None
    number: int = 0
    identity: str | None = None  # its idempotency key, if the step is being made anew
    had_record: bool = False  # when it began
    follows_doubt: bool = False  # an earlier try of this idempotent step may have taken effect
    has_ended: bool = False  # the function has returned, or raised an error that leaves no doubt
    fields: dict[str, Any] = field(default_factory=dict)  # more of them, for the record of its outcome


class Outcomes:
    def __init__(
        self,
        attempt: Attempt,
        key: str,
        name: str,
        options: Options,
        codec: Codec,
        changes: Changes | None,
        undo_arguments: Callable[[Undo], Any],
    ) -> None:
        self._attempt, self._key, self._name, self._options = attempt, key, name, options
        self._codec, self._changes, self._undo_arguments = codec, changes, undo_arguments
        self.latest = Try()

    def begin(self, latest: Try) -> None:
        self.latest = latest
        if self._changes:
            self._changes.watch()

    def intent_to_undo(self) -> dict[str, Any]:
        """What the record of a try's beginning must say, if the step has an undo."""
        if (undo := self._options.undo) is None:
            return {}
        try:
            stored = self._kept_for_undo(undo)
        except NotStorable as error:
            self._attempt.fail(error)
        return {"undo": stored, "order": self._attempt.host.next_order(), "untaken": False}

    def leaves_doubt(self, error: Exception) -> bool:
        options = self._options
        if any(isinstance(member, OutcomeUnknown) for member in with_members(error)):
            return True
        # After a lost reply, a retry for any exception might take a second effect, of which the undo takes back one.
        is_retried = options.undo and covers(options.retry, error) and not names(options.retry, error)
        return bool(is_retried and lost_reply(error))

    def restore_changes(self) -> bool:
        """Call this as the step returns. False if the node's objects lack something that the step did to them."""
        if not self._changes:
            return True
        stored = self._attempt.call(self._key).changes or []
        if self._changes.are_live:
            return self.latest.has_ended or LOST not in stored
        return self._changes.restore(stored, self._name, self._attempt.id_for(self._key) if stored else "")

    def stale_names(self) -> list[str]:
        """Once `restore_changes` has failed: those of the variables, attributes and keys that the node may rely on."""
        return self._changes.stale(self._attempt.call(self._key).changes or []) if self._changes else []

    def with_nodes_objects(self, result: Any) -> Any:
        """In place of a copy, a result that has the node's own objects, unless those are no longer as recorded."""
        if not self._changes or self._changes.result is UNSET:
            return result
        with suppress(NotStorable):
            if [self._codec.encode(self._changes.result)] == self._attempt.call(self._key).result:
                return self._changes.result
        return result

    # In the journal.

    def record_result(self, value: Any) -> None:
        try:
            what = f"the result of {self._name!r}"
            self.record_encoded(None if self._options.undoes else self._codec.encode(value, what), returned=value)
        except NotStorable as error:
            if not self._options.idempotent:  # which is simply called again once it is mended
                self.record_encoded(None, unstored=self._why_unstored(error))
            self._attempt.fail(error)

    def record_encoded(self, value: Json, unstored: str | None = None, *, returned: Any = None) -> None:
        attempt, result = self._attempt, records.Result(value, unstored=unstored, **self.latest.fields)
        result.changes = self._take_changes(returned, has_ended=self.latest.has_ended)
        if undo := self._options.undo:
            result.undo = None if attempt.call(self._key).undo else self.intent_to_undo()["undo"]
            if result.changes and self.latest.has_ended:  # its undo is given the arguments as it left them
                with suppress(NotStorable):
                    result.undo = self._kept_for_undo(undo)
            result.order = attempt.host.next_order()
        attempt.record(self._key, result)

    def record_error(self, error: Exception, *, harmless: bool = False) -> None:
        attempt, options, call = self._attempt, self._options, self._attempt.call(self._key)
        is_handed_on = isinstance(error, options.hands_on)
        retry = None if is_handed_on else options.retry
        until = retry_at(retry, error, call.failures + 1, attempt.process.clock(), random.random())
        described = self._describe(error) | ({"repeatable": True} if harmless else {})
        record = records.Error(described, until=until, **self.latest.fields)
        record.changes = self._take_changes(has_ended=True)
        if options.undo:
            is_named = names(options.retry, error) and not call.lingering
            # An idempotent step names a lost reply because it is safe to send again, and not because nothing happened.
            is_named = is_named and not (options.idempotent and lost_reply(error))
            record.untaken = harmless or is_handed_on or (is_named and not self.latest.follows_doubt)
        attempt.record(self._key, record)

    # By mail.

    def post_if_commit_fails(self) -> None:
        """If this process has lost the run, the outcome still reaches the next owner."""
        call = self._attempt.call(self._key)
        if self._keeps_its_key() and (call.result or call.error):
            outcome = (call.result[0], None, call.unstored or None) if call.result else (UNSET, call.error, None)
            self._attempt.host.if_next_commit_fails(lambda: self._post_late(*outcome))

    def leave_function_behind(self, thread: Job[Any]) -> None:
        self._leave_behind([thread], self._report_late)

    def leave_threads_behind(self, threads: Sequence[Job[Any]]) -> None:
        """Those that the function started."""
        self._leave_behind(threads, self._report_ended)

    def _leave_behind(self, threads: Sequence[Job[Any]], report: LateReport) -> None:
        """Threads that outlive this try may yet read its key."""
        self._attempt.record(self._key, records.Linger(self._attempt.process.abandon(threads, report), keyed=True))

    def _keeps_its_key(self) -> bool:
        """False if the next owner may give this key to another call, which must not get this one's late outcome."""
        latest, options = self.latest, self._options
        return bool(
            latest.had_record or (latest.info and latest.info._key_was_read) or options.call_id or options.stable
        )

    def _report_ended(self, _: asyncio.Future[Any]) -> asyncio.Future[None] | None:
        """What the step's thread returned is not the step's result. But `recover` can now tell what happened."""
        return self._post_late() if self._options.recover else None

    def _report_late(self, work: asyncio.Future[Any]) -> asyncio.Future[None] | None:
        error = work.exception()
        self.latest.has_ended = error is None  # after an error, `recover` may yet give a result that it never came to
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
        if not isinstance(error, Exception) or (not self._options.idempotent and self.leaves_doubt(error)):
            return None
        return self._post_late(error=self._describe(error))

    def _post_late(self, value: Json = UNSET, error: Json = None, unstored: str | None = None) -> asyncio.Future[None]:
        late = records.Late(self.latest.number, self.latest.identity, value, error, unstored=unstored)
        late.changes = self._take_changes(has_ended=True) if error or value is not UNSET else None
        return self._attempt.host.mailbox.post_late(self._attempt.address(self._key), late)

    # Parts of records.

    def _take_changes(self, returned: Any = None, *, has_ended: bool) -> Json:
        """None if there is nothing to say."""
        call = self._attempt.call(self._key)
        found = self._changes and self._changes.take(
            has_ended=has_ended, was_given_up=bool(call.withdrawn), result=returned
        )
        if found and self._changes and self._changes.are_live:
            note_made_here(self._attempt.id_for(self._key))
        return found or ([] if call.changes else None)

    def _kept_for_undo(self, undo: Undo) -> Json:
        host = self._attempt.host
        return kept_for_undo(undo, self._undo_arguments(undo), self._codec, host.deps, host.secrets)

    def _why_unstored(self, error: NotStorable) -> str:
        return str(self._attempt.host.secrets.scrubbed(str(error), self._attempt.task))

    def _describe(self, error: Exception) -> Json:
        repeatable = self._options.idempotent or covers(self._options.retry, error)
        described = describe(self._codec, error, self._attempt.task, self._attempt.host.secrets)
        return described | {"repeatable": repeatable} | ({"lost": True} if lost_reply(error) else {})
