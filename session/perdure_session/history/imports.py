"""Loads sessions that were recorded elsewhere.

A message is known by a fingerprint and its occurrence among equals, not by its position. So a source may grow, or be
compacted and rewritten, and importing it again adds just the messages that history has never had.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from perdure_checkpoint.errors import InvalidInput

from ..database import (
    ADD_CALL,
    ADD_MESSAGE,
    NOTE_IMPORT,
    Sql,
    Store,
    call_row,
    stamp,
    to_json,
    whole_message_row,
    word_index,
)
from ..message import AnyMessage, Message, ToolRequest, as_message
from .messages import has_message
from .records import ImportReport, Session
from .sessions import SESSIONS, add_session, descends_from, number_of


class Imports(Store):
    def import_session(
        self, session: Session, messages: Iterable[AnyMessage], *, details: Mapping[str, Any] | None = None
    ) -> ImportReport:
        """Add a session from elsewhere, or bring an imported one up to date, in one transaction.

        Give all its messages each time. Each `tool` message is also recorded as a tool call. `details` is any JSON
        that the source has about the session. With None, the earlier details stay.
        """
        try:
            encoded = None if details is None else to_json(dict(details))
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"The details of session {session.id!r} are not JSON ({error}). Convert them.") from None
        with self._write() as con:
            old = SESSIONS.get(con, session.id)
            if old is None:
                add_session(con, session, owner=None)
            number = number_of(con, session.id)
            stored = con.execute("SELECT message_ids FROM imports WHERE session = ?", (number,)).get
            if old is not None and stored is None:
                raise InvalidInput(f"Session {session.id!r} was recorded here, not imported. Import under another id.")
            if old is not None:
                _update(con, number, old, session)
            imported = json.loads(stored or "{}")
            added, calls = _add_new(con, number, map(as_message, messages), imported, session.started_at)
            if added or old is None or encoded:
                con.execute(NOTE_IMPORT, (number, to_json(imported), encoded))
        return ImportReport(sessions=int(old is None), messages=added, tool_calls=calls)

    def get_import_details(self, id: str) -> dict[str, Any]:
        """The `details` that a session was last imported with. Empty if it had none, or was not imported."""
        with self._read() as con:
            stored = con.execute("SELECT details FROM imports WHERE session = ?", (number_of(con, id),)).get
        return dict(json.loads(stored or "{}"))


def is_imported(con: Sql, session_id: str) -> bool:
    return bool(con.execute("SELECT 1 FROM imports WHERE session = ?", (number_of(con, session_id),)).get)


def _update(con: Sql, number: int, old: Session, new: Session) -> None:
    changes = {field: value for field, value in new if value != getattr(old, field)}
    if (parent := changes.get("parent_session_id")) is not None:
        number_of(con, parent)
        if descends_from(con, parent, new.id):
            raise InvalidInput(f"Session {new.id!r} would be its own ancestor under {parent!r}. Give another parent.")
    SESSIONS.update(con, old, changes)
    if changes.keys() & {"agent_definition_name", "thread_id"}:
        word_index(con).refresh_session(number)


def _add_new(
    con: Sql, session: int, messages: Iterable[Message], imported: dict[str, int], when: datetime
) -> tuple[int, int]:
    """Add the messages that are not in `imported`, and note their ids there. Counts them and their tool calls."""
    before, calls = len(imported), 0
    seen: Counter[str] = Counter()
    requests: dict[str | None, tuple[int, ToolRequest]] = {}
    for message in messages:
        fingerprint = _fingerprint(message)
        # A message with no time is stored with that of the one before it, and an export writes that time out.
        if message.timestamp == when and f"{fingerprint}{seen[fingerprint] + 1}" not in imported:
            untimed = _fingerprint(message.model_copy(update={"timestamp": None}))
            if f"{untimed}{seen[untimed] + 1}" in imported:
                fingerprint = untimed
        when = message.timestamp or when
        seen[fingerprint] += 1
        key = f"{fingerprint}{seen[fingerprint]}"
        if key not in imported:
            con.execute(ADD_MESSAGE, whole_message_row(session, message, when))
            imported[key] = con.last_insert_rowid()
            if message.role == "tool":
                calls += _add_result(con, session, message, requests.get(message.tool_call_id), when)
        for request in message.tool_calls:
            requests[request.id] = (imported[key], request)
    return len(imported) - before, calls


def _fingerprint(message: Message) -> str:
    # Not the message's id, which a store may assign only when it rewrites the file.
    when = message.timestamp and stamp(message.timestamp)
    asks = [(request.id, request.name, request.arguments) for request in message.tool_calls]
    identity = to_json([message.role, when, message.content, message.tool_call_id, asks])
    return hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()


def _add_result(con: Sql, session: int, result: Message, asked: tuple[int, ToolRequest] | None, when: datetime) -> bool:
    asked_in, name, arguments = None, result.tool_name, result.tool_args
    if asked:
        message_id, request = asked
        asked_in = message_id if has_message(con, session, message_id) else None
        name, arguments = request.name, request.arguments
    if name is None:
        return False
    status = "error" if result.tool_is_error else "ok"
    con.execute(ADD_CALL, call_row(session, asked_in, name, arguments, result.content, status, None, when))
    return True
