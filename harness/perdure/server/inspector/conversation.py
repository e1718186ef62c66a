"""A session's messages, with each tool's result beside the call that asked for it."""

from datetime import datetime
from typing import NamedTuple

from perdure_checkpoint.errors import NotFound
from perdure_session import Message

from ..core import Site

_PAGE, _LOOK_AHEAD = 100, 100


class Call(NamedTuple):
    name: str
    arguments: str | None
    result: str | None  # None while there is none
    failed: bool = False
    edited: bool = False


class Turn(NamedTuple):
    message: Message | None  # None for a tool that a graph called itself
    at: datetime | None
    calls: list[Call]


class Conversation(NamedTuple):
    turns: list[Turn]
    next_cursor: str | None


async def conversation_of(site: Site, session_id: str, offset: int) -> Conversation:
    messages = [each.to_message() for each in await site.messages(session_id, _PAGE + _LOOK_AHEAD, offset)]
    # A page does not end between a call and its result.
    size = next((index for index in range(_PAGE, len(messages)) if messages[index].role != "tool"), len(messages))
    turns, asked = list[Turn](), dict[str | None, tuple[list[Call], int]]()
    for message in messages[:size]:
        if message.role != "tool":
            calls = [Call(call.name, call.arguments, None) for call in message.tool_calls]
            asked |= {call.id: (calls, index) for index, call in enumerate(message.tool_calls)}
            turns.append(Turn(message, message.timestamp, calls))
        elif message.tool_call_id in asked:
            calls, index = asked.pop(message.tool_call_id)
            name, arguments = calls[index][:2]
            edited = message.tool_args not in (None, arguments)
            calls[index] = Call(name, message.tool_args or arguments, message.content, message.tool_is_error, edited)
        else:
            call = Call(message.tool_name or "tool", message.tool_args, message.content, message.tool_is_error)
            turns.append(Turn(None, message.timestamp, [call]))
    if messages:
        return Conversation(turns, str(offset + size) if size < len(messages) or size == _PAGE + _LOOK_AHEAD else None)
    try:
        made = await site.rt.history.list_tool_calls(session_id, limit=_PAGE + 1, offset=offset)
    except NotFound:
        made = []
    for each in made[:_PAGE]:
        turns.append(
            Turn(None, each.created_at, [Call(each.tool_name, each.tool_input, each.tool_output, each.status != "ok")])
        )
    return Conversation(turns, str(offset + _PAGE) if len(made) > _PAGE else None)
