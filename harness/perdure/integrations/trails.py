"""What each run of an agent has done, kept in memory so that a later run in this try of the task does not repeat it.

Code that retries a whole agent gets new replies from the model, which would make each call again. So a run that is
given exactly what a failed one was takes over that one's trail. The calls of any other run are compared with those
that failed runs left behind. A replay builds the same trails, since it comes to the same errors and timeouts.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeAlias

from perdure_graph.progress import is_step_or_child, name_in

from ..agents import CallingNode
from .calls import Call, Result
from .origins import Origin, Words

MODEL = "model call"  # the name of that step

Place: TypeAlias = tuple[int, str, int]  # how many replies came before a call, its id, and which occurrence of that


@dataclass(eq=False)
class PastCall:
    """A call of a tool that has begun, and so may have taken effect."""

    call: Call  # as the model wrote it
    edited: Mapping[str, Any] | None
    call_id: str  # of its step
    origin: Origin
    options: Mapping[str, Any]
    undos: int  # how often the node had called `ctx.undo` by then
    is_recorded: bool  # which it is not inside a step
    result: Result | None = None
    is_abandoned: bool = False  # its run has failed, and no later run has been given its result
    apart: list[Words] = field(default_factory=list)  # what set it apart from each call that a person has allowed
    stopped: set[str] = field(default_factory=set)  # the steps that have been put in doubt because of it

    @cached_property
    def words(self) -> Words:
        return self.origin.words_with(self.edited or self.call.arguments)

    @property
    def may_stand(self) -> bool:
        return self.is_abandoned and not (self.result and self.result.is_error)

    def may_be_repeated_by(self, words: Words) -> bool:
        """False only for a call that has none of the words which set this one apart from an allowed call.

        Each allowed call is taken alone. Several together could leave no word but an id that is new on every try.
        """
        return all(apart.in_common(words) for apart in self.apart)

    def set_apart_from(self, words: Words) -> Words | None:
        """Nothing is learnt from an equal call, since the two runs may then differ only in the id of a try."""
        return apart if (apart := self.words - words).in_call else None

    def note_allowed(self, words: Words) -> None:
        if apart := self.set_apart_from(words):
            self.apart.append(apart)


@dataclass(eq=False)
class Trail:
    origin: Origin
    id: str = ""  # the token of the run that began it
    token: str = ""  # of the run that has it now
    note: Any = None
    kept: dict[str, Any] = field(default_factory=dict)  # by the adapter, for a run that takes this over
    replies: list[Any] = field(default_factory=list)
    decisions: dict[Place, Any] = field(default_factory=dict)  # of approvers
    calls: dict[Place, PastCall] = field(default_factory=dict)
    inner_calls: list[PastCall] = field(default_factory=list)  # of the agents in its tools that are not steps
    results: dict[Place, Result] = field(default_factory=dict)
    changes: dict[Place, Any] = field(default_factory=dict)  # the records of `ToolChanges`
    errors: dict[Place, Result] = field(default_factory=dict)

    def add_reply(self, reply: Any) -> None:
        """The framework has evidently handled the errors before it, so they are results too."""
        self.replies.append(reply)
        for place, error in self.errors.items():
            self.add_result(place, error)
        self.errors = {}

    def add_result(self, place: Place, result: Result) -> None:
        self.results[place] = result
        if place in self.calls:
            self.calls[place].result = result

    def trim(self) -> bool:
        """Drop the replies after the last call of a tool, since a retry wants better ones. False if none came."""
        turns = [place[0] for place in (*self.calls, *self.results, *self.decisions)]
        del self.replies[max(turns, default=0) :]
        self.errors = {}
        return bool(turns or self.inner_calls)


class FailedRuns:
    """The runs that have failed in this try of a node.

    Those inside steps have no records. So they neither take over a run outside, nor share results with one.
    """

    def __init__(self, node: CallingNode) -> None:
        self._node = node
        self._trails: list[tuple[int, Trail]] = node.memory.setdefault(("failed runs", node.is_inside_step), [])
        self._calls: list[PastCall] = node.memory.setdefault("abandoned calls", [])
        self._failures: set[Origin] = node.memory.setdefault("failures", set())
        self._tool_steps: set[str] = node.memory.setdefault("tool steps", set())
        # By agent and prompt: each run, with how many failures there had been when it began.
        self._begun: dict[Any, list[tuple[Origin, int]]] = node.memory.setdefault("runs begun", {})

    def add(self, trail: Trail, context: Any, undos: int) -> None:
        """`context` is a picture of the run's context now, and `undos` is what the node's count was when it began."""
        if trail.trim():
            trail.origin.contexts.append(context)
            self._trails.append((undos, trail))
        for past in (*trail.calls.values(), *trail.inner_calls):
            if not past.is_abandoned:
                past.is_abandoned = True
                self._calls.append(past)

    def given_the_same(self, origin: Origin) -> str | None:
        """The id of the trail of a failed run that was given the same, unless what it did has since been undone."""
        for undos, trail in self._trails:
            earlier = trail.origin
            # A run's tools may not be known yet. It gives the trail back if they turn out to differ.
            may_be_alike = origin.has_same_agent(earlier) or (earlier.makeup and not origin.makeup)
            is_same = earlier.given == origin.given and may_be_alike
            if is_same and origin.contexts[0] in earlier.contexts and undos == self._node.undos:
                return trail.id
        return None

    def note_failed(self, origin: Origin) -> None:
        self._failures.add(origin)

    def note_begun(self, origin: Origin) -> None:
        runs = self._begun.setdefault((origin.agent, origin.timeless(origin.said)), [])
        runs.append((origin, self._count_failures()))

    def note_tool_step(self, tool: str, call_id: str) -> None:
        self._tool_steps.add(self._node._key(tool, call_id))

    def _count_failures(self) -> int:
        """Of runs, and of the node's own steps and children. An agent's step counts only if it fails its run."""
        attempt = self._node._attempt
        keys = filter(is_step_or_child, [*(each.key for each in attempt.raised), *attempt.given_up])
        return len(self._failures) + sum(key not in self._tool_steps and name_in(key) != MODEL for key in keys)

    def repeats_a_companion(self, origin: Origin) -> bool:
        """Whether the last run that was given the same did not fail, but something else has since it began.

        That is another run, a step or a child. Code that retries them together comes again to the run that had worked.
        """
        begun = self._begun.get((origin.agent, origin.timeless(origin.said)), ())
        failures_before = next((count for each, count in reversed(begun) if each is origin), 0)
        if not failures_before:
            return False
        for earlier, count in reversed(list(takewhile(lambda run: run[0] is not origin, begun))):
            if origin.is_like(earlier) and origin.has_same_instructions(earlier):
                return count < failures_before and earlier not in self._failures
        return False

    def take_over(self, trail_id: str | None) -> Trail | None:
        for index, (_, trail) in enumerate(self._trails):
            if trail.id == trail_id:
                for past in trail.calls.values():
                    past.is_abandoned = False
                return self._trails.pop(index)[1]
        return None

    def repeated_by(self, call: Call, origin: Origin) -> tuple[PastCall, bool] | None:
        """The abandoned call that this one most likely repeats, and whether it surely does."""
        if not (standing := list(self._standing(call.name))):
            return None
        for past in (each for each in standing if each.is_recorded != self._node.is_inside_step):
            if past.call.arguments == call.arguments and origin.is_same_as(past.origin):
                return past, True
        words = origin.words_with(call.arguments)
        doubted = [past for past in standing if past.may_be_repeated_by(words)]
        if not doubted:
            return None
        return max(
            doubted, key=lambda past: (past.call.arguments == call.arguments, past.words.in_common(words))
        ), False

    def find(self, call_id: str) -> PastCall | None:
        return next((past for past in self._calls if past.call_id == call_id), None)

    def _standing(self, tool: str) -> Iterator[PastCall]:
        for past in self._calls:
            if past.call.name == tool and past.may_stand and self._node.step_id not in past.stopped:
                was_undone = past.options.get("undo") and past.undos < self._node.undos
                # An idempotent call is safe to repeat, unless that rests on its key. A new call has another.
                is_safe = past.options.get("idempotent") and not self._node.used_its_key(tool, past.call_id)
                if not (was_undone or is_safe):
                    yield past
