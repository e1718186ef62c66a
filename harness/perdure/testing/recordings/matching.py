"""Holds one task to its recorded calls.

The calls are put in the task's journal before it runs, so the engine replays them as it would after a crash, races
included. But there, a call with no record is new work. Here it is a difference.
"""

import functools
import inspect
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import date, time
from typing import Any, NamedTuple, NoReturn, Protocol

from msgspec import UNSET

from perdure_checkpoint.codec import Codec, canonical_bytes
from perdure_checkpoint.errors import InvalidInput
from perdure_graph.calls import Attempt, Fingerprints, Lane, Matcher, RecordQuery, agree, digest, needs_replay
from perdure_graph.engine import Engine
from perdure_graph.progress import (
    APPROVE,
    ASK,
    EMIT,
    JOIN,
    SPEND,
    START_CHILD,
    TIMER,
    WAIT_FOR,
    WRITE,
    is_step_or_child,
    name_in,
    records,
)
from perdure_graph.redaction import HIDDEN

from . import format
from .deps import AbsentDeps, is_credential, leaves, texts_of
from .differences import RULE, Difference, changed_fields, compared, name_of_call, recorded_arguments, shown

_EPOCH_SECONDS = (1e9, 1e10)


def keyed(task: format.Task) -> dict[str, format.Call]:
    numbers = Counter[str]()
    found = {}
    for call in task.calls:
        numbers[stem := f"{call.call}#{call.fingerprint}"] += 1
        found[f"{stem}#{numbers[stem]}"] = call
    return found


def records_of(task_id: int, calls: dict[str, format.Call]) -> Iterator[records.CallRecord]:
    """Records that leave each call as the recording has it, with their outcomes in the same order."""
    events = []
    for number, (key, call) in enumerate(calls.items(), 1):
        began, ended = call.order or (number, number)
        events += [(began, False, key), (ended or began, True, key)]
    for _, is_end, key in sorted(events):
        for record in _ending(calls[key]) if is_end else _beginning(key, calls[key]):
            record.task, record.key = task_id, key
            yield record


def _beginning(key: str, call: format.Call) -> Iterator[records.CallRecord]:
    origin: dict[str, Any] = call.origin | {"format": 1 if call.origin.get("place", "") is None else records.FORMAT}
    if call.child:
        yield records.Child(call.child, **origin)
    elif not key.startswith("ctx."):
        yield records.Call(**origin)
    elif call.call == WAIT_FOR and not call.has_outcome and call.withdrawn is None:
        yield records.Rejected("", **origin)  # so that it begins to listen
    else:
        yield records.Revive(**origin)  # which says nothing but whose call it is
    if call.optional:
        yield records.Aside()


def _ending(call: format.Call) -> Iterator[records.CallRecord]:
    if call.call.startswith(START_CHILD):  # left open, so that the child is started
        return
    if call.returned is not UNSET:
        yield records.Result(call.returned, changes=call.changes)
    elif call.raised:
        yield records.Error(call.raised, changes=call.changes)
    elif call.expired or (call.order and call.order[1] and call.withdrawn is None):
        yield records.Ended()
    if call.expired:
        yield records.Expired()
    if call.withdrawn is not None:
        yield records.Withdraw(call.withdrawn)


class StepCall(NamedTuple):
    fn: Any
    args: tuple[Any, ...]

    def named(self) -> list[tuple[str, Any]]:
        """What its fingerprint covers, in that order. A keyword's own name is among them, and has no name."""
        fn = self.fn
        is_partial = isinstance(fn, functools.partial)
        try:
            names = list(inspect.signature(fn).parameters)
        except (TypeError, ValueError):
            names = []
        given = [*self.args, *(fn.args if is_partial else ())]
        named = [
            (names[n] if n < min(len(names), len(self.args)) else f"argument {n + 1}", value)
            for n, value in enumerate(given)
        ]
        for name, value in sorted(fn.keywords.items()) if is_partial else ():
            named += [("", name), (name, value)]
        return named


class Replay(Protocol):
    """What a task needs of the replay as a whole."""

    engine: Engine
    recording: format.Recording
    runs: dict[str, format.Run]
    check_prompts: bool
    excused_steps: set[str]  # whose arguments differ because `deps` does

    def stop(self, attempt: Attempt, difference: Difference) -> NoReturn: ...


