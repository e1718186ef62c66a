"""Writes rows that are copied from a journal, each exactly once.

A cursor says how far the copying has come, and moves in the transaction that writes the rows. Each row also keeps its
`origin`, the checksum of its record, which shows what has been copied when a cursor is lost or wrong.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any, cast

from perdure_checkpoint.sqlite import Database
from perdure_checkpoint.storage import Labels
from perdure_checkpoint.system import no_fork

from ..database import TEXTS, UNFINISHED, Charge, Listed, Sql, insert_rows, stamp, to_json, word_index
from . import erasing
from .batch import Batch, Entry
from .repair import ReopeningStore

if TYPE_CHECKING:
    from ..ledger import Recovery

_SESSION = "session = (SELECT number FROM sessions WHERE id = ?1)"
_ROWS_OF_RUN = (
    *(f"{table} WHERE {_SESSION}" for table in ("tool_calls", "messages", "spends", "session_questions")),
    "run_events WHERE run_id = ?1",
)
_ORIGINS = " UNION ALL ".join(f"SELECT origin FROM {rows} AND origin IS NOT NULL" for rows in _ROWS_OF_RUN)
_NEWEST_SESSIONS = """
SELECT value, (SELECT id FROM sessions WHERE thread_id = value ORDER BY started_at DESC, number DESC LIMIT 1)
FROM json_each(?)
"""
_ANY_OWNED = "SELECT 1 WHERE " + " OR ".join(
    f"EXISTS (SELECT 1 FROM {table} WHERE {rows} AND owner IS NOT NULL)" for table, rows in UNFINISHED.items()
)
_RUNS_HELD_BACK = 200


class Mirror(ReopeningStore):
    """A journal's rows are written inside `batch`. The rows have no owner, so recovery skips them."""

    _busy_seconds = 0.2  # short, because the recorder does its own retrying
    _most_uncounted = 0  # it writes in batches anyway, and what it erases must leave the sums at once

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
        self._held_back = Batch()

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
        return self.cursors([source])[source]

    def cursors(self, sources: Sequence[str]) -> dict[str, Any]:
        """The JSON value under each name, or None."""
        return dict.fromkeys(sources) | self._cursors(f"source IN {TEXTS}", Listed(sources))

    def cursors_under(self, prefix: str) -> dict[str, Any]:
        """The cursors whose names start so, by the rest of their name."""
        found = self._cursors("source >= ? AND source < ?", prefix, f"{prefix}\U0010ffff")
        return {name.removeprefix(prefix): position for name, position in found.items()}

    def _cursors(self, where: str, *values: str) -> dict[str, Any]:
        rows = self._rows(f"SELECT source, position FROM cursors WHERE {where}", *values)
        positions = json.loads(f"[{','.join(position for _, position in rows)}]")
        return dict(zip((name for name, _ in rows), positions, strict=True))

    def _rows(self, query: str, *values: str) -> list[Any]:
        if not isinstance(self._db, Database) and not self._is_in_transaction():
            return self._db.rows(query, values)
        with self._read() as con:
            return con.execute(query, values).fetchall()

    def set_cursors(self, positions: Mapping[str, Any]) -> None:
        """Store JSON values under their names. None forgets a name."""
        if forgotten := [name for name, position in positions.items() if position is None]:
            self._con.execute(f"DELETE FROM cursors WHERE source IN {TEXTS}", [Listed(forgotten)])
        rows = [(name, to_json(position)) for name, position in positions.items() if position is not None]
        replace = "ON CONFLICT (source) DO UPDATE SET position = excluded.position"
        insert_rows(self._con, "cursors", ("source", "position"), rows, replace)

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
        # An upsert that finds its row still uses up a number, and SQLite's word index has room for only so many.
        self._held_back.put(table, row, is_known=table == "sessions" and self.has_session(row["id"]))
        if table == "sessions":
            self._sessions[row["id"]] = True

    def end_lost(self, run_id: str, when: datetime) -> None:
        """End an unfinished run that its journal no longer has."""
        self._flush()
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
        self._flush()
        query = f"SELECT id, child_run_ids FROM workflow_runs WHERE id IN {TEXTS}"
        known = self._con.execute(query, [Listed(children)]).fetchall() if children else []
        self._con.executemany(
            "UPDATE workflow_runs SET child_run_ids = ? WHERE id = ?",
            [(to_json([*dict.fromkeys([*json.loads(ids), *children[id]])]), id) for id, ids in known],
        )

    def count_tool_calls(self, run_id: str) -> None:
        self._held_back.count_tool_calls(run_id)

    def index_error(self, run_id: str) -> None:
        """For a run whose session was there before, and that has gained or lost an error."""
        self._held_back.index_error(run_id)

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
        """Add the entries' rows, which are written together with those of other runs."""
        if self._held_back.add(run_id, entries) >= _RUNS_HELD_BACK:
            self._flush()

    def add_to_old_run(self, run_id: str, entries: Sequence[Entry]) -> None:
        """Add only the spends and questions of records that format 1 copied."""
        # The migration made these from the run's events, which lack their arguments.
        asked = [(run_id, entry.origin) for entry in entries if entry.questions]
        self._con.executemany(f"DELETE FROM session_questions WHERE {_SESSION} AND origin = ?2", asked)
        self.add(run_id, [entry._replace(messages=[], calls=[], events=[]) for entry in entries])

    def _flush(self) -> None:
        held_back, self._held_back = self._held_back, Batch()
        held_back.write(self._con)

    @property
    def _con(self) -> Sql:
        return self._transactions[get_ident()]
