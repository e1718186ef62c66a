import asyncio
import json

import pytest

from perdure.agents.conversation.messages import Message, ToolCall
from perdure.agents.conversation.model import ModelError, ModelRequest
from perdure_session.tools import ToolSpec
from tests.provider_server import Verbatim

ADD = ToolSpec("add", "Add numbers.", {"type": "object", "properties": {"a": {"type": "integer"}}})


def user(text="Hello", **fields):
    return Message(role="user", content=text, **fields)


def calling(*ids, arguments="{}", **fields):
    return Message(
        role="assistant", tool_calls=[ToolCall(id=i, name="add", arguments=arguments) for i in ids], **fields
    )


def results(message, content="3", **fields):
    return [Message(role="tool", tool_call_id=call.id, content=content, **fields) for call in message.tool_calls]


def request(*messages, instructions="Be brief.", **fields):
    return ModelRequest(instructions, messages or [user()], **fields)


def ask(model, *messages, **fields):
    return asyncio.run(model.complete(request(*messages, **fields)))


def error_of(model, *messages, **fields):
    with pytest.raises(ModelError) as caught:
        ask(model, *messages, **fields)
    return caught.value


def events(*data):
    """A stream of exactly these events."""
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in data]
    return Verbatim("".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, data, strict=True)))


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def done(*data):
    """A stream of Chat Completions that has its end marker."""
    return Verbatim(events(*data).body + "data: [DONE]\n\n")


def shown(deltas):
    """The text that a reader who obeys restarts ends up with."""
    text = ""
    for delta in deltas:
        text = "" if delta.kind == "restart" else text + (delta.text if delta.kind == "text" else "")
    return text