class _Remembering(Fingerprints):
    """Keeps what each fingerprint was made of, to show it."""

    def __init__(self, inner: Fingerprints) -> None:
        self._inner = inner
        self.values: dict[str, Sequence[Any]] = {}
        self.on_next: Callable[[str], None] | None = None

    def of(self, values: Sequence[Any]) -> str:
        self.values[fingerprint := self._inner.of(values)] = values
        if check := self.on_next:
            self.on_next = None
            check(fingerprint)
        return fingerprint

    def serialize(self, value: Any) -> bytes:
        return self._inner.serialize(value)

    def is_from_deps(self, value: Any) -> bool:
        return self._inner.is_from_deps(value)


class RecordedCalls(Matcher):
    def __init__(self, attempt: Attempt, entry: format.Task, player: Replay) -> None:
        self._attempt, self._entry, self._player = attempt, entry, player
        self._fingerprints = attempt.fingerprints = _Remembering(attempt.fingerprints)
        super().__init__(attempt.task.calls, attempt.lanes, attempt.loop.time)
        self.recorded = keyed(entry)
        self._steps_of: dict[Lane, StepCall] = {}  # the last step that each lane has called
        # The node's own steps and questions, in order. A retry may have made them in another order than it has them.
        in_order = (
            key for key, call in self.recorded.items() if not call.origin.get("place") and _is_ordered(key, call)
        )
        self._in_order = deque(() if entry.retries else in_order)

    def before_step(self, lane: Lane, name: str, step: StepCall, call_id: str | None) -> None:
        self._steps_of[lane] = step
        if call_id is not None:
            key = f"{name}#={self._fingerprints.of([call_id])}#1"
            present = digest([self._fingerprints.serialize(value) for _, value in step.named()])
            if key in self.recorded and (state := self._attempt.call(key)).arguments != present:
                if not self._may_differ_by_deps(name, step, state.arguments or ""):
                    self._stop(self._other_step_arguments(self.recorded[key], step, state.arguments or ""))
                state.arguments = present

    def take(self, key: str, lane: Lane | None = None) -> bool:
        while self._in_order and self._in_order[0] not in self.unused:
            self._in_order.popleft()
        first = self._in_order[0] if self._in_order else key
        if lane and not lane.place and not lane.is_worker and first != key and key in self._in_order:
            self._stop(Difference(f"It skips {self._name(first)}, and goes on to {self._name(key)}."))
        if name_in(key) == WRITE:  # its key covers its items, and the fingerprint that is taken next their values
            self._fingerprints.on_next = functools.partial(self._check_written, key)
        return super().take(key, lane)

    def new_key(self, query: RecordQuery) -> str:
        """A call has found no record. It may still have one whose arguments cannot be compared."""
        if query.name in (EMIT, SPEND, TIMER) or self._will_be_refused(query):
            return super().new_key(query)
        attempt, lane = self._attempt, query.lane
        left = [key for key in self.unused if needs_replay(key, attempt.call(key))]
        own = [key for key in left if (attempt.call(key).place or "") == lane.place]
        alike = [key for key in (*own, *left) if name_in(key) == query.name]
        equal = [key for key in alike if key.startswith(f"{query.stem}#")]
        if found := next((key for key in equal if not self._other_captures(key, query)), None):
            return found
        if alike and not equal and "#=" not in query.stem and self._is_excused(alike[0], query):
            return alike[0]
        if RULE in query.name and own and own[0].startswith(query.name.partition(RULE)[0] + RULE):
            return own[0]  # its name covers the tool's arguments, which the call that comes next shows better
        if self._entry.ending == "unfinished" and not own:
            attempt.suspend()  # the recorded run had come no further
        present = name_of_call(query.name, self._prompt_of(query))
        if equal:
            self._stop(
                Difference(f"The function of {present} has other values.", *self._other_captures(equal[0], query))
            )
        if alike and (not own or own[0] == alike[0] or alike[0] not in own):
            self._stop(self._other_arguments(self.recorded[alike[0]], query))
        details = self._present_arguments(query)
        if own:
            self._stop(Difference(f"It comes to {present}, where the recording has {self._name(own[0])}.", *details))
        failed = [f"The recorded task failed here: {self._entry.failure.error}"] if self._entry.failure else []
        self._stop(Difference(f"It comes to {present}, which is not in the recording.", *details, *failed))

    def check_prompt(self, key: str, prompt: str) -> None:
        """An approval's key does not cover its wording."""
        call = self.recorded.get(key)
        if call and call.prompt not in (None, prompt) and not self._cannot_compare([call.prompt]):
            self._stop(Difference("The approval has another prompt.", *compared(call.prompt, prompt)))

    def check_end(self, *, only_main_lane: bool) -> None:
        """Raises `Difference`. A node that fails need not wait for its other coroutines."""
        for key in self.unused:
            call = self._attempt.call(key)
            if needs_replay(key, call) and not call.withdrawn and not (only_main_lane and call.place):
                raise Difference(f"It ends without {self._name(key)}, which the recording has.")

    def _check_written(self, key: str, fingerprint: str) -> None:
        """The engine lets a write's values hold the present time, so such values are not compared here either."""
        values, recorded = self._fingerprints.values[fingerprint], self._attempt.call(key).arguments
        if recorded not in (None, fingerprint) and not (_holds_a_time(values) or self._cannot_compare(values)):
            now = shown(values[0] if len(values) == 1 else list(values))
            self._stop(Difference("It writes another value to the store.", f"now: {now}"))

    def _will_be_refused(self, query: RecordQuery) -> bool:
        """A join of a run that does not exist, and a start with a bad input, raise and leave no record."""
        player = self._player
        if query.name == JOIN:
            return self._values_of(query)[0] not in (*player.runs, *player.recording.joined)
        if query.name.startswith(START_CHILD) and (plan := player.engine.catalog.find(query.name[len(START_CHILD) :])):
            try:
                plan.schema.first(plan.read_input(self._values_of(query)[0]))
            except InvalidInput:
                return self._values_of(query)[1] is None  # on a named thread, it may be only part of a state
        return False

    def _stop(self, difference: Difference) -> NoReturn:
        self._player.stop(self._attempt, difference)

    def _name(self, key: str) -> str:
        return name_of_call(self.recorded[key].call, self.recorded[key].prompt)

    def _values_of(self, query: RecordQuery) -> Sequence[Any]:
        if not query.name.startswith("ctx."):
            return [value for _, value in self._steps_of[query.lane].named()]
        return self._fingerprints.values.get(query.arguments or query.stem.rpartition("#")[2], ())

    def _prompt_of(self, query: RecordQuery) -> str | None:
        values = self._values_of(query)
        return values[0][0] if query.name in (ASK, APPROVE) else values[0] if query.name == WAIT_FOR else None

    def _is_excused(self, key: str, query: RecordQuery) -> bool:
        if not query.name.startswith("ctx."):
            return self._may_differ_by_deps(query.name, self._steps_of[query.lane], self.recorded[key].fingerprint)
        child = self._player.runs.get(self.recorded[key].child or "")
        is_prompt = bool(child and child.is_agent and not self._player.check_prompts)
        return is_prompt or self._cannot_compare([*self._values_of(query), self.recorded[key].prompt])

    def _may_differ_by_deps(self, name: str, step: StepCall, fingerprint: str) -> bool:
        """Not if a change of another argument explains the fingerprint. That search is made once for each step."""
        values, excused = [value for _, value in step.named()], self._player.excused_steps
        if not self._cannot_compare(values):
            return False
        if name not in excused:
            serialized = list(map(self._fingerprints.serialize, values))
            found = recorded_arguments(serialized, fingerprint, self._player.recording)
            if found and not self._cannot_compare([values[found[0]]]):
                return False
            excused.add(name)
        return True

    def _cannot_compare(self, values: Sequence[Any]) -> bool:
        """Whether any of these is text from `deps`, which a test has its own of, or holds a secret that was hidden.

        An object from `deps` is no reason, since a fingerprint leaves it out.
        """
        host = self._attempt.host
        parts = {id(part) for part in texts_of(host.deps)}
        for leaf in leaves(
            [each for each in values if isinstance(each, AbsentDeps) or not self._fingerprints.is_from_deps(each)]
        ):
            if id(leaf) in parts or (isinstance(leaf, AbsentDeps) and is_credential(leaf)):
                return True
            if isinstance(leaf, str | bytes):
                text = leaf if isinstance(leaf, str) else leaf.decode("latin-1")
                if HIDDEN in text and self._player.recording.has_hidden_secrets:
                    return True
                if host.secrets.scrubbed(text, only_credentials=True) != text:
                    return True
        return False

    def _other_captures(self, key: str, query: RecordQuery) -> list[str]:
        """A line for each variable of a step's function that differs."""
        recorded, present = self._attempt.call(key).captured or {}, query.captured or {}
        if not present:
            return []
        step = self._steps_of[query.lane]
        values = inspect.getclosurevars(step.fn).nonlocals if inspect.isfunction(step.fn) else {}
        changed = [name for name in present if not agree({name: recorded.get(name, {})}, {name: present[name]})]
        # The object of a method is usually a client, in whose place a test has a fake.
        changed = [
            name
            for name in changed
            if not (
                name.endswith("self")
                or isinstance(values.get(name), AbsentDeps)
                or self._cannot_compare([values.get(name)])
            )
        ]
        return [f"{name} has changed" + (f", to {shown(values[name])}" if name in values else "") for name in changed]

    def _present_arguments(self, query: RecordQuery) -> list[str]:
        if query.name.startswith("ctx."):
            return []
        listed = ", ".join(f"{name}={shown(value)}" for name, value in self._steps_of[query.lane].named() if name)
        return [f"now: {query.name}({listed[:400]})"] if listed else []

    def _other_arguments(self, call: format.Call, query: RecordQuery) -> Difference:
        if "#=" in query.stem:
            return Difference(f"The call_id of {name_of_call(call.call)} is not in the recording.")
        if not query.name.startswith("ctx."):
            return self._other_step_arguments(call, self._steps_of[query.lane], call.fingerprint)
        values, what = self._values_of(query), name_of_call(call.call)
        if call.call == ASK:
            kind = ["Its answer has another type."] if call.prompt == values[0][0] else []
            return Difference("It asks another question.", *kind or compared(call.prompt, values[0][0]))
        if call.call == APPROVE:
            lines = changed_fields(call.arguments or {}, values[0][1]) or [f"recorded: {shown(call.prompt)}"]
            return Difference(f"It asks to approve {values[0][0]!r} with other arguments.", *lines)
        if child := self._player.runs.get(call.child or ""):
            return Difference(f"The input of {what} differs.", *_changed_input(child, values[0]))
        return Difference(f"It comes to {what} with other arguments.", f"now: {shown(list(values))}")

    def _other_step_arguments(self, call: format.Call, step: StepCall, fingerprint: str) -> Difference:
        named, title = step.named(), f"Step {call.call!r} has other arguments."
        present = {name: value for name, value in named if name}
        serialized = [self._fingerprints.serialize(value) for _, value in named]
        known = Codec().decode_plainly(call.arguments) if isinstance(call.arguments, dict) else {}
        by_keyword = [canonical_bytes(part) for part in itertools.chain(*sorted(known.items()))]
        if digest(by_keyword) == fingerprint:
            return Difference(title, *changed_fields(known, present))
        if found := recorded_arguments(serialized, fingerprint, self._player.recording):
            (name, value), old = named[found[0]], found[1]
            return Difference(title, *changed_fields({name: old[0]} if old else {}, {name: value}))
        lines = changed_fields(known, {name: present[name] for name in known if name in present})
        listed = [f"  {name} = {shown(value)}" for name, value in present.items()]
        return Difference(title, *lines or ["The recording has only their fingerprint. Now they are:", *listed[:12]])


def _is_ordered(key: str, call: format.Call) -> bool:
    return (is_step_or_child(key) or call.call in (ASK, APPROVE)) and not call.optional and not call.origin.get("job")


def _changed_input(child: format.Run, given: Any) -> list[str]:
    decode = Codec().decode_plainly
    if child.is_agent:
        messages = decode(child.input.get("incoming") or child.changes.get("incoming", [None, []])[-1])
        said = [each.get("content") for each in messages if isinstance(each, dict)]
        now = [getattr(each, "content", each) for each in getattr(given, "messages", [given])]
        return compared(*(each[0] if len(each) == 1 else each for each in (said, now)))
    recorded = decode(child.input)
    if isinstance(given, dict) and (
        lines := changed_fields({name: recorded[name] for name in given if name in recorded}, given)
    ):
        return lines
    return compared(recorded, given)


def _holds_a_time(values: Sequence[Any]) -> bool:
    return any(
        isinstance(leaf, date | time)
        or (isinstance(leaf, str) and bool(format.TIME.search(leaf)))
        or (isinstance(leaf, int | float) and _EPOCH_SECONDS[0] < leaf < _EPOCH_SECONDS[1])
        for leaf in leaves(list(values))
    )
