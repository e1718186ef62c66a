"""Turns the input of an agent's run into an update of its state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_session.tools import prefix_length

from ..conversation import Message, as_messages, instructions_with, is_pair
from ..tools import name_of_tool
from .state import Internal

_INPUT_KEYS = ("messages", "exact_tools")


@dataclass(frozen=True)
class Continuation:
    """The input of an agent whose parent keeps the conversation."""

    messages: list[Message]


def read_input(given: Any) -> dict[str, Any]:
    """The update for text, a message, a list of messages, or a dict of `messages` and `exact_tools`."""
    if isinstance(given, Continuation):
        return _update(given.messages, Internal(continues=True))
    messages, exact = _read(given)
    if all(message.role == "system" for message in messages if _says_something(message)):
        raise InvalidInput("An agent needs something to answer, and the input has only instructions. Add a message.")
    return {"output": None} | _update(messages, Internal(exact_tools=exact, repairs=0, continues=False))


def messages_in(given: Any) -> list[Message]:
    return _read(given)[0]


def _update(messages: list[Message], internal: Internal) -> dict[str, Any]:
    """Leading system messages are instructions, which a later input may replace. Any others stay messages."""
    if prefix := prefix_length(messages, None):
        internal["given_instructions"] = instructions_with("", messages[:prefix])
    return {"internal": internal} | ({"incoming": messages[prefix:]} if messages[prefix:] else {})


def _read(given: Any) -> tuple[list[Message], list[str] | None]:
    exact = None
    if isinstance(given, Mapping) and "role" not in given and "type" not in given:
        for key in given:
            if key not in _INPUT_KEYS:
                hint = did_you_mean(key, _INPUT_KEYS)
                raise InvalidInput(f"An agent's input is text, messages or a dict, which has no {key!r}. {hint}")
        given, exact = given.get("messages"), given.get("exact_tools")
    if exact is not None and not isinstance(exact, list | tuple):
        raise InvalidInput(f"exact_tools is a list of the names of tools, not {exact!r:.60}.")
    # A list of two texts is two messages, even if the first is the name of a role.
    is_many = isinstance(given, list) or (isinstance(given, tuple) and not is_pair(given))
    items = given if is_many else [] if given is None else [given]
    # Usage is not copied, because it was counted where it was spent.
    messages = [each.model_copy(update={"usage": None}) if each.usage else each for each in as_messages(items)]
    if not any(map(_says_something, messages)):
        raise InvalidInput("An agent needs something to answer, and the input is empty. Pass text or messages.")
    return messages, None if exact is None else [name_of_tool(tool) for tool in exact]


def _says_something(message: Message) -> bool:
    return bool(message.content.strip() or message.images or message.tool_calls)
