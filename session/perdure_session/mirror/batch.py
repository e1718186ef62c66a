"""The rows that a journal gives, held back so that each table gets those of many runs in one statement."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import apsw

from ..database import (
    CALL_ROW,
    MESSAGE_ROW,
    TEXTS,
    Listed,
    Sql,
    call_row,
    insert_rows,
    stamp,
    to_json,
    update_rows,
    whole_message_row,
    word_index,
)
from ..message import Message

COUNT_CALLS = f"""
UPDATE run_telemetry
SET tool_count = (SELECT count(*) FROM tool_calls WHERE session = (SELECT number FROM sessions WHERE id = run_id))
WHERE run_id IN {TEXTS}
"""
# The last message that has a call's id in it, before the message `?3`, and leaving out the session's latest `?4`.
_MENTION = """
SELECT id, details FROM messages WHERE session = ?1 AND role = 'assistant' AND instr(details, ?2) > 0 AND id < ?3
    AND id <= (SELECT id FROM messages WHERE session = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?4)
ORDER BY id DESC LIMIT 1
"""
_LAST_ID = 2**63 - 1
_EVENT_ROW = ("run_id", "sequence", "event_type", "payload", "timestamp", "origin")
_COPIED_ROW = ("session", "created_at", "origin")
# What a new row needs beyond what a journal says. A host may change these, and they are then left alone.
_INITIAL_VALUES: dict[str, dict[str, Any]] = {
    "workflow_runs": {"child_run_ids": "[]", "phase_states": "{}", "input": "{}"},
    "agent_runs": {"metadata": "{}"},
    "run_telemetry": {"tool_count": 0},
}


class Call(NamedTuple):
    """A tool's call. Without `arguments`, it has those of the request in the session's messages that has its `id`."""

    name: str
    output: str
    arguments: str | None = None
    id: str | None = None
    failed: bool = False
    duration_ms: int | None = None


class Spend(NamedTuple):
    """What one call of a model cost. With no `agent`, it is that of the run's session."""

    agent: str | None
    model: str | None
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


class Entry(NamedTuple):
    """The rows that one record gives. An event is its type and payload."""

    origin: bytes
    at: datetime
    messages: list[Message]
    calls: list[Call]
    events: list[tuple[str, Any]]
    spends: list[Spend]
    questions: list[dict[str, Any]]  # each has its `id`, its `prompt`, and any `arguments` as text

    def rows(self) -> int:
        return len(self.messages) + len(self.calls) + len(self.events) + len(self.spends) + len(self.questions)


_Request = tuple[int, str]  # the place of a message among those being added, and the arguments that it gave a call


class _Made(NamedTuple):
    """A call on its way into `tool_calls`."""

    session: int
    entry: Entry
    call: Call
    request: _Request | None  # None if it has to be looked for among the messages that were added before
    later: int  # how many of its session's messages follow it, since one of those may use its id again


class Batch:
    """Collects rows until `write`."""

    def __init__(self) -> None:
        self._upserts: dict[str, dict[str, Mapping[str, Any]]] = defaultdict(dict)  # by table and key
        self._updates: dict[str, dict[str, Mapping[str, Any]]] = defaultdict(dict)
        self._entries: dict[str, list[Entry]] = defaultdict(list)  # by run
        self._calls_changed: set[str] = set()
        self._errors_changed: set[str] = set()

    def put(self, table: str, row: Mapping[str, Any], *, is_known: bool) -> None:
        """A table's rows all have the same columns, of which the first is its key."""
        key = next(iter(row.values()))
        (self._updates if is_known and key not in self._upserts[table] else self._upserts)[table][key] = row

    def add(self, run_id: str, entries: Sequence[Entry]) -> int:
        """Returns how many runs it now holds."""
        self._entries[run_id] += [entry for entry in entries if entry.rows()]
        if any(entry.calls for entry in entries):
            self.count_tool_calls(run_id)
        return len(self._entries)

    def count_tool_calls(self, run_id: str) -> None:
        self._calls_changed.add(run_id)

    def index_error(self, run_id: str) -> None:
        self._errors_changed.add(run_id)

    def write(self, con: Sql) -> None:
        for table, rows in self._upserts.items():
            _upsert(con, table, list(rows.values()))
        for table, rows in self._updates.items():
            update_rows(con, table, [*next(iter(rows.values()))], [tuple(row.values()) for row in rows.values()])
        if runs := {run_id: entries for run_id, entries in self._entries.items() if entries}:
            _add_entries(con, runs)
        if self._calls_changed:
            con.execute(COUNT_CALLS, [Listed(self._calls_changed)])
        if self._errors_changed:
            query = f"SELECT number FROM sessions WHERE id IN {TEXTS} ORDER BY number"
            for (number,) in con.execute(query, [Listed(self._errors_changed)]).fetchall():
                word_index(con).refresh_session(number)


