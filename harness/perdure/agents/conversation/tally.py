"""What a turn needs to know of the whole conversation, kept up to date by reading only the new messages."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from perdure_checkpoint.codec import shared_prefix

from .messages import Message


class Tally(NamedTuple):
    messages: Sequence[Message] = ()
    turns: Mapping[str | None, int] = {}  # how many of them each agent wrote
    system: tuple[Message, ...] = ()
    of_tasks: tuple[Message, ...] = ()  # those that tell of a background task

    def after(self, messages: Sequence[Message]) -> "Tally":
        """The tally of these messages, which usually begin with the ones that this one has read."""
        known = self if shared_prefix(self.messages, messages) == len(self.messages) else Tally()
        new, turns = messages[len(known.messages) :], dict(known.turns)
        for message in new:
            turns[message.agent] = turns.get(message.agent, 0) + 1
        system = tuple(message for message in new if message.role == "system")
        of_tasks = tuple(message for message in new if message.internal and "task" in message.internal)
        return Tally(messages, turns, known.system + system, known.of_tasks + of_tasks)
