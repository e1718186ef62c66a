"""Turns the input of an agent's run into an update of its state."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_graph.errors import explain
from perdure_session.tools import prefix_length

from ..conversation import Message, instructions_with
from ..tools import name_of_tool
from .state import Internal

_ROLES = {"user": "user", "assistant": "assistant", "tool": "tool", "system": "system", "developer": "system"}
_ROLE_ALIASES = {"human": "user", "ai": "assistant"}
_INPUT_KEYS = ("messages", "exact_tools")


@dataclass(frozen=True)
class Continuation:
    """The input of an agent whose parent keeps the conversation."""

    messages: list[Message]


def as_messages(items: Sequence[Any]) -> list[Message]:
    return [item if type(item) is Message else _InputMessage(item, n).as_message() for n, item in enumerate(items, 1)]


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
    if isinstance(given, Mapping) and "role" not in given:
        for key in given:
            if key not in _INPUT_KEYS:
                hint = did_you_mean(key, _INPUT_KEYS)
                raise InvalidInput(f"An agent's input is text, messages or a dict, which has no {key!r}. {hint}")
        given, exact = given.get("messages"), given.get("exact_tools")
    if exact is not None and not isinstance(exact, list | tuple):
        raise InvalidInput(f"exact_tools is a list of the names of tools, not {exact!r:.60}.")
    items = given if isinstance(given, list | tuple) and not _is_pair(given) else [] if given is None else [given]
    messages = [_InputMessage(item, number).as_message() for number, item in enumerate(items, 1)]
    if not any(map(_says_something, messages)):
        raise InvalidInput("An agent needs something to answer, and the input is empty. Pass text or messages.")
    return messages, None if exact is None else [name_of_tool(tool) for tool in exact]


def _says_something(message: Message) -> bool:
    return bool(message.content.strip() or message.images or message.tool_calls)


class _InputMessage:
    """A message from anywhere: text, a (role, text) pair, a dict, or an object with the attributes of `Message`."""

    def __init__(self, item: Any, number: int) -> None:
        role, content = item if _is_pair(item) else ("user", item)
        self._item = {"role": _ROLE_ALIASES.get(role, role), "content": content} if isinstance(content, str) else item
        self._number = number
        self.role: str = _get(self._item, "role")
        if not isinstance(self.role, str) or self.role not in _ROLES:
            raise self._refused(f"it is {item!r:.80}, and has none of the roles {', '.join(_ROLES)}")
        self.content, self._images = self._parts(_get(self._item, "content") or "")

    def as_message(self) -> Message:
        item = self._item
        kept = _get(_get(item, "extra"), "perdure")  # where a session's Message keeps the fields that it lacks
        # Usage is not copied, because it was counted where it was spent.
        names = [name for name in Message.model_fields if name != "usage"]
        fields = {name: value for name in names if (value := _get(item, name) or _get(kept, name))}
        if self._images:
            fields["images"] = self._images
        try:
            if "tool_calls" in fields:
                fields["tool_calls"] = [_call(call) for call in fields["tool_calls"]]
            return Message.model_validate(fields | {"role": _ROLES[self.role], "content": self.content})
        except ValidationError as error:
            raise self._refused(explain(error)) from error
        except TypeError as error:
            raise self._refused(f"its tool_calls are not a list of calls ({error})") from error

    def _parts(self, content: Any) -> tuple[str, list[dict[str, str]]]:
        """Content is text, or a list of parts as Chat Completions has them."""
        if isinstance(content, str):
            return content, []
        texts, images = [], []
        for part in content if isinstance(content, Sequence) else [content]:
            if isinstance(text := _get(part, "text"), str):
                texts.append(text)
            elif isinstance(url := _get(_get(part, "image_url"), "url"), str):
                images.append({"url": url})
            else:
                raise self._refused(f"its content has {part!r:.80}, which is neither text nor a picture")
        return "\n".join(texts), images

    def _refused(self, why: str) -> InvalidInput:
        return InvalidInput(f"Message {self._number} of the input cannot be used: {why}. Pass text or a Message.")


def _is_pair(item: Any) -> bool:
    texts = isinstance(item, tuple) and len(item) == 2 and all(isinstance(part, str) for part in item)
    return texts and (item[0] in _ROLES or item[0] in _ROLE_ALIASES)


def _call(call: Any) -> dict[str, Any]:
    function = _get(call, "function") or call
    arguments = _get(function, "arguments") or "{}"
    return {
        "id": _get(call, "id") or "",
        "name": _get(function, "name"),
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
    }


def _get(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)
