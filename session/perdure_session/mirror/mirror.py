"""Writes rows that are copied from a journal, each exactly once.

A cursor says how far the copying has come, and moves in the transaction that writes the rows. Each row also keeps its
`origin`, the checksum of its record, which shows what has been copied when a cursor is lost or wrong.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from perdure_checkpoint.sqlite import Database
from perdure_checkpoint.storage import Labels
from perdure_checkpoint.system import no_fork

from ..database import (
    TAKE_SEQUENCES,
    TEXTS,
    UNFINISHED,
    Charge,
    Listed,
    Sql,
    add_tool_call,
    add_whole_message,
    stamp,
    to_json,
    word_index,
)
from ..message import Message
from . import erasing
from .repair import ReopeningStore

if TYPE_CHECKING:
    from ..ledger import Recovery

_SESSION = "session = (SELECT number FROM sessions WHERE id = ?1)"
_ROWS_OF_RUN = (f"tool_calls WHERE {_SESSION}", f"messages WHERE {_SESSION}", "run_events WHERE run_id = ?1")
_ORIGINS = " UNION ALL ".join(f"SELECT origin FROM {rows} AND origin IS NOT NULL" for rows in _ROWS_OF_RUN)
_REQUESTS = """
SELECT id, details FROM messages WHERE session = ? AND role = 'assistant' AND instr(details, ?) > 0 AND id < ?
ORDER BY id DESC LIMIT 1
"""
_ADD_EVENT = """
INSERT INTO run_events (run_id, sequence, event_type, payload, timestamp, origin)
VALUES (?1, (SELECT last FROM run_sequences WHERE run_id = ?1) - ?2, ?3, ?4, ?5, ?6)
"""
_NEWEST_SESSIONS = """
SELECT value, (SELECT id FROM sessions WHERE thread_id = value ORDER BY started_at DESC, number DESC LIMIT 1)
FROM json_each(?)
"""
_COUNT_CALLS = (
    f"UPDATE run_telemetry SET tool_count = (SELECT count(*) FROM tool_calls WHERE {_SESSION}) WHERE run_id = ?1"
)
_ANY_OWNED = "SELECT 1 WHERE " + " OR ".join(
    f"EXISTS (SELECT 1 FROM {table} WHERE {rows} AND owner IS NOT NULL)" for table, rows in UNFINISHED.items()
)
_LAST_ID = 2**63 - 1
_RUNS_HELD_BACK = 200
# What a new row needs beyond what a journal says. A host may change these, and they are then left alone.
_INITIAL_VALUES = {
    "workflow_runs": {"child_run_ids": "[]", "phase_states": "{}", "input": "{}"},
    "agent_runs": {"metadata": "{}"},
    "run_telemetry": {"tool_count": "0"},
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


_MadeCall = tuple[int, Entry, Call, Iterable[Any]]  # its session's number, its entry, it, and its `_mentions`


class Mirror(ReopeningStore):
    """A journal's rows are written inside `batch`. The rows have no owner, so recovery skips them."""

    _busy_seconds = 0.2  # short, because the recorder does its own retrying

    def _connect(self, workspace: Path) -> Database:
        database = super()._connect(workspace)
        with database.connection() as con:
            con.pragma("temp_store", "memory")  # or each statement of a large transaction writes a file to undo it by
        return database

    @contextmanager
    def batch(self) -> Iterator[None]:
        """A transaction for the rows of many runs, which takes a few round trips for all of them.

        It nests as a savepoint. If the database refuses a row, it is rolled back and raises `InvalidInput`.
        """
        if get_ident() in self._transactions:
            self._flush()
        self._forget()
        try:
            with self._write() as con:
                if not self.file:
                    cast(Any, con).defers = True
                yield
                self._flush()
        finally:
            self._forget()

    def _forget(self) -> None:
        self._sessions: dict[str, bool] = {}
        self._held_back: list[tuple[str, Sequence[Entry]]] = []

    def backup(self, destination: Path) -> None:
        assert self.file
        self.file.backup(destination)

    def is_being_written(self) -> bool:
        """Whether another process of a fleet has the write lock."""
        return not isinstance(self._db, Database) and self._db.is_being_written()

    def is_read_only(self) -> bool:
        """Whether it is on a server that takes no writes, such as a standby."""
        query = "SELECT current_setting('transaction_read_only')"
        return not isinstance(self._db, Database) and self._db.server.rows(query) == [("on",)]

    def identity(self) -> str | None:
        """In PostgreSQL, a name that no copy of these tables has. It also changes when the server restarts."""
        query = "SELECT 'cursors'::regclass::oid || ' ' || extract(epoch FROM pg_postmaster_start_time())"
        return None if isinstance(self._db, Database) else str(self._db.server.rows(query)[0][0])

    def cursor(self, source: str) -> Any:
        if not isinstance(self._db, Database) and not self._is_in_transaction():  # one round trip in place of three
            rows = self._db.server.rows("SELECT position FROM cursors WHERE source = ?", source)
            return json.loads(rows[0][0]) if rows else None
        return self.cursors([source])[source]

    def cursors(self, sources: Sequence[str]) -> dict[str, Any]:
        """The JSON value under each name, or None."""
        return dict.fromkeys(sources) | self._cursors(f"source IN {TEXTS}", Listed(sources))

    def cursors_under(self, prefix: str) -> dict[str, Any]:
        """The cursors whose names start so, by the rest of their name."""
        found = self._cursors("source >= ? AND source < ?", prefix, f"{prefix}\U0010ffff")
        return {name.removeprefix(prefix): position for name, position in found.items()}

    def _cursors(self, where: str, *values: str) -> dict[str, Any]:
        with self._read() as con:
            rows = con.execute(f"SELECT source, position FROM cursors WHERE {where}", values).fetchall()
        positions = json.loads(f"[{','.join(position for _, position in rows)}]")
        return dict(zip((name for name, _ in rows), positions, strict=True))

    def set_cursors(self, positions: Mapping[str, Any]) -> None:
        """Store JSON values under their names. None forgets a name."""
        forgotten = Listed(name for name, position in positions.items() if position is None)
        self._con.execute(f"DELETE FROM cursors WHERE source IN {TEXTS}", [forgotten])
        self._con.executemany(
            "INSERT INTO cursors VALUES (?1, ?2) ON CONFLICT (source) DO UPDATE SET position = ?2",
            [(name, to_json(position)) for name, position in positions.items() if position is not None],
        )

    def look_up(self, run_ids: Collection[str]) -> set[str]:
        """Find out at once which of these runs have sessions, and return those that have any rows."""
        query = f"""SELECT id, 1 FROM sessions WHERE id IN {TEXTS}
            UNION ALL SELECT run_id, 0 FROM run_sequences WHERE run_id IN {TEXTS}"""
        rows = self._con.execute(query, [Listed(run_ids)] * 2).fetchall()
        self._sessions |= dict.fromkeys(run_ids, False) | {id: True for id, is_session in rows if is_session}
        return {id for id, _ in rows}

    def newest_sessions(self, threads: Collection[str]) -> dict[str, str]:
        """The id of the last session to start on each of these threads that has one."""
        rows = self._con.execute(_NEWEST_SESSIONS, [Listed(threads)]) if threads else ()
        return {thread: id for thread, id in rows if id}

    def has_session(self, id: str) -> bool:
        if id not in self._sessions:
            self.look_up([id])
        return self._sessions[id]

    def put(self, table: str, row: Mapping[str, Any]) -> None:
        """Write these columns of the row that the first one names, and add it if there is none.

        It builds no model, which would cost as much as a short run does. Give values as the table holds them.
        """
        update, upsert = _statements(table, *row)
        # An upsert that finds its row still uses up a number, and SQLite's word index has room for only so many.
        is_known_session = table == "sessions" and self.has_session(row["id"])
        self._con.execute(update if is_known_session else upsert, tuple(row.values()))
        if table == "sessions":
            self._sessions[row["id"]] = True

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

    def labelled(self, labels: Labels) -> dict[str, str | None]:
        return erasing.labelled(self._con, labels)

    def erase_labelled(
        self, labels: Labels, ids: Collection[str], threads: Collection[str], spared: Collection[str]
    ) -> set[str]:
        return erasing.erase_labelled(self._con, labels, ids, threads, spared)

    def erase_tasks(self, labels: Labels) -> None:
        with self.with_transaction():
            erasing.erase_tasks(self._con, labels)

    def compact_index(self) -> None:
        word_index(self._con).compact()

    def recover_orphans(self) -> None:
        if not self.file:
            with self._read() as con:
                if not con.execute(_ANY_OWNED).get:  # so that a machine does not wait for the fleet's lock for nothing
                    return
        with self._ledger() as ledger:
            ledger.recover_orphans()

    def recover_known_orphans(self) -> None:
        """Settle the work of owners that are known to be gone. It waits for no lease, nor writes for nothing."""
        with self._read() as con:
            if not self._ownership.has_orphans(con):
                return
        with self._ledger() as ledger, ledger.with_transaction():
            ledger.recover_orphans()

    def _ledger(self) -> "Recovery":
        with no_fork:
            from ..ledger import Recovery

        class Ledger(ReopeningStore, Recovery):
            _busy_seconds = self._busy_seconds

        return Ledger(self._place)

    def add_children(self, children: Mapping[str, Iterable[str]]) -> None:
        """Add to each workflow run's list of children."""
        query = f"SELECT id, child_run_ids FROM workflow_runs WHERE id IN {TEXTS}"
        known = self._con.execute(query, [Listed(children)]).fetchall() if children else []
        self._con.executemany(
            "UPDATE workflow_runs SET child_run_ids = ? WHERE id = ?",
            [(to_json([*dict.fromkeys([*json.loads(ids), *children[id]])]), id) for id, ids in known],
        )

    def count_tool_calls(self, run_id: str) -> None:
        self._con.execute(_COUNT_CALLS, (run_id,))

    def origins(self, run_id: str) -> Counter[bytes]:
        """How many of the run's rows came from each record."""
        self._flush()
        return Counter(origin for (origin,) in self._con.execute(_ORIGINS, (run_id,)))

    def make_room(self, run_id: str, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Return the entries from the first that lacks a row. Their rows are deleted, to be added again in order."""
        have = self.origins(run_id)
        first = next((i for i, entry in enumerate(entries) if have[entry.origin] < entry.rows()), len(entries))
        again = [(run_id, entry.origin) for entry in entries[first:] if entry.origin in have]
        for rows in _ROWS_OF_RUN:
            self._con.executemany(f"DELETE FROM {rows} AND origin = ?2", again)
        return entries[first:]

    def add(self, run_id: str, entries: Sequence[Entry]) -> None:
        """Add the entries' rows. Messages and calls need look-ups, so those of many runs are written together."""
        events = [
            (kind, payload and to_json(payload), stamp(entry.at), entry.origin)
            for entry in entries
            for kind, payload in entry.events
        ]
        if count := len(events):
            self._con.execute(TAKE_SEQUENCES, (run_id, count))
            self._con.executemany(_ADD_EVENT, [(run_id, count - n, *event) for n, event in enumerate(events, 1)])
        if any(entry.messages or entry.calls for entry in entries):
            self._held_back.append((run_id, entries))
            if self.file or len(self._held_back) >= _RUNS_HELD_BACK:
                self._flush()

    def _flush(self) -> None:
        held_back, self._held_back = self._held_back, []
        if held_back:
            self._add_calls(self._add_messages(held_back))
        for run_id, entries in held_back:
            if any(entry.calls for entry in entries):
                self.count_tool_calls(run_id)

    def _add_messages(self, runs: list[tuple[str, Sequence[Entry]]]) -> list[_MadeCall]:
        query = f"SELECT id, number FROM sessions WHERE id IN {TEXTS}"
        sessions = dict(self._con.execute(query, [Listed(run_id for run_id, _ in runs)]).fetchall())
        calls = []
        for run_id, entries in runs:
            session = sessions[run_id]
            for entry in entries:
                for message in entry.messages:
                    add_whole_message(self._con, session, message, entry.at, entry.origin)
                # Asked now, because a later message may use a call's id again.
                calls += [(session, entry, call, self._mentions(session, call, _LAST_ID)) for call in entry.calls]
        return calls

    def _add_calls(self, calls: list[_MadeCall]) -> None:
        requests = [self._request(session, call, mentions) for session, _, call, mentions in calls]
        for (session, entry, call, _), (asked_in, asked) in zip(calls, requests, strict=True):
            outcome = call.output, "error" if call.failed else "ok", call.duration_ms
            given = call.arguments or asked
            add_tool_call(self._con, session, asked_in, call.name, given, *outcome, entry.at, entry.origin)

    def _mentions(self, session: int, call: Call, before: int) -> Iterable[Any]:
        """The last message before some id that has the call's id in it. PostgreSQL is asked only when this is read."""
        if call.id is None:
            return []
        rows = self._con.execute(_REQUESTS, (session, to_json(call.id), before))
        return list(rows) if self.file else rows

    def _request(self, session: int, call: Call, mentions: Iterable[Any]) -> tuple[int | None, str | None]:
        """The last message that asked for a call, and the arguments that it gave."""
        while found := list(mentions):
            [(id, details)] = found
            for request in json.loads(details).get("tool_calls", ()):
                if request.get("id") == call.id:
                    return id, request.get("arguments")
            mentions = self._mentions(session, call, id)
        return None, None

    @property
    def _con(self) -> Sql:
        return self._transactions[get_ident()]


@cache
def _statements(table: str, key: str, *columns: str) -> tuple[str, str]:
    marks = {column: f"?{number}" for number, column in enumerate((key, *columns), 1)}
    assignments = ", ".join(f"{column} = {marks[column]}" for column in columns)
    marks |= {column: f"'{value}'" for column, value in _INITIAL_VALUES.get(table, {}).items()}
    insert = f"INSERT INTO {table} ({', '.join(marks)}) VALUES ({', '.join(marks.values())})"
    return (
        f"UPDATE {table} SET {assignments} WHERE {key} = ?1",
        f"{insert} ON CONFLICT ({key}) DO UPDATE SET {assignments}",
    )
