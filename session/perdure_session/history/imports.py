"""Loads sessions that were recorded elsewhere.

A message is known by a fingerprint and its occurrence among equals, not by its position. So a source may grow, or be
compacted and rewritten, and importing it again adds just the messages that history has never had.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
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
        return self._import(session, messages, details, None)

    def _import(
        self,
        session: Session,
        messages: Iterable[AnyMessage],
        details: Mapping[str, Any] | None,
        read_from: Sequence[Message] | None,
    ) -> ImportReport:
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
            given = list(map(as_message, messages))
            added, calls = _add_new(
                con, number, zip(given, read_from or given, strict=True), imported, session.started_at
            )
            if added or old is None or encoded:
                con.execute(NOTE_IMPORT, (number, to_json(imported), encoded))
        return ImportReport(sessions=int(old is None), messages=added, tool_calls=calls)

    def get_import_details(self, id: str) -> dict[str, Any]:
        """The `details` that a session was last imported with. Empty if it had none, or was not imported."""
        with self._read() as con:
            stored = con.execute("SELECT details FROM imports WHERE session = ?", (number_of(con, id),)).get
        return dict(json.loads(stored or "{}"))


def import_converted(
    history: Imports,
    session: Session,
    messages: Iterable[AnyMessage],
    details: Mapping[str, Any] | None,
    read_from: Sequence[Message] | None,
) -> ImportReport:
    """As `import_session`, for an importer that converts the messages that it reads.

    `read_from` has for each message the one in the source that it was made of. Several in a row may share one
    object. A message is not added if that one was imported before, in whatever form.
    """
    return history._import(session, messages, details, read_from)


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
    con: Sql, session: int, messages: Iterable[tuple[Message, Message]], imported: dict[str, int], when: datetime
) -> tuple[int, int]:
    """Add the messages that are not in `imported`, and note their ids there. Counts them and their tool calls.

    Each comes with the one that it was read from, and is noted under the keys of both.
    """
    known, added, calls = dict(imported), 0, 0
    seen: Counter[str] = Counter()
    requests: dict[str | None, tuple[int, ToolRequest]] = {}

    def key_of(message: Message) -> str:
        fingerprint = _fingerprint(message)
        # A message with no time is stored with that of the one before it, and an export writes that time out.
        if message.timestamp == when and f"{fingerprint}{seen[fingerprint] + 1}" not in imported:
            untimed = _fingerprint(message.model_copy(update={"timestamp": None}))
            if f"{untimed}{seen[untimed] + 1}" in imported:
                fingerprint = untimed
        seen[fingerprint] += 1
        return f"{fingerprint}{seen[fingerprint]}"

    last_source, source_key = None, ""
    for message, source in messages:
        keys = sought = [key_of(message)]
        if source is not message and _fingerprint(source) != _fingerprint(message):
            if source is not last_source:
                last_source, source_key = source, key_of(source)
            keys = [*keys, source_key]
            # The ids of calls that were read from text can change as a turn grows, so they identify nothing.
            sought = [source_key] if message.tool_calls or message.tool_call_id else keys
        when = message.timestamp or when
        if (message_id := next((known[key] for key in sought if key in known), None)) is None:
            con.execute(ADD_MESSAGE, whole_message_row(session, message, when))
            message_id, added = con.last_insert_rowid(), added + 1
            imported.update(dict.fromkeys(keys, message_id))
            if message.role == "tool":
                calls += _add_result(con, session, message, requests.get(message.tool_call_id), when)
        for request in message.tool_calls:
            requests[request.id] = (message_id, request)
    return added, calls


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
