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
from ..progress import name_in, records
from .active_call import ActiveCall
from .attempt import Unsettled
from .matching import Lane, is_scalar, is_third_party


def note_unsettled(active: ActiveCall, key: str, work: asyncio.Task[Any] | None, fn: Any = None) -> None:
    """Call this as the node loses sight of a call. `work` is whatever may still be making it."""
    attempt = active.attempt
    counts = len(attempt.calls_made), len(attempt.lanes.by_place)
    unsettled = Unsettled(key, active.lane, *counts, copy_context(), work, fn)
    attempt.unsettled.setdefault(key.rpartition("#")[0], []).append(unsettled)


def retried_by(active: ActiveCall, key: str, fn: Any = None) -> tuple[Unsettled, bool] | None:
    """The unsettled call that a new one may be a retry of, and whether it surely is."""
    attempt, doubted = active.attempt, None
    candidates = attempt.unsettled.get(key.rpartition("#")[0], [])
    candidates[:] = (each for each in candidates if _is_unsettled(active, each.key))
    for earlier in (each for each in reversed(candidates) if _follows(active.lane, each)):
        if (holder := attempt.task.holder_of(earlier.key)) != earlier.key:
            if not active.was_revived:
                continue
            return earlier._replace(key=holder), True  # the node does not come to the retry that took it over
        fits = active.query.arguments or active.query.fits(attempt.call(earlier.key))
        if fits and (active.query.arguments or _has_same_variables(earlier.context)):
            return earlier, True
        # A step that is still at work may itself have changed the object that it is compared by.
        if fits or (earlier.is_at_work and earlier.fn == fn):
            doubted = doubted or (earlier, False)
    return doubted


async def outlast(active: ActiveCall, key: str, earlier: Unsettled) -> None:
    """Wait for the earlier call to end. The retry `key` gets a record first, in case a timeout gives it up too."""
    if key not in active.attempt.task.calls:
        active.attempt.record_before_effect(key, records.Revive())
    if earlier.work and earlier.is_at_work:
        await asyncio.wait([earlier.work])


def cleanup_since(active: ActiveCall, earlier: Unsettled) -> str | None:
    """The name of a step or child that may have taken back an unsettled call, and that is no round of the same loop."""
    made, name = active.attempt.calls_made, name_in(earlier.key)
    home = [lane for lane in earlier.lane.lineage() if lane.is_alive][-1]
    for later in made[earlier.calls_before :]:
        if later.doubt and not later.undoes_nothing and name_in(later.key) != name and home in later.lane.lineage():
            before = (name_in(each.key) for each in made[: earlier.calls_before])
            if later.handling or name_in(later.key) not in before:
                return name_in(later.key)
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


def _follows(lane: Lane, earlier: Unsettled) -> bool:
    """Whether a lane goes on from an earlier call. One that was already running beside it has work of its own."""
    home = [each for each in earlier.lane.lineage() if each.is_alive][-1]
    lineage = lane.lineage()
    return home in lineage and all(each.number >= earlier.lanes_before for each in lineage[lineage.index(home) + 1 :])


def _has_same_variables(earlier: Context) -> bool:
    """A context variable may say whose call it is, as `current_customer` would."""
    before, now = dict(_users_variables(earlier)), dict(_users_variables(copy_context()))
    shared = ((before[variable], now[variable]) for variable in before.keys() & now.keys())
    return all(old is new or (is_scalar(old) and old == new) for old, new in shared)


def _users_variables(context: Context) -> Iterator[tuple[object, Any]]:
    for variable, value in context.items():
        module = type(value).__module__
        if is_scalar(value) or module == "builtins" or not (is_third_party(module) or is_our_module(module)):
            yield variable, value
