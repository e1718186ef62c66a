"""A session in history as a conversation that a model will accept."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeVar

from ..atomic import StrPath
from ..database import outlasting_restarts, reading
from ..facade import History
from ..history import Session, SessionMessage, SessionToolCall, earlier_sessions
from ..message import Message, ToolRequest
from .source import is_partial

T = TypeVar("T")

NO_RESULT = "No result was recorded. The tool may or may not have run."
_FAILURES = {"error", "failed", "failure", "denied", "timeout", "cancelled"}
_PAGE = 1000


def history_of(workspace: StrPath | History) -> AbstractContextManager[History]:
    return nullcontext(workspace) if isinstance(workspace, History) else History(workspace)


def load_conversation(workspace: StrPath | History, session_id: str, *, earlier: bool = False) -> list[Message]:
    """A session's messages, ready to be continued.

    Each request for a tool has an id of its own and is followed directly by its result. A request or result that
    the record lacks is supplied, and replies that were cut off are left out. With `earlier`, the messages of the
    sessions before it with the same thread and key come first, as a thread's earlier runs do.
    """
    return [message for message in read_session(workspace, session_id, earlier)[1] if not is_partial(message)]


def read_session(workspace: StrPath | History, session_id: str, earlier: bool) -> tuple[Session, list[Message]]:
    """The session and its conversation, with the replies that were cut off."""
    with history_of(workspace) as history:
        return outlasting_restarts(history, lambda: _read_session(history, session_id, earlier))


def _read_session(history: History, session_id: str, earlier: bool) -> tuple[Session, list[Message]]:
    rows, calls = list[SessionMessage](), list[SessionToolCall]()
    with reading(history) as con:
        session = history.get_session(session_id)
        before = earlier_sessions(con, session_id) if earlier else []
        for part in (*before, session):
            # Numbered anew, since the ids of different sessions need not be in the order of the conversation.
            places: dict[int | None, int] = {}
            for row in _all(history.list_messages, part.id):
                places[row.id] = len(rows) + 1
                rows.append(row.model_copy(update={"id": places[row.id]}))
            for call in _all(history.list_tool_calls, part.id):
                calls.append(call.model_copy(update={"message_id": places.get(call.message_id)}))
    blocks = _blocks(rows)
    _add_calls(blocks, rows, calls)
    return _combined([*before, session]) if before else session, list(_flatten(blocks))


def _combined(sessions: Sequence[Session]) -> Session:
    """The last session, with the start and the totals of them all."""
    totals: dict[str, Any] = {"started_at": sessions[0].started_at}
    for name in ("turn_count", "input_tokens", "output_tokens", "cached_input_tokens", "cost_usd"):
        parts = [getattr(session, name) for session in sessions]
        totals[name] = None if None in parts else sum(parts)
    return sessions[-1].model_copy(update=totals)


def _all(page: Callable[..., list[T]], session_id: str) -> list[T]:
    rows: list[T] = []
    while more := page(session_id, limit=_PAGE, offset=len(rows)):
        rows += more
    return rows


@dataclass
class _Call:
    request: ToolRequest
    result: Message | None = None


@dataclass
class _Block:
    """A message and the calls that it makes. `row` is its id in history, or its result's if it was supplied."""

    row: int
    message: Message
    calls: list[_Call] = field(default_factory=list)


def _blocks(rows: Sequence[SessionMessage]) -> list[_Block]:
    blocks: list[_Block] = []
    latest: dict[str | None, _Block] = {}
    for row in rows:
        message = row.to_message()
        if message.role != "tool":
            asks = message.tool_calls if message.role == "assistant" and not is_partial(message) else ()
            blocks.append(block := _Block(row.id, message, [_Call(request) for request in asks]))
            # A result with no id can only answer the message just before it.
            latest |= dict.fromkeys([None, *(request.id for request in asks)], block)
        elif call := _open_call(latest.get(message.tool_call_id), message.tool_call_id, message.tool_name):
            call.result = message
        elif blocks and _is_bare(last := blocks[-1]):
            last.calls += _implied_request(row.id, message).calls
        else:
            blocks.append(_implied_request(row.id, message))
    return blocks


