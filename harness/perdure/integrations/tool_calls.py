"""Makes the tool calls of one run of an agent: it looks for a repeat, gets any approval, and records a step."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from perdure_checkpoint.errors import NotStorable
from perdure_checkpoint.system import bound
from perdure_graph.calls import StepInfo
from perdure_graph.current import INSIDE_STEP
from perdure_graph.errors import GraphError, LimitExceeded, OutcomeUnknown, ReplayMismatch, StepFailed, summary

from ..agents import (
    CallingNode,
    Message,
    ToolUse,
    as_text,
    for_model,
    plain,
    step_is_repeated,
    tool_step,
    without_secrets,
)
from .approvals import Approval
from .bodies import INSIDE, ToolBody, delegating, guarded
from .calls import Call, Result, values_of
from .crossing import Back
from .differences import differences
from .objects import ToolChanges
from .records import AWAITED, RunRecords, giving
from .replies import log_message
from .settings import OWN_RESULT, ToolSettings
from .trails import FailedRuns, PastCall, Place

NOT_FOR_A_MODEL = (GraphError, LimitExceeded, NotStorable, ReplayMismatch)  # they are to fail the run

_COMPARED = "call compared"  # the name of the step that records a `_Repeat`
_CHANGED = "failed call's changes"  # likewise for what a call changed before it raised
_LOST = "lost reply"  # in the memory of a step that is no tool's: why its outcome is unknown
_AND_OTHERS = "Allowing it also allows later calls whose arguments differ from the earlier one's in the same way."
_DOUBTED = "An earlier run of this agent seems to have had the same job. It may have made this call, or still make it."
_NOT_MADE = Result("The call was not allowed, and the tool did not run.", is_error=True)

_Body = Callable[[], Awaitable[Result]]


class _Repeat(NamedTuple):
    """A call of a failed run that a new call repeats, or may repeat."""

    call_id: str
    edited: Mapping[str, Any] | None
    doubt: str | None  # what to tell a person, unless it is surely the same call


class ToolCaller:
    def __init__(self, node: CallingNode, records: RunRecords, tools: ToolSettings) -> None:
        self._node, self._ctx, self._records, self.tools = node, node.ctx, records, tools
        self._failed, self._around = FailedRuns(node), INSIDE.get()

    async def call(self, call: Call, invoke: Callable[..., Any], back: Back) -> Result:
        await self._records.ensure_started()
        options, trail = self.tools.of(call.name), self._records.trail
        options = {**options, "step": False} if call.runs_an_agent else options
        is_step = options.get("step", True)
        place, call_id = self._records.next_step_of(call) if is_step else self._records.next_call(call.id)

        def body(edited: Mapping[str, Any] | None) -> _Body:
            return functools.partial(back, functools.partial(invoke, edited))

        if place in trail.results:
            result = trail.results[place]
            if record := trail.changes.get(place):
                changes, first_id = self._records.changes_of(call), trail.calls[place].call_id
                await self._repeat_changes(changes, record, call, first_id, body(result.edited), result)
            return result
        try:
            result = await (self._as_step if is_step else self._delegated)(call, place, call_id, body, options)
        except Exception as error:
            trail.errors[place] = Result(without_secrets(self._ctx, summary(error)), is_error=True)
            raise
        trail.add_result(place, result)
        return result

    async def approve(self, call: Call) -> Mapping[str, Any] | Result:
        await self._records.ensure_started()
        place, call_id = self._records.next_call(f"approval of {call.id}")
        if self._records.is_on_record(call.name, call.id) and not self._node.has_approval(call_id):
            return call.arguments  # it needed none when it was made
        approval = Approval(self._node, self._records, call, call_id, self.tools.of(call.name))
        decision = await approval.decision(place, has_begun=self._records.is_on_record(call.name, call.id))
        return self._told(call, decision) if isinstance(decision, Result) else decision

    async def _delegated(
        self, call: Call, place: Place, call_id: str, body: Callable[[Any], _Body], options: Mapping[str, Any]
    ) -> Result:
        approval = Approval(self._node, self._records, call, call_id, options)
        if isinstance(edited := await approval.if_needed(place, options.get("approval")), Result):
            return self._told(call, edited)
        await self._node.commit_before_effect()  # its body is no step, and acts on the model's reply
        result = await delegating(call, body(edited), self._body_with(options))
        return self._told(call, replace(result, edited=edited))

    async def _as_step(
        self, call: Call, place: Place, call_id: str, body: Callable[[Any], _Body], options: Mapping[str, Any]
    ) -> Result:
        records, rule = self._records, options.get("approval")
        if records.was_passed_over(call, place, call_id):
            if records.has_next_reply():
                return self._told(call, _NOT_MADE)  # and the recorded conversation goes on from that
            rule = records.may_have_been_asked_about(call) or rule
        is_doubted = not (options.get("idempotent") or self._node.is_inside_step) and records.may_be_a_repeat
        doubt = _DOUBTED if is_doubted else None
        earlier_id = records.inherited(place)
        if self._node.is_inside_step and (known := self._repeated_inside_step(call, place, call_id, options)):
            return self._told(call, known)
        repeat = None if earlier_id or self._node.is_inside_step else await self._repeat(call, call_id)
        if repeat and not repeat.doubt:
            earlier_id, edited = repeat.call_id, repeat.edited
        else:
            doubt = repeat.doubt if repeat else doubt
            approval = Approval(self._node, records, call, call_id, options)
            decision = await approval.if_needed(place, bool(doubt) or rule, doubt)
            if isinstance(decision, Result):
                return self._told(call, decision)
            edited = decision
            if repeat and edited is None and (past := self._failed.find(repeat.call_id)):
                past.note_allowed(records.trail.origin.words_with(call.arguments))
        self._note_begun(call, edited, place, call_id, options)
        made = call if edited is None else replace(call, arguments=edited, values=None)
        if self._node.is_inside_step:
            return await self._unrecorded(made, body(edited), options)
        changes, failure = records.changes_of(call), None
        self._failed.note_tool_step(call.name, call_id)
        try:
            result = await self._recorded(made, place, call_id, earlier_id, body(edited), options, changes)
        except NOT_FOR_A_MODEL:
            raise
        except Exception as error:
            failure = error
        if failure or (result.is_error and place not in records.trail.changes):
            await self._keep_changes_of_failed(changes, place, call_id)
        if failure:
            raise failure
        return replace(result, edited=edited)

    def _note_begun(
        self, call: Call, edited: Mapping[str, Any] | None, place: Place, call_id: str, options: Mapping[str, Any]
    ) -> None:
        trail = self._records.trail
        undos = self._node.undos if options.get("undo") else 0
        past = trail.calls[place] = PastCall(
            call, edited, call_id, trail.origin, options, undos, not self._node.is_inside_step
        )
        if self._around:
            self._around.note_call(past)

    # Repeats of what a failed run did.

    async def _repeat(self, call: Call, call_id: str) -> _Repeat | None:
        """The finding is recorded, since a replay would read other times from the clock."""
        node, trail = self._node, self._records.trail
        found = node.result_to_replay(_COMPARED, call_id) if node.has_records else None
        if found is None:
            if node.has_records and self._records.has(call.name, call_id):
                return None
            if (repeated := self._failed.repeated_by(call, trail.origin)) is None:
                return None
            past, is_sure = repeated
            found = [past.call_id, past.edited, None if is_sure else self._why_in_doubt(call, past)]

        async def finding() -> Any:
            return found

        # It is claimed before any wait, or an equal call in the same reply would be given its result too.
        if claimed := None if _Repeat(*found).doubt else self._failed.find(found[0]):
            claimed.is_abandoned = False
        try:
            return _Repeat(*await node.spending_step(_COMPARED, call_id, finding))
        except BaseException:
            if claimed:
                claimed.is_abandoned = True
            raise

    def _repeated_inside_step(
        self, call: Call, place: Place, call_id: str, options: Mapping[str, Any]
    ) -> Result | None:
        """Nobody can be asked here. So a doubt is left to the step around this run, which may add no effect to it."""
        trail = self._records.trail
        if (unsettled := trail.calls.pop(place, None)) and not options.get("idempotent"):  # of a run taken over
            raise self._lose(OutcomeUnknown(f"{self._described(unsettled)}."))
        if (repeated := self._failed.repeated_by(call, trail.origin)) is None:
            if not options.get("idempotent") and (doubt := self._doubt()):
                raise self._lose(doubt)
            return None
        past, is_sure = repeated
        if not (is_sure and past.result):
            past.stopped.add(self._node.step_id)  # so that the step can be called again, once a person has said so
            raise self._lose(OutcomeUnknown(f"{self._described(past)}."))
        past.is_abandoned = False
        self._note_begun(call, None, place, call_id, options)
        return past.result

    def _why_in_doubt(self, call: Call, past: PastCall) -> str:
        origin = self._records.trail.origin
        lines = [f"{self._described(past)}, {self._outcome_of(past)}", differences(self._node, origin, past.origin)]
        return "\n".join(lines + [_AND_OTHERS] * bool(past.set_apart_from(origin.words_with(call.arguments))))

    def _described(self, past: PastCall) -> str:
        made = self._node.shown_call(past.call.name, past.edited or past.call.arguments)
        text = f"An earlier run of agent {past.origin.agent!r} failed after it had called {made}"
        return without_secrets(self._ctx, text)

    def _outcome_of(self, past: PastCall) -> str:
        if past.result is None:
            return "which may have taken effect."
        return f"which returned: {without_secrets(self._ctx, as_text(past.result.value)):.300}"

    def _doubt(self) -> OutcomeUnknown | None:
        """Why the step around this run already has an unknown outcome."""
        if self._around and (doubt := self._around.doubt()):
            return doubt
        if self._records.may_be_a_repeat:
            return OutcomeUnknown(_DOUBTED)
        return OutcomeUnknown(reason) if (reason := self._node.step_memory.get(_LOST)) else None

    # Changes to the context.

    async def _keep_changes_of_failed(self, changes: ToolChanges, place: Place, call_id: str) -> None:
        """The record of an error has no room for them."""
        if (live := changes.record()) or self._node.has_step(_CHANGED, call_id):
            record = await self._node.spending_step(_CHANGED, call_id, giving(live))
            self._records.trail.changes[place] = live or record
            if record and not changes.are_live:
                changes.repeat(record, call_id, in_whole_context=False, is_rebuilt=False)

    async def _repeat_changes(
        self, changes: ToolChanges, record: Any, call: Call, call_id: str, body: _Body, result: Result
    ) -> None:
        own, earlier = self._records.origin, self._records.trail.origin
        was_reset = own is not earlier and own.contexts[0] != earlier.contexts[-1]
        is_lacking = bool(changes.losses_in(record, call_id))
        is_rebuilt = is_lacking and await self._look_up_again(changes, call, call_id, body, result)
        changes.repeat(record, call_id, in_whole_context=was_reset, is_rebuilt=is_rebuilt)
        if is_lacking and not is_rebuilt and (stale := changes.read_by_node(record)):
            await self._node.require_leave_to_go_on(call.name, stale)

    async def _look_up_again(self, changes: ToolChanges, call: Call, call_id: str, body: _Body, first: Result) -> bool:
        """Call an idempotent tool again, to rebuild what it set and what cannot be stored, such as a database's row.

        False unless it returns what it did. A tool with an approval, an undo or a key has an effect, and is not called.
        """
        node, options = self._node, self.tools.of(call.name)
        has_effect = options.get("undo") or node.has_approval(call_id) or node.used_its_key(call.name, call_id)
        if has_effect or not options.get("idempotent") or node._attempt.host.is_rehearsal:
            return False
        step = StepInfo(call.name, node._attempt, node._key(call.name, call_id))
        with suppress(Exception), bound(INSIDE_STEP, step), changes.watching():
            async with asyncio.timeout(options.get("timeout") or call.timeout):
                result = await guarded(body, self._body_with(options))
            return bool(for_model(result.value) == first.value)
        return False

    # The call itself.

    async def _recorded(
        self,
        call: Call,
        place: Place,
        call_id: str,
        earlier_id: str | None,
        body: _Body,
        options: Mapping[str, Any],
        changes: ToolChanges,
    ) -> Result:
        """`earlier_id` is that of a failed run's step which made this same call."""
        own_options, made_here, timeout = options, False, options.get("timeout") or call.timeout
        if earlier_id := earlier_id and self._stand_in(call, call_id, earlier_id):
            has_result = await self._await_earlier(call, call_id, earlier_id, timeout)
            # The key, and what there is to undo, are the earlier step's. To copy its result has no effect.
            options = {"timeout": options.get("timeout"), "idempotent": has_result}
        idempotent = options.get("idempotent", False)

        async def step(**_: Any) -> Any:
            nonlocal made_here
            began = time.monotonic()
            if earlier_id and (earlier := await self._node.settled(call.name, earlier_id)):
                if earlier.result:
                    return self._node.decoded(earlier.result[0])
                is_safe = own_options.get("idempotent") and not earlier.keyed
                if not (is_safe or step_is_repeated()):
                    raise self._unsettled(call.name, earlier_id, earlier.error)
            with changes.watching():
                result = await guarded(body, self._body_with(options))
            result, made_here = replace(result, value=for_model(result.value)), True
            self._told(call, result, round((time.monotonic() - began) * 1000))
            more = {"data": result.data, "is_error": result.is_error, "changes": changes.record()}
            return {OWN_RESULT: result.value} | {name: value for name, value in more.items() if value}

        try:
            stored = await tool_step(
                self._ctx,
                call.name,
                functools.partial(step, **call.arguments),
                ToolUse(call.id, call.arguments),
                ends_task=False,
                call_id=call_id,
                returns=Any,
                idempotent=idempotent,
                timeout=timeout,
                outlasts_timeouts=True,
                undo_arguments={"arguments": plain(values_of(call))} if options.get("undo") else None,
                **{name: options.get(name) for name in ("recover", "retry", "undo")},
            )
        except NOT_FOR_A_MODEL:
            raise
        except Exception as error:
            text = str(error)
            if isinstance(error, OutcomeUnknown) and not idempotent:  # it gets here only once `recover` has said so
                text = f"{text.rstrip('.')}. A check has since shown that the call did not take effect."
            elif type(error) is not StepFailed and not (type(error) is TimeoutError and options.get("timeout")):
                self._told(call, Result(without_secrets(self._ctx, f"{type(error).__name__}: {error}"), is_error=True))
                raise  # the tool's own, which is the framework's to handle
            return self._told(call, Result(without_secrets(self._ctx, text), is_error=True))
        if isinstance(stored, dict) and OWN_RESULT in stored:
            result = Result(stored[OWN_RESULT], stored.get("data"), stored.get("is_error", False))
            record = stored.get("changes")
        else:
            result, record = self._told(call, Result(for_model(stored))), changes.record_of_unfinished(call_id)
            made_here = False
        self._records.trail.changes[place] = record
        if record:
            if not made_here:
                await self._repeat_changes(changes, record, call, earlier_id or call_id, body, result)
            self._records.origin.left = self._records.context_now()
        return result

    def _unsettled(self, tool: str, earlier_id: str, error: Any) -> OutcomeUnknown:
        """A question has its text between "Step 'pay' raised OutcomeUnknown:" and ", and may have taken effect"."""
        what = f"{error['type'].rpartition('.')[2]}: {error['message']}".rstrip(":. ") if error else "no result came"
        key = f", with the idempotency key {self._node.idempotency_key(tool, earlier_id)}"
        return OutcomeUnknown(
            f"{what} (in an earlier run of the agent{key * self._node.used_its_key(tool, earlier_id)})"
        )

    def _stand_in(self, call: Call, call_id: str, earlier_id: str) -> str | None:
        """The id of the step for which this one stands in. An earlier retry that only waited for it is passed over."""
        stands_in_for: dict[str, str] = self._node.memory.setdefault("stand-ins", {})
        while earlier_id in stands_in_for and not self._node.has_begun(call.name, earlier_id):
            earlier_id = stands_in_for[earlier_id]
        if earlier_id == call_id or not self._node.has_step(call.name, earlier_id):
            return None
        stands_in_for[call_id] = earlier_id
        return earlier_id

    async def _await_earlier(self, call: Call, call_id: str, earlier_id: str, timeout: float | None) -> bool:
        """Whether the earlier step ends with a result.

        The wait is a harmless step of its own. If a step of the tool were given up meanwhile, the run would list it as
        a second call that may have taken effect.
        """

        async def wait() -> bool:
            with suppress(TimeoutError):
                earlier = await asyncio.wait_for(self._node.settled(call.name, earlier_id), timeout)
                return bool(earlier and earlier.result)
            return False

        return await self._node.spending_step(AWAITED, call_id, wait)

    async def _unrecorded(self, call: Call, body: _Body, options: Mapping[str, Any]) -> Result:
        try:
            return self._told(call, await guarded(body, self._body_with(options)))
        except OutcomeUnknown as unknown:
            if not options.get("idempotent"):
                self._lose(unknown)
            raise

    def _lose(self, unknown: OutcomeUnknown) -> OutcomeUnknown:
        """Whatever catches it on the way, this agent makes no more calls, and the tool around it is in doubt."""
        self._records.lost = self._records.lost or unknown
        if self._around:
            self._around.lost = self._around.lost or unknown
        else:
            self._node.step_memory.setdefault(_LOST, str(unknown))
        return unknown

    def _body_with(self, options: Mapping[str, Any]) -> ToolBody:
        return ToolBody(options, self.tools, self._records.trail, self._around)

    def _told(self, call: Call, result: Result, duration_ms: int | None = None) -> Result:
        """Only the call's own step knows its duration."""
        fields: dict[str, Any] = {"tool_call_id": call.id, "tool_name": call.name, "tool_is_error": result.is_error}
        message = Message(role="tool", content=as_text(result.value), duration_ms=duration_ms, **fields)
        log_message(self._node, message, in_step=duration_ms is not None)
        return result
