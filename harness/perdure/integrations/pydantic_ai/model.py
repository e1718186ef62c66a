"""Any of pydantic-ai's models as the model of a Perdure agent."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import ToolDefinition, direct, exceptions
from pydantic_ai import messages as theirs
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.errors import summary
from perdure_graph.redaction import scrubbed

from ...agents import (
    ContextOverflow,
    Delta,
    Image,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    RawBlocks,
    StopReason,
    TokenUsage,
    parts_of,
)
from .messages import message_of

_RESPONSE = TypeAdapter(theirs.ModelResponse)
_FORMAT = "pydantic-ai"
_STOPS: dict[str | None, StopReason] = {"length": "truncated", "error": "truncated", "content_filter": "refusal"}


class PydanticAIModel:
    """A model of pydantic-ai's, or its name there, such as `google:gemini-2.5-pro`. `settings` are its `ModelSettings`.

    Keys, addresses and retries are those of its provider in pydantic-ai.
    """

    def __init__(self, model: Model | str, *, settings: ModelSettings | None = None) -> None:
        if not isinstance(model, Model | str):
            raise InvalidInput(f"PydanticAIModel takes a model of pydantic-ai's, or its name, not {model!r:.60}.")
        self._given, self._settings = model, settings
        self.name = model if isinstance(model, str) else model.model_name

    def __repr__(self) -> str:
        return f"PydanticAIModel({self.name!r})"

    @cached_property
    def _model(self) -> Model:
        try:
            return infer_model(self._given)
        except (exceptions.UserError, ImportError, ValueError) as error:
            raise InvalidInput(f"pydantic-ai cannot make the model {self.name!r}. {error}") from error

    def check(self) -> None:
        """Raises if the provider is unknown, or lacks its package or its key."""
        self._model  # noqa: B018

    def has_price(self) -> bool:
        """Whether the model has a list price."""
        model, usage = self._model, RequestUsage(input_tokens=1)
        about: dict[str, Any] = {"provider_name": model.system, "provider_url": model.base_url}
        sample = message_of(theirs.ModelResponse([], usage=usage, model_name=model.model_name, **about))
        return bool(sample.usage and sample.usage.cost_usd is not None)

    async def complete(self, request: ModelRequest) -> ModelReply:
        """The next reply, streamed if the request has an `on_delta`."""
        try:
            response = await self._respond(request)
        except exceptions.ModelContextWindowExceededError as error:
            raise ContextOverflow(scrubbed(f"The conversation is too long for {self.name!r}. {error}")) from error
        except InvalidInput:
            raise
        except Exception as error:  # each provider's SDK has errors of its own, above all in the middle of a stream
            raise ModelError(scrubbed(f"The model {self.name!r} gave no reply. {summary(error)}")) from error
        message = message_of(response)
        # Thoughts and their signatures must go back as they came.
        if any(part.provider_details or part.part_kind not in ("text", "tool-call") for part in response.parts):
            raw = RawBlocks(provider=_FORMAT, blocks=[_RESPONSE.dump_python(response, mode="json", exclude_none=True)])
            message = message.model_copy(update={"raw": raw})
        stop = _STOPS.get(response.finish_reason, "end" if response.state == "complete" else "truncated")
        return ModelReply(message, message.usage or TokenUsage(), stop_reason=stop)

    async def _respond(self, request: ModelRequest) -> theirs.ModelResponse:
        model, messages = self._model, _conversation(request.messages)
        options: dict[str, Any] = {"model_settings": self._settings, "model_request_parameters": self._asking(request)}
        if request.on_delta is None or type(model).request_stream is Model.request_stream:  # some cannot stream
            return await direct.model_request(model, messages, **options)
        async with direct.model_request_stream(model, messages, **options) as stream:
            async for event in stream:
                if delta := _delta(event):
                    request.on_delta(delta)
            return stream.get()

    def _asking(self, request: ModelRequest) -> ModelRequestParameters:
        tools = [
            ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=dict(tool.parameters))
            for tool in request.tools
        ]
        instructions = [theirs.InstructionPart(request.instructions)] if request.instructions else []
        parameters = ModelRequestParameters(function_tools=tools, instruction_parts=instructions)
        if request.output_schema:
            # Several providers refuse a schema beside tools, and any model can be asked for JSON in words.
            is_native = self._model.profile.get("supports_json_schema_output") and not tools
            parameters.output_mode = "native" if is_native else "prompted"
            parameters.output_object = OutputObjectDefinition(request.output_schema, name="answer")
        return parameters


def _conversation(messages: Sequence[Message]) -> list[theirs.ModelMessage]:
    converted: list[theirs.ModelMessage] = []
    for message in messages:
        if message.role == "assistant":
            converted.append(_response(message))
        elif converted and isinstance(last := converted[-1], theirs.ModelRequest):
            last.parts = [*last.parts, _request_part(message)]
        else:
            converted.append(theirs.ModelRequest([_request_part(message)]))
    return converted


def _response(message: Message) -> theirs.ModelResponse:
    calls = [theirs.ToolCallPart(call.name, call.arguments, call.id) for call in message.tool_calls]
    if message.raw and message.raw.provider == _FORMAT:
        with suppress(ValidationError, IndexError):
            response = _RESPONSE.validate_python(message.raw.blocks[0])
            if _said(message_of(response)) == _said(message):  # or else a middleware has changed it
                return response
    return theirs.ModelResponse([theirs.TextPart(message.content)] * bool(message.content) + calls)


def _said(message: Message) -> object:
    return message.content, message.tool_calls


def _request_part(message: Message) -> theirs.ModelRequestPart:
    content: Any = list(_contents(message)) if message.images else message.content
    if message.role != "tool":
        return theirs.UserPromptPart(content)
    outcome: Any = "failed" if message.tool_is_error else "success"
    return theirs.ToolReturnPart(message.tool_name or "", content, message.tool_call_id or "", outcome=outcome)


def _contents(message: Message) -> Iterator[theirs.UserContent]:
    for part in parts_of(message):
        if not isinstance(part, Image):
            yield part
        elif part.url.startswith("data:"):
            head, _, data = part.url.partition(",")
            yield theirs.BinaryContent(base64.b64decode(data), media_type=head.removeprefix("data:").partition(";")[0])
        else:
            yield theirs.ImageUrl(part.url)


def _delta(event: Any) -> Delta | None:
    match event:
        case theirs.PartStartEvent(part=theirs.TextPart(content=text)):
            return Delta(text) if text else None
        case theirs.PartDeltaEvent(delta=theirs.TextPartDelta(content_delta=text)):
            return Delta(text) if text else None
        case theirs.PartStartEvent(part=theirs.ThinkingPart(content=thought)):
            return Delta(thought, kind="thinking") if thought else None
        case theirs.PartDeltaEvent(delta=theirs.ThinkingPartDelta(content_delta=str(thought))):
            return Delta(thought, kind="thinking")
    return None
