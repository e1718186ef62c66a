"""Gets a person's approval for a call of a tool.

A tool acts on its context as well as its arguments. So an approval covers only the context that the call had when it
was asked for, and a call that would run on a context with a lost change needs one.
"""

import asyncio
import inspect
from collections.abc import Mapping
from itertools import count
from typing import Any, NamedTuple

from perdure_graph.definition import is_async
from perdure_graph.progress import APPROVE
from perdure_graph.runs import Deny

from ..agents import CallingNode, check_approval_rule, context_for, plain, rule_arguments, without_secrets
from .calls import Call, Result, values_of
from .naming import digest_of
from .objects import ChangeLog, Loss, is_within
from .records import RunRecords, giving
from .snapshots import Snapshot, name_of_place
from .trails import Place

_ASKED = "approval's context"  # the name of the step that records a `_Basis`
_DENIED = "The call was denied, and the tool did not run."
# The earlier call may have been for someone else, so the model is not told its arguments or its result.
_DENIED_REPEAT = (
    "The call was denied as a possible repeat of one that an earlier run made. What it asks for may have been done "
    "already, so do not say that it failed, and do not call it again."
)


class _Basis(NamedTuple):
    """What one question was asked on."""

    values: dict[str, list[str]]  # a stored `Snapshot`
    progress: int  # how many changes tools had made by then
    note: str  # for the person
    losses: list[str]  # that it tells of
    changed: list[str]  # the digests of the places that differed from the question before
    waived: list[str]  # those that it does not depend on, as it says


