"""Where a run of an agent has got to, and what earlier tries of its node recorded about it.

The run begins with a step that is known by the agent's name and its prompt, and whose result is a random token. Each
later call has a call id made of that token and the call's place in the conversation. So no request is compared or
stored, and instructions, tools and settings may differ on a replay.
"""

import asyncio
import functools
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from perdure_checkpoint.system import escape_surrogates
from perdure_graph.errors import OutcomeUnknown, ReplayMismatch, storable_text

from ..agents import CallingNode, Message, without_secrets
from .calls import Call
from .crossing import Back, from_coroutine, from_thread
from .jobs import job_in, names_in
from .naming import Beginning, RunName, digest_of
from .objects import ChangeLog, Closures, ToolChanges, picture_of, places_changed, values_set
from .origins import Origin, names
from .replies import log_message
from .settings import OWN_RESULT
from .snapshots import Snapshot, of_a_call, of_a_job
from .trails import MODEL, FailedRuns, Place, Trail

# The names of steps. No tool's name has a space.
_RUN, _GIVEN, _HELD, _TAKEN = "agent run", "run's values", "call held back", "run taken over"
AWAITED = "earlier call awaited"


@dataclass
class _Position:
    """What a run keeps while its framework has paused it."""

    trail: Trail
    inherited: dict[Place, str] = field(default_factory=dict)  # the call ids in the trail when this run took it over
    token: str = ""
    turn: int = 0  # the number of the last reply, as it is in call ids
    received: int = 0  # how many replies have come
    asked_for: set[str] = field(default_factory=set)  # the ids of the last reply's calls
    occurrences: Counter[tuple[int, str]] = field(default_factory=Counter)
    may_be_a_repeat: bool = False  # of an earlier run, whose calls it cannot find


