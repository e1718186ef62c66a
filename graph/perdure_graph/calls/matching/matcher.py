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

from ...progress import EMIT, SPEND, WRITE, CallState, is_denial, is_step_or_child, name_in, records
from .captures import Captured, agree
from .lanes import THREADS, Lane, Lanes, State

_NAMED = "#="  # begins the fingerprint of a call_id

Keys = OrderedDict[str, None]  # a set that keeps its order, and whose first member is quick to find


class Function(NamedTuple):
    """What a step calls."""

    label: str
    has_rival: Callable[[str], bool]  # whether the node has another function too, with that label


class RecordQuery(NamedTuple):
    """A call that is looking for its record."""

    lane: Lane
    stem: str
    captured: Captured | None = None
    has_arguments: bool = True  # whether it has any that a fingerprint covers
    arguments: str | None = None  # with a call_id, their fingerprint
    function: Function | None = None
    is_told_by_arguments: bool = False  # it has a call_id, and its arguments say all else that there is to say of it

    @property
    def name(self) -> str:
        return self.stem.rpartition("#")[0]

    @property
    def has_subject(self) -> bool:
        """Whether it has arguments or captured values, so that an equal call is likely to be the same call."""
        return self.has_arguments or any((self.captured or {}).values())

    def fits(self, call: CallState) -> bool:
        """Whether a record with the same stem has the same function and captured values. Format 1 stored neither."""
        if self.function and call.place is not None:
            recorded = call.function or self.name
            if recorded != self.function.label and self.function.has_rival(recorded):
                return False
        if call.place is not None and not self.has_arguments and bool(call.captured) != bool(self.captured):
            return not any((call.captured or self.captured or {}).values())
        return agree(call.captured or {}, self.captured or {})


