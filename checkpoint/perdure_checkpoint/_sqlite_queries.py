"""The reading half of the SQLite backend."""

import json
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, get_args

import apsw

from ._backend import (
    ListenerRow,
    Mail,
    QuestionRow,
    Record,
    RunRow,
    Signal,
    Snapshot,
    Status,
    Stored,
    Tree,
    no_such_run,
)
from ._database import Database
from ._liveness import Owners
from ._sqlite_schema import SCHEMA

RUN = ", ".join(f"runs.{name}" for name in RunRow._fields)
# Damage can turn a blob into text. Reading it as bytes again leaves the verdict to the checksum.
QUESTION = ", ".join("CAST(body AS BLOB)" if name == "body" else f"questions.{name}" for name in QuestionRow._fields)
SIGNAL = "n, thread, name, CAST(payload AS BLOB), CAST(checksum AS BLOB)"
LISTENER = ", ".join(ListenerRow._fields)
RECORD = "records.id, runs.id, seq, at, CAST(body AS BLOB), CAST(records.digest AS BLOB)"
SNAPSHOT = "seq, CAST(digest AS BLOB), CAST(body AS BLOB), CAST(checksum AS BLOB), base"
TREE = """WITH RECURSIVE tree (id, n) AS (
    SELECT id, n FROM runs WHERE id = ?
    UNION ALL SELECT runs.id, runs.n FROM tree CROSS JOIN runs ON runs.parent_id = tree.id
)"""

_BUSY_SECONDS = 60


class SqliteQueries:
    def __init__(self, workspace: Path) -> None:
        self.database = Database(workspace / "checkpoints.db", SCHEMA, busy_seconds=_BUSY_SECONDS)
        self._owners = Owners(workspace / "owners")
        self._owners.sweep()
        self._writing: tuple[int, apsw.Connection] | None = None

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

    def enter(self) -> str:
        return self._owners.enter()

    def leave(self, owner: str) -> None:
        self._owners.leave(owner)

    def is_alive(self, owner: str | None) -> bool:
        return self._owners.is_alive(owner)

    def backup(self, destination: Path) -> None:
        self.database.backup(destination)

    def damage(self) -> list[str]:
        return self.database.damage()

    def run(self, run_id: str) -> RunRow | None:
        return next(iter(self._runs("WHERE id = ?", run_id)), None)

    def last_started(self, thread: str) -> RunRow | None:
        return next(iter(self._runs("WHERE thread = ? AND head > 0 ORDER BY n DESC LIMIT 1", thread)), None)

    def runs(
        self,
        *,
        statuses: Collection[Status] = (),
        thread: str | None = None,
        graph: str | None = None,
        roots_only: bool = False,
        before: str | None = None,
        limit: int | None = None,
    ) -> list[RunRow]:
        where, values = ["parent_id IS NULL" if roots_only else "1"], list[Any]()
        if graph is not None:
            where.append(f"{'' if thread is None else '+'}graph = ?")
            values.append(graph)
            statuses = statuses or get_args(Status)  # so that SQLite reads only the newest few of each from the index
        if statuses:
            # The plus keeps SQLite from choosing this index over the thread's.
            where.append(f"{'' if thread is None else '+'}status IN ({', '.join('?' * len(statuses))})")
            values += statuses
        for clause, value in (("thread = ?", thread), ("n < (SELECT n FROM runs WHERE id = ?)", before)):
            if value is not None:
                where.append(clause)
                values.append(value)
        return self._runs(f"WHERE {' AND '.join(where)} ORDER BY n DESC LIMIT coalesce(?, -1)", *values, limit)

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

    def threads(self, after: str, limit: int) -> list[str]:
        rows = self._rows("SELECT DISTINCT thread FROM runs WHERE thread > ? ORDER BY thread LIMIT ?", after, limit)
        return [thread for (thread,) in rows]

    def question(self, question_id: str) -> QuestionRow | None:
        rows = self._rows(f"SELECT {QUESTION} FROM questions WHERE id = ?", question_id)
        return QuestionRow._make(rows[0]) if rows else None

    def questions(self, *, before: str | None = None, limit: int | None = None) -> list[QuestionRow]:
        rows = self._rows(
            f"SELECT {QUESTION} FROM questions INDEXED BY questions_open WHERE status = 'open'"
            " AND n < iif(?1 IS NULL, 1 << 62, (SELECT n FROM questions WHERE id = ?1))"
            " ORDER BY n DESC LIMIT coalesce(?2, -1)",
            before,
            limit,
        )
        return [QuestionRow._make(row) for row in rows]

    def mail(self, run_id: str) -> list[Mail]:
        columns = "id, address, kind, CAST(payload AS BLOB), CAST(checksum AS BLOB)"
        return [
            Mail._make(row) for row in self._rows(f"SELECT {columns} FROM mail WHERE run_id = ? ORDER BY id", run_id)
        ]

    def listeners(self, run_id: str) -> list[ListenerRow]:
        rows = self._rows(f"SELECT {LISTENER} FROM listeners WHERE run_id = ?", run_id)
        return [ListenerRow._make(row) for row in rows]

    def signals(self, after: int, limit: int) -> list[Signal]:
        rows = self._rows(f"SELECT {SIGNAL} FROM signals WHERE n > ? ORDER BY n LIMIT ?", after, limit)
        return [Signal._make(row) for row in rows]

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

    def snapshots(self, thread: str) -> list[Snapshot]:
        rows = self._rows(f"SELECT {SNAPSHOT} FROM snapshots WHERE thread = ? ORDER BY seq", thread)
        return [Snapshot._make(row) for row in rows]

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

    def due(self, now: float, *, graphs: Collection[str] | None = None, limit: int | None = None) -> list[RunRow]:
        owners = self._rows("SELECT DISTINCT owner FROM runs WHERE owner IS NOT NULL")
        return self._runs(
            "INDEXED BY runs_by_due WHERE due <= ?1"
            " AND (owner IS NULL OR owner IN (SELECT value FROM json_each(?2)))"
            " AND (?3 IS NULL OR graph IN (SELECT value FROM json_each(?3))) ORDER BY due LIMIT coalesce(?4, -1)",
            now,
            json.dumps([owner for (owner,) in owners if not self.is_alive(owner)]),
            None if graphs is None else json.dumps(list(graphs)),
            limit,
        )

    def owned(self, owner: str) -> dict[str, bool]:
        rows = self._rows(
            "SELECT id, EXISTS (SELECT 1 FROM mail WHERE run_id = runs.id) FROM runs WHERE owner = ?", owner
        )
        return {run_id: bool(has_mail) for run_id, has_mail in rows}

    def _runs(self, clauses: str, *values: Any) -> list[RunRow]:
        return [RunRow._make(row) for row in self._rows(f"SELECT {RUN} FROM runs {clauses}", *values)]

    def _rows(self, sql: str, *values: Any) -> list[Any]:
        with self._reading() as con:
            return con.execute(sql, values).fetchall()

    def _reading(self) -> AbstractContextManager[apsw.Connection]:
        """Inside a transaction, reads see its writes."""
        writing = self._writing
        if writing and writing[0] == threading.get_ident():
            return nullcontext(writing[1])
        return self.database.snapshot()
