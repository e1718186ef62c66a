"""AG-UI's requests, messages and interrupts, and what each stands for here."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.errors import explain
from perdure_graph.runs import Approve, Deny, Question

from ...display import plain
from ..core import Answer, reply_to

Json = dict[str, Any]

OURS = "perdure:"  # begins the id of each message that the server names

_Name = Annotated[str, Field(min_length=1, max_length=200)]
_REASONS = {"approval": "tool_call", "ask": "input_required", "unknown_outcome": "unknown_outcome"}


class _Body(BaseModel):
    """Fields that have no meaning here are ignored, since every client sends them."""

    model_config = ConfigDict(alias_generator=to_camel)


class AguiMessage(_Body):
    id: _Name
    role: str
    content: Any = None


class AguiResume(_Body):
    interrupt_id: _Name
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class AguiInput(_Body):
    """AG-UI's `RunAgentInput`."""

    thread_id: _Name
    run_id: _Name
    messages: list[AguiMessage] = []
    resume: list[AguiResume] | None = None


class _Decision(_Body):
    model_config = ConfigDict(extra="forbid", strict=True)  # a misspelt edit must not approve the call as it was

    approved: bool
    edited_args: Json | None = None
    reason: str = ""


def as_input(message: AguiMessage) -> Json:
    """A user's message in the shape of Chat Completions, which an agent takes."""
    if isinstance(message.content, str):
        return {"role": "user", "content": message.content}
    if not isinstance(message.content, list):
        raise InvalidInput(f"Message {message.id!r} has no content. Send text, or a list of parts.")
    return {"role": "user", "content": list(map(_part, message.content))}


def _part(part: Any) -> Any:
    match part:
        case {"type": "image", "source": {"type": "url", "value": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"type": "data", "value": str(data), "mimeType": str(kind)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
    raise InvalidInput(f"A message may have text and pictures, and this one has {part!r:.60}.")


def message_from(fields: Json, message_id: str) -> Json:
    """`fields` are those of a Perdure `Message`."""
    message = {"id": message_id, "role": fields["role"], "content": fields.get("content", "")}
    if fields["role"] == "tool":
        error = {"error": message["content"]} if fields.get("tool_is_error") else {}
        return message | {"toolCallId": fields.get("tool_call_id") or ""} | error
    if fields["role"] == "user" and fields.get("images"):
        pictures = [{"type": "image", "source": _source(image["url"])} for image in fields["images"]]
        return message | {"content": [*pictures, {"type": "text", "text": message["content"]}]}
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": call.get("arguments", "{}")},
        }
        for call in fields.get("tool_calls", ())
    ]
    return message | ({"toolCalls": calls} if calls else {})


def _source(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "value": url}
    head, _, data = url.removeprefix("data:").partition(",")
    return {"type": "data", "value": data, "mimeType": head.partition(";")[0]}


def interrupts_for(questions: Iterable[Question], messages: list[Json]) -> list[Json]:
    """A question does not have its call's id, so it goes with an unanswered call of that tool and those arguments."""
    answered = {message["toolCallId"] for message in messages if message["role"] == "tool"}
    calls = [call for message in messages for call in message.get("toolCalls", ()) if call["id"] not in answered]
    interrupts = []
    for question in questions:
        interrupt: Json = {"id": question.id, "reason": _REASONS[question.kind], "message": question.prompt}
        about = {
            name: plain(value) for name in ("tool", "arguments", "key", "rejected") if (value := vars(question)[name])
        }
        interrupt |= {"responseSchema": _schema(question), "metadata": about}
        interrupts.append(interrupt)
        if question.expires_at:
            interrupt["expiresAt"] = question.expires_at.isoformat()
        if call := next((call for call in calls if _is_about(question, call["function"])), None):
            calls.remove(call)
            interrupt["toolCallId"] = call["id"]
    return interrupts


def _is_about(question: Question, function: Json) -> bool:
    with suppress(ValueError):
        return bool(
            (function["name"], json.loads(function["arguments"] or "{}")) == (question.tool, question.arguments)
        )
    return False


def _schema(question: Question) -> Json:
    if question.kind == "ask":
        return question.schema
    own = {name: value for name, value in question.schema.items() if name != "$defs"}
    if question.kind == "approval":
        fields = {"approved": {"type": "boolean"}, "editedArgs": own, "reason": {"type": "string"}}
    else:
        fields = {"action": {"enum": ["done", "failed", "retry"]}, "value": own, "reason": {"type": "string"}}
    shared = {"$defs": question.schema["$defs"]} if "$defs" in question.schema else {}
    return {"type": "object", "properties": fields, "required": [next(iter(fields))], **shared}


def answer_in(payload: Any, question: Question) -> Any:
    """What `rt.answer` takes."""
    if question.kind == "ask":
        return payload
    try:
        if question.kind == "unknown_outcome":
            return reply_to(question, Answer.model_validate(payload))
        decision = _Decision.model_validate({"approved": payload} if isinstance(payload, bool) else payload)
    except ValidationError as error:
        raise InvalidInput(
            f"The payload does not fit the schema of interrupt {question.id}: {explain(error)}."
        ) from None
    # The protocol defines edited arguments as a full replacement.
    return Approve(decision.edited_args, replace=True) if decision.approved else Deny(decision.reason)
