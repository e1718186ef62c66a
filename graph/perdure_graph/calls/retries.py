"""Recognises a retry that the node makes by itself, as in a loop around `asyncio.wait_for`.

A step or child is *unsettled* if the node gave it up, or was only told that it failed, though it may have taken effect.
The node's next equal call is a retry of it, and *takes it over*: it gets the earlier call's key, undo and child run,
and goes on from there. The earlier call keeps only what a replay needs.
"""

import asyncio
from collections.abc import Iterator
from contextvars import Context, copy_context
from typing import Any

from ..current import is_our_module
from ..errors import ReplayMismatch
from ..progress import APPROVE, ASK, JOIN, WAIT_FOR, name_in, records
from .active_call import ActiveCall
from .attempt import MadeCall, Unsettled
from .matching import THREADS, Lane, Likeness, is_scalar, is_third_party, stem_of

_WAITS = ("ctx.sleep", WAIT_FOR, ASK, APPROVE, JOIN)


def note_unsettled(
    active: ActiveCall, key: str, work: asyncio.Task[Any] | None, likeness: Likeness, timed_out: Lane | None = None
) -> None:
    """Call this as the node loses sight of a call. `work` is whatever may still be making it.

    `timed_out` is the lane whose timeout has expired, if the call has not been cancelled, as under `asyncio.shield`.
    """
    attempt = active.attempt
    place = timed_out or active.lane, len(attempt.calls_made), active.lanes_before
    context = None if timed_out else copy_context()
    attempt.unsettled.setdefault(name_in(key), {})[key] = Unsettled(key, *place, context, work, likeness)


def forget_lost_changes(active: ActiveCall, key: str) -> None:
    """An equal call has now run to its end, so the node's objects show what an earlier one may have left out."""
    attempt = active.attempt
    candidates = attempt.unsettled.get(name_in(key), {})
    for other in [each for each in candidates if stem_of(each) == stem_of(key) and each != key]:
        if (call := attempt.call(other)).result and not call.withdrawn and other not in attempt.pacer.active:
            del candidates[other]


def retried_by(active: ActiveCall, key: str, likeness: Likeness) -> tuple[Unsettled, bool] | None:
    """The unsettled call that a new one may be a retry of, and whether it surely is."""
    attempt, doubted = active.attempt, None
    candidates = attempt.unsettled.get(name_in(key), {})
    for earlier in reversed(list(candidates.values())):
        is_named = bool(active.query.arguments or attempt.call(earlier.key).arguments)
        is_equal = stem_of(earlier.key) == stem_of(key)
        is_same = (is_equal or None) if is_named else _compared(earlier.likeness, likeness, is_equal)
        if is_same is None:
            continue
        if not (is_named or _follows(active.lane, earlier)):
            if not active.query.has_subject:
                continue
            is_same = is_same and _takes_the_same_jobs(active.lane, earlier)
        if not _is_unsettled(active, earlier.key):
            del candidates[earlier.key]
        elif (holder := attempt.task.holder_of(earlier.key)) != earlier.key:
            if active.was_revived:  # so the node does not come to the retry that took it over
                return earlier._replace(key=holder), True
        elif is_named or (is_same and _has_same_variables(earlier.context) and not _has_waited(active, earlier)):
            return earlier, True
        else:
            doubted = doubted or (earlier, False)
    return doubted


async def outlast(active: ActiveCall, key: str, earlier: Unsettled) -> None:
    """Wait for the earlier call to end. The retry `key` gets a record first, in case a timeout gives it up too."""
    if key not in active.attempt.task.calls:
        active.attempt.record_before_effect(key, records.Revive())
    if earlier.work and earlier.is_at_work:
        await asyncio.wait([earlier.work])


def require_own_result(active: ActiveCall, key: str) -> None:
    """Call this as a call returns. A replay that did not give a call up must not get its result from the retry too."""
    attempt = active.attempt
    if key in attempt.returned_early:
        attempt.fail(
            ReplayMismatch(
                f"Node {attempt.node.name!r} of run {attempt.host.row.id} called {name_in(key)!r} twice, where an "
                "earlier try timed out and made one call serve for both. Work of the node's own may have failed on one "
                "of these tries alone. Put that work in a step, then resume."
            )
        )
    if active.was_revived and (holder := attempt.task.holder_of(key)) != key:
        attempt.returned_early.add(holder)


