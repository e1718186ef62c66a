"""What a task's failure means for its next try.

A replay repeats what the node saw, and that would repeat the failure too. So the calls that caused it are made again,
what the node read or gave up on the way there is forgotten, and what its clean-up may have undone is put in doubt.
"""

import asyncio
from itertools import takewhile
from typing import Any

from ..progress import READ, TIMER, WRITE, CallState, name_in, records
from .attempt import Attempt, Made
from .exceptions import causes, with_members
from .matching import THREADS
from .questions import open_question


def prepare_next_try(attempt: Attempt, error: BaseException) -> list[str]:
    """Record all that, and return the keys of the calls that failed the task."""
    calls = attempt.task.calls
    if not calls:
        return []
    # A call that fails in a handler is a fallback that failed. A replay comes to it again, through the same handler.
    fatal, chain = _calls_behind(attempt, error), causes(error, [each.error for each in attempt.raised])
    made = [each for each in attempt.made if each.key in calls]
    cleanups = [each for each in made if _cleans_up(each, chain)]
    skipped = {each.key for each in cleanups}
    ordinary = [each for each in made if each.key not in skipped]
    _doubt_what_was_undone(attempt, ordinary, cleanups)
    skipped |= _doubt_what_followed(attempt, ordinary, fatal)
    # What a clean-up wrote to the store is written again by the next failure, and what it reverted by the next try.
    reverted = {calls[each.key].subject for each in cleanups if each.key.startswith(WRITE)}
    forgotten = {each.key for each in made if each.key.startswith(WRITE) and calls[each.key].subject in reverted}
    forgotten |= {key for key in (*fatal, *skipped) if key.startswith((READ, WRITE))}
    kept = {key: call for key, call in calls.items() if key not in skipped and key not in forgotten}
    last_call = max((call.began for key, call in kept.items() if not call.aside and not _is_passive(key)), default=0)
    last_effect = max((call.began for key, call in kept.items() if _depends_on_reads(key, call, fatal)), default=0)
    forgotten |= {key for key, call in kept.items() if key.startswith(READ) and call.began > last_effect}
    acted = max((number for number, each in enumerate(attempt.made, 1) if _acts(each, skipped, error)), default=0)
    timers = (key for key, call in kept.items() if key.startswith(TIMER) and call.began > last_call)
    forgotten |= {key for key in timers if attempt.given_up.get(key, len(attempt.made)) >= acted}
    for key in sorted(forgotten):
        attempt.record(key, records.Forget())
    for key, call in calls.items():
        if key in skipped and not call.aside:
            attempt.record(key, records.Aside())
        if call.withdrawn > last_call and attempt.given_up.get(key, len(attempt.made)) >= acted:
            attempt.record(key, records.Revive())
    return [key for key in fatal if key in calls]


def _calls_behind(attempt: Attempt, error: BaseException) -> list[str]:
    """The calls that failed the task. With one that did go those whose exceptions the node never got to catch."""
    raised = attempt.raised
    links = set(map(id, causes(error, [each.error for each in raised])))
    keys = [each.key for each in raised if not links.isdisjoint(map(id, with_members(each.error)))]
    if not keys:
        return []
    caught = {each.key for each in raised if not _ended_with(each.task, each.error)}
    failed = {each.key for each in raised}
    failed |= {
        key
        for key in attempt.matcher.given
        if (call := attempt.call(key)).error or (call.child and call.ended and not call.result)
    }
    # An earlier try may have caught one that this try did not come to, and left its handler half done.
    latest: dict[str | None, int] = {}
    for key in attempt.matcher.unused:
        if (call := attempt.call(key)).is_effect and not (call.aside or call.missed):
            latest[call.place] = max(latest.get(call.place, 0), call.began)
    caught |= {key for key in failed if latest.get(attempt.call(key).place, 0) > attempt.call(key).ended > 0}
    return sorted({*keys, *(key for key in failed - caught if attempt.call(key).until is None)})


def _cleans_up(made: Made, chain: list[BaseException]) -> bool:
    """Whether a call was made in an `except` or `finally` block on the way to this failure."""
    handled = with_members(made.handling) if made.handling else []
    return isinstance(made.handling, asyncio.CancelledError) or any(each is link for each in handled for link in chain)


def _acts(made: Made, cleanups: set[str], error: BaseException) -> bool:
    """Whether a call follows from what the node had given up, and not just from the failure that it is passing on."""
    if made.key not in cleanups:
        return not _is_passive(made.key)
    is_passed_on = isinstance(made.handling, asyncio.CancelledError) or any(
        made.handling in (each, each.__cause__) for each in with_members(error)
    )
    return bool(made.doubt) and not (made.undoes_nothing or is_passed_on)


