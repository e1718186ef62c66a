"""Keeps an effect from being repeated under other arguments or another name.

A step or child with no record is new work, unless its task has records that the node no longer comes to: it may be one
of those, changed. The first time, that fails the run, so that the code can be put right. If the run is resumed as it
is, a person is asked about each such call.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from perdure_checkpoint.codec import Codec, Json

from ..errors import ReplayMismatch
from ..progress import APPROVE, TIMER, is_denial, is_step_or_child, name_in, records
from .active_call import ActiveCall
from .attempt import Attempt
from .failures import call_anew
from .matching import digest
from .questions import ask


class Naming(Protocol):
    """Describes a step that has no effect, and only gives a name to the work that follows it, such as an agent's run.

    `earlier` is the stored result of a step of the same name that the node no longer comes to.
    """

    traits: dict[str, str]  # stored with its record
    compared: dict[str, str]  # those of them that a record must have too, to be this call's

    def mismatch(self, earlier: Json) -> str:
        """What the node did, and the remedy, to follow the words "Node N of run R"."""

    def question(self, earlier: Json) -> str:
        """Asks a person whether it is the same work."""

    def note_other_work(self) -> None:
        """The person has said no, or an earlier try went on from here without this work. So it may be a repeat."""


async def require_new(
    active: ActiveCall, key: str, *, is_effect: bool, did_not_happen: Callable[[str], Awaitable[bool]] | None = None
) -> str:
    """Describe the recorded call that this one might repeat, for a person to settle. Empty if it is surely new.

    `did_not_happen` is asked about a step of the same name that failed its task: if so, this one may take its place.
    """
    return _described(active.attempt, key, await _in_conflict(active, key, is_effect, did_not_happen))


async def require_same_or_new(active: ActiveCall, key: str, naming: Naming) -> tuple[str, str]:
    """As `require_new`, but a person may give the call another record of its name. Also returns the key to go on with.

    That answer holds on every later try, so the run can end even if its call is never the same twice.
    """
    attempt, matcher, query = active.attempt, active.attempt.matcher, active.query
    keys = await _in_conflict(active, key, is_effect=False)
    if key not in attempt.task.calls and matcher.has_recorded(query.name) and matcher.is_replaying(active.lane):
        naming.note_other_work()
    namesakes = {
        other: result[0] for other in keys if name_in(other) == query.name and (result := attempt.call(other).result)
    }
    own_first = sorted(namesakes, key=lambda other: matcher.expected_lane(attempt.call(other)) is not active.lane)
    was_reported = any(attempt.call(other).missed for other in namesakes)
    if own_first and _note_missed(attempt, keys) and not was_reported:
        what = naming.mismatch(namesakes[own_first[0]])
        attempt.fail(ReplayMismatch(f"Node {attempt.node.name!r} of run {attempt.host.row.id} {what}"))
    for other in own_first:
        if other not in matcher.unused or attempt.call(other).aside:  # another coroutine has settled it meanwhile
            continue
        is_same = await ask(active, naming.question(namesakes[other]), bool, call_id=other)
        active.query = query
        if is_same and other in matcher.unused:
            active.adopt(other)
            return other, ""
        naming.note_other_work()
        for each in () if is_same else (other, active.last_key):  # no later try comes to the record or the question
            attempt.record(each, records.Aside())
    return key, _described(attempt, key, [other for other in keys if other not in namesakes])


async def _in_conflict(
    active: ActiveCall, key: str, is_effect: bool, did_not_happen: Callable[[str], Awaitable[bool]] | None = None
) -> list[str]:
    """The records that this call might repeat, and that no other coroutine has come for."""
    attempt, matcher, query = active.attempt, active.attempt.matcher, active.query
    if key in attempt.task.calls or not matcher.unused:
        return []
    if late := attempt.pacer.overtaken_below(active.lane):  # a race was decided by timing, and not by its records
        attempt.fail(too_slow(attempt, late[0]))
    conflicts = partial(matcher.conflicts, query, is_effect=is_effect)
    matcher.skip_record(query)
    if next(conflicts(), None) is None:
        return []
    await attempt.pacer.let_others_match(active.lane, lambda: matcher.claimants(conflicts(), active.lane))
    keys = [other for other in list(conflicts()) if not await _is_replaced(attempt, key, other, did_not_happen)]
    attempt.require_running()
    return [other for other in keys if other in matcher.unused]


def _note_missed(attempt: Attempt, keys: list[str]) -> bool:
    """Whether any of these records is missed for the first time, which must fail the run."""
    unreported = [other for other in keys if not attempt.call(other).missed]
    # Calls with a `call_id` are missed one at a time, and one failure stands for all of that name.
    reported = {name_in(other) for other, call in attempt.task.calls.items() if call.missed and call.arguments}
    for other in unreported:
        attempt.record(other, records.Missed())
    return any(name_in(other) not in reported or not attempt.call(other).arguments for other in unreported)


def _described(attempt: Attempt, key: str, keys: list[str]) -> str:
    if not keys:
        return ""
    if _note_missed(attempt, keys):
        attempt.fail(_mismatch(attempt, key, keys))
    changed = any(name_in(other) == name_in(key) for other in keys)
    if not _steps_among(attempt, keys):
        return "a repeat of an earlier call"
    alike = [other for other in keys if _arguments_of(attempt, other) == _arguments_of(attempt, key)]
    what = "an earlier call of that name" if changed else f"{_names(keys)} under a new name"
    what += (
        ""
        if not changed
        else ", under another call_id"
        if _has_new_id(attempt, key, keys)
        else ", with other arguments"
    )
    # Of several, the result of any one might be another customer's.
    if len(likeliest := alike or keys) == 1 and (call := attempt.call(likeliest[0])).result and not call.child:
        shown = f"{Codec().decode_plainly(call.result[0])!r:.100}"
        return (
            f"{what}. That one has completed, with the result {shown}, so the same work again would be a second effect"
        )
    return what


def _arguments_of(attempt: Attempt, key: str) -> str:
    """Their fingerprint."""
    return attempt.call(key).arguments or attempt.origin(key).get("arguments") or key.rsplit("#", 2)[1]


def _has_new_id(attempt: Attempt, key: str, others: list[str]) -> bool:
    own = attempt.origin(key).get("arguments")
    return bool(own) and any(name_in(each) == name_in(key) and attempt.call(each).arguments == own for each in others)


async def require_leave_to_go_on(active: ActiveCall, step: str, stale: list[str]) -> None:
    """Ask a person before a node goes on with objects that lack a change which one of its steps made."""
    if not stale:
        return
    attempt, query = active.attempt, active.query
    what = ", ".join(repr(name) if name and not name.isdigit() else "an argument" for name in stale)
    lack = f"Step {step!r} may have changed {what} in its node's objects, and that change could not be made again"
    prompt = f"{lack}. So the node has what was there before the step, and may act on that. Go on all the same?"
    may_go_on = await ask(active, prompt, bool, call_id=digest([f"{step} {stale}".encode(errors="replace")]))
    active.query = query
    if not may_go_on:
        call_anew(attempt, active.last_key)
        attempt.fail(
            ReplayMismatch(
                f"{lack}. Change node {attempt.node.name!r} so that its own code sets that value, as from the step's "
                f"result, then resume run {attempt.host.row.id} and let it go on. Or cancel the run."
            )
        )


def require_no_skipped_cleanup(attempt: Attempt) -> None:
    """Fail a node that returned without replaying its last clean-up, which may have undone a step that it relies on."""
    calls = attempt.task.calls
    last = attempt.call(key := next((each for each in reversed(calls) if not each.startswith(TIMER)), ""))
    is_skipped = last.cleanup and not (last.aside or last.missed) and key in attempt.matcher.unused
    if is_skipped and any(is_step_or_child(other) and call.result for other, call in calls.items() if other != key):
        attempt.record(key, records.Missed())
        raise ReplayMismatch(
            f"Node {attempt.node.name!r} of run {attempt.host.row.id} was cut short after it called "
            f"{name_in(key)!r} to handle an exception, and has now returned without that call. Check whether the call "
            "undid an earlier step, and then resume. Work that can fail belongs in a step, so that it is replayed, and "
            "what takes a step back belongs in its undo=."
        )


async def _is_replaced(
    attempt: Attempt, key: str, other: str, did_not_happen: Callable[[str], Awaitable[bool]] | None
) -> bool:
    """Whether this call may take the place of the unused record `other`, because that one took no effect."""
    call, has_same_name = attempt.call(other), name_in(other) == name_in(key)
    if call.aside:  # another call has taken its place meanwhile
        return True
    if call.child:
        is_harmless = (call.fatal or not has_same_name) and await attempt.host.children.had_no_effect(call.child)
    elif has_same_name and attempt.task.edited and not (call.has_outcome or call.is_effect):
        # Someone has corrected its arguments. A service that has seen the call must still know it by its key.
        is_harmless = "identity" not in attempt.matcher.origins[key]
        attempt.matcher.origins[key].setdefault("identity", attempt.id_for(other))
    else:
        is_harmless = bool(has_same_name and call.fatal and did_not_happen and await did_not_happen(other))
    if is_harmless and has_same_name:
        attempt.record(other, records.Aside())
    return is_harmless


def _mismatch(attempt: Attempt, key: str, others: list[str]) -> ReplayMismatch:
    name = name_in(key)
    call = f"Node {attempt.node.name!r} of run {attempt.host.row.id} called {name!r}"
    otherwise = "Then resume; or resume with this code, and the run will ask whether to make the call."
    if _has_new_id(attempt, key, others):
        return ReplayMismatch(
            f"{call} with a new call_id, and did not replay its record of a call with the same arguments and another "
            "id. So this could repeat an effect. Give each call the same id on every try, as its earlier code did. "
            f"{otherwise}"
        )
    if any(name_in(other) == name for other in others):
        return ReplayMismatch(
            f"{call} with other arguments than it recorded, or with a function that closes over or belongs to "
            "something else, or from a coroutine that cannot be told from another. So this could repeat an effect. "
            "Make the call the same on every try (ctx.now() and ctx.uuid() are), or say which call it is with "
            f"call_id=. {otherwise}"
        )
    if not _steps_among(attempt, others):
        return ReplayMismatch(
            f"{call} again, at a place where an earlier try went on without that call. Work of the node's own may have "
            f"failed or timed out on this try alone. Put that work in a step. {otherwise}"
        )
    if any(name_in(other) == APPROVE for other in others):
        return ReplayMismatch(
            f"{call}, and no longer asks for an approval that was denied. Restore the call of ctx.approve. {otherwise}"
        )
    return ReplayMismatch(
        f"{call}, which has no record, and did not replay its record of {_names(others)}, so this could repeat an "
        f"effect under a new name. Restore the earlier name and order. {otherwise}"
    )


def too_slow(attempt: Attempt, key: str) -> ReplayMismatch:
    return ReplayMismatch(
        f"A coroutine of node {attempt.node.name!r} of run {attempt.host.row.id} did not come to its record of "
        f"{name_in(key)!r} in time, and going on without it could repeat an effect or take another branch. Put the "
        "slow work that it does first in a step, then resume."
    )


def _steps_among(attempt: Attempt, keys: list[str]) -> bool:
    return any(is_step_or_child(key) or is_denial(key, attempt.call(key)) for key in keys)


def _names(keys: list[str]) -> str:
    return " or ".join(sorted({"a call that was denied" if name_in(k) == APPROVE else repr(name_in(k)) for k in keys}))
