"""Turns the calls and results of tinyagents' text dialects into a conversation's own.

A model without native tools writes `<tool_call>` blocks in its reply, and gets `<tool_result>` blocks back in a user's
message. The calls are recorded on that reply, or on the turn's final one, or nowhere but in the text.
"""

import html
import json
import re
from collections.abc import Iterable, Iterator

from ..jsonl import parse_embedded
from ..message import Message, ToolRequest, listed_parts

_HEADING = "[Tool results]"
_RESULT = re.compile(r"<tool_result(\s[^<>]*)?>\n?(.*?)\n?(?:</tool_result>|\Z)", re.DOTALL)
_CALL = re.compile(r"<tool_call>\s*(.*?)\s*(?:</tool_call>|\Z)", re.DOTALL)
_ATTRIBUTE = re.compile(r'\s(\w+)="([^"]*)"')
# tinyagents escapes only these tags in a tool's output, so that it cannot close its own block.
_ESCAPED_TAG = re.compile(r"&lt;(?=/?tool_(?:result|call)(?:[\s>/]|\Z))", re.IGNORECASE)
_FAILURES_KEY = "openhuman_tool_failures"


def with_text_calls_read(messages: Iterable[Message]) -> Iterator[tuple[Message, Message]]:
    """The messages, with each result as a `tool` message that follows the reply which has its call.

    Each comes with the given message that it was read from.
    """
    turn: list[Message] = []
    for message in messages:
        if message.role == "user" and not _has_results(message):
            yield from _read_turn(turn)
            turn = []
        turn.append(message)
    yield from _read_turn(turn)


def _has_results(message: Message) -> bool:
    text = message.content
    return message.role == "user" and text.lstrip().startswith(_HEADING) and _RESULT.search(text) is not None


def _read_turn(turn: list[Message]) -> list[tuple[Message, Message]]:
    end = max((place + 1 for place, message in enumerate(turn) if _has_results(message)), default=0)
    asked = {call.id for message in turn[:end] for call in message.tool_calls}
    answered = {message.tool_call_id for message in turn[end:]}
    late = [call for message in turn[end:] for call in message.tool_calls if call.id not in asked | answered]
    unclaimed = list(late)

    read: list[tuple[Message, Message]] = []
    for message in turn[:end]:
        if not _has_results(message):
            read.append((message, message))
            continue
        reply, source = read.pop() if read and read[-1][0].role == "assistant" else (Message(role="assistant"), message)
        reply, *results = _paired(reply, list(_results_in(message)), unclaimed, f"call_{len(read)}")
        read += [(reply, source), *((result, message) for result in results)]
        rest = _RESULT.sub("", message.content).strip().removeprefix(_HEADING).strip()
        if parts := [part for part in listed_parts(message.extra) if part.get("type") != "text"]:
            extra = message.extra | {"parts": [{"type": "text", "text": rest}, *parts]}
            read.append((message.model_copy(update={"content": rest, "extra": extra}), message))
        elif rest:
            read.append((message.model_copy(update={"content": rest}), message))
    for message in turn[end:]:
        kept = tuple(call for call in message.tool_calls if call in unclaimed or call not in late)
        changed = message if kept == message.tool_calls else message.model_copy(update={"tool_calls": kept})
        read.append((changed, message))
    return read


def _paired(reply: Message, results: list[Message], late: list[ToolRequest], spare_id: str) -> list[Message]:
    """The reply with a call for each result, and then the results. A call that is used is removed from `late`."""
    calls, waiting, written = list(reply.tool_calls), list(reply.tool_calls), list(_calls_in(reply.content))
    paired = []
    for number, result in enumerate(results):
        as_written = _take(written, result)
        if (call := _take(waiting, result)) is None:
            call = _take(late, result) or as_written or ToolRequest(id="", name=result.tool_name or "unknown")
            call = call.model_copy(update={"id": call.id or result.tool_call_id or f"{spare_id}_{number}"})
            calls.append(call)
        paired.append(result.model_copy(update={"tool_call_id": call.id, "tool_name": call.name}))
    return [reply.model_copy(update={"tool_calls": tuple(calls)}), *paired]


def _take(calls: list[ToolRequest], result: Message) -> ToolRequest | None:
    """Remove the call that a result answers: by id if both have one, and else the first that its name allows."""
    for call in calls:
        by_id = call.id and result.tool_call_id
        if call.id == result.tool_call_id if by_id else result.tool_name in (None, call.name):
            calls.remove(call)
            return call
    return None


def _results_in(message: Message) -> Iterator[Message]:
    metadata = message.extra.get("extra_metadata")
    failed = metadata.get(_FAILURES_KEY) if isinstance(metadata, dict) else None
    for attributes, output in _RESULT.findall(message.content):
        given = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(attributes)}
        is_listed = isinstance(failed, list | dict) and given.get("id") in failed
        yield Message(
            role="tool",
            content=_ESCAPED_TAG.sub("<", output),
            timestamp=message.timestamp,
            tool_call_id=given.get("id") or None,
            tool_name=given.get("name") or None,
            tool_is_error=is_listed or given.get("status") == "error",
            extra={key: value for key, value in message.extra.items() if key != "parts"},
        )


def _calls_in(text: str) -> Iterator[ToolRequest]:
    """A block holds JSON, or in the compact dialect `name[first|second]`, whose arguments have no names."""
    for block in _CALL.findall(text):
        match parse_embedded(block):
            case {"name": str(name), **rest}:
                given = rest.get("arguments", {})
                arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                yield ToolRequest(id="", name=name, arguments=arguments)
            case _ if compact := re.fullmatch(r"([\w.-]+)(\[.*\])", block, re.DOTALL):
                yield ToolRequest(id="", name=compact[1], arguments=compact[2])
