"""The reading half of the SQLite backend."""

import json
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import apsw

from ..errors import StorageError
from ..storage import (
    QUESTION,
    RECORD,
    RUN,
    SNAPSHOT,
    QuestionRow,
    Record,
    RunRow,
    Snapshot,
    SqlQueries,
    StoreBackend,
    Stored,
    Tree,
    no_such_run,
)
from ..system import Owners
from .database import Database
from .schema import MARK_RESTORED, SCHEMA
from .store import SqliteStore

T = TypeVar("T")

TREE = """WITH RECURSIVE tree (id, n) AS (
    SELECT id, n FROM runs WHERE id = ?
    UNION ALL SELECT runs.id, runs.n FROM tree CROSS JOIN runs ON runs.parent_id = tree.id
)"""

MOVED = "moved-to-postgresql"  # a file that `perdure copy` leaves in the workspace
_BUSY_SECONDS = 60


class SqliteQueries(SqlQueries):
    shared = False
    poll_seconds = 0.05

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._require_unmoved()
        self.database = Database(workspace / "checkpoints.db", SCHEMA, busy_seconds=_BUSY_SECONDS)
        self.store: StoreBackend = SqliteStore(self.database)
        self._owners = Owners(workspace / "owners")
        self._owners.sweep()
        self._writing: tuple[int, apsw.Connection] | None = None

    def transact(self, work: Callable[[], T], *, wait: bool = True) -> T:
        with self.transaction(wait=wait):
            return work()

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator[apsw.Connection]:
        with self.database.transaction(wait=wait) as con:
            self._writing = (threading.get_ident(), con)
            try:
                yield con
            finally:
                self._writing = None

    def close(self) -> None:
        self.database.close()

    def register_owner(self) -> str:
        token = self._owners.register()
        try:
            self._require_unmoved()  # again, since a copy that began meanwhile may not have seen this owner
        except StorageError:
            self._owners.unregister(token)
            raise
        return token

    def unregister_owner(self, owner: str) -> None:
        self._owners.unregister(owner)

    def is_alive(self, owner: str | None) -> bool:
        return self._owners.is_alive(owner)

    def has_lease(self, owner: str) -> bool:
        return True

    def wait_for_heartbeats(self) -> None:
        """A file lock leaves no doubt."""

    def listening(self, wake: Callable[[], None]) -> AbstractContextManager[object]:
        return nullcontext()

    def note_reader(self, name: str, offset: int) -> None:
        """The workspace has one history, and each process sees how far that has come."""

    def slowest_reader(self) -> tuple[str, int] | None:
        return None

    def backup(self, destination: Path) -> None:
        self.database.backup(destination)
        with closing(Database(destination, SCHEMA)) as copy, copy.transaction() as con:
            con.execute(MARK_RESTORED)

    def damage(self) -> list[str]:
        found = self.database.damage() + self.database.altered_tables()
        [(strays,)] = self._rows("SELECT count(*) FROM records WHERE run != 0 AND run NOT IN (SELECT n FROM runs)")
        return [*found, f"the run that {strays} records belong to is missing"] if strays else found

    def runs_by_id(self, ids: Sequence[str]) -> dict[str, RunRow]:
        return {run.id: run for run in self._runs("WHERE id IN (SELECT value FROM json_each(?))", json.dumps(ids))}

    def tree(self, run_id: str) -> Tree:
        with self._reading() as con:
            runs = con.execute(f"{TREE} SELECT {RUN} FROM tree CROSS JOIN runs USING (n)", (run_id,)).fetchall()
            if not runs:
                raise no_such_run(run_id)
            questions = con.execute(
                f"{TREE} SELECT {QUESTION} FROM tree CROSS JOIN questions ON run_id = tree.id"
                " WHERE +status = 'open' ORDER BY +questions.n DESC",
                (run_id,),
            )
            return Tree([RunRow._make(row) for row in runs], [QuestionRow._make(row) for row in questions])

    def read(self, run_id: str, snapshot_at: int | None = None) -> Stored:
        with self._reading() as con:
            found = con.execute(f"SELECT n, {RUN} FROM runs WHERE id = ?", (run_id,)).fetchall()
            if not found:
                raise no_such_run(run_id)
            last, run = found[0][0], RunRow._make(found[0][1:])
            snapshots = con.execute(
                f"SELECT run, record, {SNAPSHOT} FROM snapshots WHERE thread = ? AND (seq <= ? OR base)"
                " ORDER BY seq DESC LIMIT 1",
                (run.thread, run.head if snapshot_at is None else min(snapshot_at, run.head)),
            ).fetchall()
            first, after = snapshots[0][:2] if snapshots else (0, 0)
            records = con.execute(
                f"SELECT {RECORD} FROM runs CROSS JOIN records ON run = n"
                " WHERE thread = ? AND n BETWEEN ? AND ? AND records.id > ? ORDER BY n, records.id",
                (run.thread, first, last, after),
            )
            snapshot = Snapshot._make(snapshots[0][2:]) if snapshots else None
            return Stored(run, snapshot, [Record._make(row) for row in records])

    def follow(self, after: int, limit: int, run_id: str | None = None) -> list[Record]:
        select = f"SELECT {RECORD} FROM records CROSS JOIN runs ON run = n"
        if run_id is None:
            rows = self._rows(f"{select} WHERE records.id > ? ORDER BY records.id LIMIT ?", after, limit)
        else:
            rows = self._rows(
                f"{TREE} {select} WHERE records.id IN (SELECT records.id FROM tree CROSS JOIN records"
                " INDEXED BY records_by_run ON run = n WHERE records.id > ? ORDER BY 1 LIMIT ?) ORDER BY records.id",
                run_id,
                after,
                limit,
            )
        return [Record._make(row) for row in rows]

    def due(
        self,
        now: float,
        *,
        graphs: Mapping[str, int] | None = None,
        skip: Collection[str] = (),
        limit: int | None = None,
    ) -> list[RunRow]:
        owners = self._rows("SELECT DISTINCT owner FROM runs WHERE owner IS NOT NULL")
        return self._runs(
            "INDEXED BY runs_by_due WHERE due <= ?1"
            " AND (owner IS NULL OR owner IN (SELECT value FROM json_each(?2)))"
            " AND (?3 IS NULL OR CAST(signature AS INTEGER) <= (SELECT value FROM json_each(?3) WHERE key = graph))"
            " AND runs.id NOT IN (SELECT value FROM json_each(?4)) ORDER BY due LIMIT coalesce(?5, -1)",
            now,
            json.dumps([owner for (owner,) in owners if not self.is_alive(owner)]),
            None if graphs is None else json.dumps(dict(graphs)),
            json.dumps(list(skip)),
            limit,
        )

    def _require_unmoved(self) -> None:
        if os.path.exists(mark := self._workspace / MOVED):
            raise StorageError(
                f"The runs of {self._workspace} were copied to PostgreSQL, and must not go on here too. Pass that "
                f"database's URL. To go back to SQLite, stop all that use the copy and delete {mark}."
            )

    def _rows(self, sql: str, *values: Any) -> list[Any]:
        with self._reading() as con:
            return con.execute(sql, values).fetchall()

    def _reading(self) -> AbstractContextManager[apsw.Connection]:
        """Inside a transaction, reads see its writes."""
        writing = self._writing
        if writing and writing[0] == threading.get_ident():
            return nullcontext(writing[1])
        return self.database.snapshot()
