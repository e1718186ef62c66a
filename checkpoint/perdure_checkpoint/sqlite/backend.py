"""The SQLite backend. It has one writer at a time, so its transitions need no locks of their own."""

import json
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import apsw

from ..errors import Fenced, PerdureError, StorageError, ThreadBusy, ThreadMoved
from ..storage import (
    ADD_RUN,
    LEVELS,
    NO_LABELS,
    QUESTION,
    RECORD,
    RUN,
    SNAPSHOT,
    UNSUMMED_CHILDREN,
    Appended,
    Backend,
    Batch,
    QuestionRow,
    RecordRow,
    RunRow,
    Snapshot,
    Stored,
    Tree,
    at_most,
    fenced,
    no_such_run,
    require_can_open,
    require_labels,
    usage_checksum,
    with_checksums,
)
from ..system import Owners
from .database import Database
from .deletions import rewrite
from .schema import MARK_RESTORED, SCHEMA
from .store import SqliteStore

T = TypeVar("T")

_TREE = """WITH RECURSIVE tree (id, n) AS (
    SELECT id, n FROM runs WHERE id = ?
    UNION ALL SELECT runs.id, runs.n FROM tree CROSS JOIN runs ON runs.parent_id = tree.id
)"""
_FAMILY = f"{_TREE[:-1]} UNION ALL SELECT runs.id, runs.n FROM tree CROSS JOIN runs ON runs.starter_id = tree.id)"
_UNSUMMED = f"""WITH RECURSIVE tree (id, n) AS (
    SELECT id, n FROM runs WHERE id = ?
    UNION ALL SELECT runs.id, runs.n FROM tree CROSS JOIN runs INDEXED BY runs_unsummed
    WHERE {UNSUMMED_CHILDREN.format("+tree.id")}
)"""
_DUE = """due <= ?1 AND (owner IS NULL OR owner IN (SELECT value FROM json_each(?2)))
AND (?3 IS NULL OR CAST(signature AS INTEGER) <= (SELECT value FROM json_each(?3) WHERE key = graph))
AND runs.id NOT IN (SELECT value FROM json_each(?4))"""

MOVED = "moved-to-postgresql"  # a file that `perdure copy` leaves in the workspace
_BUSY_SECONDS = 60
_ADD_QUESTION = (
    f"INSERT INTO questions ({', '.join(QuestionRow._fields)}) VALUES ({', '.join('?' * len(QuestionRow._fields))})"
)
# It moves the head too, so that records missing from the end of a journal are noticed.
_FENCE = """UPDATE runs SET head = ?, digest = ?, usage = ?, usage_checksum = ?, updated_at = ?
WHERE id = ? AND owner = ? AND head IN (0, ?) RETURNING id, n"""
_ADD_RECORD = "INSERT INTO records (run, seq, at, digest, body) VALUES (?, ?, ?, ?, ?)"