def cleanup_since(active: ActiveCall, earlier: Unsettled) -> str | None:
    """The name of a step or child that may have taken back an unsettled call, and that is no round of the same loop."""
    for later in _calls_since(active, earlier):
        if later.doubt and not later.undoes_nothing and (name := name_in(later.key)) != name_in(earlier.key):
            before = (name_in(each.key) for each in active.attempt.calls_made[: earlier.calls_before])
            if later.handling or name not in before:
                return name
    return None


def retry_after(what: str, cleanup: str) -> str:
    """The question about a retry that follows a clean-up."""
    return (
        f"{what} may have taken effect, though its node got no result. The node then called {cleanup!r}, which may "
        "have undone it, and now tries again. (A call that undoes nothing can say so, with undoes_nothing=True.) "
        "Does the earlier call stand? If not, it is made anew."
    )


def _is_unsettled(active: ActiveCall, key: str) -> bool:
    attempt = active.attempt
    is_taken = attempt.call(key).successor and attempt.task.holder_of(key) not in attempt.matcher.unused
    return not (is_taken or active.was_undone(key))


def _compared(earlier: Likeness, now: Likeness, is_equal: bool) -> bool | None:
    """True for the same call, and None for another. False if it has the same objects, but they have changed since.

    That change may be the earlier call's own work, or the node's way to say that this is another customer.
    """
    if earlier.function != now.function or (not is_equal and earlier.arguments.keys() != now.arguments.keys()):
        return None
    old, new = (each.captured | ({} if is_equal else each.arguments) for each in (earlier, now))
    changed = [
        (value, new[name][0])
        for name, (value, leaves) in old.items()
        if name in new and any(new[name][1].get(path, leaf) != leaf for path, leaf in leaves.items())
    ]
    if any(before is not after for before, after in changed) or not (is_equal or now.arguments):
        return None
    return not changed


def _home_of(earlier: Unsettled) -> Lane:
    """The lane that gave the call up, or the nearest above it that goes on."""
    lineage = earlier.lane.lineage()
    return next((lane for lane in reversed(lineage) if lane.is_alive and not lane.is_being_cancelled), lineage[0])


def _follows(lane: Lane, earlier: Unsettled) -> bool:
    """Whether a lane goes on from an earlier call. One that was already running may have work of its own."""
    home, lineage = _home_of(earlier), lane.lineage()
    if lane.place == THREADS:
        return home is lane or earlier.context is None
    return home in lineage and all(each.number >= earlier.lanes_before for each in lineage[lineage.index(home) + 1 :])


def _takes_the_same_jobs(lane: Lane, earlier: Unsettled) -> bool:
    """As when a worker puts a job that failed back in its queue."""
    return any(each.shares_work_with(other) for each in lane.lineage() for other in earlier.lane.lineage())


def _calls_since(active: ActiveCall, earlier: Unsettled) -> Iterator[MadeCall]:
    home = _home_of(earlier)
    return (made for made in active.attempt.calls_made[earlier.calls_before :] if home in made.lane.lineage())


def _has_waited(active: ActiveCall, earlier: Unsettled) -> bool:
    """A wait in an `except` block comes before a retry. After any other, it may be next month's payment."""
    return any(name_in(made.key) in _WAITS and not made.handling for made in _calls_since(active, earlier))


def _has_same_variables(earlier: Context | None) -> bool:
    """A context variable may say whose call it is, as `current_customer` would."""
    if earlier is None:
        return False
    before, now = dict(_users_variables(earlier)), dict(_users_variables(copy_context()))
    shared = ((before[variable], now[variable]) for variable in before.keys() & now.keys())
    return all(old is new or (is_scalar(old) and old == new) for old, new in shared)


def _users_variables(context: Context) -> Iterator[tuple[object, Any]]:
    for variable, value in context.items():
        module = type(value).__module__
        if is_scalar(value) or module == "builtins" or not (is_third_party(module) or is_our_module(module)):
            yield variable, value