def _upsert(con: Sql, table: str, rows: list[Mapping[str, Any]]) -> None:
    if rows:
        (key, *columns), initial = rows[0], _INITIAL_VALUES.get(table, {})
        replace = f"ON CONFLICT ({key}) DO UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in columns)
        values = [(*row.values(), *initial.values()) for row in rows]
        insert_rows(con, table, (key, *columns, *initial), values, replace)


def _add_entries(con: Sql, runs: Mapping[str, list[Entry]]) -> None:
    query = f"""SELECT id, number, agent_definition_id, (SELECT last FROM run_sequences WHERE run_id = id)
        FROM sessions WHERE id IN {TEXTS}"""
    sessions = {id: rest for id, *rest in con.execute(query, [Listed(runs)])}
    events, sequences, messages, calls, spends, questions = (list[Any]() for _ in range(6))
    for run_id, entries in runs.items():
        session, agent, taken = sessions[run_id]
        sequence, later = taken or 0, sum(len(entry.messages) for entry in entries)
        requests: dict[str | None, _Request] = {}  # the latest for each id of a call
        for entry in entries:
            copied = (session, at := stamp(entry.at), entry.origin)
            for kind, payload in entry.events:
                events.append((run_id, sequence := sequence + 1, kind, payload and to_json(payload), at, entry.origin))
            for message in entry.messages:
                if message.role == "assistant":
                    requests |= {call.id: (len(messages), call.arguments) for call in reversed(message.tool_calls)}
                messages.append(whole_message_row(session, message, entry.at, entry.origin))
            later -= len(entry.messages)
            calls += [_Made(session, entry, call, requests.get(call.id), later) for call in entry.calls]
            spends += [(*copied, spend.agent or agent, *spend[1:]) for spend in entry.spends]
            questions += [(*copied, to_json(question)) for question in entry.questions]
        if sequence != (taken or 0):
            sequences.append({"run_id": run_id, "last": sequence})
    _upsert(con, "run_sequences", sequences)
    insert_rows(con, "run_events", _EVENT_ROW, events)
    insert_rows(con, "spends", (*_COPIED_ROW, *Spend._fields), spends)
    insert_rows(con, "session_questions", (*_COPIED_ROW, "question"), questions)
    insert_rows(con, "messages", MESSAGE_ROW, messages)
    _add_calls(con, calls, len(messages))


def _add_calls(con: Sql, calls: list[_Made], messages: int) -> None:
    """It follows the adding of so many `messages`, which have the highest ids since writers take turns."""
    # All are asked for before any is read, which on PostgreSQL makes one round trip of them.
    mentions = [
        () if request else _mention(con, session, call, _LAST_ID, later) for session, _, call, request, later in calls
    ]
    newest = "SELECT id FROM messages ORDER BY id DESC LIMIT ?"
    ids = sorted(id for (id,) in con.execute(newest, [messages])) if any(made.request for made in calls) else []
    rows = []
    for (session, entry, call, request, _), mention in zip(calls, mentions, strict=True):
        asked_in, asked = (ids[request[0]], request[1] or None) if request else _request(con, session, call, mention)
        outcome = call.output, "error" if call.failed else "ok", call.duration_ms
        rows.append(call_row(session, asked_in, call.name, call.arguments or asked, *outcome, entry.at, entry.origin))
    insert_rows(con, "tool_calls", CALL_ROW, rows)


def _mention(con: Sql, session: int, call: Call, before: int, later: int = 0) -> Iterable[Any]:
    if call.id is None:
        return []
    rows = con.execute(_MENTION, (session, to_json(call.id), before, later))
    # An open cursor would keep SQLite's statement from being used again.
    return list(rows) if isinstance(con, apsw.Connection) else rows


def _request(con: Sql, session: int, call: Call, mention: Iterable[Any]) -> tuple[int | None, str | None]:
    """The last message that asked for a call, and the arguments that it gave."""
    while found := list(mention):
        [(id, details)] = found
        for request in json.loads(details).get("tool_calls", ()):
            if request.get("id") == call.id:
                return id, request.get("arguments")
        mention = _mention(con, session, call, id)
    return None, None