def _doubt_what_was_undone(attempt: Attempt, ordinary: list[Made], cleanups: list[Made]) -> None:
    calls = attempt.task.calls
    effects = [each for each in ordinary if each.doubt and calls[each.key].result]
    for cleanup in cleanups:
        undoing = calls[cleanup.key]
        if cleanup.undoes_nothing or not cleanup.doubt:
            continue
        # A coroutine that is cancelled cleans up after itself alone.
        is_local = isinstance(cleanup.handling, asyncio.CancelledError) and cleanup.lane.parent
        undone = [
            each
            for each in effects
            if (calls[each.key].doubt or calls[each.key].ended < max(undoing.began, undoing.ended))
            and (not is_local or each.lane is cleanup.lane or cleanup.lane.is_above(each.lane))
        ]
        _doubt(attempt, undone, cleanup)
        if undone and undoing.result:  # once those effects stand again, another failure needs another clean-up
            call_anew(attempt, cleanup.key)


def _doubt_what_followed(attempt: Attempt, ordinary: list[Made], fatal: list[str]) -> set[str]:
    """The effects that the node took between hearing of its failure and raising it, outside any handler.

    Each may be a clean-up, as after `gather(return_exceptions=True)`, or just the next piece of work. So it is neither
    made anew nor taken to stand. One with the name of an earlier call is a further round of a loop.
    """
    calls, suspects = attempt.task.calls, set[str]()
    if not (raised := next((each for each in attempt.raised if each.key in fatal), None)):
        return suspects
    before = attempt.made[: raised.calls_before]
    names = {name_in(each.key) for each in before}
    origin = next(each.lane for each in reversed(before) if each.key == raised.key)
    effects = [each for each in ordinary if each.doubt and calls[each.key].result]
    for later in takewhile(lambda each: name_in(each.key) not in names, reversed(effects)):
        lane = next(each for each in reversed(later.lane.lineage()) if each.number < raised.lanes_before)
        if (
            (lane is origin or lane.is_above(origin))
            and later.lane.place != THREADS
            and not (later.undoes_nothing or later.handling)
        ):
            earlier = [each for each in effects if calls[each.key].ended < calls[later.key].began]
            if any(name_in(each.key) in names for each in earlier):
                _doubt(attempt, [*earlier, later], later)
                suspects.add(later.key)
    return suspects


def _doubt(attempt: Attempt, undone: list[Made], cleanup: Made) -> None:
    for each in undone:
        if each.doubt and not attempt.call(each.key).doubt:
            attempt.record(each.key, records.Doubt(each.doubt(name_in(cleanup.key))))


def ask_about_doubts(attempt: Attempt) -> bool:
    """True if the task must wait. The node is not run meanwhile, or a race could go another way without its winner."""
    unsettled = {key: call for key, call in attempt.task.calls.items() if call.doubt and not call.answer}
    for key, call in unsettled.items():
        if not call.question:
            open_question(attempt, key, call.doubt)
    if unsettled:
        attempt.record_suspension(None)
    return bool(unsettled)


def call_anew(attempt: Attempt, key: str) -> None:
    """Have a call made again as a new effect, with another idempotency key."""
    asked = attempt.call(key).asked
    attempt.record(key, records.Redo(identity=attempt.id_for(key, "redo", attempt.task.position), asked=asked))


def still_stands(what: str, cleanup: str) -> str:
    """The question about an effect in doubt."""
    return (
        f"{what} succeeded, but then its node failed and called {cleanup!r}, which may have undone it. (A call that "
        "undoes nothing can say so, with undoes_nothing=True.) Does it still stand? If not, it is done again."
    )


def _is_passive(key: str) -> bool:
    return key.startswith((READ, TIMER, "ctx.emit#", "ctx.spend#"))


def _depends_on_reads(key: str, call: CallState, fatal: list[str]) -> bool:
    """Whether a call is one that the next try has to come to again, and so must see what this try read before it."""
    is_dropped = (call.fatal or key in fatal) and call.repeatable and not call.keyed
    return not (call.aside or is_dropped or _is_passive(key) or key.startswith(("ctx.now#", "ctx.uuid#")))


def _ended_with(task: Any, error: BaseException) -> bool:
    return bool(task.done() and not task.cancelled() and task.exception() is error)
