"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ..conversation import Delta, Image, Message, ModelRequest, ToolCall, parts_of
from .calls import require_calls, whole_arguments
from .endpoint import ANTHROPIC
from .failures import stream_ended_early
from .pictures import with_pictures_apart
from .provider import ProviderModel
from .schemas import count_unions, is_recursive, strict_schema, with_schema_request
from .tool_schemas import aliases_in, renamed, tool_definitions
from .usage import UsageFormat
from .wire import Json, RawReply, Reader, as_object, portable_id, stop_reason, tier_of

_MAX_TOKENS = 16_384  # the API requires a figure
_MAX_UNIONS = 16  # in a schema that the API enforces


class AnthropicModel(ProviderModel):
    """A model behind Anthropic's Messages API: `anthropic:NAME`, with settings."""

    _prefix = "anthropic"
    _vendor = ANTHROPIC
    _list_prices = "anthropic"
    _usage_format = UsageFormat("anthropic", "default", "anthropic", ("input_tokens", "output_tokens"))

    def _body(self, request: ModelRequest) -> Json:
        instructions, output_config = request.instructions, None
        if schema := request.output_schema:
            if (strict := strict_schema(schema)) and not is_recursive(strict) and count_unions(strict) <= _MAX_UNIONS:
                enforced = self._endpoint.sdk.transform_schema(strict)
                output_config = {"format": {"type": "json_schema", "schema": enforced}}
            else:
                instructions = with_schema_request(instructions, schema)
        tools = tool_definitions(request, "input_schema", plain_names=True)
        system, turns = _text_blocks(instructions), self._turns(request)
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

    def _turns(self, request: ModelRequest) -> list[Json]:
        """Results belong to the user's turn, and all those of one reply must be in the same one."""
        turns: list[Json] = []
        aliases = aliases_in(request)
        for message in with_pictures_apart(request.messages, _takes_pictures):
            role = "assistant" if message.role == "assistant" else "user"
            blocks = self._reply_blocks(message, aliases) if role == "assistant" else _user_blocks(message)
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        return turns

    def _reply_blocks(self, message: Message, aliases: Mapping[str, Mapping[str, str]]) -> list[Json]:
        calls = [
            {
                "type": "tool_use",
                "id": portable_id(call.id),
                "name": call.name,
                "input": as_object(renamed(call.arguments, aliases.get(call.name, {}))) or {},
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

    def _reader(self, request: ModelRequest, response: Any) -> Reader:
        return _Reader(aliases_in(request))


def _text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []  # the API rejects a blank one


def _takes_pictures(message: Message) -> bool:
    return message.role != "assistant" and not message.tool_is_error  # the API takes only text in an error


def _user_blocks(message: Message) -> list[Json]:
    parts = ([_image(part)] if isinstance(part, Image) else _text_blocks(part) for part in parts_of(message))
    blocks = [block for part in parts for block in part] or _text_blocks("(empty)")
    if message.role == "user":
        return blocks
    result = {"type": "tool_result", "tool_use_id": portable_id(message.tool_call_id)}
    return [result | {"content": blocks if message.images else blocks[0]["text"], "is_error": message.tool_is_error}]


def _image(image: Image) -> Json:
    if not image.url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    header, _, data = image.url.removeprefix("data:").partition(",")
    media_type = header.partition(";")[0].lower().replace("image/jpg", "image/jpeg")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _text(blocks: list[Json]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _text_and_calls(blocks: list[Json]) -> object:
    return _text(blocks).strip(), [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]


class _Reader(Reader):
    def __init__(self, aliases: Mapping[str, Mapping[str, str]]) -> None:
        self._own_names = {tool: {alias: name for name, alias in names.items()} for tool, names in aliases.items()}
        self._reset()

    def _reset(self) -> None:
        self._blocks: list[Json] = []
        self._places: dict[int, int] = {}  # of the latest block with each index, since some servers reuse one
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._message: Json = {}
        self._usage: Json = {}
        self._ended = False

    def feed(self, event: Json) -> Iterator[Delta]:
        match event.get("type"):
            case "message_start":
                if self._blocks:  # a gateway has given up on its first try, whose calls must not run
                    self._reset()
                    yield Delta(kind="restart")
                self._merge(event["message"], event["message"].get("usage"))
                for index, block in enumerate(event["message"].get("content") or ()):
                    yield from self._begin(index, block)
            case "content_block_start":
                yield from self._begin(event["index"], event["content_block"])
            case "content_block_delta":
                self._extend(self._places[event["index"]], event["delta"])
                yield from _shown(event["delta"])
            case "message_delta":
                self._merge(event["delta"], event.get("usage"))
            case "message_stop":
                self._ended = True

    def _begin(self, index: int, block: Json) -> Iterator[Delta]:
        self._places[index] = len(self._blocks)
        self._blocks.append(block)
        return _shown(block)

    def _extend(self, index: int, delta: Json) -> None:
        """A delta's fields have the names of the block's, so one of a kind that is new to us is joined as well."""
        for field, piece in delta.items():
            if field == "citation":
                self._blocks[index]["citations"] = [*(self._blocks[index].get("citations") or ()), piece]
            elif field != "type" and isinstance(piece, str):
                self._pieces[index, field].append(piece)

    def _merge(self, message: Json, usage: Json | None) -> None:
        self._message |= message
        self._usage |= {key: value for key, value in (usage or {}).items() if value is not None}  # running totals

    def reported(self) -> tuple[str | None, Json, dict[str, str]]:
        return self._message.get("model"), self._usage, tier_of(self._usage)

    def finish(self) -> RawReply:
        if not self._ended:
            raise stream_ended_early()
        ending = self._message.get("stop_reason") or ""
        stop = stop_reason(ending or "end")
        for (index, field), pieces in self._pieces.items():
            join = whole_arguments if field == "partial_json" else "".join
            self._blocks[index][field] = (self._blocks[index].get(field) or "") + join(pieces)
        blocks, calls = self._blocks, []
        for block in blocks:
            if arguments := block.pop("partial_json", ""):
                block["input"] = as_object(arguments) or {}
            if block["type"] == "tool_use":
                if not (ending or arguments or block.get("input")):  # a gateway's end to a stream that broke off
                    raise stream_ended_early()
                arguments = arguments or json.dumps(block.setdefault("input", {}))
                arguments = renamed(arguments, self._own_names.get(block["name"], {}))
                calls.append(ToolCall(id=block["id"], name=block["name"], arguments=arguments))
        require_calls([ending], calls)
        kept = blocks if any(block["type"] not in ("text", "tool_use") for block in blocks) else []
        return RawReply(_text(blocks), calls, stop, *self.reported(), kept)


def _shown(piece: Json) -> Iterator[Delta]:
    if piece.get("text"):
        yield Delta(piece["text"])
    if piece.get("thinking"):
        yield Delta(piece["thinking"], kind="thinking")
