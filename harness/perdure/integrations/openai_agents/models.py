"""Records the replies of the SDK's models."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from agents import Model, ModelBehaviorError, ModelProvider, ModelResponse, Usage
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseIncompleteEvent,
    ResponseOutputItemDoneEvent,
    ResponseTextDeltaEvent,
)
from pydantic import TypeAdapter

from ...agents import CallingNode, TokenUsage
from ..calls import Reply
from ..records import replies_ahead
from ..replies import reply_of
from ..runs import AgentRun

_USAGE = TypeAdapter(Usage)
_ENDINGS: dict[str, Any] = {
    "response.completed": ResponseCompletedEvent,
    "response.incomplete": ResponseIncompleteEvent,
}
# A response repeats its request. To store that with every reply would take much more room than the replies do.
_OF_THE_REQUEST = ("instructions", "tools", "text", "prompt")
_KINDS_IN_HISTORY = ("message", "function_call", "custom_tool_call")
_LINK = "follows"  # in a reply's data: its id, and that of the response before it


@dataclass
class Turn:
    """A run, and the agent that has its conversation."""

    run: AgentRun
    agent: str
    instructions: str = ""  # unless a function gives them


class RecordedProvider(ModelProvider):
    def __init__(self, wrapped: ModelProvider, turn: Turn) -> None:
        self.wrapped: ModelProvider = wrapped.wrapped if isinstance(wrapped, RecordedProvider) else wrapped
        self._turn = turn

    def get_model(self, model_name: str | None) -> Model:
        return RecordedModel(self.wrapped.get_model(model_name), self._turn)

    async def aclose(self) -> None:
        await self.wrapped.aclose()


class RecordedModel(Model):
    def __init__(self, wrapped: Model, turn: Turn) -> None:
        self.wrapped: Model = wrapped.wrapped if isinstance(wrapped, RecordedModel) else wrapped
        self._turn = turn
        # Each of these has a default in `Model`, so `__getattr__` would not be asked.
        for name in ("close", "get_default_model_settings", "get_retry_advice", "_get_request_settings"):
            if hasattr(self.wrapped, name):
                setattr(self, name, getattr(self.wrapped, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("wrapped"), name)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        live: list[ModelResponse] = []

        async def call() -> Reply:
            live.append(response := await self.wrapped.get_response(*args, **kwargs))
            fields = {name: getattr(response, name) for name in ("response_id", "request_id", "end_turn")}
            output = [item.model_dump(mode="json", exclude_unset=True, by_alias=True) for item in response.output]
            used = response.usage
            tokens = used.input_tokens, used.output_tokens, used.input_tokens_details.cached_tokens
            data = fields | {"output": output, "usage": _USAGE.dump_python(used, mode="json")}
            return self._reply(data | _link(response.response_id, kwargs), output, *tokens)

        data = await self._turn.run.model(call, self._turn.instructions)
        if live:
            return live[-1]
        output = Response.construct(output=data["output"]).output
        parsed: dict[str, Any] = {"output": output, "usage": _USAGE.validate_python(data["usage"])}
        return ModelResponse(**_unlinked(data) | parsed)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """Events pass as they come, but for the last. The SDK acts on that one, so it waits until it is on record."""
        events: asyncio.Queue[Any] = asyncio.Queue()
        live: list[Any] = []

        async def call() -> Reply:
            items = []
            async for event in self.wrapped.stream_response(*args, **kwargs):
                items += [event.item] if event.type == "response.output_item.done" else []
                (live.append if event.type in _ENDINGS else events.put_nowait)(event)
            if not live:
                raise ModelBehaviorError("The model's stream ended without a final response.")
            whole = live[-1].response
            response = whole.to_dict(mode="json", warnings=False)
            response = {name: value for name, value in response.items() if name not in _OF_THE_REQUEST}
            response["output"] = response.get("output") or [item.to_dict(mode="json") for item in items]
            used = response.get("usage") or {}
            cached = (used.get("input_tokens_details") or {}).get("cached_tokens")
            tokens = used.get("input_tokens"), used.get("output_tokens"), cached
            data = {"type": live[-1].type, "response": response} | _link(response.get("id"), kwargs)
            return self._reply(data, response["output"], *tokens)

        recording = asyncio.create_task(self._turn.run.model(call, self._turn.instructions))
        recording.add_done_callback(events.put_nowait)
        try:
            while (event := await events.get()) is not recording:
                yield event
            data = _unlinked(recording.result())
        finally:
            recording.cancel()
        for event in live or _replayed(_ENDINGS[data["type"]].construct(**data, sequence_number=0)):
            yield event

    def _reply(self, data: Any, output: list[Any], taken: int | None, given: int | None, cached: int | None) -> Reply:
        name = getattr(self.wrapped, "model", None)
        usage = TokenUsage(input=taken or 0, output=given or 0, cached_input=cached or 0)
        items = [item for item in output if item.get("type") in _KINDS_IN_HISTORY]
        return Reply(data, reply_of(items, "", self._turn.agent, name if isinstance(name, str) else None, usage))


def responses_up_to(last: str | None) -> list[str]:
    """The ids that stand for a conversation which the server keeps, oldest first.

    An earlier try may have stored the id of one of its own replies. That leads back to the id which it began with.
    """
    if not (last and (node := CallingNode.find())):
        return []
    previous = dict(data[_LINK] for data in replies_ahead(node) if isinstance(data, dict) and _LINK in data)
    ids = [last]
    while ids[-1] in previous:
        ids.append(previous.pop(ids[-1]))
    return ids[::-1]


def _link(response_id: str | None, request: dict[str, Any]) -> dict[str, Any]:
    previous = request.get("previous_response_id")
    return {_LINK: [response_id, previous]} if previous else {}


def _unlinked(data: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if name != _LINK}


def _replayed(ending: Any) -> Iterator[Any]:
    """A recorded reply as a stream, with each text in one piece."""
    for index, item in enumerate(ending.response.output):
        where: dict[str, Any] = {"output_index": index, "sequence_number": 0}
        for number, part in enumerate(item.content if item.type == "message" else ()):
            if part.type == "output_text":
                about = {"item_id": item.id, "content_index": number, "logprobs": [], **where}
                yield ResponseTextDeltaEvent.construct(type="response.output_text.delta", delta=part.text, **about)
        yield ResponseOutputItemDoneEvent.construct(type="response.output_item.done", item=item, **where)
    yield ending
