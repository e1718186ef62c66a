"""The stored form of a request, which points into the thread's state wherever it can.

| Field | Holds |
|---|---|
| `instructions` | The pieces of a text: `[start, stop]` in the state's instructions, or new text |
| `messages` | `[start, stop]` in the conversation, `{"of": index, **changed fields}`, or a new message's fields |
| `tools` | None for the state's tools. Otherwise the name of one of those, or a whole spec, for each. |
| `schema` | That of the answer |
"""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from perdure_checkpoint.codec import Json

from ..conversation import Message

_SHORTEST_SHARED = 16  # characters; a span takes about as many


def text_pieces(text: str, base: str) -> list[Json]:
    """New text comes line by line, so that the next request can keep the lines that it does not change."""
    if len(base) >= _SHORTEST_SHARED and (at := text.find(base)) >= 0:
        return [*text[:at].splitlines(True), [0, len(base)], *text[at + len(base) :].splitlines(True)]
    most = min(len(text), len(base))
    head = _longest(most, lambda size: text[:size] == base[:size])
    tail = _longest(most - head, lambda size: text[len(text) - size :] == base[len(base) - size :])
    middle = text[head : len(text) - tail].splitlines(True)
    return [*[[0, head]] * bool(head), *middle, *[[len(base) - tail, len(base)]] * bool(tail)]


def _longest(most: int, is_shared: Callable[[int], bool]) -> int:
    size = bisect_left(range(most + 1), True, key=lambda size: not is_shared(size)) - 1
    return size if size >= _SHORTEST_SHARED else 0


def text_from(pieces: Sequence[Json], base: str) -> str:
    return "".join(piece if isinstance(piece, str) else base[piece[0] : piece[1]] for piece in pieces)


def messages_from(piece: Json, conversation: Sequence[Message]) -> list[Message]:
    if not isinstance(piece, dict):
        return list(conversation[piece[0] : piece[1]])
    if "of" not in piece:
        return [Message.model_validate(piece)]
    original, changed = conversation[piece["of"]], {name: value for name, value in piece.items() if name != "of"}
    if "content" in changed:
        changed["content"] = text_from(changed["content"], original.content)
    return [Message.model_validate(dict(original) | changed)]


def instructions_of(instructions: str | None, internal: Mapping[str, Any]) -> str:
    """The text in an agent's state that the pieces of a request's instructions point into."""
    return "\n\n".join(filter(None, [instructions, internal.get("given_instructions")]))


def checksum_of(reply: Message) -> int:
    """Finds a call's reply among the later records of its task, which a crash may have left without it."""
    calls = [[call.id, call.name, call.arguments] for call in reply.tool_calls]
    return zlib.crc32(ascii([reply.content, calls, reply.usage and [reply.usage.input, reply.usage.output]]).encode())
