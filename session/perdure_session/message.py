"""The one conversation message that history, transcripts, file-backed sessions and stores all hold."""

from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict


class Record(BaseModel):
    """A value that never changes. Its schema is built on first use, which keeps importing the package cheap."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")


class OpenRecord(Record):
    """A record of a format that other programs extend. Their fields are kept, in `model_extra`."""

    model_config = ConfigDict(extra="allow")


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
