"""Small pieces that the three wire formats share."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from perdure_checkpoint.system import is_utf8, repair_surrogates

from ..conversation import ContextOverflow, Delta, Message, StopReason, ToolCall, under_heading
from .failures import Failure

T = TypeVar("T")
Json = dict[str, Any]

# Why a reply ended, in the words of the three APIs and of the servers that imitate them.
_STOPS: dict[StopReason, set[str]] = {
    "end": {
        *("stop", "stop_sequence", "end_turn", "end", "eos", "eos_token", "complete", "completed", "finished"),
        *("tool_calls", "tool_call", "tool_use", "function_call"),
    },
    "truncated": {"length", "model_length", "max_tokens", "pause_turn", "compaction", "incomplete"},
    "refusal": {"refusal", "content_filter", "content_filtered", "guardrail_intervened", "safety", "sensitive"},
}
_WORTH_A_RETRY = re.compile(r"error|abort|cancel|fail|timeout|malformed|insufficient_system_resource")


@dataclass
class RawReply:
    """A whole reply, before it is priced. `blocks` are kept only when they hold more than the text and the calls."""

    text: str
    calls: list[ToolCall]
    stop_reason: StopReason
    model: str | None
    usage: Json  # as the server reported it
    tier: dict[str, str]  # which selects among list prices
    blocks: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | None):
            raise TypeError(f"{self.model!r:.60} is not the name of a model")


class Reader(Protocol):
    """Builds a reply from a stream's events. Either method may raise `Failure`."""

    def feed(self, event: Json) -> Iterator[Delta]: ...

    def last_pieces(self) -> Iterator[Delta]:
        """What it held back until the stream's end."""
        return iter(())

    def finish(self) -> RawReply: ...

    def reported(self) -> tuple[str | None, Json, dict[str, str]]:
        """The model, usage and tier that the server has reported so far."""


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


def stop_reason(word: str) -> StopReason:
    """What a server's word for the end of a reply means. One that is not known to mean success is a `Failure`."""
    plain = word.partition(":")[0].lower()  # Gemini adds a detail
    for reason, words in _STOPS.items():
        if plain in words:
            return reason
    if plain == "model_context_window_exceeded":
        raise Failure("the context window filled up during the reply", kind=ContextOverflow)
    transient = bool(_WORTH_A_RETRY.search(word.lower()))
    raise Failure(f"the server ended the reply with the reason {word!r:.80}", transient=transient)


def is_bad_ending(word: str) -> bool:
    """Whether a word for the end of a reply is known to mean that it is not whole."""
    plain = word.lower()
    return plain in _STOPS["truncated"] | _STOPS["refusal"] or bool(_WORTH_A_RETRY.search(plain))


def with_error_mark(result: Message) -> Message:
    """OpenAI's formats have no flag for a call that failed, so its text must say so."""
    if not result.tool_is_error or re.match(r"\w*error", result.content, re.IGNORECASE):
        return result
    return result.model_copy(update=under_heading("Error:", result))


def openai_function(call: ToolCall) -> Json:
    """A past call. Local servers parse these for their chat template, and reject a conversation for one bad call."""
    return {"name": call.name, "arguments": "{}" if as_object(call.arguments) is None else call.arguments}