class Approval:
    """Of one call. `options` are its tool's."""

    def __init__(
        self, node: CallingNode, records: RunRecords, call: Call, call_id: str, options: Mapping[str, Any]
    ) -> None:
        self._node, self._records, self._call, self._id, self._options = node, records, call, call_id, options
        self._log = ChangeLog.of(node)

    async def if_needed(self, place: Place, rule: Any, doubt: str | None = None) -> Mapping[str, Any] | Result | None:
        """The denial, or the arguments if they were edited, or else None."""
        if place not in self._records.trail.decisions and not await self._is_needed(rule):
            return None
        decision = await self.decision(place, doubt, has_begun=self._has_begun())
        return None if decision == self._call.arguments else decision

    async def decision(self, place: Place, doubt: str | None = None, *, has_begun: bool) -> Mapping[str, Any] | Result:
        decisions = self._records.trail.decisions
        if place not in decisions:
            decisions[place] = await self._obtain(doubt, has_begun)
        decision: Mapping[str, Any] | Result = decisions[place]
        return decision

    def _has_begun(self) -> bool:
        """A call has not if a person has said that it took no effect, and is to be made again."""
        step = self._node._record(self._call.name, self._id)
        return step is not None and bool(step.has_outcome or not step.answer or step.answer[0]["outcome"] != "retry")

    async def _is_needed(self, rule: Any) -> bool:
        """The records say what an earlier try decided, so a rule that has changed since cannot overturn a denial."""
        node, call = self._node, self._call
        if node.has_records and node.has_approval(self._id):
            return True
        if node.has_step(call.name, self._id):
            return False
        if rule is True or self._losses():
            return True
        if not rule:
            return False
        if "properties" in call.schema:
            check_approval_rule(rule, call.name, [*call.schema["properties"], *values_of(call)])
        named = rule_arguments(rule, values_of(call), context_for(rule, node.ctx))
        decision = rule(**named) if is_async(rule) else await asyncio.to_thread(rule, **named)
        return bool(await decision if inspect.isawaitable(decision) else decision)

    async def _obtain(self, doubt: str | None, has_begun: bool) -> Mapping[str, Any] | Result:
        node, arguments, call_id = self._node, self._call.arguments, self._id
        if node.is_inside_step:
            return await self._ask(arguments, call_id, doubt, "")
        is_asked = node.has_approval(call_id)
        basis = None if is_asked else self._basis(self._records.snapshot_for(self._call), self._losses())
        for number in count(2):
            seen = self._records.snapshot_for(self._call)
            if node.has_step(_ASKED, call_id) or (basis and (basis.values or basis.note)):
                basis = basis or self._basis(seen, [])
                basis = _Basis(*await node.spending_step(_ASKED, call_id, giving(list(basis))))
            basis = basis or _Basis({}, len(self._log.places), "", [], [], [])
            # A call that is no step has no record, and its body began as soon as an approval was accepted.
            was_run = not self._options.get("step", True) and node.result_to_replay(APPROVE, call_id)
            decision = await self._ask(arguments, call_id, doubt, basis.note)
            if isinstance(decision, Result):
                return decision
            self._log.told.update((each, self._call.name) for each in basis.losses)
            arguments, call_id = decision, f"{self._id}/{number}"
            if node.has_step(_ASKED, call_id):
                basis = None
            elif has_begun or was_run or not (basis := self._next_basis(basis, seen)):
                break
        return arguments

    def _next_basis(self, last: _Basis, seen: Snapshot) -> _Basis | None:
        """None if the approval still holds. What other calls have changed meanwhile is the work's own progress."""
        now, by_tools = self._records.snapshot_for(self._call), self._log.places_since(last.progress)
        changed = [place for place in now.changed(last.values, by_tools) if digest_of(place) not in last.waived]
        taken = {digest_of(place) for place in seen.places if is_within(place, by_tools)}
        gone = now.gone(last.values) - taken - set(last.waived)
        if not ((losses := self._losses()) or changed or gone):
            return None
        digests = [*map(digest_of, changed), *sorted(gone)]
        what = [now.described(changed, last.values)] * bool(changed) + ["a value is gone"] * bool(gone)
        note = f" It was allowed before, but since then its context has changed: {'; '.join(what)}." * bool(what)
        # A value that is new on every try would otherwise be asked about for ever.
        if restless := [each for each in digests if each in last.changed]:
            names = [name_of_place(place) for place in changed if digest_of(place) in restless]
            note += (
                f" {' and '.join(names) or 'That'} changes on every try, so this allows the call with any value there."
            )
        basis = self._basis(now, losses, note)
        return basis._replace(changed=digests, waived=last.waived + restless)

    def _basis(self, values: Snapshot, losses: list[Loss], note: str = "") -> _Basis:
        for loss in dict.fromkeys(each._replace(holders=frozenset(), key=None) for each in losses):
            what = f"put in {name_of_place(loss.place)}" if loss.place else "changed in it"
            note += f" Its context may be out of date: what {loss.tool!r} {what} could not be recorded."
        note += f" Allowing it also allows later calls of {self._call.name!r} in spite of that." * bool(losses)
        return _Basis(
            values.to_store(),
            len(self._log.places),
            without_secrets(self._node.ctx, note),
            [each.call_id for each in losses],
            [],
            [],
        )

    def _losses(self) -> list[Loss]:
        is_effect = self._options.get("step", True) and not self._options.get("idempotent")
        if not (self._log.losses and is_effect) or self._node.is_inside_step:
            return []
        return self._records.changes_of(self._call).untold_losses()

    async def _ask(
        self, arguments: Mapping[str, Any], call_id: str, doubt: str | None, note: str
    ) -> Mapping[str, Any] | Result:
        node, name, timeout = self._node, self._call.name, self._options.get("approval_timeout")
        why = note + f" It may be a repeat. {doubt}" * bool(doubt)
        prompt = f"Allow {node.shown_call(name, arguments)}?{why}" if why else None
        try:
            decision = await node.approve(name, arguments, self._call.schema or None, prompt, timeout, call_id)
        except TimeoutError:
            decision = Deny("Nobody approved it in time.")
        if isinstance(decision, Deny):
            reason = f" The reason given: {decision.reason}" if decision.reason else ""
            return Result(f"{_DENIED_REPEAT if doubt else _DENIED}{reason}", is_error=True)
        approved: Mapping[str, Any] = plain(decision.arguments)
        return approved
