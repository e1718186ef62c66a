"""What a run of an agent was asked to do, kept so as to tell a retry of a failed run from another job.

Code may retry an agent with a new timestamp in its prompt, or with the last error added. A loop over orders may also
go on to the next order after a failure. Both look like a new run, so they are told apart by what the runs were given.
"""

import re
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

# A date with a time, or the seconds since 1970 or a finer count of them.
_TIMESTAMP = re.compile(
    r"(?P<date>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?)|(?<![\w.])\d{10}(\d{3}){0,3}(\.\d+)?(?!\w)"
)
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

    def includes(self, earlier: "Origin") -> bool:
        """Whether this run was told all that the earlier one was, and perhaps more."""
        return self._words >= earlier._words

    def singles_out(self, arguments: Mapping[str, Any], other: "Origin", other_arguments: Mapping[str, Any]) -> bool:
        """Whether a call has a value, such as an order's number, that only this run was given and this call uses."""
        values = {self._words_in(each) for each in _leaves(arguments)}
        values -= {other._words_in(each) for each in _leaves(other_arguments)}
        return any(words <= self._words and not words <= other._words for words in values)

    @cached_property
    def _words(self) -> frozenset[str]:
        own = self._words_in(f"{self.said} {self.contexts[0]!r}")
        return own | self.outer._words if self.outer else own

    def _words_in(self, text: str) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", _TIME_OF_DAY.sub(" ", self._timeless(text)).casefold()))

    def _timeless(self, text: str) -> str:
        def is_recent(match: re.Match[str]) -> bool:
            return any(-1 < self.began - moment < _RECENT_SECONDS for moment in _moments(match))

        return _TIMESTAMP.sub(lambda match: "@" if is_recent(match) else match[0], text)


def _moments(match: re.Match[str]) -> Iterator[float]:
    """The times that a timestamp may mean. One with no zone is local, or UTC."""
    if not match["date"]:
        yield float(match[0][:10])
        return
    with suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(match[0])
        yield moment.timestamp()
        yield moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(member)
    else:
        yield str(value)
