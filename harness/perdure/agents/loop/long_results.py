"""`read_result`, the tool that a model is offered once it has been sent a result with its middle cut out."""

import re
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from perdure_checkpoint.errors import InvalidInput

from ...context import Context
from ..conversation import READ_RESULT, is_late_result
from ..tools import Tool
from .parent_conversation import conversation_of

_MOST_CHARS = 20_000
_FEWEST_CHARS = 200
_AROUND = 80  # characters on each side of a match
_ROOM_FOR_NOTES = 100


@lru_cache(maxsize=64)
def read_result_tool(max_result_chars: int | None, context_tokens: int | None) -> Tool[..., Any]:
    """What it returns is short enough not to be cut itself."""
    most = min(_MOST_CHARS, max_result_chars or _MOST_CHARS, context_tokens or _MOST_CHARS)
    page = max(most - _ROOM_FOR_NOTES, min(most, _FEWEST_CHARS) // 2, 1)

    async def read_result(ctx: Context, result: int, start: Annotated[int, Field(ge=0)] = 0, search: str = "") -> str:
        """Read or search a result whose middle was left out.

        Args:
            result: Its number, from the note in it.
            start: The character to begin at.
            search: Give only the places that have this text.
        """
        messages = conversation_of(ctx)
        message = messages[result] if 0 <= result < len(messages) else None
        if message is None or not (message.role == "tool" or is_late_result(message)):
            raise InvalidInput(f"There is no result {result}. Use the number in the note about the left-out text.")
        return _matches(message.content, search, start, page) if search else _part(message.content, start, page)

    return Tool(read_result, name=READ_RESULT, idempotent=True)


def _part(text: str, start: int, page: int) -> str:
    if start >= len(text):
        raise InvalidInput(f"The result has {len(text):,} characters, so start must be below that.")
    stop = start + page
    return text[start:stop] + (f"\n[More from start={stop}]" if stop < len(text) else "\n[End]")


def _matches(text: str, wanted: str, start: int, page: int) -> str:
    around, lines, used = min(_AROUND, page // 4), list[str](), 0
    for match in islice(re.compile(re.escape(wanted), re.IGNORECASE).finditer(text, start), page):
        first = max(match.start() - around, 0)
        line = f"[start={first}] {text[first : match.end() + around]}"
        if lines and used + len(line) > page:
            return "\n".join([*lines, f"[More matches from start={match.start()}]"])
        lines.append(line)
        used += len(line) + 1
    return "\n".join(lines) or "It is not there."
