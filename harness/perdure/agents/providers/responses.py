"""OpenAI's Responses API, used statelessly: the journal holds the conversation, and OpenAI is asked not to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from ..conversation import Delta, Image, Message, ModelRequest, ToolCall, parts_of
from .calls import is_empty, whole_arguments
from .endpoint import OPENAI
from .failures import from_body, stream_ended_early
from .pictures import with_pictures_apart
from .provider import ProviderModel
from .schemas import openai_format
from .tool_schemas import tool_definitions
from .usage import UsageFormat
from .wire import Json, RawReply, Reader, as_object, openai_function, portable_id, stop_reason, tier_of, with_error_mark

# Where reasoning holds what a server needs back: OpenAI encrypts it, gateways sign it, and open models show it.
_PROOFS = ("encrypted_content", "signature", "content")


class OpenAIModel(ProviderModel):
    """A model behind OpenAI's Responses API: `openai:NAME`, with settings."""

    _prefix = "openai"
    _vendor = OPENAI
    _list_prices = "openai"
    _usage_format = UsageFormat("openai", "responses", "responses", ("input_tokens", "output_tokens"))

    def _body(self, request: ModelRequest) -> Json:
        schema = request.output_schema
        # Strict, which is this API's default, would make a tool's optional arguments required.
        tools = [{"type": "function", **tool, "strict": False} for tool in tool_definitions(request)]
        messages = with_pictures_apart(request.messages, lambda message: message.role != "assistant")
        return {
            "instructions": request.instructions or None,
            "input": [item for message in messages for item in self._items(message)],
            "tools": tools or None,
            "text": {"format": {"type": "json_schema", **openai_format(schema)}} if schema else None,
            "max_output_tokens": self._max_tokens,
            "store": False,
        }

    def _items(self, message: Message) -> list[Json]:
        if message.role == "tool":
            message = with_error_mark(message)
            output = _input_parts(message) if message.images else message.content
            return [{"type": "function_call_output", "call_id": portable_id(message.tool_call_id), "output": output}]
        if message.role == "user":
            return [{"role": "user", "content": _input_parts(message)}]
        # Reasoning is tied to the items that followed it, so a message that was edited since goes without.
        items, calls = self._own_blocks(message), message.tool_calls
        if items and (_text(items), _asked(_calls(items))) == (message.content, _asked(calls)):
            ids = (portable_id(call.id) for call in calls)  # which the agent replaces if the model repeats one
            return [item | {"call_id": next(ids)} if item["type"] == "function_call" else item for item in items]
        return ([{"role": "assistant", "content": message.content}] if message.content else []) + [
            {"type": "function_call", "call_id": portable_id(call.id), **openai_function(call)}
            for call in message.tool_calls
        ]

    async def _open(self, client: Any, body: Json) -> Any:
        return await client.responses.create(model=self.name, input=body.pop("input"), stream=True, extra_body=body)

    def _reader(self, request: ModelRequest, response: Any) -> Reader:
        return _Reader()


def _input_parts(message: Message) -> list[Json]:
    return [
        {"type": "input_image", "image_url": part.url, "detail": "auto"}
        if isinstance(part, Image)
        else {"type": "input_text", "text": part}
        for part in list(parts_of(message)) or [""]
    ]


def _parts(items: list[Json]) -> list[Json]:
    return [part for item in items if item["type"] == "message" for part in item.get("content") or ()]


def _text(items: list[Json]) -> str:
    """Commentary is the text of a reply only when no final answer follows it."""
    if any(item.get("phase") == "final_answer" for item in items):
        items = [item for item in items if item.get("phase") in (None, "final_answer")]
    return "".join(part.get("text") or part.get("refusal") or "" for part in _parts(items))


def _calls(items: list[Json]) -> list[ToolCall]:
    calls = [item for item in items if item["type"] == "function_call"]
    return [ToolCall(id=call["call_id"], name=call["name"], arguments=call.get("arguments") or "{}") for call in calls]


def _asked(calls: Iterable[ToolCall]) -> list[tuple[str, str]]:
    return [(call.name, call.arguments) for call in calls]


def _worth_keeping(items: list[Json]) -> bool:
    """Whether the items say more than their text and calls, and the API would take them back."""
    reasoning = [item for item in items if item["type"] == "reasoning"]
    if reasoning:
        return items[-1]["type"] != "reasoning" and all(any(map(item.get, _PROOFS)) for item in reasoning)
    return any(item.get("phase") for item in items)


