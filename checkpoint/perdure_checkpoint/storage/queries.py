"""The reads that SQLite and PostgreSQL share.

The SQL is SQLite's. PostgreSQL's connection translates its placeholders and its hints to the planner.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, get_args

from .backend import ListenerRow, Mail, QuestionRow, RunRow, Signal, Snapshot, Status, Tree

RUN = ", ".join(f"runs.{name}" for name in RunRow._fields)
# Damage can turn a blob into text. Reading it as bytes again leaves the verdict to the checksum.
QUESTION = ", ".join("CAST(body AS BLOB)" if name == "body" else f"questions.{name}" for name in QuestionRow._fields)
SIGNAL = "n, thread, name, CAST(payload AS BLOB), CAST(checksum AS BLOB)"
LISTENER = ", ".join(ListenerRow._fields)
RECORD = "records.id, runs.id, seq, at, CAST(body AS BLOB), CAST(records.digest AS BLOB)"
SNAPSHOT = "seq, CAST(digest AS BLOB), CAST(body AS BLOB), CAST(checksum AS BLOB), base"
MAIL = "id, address, kind, CAST(payload AS BLOB), CAST(checksum AS BLOB)"
# Either is enough, so that damage to one does not take the thread back to the run before.
STARTED = "(head != 0 OR length(digest) > 0)"


def at_most(limit: int | None) -> int:
    return 2**62 if limit is None or limit < 0 else min(limit, 2**62)


class SqlQueries(ABC):
    @abstractmethod
    def _rows(self, sql: str, *values: Any) -> list[Any]:
        """Inside a transaction, this sees its writes."""

    @abstractmethod
    def is_alive(self, owner: str | None) -> bool: ...

    @abstractmethod
    def tree(self, run_id: str) -> Tree: ...

    def run(self, run_id: str) -> RunRow | None:
        return next(iter(self._runs("WHERE id = ?", run_id)), None)

    def last_started(self, thread: str) -> RunRow | None:
        return next(iter(self._runs(f"WHERE thread = ? AND {STARTED} ORDER BY n DESC LIMIT 1", thread)), None)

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
        where, values = ["parent_id IS NULL" if roots_only else "true"], list[Any]()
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
        return self._runs(f"WHERE {' AND '.join(where)} ORDER BY n DESC LIMIT ?", *values, at_most(limit))

    def threads(self, after: str, limit: int) -> list[str]:
        rows = self._rows("SELECT DISTINCT thread FROM runs WHERE thread > ? ORDER BY thread LIMIT ?", after, limit)
        return [thread for (thread,) in rows]

    def question(self, question_id: str) -> QuestionRow | None:
        rows = self._rows(f"SELECT {QUESTION} FROM questions WHERE id = ?", question_id)
        return QuestionRow._make(rows[0]) if rows else None

    def questions(self, *, now: float = 0, before: str | None = None, limit: int | None = None) -> list[QuestionRow]:
        older, values = ("", []) if before is None else ("AND n < (SELECT n FROM questions WHERE id = ?)", [before])
        rows = self._rows(
            f"SELECT {QUESTION} FROM questions INDEXED BY questions_open WHERE status = 'open' {older}"
            " AND (expires_at IS NULL OR expires_at > ?) ORDER BY n DESC LIMIT ?",
            *(*values, float(now), at_most(limit)),
        )
        return [QuestionRow._make(row) for row in rows]

    def mail(self, run_id: str) -> list[Mail]:
        return [Mail._make(row) for row in self._rows(f"SELECT {MAIL} FROM mail WHERE run_id = ? ORDER BY id", run_id)]

    def listeners(self, run_id: str) -> list[ListenerRow]:
        rows = self._rows(f"SELECT {LISTENER} FROM listeners WHERE run_id = ?", run_id)
        return [ListenerRow._make(row) for row in rows]

    def signals(self, after: int, limit: int) -> list[Signal]:
        rows = self._rows(
            f"SELECT {SIGNAL} FROM signals WHERE n > ? AND run_id IS NULL ORDER BY n LIMIT ?", after, limit
        )
        return [Signal._make(row) for row in rows]

    def snapshots(self, thread: str) -> list[Snapshot]:
        rows = self._rows(f"SELECT {SNAPSHOT} FROM snapshots WHERE thread = ? ORDER BY seq", thread)
        return [Snapshot._make(row) for row in rows]

    def owned(self, owner: str) -> dict[str, bool]:
        rows = self._rows(
            "SELECT id, EXISTS (SELECT 1 FROM mail WHERE run_id = runs.id) FROM runs WHERE owner = ?", owner
        )
        return {run_id: bool(has_mail) for run_id, has_mail in rows}

    def _runs(self, clauses: str, *values: Any) -> list[RunRow]:
        return [RunRow._make(row) for row in self._rows(f"SELECT {RUN} FROM runs {clauses}", *values)]
