"""Deals with a history file that is deleted, replaced or damaged while processes have it open."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Any

import apsw

from perdure_checkpoint.errors import StorageError
from perdure_checkpoint.sqlite import Database
from perdure_checkpoint.system import replace, sync_folder

from ..atomic import as_storage_error, locked
from ..database import FORMAT_1_SNIPPET_BYTES, Store, db_path, word_index
from .copying import stored_tables

# The other tables are derived from these. The cursors are dropped, since they would vouch for rows that may be lost.
_WORTH_SAVING = (
    *("sessions", "messages", "tool_calls", "imports", "agent_runs", "workflow_runs", "run_events", "run_telemetry"),
    *("teams", "team_members", "team_tasks", "deleted_spending", "spends", "session_questions"),
)
_UNREADABLE = (apsw.Error, UnicodeDecodeError)


class ReopeningStore(Store):
    """A store that can tell when its file has been deleted or replaced, and can open the new one."""

    def _connect(self, workspace: Path) -> Database:
        with locked(path := db_path(workspace)):
            if not path.exists():
                # Other processes may still have the deleted file's log open, and must not share it with the new file.
                for suffix in ("-wal", "-shm"):
                    Path(f"{path}{suffix}").unlink(missing_ok=True)
            database = super()._connect(workspace)
            self._opened_file = path.stat()
            return database

    @property
    def file(self) -> Database | None:
        """None if history is in PostgreSQL."""
        return self._db if isinstance(self._db, Database) else None

    def is_stale(self) -> bool:
        try:
            return self._db.closed or bool(self.file and not os.path.samestat(self._opened_file, self.file.path.stat()))
        except OSError:
            return True

    def reopen_if_stale(self) -> None:
        if self.workspace and self.is_stale():
            self._db.close()
            self._db = self._connect(self.workspace)


def find_damage(workspace: Path) -> list[str]:
    """What is wrong with the contents of the file. Any other reason that it cannot be read is raised."""
    try:
        with ReopeningStore(workspace) as history:
            return history.file.damage() if history.file else []
    except StorageError as error:
        if not isinstance(error.__cause__, apsw.CorruptError | apsw.NotADBError):
            raise
        return [str(error.__cause__)]


def replace_damaged(workspace: Path) -> Path:
    """Put a new file in place, with every row that can still be read. Returns where the old one was moved."""
    path = db_path(workspace)
    with (
        locked(path),
        as_storage_error(path),
        tempfile.TemporaryDirectory(prefix=".rebuild-", dir=path.parent) as scratch,
    ):
        # SQLite discards the log of a file that it finds empty, so it gets a copy to look at.
        copy = Path(scratch, "damaged.db")
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
        with Store(scratch) as fresh, closing(apsw.Connection(str(copy))) as old:
            _salvage(old, fresh)
        aside = next(name for n in count(1) if not (name := path.with_name(f"damaged-{n}.db")).exists())
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError):
                replace(Path(f"{path}{suffix}"), Path(f"{aside}{suffix}"))
        Path(f"{path}-shm").unlink(missing_ok=True)
        replace(db_path(scratch), path)
        sync_folder(path.parent)
    return aside


def _salvage(old: apsw.Connection, fresh: Store) -> None:
    with fresh.with_connection() as con:
        con.pragma("foreign_keys", False)
    with suppress(*_UNREADABLE):
        old.pragma("writable_schema", True)  # with which SQLite reads a file that is shorter than its header says
        size = old.execute("SELECT value FROM settings WHERE name = 'snippet_bytes'").get
        if (size, old.pragma("user_version")) != (FORMAT_1_SNIPPET_BYTES, 1):  # which was only its default
            with fresh.with_transaction() as con:
                word_index(con).set_snippet_bytes(size)
    with fresh.with_transaction() as con:
        for table in _WORTH_SAVING:
            for row in _readable_rows(old, table):
                columns = ", ".join(stored_tables()[table][: len(row)])  # format 1 lacks the last of some
                with suppress(apsw.ConstraintError, apsw.MismatchError, apsw.SQLError):  # or a trigger's, at bad JSON
                    con.execute(f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(row))})", row)
        with suppress(*_UNREADABLE):
            con.executemany("INSERT INTO run_sequences VALUES (?, ?)", old.execute("SELECT * FROM run_sequences"))
        con.execute(
            "INSERT INTO run_sequences SELECT run_id, max(sequence) FROM run_events GROUP BY run_id"
            " ON CONFLICT DO UPDATE SET last = max(last, excluded.last)"
        )
        _drop_dangling(con)


def _readable_rows(old: apsw.Connection, table: str) -> Iterator[tuple[Any, ...]]:
    """A table's rows, stepping over the pages that cannot be read. The steps grow, since all the rest may be gone."""
    select, last, leap = f"SELECT rowid, * FROM {table} WHERE rowid", 0, 1
    while (start := last + leap) < 1 << 62:
        try:
            for rowid, *row in old.execute(f"{select} >= ?", (start,)):
                if leap > 1:
                    yield from _stepped_over(old, select, last, start)
                last, leap = max(rowid, last + leap), 1
                yield tuple(row)
            yield from _stepped_over(old, select, last, last + leap)
            return
        except _UNREADABLE:
            leap += 1 + leap // 8


def _stepped_over(old: apsw.Connection, select: str, after: int, before: int) -> Iterator[tuple[Any, ...]]:
    with suppress(*_UNREADABLE):
        for _, *row in old.execute(f"{select} > ? AND rowid < ? ORDER BY rowid DESC", (after, before)):
            yield tuple(row)


def _drop_dangling(con: apsw.Connection) -> None:
    """Do to the rows whose parent was lost what deleting that parent would have done."""
    while dangling := con.execute("PRAGMA foreign_key_check").fetchall():
        for table, rowid, _, key in dangling:
            rule = 'SELECT "from", on_delete FROM pragma_foreign_key_list(?) WHERE id = ?'
            column, action = con.execute(rule, (table, key)).get
            change = f"UPDATE {table} SET {column} = NULL" if action == "SET NULL" else f"DELETE FROM {table}"
            con.execute(f"{change} WHERE rowid = ?", (rowid,))
