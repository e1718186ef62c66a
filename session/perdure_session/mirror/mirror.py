"""Writes rows that are copied from a journal, each exactly once.

A cursor says how far the copying has come, and moves in the transaction that writes the rows. Each row also keeps its
`origin`, the checksum of its record, which shows what has been copied when a cursor is lost or wrong.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

import apsw

from perdure_checkpoint.sqlite import Database

from ..database import Charge, WordIndex, add_tool_call, add_whole_message, stamp, to_json
from ..message import Message
from . import erasing
from .repair import ReopeningStore

_SESSION = "session = (SELECT number FROM sessions WHERE id = ?1)"
_ROWS_OF_RUN = (f"tool_calls WHERE {_SESSION}", f"messages WHERE {_SESSION}", "run_events WHERE run_id = ?1")
_ORIGINS = " UNION ALL ".join(f"SELECT origin FROM {rows} AND origin IS NOT NULL" for rows in _ROWS_OF_RUN)
_REQUEST = """
SELECT messages.id, value ->> 'arguments' FROM messages, json_each(details, '$.tool_calls')
WHERE session = ? AND role = 'assistant' AND value ->> 'id' = ? ORDER BY messages.id DESC LIMIT 1
"""
_TAKE_SEQUENCES = """
INSERT INTO run_sequences VALUES (?1, ?2) ON CONFLICT DO UPDATE SET last = last + ?2 RETURNING last - ?2 + 1
"""
_ADD_EVENT = (
    "INSERT INTO run_events (run_id, sequence, event_type, payload, timestamp, origin) VALUES (?, ?, ?, ?, ?, ?)"
)
# What a new row needs beyond what a journal says. A host may change these, and they are then left alone.
_INITIAL_VALUES = {
    "workflow_runs": {"child_run_ids": "[]", "phase_states": "{}", "input": "{}"},
    "agent_runs": {"metadata": "{}"},
}


class Call(NamedTuple):
    """A tool's call. Without `arguments`, it has those of the request in the session's messages that has its `id`."""

    name: str
    output: str
    arguments: str | None = None
    id: str | None = None
    failed: bool = False
    duration_ms: int | None = None


class Entry(NamedTuple):
    """The rows that one record gives. An event is its type and payload."""

    origin: bytes
    at: datetime
    messages: list[Message]
    calls: list[Call]
    events: list[tuple[str, Any]]

    def rows(self) -> int:
        return len(self.messages) + len(self.calls) + len(self.events)


class Mirror(ReopeningStore):
    """Its writing methods are called inside `with_transaction`. The rows have no owner, so recovery skips them."""

    _busy_seconds = 0.2  # short, because the recorder does its own retrying

    def _connect(self) -> Database:
        database = super()._connect()
        with database.connection() as con:
            con.pragma("temp_store", "memory")  # or each statement of a large transaction writes a file to undo it by
        return database

    @property
    def path(self) -> Path:
        return self._db.path

    @property
    def database(self) -> Database:
        return self._db

    def backup(self, destination: Path) -> None:
        self._db.backup(destination)

    def cursor(self, source: str) -> Any:
        return self.cursors([source])[source]

    def cursors(self, sources: Sequence[str]) -> dict[str, Any]:
        """The JSON value under each name, or None."""
        query = """
            SELECT json_group_object(value, json(position)) FROM json_each(?) LEFT JOIN cursors ON source = value
        """
        with self._read() as con:
            return dict(json.loads(con.execute(query, (to_json(sources),)).get))

    def cursors_under(self, prefix: str) -> dict[str, Any]:
        """The cursors whose names start so, by the rest of their name."""
        query = """
            SELECT json_group_object(substr(source, length(?1) + 1), json(position)) FROM cursors
            WHERE source >= ?1 AND source < ?1 || char(0x10ffff)
        """
        with self._read() as con:
            return dict(json.loads(con.execute(query, (prefix,)).get))

    def set_cursors(self, positions: Mapping[str, Any]) -> None:
        """Store JSON values under their names. None forgets a name."""
        self._con.execute(
            "DELETE FROM cursors WHERE source IN (SELECT key FROM json_each(?) WHERE type = 'null');"
            "REPLACE INTO cursors SELECT key, json_quote(value) FROM json_each(?) WHERE type != 'null'",
            (to_json(positions),) * 2,
        )

    def has_session(self, id: str) -> bool:
        return bool(self._con.execute("SELECT 1 FROM sessions WHERE id = ?", (id,)).get)

    def put(self, table: str, row: Mapping[str, Any]) -> None:
        """Write these columns of the row that the first one names, and add it if there is none.

        It builds no model, which would cost as much as a short run does. Give values as the table holds them.
        """
        update, insert = _statements(table, *row)
        self._con.execute(update, values := tuple(row.values()))
        if not self._con.changes():
            self._con.execute(insert, values)

    def end_lost(self, run_id: str, when: datetime) -> None:
        """End an unfinished run that its journal no longer has."""
        ended = (run_id, stamp(when))
        self._con.execute("UPDATE sessions SET status = 'interrupted', ended_at = ?2 WHERE id = ?1", ended)
        for table in ("workflow_runs", "agent_runs"):
            self._con.execute(
                f"UPDATE {table} SET status = 'interrupted', updated_at = ?2, completed_at = ?2 WHERE id = ?1", ended
            )

    def threads_of(self, runs: Collection[str]) -> set[str]:
        return erasing.threads_of(self._con, runs)

    def erase(
        self,
        runs: Mapping[str, str | None],
        threads: Collection[str],
        spared: Collection[str],
        totals: Iterable[Charge],
    ) -> set[str]:
        return erasing.erase(self._con, runs, threads, spared, totals)

    def compact_index(self) -> None:
        WordIndex(self._con).compact()

    def recover_orphans(self) -> None:
        from ..ledger import Recovery

        class Ledger(ReopeningStore, Recovery):
            _busy_seconds = self._busy_seconds

        with Ledger(self.workspace) as ledger:
            ledger.recover_orphans()

    def add_children(self, run_id: str, children: Iterable[str]) -> None:
        if known := self._con.execute("SELECT child_run_ids FROM workflow_runs WHERE id = ?", (run_id,)).get:
            together = dict.fromkeys([*json.loads(known), *children])
            self.put("workflow_runs", {"id": run_id, "child_run_ids": to_json(list(together))})

    def count_tool_calls(self, run_id: str) -> int:
        return int(self._con.execute(f"SELECT count(*) FROM tool_calls WHERE {_SESSION}", (run_id,)).get)

    def origins(self, run_id: str) -> Counter[bytes]:
        """How many of the run's rows came from each record."""
        return Counter(origin for (origin,) in self._con.execute(_ORIGINS, (run_id,)))

    def make_room(self, run_id: str, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Return the entries from the first that lacks a row. Their rows are deleted, to be added again in order."""
        have = self.origins(run_id)
        first = next((i for i, entry in enumerate(entries) if have[entry.origin] < entry.rows()), len(entries))
        if again := [entry.origin.hex() for entry in entries[first:] if entry.origin in have]:
            for rows in _ROWS_OF_RUN:
                among = "origin IN (SELECT unhex(value) FROM json_each(?2))"
                self._con.execute(f"DELETE FROM {rows} AND {among}", (run_id, to_json(again)))
        return entries[first:]

    def add(self, run_id: str, entries: Iterable[Entry]) -> None:
        con, session, event_rows = self._con, 0, list[tuple[Any, ...]]()
        for origin, at, messages, calls, events in entries:
            if not session and (messages or calls):
                session = con.execute("SELECT number FROM sessions WHERE id = ?", (run_id,)).get
            for message in messages:
                add_whole_message(con, session, message, at, origin)
            for call in calls:
                asked_in, asked = con.execute(_REQUEST, (session, call.id)).get or (None, None)
                given, status = call.arguments or asked, "error" if call.failed else "ok"
                add_tool_call(
                    con, session, asked_in, call.name, given, call.output, status, call.duration_ms, at, origin
                )
            event_rows += ((kind, payload and to_json(payload), stamp(at), origin) for kind, payload in events)
        if event_rows:
            first = con.execute(_TAKE_SEQUENCES, (run_id, len(event_rows))).get
            con.executemany(_ADD_EVENT, [(run_id, number, *event) for number, event in enumerate(event_rows, first)])

    @property
    def _con(self) -> apsw.Connection:
        return self._transactions[get_ident()]


@cache
def _statements(table: str, key: str, *columns: str) -> tuple[str, str]:
    marks = {column: f"?{number}" for number, column in enumerate((key, *columns), 1)}
    update = f"UPDATE {table} SET {', '.join(f'{column} = {marks[column]}' for column in columns)} WHERE {key} = ?1"
    marks |= {column: f"'{value}'" for column, value in _INITIAL_VALUES.get(table, {}).items()}
    return update, f"INSERT INTO {table} ({', '.join(marks)}) VALUES ({', '.join(marks.values())})"
