"""A session's messages, with each tool's result beside the call that asked for it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Query

from perdure_checkpoint.errors import NotFound
from perdure_session import Message, SessionToolCall, find_matches
from perdure_session.message import to_agent_fields

from ...display import split_at_matches
from ..core import Cursor, Site, parse_offset

_PAGE, _LOOK_AHEAD, _BEFORE_CHOSEN = 100, 100, 4


class Place(NamedTuple):
    """Where in a conversation a page opens. A position counts messages, or tool calls where there are no messages."""

    offset: int = 0
    latest: bool = False  # at the end, however that moves
    chosen: int | None = None  # the position of one to show whole
    query: str = ""  # whose words are marked in that one
    of_calls: bool = False  # the tools that nodes called themselves, even if there are messages too


async def _place(
    cursor: Cursor = None,
    latest: bool = False,
    at: Annotated[int | None, Query(ge=0, lt=10**9)] = None,
    mark: Annotated[str, Query(max_length=1000)] = "",
    calls: bool = False,
) -> Place:
    offset = parse_offset(cursor) if at is None else max(at - _BEFORE_CHOSEN, 0)
    return Place(offset, latest, at, mark, calls)


PlaceDep = Annotated[Place, Depends(_place)]


class Call(NamedTuple):
    name: str
    arguments: str | None
    id: str | None = None
    position: int | None = None  # of its result
    result: str | None = None  # None while there is none
    failed: bool = False
    edited: bool = False
    pictures: Sequence[str] = ()


class Turn(NamedTuple):
    position: int
    message: Message | None  # None for a tool's result whose call is not at hand
    at: datetime | None
    calls: list[Call]
    pictures: Sequence[str] = ()

    @property
    def longest(self) -> int:
        """The length of its longest text."""
        texts = [self.message and self.message.content, *(text for c in self.calls for text in (c.arguments, c.result))]
        return max(len(text or "") for text in texts)

    def has(self, position: int | None) -> bool:
        return position is not None and position in (self.position, *(call.position for call in self.calls))


class Conversation(NamedTuple):
    turns: list[Turn]
    place: Place
    previous: str | None = None
    next: str | None = None


async def conversation_of(site: Site, session_id: str, place: Place) -> Conversation:
    async def tool_calls(limit: int, offset: int) -> list[SessionToolCall]:
        with suppress(NotFound):
            return await site.rt.history.list_tool_calls(session_id, limit=limit, offset=offset)
        return []

    async def messages(limit: int, offset: int) -> list[Message]:
        return [each.to_message() for each in await site.messages(session_id, limit, offset)]

    of_calls = place.of_calls or not await messages(1, 0)
    offset = await _last_page(tool_calls if of_calls else messages) if place.latest else place.offset
    if of_calls:
        made = await tool_calls(_PAGE + 1, offset)
        size, has_more = _PAGE, len(made) > _PAGE
        turns = [_turn_of_call(each, position) for position, each in enumerate(made[:_PAGE], offset)]
    else:
        said = await messages(_PAGE + _LOOK_AHEAD, offset)
        # A page neither begins nor ends between a call and its result.
        while place.latest and offset and said[1:] and said[0].role == "tool":
            said, offset = said[1:], offset + 1
        size = next((index for index in range(_PAGE, len(said)) if said[index].role != "tool"), len(said))
        turns, has_more = turns_of(said[:size], offset), size < len(said) or size == _PAGE + _LOOK_AHEAD
    previous = str(max(offset - _PAGE, 0)) if offset else None
    return Conversation(turns, place, previous, str(offset + size) if has_more else None)


async def _last_page(read: Callable[[int, int], Awaitable[list[Any]]]) -> int:
    """The offset from which a page reaches the end, found by reading single items and not the whole list."""
    offset, step = 0, _PAGE
    while step >= _PAGE // 2:
        offset, step = (offset + step, step * 2) if await read(1, offset + step + _PAGE // 4) else (offset, step // 2)
    return offset


def turns_of(messages: Sequence[Message], offset: int = 0) -> list[Turn]:
    turns, asked = list[Turn](), dict[str | None, tuple[list[Call], int]]()
    for position, message in enumerate(messages, offset):
        pictures = [each["url"] for each in to_agent_fields(message).get("images", ())] if message.extra else []
        if message.role != "tool":
            calls = [Call(call.name, call.arguments, call.id) for call in message.tool_calls]
            asked |= {call.id: (calls, index) for index, call in enumerate(calls)}
            turns.append(Turn(position, message, message.timestamp, calls, pictures))
            continue
        if message.tool_call_id in asked:
            calls, index = asked.pop(message.tool_call_id)
        else:
            calls, index = [Call(message.tool_name or "tool", message.tool_args, message.tool_call_id)], 0
            turns.append(Turn(position, None, message.timestamp, calls))
        calls[index] = calls[index]._replace(
            arguments=message.tool_args or calls[index].arguments,
            edited=message.tool_args not in (None, calls[index].arguments),
            position=position,
            result=message.content,
            failed=message.tool_is_error,
            pictures=pictures,
        )
    return turns


def _turn_of_call(made: SessionToolCall, position: int) -> Turn:
    call = Call(made.tool_name, made.tool_input, None, position, made.tool_output, made.status != "ok")
    return Turn(position, None, made.created_at, [call])


def split_at_words(text: str, query: str) -> list[tuple[str, bool]]:
    """Text in pieces, each with whether a search for `query` matches it."""
    return split_at_matches(text, find_matches(query, text) if query else ())