class _Reader(Reader):
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._begun: dict[int, Json] = {}  # the calls that were announced, by their places
        self._arguments: defaultdict[int, list[str]] = defaultdict(list)
        self._items: list[tuple[int, Json]] = []  # each with its place, since they may end in another order
        self._response: Json | None = None
        self._ending = ""

    def feed(self, event: Json) -> Iterator[Delta]:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                yield Delta(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                yield Delta(event["delta"], kind="thinking")
            case "response.output_item.added" if event["item"].get("phase") == "final_answer":
                earlier = [item for _, item in self._items]
                if _text(earlier) and not _text([*earlier, event["item"]]):
                    yield Delta(kind="restart")
            case "response.created" if self._items or self._begun:  # a gateway has given up on its first try
                self._reset()
                yield Delta(kind="restart")
            case "response.output_item.added" if event["item"].get("type") == "function_call":
                self._begun[event.get("output_index") or 0] = event["item"]
                self._arguments.pop(event.get("output_index") or 0, None)
            case "response.function_call_arguments.delta" if event.get("delta"):
                self._arguments[event.get("output_index") or 0].append(event["delta"])
            case "response.function_call_arguments.done" if not is_empty(event.get("arguments") or ""):
                self._arguments[event.get("output_index") or 0] = [event["arguments"]]
            case "response.output_item.done":
                place = event.get("output_index") or 0
                self._items.append((place, self._with_arguments(place, event["item"])))
                ended = event["item"].get("call_id")
                self._begun = {at: it for at, it in self._begun.items() if at != place and it.get("call_id") != ended}
            case "response.completed" | "response.incomplete":
                self._response, self._ending = event["response"], event["type"].removeprefix("response.")
            case "response.failed":
                self._response = event["response"]  # for its usage
                raise from_body(event["response"].get("error"))
            case "error":
                raise from_body(event)

    def _with_arguments(self, place: int, item: Json) -> Json:
        """Some servers give a call's arguments only in its pieces, or only when they announce it."""
        pieces = self._arguments.pop(place, [])
        if item["type"] != "function_call" or not is_empty(item.get("arguments") or ""):
            return item
        begun = self._begun.get(place, {})
        given = whole_arguments(pieces) or (begun.get("call_id") == item.get("call_id") and begun.get("arguments"))
        return item | {"arguments": given} if given else item

    def _whole_items(self, final: list[Json]) -> list[Json]:
        """Some servers stream only some of the items, and some leave items or arguments out of the final list."""
        unended = [(place, self._with_arguments(place, item)) for place, item in self._begun.items()]
        for _, item in unended:
            item["status"] = "incomplete" if as_object(item.get("arguments") or "") is None else "completed"
        streamed = [item for _, item in sorted(self._items + unended, key=itemgetter(0))]
        final = [self._with_arguments(place, item) for place, item in enumerate(final)]
        prefers_final = len(final) > len(streamed) or (unended and len(final) == len(streamed))
        items, others = (final, streamed) if prefers_final else (streamed, final)
        known = [item for item in others if item["type"] == "function_call"]
        if not _calls(items):
            return items + known
        arguments = {(item["call_id"], item["name"]): item["arguments"] for item in known if item.get("arguments")}

        def filled(item: Json) -> Json:
            given = arguments.get((item.get("call_id"), item.get("name")))
            return item | {"arguments": given} if given and is_empty(item.get("arguments") or "") else item

        return list(map(filled, items))

    def reported(self) -> tuple[str | None, Json, dict[str, str]]:
        response = self._response or {}
        return response.get("model"), response.get("usage") or {}, tier_of(response)

    def finish(self) -> RawReply:
        response = self._response
        if response is None:
            raise stream_ended_early()
        items = self._whole_items(response.get("output") or [])
        if response.get("error"):
            raise from_body(response["error"])
        stop = stop_reason(response.get("status") or self._ending)
        if any(item["type"] == "function_call" and item.get("status") == "incomplete" for item in items):
            stop = "truncated"
        reason = (response.get("incomplete_details") or {}).get("reason")
        if reason == "content_filter" or any(part.get("type") == "refusal" for part in _parts(items)):
            stop = "refusal"
        blocks = items if _worth_keeping(items) else []
        return RawReply(_text(items), _calls(items), stop, *self.reported(), blocks)
