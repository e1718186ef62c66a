"""What a task's failure means for its next attempt.

A plain replay would repeat the failure. So the calls that caused it are made again, and the reads, timers and
cancellations that led to it are forgotten. A *clean-up* is a call in an `except` or `finally` block. It may have undone
earlier effects, so those are put *in doubt*, and a person is asked whether they still stand.
"""

import asyncio
import json
from collections.abc import Collection
from itertools import takewhile
from typing import Any

from perdure_checkpoint.codec import Json

from ..progress import EMIT, NEW_UUID, NOW, READ, SPEND, TIMER, WRITE, CallState, name_in, records
from ..redaction import HIDDEN, names_a_credential, shown_arguments
from .attempt import Attempt, MadeCall, RaisedError
from .exceptions import causes, with_members
from .matching import THREADS, Lane
from .questions import open_question

_MOST_EXPLAINED, _LONGEST_ARGUMENT = 100, 2000


def prepare_next_try(attempt: Attempt, error: BaseException) -> list[str]:
    """Record what the next attempt must redo, forget or ask about. Returns the keys of the calls that failed it."""
    calls = attempt.task.calls
    if not calls:
        return []
    # A call that fails in a handler is a fallback that failed. A replay comes to it again, through the same handler.
    fatal, chain = fatal_calls(attempt, error), causes(error, [each.error for each in attempt.raised])
    made = [each for each in attempt.calls_made if each.key in calls]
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
    # Reads, timeouts and cancellations are tried afresh, unless a call that must be replayed depends on them.
    last_call = max((call.began for key, call in kept.items() if not call.aside and not _is_passive(key)), default=0)
    last_effect = max((call.began for key, call in kept.items() if _depends_on_reads(key, call, fatal)), default=0)
    forgotten |= {key for key, call in kept.items() if key.startswith(READ) and call.began > last_effect}
    acted = max(
        (number for number, each in enumerate(attempt.calls_made, 1) if _relies_on_cancellations(each, skipped, error)),
        default=0,
    )
    timers = (key for key, call in kept.items() if key.startswith(TIMER) and call.began > last_call)
    forgotten |= {key for key in timers if attempt.given_up.get(key, len(attempt.calls_made)) >= acted}
    for key in sorted(forgotten):
        attempt.record(key, records.Forget())
    for key, call in calls.items():
        if key in skipped and not call.aside:
            attempt.record(key, records.Aside())
        if call.withdrawn > last_call and attempt.given_up.get(key, len(attempt.calls_made)) >= acted:
            attempt.record(key, records.Revive())
    return [key for key in fatal if key in calls]


def fatal_calls(attempt: Attempt, error: BaseException) -> list[str]:
    """The calls whose exceptions failed the task. If there are any, so do failed calls that the node never caught."""
    raised = attempt.raised
    links = set(map(id, causes(error, [each.error for each in raised])))
    keys = [each.key for each in raised if not links.isdisjoint(map(id, with_members(each.error)))]
    if not keys:
        return []
    caught = {each.key for each in raised if not _ended_with(each.task, each.error)}
    failed = {each.key for each in raised}
    failed |= {
        key
        for key in attempt.matcher.origins
        if (call := attempt.call(key)).error or (call.child and call.ended and not call.result)
    }
    # A failure counts as caught if an earlier attempt went on to an effect in the same lane.
    latest: dict[str | None, int] = {}
    for key in attempt.matcher.unused:
        if (call := attempt.call(key)).is_effect and not (call.aside or call.missed):
            latest[call.place] = max(latest.get(call.place, 0), call.began)
    caught |= {key for key in failed if latest.get(attempt.call(key).place, 0) > attempt.call(key).ended > 0}
    caught |= {each.key for each in raised if _went_on_past(attempt, each, keys)}
    return sorted({*keys, *(key for key in failed - caught if attempt.call(key).until is None)})


def _went_on_past(attempt: Attempt, raised: RaisedError, causes: list[str]) -> bool:
    """Whether the calls that failed the task came after this error had been collected, as `gather` can do.

    They may depend on that error, so the next try must replay it.
    """
    later = [each for each in attempt.calls_made[raised.calls_before :] if each.key in causes and not each.handling]
    if not later:
        return False
    origin = _lane_of(attempt, raised)
    return any(_lane_at(each.lane, raised).is_above(origin) for each in later)


def _lane_of(attempt: Attempt, raised: RaisedError) -> Lane:
    return next(each.lane for each in reversed(attempt.calls_made[: raised.calls_before]) if each.key == raised.key)


def _lane_at(lane: Lane, raised: RaisedError) -> Lane:
    """A lane, or the nearest one above it that existed when an error was raised."""
    return next(each for each in reversed(lane.lineage()) if each.number < raised.lanes_before)


def cleaned_up_with(attempt: Attempt, error: BaseException, keys: Collection[str]) -> bool:
    """Whether the node made any of these calls in a handler, on the way to this failure."""
    chain = causes(error, [each.error for each in attempt.raised])
    return any(each.key in keys and _cleans_up(each, chain) for each in attempt.calls_made)


