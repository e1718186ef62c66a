"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ..conversation import ContextOverflow, Delta, Image, Message, ModelRequest, StopReason, ToolCall
from .endpoint import ANTHROPIC
from .failures import Failure, stream_ended_early
from .prices import TokenCounts
from .provider import ProviderModel
from .schemas import is_recursive, strict_schema, with_schema_request
from .wire import Json, RawReply, Reader, as_object, portable_id, tier_of, tool_definitions

_MAX_TOKENS = 16_384  # the API requires a figure
_STOPS: dict[str, StopReason] = {"max_tokens": "truncated", "pause_turn": "truncated", "refusal": "refusal"}
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class AnthropicModel(ProviderModel):
    """A model behind Anthropic's Messages API: `anthropic:NAME`, with settings."""

    _prefix = "anthropic"
    _vendor = ANTHROPIC
    _list_prices = "anthropic"

    def _body(self, request: ModelRequest) -> Json:
        instructions, output_config = request.instructions, None
        if schema := request.output_schema:
            if (strict := strict_schema(schema)) and not is_recursive(strict):
                enforced = self._endpoint.sdk.transform_schema(strict)
                output_config = {"format": {"type": "json_schema", "schema": enforced}}
            else:
                instructions = with_schema_request(instructions, schema)
        tools = tool_definitions(request, "input_schema")
        system, turns = _text_blocks(instructions), self._turns(request.messages)
        if self._cache:
            # Cache two prefixes: what all of the agent's threads share, and what this thread's next turn repeats.
            for blocks in (system or tools, turns[-1]["content"]):
                if blocks:
                    blocks[-1] = blocks[-1] | {"cache_control": {"type": "ephemeral"}}
        return {
            "system": system or None,
            "messages": turns,
            "tools": tools or None,
            "output_config": output_config,
            "max_tokens": self._max_tokens or _MAX_TOKENS,
        }

    def _turns(self, messages: Sequence[Message]) -> list[Json]:
        """Results belong to the user's turn, and all those of one reply must be in the same one."""
        turns: list[Json] = []
        for message in messages:
            role = "assistant" if message.role == "assistant" else "user"
            blocks = self._reply_blocks(message) if role == "assistant" else _user_blocks(message)
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        return turns

    def _reply_blocks(self, message: Message) -> list[Json]:
        calls = [
            {
                "type": "tool_use",
                "id": portable_id(call.id),
                "name": call.name,
                "input": as_object(call.arguments) or {},
            }
            for call in message.tool_calls
        ]
        plain, own = _text_blocks(message.content) + calls, self._own_blocks(message)
        if not plain:
            return []
        if _text_and_calls(own) == _text_and_calls(plain):
            return [block for block in own if block["type"] != "text" or block["text"].strip()]
        # The message was edited since. Its signed thinking is still valid, and a turn with tool calls needs it.
        return [block for block in own if block["type"] in ("thinking", "redacted_thinking")] + plain

    async def _open(self, client: Any, body: Json) -> Any:
        required = {"messages": body.pop("messages"), "max_tokens": body.pop("max_tokens", _MAX_TOKENS)}
        return await client.messages.create(model=self.name, **required, stream=True, extra_body=body)

    def _reader(self) -> Reader:
        return _Reader()


def _text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []  # the API rejects a blank one


def _user_blocks(message: Message) -> list[Json]:
    if message.role == "user":
        return [*map(_image, message.images), *_text_blocks(message.content)] or _text_blocks("(empty)")
    result = {"type": "tool_result", "tool_use_id": portable_id(message.tool_call_id)}
    content = message.content if message.content.strip() else "(empty)"
    return [result | {"content": content, "is_error": message.tool_is_error}]


def _image(image: Image) -> Json:
    if not image.url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    header, _, data = image.url.removeprefix("data:").partition(",")
    return {"type": "image", "source": {"type": "base64", "media_type": header.partition(";")[0], "data": data}}


def _text(blocks: list[Json]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _text_and_calls(blocks: list[Json]) -> object:
    return _text(blocks).strip(), [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]


class _Reader:
    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._message: Json = {}
        self._usage: Json = {}
        self._ended = False

    def feed(self, event: Json) -> Iterator[Delta]:
        match event.get("type"):
            case "message_start":
                self._merge(event["message"], event["message"].get("usage"))
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta" if field := _DELTA_FIELDS.get(event["delta"]["type"]):
                self._pieces[event["index"], field].append(piece := event["delta"][field])
                if field in ("text", "thinking"):
                    yield Delta(piece, kind="text" if field == "text" else "thinking")
            case "message_delta":
                self._merge(event["delta"], event.get("usage"))
            case "message_stop":
                self._ended = True

    def _merge(self, message: Json, usage: Json | None) -> None:
        self._message |= message
        self._usage |= {key: value for key, value in (usage or {}).items() if value is not None}  # running totals

    def finish(self) -> RawReply:
        reason = self._message.get("stop_reason") or ""
        if not self._ended:
            raise stream_ended_early()
        if reason == "model_context_window_exceeded":
            raise Failure("the context window filled up during the reply", kind=ContextOverflow)
        if reason == "schema_enforcement_failed":
            raise Failure("the reply did not fit the schema that it was held to", transient=True)
        for (index, field), pieces in self._pieces.items():
            self._blocks[index][field] = (self._blocks[index].get(field) or "") + "".join(pieces)
        blocks, calls = list(self._blocks.values()), []
        for block in blocks:
            if arguments := block.pop("partial_json", ""):
                block["input"] = as_object(arguments) or {}
            if block["type"] == "tool_use":
                arguments = arguments or json.dumps(block.setdefault("input", {}))
                calls.append(ToolCall(id=block["id"], name=block["name"], arguments=arguments))
        kept = blocks if any(block["type"] not in ("text", "tool_use") for block in blocks) else []
        return RawReply(
            _text(blocks), calls, _STOPS.get(reason, "end"), self._message.get("model"), self._counts(), kept
        )

    def _counts(self) -> TokenCounts:
        usage = self._usage
        read, written = usage.get("cache_read_input_tokens", 0), usage.get("cache_creation_input_tokens", 0)
        for_an_hour = usage.get("cache_creation", {}).get("ephemeral_1h_input_tokens") or 0
        total = usage.get("input_tokens", 0) + read + written  # this API's own figure leaves the cache out
        return TokenCounts(total, usage.get("output_tokens", 0), read, written, for_an_hour, tier_of(usage))