class RunRecords:
    """Gives each call of one run its call id, and looks up what is on record under those ids.

    Perdure's own adapters get it from `records_of`, for what only some frameworks need: approvals of their own, pauses,
    and tools that a deploy has removed.
    """

    def __init__(self, node: CallingNode, trail: Trail, context: Any, closures: Closures) -> None:
        self._origin, self._context, self._closures = trail.origin, context, closures
        self._variables: dict[str, Any] = {}  # that its tools close over
        self._node, self._lock, self._failed = node, asyncio.Lock(), FailedRuns(node)
        self._at, self._is_confirmed = _Position(trail), False
        self.lost: OutcomeUnknown | None = None  # a reply that was lost inside a step, after which it calls nothing

    @property
    def trail(self) -> Trail:
        return self._at.trail

    @property
    def may_be_a_repeat(self) -> bool:
        return self._at.may_be_a_repeat or self._failed.repeats_a_companion(self._origin)

    @property
    def origin(self) -> Origin:
        """Its own, where its trail may have that of a run which it took over."""
        return self._origin

    # For adapters. These may be called from any thread or event loop of the node.

    async def start(self, note: Any = None) -> Any:
        """Record that the run has begun, which its first call otherwise does. Returns the `note` of the first try."""
        return await from_coroutine(self._node, lambda _: self.ensure_started(note))

    def start_sync(self, note: Any = None) -> Any:
        return from_thread(self._node, lambda _: self.ensure_started(note))

    def notes_ahead(self) -> list[Any]:
        """Those of the runs that an earlier try began, and that this one has yet to come to."""
        stored = self._node.results_ahead(_RUN) if self._node.has_records else []
        return [began.note for each in stored if (began := Beginning.read(each))]

    def pause(self, thread: Hashable) -> None:
        """The framework has stopped the run, and may go on with it later under the name `thread`."""
        self._node.memory["paused run", thread] = self._at

    def resume(self, thread: Hashable) -> bool:
        """Become the run that was paused under this name. False if there is none in this try of the task."""
        paused = self._node.memory.pop(("paused run", thread), None)
        self._at = paused or self._at
        return paused is not None

    async def hold(self, call_id: str) -> None:
        """Record that the framework holds a call back for an approval of its own."""

        async def work(_: Back) -> None:
            await self.ensure_started()
            if not self._node.is_inside_step:
                await self._node.spending_step(_HELD, self._id(call_id, 0), _given)

        await from_coroutine(self._node, work)

    def was_held(self, name: str, call_id: str) -> bool:
        """Whether an earlier try held this call back at this point. Do so again, whatever the tool's flags now say."""
        if not (self._node.has_records and (held := self._node.position(_HELD, self._id(call_id, 0)))):
            return False
        return not 0 < self._node.position(name, self._coming_id(call_id)) < held

    def is_on_record(self, name: str, call_id: str) -> bool:
        """Whether an earlier try began this call of a tool, or asked for its approval."""
        return self._node.has_records and self.has(name, self._coming_id(call_id))

    async def removed_tools(self, offered: Collection[str], handoffs: Collection[str] | None = None) -> list[str]:
        """The tools that the next reply may call, because it is on record, but that the agent no longer has.

        Offer a stand-in for each, or the framework would tell the model that a call which was made is unknown. A
        framework that has `handoffs` gives their names, and those that are gone are then among the result.
        """
        if not self._at.token:  # on the first try too, so that the same coroutine begins the run on every try
            await self.start()
        if not self._node.has_records:
            return []
        calls, *_ = self._node.result_to_replay(MODEL, self._reply_id(1)) or ([], None)
        gone = [(call_id, name) for call_id, name in calls if name not in offered]
        made = {name for call_id, name in gone if self.has(name, self._id(call_id, 1, ahead=1))}
        if handoffs is not None and self._node.has_step(MODEL, self._reply_id(2)):
            made |= {name for _, name in gone if name not in handoffs}
        return sorted(made)

    # For the run itself, on the Runtime's event loop.

    def note_functions(self, functions: Mapping[str, Any]) -> None:
        """Those that the agent has as the run begins."""
        if not (self._origin.makeup or self._at.received):
            changed = {place.partition(".")[0] for place in ChangeLog.of(self._node).places}
            self._origin.makeup = self._closures.makeup(functions, changed)
            self._variables = self._closures.plain_values(functions.values())

    def context_now(self) -> Any:
        """A picture of it, less the ids of a try."""
        return job_in(picture_of(self._node, self._context))

    def changes_of(self, call: Call) -> ToolChanges:
        return ToolChanges(self._node, self._context, self._closures, call.name, call.function)

    def snapshot_for(self, call: Call) -> Snapshot:
        return of_a_call(self._node, self._context, self._origin.ids, self._closures.plain_values([call.function]))

    async def ensure_started(self, note: Any = None) -> Any:
        if self.lost:
            raise self.lost
        if not self._at.token:
            async with self._lock:
                if not self._at.token:
                    await self._begin(note)
        return self.trail.note

    async def next_reply(
        self, ask_model: Callable[[], Awaitable[Any]], leads_to_step: Callable[[], bool], instructions: str
    ) -> Any:
        """The data of the model's next reply.

        `ask_model` returns the id and name of each call in it, that data, and what the calls took from `instructions`.
        """
        if not self._at.received:
            await self._instructed(instructions)
            await self._require_same_values()
        at, node = self._at, self._node
        self._catch_up(lambda: at.received < len(at.trail.replies) or node.has_step(MODEL, self._reply_id(1)))
        at.turn += 1
        if at.received >= len(at.trail.replies):
            if node.is_inside_step:
                at.trail.add_reply(await ask_model())
            else:
                at.trail.add_reply(await node.spending_step(MODEL, self._reply_id(0), ask_model, leads_to_step))
        calls, data, *taken = at.trail.replies[at.received]
        await self._require_same_job([each for each in taken if not names(instructions, each)])
        at.received, at.asked_for = at.received + 1, {call_id for call_id, _ in calls}
        return data

    def next_call(self, what: str) -> tuple[Place, str]:
        """A framework may make a call again, as after an approval of its own, and some models repeat their ids."""
        at = self._at
        at.occurrences[at.turn, what] += 1
        occurrence = at.occurrences[at.turn, what]
        return (at.received, what, occurrence), self._id(what, occurrence)

    def next_step_of(self, call: Call) -> tuple[Place, str]:
        """As `next_call`, for a call of a tool that is a step."""
        at = self._at
        has_result = (at.received, call.id, at.occurrences[at.turn, call.id] + 1) in at.trail.results
        self._catch_up(lambda: has_result or self.is_on_record(call.name, call.id))
        return self.next_call(call.id)

    def inherited(self, place: Place) -> str | None:
        """The call id under which the run that this one took over began this call."""
        return self._at.inherited.get(place)

    def has(self, name: str, call_id: str) -> bool:
        node = self._node
        return node.has_step(name, call_id) or node.has_approval(call_id) or node.has_step(AWAITED, call_id)

    def was_passed_over(self, call: Call, place: Place, call_id: str) -> bool:
        """Whether this is a replay, and no earlier try began this call of the last reply."""
        is_first = place[2] == 1 and call.id in self._at.asked_for and place not in self._at.inherited
        return self._node.has_records and is_first and not self.has(call.name, call_id)

    def has_next_reply(self) -> bool:
        return self._node.has_step(MODEL, self._reply_id(1))

    def may_have_been_asked_about(self, call: Call) -> bool:
        """Whether the workflow may have been asking about this very call, for a flag that has since been dropped."""
        is_held = self._node.has_step(_HELD, self._id(call.id, 0))
        return not is_held and self._node.waited_after(MODEL, self._reply_id(0))

    async def _instructed(self, instructions: str) -> None:
        """A framework tells a run's instructions and tools only as it calls the model. They may show it is no retry."""
        origin, trail = self._origin, self.trail
        origin.instructions = instructions
        if not origin.has_same_agent(trail.origin):
            self._failed.add(trail, trail.origin.contexts[-1], self._node.undos)
            self._at = _Position(Trail(origin))
            await self._begin(trail.note, is_again=True)

    async def _require_same_job(self, missing: list[str]) -> None:
        """New code may reword its instructions. But if a value in a recorded call is gone, the job may be another."""
        if missing and self._node.has_records:
            await self._confirm(f"made a call with {missing[0]!r} from its instructions, which no longer have that")

    async def _require_same_values(self) -> None:
        """A run's records are not found by its tools' variables, nor by amounts and states, so those are checked here.

        The latter may rightly differ, as a balance does once it is paid, provided that something else names the job.
        """
        node, origin, token = self._node, self._origin, self._at.token
        now, loose = of_a_job(node, origin, self._context, self._variables)
        if node.is_inside_step or not now.places:
            return
        names = {} if node.is_long_lived(self._context) else names_in(origin.contexts[0])
        names |= {place: name for place, name in origin.ids.names.items() if place not in origin.ids.fresh}
        names |= {place: "" for place in now.places if place not in loose}
        job = digest_of([origin.agent, origin.timeless(repr([origin.said, origin.said_before, names]))])
        job, stored = await node.spending_step(_GIVEN, token, giving([job, now.to_store()]), lambda: True)
        if not node.has_records:
            return
        by_tools = {place for each in self._recorded_changes() for place in places_changed(each)}
        changed = [place for place in now.changed(stored, by_tools) if digest_of(place) in stored]
        if (names or origin.said_before) and not any(each[0] == job for each in node.results_ahead(_GIVEN)):
            changed = [place for place in changed if place not in loose]
        if changed:
            await self._confirm(f"has other values than on an earlier try: {now.described(changed, stored)}")

    async def _confirm(self, what: str) -> None:
        node = self._node
        if not self._is_confirmed:
            why = without_secrets(node.ctx, f"Agent {self._origin.agent!r} {what}.")
            self._is_confirmed = await node.confirm(f"{why} Is it still the same job?", self._at.token)
            if not self._is_confirmed:
                remedy = "Take the jobs from a step, so that a replay has the same ones. Then resume."
                node.fail(ReplayMismatch(f"{why} So its records are those of another job. {remedy}"))

    async def _begin(self, note: Any, *, is_again: bool = False) -> None:
        at, node, origin = self._at, self._node, self.trail.origin
        name = RunName(node, origin, self._context, self._set_by_tools(), _unused_runs(node))
        if not is_again:
            self._failed.note_begun(origin)

        async def begin(agent: str, prompt: str) -> Any:
            if origin.said and not is_again:
                log_message(node, Message(role="user", content=escape_surrogates(origin.said)), in_step=True)
            # On a replay the clock may make two prompts equal that were not, so what they showed is recorded.
            retried = self._failed.given_the_same(origin)
            about = name.shown, retried, name.replaces_another, agent, name.names_to_store(), name.messages.to_store
            return list(Beginning(secrets.token_hex(6), note, *about))

        known_by = functools.partial(begin, agent=origin.agent, prompt=name.digest)
        stored = await (known_by() if node.is_inside_step else node.naming_step(_RUN, known_by, name))
        began = Beginning.read(stored) or Beginning(str(await node.ctx.uuid()), None, may_be_a_repeat=True)
        if trail := self._failed.take_over(began.retried):
            at.trail, at.inherited = trail, {place: past.call_id for place, past in trail.calls.items()}
        at.token, at.may_be_a_repeat, at.trail.id = began.token, began.may_be_a_repeat, at.trail.id or began.token
        if (earlier := at.trail.token) and not node.is_inside_step:
            await node.spending_step(_TAKEN, earlier, functools.partial(_given, at.token))
        at.trail.token, at.trail.note = at.token, at.trail.note or began.note

    def _set_by_tools(self) -> set[tuple[str, str]]:
        """Each name that a recorded call put in a context, with its place."""
        values = (each for record in self._recorded_changes() for each in values_set(record))
        return {name for place, data in values for name in names_in(data, place).items()}

    def _recorded_changes(self) -> list[Any]:
        """They are read as the node's first run begins, before any call is replayed."""
        if not self._node.has_records:
            return []
        if "recorded changes" not in self._node.memory:
            self._node.memory["recorded changes"] = list(self._changes_ahead())
        found: list[Any] = self._node.memory["recorded changes"]
        return found

    def _changes_ahead(self) -> Iterator[Any]:
        node = self._node
        replies = (each for each in node.results_ahead(MODEL) if isinstance(each, list) and each)
        for tool in {name for calls, *_ in replies for _, name in calls}:
            for stored in node.results_ahead(tool):
                if isinstance(stored, dict) and OWN_RESULT in stored and "changes" in stored:
                    yield node.decoded(stored["changes"])

    def _catch_up(self, is_recorded: Callable[[], bool]) -> None:
        """If a replay gets past where this run once failed, go on with the records of the run that took it over.

        What it has from a run that it took over itself counts as recorded.
        """
        at = self._at
        while self._node.has_records and (later := self._node.result_to_replay(_TAKEN, at.token)):
            if is_recorded():
                return
            at.token, at.turn = later, at.received

    def _reply_id(self, ahead: int) -> str:
        return f"{self._at.token}/{self._at.turn + ahead}"

    def _id(self, what: str, occurrence: int, ahead: int = 0) -> str:
        return f"{self._reply_id(ahead)}/{storable_text(what)[-300:]}/{occurrence}"

    def _coming_id(self, call_id: str) -> str:
        return self._id(call_id, self._at.occurrences[self._at.turn, call_id] + 1)


def replies_ahead(node: CallingNode) -> list[Any]:
    """The data of the replies that an earlier try got, and that this one has yet to come to."""
    stored = node.results_ahead(MODEL) if node.has_records else []
    return [each[1] for each in stored if isinstance(each, list) and len(each) > 1]


def _unused_runs(node: CallingNode) -> list[Beginning]:
    """With those that a person has called another job, since a run that fits one still gets it."""
    stored = node.results_ahead(_RUN, set_aside_too=True) if node.has_records else []
    return [began for each in stored if (began := Beginning.read(each))]


def giving(value: Any) -> Callable[[], Awaitable[Any]]:
    """The function of a step that only records a value. That is no argument, since a replay may have another."""

    async def give() -> Any:
        return value

    return give


async def _given(value: Any = None) -> Any:
    return value
