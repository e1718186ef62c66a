"""What a run of an agent was asked to do, kept so as to tell a retry of a failed run from another job.

Code may retry an agent with a new timestamp in its prompt, or with the last error added. A loop over orders may also
go on to the next order after a failure. Both look like a new run, and only a person can tell them apart, unless
the runs were given the same.
"""

import re
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_core import from_json

from .jobs import Ids
from .objects import Makeup
from .timestamps import without_readings

_TIME_OF_DAY = re.compile(r"T?\d\d?:\d\d(:\d\d(\.\d+)?)?")
_RECENT_SECONDS = 60  # a timestamp that is older than this when a run begins is data, and not a reading of the clock
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Words:
    """The words of a call, and of its run's prompt and context."""

    anywhere: frozenset[str]
    in_call: frozenset[tuple[str, str]]  # each with its argument, since order 5 is not an amount of 5

    def __sub__(self, other: "Words") -> "Words":
        return Words(self.anywhere - other.anywhere, self.in_call - other.in_call)

    def in_common(self, other: "Words") -> int:
        return len(self.anywhere & other.anywhere) + len(self.in_call & other.in_call)


@dataclass(eq=False)
class Origin:
    agent: str
    prompt: Any
    said: str  # the prompt's text
    conversation: Hashable  # stands for the messages before the prompt
    contexts: list[
        Any
    ]  # pictures of the run's context, less the ids of a try: at its start, and at its end if it failed
    ids: Ids
    outer: "Origin | None"  # of the run whose tool runs this agent
    owner: object = None  # the agent's own object. Another with the same name may have tools that do another job.
    said_before: Sequence[str] = ()  # the user's earlier messages, oldest first
    instructions: str | None = None  # known from its first call of the model on
    makeup: Makeup | None = None  # likewise, if its adapter gives the functions of its tools
    left: Any = None  # a picture of the context as its tools last changed it
    began: float = field(default_factory=time.time)

    @property
    def given(self) -> tuple[Any, ...]:
        """What a retry must have exactly, to take this run over."""
        return self.agent, self.prompt, self.conversation, self.ids.picture, self.ids.shared

    def is_same_as(self, earlier: "Origin") -> bool:
        """Whether nothing differs but readings of the clock."""
        if (self.conversation, self.ids.shared) != (earlier.conversation, earlier.ids.shared):
            return False
        if self.timeless(repr(self.ids.picture)) != earlier.timeless(repr(earlier.ids.picture)):
            return False
        return self.has_same_agent(earlier) and self.is_like(earlier)

    def has_same_agent(self, earlier: "Origin") -> bool:
        """Another object will do, if its instructions are the same, and so are its tools' code and variables."""
        ours, theirs, is_same_object = self.makeup, earlier.makeup, self.owner is earlier.owner
        if ours and theirs:
            is_alike = not ours.other_variables(theirs) and (is_same_object or not ours.other_tools(theirs))
            return is_alike and self.has_same_instructions(earlier)
        return is_same_object and self.has_same_instructions(earlier)

    def has_same_instructions(self, earlier: "Origin") -> bool:
        if self.instructions is None or earlier.instructions is None:
            return True
        return self.timeless(self.instructions) == earlier.timeless(earlier.instructions)

    def taken_from(self, instructions: str, calls: Iterable[str]) -> list[str]:
        """The values in these arguments that the model had from its instructions alone, such as an order's id."""
        values: list[Any] = []
        for arguments in calls if instructions else ():
            with suppress(ValueError):  # a model's arguments need not be valid JSON
                values += (value for _, value in _values(from_json(arguments), keys=False))
        texts = {str(value) for value in values if type(value) in (str, int) and len(str(value)) <= _LONGEST_NAME}
        return sorted(text for text in texts if names(instructions, text) and not names(self.said, text))

    def is_like(self, earlier: "Origin") -> bool:
        """As `is_same_as`, whatever the agent's object and instructions, and the ids that may be new on each try."""
        if self.agent != earlier.agent or not self.ids.may_be(earlier.ids, earlier.began - _RECENT_SECONDS):
            return False
        if self.conversation != earlier.conversation and not self.ids.were_drawn_again(earlier.ids):
            return False
        if not (self.outer.is_same_as(earlier.outer) if self.outer and earlier.outer else self.outer is earlier.outer):
            return False
        given = self.timeless(repr([self.prompt, self.contexts[0]]))
        contexts = earlier.contexts + [earlier.left] * (earlier.left is not None)
        return any(given == earlier.timeless(repr([earlier.prompt, each])) for each in contexts)

    def words_with(self, arguments: Mapping[str, Any]) -> Words:
        """Its own words, and those of a call that it makes."""
        placed = frozenset((path, word) for path, value in _values(arguments) for word in self._words_in(str(value)))
        return Words(self._words | {word for _, word in placed}, placed)

    @cached_property
    def _words(self) -> frozenset[str]:
        """Those of its prompt, context, ids and instructions, and of the runs around it."""
        own = self._words_in(f"{self.said} {self.contexts[0]!r} {self.ids.names!r} {self.instructions or ''}")
        return own | self.outer._words if self.outer else own

    def _words_in(self, text: str) -> frozenset[str]:
        return frozenset(re.findall(r"[^\W_]+", _TIME_OF_DAY.sub(" ", self.timeless(text)).casefold()))

    def timeless(self, text: str) -> str:
        return without_readings(text, self.began - _RECENT_SECONDS, self.began)


def names(text: str, value: str) -> bool:
    """Whether a text has this value as a word or phrase of its own."""
    return bool(value.strip() and value in text and re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text))


def _values(value: Any, path: str = "", *, keys: bool = True) -> Iterator[tuple[str, Any]]:
    """Each single value in a call's arguments, with the names that lead to it. A mapping's keys may be data too."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from [(path, key)] if keys else ()
            yield from _values(member, f"{path}.{key}", keys=keys)
    elif isinstance(value, list):
        for member in value:
            yield from _values(member, path, keys=keys)
    else:
        yield path, value
