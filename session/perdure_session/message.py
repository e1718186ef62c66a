"""The message that history, transcripts, file sessions and stores hold, and its conversion to and from an agent's.

This package may not import `perdure`, so it knows `perdure.Message` and its parts by their fields.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pydantic import AwareDatetime, BaseModel

from perdure_checkpoint.errors import InvalidInput

from .records import OpenRecord, Record

__all__ = [
    "AnyMessage",
    "AnyToolRequest",
    "AnyUsage",
    "Message",
    "TokenUsage",
    "ToolRequest",
    "as_message",
    "as_request",
    "as_usage",
    "from_agent_fields",
    "known_cost",
    "listed_parts",
    "pictures_as_parts",
    "to_agent_fields",
]

# The fields that `perdure.Message` has too. Its other fields are kept in `extra`, under one key.
_SHARED = ("role", "content", "model", "usage", "tool_calls", "tool_call_id", "tool_name", "tool_args", "tool_is_error")
_AGENT_KEY = "perdure"
_URL = re.compile(r"data:|[A-Za-z][\w+.-]*://")


class ToolRequest(OpenRecord):
    """A model's request to call a tool. `arguments` is the text that it wrote, which need not be valid JSON."""

    id: str
    name: str
    arguments: str = ""


class TokenUsage(OpenRecord):
    """What one reply, or many, consumed. History takes a `cost_usd` that was not given to be unknown."""

    input: int = 0
    output: int = 0
    cached_input: int = 0
    context_window: int | None = None
    cost_usd: float = 0.0


def known_cost(usage: TokenUsage) -> float | None:
    return usage.cost_usd if "cost_usd" in usage.model_fields_set else None


class Message(Record):
    """One message of a conversation.

    An assistant's message asks for tools in `tool_calls`. A message with the role `tool` answers the request named
    by `tool_call_id`. `extra` holds whatever else a file said about the message, so that rewriting it loses nothing.
    """

    role: str
    content: str = ""
    id: str | None = None
    timestamp: AwareDatetime | None = None
    tool_calls: tuple[ToolRequest, ...] = ()
    tool_call_id: str | None = None
    tool_name: str | None = None
    tool_args: str | None = None
    tool_is_error: bool = False
    model: str | None = None
    usage: TokenUsage | None = None
    extra: dict[str, Any] = {}

    def read_parts(self) -> dict[str, Any]:
        """The `content` and `images` that an agent's message has for `extra["parts"]`. Empty if those are all text.

        An agent's message cannot hold sound, video, a document or a file on the transcript's machine. So the text
        says where each was, as `[AUDIO:notes/1.ogg]`, and the model knows that something is missing.
        """
        parts, text, images = listed_parts(self.extra), "", []
        if not (media := [part for part in parts if "text" not in part]):
            return {}
        texts = [str(part["text"]) for part in parts if "text" in part]
        if self.content not in ("", "".join(texts), "\n".join(texts)):  # edited since, or only media are listed
            parts = [{"text": self.content}, *media]
        for part in parts:
            match part:
                case {"text": str(words)}:
                    text += words
                case {"type": "image", "url": str(url)} if _URL.match(url):
                    images.append({"url": url, "at": len(text)})
                case {"url": place} | {"source": {"url": place} | {"path": place}}:
                    text += f"[{str(part.get('type')).upper()}:{place}]"
                case _:
                    text += f"[{str(part.get('type')).upper()}]"
        return {"content": text, "images": images}


class AnyToolRequest(Protocol):
    """A `ToolRequest` or a `perdure.ToolCall`."""

    @property
    def arguments(self) -> str: ...


class AnyUsage(Protocol):
    """A `TokenUsage` or a `perdure.TokenUsage`."""

    @property
    def cached_input(self) -> int: ...


class AnyMessage(Protocol):
    """A `Message` or a `perdure.Message`."""

    @property
    def content(self) -> str: ...

    @property
    def tool_calls(self) -> Sequence[AnyToolRequest]: ...


def as_message(message: AnyMessage) -> Message:
    if isinstance(message, Message):
        return message
    if not isinstance(message, BaseModel) or not vars(message).keys() >= {*_SHARED}:
        raise InvalidInput(f"Expected a Message, not {type(message).__name__}. Write Message(role=…, content=…).")
    fields = message.model_dump(mode="json", exclude={*_SHARED}, exclude_defaults=True)
    return from_agent_fields(fields | message.model_dump(include={*_SHARED}))


def as_request(request: AnyToolRequest) -> ToolRequest:
    if not isinstance(request, BaseModel) or not vars(request).keys() >= ToolRequest.model_fields.keys():
        raise InvalidInput("Each of tool_calls must be a ToolRequest(id=..., name=..., arguments=...).")
    return request if isinstance(request, ToolRequest) else ToolRequest(**vars(request))


def as_usage(usage: AnyUsage) -> TokenUsage:
    return usage if isinstance(usage, TokenUsage) else _usage_from(vars(usage))


def from_agent_fields(fields: Mapping[str, Any]) -> Message:
    """The message for the fields of a `perdure.Message`, given as plain JSON."""
    shared = {name: fields[name] for name in _SHARED if name in fields}
    if shared.get("usage") is not None:
        shared["usage"] = _usage_from(shared["usage"])
    rest = {name: value for name, value in fields.items() if name not in _SHARED}
    return Message(**shared, extra={_AGENT_KEY: rest}) if rest else Message(**shared)


def to_agent_fields(message: Message) -> dict[str, Any]:
    """The fields of the `perdure.Message` that a message stands for, with those that `extra` kept for it."""
    fields = message.model_dump(include={*_SHARED})
    fields["tool_calls"] = [call.model_dump(include={*ToolRequest.model_fields}) for call in message.tool_calls]
    if usage := message.usage:
        tokens = usage.model_dump(include={"input", "output", "cached_input"})
        fields["usage"] = tokens | {"cost_usd": known_cost(usage)}
    kept = message.extra.get(_AGENT_KEY)
    return (kept | fields if isinstance(kept, dict) else fields) | message.read_parts()


def listed_parts(extra: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The text and media of a message in their order, if its transcript listed them."""
    parts = extra.get("parts")
    return parts if isinstance(parts, list) and all(isinstance(part, dict) for part in parts) else []


def pictures_as_parts(message: Message) -> Message:
    """A user's message with the pictures that an agent gave it as parts, which is where tinyagents looks for them."""
    kept = message.extra.get(_AGENT_KEY)
    if message.role != "user" or not isinstance(kept, dict) or not kept.get("images"):
        return message
    parts, start = [], 0
    for image in sorted(kept["images"], key=lambda image: image.get("at", 0)):
        before, start = message.content[start : image.get("at", 0)], image.get("at", 0)
        parts += [{"type": "text", "text": before}, {"type": "image", "url": image["url"]}]
    parts.append({"type": "text", "text": message.content[start:]})
    rest = {name: value for name, value in kept.items() if name != "images"}
    extra = message.extra | {_AGENT_KEY: rest, "parts": [part for part in parts if part.get("text") != ""]}
    return message.model_copy(update={"extra": extra})


def _usage_from(fields: Mapping[str, Any]) -> TokenUsage:
    """An agent's usage has None for an unknown cost, where this package's leaves the cost unset."""
    return TokenUsage(**{name: value for name, value in fields.items() if value is not None})
