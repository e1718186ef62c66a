"""OpenAI's Chat Completions API, which llama.cpp, Ollama, vLLM and OpenRouter also speak."""

import uuid
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from ..conversation import Delta, Message, ModelRequest, StopReason, ToolCall
from .endpoint import OPENAI
from .failures import Failure, stream_ended_early
from .provider import ProviderModel
from .schemas import openai_format, with_schema_request
from .wire import Json, RawReply, Reader, openai_counts, openai_function, portable_id, tier_of, tool_definitions

_STOPS: dict[str, StopReason] = {"length": "truncated", "content_filter": "refusal"}


class OpenAIChatModel(ProviderModel):
    """A model behind the Chat Completions API: `openai-chat:NAME`, with settings."""

    _prefix = "openai-chat"
    _vendor = OPENAI
    _list_prices = None  # an unknown host is most likely a local server, whose model may have any name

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
        said = (m for m in messages if m.role != "assistant" or m.content or m.tool_calls)
        for role, group in groupby(said, lambda message: message.role):
            if role == "user":  # many chat templates reject two in a row
                sent.append(_user(list(group)))
            elif role == "tool":
                sent += [{"role": role, "tool_call_id": sent_id(m.tool_call_id), "content": m.content} for m in group]
            else:
                for message in group:
                    sent.append({"role": role, "content": message.content, **next(iter(self._own_blocks(message)), {})})
                    if message.tool_calls:
                        sent[-1]["tool_calls"] = [_call(sent_id(call.id), call) for call in message.tool_calls]
        return sent

    async def _open(self, client: Any, body: Json) -> Any:
        messages = body.pop("messages")
        return await client.chat.completions.create(model=self.name, messages=messages, stream=True, extra_body=body)

    def _reader(self) -> Reader:
        return _Reader()


def _user(messages: list[Message]) -> Json:
    text = "\n\n".join(message.content for message in messages)
    images = [{"type": "image_url", "image_url": {"url": image.url}} for m in messages for image in m.images]
    return {"role": "user", "content": images + ([{"type": "text", "text": text}] if text else []) if images else text}


def _call(call_id: str, call: ToolCall) -> Json:
    return {"id": call_id, "type": "function", "function": openai_function(call)}


class _Reader:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: Json = {}
        self._calls: list[dict[str, str]] = []
        self._open_calls: dict[int | None, dict[str, str]] = {}
        self._latest: Json = {}
        self._refused = False

    def feed(self, event: Json) -> Iterator[Delta]:
        self._latest |= {key: event[key] for key in ("model", "usage", "service_tier") if event.get(key)}
        for choice in event.get("choices") or ():
            if choice.get("finish_reason"):
                self._latest["finish_reason"] = choice["finish_reason"]
            delta = choice.get("delta") or {}
            yield self._add_reasoning(delta)
            self._refused |= bool(delta.get("refusal"))
            if text := delta.get("content") or delta.get("refusal"):
                self._text.append(text)
                yield Delta(text)
            for piece in delta.get("tool_calls") or ():
                self._add_call_piece(piece)

    def _add_reasoning(self, delta: Json) -> Delta:
        """Reasoning is outside OpenAI's format. Each server gets it back under the name that it used."""
        for key in ("reasoning_content", "reasoning", "reasoning_details"):
            if piece := delta.get(key):
                self._reasoning[key] = self._reasoning[key] + piece if key in self._reasoning else piece
        return Delta(delta.get("reasoning_content") or delta.get("reasoning") or "", kind="thinking")

    def _add_call_piece(self, piece: Json) -> None:
        call, function = self._open_calls.get(piece.get("index")), piece.get("function") or {}
        # Some servers give every call the same index, or none, so a new id with a name also starts a call.
        if call is None or (function.get("name") and piece.get("id") and piece["id"] != call["id"]):
            call = {"id": piece.get("id") or f"call_{uuid.uuid4().hex[:24]}", "name": "", "arguments": ""}
            self._open_calls[piece.get("index")] = call
            self._calls.append(call)
        call["name"] = call["name"] or function.get("name") or ""
        call["arguments"] += function.get("arguments") or ""

    def finish(self) -> RawReply:
        latest = self._latest
        if "finish_reason" not in latest:
            raise stream_ended_early()
        if latest["finish_reason"] in ("error", "abort"):
            raise Failure("the server gave up on the reply", transient=True)
        return RawReply(
            "".join(self._text),
            [ToolCall(id=c["id"], name=c["name"], arguments=c["arguments"] or "{}") for c in self._calls],
            "refusal" if self._refused else _STOPS.get(latest["finish_reason"], "end"),
            latest.get("model"),
            openai_counts(latest.get("usage"), "prompt_tokens", "completion_tokens", tier_of(latest)),
            [self._reasoning] if self._reasoning else [],
        )