class SqliteBackend(Backend):
    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._require_unmoved()
        self.database = Database(workspace / "checkpoints.db", SCHEMA, busy_seconds=_BUSY_SECONDS)
        self.store = SqliteStore(self.database)
        self._owners = Owners(workspace / "owners")
        self._owners.sweep()
        self._writing: tuple[int, apsw.Connection] | None = None

    def transact(self, work: Callable[[], T], *, wait: bool = True) -> T:
        with self.database.transaction(wait=wait) as con:
            self._writing = (threading.get_ident(), con)
            try:
                return work()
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

    def backup(self, destination: Path) -> None:
        self.database.backup(destination)
        with closing(Database(destination, SCHEMA)) as copy, copy.transaction() as con:
            con.execute(MARK_RESTORED)

    def damage(self) -> list[str]:
        return [*self.database.damage(), *self.database.altered_tables(), *super().damage()]

    def runs_by_id(self, ids: Sequence[str]) -> dict[str, RunRow]:
        return {run.id: run for run in self._runs("WHERE id IN (SELECT value FROM json_each(?))", json.dumps(ids))}

    def tree(self, run_id: str) -> Tree:
        return self._read_tree(run_id, brief=False)

    def brief_tree(self, run_id: str) -> Tree:
        return self._read_tree(run_id, brief=True)

    def _read_tree(self, run_id: str, *, brief: bool) -> Tree:
        members = _UNSUMMED if brief else _FAMILY
        with self._reading() as con:
            runs = con.execute(f"{members} SELECT {RUN} FROM tree CROSS JOIN runs USING (n)", (run_id,)).fetchall()
            if not runs:
                raise no_such_run(run_id)
            questions = con.execute(
                f"{members} SELECT {QUESTION} FROM tree CROSS JOIN questions ON run_id = tree.id"
                " WHERE +status = 'open' ORDER BY +questions.n DESC",
                (run_id,),
            ).fetchall()
            return self._tree_of(list(map(RunRow._make, runs)), list(map(QuestionRow._make, questions)), brief=brief)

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
            return Stored(run, snapshot, [RecordRow._make(row) for row in records])

    def follow(self, after: int, limit: int, run_id: str | None = None) -> list[RecordRow]:
        select = f"SELECT {RECORD} FROM records CROSS JOIN runs ON run = n"
        if run_id is None:
            rows = self._rows(f"{select} WHERE records.id > ? ORDER BY records.id LIMIT ?", after, limit)
        else:
            rows = self._rows(
                f"{_TREE} {select} WHERE records.id IN (SELECT records.id FROM tree CROSS JOIN records"
                " INDEXED BY records_by_run ON run = n WHERE records.id > ? ORDER BY 1 LIMIT ?) ORDER BY records.id",
                run_id,
                after,
                limit,
            )
        return [RecordRow._make(row) for row in rows]

    def due(
        self,
        now: float,
        *,
        graphs: Mapping[str, int] | None = None,
        skip: Collection[str] = (),
        among: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> list[RunRow]:
        condition, values = self._can_go_on(now, graphs, skip)
        if among is not None:
            found = f"json_each(?5) AS wanted CROSS JOIN runs ON runs.id = wanted.value WHERE {condition}"
            rows = self._rows(f"SELECT {RUN} FROM {found} LIMIT ?6", *values, json.dumps(among), at_most(limit))
        else:  # in the order of the loops, which a sort would have to read to their end
            found = f"levels CROSS JOIN runs INDEXED BY runs_by_due WHERE priority = level AND {condition}"
            rows = self._rows(f"{LEVELS} SELECT {RUN} FROM {found} LIMIT ?5", *values, at_most(limit))
        return [RunRow._make(row) for row in rows]

    def _can_go_on(self, now: float, graphs: Mapping[str, int] | None, skip: Collection[str]) -> tuple[str, list[Any]]:
        owners = self._rows("SELECT DISTINCT owner FROM runs WHERE owner IS NOT NULL")
        dead = [owner for (owner,) in owners if not self.is_alive(owner)]
        return _DUE, [
            now,
            json.dumps(dead),
            None if graphs is None else json.dumps(dict(graphs)),
            json.dumps(list(skip)),
        ]

    def append(self, owner: str, batches: Sequence[Batch], now: float) -> list[Appended | PerdureError]:
        outcomes: list[Appended | PerdureError] = []
        for only_extend, neighbours in groupby(batches, attrgetter("only_extends")):
            if only_extend:
                numbers = self._add_records(owner, group := list(neighbours), now)
                outcomes += [Appended() if batch.run_id in numbers else fenced(batch.run_id) for batch in group]
                continue
            for batch in neighbours:
                try:
                    outcomes.append(self._append(owner, batch, now))
                except (Fenced, ThreadBusy, ThreadMoved) as refusal:
                    outcomes.append(refusal)
        return outcomes

    def shrink(self) -> None:
        self.database.shrink()

    def overwrite_deleted(self) -> bool:
        return rewrite(self.database)

    def _require_unmoved(self) -> None:
        if os.path.exists(mark := self._workspace / MOVED):
            raise StorageError(
                f"The runs of {self._workspace} were copied to PostgreSQL, and must not go on here too. Pass that "
                f"database's URL. To go back to SQLite, stop all that use the copy and delete {mark}."
            )

    def _rows(self, sql: str, *values: Any) -> list[Any]:
        con = self._own_transaction()
        return con.execute(sql, values).fetchall() if con else self.database.rows(sql, values)

    def _reading(self) -> AbstractContextManager[apsw.Connection]:
        return nullcontext(con) if (con := self._own_transaction()) else self.database.snapshot()

    def _own_transaction(self) -> apsw.Connection | None:
        writing = self._writing
        return writing[1] if writing and writing[0] == threading.get_ident() else None

    def _open(self, run: RunRow, follows: RunRow | None) -> None:
        if run.parent_id and (self.run(run.parent_id) or run).owner != run.owner:
            raise fenced(run.parent_id)
        last = self.last_started(run.thread)
        if run.thread != run.id:
            require_labels(run, (last.labels or NO_LABELS) if last else self.labels_of(run.thread))
        require_can_open(run, self.first_unfinished(run.thread), last, follows)
        self._supersede(last, run.created_at)
        self._execute(f"{ADD_RUN}?)", *with_checksums(run), None if run.parent_id else 0)

    def _append(self, owner: str, batch: Batch, now: float) -> Appended:
        if batch.opens:
            self._open(*batch.opens)
        run_id = batch.run_id
        if batch.records:
            n = self._add_records(owner, [batch], now).get(run_id)
        else:
            n = self._con.execute("SELECT n FROM runs WHERE id = ? AND owner = ?", (run_id, owner)).get
        if n is None:
            raise fenced(run_id)
        self._supersede(batch.supersedes, now)
        if batch.snapshot:
            self._add_snapshot(run_id, batch.snapshot)
        if batch.signature:
            self._execute("UPDATE runs SET signature = ? WHERE n = ?", batch.signature, n)
        for mail_id in batch.delivered:
            self._execute("DELETE FROM mail WHERE id = ?", mail_id)
        for question in batch.asked:
            self._execute("DELETE FROM questions WHERE id = ?", question.id)
            self._execute(_ADD_QUESTION, *question)
        self._change_waits(batch, now)
        mail = self.mail(run_id) if batch.wants_mail or batch.release else []
        if batch.release:
            self._release(run_id, batch.release, now, has_mail=bool(mail))
        appended = Appended(mail, self.brief_tree(run_id) if batch.release else None)
        self._undo_if_requested(batch, mail, now)
        return appended

    def _add_records(self, owner: str, batches: list[Batch], now: float) -> dict[str, int]:
        """Add the records of the runs that this owner still has, and give the numbers of those runs by their ids."""
        con, heads, rows = self._con, [], []
        for batch in batches:
            head, digest, usage = batch.after + len(batch.records), batch.records[-1][1], batch.usage
            heads.append(
                (head, digest, usage, usage_checksum(batch.run_id, usage), now, batch.run_id, owner, batch.after)
            )
        numbers: dict[str, int] = dict(con.executemany(_FENCE, heads))
        for batch in batches:
            if n := numbers.get(batch.run_id):
                rows += [
                    (n, seq, now, digest, body) for seq, (body, digest) in enumerate(batch.records, batch.after + 1)
                ]
        con.executemany(_ADD_RECORD, rows)
        return numbers

    def _delete_records(self, where: str, *values: Any) -> None:
        # Readers hold offsets, so SQLite must never give one out again: an empty row keeps the highest taken.
        highest = self._con.execute("SELECT max(id) FROM records").get
        self._execute(f"DELETE FROM records WHERE {where}", *values)
        self._execute("DELETE FROM records WHERE run = 0")
        self._execute("INSERT OR IGNORE INTO records VALUES (?, 0, 0, 0, x'', x'')", highest)

    @property
    def _con(self) -> apsw.Connection:
        assert self._writing, "transitions happen inside transact()"
        return self._writing[1]

    def _execute(self, sql: str, *values: Any) -> None:
        self._con.execute(sql, values)
