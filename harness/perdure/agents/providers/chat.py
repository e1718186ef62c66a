"""OpenAI's Chat Completions API, which llama.cpp, Ollama, vLLM and OpenRouter also speak."""

import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing
from itertools import groupby
from typing import Any

from ..conversation import Delta, Image, Message, ModelRequest, StopReason, parts_of
from .calls import StreamedCall, StreamedCalls, require_calls, whole_text
from .endpoint import OPENAI
from .failures import from_body, stream_ended_early
from .pictures import with_pictures_apart
from .pieces import InlineThinking, add_block, add_piece, answer_in, text_in
from .provider import ProviderModel
from .schemas import openai_format, with_schema_request
from .tool_schemas import tool_definitions
from .usage import UsageFormat
from .wire import (
    Json,
    RawReply,
    Reader,
    is_bad_ending,
    openai_function,
    portable_id,
    stop_reason,
    tier_of,
    with_error_mark,
)

# Reasoning is outside OpenAI's format, and each server gets it back under the names that it used. A message's other
# fields do not go back, since servers such as Groq reject some that they sent themselves.
_READABLE_REASONING = ("reasoning_content", "reasoning", "reasoning_text", "reasoning_details", "thinking_blocks")
_REASONING = (*_READABLE_REASONING, "reasoning_opaque", "encrypted_content", "extra_content")
# Gemini requires a signature on a turn's first call, and documents this one for a call that it did not write.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_DONE = re.compile(rb"[\r\n]data: ?\[DONE\]")


class OpenAIChatModel(ProviderModel):
    """A model behind the Chat Completions API: `openai-chat:NAME`, with settings."""

    _prefix = "openai-chat"
    _vendor = OPENAI
    _list_prices = None  # an unknown host is most likely a local server, whose model may have any name
    _usage_format = UsageFormat("openai", "chat", "chat", ("prompt_tokens", "completion_tokens"))

    def _body(self, request: ModelRequest) -> Json:
        hosted = self._endpoint.is_at_vendor or self._endpoint.address.endswith(".azure.com")
        instructions, response_format = request.instructions, None
        if schema := request.output_schema:
            # Other servers enforce a schema with a grammar. The model never sees it, and it rules out tool calls.
            if not hosted:
                instructions = with_schema_request(instructions, schema)
            if hosted or not request.tools:
                response_format = {"type": "json_schema", "json_schema": openai_format(schema)}
        system = [{"role": "system", "content": instructions}] if instructions else []
        return {
            "messages": [*system, *self._messages(request.messages, hosted)],
            "tools": [{"type": "function", "function": tool} for tool in tool_definitions(request)] or None,
            "response_format": response_format,
            # OpenAI's reasoning models reject the old name, and Ollama ignores the new one.
            "max_completion_tokens" if hosted else "max_tokens": self._max_tokens,
            "stream_options": {"include_usage": True},
        }

    def _messages(self, messages: Sequence[Message], hosted: bool) -> list[Json]:
        sent_id = portable_id if hosted else str  # some open models read meaning into the ids that they chose
        sent: list[Json] = []
        messages = with_pictures_apart(messages, lambda message: message.role == "user")
        said = (m for m in messages if m.role != "assistant" or m.content or m.tool_calls)
        for role, group in groupby(said, lambda message: message.role):
            if role == "user":  # many chat templates reject two in a row
                sent.append(_user(list(group)))
            elif role == "tool":
                results = map(with_error_mark, group)
                sent += [{"role": role, "tool_call_id": sent_id(m.tool_call_id), "content": m.content} for m in results]
            else:
                sent += [self._assistant(message, sent_id) for message in group]
        return sent

    def _assistant(self, message: Message, sent_id: Callable[[str], str]) -> Json:
        """A past reply, with all that its server added to it."""
        own = dict(next(iter(self._own_blocks(message)), {}))
        content, additions = own.pop("content", message.content), own.pop("tool_calls", [])
        if isinstance(content, str):
            content = content if answer_in(content) == message.content else message.content
        elif answer_in(_text(content)) != message.content:  # the message was edited since
            content = [*(part for part in content if part["type"] != "text"), {"type": "text", "text": message.content}]
        if len(additions) != len(message.tool_calls):
            additions = [{} for _ in message.tool_calls]
        calls = [
            {
                "id": sent_id(call.id),
                "type": "function",
                **more,
                "function": more.get("function", {}) | openai_function(call),
            }
            for call, more in zip(message.tool_calls, additions, strict=True)
        ]
        if calls and self._endpoint.address.endswith(".googleapis.com") and "gemini" in self.name:
            calls[0].setdefault("extra_content", _UNSIGNED)
        return {"role": "assistant", "content": content, **own} | ({"tool_calls": calls} if calls else {})

    async def _open(self, client: Any, body: Json) -> Any:
        messages = body.pop("messages")
        return await client.chat.completions.create(model=self.name, messages=messages, stream=True, extra_body=body)

    def _reader(self, request: ModelRequest, response: Any) -> Reader:
        take_arguments = {tool.name for tool in request.tools if tool.parameters.get("properties")}
        return _Reader(_EndMarker(response), None if self._endpoint.is_at_vendor else InlineThinking(), take_arguments)


