"""The PostgreSQL backend's connection, owners and reads. `backend.py` adds the writes."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ..errors import StorageError, WouldWait
from ..storage import (
    QUESTION,
    RECORD,
    RUN,
    SNAPSHOT,
    Backend,
    QuestionRow,
    Record,
    RunRow,
    Snapshot,
    Stored,
    Tree,
    at_most,
    no_such_run,
)
from . import schema
from .connection import Rows, Statement
from .leases import Leases
from .listening import listening
from .server import Server, Transaction
from .settings import parse
from .store import PostgresStore
from .values import sought

T = TypeVar("T")

# OFFSET 0 keeps each subquery a look-up. As a join, one planned while its table was small would scan all of it.
_TREES = """WITH RECURSIVE tree (top, depth, member, n) AS (
    SELECT id, 0, id, n FROM runs WHERE id = ANY(?1::text[])
    UNION ALL SELECT top, depth + 1, child.id, child.n
    FROM tree, LATERAL (SELECT id, n FROM runs WHERE parent_id = member OFFSET 0) child
)"""
TREES = f"""{_TREES} SELECT top, questions.n, {RUN}, {QUESTION}
FROM tree CROSS JOIN LATERAL (SELECT * FROM runs WHERE n = tree.n OFFSET 0) runs
LEFT JOIN LATERAL (SELECT * FROM questions WHERE run_id = member AND +status = 'open' OFFSET 0) questions ON true
ORDER BY depth, runs.n"""
# The version is a signature's first part. A graph that is not named has none to compare it with, and so is left out.
DUE = """due <= ?1 AND NOT EXISTS (SELECT FROM owners WHERE token = owner) AND runs.id <> ALL(?2::text[])
AND (?3::text[] IS NULL
    OR split_part(signature, '-', 1)::numeric <= (?4::text[])[array_position(?3::text[], graph)]::numeric)"""
_WRITERS = """SELECT virtualtransaction FROM pg_locks WHERE relation = ?::regclass AND mode = 'RowExclusiveLock'
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_HOLDERS = (
    "SELECT token, expires::text FROM owners WHERE process <> ? AND EXISTS (SELECT FROM runs WHERE owner = token)"
)
_RUN_WIDTH = len(RunRow._fields)


def due_values(now: float, graphs: Mapping[str, int] | None, skip: Collection[str]) -> tuple[Any, ...]:
    return now, list(skip), None if graphs is None else list(graphs), [f"{n:d}" for n in (graphs or {}).values()]


def trees_from(rows: Rows) -> dict[str, Tree]:
    runs: dict[str, dict[str, RunRow]] = {}
    asked: dict[str, list[tuple[int, QuestionRow]]] = {}
    for top, n, *row in rows:
        runs.setdefault(top, {})[row[0]] = RunRow._make(row[:_RUN_WIDTH])
        if n is not None:
            asked.setdefault(top, []).append((-n, QuestionRow._make(row[_RUN_WIDTH:])))
    return {top: Tree(list(runs[top].values()), [row for _, row in sorted(asked.get(top, ()))]) for top in runs}


class _Local(threading.local):
    transaction: Transaction | None = None


