"""Finds the record of each `ctx` call when a node runs again. A call must never take another call's record.

A call's key is `NAME#FINGERPRINT#N`: its name, a fingerprint of its arguments, and its number among equal calls. The
first two are its *stem*. Equal calls are told apart by what they capture, and by the lane that makes them. A call
takes, in this order:

1. a record of the job that its lane has taken from a queue, or else of its own lane;
2. a record that no other lane will come for: that lane has ended, has gone on to other work, or shares a queue with it.

While another lane may yet come for a record, the call waits to see. It is never time that decides: when the deadline
passes, the call has no record, and if it could repeat an effect then the run fails.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from ...progress import WRITE, CallState, is_denial, is_step_or_child, name_in, records
from .captures import Captured, agree
from .lanes import THREADS, Lane, Lanes, State

_NAMED = "#="  # begins the fingerprint of a call_id

Keys = OrderedDict[str, None]  # a set that keeps its order, and whose first member is quick to find


class Function(NamedTuple):
    """What a step calls."""

    label: str
    has_rival: Callable[[str], bool]  # whether the node has another function too, with that label


class Wanted(NamedTuple):
    """A call that is looking for its record."""

    lane: Lane
    stem: str
    captured: Captured | None = None
    has_arguments: bool = True  # plain ones, which say what it is about
    arguments: str | None = None  # with a call_id, their fingerprint
    function: Function | None = None

    @property
    def name(self) -> str:
        return self.stem.rpartition("#")[0]

    @property
    def has_subject(self) -> bool:
        """Whether anything says what it is about, so that an equal call is likely to be the same call."""
        return self.has_arguments or any((self.captured or {}).values())

    def fits(self, call: CallState) -> bool:
        """Whether a record with its stem captured the same. Format 1 noted nothing of that."""
        if self.function and call.place is not None:
            recorded = call.function or self.name
            if recorded != self.function.label and self.function.has_rival(recorded):
                return False
        if call.place is not None and not self.has_arguments and bool(call.captured) != bool(self.captured):
            return not any((call.captured or self.captured or {}).values())
        return agree(call.captured or {}, self.captured or {})


class Matcher:
    def __init__(self, calls: dict[str, CallState], lanes: Lanes, now: Callable[[], float]) -> None:
        self._calls, self._lanes, self._now = calls, lanes, now
        self.given: dict[str, records.Origin] = {}  # the keys given out so far, each with what a first record must say
        self.unused: Keys = OrderedDict()
        self._by_name: dict[str, Keys] = {}
        self._by_stem: dict[str, Keys] = {}
        self._by_lane: dict[tuple[str, str, str | None], Keys] = {}
        self._by_job: dict[tuple[str, str], Keys] = {}
        self._steps: Keys = OrderedDict()  # with children and denials: all that a new effect may be at odds with
        self._next: dict[str, int] = {}
        self._lanes_of_stem: dict[str, set[str]] = {}
        for key in sorted(calls, key=lambda key: (calls[key].began, int(key.rpartition("#")[2]))):
            call = calls[key]
            for keys in self._indexes(key):
                keys[key] = None
            self._lanes_of_stem.setdefault(_stem(key), set()).add(call.lane)
            if is_step_or_child(key) or is_denial(key, call):
                self._steps[key] = None
        self._recorded_lanes = {call.lane for call in calls.values()}
        self._has_format_1 = any(call.place is None for call in calls.values())

    # Giving out keys.

    def own(self, wanted: Wanted) -> str | None:
        """The record that the calling lane made itself."""
        lane, stem = wanted.lane, wanted.stem
        if self._has_format_1:
            self._lanes.note_former_fingerprint(lane)
        if not self._by_stem.get(stem):
            return None
        of_job = self._by_job.get((stem, lane.job), ()) if lane.job else ()
        if key := next((key for key in of_job if wanted.fits(self._calls[key])), None):
            return key
        if lane.follows:  # a worker stays with the records of the job that it has taken over
            later = (key for key in self._fitting(wanted, *lane.follows) if self._calls[key].began > lane.passed)
            if key := next(later, None):
                return key
        names = [(lane.fingerprint, lane.place), (lane.former_fingerprint, None), (lane.fingerprint, None)]
        return next((key for name in names for key in self._fitting(wanted, *name)), None)

    def free(self, wanted: Wanted) -> str | None:
        """A record of another lane that this call may take."""
        return next((key for key in self._equal(wanted) if self._may_take(self._calls[key], wanted)), None)

    def take(self, key: str, lane: Lane | None = None) -> bool:
        """Take a record, unless another call has."""
        if key not in self.unused:
            return False
        for keys in (*self._indexes(key), self._steps):
            keys.pop(key, None)
        self.given[key], call = {}, self._calls[key]
        if lane:
            is_own = call.place in (None, lane.place) or (call.lane == lane.fingerprint and not lane.is_worker)
            lane.passed, lane.follows = call.began, None if is_own else (call.lane, call.place)
        return True

    def new(self, wanted: Wanted) -> str:
        """A key that has no record."""
        lane, stem = wanted.lane, wanted.stem
        while True:
            self._next[stem] = self._next.get(stem, 0) + 1
            if (key := f"{stem}#{self._next[stem]}") not in self._calls:
                break
        self.given[key] = origin = records.Origin(format=records.FORMAT)
        if lane.fingerprint:
            origin["lane"] = lane.fingerprint
        if lane.place:
            origin["place"] = lane.place
        if lane.job:
            origin["job"] = lane.job
        if lane.children:
            origin["beside"] = True
        if wanted.function and wanted.function.label not in ("", wanted.name):
            origin["function"] = wanted.function.label
        if wanted.captured:
            origin["captured"] = wanted.captured
        if wanted.arguments:
            origin["arguments"] = wanted.arguments
        return key

    def next_of(self, stem: str) -> str:
        """For calls whose records are interchangeable."""
        if key := next(iter(self._by_stem.get(stem, ())), None):
            self.take(key)
            return key
        return self.new(Wanted(Lane(None, "", ""), stem))

    def passed_over(self, wanted: Wanted) -> str | None:
        """For a call with no record, its lane's next record of the same name, which that lane has now gone past."""
        lane = wanted.lane
        for key in self.unused_of(wanted.name):
            call = self._calls[key]
            if call.began > lane.passed and self._owner(call) is lane:
                lane.passed, lane.strayed = call.began, lane.strayed or wanted.has_subject
                return key
        return None

    def unused_of(self, name: str) -> Iterable[str]:
        return self._by_name.get(name, ())

    def has_unused(self, stem: str) -> bool:
        return bool(self._by_stem.get(stem))

    def is_replaying_format_1(self, lane: Lane) -> bool:
        """Whether a lane has yet to come to a call that it made in format 1, and so has been here before."""
        if not self._has_format_1:
            return False
        self._lanes.note_former_fingerprint(lane)
        ahead = (self._calls[key] for key in self.unused if not key.startswith("ctx.emit#"))
        return any(
            call.place is None
            and not (call.aside or 0 < call.began <= lane.passed)
            and (self._owner(call) is lane or (lane.parent is None and not lane.children))
            for call in ahead
        )

    # What a call that has no record of its own must wait for.

    def rivals(self, wanted: Wanted) -> Iterator[Lane]:
        """The lanes that have the first claim to a record which is equal to this call, unless another is free."""
        if not self.free(wanted):
            for key in self._equal(wanted):
                call = self._calls[key]
                is_effect = call.is_effect or key.startswith(WRITE)
                if (wanted.has_subject or is_effect) and (keeper := self.keeper(call)) is not wanted.lane:
                    yield from [keeper] if self._is_coming(keeper, call, wanted.lane) else ()

    def conflicts(self, wanted: Wanted, *, is_effect: bool) -> Iterator[str]:
        """The unused records that a new step or child could be a repeat of, or could overturn."""
        same_name = (key for key in self.unused_of(wanted.name) if key in self._steps)
        others = (key for key in self._steps if name_in(key) != wanted.name)
        for key in chain(same_name, others):
            if self._is_at_odds(key, wanted, is_effect) and not self._belongs_elsewhere(key, wanted):
                yield key

    def claimants(self, keys: Iterable[str], asker: Lane) -> Iterator[Lane]:
        """The lanes that may yet come for any of these records."""
        is_anyones = is_above = False
        for key in keys:
            keeper = self.keeper(call := self._calls[key])
            if keeper is not asker and self._is_coming(keeper, call, asker):
                yield keeper
            is_anyones |= keeper is asker or keeper.strayed or keeper.is_worker or not keeper.is_alive
            is_anyones |= self._owner(call) is None
            is_above |= keeper.is_above(asker)  # which may come to it once another of its coroutines has won a race
        for lane in self._lanes.living if is_anyones or is_above else ():
            if not is_anyones and (lane.children or lane.place == THREADS):
                continue
            is_at_work = lane.state not in (State.PARKED, State.WITHDRAWN) and not self._is_locked_out(lane, asker)
            if lane.place == THREADS or (lane is not asker and is_at_work and not self._waits_for(lane, asker)):
                yield lane

    def keeper(self, call: CallState) -> Lane:
        """The lane that made a record, or else the nearest that could still start that lane."""
        return self._owner(call) or self._nearest_above(call.place or "")

    def _nearest_above(self, place: str) -> Lane:
        while True:
            place = place.rpartition(".")[0]
            if (lane := self._lanes.by_place.get(place)) and lane.is_alive:
                return lane

    def sleeps(self, lane: Lane) -> bool:
        return lane.sleeps_until > self._now()

    def _owner(self, call: CallState) -> Lane | None:
        """The same lane; else one with the same fingerprint; else the one in its place, if that one is new."""
        lanes = self._lanes
        placed = None if call.place is None else lanes.by_place.get(call.place)
        if placed and placed.fingerprint == call.lane:
            return placed
        alike = lanes.by_fingerprint.get(call.lane, [])
        if alike and call.place and not placed:  # it may be still to come, in another part of the node
            above = self._nearest_above(call.place)
            alike = [lane for lane in alike if lane is above or above.is_above(lane)]
        if alike:
            return next((lane for lane in alike if lane.is_alive), alike[0])
        return placed if placed and placed.fingerprint not in self._recorded_lanes else None

    def _may_take(self, call: CallState, wanted: Wanted) -> bool:
        lane, owner = wanted.lane, self._owner(call)
        if owner is None:
            keeper = self.keeper(call)
            if call.place is None and lane.parent and lane.former_fingerprint not in self._recorded_lanes:
                return True  # format 1 has no places, so it is in any new lane's
            return (wanted.has_subject or lane.is_worker) and (keeper is lane or keeper.is_above(lane))
        is_exact = (owner.place, owner.fingerprint) == (call.place, call.lane)
        if owner is lane or owner.shares_work_with(lane) or (call.lane == lane.fingerprint and not is_exact):
            return True
        if owner.state is State.CANCELLED:  # the loser of a race, whose calls were its own
            return False
        if owner.is_above(lane):
            return not call.beside and not self.sleeps(owner) and (wanted.has_subject or call.is_effect)
        has_moved_on = not owner.is_alive or owner.strayed or (owner.is_bare and owner.state is not State.RUNNING)
        return has_moved_on and (wanted.has_subject or owner.code is lane.code)

    def _is_coming(self, keeper: Lane, call: CallState, asker: Lane) -> bool:
        if keeper.place == THREADS:
            return True
        if keeper.is_above(asker) and not call.beside and self._waits_for(keeper, asker):
            return False
        return keeper.is_alive and not self._is_locked_out(keeper, asker)

    def _waits_for(self, lane: Lane, asker: Lane) -> bool:
        return lane.is_above(asker) and lane.state is State.RUNNING and not self.sleeps(lane)

    def _is_locked_out(self, lane: Lane, asker: Lane) -> bool:
        return lane.state is State.RUNNING and not self.sleeps(lane) and lane.may_be_locked_out_by(asker)

    def _is_at_odds(self, key: str, wanted: Wanted, is_effect: bool) -> bool:
        call, has_same_name = self._calls[key], name_in(key) == wanted.name
        if _NAMED in key:  # which no call but its own can be, unless its name or its id was changed
            is_named = _NAMED in wanted.stem
            if is_named:
                is_renamed = _stem(key).rpartition("#")[2] == wanted.stem.rpartition("#")[2]
                return is_renamed and call.arguments == wanted.arguments and not call.aside
            return has_same_name and call.arguments == wanted.stem.rpartition("#")[2]
        if call.fatal and call.repeatable and not call.keyed:  # a call with other arguments may take its place
            return False
        if call.aside:
            return False
        if has_same_name or call.keyed or call.open or call.cleanup or is_denial(key, call):
            return True
        if call.is_effect and is_effect:
            return True
        # After a race, any step shows which way the node went.
        return wanted.lane.started > 0 and call.has_outcome and self._owner(call) is wanted.lane

    def _belongs_elsewhere(self, key: str, wanted: Wanted) -> bool:
        """Whether a record is surely not this call's, under other arguments or another name."""
        call, lane = self._calls[key], wanted.lane
        owner = self._owner(call) or self.keeper(call)
        if owner is lane or (owner.is_above(lane) and not self._owner(call)):
            return bool(call.withdrawn) and name_in(key) != wanted.name
        if owner.state is State.CANCELLED and not owner.is_worker:
            return True
        if not owner.is_alive or owner.strayed or owner.is_above(lane) or owner.place == THREADS:
            return False
        if name_in(key) != wanted.name and not owner.is_worker:
            return True
        # Each lane may make this very call, or a job may have moved to this lane. Records of several lanes would tell.
        is_equal = _stem(key) == wanted.stem and wanted.fits(call)
        if is_equal and call.is_effect and wanted.has_subject and len(self._lanes_of_stem[wanted.stem]) < 2:
            return False
        return self._is_locked_out(owner, lane)

    def _equal(self, wanted: Wanted) -> Iterator[str]:
        return (key for key in self._by_stem.get(wanted.stem, ()) if self._suits(self._calls[key], wanted))

    def _fitting(self, wanted: Wanted, fingerprint: str | None, place: str | None) -> Iterator[str]:
        keys = self._by_lane.get((wanted.stem, fingerprint or "", place), ()) if fingerprint is not None else ()
        return (key for key in keys if self._suits(self._calls[key], wanted))

    def _suits(self, call: CallState, wanted: Wanted) -> bool:
        holder = self._lanes.by_job.get(call.job) if call.job else None
        is_anothers = holder and holder is not wanted.lane and holder.is_alive and holder.job == call.job
        return not is_anothers and wanted.fits(call)

    def _indexes(self, key: str) -> list[Keys]:
        call, stem = self._calls[key], _stem(key)
        return [
            self.unused,
            self._by_name.setdefault(name_in(key), OrderedDict()),
            self._by_stem.setdefault(stem, OrderedDict()),
            self._by_lane.setdefault((stem, call.lane, call.place), OrderedDict()),
            *([self._by_job.setdefault((stem, call.job), OrderedDict())] if call.job else ()),
        ]


def named_stem(name: str, id_fingerprint: str) -> str:
    return f"{name}{_NAMED}{id_fingerprint}"


def _stem(key: str) -> str:
    return key.rpartition("#")[0]