def _user(messages: list[Message]) -> Json:
    if not any(message.images for message in messages):
        return {"role": "user", "content": "\n\n".join(message.content for message in messages)}
    parts = [
        {"type": "image_url", "image_url": {"url": part.url}}
        if isinstance(part, Image)
        else {"type": "text", "text": part}
        for message in messages
        for part in parts_of(message)
    ]
    return {"role": "user", "content": parts}


def _text(parts: list[Json]) -> str:
    return "".join(part["text"] for part in parts if part["type"] == "text")


class _EndMarker:
    """Watches a response for the `[DONE]` that ends a whole stream, which the SDK reads and does not pass on."""

    def __init__(self, response: Any) -> None:
        self.seen = False
        self._read, response.aiter_bytes = response.aiter_bytes, self._watch

    async def _watch(self, *args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        tail = b""
        async with aclosing(self._read(*args, **kwargs)) as chunks:
            async for chunk in chunks:
                recent = tail + chunk
                self.seen, tail = self.seen or bool(_DONE.search(recent)), recent[-16:]
                yield chunk


class _Reader(Reader):
    def __init__(self, end: _EndMarker, inline: InlineThinking | None, take_arguments: set[str]) -> None:
        self._end, self._inline, self._take_arguments = end, inline, take_arguments
        self._parts: list[Json] = []
        self._reasoning: Json = {}
        self._calls, self._calls_in_messages = StreamedCalls(), StreamedCalls()
        self._messages: list[Json] = []
        self._late: list[Delta] = []
        self._latest: Json = {}
        self._usage: Json = {}
        self._finish_reasons: list[str] = []

    def feed(self, event: Json) -> Iterator[Delta]:
        self._latest |= {key: event[key] for key in ("model", "service_tier", "timings") if event.get(key)}
        choices = event.get("choices") or ()
        # Groq and Moonshot have their own places for usage. Counts are running totals, or zero until they are known.
        for source in (event.get("x_groq") or {}, *choices, event):
            if usage := source.get("usage"):
                self._usage |= {key: value for key, value in usage.items() if value}
        for choice in choices:
            if choice.get("error"):
                raise from_body(choice["error"])
            if choice.get("finish_reason"):
                self._finish_reasons.append(choice["finish_reason"])
            if is_bad_ending(native := choice.get("native_finish_reason") or ""):  # OpenRouter's may hide it
                self._finish_reasons.append(native)
            if message := choice.get("message"):
                self._messages.append(message)
                for index, piece in enumerate(_call_pieces(message)):
                    self._calls_in_messages.add({"index": index} | piece)
            delta = choice.get("delta") or {}
            if not delta.keys().isdisjoint(_REASONING):
                yield self._add_reasoning(delta)
            yield from self._add_content(delta.get("content") or [])
            if delta.get("refusal"):
                yield from self._add_content({"type": "refusal", "refusal": delta["refusal"]})
            for piece in _call_pieces(delta):
                self._calls.add(piece)

    def _add_reasoning(self, delta: Json) -> Delta:
        text = next(filter(None, (text_in(delta.get(key)) for key in _READABLE_REASONING)), "")  # the others repeat it
        add_piece(self._reasoning, {key: delta[key] for key in _REASONING if delta.get(key)})
        return Delta(text, kind="thinking")

    def _add_content(self, content: Any) -> Iterator[Delta]:
        """Content is text, or a list of parts in which servers such as Mistral also put thinking."""
        for given in content if isinstance(content, list) else [content]:
            part = {"type": "text", "text": given} if isinstance(given, str) else given
            if part["type"] == "refusal":
                self._finish_reasons.append("refusal")
                part = {"type": "text", "text": part["refusal"]}
            if part["type"] != "text":
                yield Delta(text_in(part), kind="thinking")
            else:
                yield from self._inline.feed(part["text"]) if self._inline else [Delta(part["text"])]
            if isinstance(given, str) and self._parts and self._parts[-1]["type"] == "text":  # nearly every piece
                self._parts[-1]["text"] += part["text"]
            else:
                add_block(self._parts, part)

    def last_pieces(self) -> Iterator[Delta]:
        yield from self._late
        if self._inline:
            yield self._inline.rest(_text(self._parts))

    def _add_messages(self) -> Iterator[Delta]:
        """Some servers put a `message` in place of the `delta`. Others put one beside it, which only repeats it."""
        contents = [message["content"] for message in self._messages if message.get("content")]
        if not self._reasoning and not self._messages[-1].keys().isdisjoint(_REASONING):
            yield self._add_reasoning(self._messages[-1])
        if contents and not self._parts:
            are_text = all(isinstance(content, str) for content in contents)
            yield from self._add_content(whole_text(contents) if are_text else contents[-1])
        if "refusal" not in self._finish_reasons and (refusal := self._messages[-1].get("refusal")):
            yield from self._add_content({"type": "refusal", "refusal": refusal})

    def reported(self) -> tuple[str | None, Json, dict[str, str]]:
        usage = self._usage or _usage_in(self._latest.get("timings") or {})
        return self._latest.get("model"), usage, tier_of(self._latest)

    def finish(self) -> RawReply:
        self._late = list(self._add_messages()) if self._messages else []
        calls, whole = self._calls.whole(), self._calls_in_messages.whole()
        calls = calls if any(call.pieces for call in calls) else whole or calls
        stop, own = self._stop_reason(calls), dict(self._reasoning)
        written = _text(self._parts)
        answer = answer_in(written) if self._inline else written
        if any(part.keys() != {"type", "text"} or part["type"] != "text" for part in self._parts):
            own["content"] = self._parts
        elif answer != written:
            own["content"] = written
        if any(call.additions for call in calls):
            own["tool_calls"] = [call.additions for call in calls]
        return RawReply(
            answer,
            [call.as_call() for call in calls],
            stop,
            *self.reported(),
            [own] if own else [],
        )

    def _stop_reason(self, calls: list[StreamedCall]) -> StopReason:
        if not self._finish_reasons and not self._is_whole(calls):
            raise stream_ended_early()
        reasons = set(map(stop_reason, self._finish_reasons))  # a gateway may add its own "stop" after the real one
        if reasons - {"end"}:
            return "refusal" if "refusal" in reasons else "truncated"
        require_calls(self._finish_reasons, calls)
        # Some servers put a finish reason on every piece, so it does not show that a call's arguments have come.
        if not (self._end.seen or self._usage) and any(c.name in self._take_arguments and not c.pieces for c in calls):
            raise stream_ended_early()
        return "end"

    def _is_whole(self, calls: list[StreamedCall]) -> bool:
        """For a stream with no finish reason. A gateway may also send `[DONE]` after its own source broke off."""
        # Empty arguments are a call that has none, or one that was only begun. Usage comes last, and so tells which.
        written = (call.is_complete if call.pieces else self._usage for call in calls)
        return self._end.seen and bool(self._parts or calls) and all(written)


def _call_pieces(delta: Json) -> list[Json]:
    """`function_call` is what the API had before `tool_calls`."""
    older = [{"index": 0, "function": delta["function_call"]}] if delta.get("function_call") else []
    return delta.get("tool_calls") or older


def _usage_in(timings: Json) -> Json:
    """llama.cpp's counts, which it sends even when it is not asked for usage."""
    cached = max(timings.get("cache_n", 0), 0)
    taken, given = timings.get("prompt_n", 0) + cached, timings.get("predicted_n", 0)
    return {"prompt_tokens": taken, "completion_tokens": given, "cached_tokens": cached}
