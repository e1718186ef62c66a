"""The messages and tool calls of a session."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from perdure_checkpoint.errors import InvalidInput, NotFound

from ..database import (
    ADD_CALL,
    ADD_MESSAGE,
    CALL_COLUMNS,
    MESSAGE_COLUMNS,
    Sql,
    Store,
    call_row,
    message_row,
    storable,
    window,
)
from ..message import AnyToolRequest, as_request
from .records import SessionMessage, SessionToolCall
from .sessions import number_of

_DEFAULT_ROWS, _MOST_ROWS = 200, 1000
_PAGE = "ORDER BY id LIMIT ? OFFSET ?"


def has_message(con: Sql, session: int, message_id: int) -> bool:
    return bool(con.execute("SELECT 1 FROM messages WHERE id = ? AND session = ?", (message_id, session)).get)


class Messages(Store):
    def record_message(
        self,
        session_id: str,
        role: str,
        content: str,
        *,
        model: str | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cost_usd: float | None = None,
        created_at: datetime | None = None,
        tool_calls: Sequence[AnyToolRequest] = (),
        tool_call_id: str | None = None,
    ) -> int:
        """Add a message and return its id. `tool_calls` are the tools it asks for; `tool_call_id`, what it answers."""
        details: dict[str, Any] = {}
        if tool_calls := tuple(tool_calls):
            details["tool_calls"] = [as_request(request).model_dump(mode="json") for request in tool_calls]
        if tool_call_id is not None:
            details["tool_call_id"] = storable(tool_call_id, "tool_call_id")
        used = (input_tokens, output_tokens, cost_usd)
        with self._write(one_statement=True) as con:
            session = number_of(con, session_id)
            row = message_row(session, role, content, model, used, created_at or self._clock(), details)
            con.execute(ADD_MESSAGE, row)
            return con.last_insert_rowid()

    def record_tool_call(
        self,
        session_id: str,
        tool_name: str,
        tool_input: str | None = None,
        tool_output: str | None = None,
        *,
        status: str = "ok",
        duration_ms: float | None = None,
        message_id: int | None = None,
        created_at: datetime | None = None,
    ) -> int:
        """Add a tool call and return its id. Output past 32,768 bytes is cut, and marked as cut."""
        with self._write(one_statement=True) as con:
            session = number_of(con, session_id)
            if message_id is not None and not has_message(con, session, message_id):
                raise InvalidInput(
                    f"Session {session_id!r} has no message {message_id!r}. Give an id that record_message returned."
                )
            duration = None if duration_ms is None else round(duration_ms)
            when = created_at or self._clock()
            row = call_row(session, message_id, tool_name, tool_input, tool_output, status, duration, when)
            con.execute(ADD_CALL, row)
            return con.last_insert_rowid()

    def get_message(self, session_id: str, message_id: int) -> SessionMessage:
        """One message of a session, whole, or `NotFound`."""
        if not (rows := self._rows("messages", MESSAGE_COLUMNS, session_id, "AND id = ?", message_id)):
            raise NotFound(f"Session {session_id!r} has no message {message_id!r}. `list_messages` gives their ids.")
        return _message(rows[0])

    def list_messages(self, session_id: str, *, limit: int = _DEFAULT_ROWS, offset: int = 0) -> list[SessionMessage]:
        """A session's messages, oldest first, and 1,000 at most."""
        rows = self._rows("messages", MESSAGE_COLUMNS, session_id, _PAGE, *window(limit, offset, _MOST_ROWS))
        return [_message(row) for row in rows]

    def list_tool_calls(self, session_id: str, *, limit: int = _DEFAULT_ROWS, offset: int = 0) -> list[SessionToolCall]:
        """A session's tool calls, oldest first, and 1,000 at most."""
        rows = self._rows("tool_calls", CALL_COLUMNS, session_id, _PAGE, *window(limit, offset, _MOST_ROWS))
        return [SessionToolCall.model_validate(row) for row in rows]

    def _rows(
        self, table: str, columns: Sequence[str], session_id: str, which: str, *values: int
    ) -> list[dict[str, Any]]:
        names = ("id", *columns)
        query = f"""
            SELECT {", ".join(names)} FROM {table}
            WHERE session = (SELECT number FROM sessions WHERE id = ?) {which}
        """
        with self._read() as con:
            rows = con.execute(query, (session_id, *values))
            return [dict(zip(names, row, strict=True), session_id=session_id) for row in rows]


def _message(row: dict[str, Any]) -> SessionMessage:
    return SessionMessage.model_validate(row | {"details": json.loads(row["details"] or "{}")})