class PostgresQueries(Backend):
    shared = True
    poll_seconds = 0.25

    def __init__(self, url: str) -> None:
        self.server = Server(parse(url))
        try:
            schema.prepare(self.server)
        except BaseException:
            self.server.close()
            raise
        self.store = PostgresStore(self.server)
        self._leases = Leases(self.server)
        self._local = _Local()
        self._settled = 0  # no record can still turn up at or below this offset

    def __repr__(self) -> str:
        return f"<{self.server.settings}, schema {self.server.settings.schema}>"

    def transact(self, work: Callable[[], T], *, wait: bool = True) -> T:
        if not wait:
            raise WouldWait

        def inside(transaction: Transaction) -> T:
            self._local.transaction = transaction
            try:
                return work()
            finally:
                self._local.transaction = None

        self._leases.publish()
        return self.server.transact(inside, urgent=True)

    def close(self) -> None:
        self._leases.close()
        self.server.close()

    def register_owner(self) -> str:
        return self._leases.register()

    def unregister_owner(self, owner: str) -> None:
        self._leases.unregister(owner)

    def is_alive(self, owner: str | None) -> bool:
        if owner is None or self._leases.has_left(owner):
            return False
        if not self._local.transaction:
            self._leases.publish()
        return bool(self._rows("SELECT 1 FROM owners WHERE token = ?", owner))

    def has_lease(self, owner: str) -> bool:
        return self._leases.has_lease(owner)

    def wait_for_heartbeats(self) -> None:
        def holders() -> set[Any]:
            return set(self.server.ask(*self._leases.reaping(), (_HOLDERS, self.server.process))[-1])

        silent = holders()
        while silent:
            time.sleep(0.05)
            silent &= holders()

    def listening(self, wake: Callable[[], None]) -> AbstractContextManager[object]:
        return listening(self.server, wake)

    def note_reader(self, name: str, offset: int) -> None:
        self._rows(
            "INSERT INTO readers VALUES (?1, ?2, now()) ON CONFLICT (name) DO UPDATE SET record = ?2, at = now()",
            *(name, offset),
        )

    def slowest_reader(self) -> tuple[str, int] | None:
        rows = self._rows(
            "SELECT name, record FROM readers WHERE at > now() - make_interval(secs => ?) ORDER BY record LIMIT 1",
            self.server.settings.history_wait,
        )
        return rows[0] if rows else None

    def runs_by_id(self, ids: Sequence[str]) -> dict[str, RunRow]:
        return {run.id: run for run in self._runs("WHERE id = ANY(?::text[])", list(ids))}

    def tree(self, run_id: str) -> Tree:
        for tree in trees_from(self._rows(TREES, [run_id])).values():
            return tree
        raise no_such_run(run_id)

    def read(self, run_id: str, snapshot_at: int | None = None) -> Stored:
        start = """WITH last AS (SELECT n, thread, head FROM runs WHERE id = ?1), first AS (
            SELECT snapshots.* FROM snapshots WHERE thread = (SELECT thread FROM last)
            AND (seq <= (SELECT least(?2::int8, head) FROM last) OR base) ORDER BY seq DESC LIMIT 1
        )"""
        statements: list[Statement] = [
            (f"SELECT {RUN} FROM runs WHERE id = ?", run_id),
            (f"{start} SELECT {SNAPSHOT} FROM first", run_id, snapshot_at),
            (
                f"""{start} SELECT {RECORD} FROM runs JOIN records ON run = n WHERE thread = (SELECT thread FROM last)
                AND n BETWEEN coalesce((SELECT run FROM first), 0) AND (SELECT n FROM last)
                AND records.id > coalesce((SELECT record FROM first), 0) ORDER BY n, records.id""",
                *(run_id, snapshot_at),
            ),
        ]
        inside = self._local.transaction
        found, snapshots, records = inside.ask(*statements) if inside else self.server.ask(*statements, moment=True)
        if not found:
            raise no_such_run(run_id)
        snapshot = Snapshot._make(snapshots[0]) if snapshots else None
        return Stored(RunRow._make(found[0]), snapshot, [Record._make(row) for row in records])

    def follow(self, after: int, limit: int, run_id: str | None = None) -> list[Record]:
        """Offsets come from a sequence, and so are not in the order of commits.

        Within a tree they are, since its writers take turns at its root's lock. Across trees, a gap may be a commit
        that is under way, so a reader that meets one waits for those. Writers never wait for it, or for each other.
        """
        select = f"SELECT {RECORD} FROM records JOIN runs ON run = n"
        if run_id is not None:
            rows = self._rows(
                f"""{_TREES} {select} WHERE records.id IN (SELECT id FROM tree, LATERAL (
                    SELECT id FROM records WHERE run = tree.n AND id > ?2 ORDER BY id LIMIT ?3
                ) page ORDER BY id LIMIT ?3) ORDER BY records.id""",
                *([run_id], after, limit),
            )
            return [Record._make(row) for row in rows]
        page = f"{select} WHERE records.id > ? AND records.id <= ? ORDER BY records.id LIMIT ?"
        settled = self._settled
        rows = self._rows(page, after, at_most(None), limit)
        if rows and rows[-1][0] > settled and rows[-1][0] - after != len(rows):
            [(highest,)] = self._rows("SELECT coalesce(max(id), 0) FROM records")
            self._wait_for_writers("records")
            self._settled, rows = highest, self._rows(page, after, highest, limit)
        return [Record._make(row) for row in rows]

    def due(
        self,
        now: float,
        *,
        graphs: Mapping[str, int] | None = None,
        skip: Collection[str] = (),
        limit: int | None = None,
    ) -> list[RunRow]:
        self._leases.publish()
        return self._runs(f"WHERE {DUE} ORDER BY due, n LIMIT ?5", *due_values(now, graphs, skip), at_most(limit))

    def _wait_for_writers(self, table: str) -> None:
        """A writer locks the table before it draws a number from its sequence, so `pg_locks` shows them all."""
        writers, pause, deadline = set(self._rows(_WRITERS, table)), 0.002, time.monotonic() + self.server.timeout
        while writers:
            if time.monotonic() > deadline:
                raise StorageError(f"A transaction on {self.server.settings} has been writing for too long. End it.")
            time.sleep(pause := min(1.5 * pause, 0.1))
            writers &= set(self._rows(_WRITERS, table))

    def _rows(self, sql: str, *values: Any) -> list[Any]:
        return (self._local.transaction or self.server).rows(
            sql, *(map(sought, values) if sql.startswith("SELECT") else values)
        )
