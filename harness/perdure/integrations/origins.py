"""What a run of an agent was asked to do, kept so as to tell a retry of a failed run from another job.

Code may retry an agent with a new timestamp in its prompt, or with the last error added. A loop over orders may also
go on to the next order after a failure. Both look like a new run, so they are told apart by what the runs were given.
"""

import re
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .timestamps import without_readings

# Words in the names of arguments: those that may say which try a call belongs to, how much, and which thing.
_REMARKS = frozenset(
    {"note", "memo", "reason", "comment", "description", "message", "text", "label", "tag", "metadata"}
    | {"attempt", "try", "retry", "request", "trace", "correlation", "idempotency", "nonce"}
)
_AMOUNTS = frozenset({"amount", "cents", "price", "total", "quantity", "currency"})
_IDS = frozenset({"id", "number"})
_TIME_OF_DAY = re.compile(r"T?\d\d?:\d\d(:\d\d(\.\d+)?)?")
_RECENT_SECONDS = 60  # a timestamp that is older than this when a run begins is data, and not a reading of the clock


@dataclass(eq=False)
class Origin:
    agent: str
    prompt: Any
    said: str  # the prompt's text
    conversation: Hashable  # stands for the messages before the prompt
    contexts: list[Any]  # pictures of the run's context: at its start, and at its end if it failed
    outer: "Origin | None"  # of the run whose tool runs this agent
    began: float = field(default_factory=time.time)

    def is_same_as(self, earlier: "Origin") -> bool:
        """Whether nothing differs but readings of the clock."""
        if (self.agent, self.conversation) != (earlier.agent, earlier.conversation):
            return False
        if not (self.outer.is_same_as(earlier.outer) if self.outer and earlier.outer else self.outer is earlier.outer):
            return False
        given = self._timeless(repr([self.prompt, self.contexts[0]]))
        return any(given == earlier._timeless(repr([earlier.prompt, each])) for each in earlier.contexts)

    def is_plainly_another_job(
        self, arguments: Mapping[str, Any], other: "Origin", other_arguments: Mapping[str, Any]
    ) -> bool:
        """Whether this run's call and the other's each name a thing of their own, and nothing in common.

        A model may copy what differs between two tries, such as a request's id, into any argument. So a difference
        alone shows nothing.
        """
        ours, theirs = set(_values(arguments)), set(_values(other_arguments))
        their_words = {other._words_in(str(value)) for _, value in theirs}  # so that 17 and "#17" are the same
        shared = ((name, value) for name, value in ours if self._words_in(str(value)) in their_words)
        return (
            self._names_its_own(ours - theirs, other)
            and other._names_its_own(theirs - ours, self)
            and not any(self._may_name_the_job(name, value, other) for name, value in shared)
        )

    @cached_property
    def words(self) -> frozenset[str]:
        """Those of its prompt and context, and of the runs around it."""
        own = self._words_in(f"{self.said} {self.contexts[0]!r}")
        return own | self.outer.words if self.outer else own

    def _names_its_own(self, values: Iterable[tuple[str, Any]], other: "Origin") -> bool:
        """Whether one of these is a single word, such as an order's number, that only this run was given."""
        single = (
            str(value) for name, value in values if len(str(value).split()) == 1 and not _is_one_of(_REMARKS, name)
        )
        return any(words <= self.words and not words <= other.words for words in map(self._words_in, single))

    def _may_name_the_job(self, name: str, value: Any, other: "Origin") -> bool:
        """Whether a value that both calls have was given to both runs, or looks like an id that they looked up."""
        if _is_one_of(_AMOUNTS, name) or not (words := self._words_in(str(value))):
            return False
        looks_like_id = _is_one_of(_IDS, name) or (isinstance(value, str) and any(map(str.isdigit, value)))
        return looks_like_id or words <= self.words & other.words

    def _words_in(self, text: str) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", _TIME_OF_DAY.sub(" ", self._timeless(text)).casefold()))

    def _timeless(self, text: str) -> str:
        return without_readings(text, self.began - _RECENT_SECONDS, self.began)


def _values(value: Any, name: str = "") -> Iterator[tuple[str, str | int | float]]:
    """Each text and number in a call's arguments, with the name of the argument or field that holds it."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _values(member, str(key))
    elif isinstance(value, list):
        for member in value:
            yield from _values(member, name)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield name, value


def _is_one_of(kinds: frozenset[str], name: str) -> bool:
    """Whether a name such as `customer_note` or `requestId` has one of these words."""
    words = (word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return any(word in kinds or word.removesuffix("s") in kinds for word in words)