def _is_bare(block: _Block) -> bool:
    """Whether it is a reply with no text or calls, which is what a format without requests leaves of one."""
    message = block.message
    return message.role == "assistant" and not (message.content or block.calls or is_partial(message))


def _open_call(block: _Block | None, call_id: str | None, name: str | None) -> _Call | None:
    for call in block.calls if block else ():
        if call.result is None and (call.request.id == call_id or (not call_id and name in (None, call.request.name))):
            return call
    return None


def _implied_request(row: int, result: Message) -> _Block:
    request = ToolRequest(id=result.tool_call_id or "", name=result.tool_name or "", arguments=result.tool_args or "{}")
    return _Block(row, Message(role="assistant", timestamp=result.timestamp), [_Call(request, result)])


def _add_calls(blocks: list[_Block], rows: Sequence[SessionMessage], calls: Sequence[SessionToolCall]) -> None:
    """Bring in history's table of tool calls. A host may record a call there, as messages, or both ways."""
    by_output: dict[str, list[SessionToolCall]] = defaultdict(list)
    for stored in calls:
        by_output[stored.tool_output or ""].append(stored)
    as_messages = set()
    for call in (call for block in blocks for call in block.calls):
        if call.result:
            twins = by_output[call.result.content]
            if twin := next((each for each in twins if call.request.name in ("", each.tool_name)), None):
                twins.remove(twin)
                if not call.request.name:
                    call.request = ToolRequest(
                        id=call.request.id, name=twin.tool_name, arguments=twin.tool_input or "{}"
                    )
                if _failed(twin):
                    call.result = call.result.model_copy(update={"tool_is_error": True})
            as_messages.add(call.request.name)

    by_row = {block.row: block for block in blocks}
    times = list(accumulate((row.created_at for row in rows), max))
    for stored in calls:
        if stored.tool_name in as_messages:
            continue
        earlier = bisect_right(times, stored.created_at)
        row = stored.message_id or (rows[earlier - 1].id if earlier else 0)
        # A call from before the first message belongs to a part of the session that was trimmed away.
        if rows and not row:
            continue
        result = _result_of(stored)
        if asked := _open_call(by_row.get(row), None, stored.tool_name):
            asked.result = result
        else:
            blocks.append(_implied_request(row, result))
    blocks.sort(key=lambda block: block.row)


def _result_of(call: SessionToolCall) -> Message:
    return Message(
        role="tool",
        content=call.tool_output or "",
        timestamp=call.created_at,
        tool_name=call.tool_name,
        tool_args=call.tool_input,
        tool_is_error=_failed(call),
    )


def _failed(call: SessionToolCall) -> bool:
    return call.status.lower() in _FAILURES


def _flatten(blocks: Sequence[_Block]) -> Iterator[Message]:
    used: set[str] = set()
    answered: set[tuple[str, str, str]] = set()
    for block in blocks:
        requests, results = [], []
        if block.message.role == "user":
            answered.clear()
        for call in block.calls:
            request = call.request
            identity = request.id, request.name, request.arguments
            # Some hosts list a turn's calls once more on its final reply.
            if call.result is None and identity in answered and block.message.content:
                continue
            answered.add(identity)
            request = request.model_copy(update={"id": _unused(request.id, used), "name": request.name or "unknown"})
            result = call.result or Message(
                role="tool", content=NO_RESULT, timestamp=block.message.timestamp, tool_is_error=True
            )
            links = {"tool_call_id": request.id, "tool_name": request.name, "tool_args": request.arguments}
            requests.append(request)
            results.append(result.model_copy(update=links))
        yield block.message.model_copy(update={"tool_calls": tuple(requests)})
        yield from results


def _unused(wanted: str, used: set[str]) -> str:
    call_id, number = wanted, len(used)
    while not call_id or call_id in used:
        number += 1
        call_id = f"{wanted or 'call'}_{number}"
    used.add(call_id)
    return call_id