class Matcher:
    def __init__(
        self, calls: dict[str, CallState], lanes: Lanes, now: Callable[[], float], numbered_from: int = 0
    ) -> None:
        self._calls, self._lanes, self._now, self.numbered_from = calls, lanes, now, numbered_from
        self.origins: dict[
            str, records.Origin
        ] = {}  # the keys given out so far, each with what a first record must say
        self.unused: Keys = OrderedDict()
        self._by_name: dict[str, Keys] = {}
        self._by_stem: dict[str, Keys] = {}
        self._by_lane: dict[tuple[str, str, str | None], Keys] = {}
        self._by_job: dict[tuple[str, str], Keys] = {}
        self._steps: Keys = OrderedDict()  # unused steps, children and denials: what a new effect may conflict with
        self._next: dict[str, int] = {}
        self._recorded: dict[str, list[CallState]] = {}  # by stem, whether used or not
        for key in sorted(calls, key=lambda key: (calls[key].began, int(key.rpartition("#")[2]))):
            call = calls[key]
            for keys in self._indexes(key):
                keys[key] = None
            self._recorded.setdefault(stem_of(key), []).append(call)
            if is_step_or_child(key) or is_denial(key, call):
                self._steps[key] = None
        self._recorded_lanes = {call.lane for call in calls.values()}
        self._recorded_places = {(call.lane, call.place) for call in calls.values()}
        self._has_format_1 = any(call.place is None for call in calls.values())
        # A timer has expired that did not before, or a call was cancelled before it knew whether it had a record.
        self.has_new_cancellations = False
        self.has_overrun = False  # a timer has expired at a place that an earlier try passed in time

    # Giving out keys.

    def own_record(self, query: RecordQuery) -> str | None:
        """The record that the calling lane made itself."""
        lane, stem = query.lane, query.stem
        if self._has_format_1:
            self._lanes.note_former_fingerprint(lane)
        if not self._by_stem.get(stem):
            return None
        of_job = self._by_job.get((stem, lane.job), ()) if lane.job else ()
        if key := next((key for key in of_job if query.fits(self._calls[key])), None):
            return key
        if lane.follows:  # a worker stays with the records of the job that it has taken over
            later = (key for key in self._records_of_lane(query, *lane.follows) if self._calls[key].began > lane.passed)
            if key := next(later, None):
                return key
        names = [(lane.fingerprint, lane.place), (lane.former_fingerprint, None), (lane.fingerprint, None)]
        return next((key for name in names for key in self._records_of_lane(query, *name)), None)

    def free_record(self, query: RecordQuery, skipped: str | None = None) -> str | None:
        """A record of another lane that this call may take. It prefers `skipped`, which `skip_record` gave."""
        keys = self._equal_records(query)
        if skipped and skipped in self._by_stem[query.stem] and self._is_available(self._calls[skipped], query):
            keys = chain([skipped], keys)
        return next((key for key in keys if self._may_take(self._calls[key], query)), None)

    def take(self, key: str, lane: Lane | None = None) -> bool:
        """Mark a record as used by this lane. False if there is no such record, or another call has it."""
        if key not in self._by_stem.get(stem_of(key), ()):
            return False
        for keys in (*self._indexes(key), self._steps):
            keys.pop(key, None)
        self.origins[key], call = {}, self._calls[key]
        if lane:
            is_own = call.place in (None, lane.place) or (call.lane == lane.fingerprint and not lane.is_worker)
            lane.passed, lane.follows = call.began, None if is_own else (call.lane, call.place)
        return True

    def give_back(self, key: str) -> None:
        """Let an equal call take this record after all. It stays out of `unused`, since there may be no such call."""
        for keys in self._indexes_by_stem(key):
            keys[key] = None
            keys.move_to_end(key, last=False)

    def new_key(self, query: RecordQuery) -> str:
        """A key that has no record."""
        lane, stem = query.lane, query.stem
        while True:
            self._next[stem] = self._next.get(stem, self.numbered_from) + 1
            if (key := f"{stem}#{self._next[stem]}") not in self._calls:
                break
        self.origins[key] = origin = records.Origin(format=records.FORMAT)
        if lane.fingerprint:
            origin["lane"] = lane.fingerprint
        if lane.place:
            origin["place"] = lane.place
        if lane.job:
            origin["job"] = lane.job
        if lane.children:
            origin["beside"] = True
        if query.function and query.function.label not in ("", query.name):
            origin["function"] = query.function.label
        if query.captured:
            origin["captured"] = query.captured
        if query.arguments:
            origin["arguments"] = query.arguments
        return key

    def next_key(self, stem: str) -> str:
        """The next recorded key with this stem, or a new one. For calls such as `emit`, whose lane does not matter."""
        if key := next(iter(self._by_stem.get(stem, ())), None):
            self.take(key)
            return key
        return self.new_key(RecordQuery(Lane(None, "", ""), stem))

    def skip_record(self, query: RecordQuery) -> str | None:
        """For a call with no record, mark its lane as past its next record of that name, and return that key."""
        lane = query.lane
        for key in self.unused_of(query.name):
            call = self._calls[key]
            if call.began > lane.passed and self._owner(call) is lane:
                lane.passed, lane.has_diverged = call.began, lane.has_diverged or query.has_subject
                return key
        return None

    def unused_of(self, name: str) -> Iterable[str]:
        return self._by_name.get(name, ())

    def has_recorded(self, name: str) -> bool:
        return name in self._by_name

    def has_unused(self, stem: str) -> bool:
        return bool(self._by_stem.get(stem))

    def is_replaying(self, lane: Lane) -> bool:
        """Whether a lane has records ahead of it, which shows that an earlier try went past this point."""
        return any(self._ahead_of(lane)) or self.is_replaying_format_1(lane)

    def was_in_time(self, lane: Lane, expiry: str | None) -> bool:
        """Whether an earlier try got further, in this lane or below it, before its timer expired or if it never did.

        `expiry` is the key of that timer's record. Format 1 had no such records.
        """
        if lane.has_new_calls or self._has_format_1:
            return False
        lanes = (each for each in self._lanes.living if each is lane or lane.is_above(each))
        ahead = (self._calls[key] for each in lanes for key in self._ahead_of(each))
        return any(not expiry or call.began < self._calls[expiry].began for call in ahead)

    def _ahead_of(self, lane: Lane) -> Iterator[str]:
        for key in self.unused:
            call = self._calls[key]
            if (
                not call.aside
                and call.began > lane.passed
                and (lane.parent is None or name_in(key) not in (EMIT, SPEND))
            ):
                expected = self.expected_lane(call)
                is_after_it = expected.is_above(lane) and self._owner(call) is expected and not call.beside
                if expected is lane or is_after_it:
                    yield key

    def is_replaying_format_1(self, lane: Lane) -> bool:
        """Whether a lane still has format 1 records ahead of it, which shows that it has run this code before."""
        if not self._has_format_1:
            return False
        self._lanes.note_former_fingerprint(lane)
        ahead = (self._calls[key] for key in self.unused if name_in(key) != EMIT)
        return any(
            call.place is None
            and not (call.aside or 0 < call.began <= lane.passed)
            and (self._owner(call) is lane or (lane.parent is None and not lane.children))
            for call in ahead
        )

    # What a call that has no record of its own must wait for.

    def rivals(self, query: RecordQuery) -> Iterator[Lane]:
        """The lanes that have the first claim to a record which is equal to this call, unless another is free."""
        if not self.free_record(query):
            for key in self._equal_records(query):
                call = self._calls[key]
                is_effect = call.is_effect or key.startswith(WRITE)
                if (query.has_subject or is_effect) and (expected := self.expected_lane(call)) is not query.lane:
                    yield from [expected] if self._is_coming(expected, call, query.lane) else ()

    def conflicts(self, query: RecordQuery, *, is_effect: bool) -> Iterator[str]:
        """The unused records that a new step or child could be a repeat of, or could overturn."""
        same_name = (key for key in self.unused_of(query.name) if key in self._steps)
        others = (key for key in self._steps if name_in(key) != query.name)
        for key in chain(same_name, others):
            if self._conflicts_with(key, query, is_effect) and not self._belongs_elsewhere(key, query):
                yield key
        # An earlier try went past here without it, so it may retry a step that has just been replayed.
        if is_effect and (self.has_overrun or self._equals_a_recorded_effect(query)):
            yield from self._ahead_of(query.lane)

    def _equals_a_recorded_effect(self, query: RecordQuery) -> bool:
        calls = self._recorded.get(query.stem, ())
        return any(call.is_effect and call.result and not call.aside and query.fits(call) for call in calls)

    def claimants(self, keys: Iterable[str], asker: Lane) -> Iterator[Lane]:
        """The lanes that may yet come for any of these records."""
        is_open_to_all = is_above = False
        for key in keys:
            expected = self.expected_lane(call := self._calls[key])
            if expected is not asker and self._is_coming(expected, call, asker):
                yield expected
            is_open_to_all |= expected is asker or expected.has_diverged or expected.is_worker or not expected.is_alive
            is_open_to_all |= self._owner(call) is None
            is_above |= expected.is_above(asker)  # which may come to it once another of its coroutines has won a race
        for lane in self._lanes.living if is_open_to_all or is_above else ():
            if not is_open_to_all and (lane.children or lane.place == THREADS):
                continue
            is_at_work = lane.state not in (State.PARKED, State.WITHDRAWN) and not self._is_locked_out(lane, asker)
            if lane.place == THREADS or (lane is not asker and is_at_work and not self._waits_for(lane, asker)):
                yield lane

    def expected_lane(self, call: CallState) -> Lane:
        """The lane that should replay a record: the one that made it, or the nearest that could still start it."""
        owner = self._owner(call)
        # An equal lane that has ended with records of its own was an earlier round of a loop.
        is_to_come = call.place and call.place not in self._lanes.by_place
        if not owner or (
            is_to_come and not owner.is_alive and (owner.fingerprint, owner.place) in self._recorded_places
        ):
            return self._nearest_above(call.place or "")
        return owner

    def _nearest_above(self, place: str) -> Lane:
        while True:
            place = place.rpartition(".")[0]
            if (lane := self._lanes.by_place.get(place)) and lane.is_alive:
                return lane

    def sleeps(self, lane: Lane) -> bool:
        return lane.sleeps_until > self._now()

    def _owner(self, call: CallState) -> Lane | None:
        """This attempt's lane for a record: the one with its place and fingerprint, its fingerprint, or its place."""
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

    def _may_take(self, call: CallState, query: RecordQuery) -> bool:
        """Whether a call may take an equal record of another lane, because that lane will not come for it."""
        lane, owner = query.lane, self._owner(call)
        if owner is None:
            expected = self.expected_lane(call)
            if call.place is None and lane.parent and lane.former_fingerprint not in self._recorded_lanes:
                return True  # format 1 has no places, so it is in any new lane's
            return (query.has_subject or lane.is_worker) and (expected is lane or expected.is_above(lane))
        is_exact = (owner.place, owner.fingerprint) == (call.place, call.lane)
        if owner is lane or owner.shares_work_with(lane) or (call.lane == lane.fingerprint and not is_exact):
            return True
        if self._lost_a_race(owner, call):
            return False
        if owner.is_above(lane):
            return not call.beside and not self.sleeps(owner) and (query.has_subject or call.is_effect)
        has_moved_on = (
            not owner.is_alive or owner.has_diverged or (owner.is_single_call and owner.state is not State.RUNNING)
        )
        return has_moved_on and (query.has_subject or owner.code is lane.code)

    def _lost_a_race(self, owner: Lane, call: CallState) -> bool:
        """Whether a record's lane was cancelled as on the earlier try, so that no other lane is doing its work.

        After a new cancellation, the lane may have been cut short on this try alone, and be retried by another.
        """
        may_be_new = self.has_new_cancellations and call.place is not None and not call.withdrawn
        return owner.state is State.CANCELLED and not may_be_new

    def _is_coming(self, expected: Lane, call: CallState, asker: Lane) -> bool:
        """Whether a lane can still reach its record. It cannot if it is blocked by the lane that asks."""
        if expected.place == THREADS:
            return True
        if expected.is_above(asker) and not call.beside and self._waits_for(expected, asker):
            return False
        return expected.is_alive and not self._is_locked_out(expected, asker)

    def _waits_for(self, lane: Lane, asker: Lane) -> bool:
        return lane.is_above(asker) and lane.state is State.RUNNING and not self.sleeps(lane)

    def _is_locked_out(self, lane: Lane, asker: Lane) -> bool:
        return lane.state is State.RUNNING and not self.sleeps(lane) and lane.may_be_locked_out_by(asker)

    def _conflicts_with(self, key: str, query: RecordQuery, is_effect: bool) -> bool:
        """Whether an unused record could be this call with other arguments or another name, or forbids it."""
        call, has_same_name = self._calls[key], name_in(key) == query.name
        if _NAMED in key:  # a record with a call_id conflicts only if the code changed the call's name or its id
            if _NAMED in query.stem:
                is_renamed = stem_of(key).rpartition("#")[2] == query.stem.rpartition("#")[2]
                has_new_id = has_same_name and query.is_told_by_arguments and is_effect and call.is_effect
                return (is_renamed or has_new_id) and call.arguments == query.arguments and not call.aside
            return has_same_name and call.arguments == query.stem.rpartition("#")[2]
        if call.fatal and call.repeatable and not call.keyed:  # a call with other arguments may take its place
            return False
        if call.aside:
            return False
        if has_same_name or call.keyed or call.open or call.cleanup or is_denial(key, call):
            return True
        if call.is_effect and is_effect:
            return True
        # After a race, any step shows which way the node went.
        return query.lane.started > 0 and call.has_outcome and self._owner(call) is query.lane

    def _belongs_elsewhere(self, key: str, query: RecordQuery) -> bool:
        """Whether a record is surely not this call's, under other arguments or another name."""
        call, lane = self._calls[key], query.lane
        owner = self._owner(call) or self.expected_lane(call)
        if owner is lane or (owner.is_above(lane) and not self._owner(call)):
            return bool(call.withdrawn) and name_in(key) != query.name
        if self._lost_a_race(owner, call) and not owner.is_worker:
            return True
        if not owner.is_alive or owner.has_diverged or owner.is_above(lane) or owner.place == THREADS:
            return False
        if name_in(key) != query.name and not owner.is_worker:
            return True
        # If only one lane recorded this effect, its job may have moved here. If several did, each makes its own.
        is_equal = stem_of(key) == query.stem and query.fits(call)
        is_effect = is_equal and call.is_effect and query.has_subject
        if is_effect and all(other.lane == call.lane for other in self._recorded[query.stem]):
            return False
        return self._is_locked_out(owner, lane)

    def _equal_records(self, query: RecordQuery) -> Iterator[str]:
        return (key for key in self._by_stem.get(query.stem, ()) if self._is_available(self._calls[key], query))

    def _records_of_lane(self, query: RecordQuery, fingerprint: str | None, place: str | None) -> Iterator[str]:
        keys = self._by_lane.get((query.stem, fingerprint or "", place), ()) if fingerprint is not None else ()
        return (key for key in keys if self._is_available(self._calls[key], query))

    def _is_available(self, call: CallState, query: RecordQuery) -> bool:
        holder = self._lanes.by_job.get(call.job) if call.job else None
        is_reserved = holder and holder is not query.lane and holder.is_alive and holder.job == call.job
        return not is_reserved and query.fits(call)

    def _indexes(self, key: str) -> list[Keys]:
        return [self.unused, self._by_name.setdefault(name_in(key), OrderedDict()), *self._indexes_by_stem(key)]

    def _indexes_by_stem(self, key: str) -> list[Keys]:
        call, stem = self._calls[key], stem_of(key)
        return [
            self._by_stem.setdefault(stem, OrderedDict()),
            self._by_lane.setdefault((stem, call.lane, call.place), OrderedDict()),
            *([self._by_job.setdefault((stem, call.job), OrderedDict())] if call.job else ()),
        ]


def named_stem(name: str, id_fingerprint: str) -> str:
    return f"{name}{_NAMED}{id_fingerprint}"


def stem_of(key: str) -> str:
    return key.rpartition("#")[0]
