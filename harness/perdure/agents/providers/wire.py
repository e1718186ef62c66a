"""Small pieces that the three wire formats share."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from perdure_checkpoint.system import is_utf8, repair_surrogates

from ..conversation import Delta, ModelRequest, StopReason, ToolCall
from .prices import TokenCounts

T = TypeVar("T")
Json = dict[str, Any]


@dataclass
class RawReply:
    """A whole reply, before it is priced. `blocks` are kept only when they hold more than the text and the calls."""

    text: str
    calls: list[ToolCall]
    stop_reason: StopReason
    model: str | None
    counts: TokenCounts  # zero where the server gave none
    blocks: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | None):
            raise TypeError(f"{self.model!r:.60} is not the name of a model")


class Reader(Protocol):
    """Builds a reply from a stream's events. Either method may raise `Failure`."""

    def feed(self, event: Json) -> Iterator[Delta]: ...

    def finish(self) -> RawReply: ...


def well_formed(value: T) -> T:
    """Text or JSON that UTF-8 can carry. A file's name may hold a lone surrogate, and a stream may split a pair."""
    text = json.dumps(value, ensure_ascii=False)
    return value if is_utf8(text) else json.loads(repair_surrogates(text))


def as_object(arguments: str) -> Json | None:
    """A call's arguments, if the model wrote a JSON object."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments, parse_constant=refuse), dict):
            return value
    return None


def portable_id(call_id: str | None) -> str:
    """A call's id in a form that every provider takes, since another provider may have chosen it."""
    if call_id and re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id):
        return call_id
    return "call_" + hashlib.sha256(ascii(call_id).encode()).hexdigest()[:24]


def tier_of(source: Json) -> dict[str, str]:
    return {key: source[key] for key in ("service_tier", "speed") if isinstance(source.get(key), str)}


def openai_counts(usage: Json | None, input: str, output: str, tier: dict[str, str]) -> TokenCounts:
    """OpenAI's two APIs report usage alike, under different names."""
    usage = usage or {}
    details = usage.get(f"{input}_details") or {}
    cached, written = details.get("cached_tokens") or 0, details.get("cache_write_tokens") or 0
    return TokenCounts(usage.get(input) or 0, usage.get(output) or 0, cached, written, tier=tier)


def tool_definitions(request: ModelRequest, schema_key: str = "parameters") -> list[Json]:
    return [{"name": t.name, "description": t.description, schema_key: t.parameters} for t in request.tools]


def openai_function(call: ToolCall) -> Json:
    """A past call. Local servers parse these for their chat template, and reject a conversation for one bad call."""
    return {"name": call.name, "arguments": "{}" if as_object(call.arguments) is None else call.arguments}