def step_arguments(attempt: Attempt) -> dict[str, Json]:
    """What the last steps of a failed attempt were given, by key. Otherwise a journal has only fingerprints of that."""
    steps = [each for each in attempt.calls_made if each.arguments and each.key in attempt.task.calls][
        -_MOST_EXPLAINED:
    ]
    shown = {each.key: each.arguments() for each in steps if each.arguments}
    hidden = attempt.host.secrets.scrubbed(shown, attempt.task)
    return {
        key: {name: HIDDEN if names_a_credential(name) else _shortened(value) for name, value in arguments.items()}
        for key, arguments in hidden.items()
        if arguments
    }


def _shortened(value: Json) -> Json:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= _LONGEST_ARGUMENT else f"{text[:_LONGEST_ARGUMENT]}… ({len(text):,} characters in all)"


def _cleans_up(made: MadeCall, chain: list[BaseException]) -> bool:
    """Whether a call was made in an `except` or `finally` block on the way to this failure."""
    handled = with_members(made.handling) if made.handling else []
    return isinstance(made.handling, asyncio.CancelledError) or any(each is link for each in handled for link in chain)


def _relies_on_cancellations(made: MadeCall, cleanups: set[str], error: BaseException) -> bool:
    """Whether a call relies on earlier timeouts and cancellations. A clean-up that only re-raises does not."""
    if made.key not in cleanups:
        return not _is_passive(made.key)
    is_passed_on = isinstance(made.handling, asyncio.CancelledError) or any(
        made.handling in (each, each.__cause__) for each in with_members(error)
    )
    return bool(made.doubt) and not (made.undoes_nothing or is_passed_on)


def _doubt_what_was_undone(attempt: Attempt, ordinary: list[MadeCall], cleanups: list[MadeCall]) -> None:
    """Put in doubt each effect that ended before a clean-up."""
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


def _doubt_what_followed(attempt: Attempt, ordinary: list[MadeCall], fatal: list[str]) -> set[str]:
    """Put in doubt the effects that the node took outside any handler, after a call failed and before it raised.

    Each may be a clean-up, as after `gather(return_exceptions=True)`, or just the next piece of work, so a person must
    say. One with the name of an earlier call is taken for another round of a loop.
    """
    calls, suspects = attempt.task.calls, set[str]()
    if not (raised := next((each for each in attempt.raised if each.key in fatal), None)):
        return suspects
    before = attempt.calls_made[: raised.calls_before]
    names = {name_in(each.key) for each in before}
    origin = _lane_of(attempt, raised)
    effects = [each for each in ordinary if each.doubt and calls[each.key].result]
    for later in takewhile(lambda each: name_in(each.key) not in names, reversed(effects)):
        lane = _lane_at(later.lane, raised)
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


def _doubt(attempt: Attempt, undone: list[MadeCall], cleanup: MadeCall) -> None:
    for each in undone:
        if each.doubt and not attempt.call(each.key).doubt:
            attempt.record(each.key, records.Doubt(each.doubt(name_in(cleanup.key))))


def ask_about_doubts(attempt: Attempt) -> bool:
    """Ask about effects in doubt, and return True if the task must wait. A race could change if the node ran now."""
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


class ShownStep:
    """A step as a person is shown it. The attempt keeps this to its end, in case it fails, so it holds little."""

    __slots__ = ("_args", "_attempt", "_fn", "_keywords", "_name", "key")

    def __init__(self, attempt: Attempt, name: str, fn: Any, args: tuple[Any, ...]) -> None:
        self._attempt, self._name, self._args, self.key = attempt, name, args, ""
        self._fn = fn if args else None  # which only names them, and may close over a whole conversation
        self._keywords = getattr(fn, "keywords", {})

    def arguments(self) -> Json:
        return shown_arguments(self._fn, self._args, self._keywords, self._attempt.host.secrets)

    def question(self, prompt: str, schema: Json) -> Json:
        attempt = self._attempt
        return {
            "kind": "unknown_outcome",
            "prompt": prompt,
            "schema": schema,
            "tool": self._name,
            "arguments": attempt.host.secrets.scrubbed({"arguments": self.arguments()}, attempt.task)["arguments"],
            "key": attempt.id_for(self.key),
            "operation_id": attempt.call(self.key).operation,
        }

    def doubt(self, cleanup: str) -> Json:
        return self.question(still_stands(f"Step {self._name!r}", cleanup), {})


def still_stands(what: str, cleanup: str) -> str:
    """The question about an effect in doubt."""
    return (
        f"{what} succeeded, but then its node failed and called {cleanup!r}, which may have undone it. (A call that "
        "undoes nothing can say so, with undoes_nothing=True. To take a step back, give it undo= and call ctx.undo().) "
        "Does it still stand? If not, it is done again."
    )


def _is_passive(key: str) -> bool:
    return key.startswith((READ, TIMER)) or name_in(key) in (EMIT, SPEND)


def _depends_on_reads(key: str, call: CallState, fatal: list[str]) -> bool:
    """Whether the next attempt must replay this call, and so must get the same reads before it."""
    is_dropped = (call.fatal or key in fatal) and call.repeatable and not call.keyed
    return not (call.aside or is_dropped or _is_passive(key) or name_in(key) in (NOW, NEW_UUID))


def _ended_with(task: Any, error: BaseException) -> bool:
    return bool(task.done() and not task.cancelled() and task.exception() is error)
