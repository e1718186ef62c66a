"""The messages of an agent's conversation. Their field names are those of the session history's messages."""

import base64
import mimetypes
import re
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import escape_surrogates

StopReason: TypeAlias = Literal["end", "tool_calls", "truncated", "refusal", "incomplete"]


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Most of a message's fields belong to other roles, so those left at their defaults are not shown."""
        fields = type(self).model_fields
        return ((name, value) for name, value in self if value != fields[name].default)


class ToolCall(_Value):
    """A model's request to call a tool. `arguments` is the text that it wrote, which need not be valid JSON."""

    id: str
    name: str
    arguments: str = "{}"


class Image(_Value):
    """A picture in a message. `url` is a web address, or a `data:` URL that holds the picture in base 64.

    `at` is how many characters of the message's `content` come before it.
    """

    url: str
    at: int = Field(default=0, ge=0)

    @field_validator("url")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        if not re.match(r"data:|[A-Za-z][\w+.-]*://", url):
            raise ValueError("a picture's url is a web address or a data: URL; for a file, use Image.from_file(path)")
        return url

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> "Image":
        """A picture from its bytes and a type such as `image/png`."""
        return cls(url=f"data:{media_type};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> "Image":
        """A picture from a file, which is read now. Its name tells its type."""
        media_type = mimetypes.guess_type(path)[0] or ""
        if not media_type.startswith("image/"):
            raise InvalidInput(f"The name {str(path)!r} is not a picture's. Use Image.from_bytes(data, media_type).")
        return cls.from_bytes(Path(path).read_bytes(), media_type)


class TokenUsage(_Value):
    """What one reply consumed. `input` includes `cached_input`, and `cost_usd` is None when the price is unknown."""

    input: int = Field(default=0, ge=0)
    output: int = Field(default=0, ge=0)
    cached_input: int = Field(default=0, ge=0)
    cost_usd: float | None = Field(default=None, ge=0, allow_inf_nan=False)  # NaN would pass every limit


class RawBlocks(_Value):
    """A reply as its provider gave it, in plain JSON, so that thinking blocks can be sent back unchanged.

    `provider` names the format. A model that speaks another one uses the message's other fields.
    """

    provider: str
    blocks: list[dict[str, Any]]


class Message(_Value):
    """One message of a conversation.

    A user's message may have `images`. An assistant's asks for tools in `tool_calls`, and says which `agent` and
    `model` wrote it, its `usage` and its `stop_reason`. A message with the role `tool` answers the call named by
    `tool_call_id`, and has `tool_args` if whoever approved the call edited its arguments. A `system` message is sent
    as part of the instructions. `internal` is Perdure's own.
    """

    role: Literal["user", "assistant", "tool", "system"]
    content: str = ""
    images: tuple[Image, ...] = ()

    tool_calls: tuple[ToolCall, ...] = ()
    agent: str | None = None
    model: str | None = None
    usage: TokenUsage | None = None
    stop_reason: StopReason | None = None
    raw: RawBlocks | None = None

    tool_call_id: str | None = None
    tool_name: str | None = None
    tool_args: str | None = None
    tool_is_error: bool = False
    duration_ms: int | None = None

    internal: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.stop_reason):
            raise ValueError("only an assistant's message has tool_calls or a stop_reason")
        if self.role == "system" and self.images:
            raise ValueError("a system message has only text; put its pictures in a user's message")
        return self


def parts_of(message: Message) -> Iterator[str | Image]:
    """A message's text and pictures in their order, with no empty text."""
    text, start = message.content, 0
    for image in sorted(message.images, key=attrgetter("at")):
        if before := text[start : image.at]:
            yield before
        start += len(before)
        yield image
    if rest := text[start:]:
        yield rest


def from_parts(parts: Iterable[str | Image]) -> dict[str, Any]:
    """The `content` and `images` of a message that has these parts. Each text begins on a line of its own."""
    text, images = "", []
    for part in parts:
        if isinstance(part, Image):
            images.append(part.model_copy(update={"at": len(text)}))
        elif part:
            text += f"\n{part}" if text else part
    return {"content": text, "images": tuple(images)}


def has_system(messages: Sequence[Message]) -> bool:
    return "system" in map(attrgetter("role"), messages)


def instructions_with(instructions: str, messages: Sequence[Message], given: str = "") -> str:
    """Instructions, then those `given` with an input, then the system messages. Many models take only one such text."""
    later = [message.content for message in messages if message.role == "system"] if has_system(messages) else []
    # A text that is repeated counts where it came last, since it may overrule what was said in between.
    texts = dict.fromkeys(reversed([instructions, given, *later]))
    return "\n\n".join(filter(None, reversed(texts)))


def result_of(call: ToolCall, content: str, **fields: Any) -> Message:
    return Message(role="tool", content=escape_surrogates(content), tool_call_id=call.id, tool_name=call.name, **fields)
