"""Shared by the tests of agents."""

from typing import Annotated, Any

from pydantic import BaseModel

from perdure import Agent, Message, append
from perdure.testing import ScriptedModel

AGENT_PRELUDE = "from perdure.testing import ScriptedModel, call\n"


class Chat(BaseModel):
    messages: Annotated[list[Message], append] = []
    value: Any = None


def scripted(replies, *tools, name="agent", **options):
    """An agent and its model."""
    model = ScriptedModel(replies)
    return Agent(name, model=model, tools=tools, **options), model


def results(run):
    return [message for message in run.state.messages if message.role == "tool"]


def said(messages):
    return [message.content for message in messages]


def shown(events):
    """The text of each reply, read as the manual says."""
    replies = {}
    for event in events:
        if event.kind == "custom" and isinstance(event.value, dict) and "draft" in event.value:
            draft, text = replies.get(key := (event.run_id, event.task_id), (None, ""))
            replies[key] = event.value["draft"], text * (draft == event.value["draft"]) + event.value["text"]
    return [text for _, text in replies.values() if text]


def sent_tools(request):
    return [tool.name for tool in request.tools]


def size_of(workspace):
    return sum(path.stat().st_size for path in workspace.glob("checkpoints.db*"))


def assert_valid(messages):
    """The rules of the strictest provider."""
    assert messages[0].role == "user"
    assert messages[-1].role != "assistant"
    awaited, seen = [], set()
    for message in messages:
        if message.role == "tool":
            assert awaited and message.tool_call_id == awaited.pop(0)
            continue
        assert not awaited
        assert message.content.strip() or message.tool_calls or message.images
        assert message.stop_reason != "incomplete"
        for call in message.tool_calls:
            assert message.role == "assistant" and call.id and call.id not in seen
            seen.add(call.id)
            awaited.append(call.id)
    assert not awaited
