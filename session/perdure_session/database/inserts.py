"""Makes and inserts the rows of messages and tool calls, for history's operations and for the mirror."""

from datetime import datetime
from typing import Any

from ..message import Message, known_cost
from .values import stamp, storable, to_json

_TOOL_OUTPUT_BYTES = 32_768

MESSAGE_COLUMNS = ("role", "content", "model", "input_tokens", "output_tokens", "cost_usd", "created_at", "details")
CALL_COLUMNS = ("message_id", "tool_name", "tool_input", "tool_output", "status", "duration_ms", "created_at")
# A row, as the functions here make it, has its session, its `MESSAGE_COLUMNS` or `CALL_COLUMNS`, and its origin.
MESSAGE_ROW, CALL_ROW = ("session", *MESSAGE_COLUMNS, "origin"), ("session", *CALL_COLUMNS, "origin")
ADD_MESSAGE = f"INSERT INTO messages ({', '.join(MESSAGE_ROW)}) VALUES ({'?, ' * 9}?)"
ADD_CALL = f"INSERT INTO tool_calls ({', '.join(CALL_ROW)}) VALUES ({'?, ' * 8}?)"
NOTE_IMPORT = """
INSERT INTO imports VALUES (?1, ?2, ?3)
ON CONFLICT (session) DO UPDATE SET message_ids = ?2, details = coalesce(excluded.details, imports.details)
"""
# Takes so many numbers for a run's events. The counter has a table of its own so that pruning does not reset it.
TAKE_SEQUENCES = """
INSERT INTO run_sequences VALUES (?1, ?2) ON CONFLICT (run_id) DO UPDATE SET last = run_sequences.last + ?2
"""
_IN_COLUMNS = {"role", "content", "model", "timestamp"}


def message_row(
    session: int,
    role: str,
    content: str,
    model: str | None,
    used: tuple[int | None, int | None, float | None],
    created_at: datetime,
    details: dict[str, Any],
    origin: bytes | None = None,
) -> tuple[Any, ...]:
    encoded = to_json(details) if details else None
    text = storable(content, "content")
    return session, role, text, model, *used, stamp(created_at), encoded, origin


def whole_message_row(session: int, message: Message, when: datetime, origin: bytes | None = None) -> tuple[Any, ...]:
    used: tuple[int | None, int | None, float | None] = (None, None, None)
    if usage := message.usage:
        used = (usage.input, usage.output, known_cost(usage))
    details = message.model_dump(mode="json", exclude=_IN_COLUMNS, exclude_defaults=True)
    return message_row(session, message.role, message.content, message.model, used, when, details, origin)


def call_row(
    session: int,
    message_id: int | None,
    tool_name: str,
    tool_input: str | None,
    tool_output: str | None,
    status: str,
    duration_ms: int | None,
    created_at: datetime,
    origin: bytes | None = None,
) -> tuple[Any, ...]:
    given = None if tool_input is None else storable(tool_input, "tool_input")
    output = None if tool_output is None else _capped(storable(tool_output, "tool_output"))
    return session, message_id, tool_name, given, output, status, duration_ms, stamp(created_at), origin


def _capped(output: str) -> str:
    encoded = output.encode()
    if len(encoded) <= _TOOL_OUTPUT_BYTES:
        return output
    return encoded[:_TOOL_OUTPUT_BYTES].decode(errors="ignore") + "\n...[truncated]"
