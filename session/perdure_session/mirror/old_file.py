"""Reads the history file that a machine kept for itself, without ever writing to it."""

import shutil
import tempfile
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from pathlib import Path

import apsw

from perdure_checkpoint.errors import NewerFormat, StorageError
from perdure_checkpoint.system import no_fork

from ..database import SCHEMA, db_path
from .repair import replace_damaged

# A repaired file has lost its cursors, so runs are known by their rows too.
_RUNS = """
SELECT id, parent_thread_id, started_at FROM workflow_runs
WHERE EXISTS (SELECT 1 FROM cursors WHERE source = 'run:' || id)
    OR EXISTS (SELECT 1 FROM run_events WHERE run_id = id AND origin IS NOT NULL)
    OR id IN (SELECT id FROM sessions WHERE source_channel = 'perdure' AND number NOT IN (SELECT session FROM imports))
"""
_THREADS = {
    "sessions": ("thread_id", "started_at"),
    "workflow_runs": ("parent_thread_id", "started_at"),
    "agent_runs": ("parent_thread_id", "started_at"),
    "teams": ("parent_thread_id", "created_at"),
}
# Version 1 gave a key's run the same id again once its thread was deleted, and history then had both runs as one.
_ENDED_BEFORE_IT_BEGAN = """
SELECT id, max(ended.timestamp) FROM workflow_runs JOIN run_events AS ended ON ended.run_id = id
WHERE ended.origin IS NOT NULL AND ended.event_type IN ('completed', 'cancelled') AND ended.timestamp < started_at
    AND EXISTS (SELECT 1 FROM run_events WHERE run_id = id AND sequence > ended.sequence AND origin IS NOT NULL)
GROUP BY id
"""
_KEEP_EARLIER_SPENDING = """
INSERT INTO deleted_spending SELECT ?3, agent_definition_id, messages.model, substr(created_at, 1, 10),
    sum(coalesce(messages.input_tokens, 0)), sum(coalesce(messages.output_tokens, 0)),
    sum(messages.cost_usd), NULL, NULL
FROM sessions JOIN messages ON session = number
WHERE sessions.id = ?1 AND created_at <= ?2 AND coalesce(messages.input_tokens, messages.cost_usd) IS NOT NULL
GROUP BY 3, 4
"""


def earlier_run(id: str) -> str:
    """What to keep a deleted run's spending under, when a later run has its id."""
    return f"{id}~earlier"


class OldFile:
    """A copy of the file in the current format, free to be changed. It has no name, so a kill leaves nothing."""

    def __init__(self, workspace: Path) -> None:
        self.path, self.is_damaged = db_path(workspace), False
        try:
            with no_fork:
                self.con = self._read()
        except (apsw.Error, OSError) as error:
            raise StorageError(f"Cannot read {self.path}: {error}. Check its permissions and the disk.") from error
        mark, version = self.con.pragma("application_id"), self.con.pragma("user_version")
        if version and mark != SCHEMA.application_id:
            raise StorageError(f"{self.path} is not a Perdure {SCHEMA.name}. Move it away.")
        if version > len(SCHEMA.migrations):
            raise NewerFormat(f"{self.path} has format version {version}. Upgrade Perdure to read it.")
        self.con.execute(f"{''.join(SCHEMA.migrations[version:])}; PRAGMA foreign_keys = ON").fetchall()

    def close(self) -> None:
        self.con.close()

    def runs(self) -> dict[str, tuple[str, str]]:
        """The thread and the start of each run that was copied from a journal."""
        return {id: (thread, started_at) for id, thread, started_at in self.con.execute(_RUNS)}

    def threads(self) -> set[str]:
        query = " UNION ".join(f"SELECT {thread} FROM {table}" for table, (thread, _) in _THREADS.items())
        return {name for (name,) in self.con.execute(query) if name is not None}

    def begun_since(self, times: Mapping[str, str]) -> Collection[str]:
        """The ids of the rows on these threads that began no earlier than the thread's time."""
        query = " UNION ".join(f"SELECT id, {thread}, {start} FROM {t}" for t, (thread, start) in _THREADS.items())
        return [id for id, thread, start in self.con.execute(query) if thread in times and start >= times[thread]]

    def drop_earlier_runs(self) -> None:
        """Delete what a deleted run left under an id that a later run has, apart from what its messages cost."""
        session = "session = (SELECT number FROM sessions WHERE id = ?) AND created_at"
        ended = self.con.execute(_ENDED_BEFORE_IT_BEGAN).fetchall()
        self.con.executemany(_KEEP_EARLIER_SPENDING, [(id, end, earlier_run(str(id))) for id, end in ended])
        for rows in (
            f"messages WHERE {session}",
            f"tool_calls WHERE {session}",
            f"session_questions WHERE {session}",
            "run_events WHERE run_id = ? AND timestamp",
        ):
            self.con.executemany(f"DELETE FROM {rows} <= ?", ended)

    def _read(self) -> apsw.Connection:
        with suppress(apsw.CorruptError, apsw.NotADBError, UnicodeDecodeError):
            if (con := _private_copy(self.path)).execute("PRAGMA integrity_check(1)").get == "ok":
                return con
        self.is_damaged = True
        with tempfile.TemporaryDirectory() as scratch:
            db_path(scratch).parent.mkdir()
            for suffix in ("", "-wal"):
                with suppress(FileNotFoundError):
                    shutil.copyfile(f"{self.path}{suffix}", f"{db_path(scratch)}{suffix}")
            replace_damaged(Path(scratch))
            return _private_copy(db_path(scratch))


def _private_copy(path: Path) -> apsw.Connection:
    try:
        return _copy_from(path.absolute().as_uri())
    except (apsw.CantOpenError, apsw.ReadOnlyError):
        # In a folder that is read-only, SQLite can create neither a log nor the log's index.
        has_log = Path(f"{path}-wal").exists()
        return _copy_from(f"{path.absolute().as_uri()}?{'vfs=unix-none' if has_log else 'immutable=1'}", alone=True)


def _copy_from(uri: str, *, alone: bool = False) -> apsw.Connection:
    with closing(apsw.Connection(uri, flags=apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)) as file:
        file.set_busy_timeout(5000)
        if alone:
            file.pragma("locking_mode", "exclusive")  # which keeps the log's index in memory
        with (copy := apsw.Connection("")).backup("main", file, "main") as pages:
            pages.step(-1)
    return copy
