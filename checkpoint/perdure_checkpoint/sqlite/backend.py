"""The SQLite backend. It has one writer at a time, so its transitions need no locks of their own."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import apsw

from ..errors import Fenced, PerdureError, ThreadBusy, ThreadMoved
from ..storage import (
    ADD_RUN,
    Appended,
    Batch,
    Claimed,
    QuestionRow,
    RunRow,
    SqlTransitions,
    fenced,
    require_opening,
    usage_checksum,
    with_checksums,
)
from .deletions import rewrite
from .queries import SqliteQueries

_ADD_QUESTION = f"REPLACE INTO questions ({', '.join(QuestionRow._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_ADD_RECORD = "INSERT INTO records (run, seq, at, digest, body) VALUES (?, ?, ?, ?, ?)"


class SqliteBackend(SqliteQueries, SqlTransitions):
    def append(self, owner: str, batches: Sequence[Batch], now: float) -> list[Appended | PerdureError]:
        outcomes: list[Appended | PerdureError] = []
        for batch in batches:
            try:
                outcomes.append(self._append(owner, batch, now))
            except (Fenced, ThreadBusy, ThreadMoved) as refusal:
                outcomes.append(refusal)
        return outcomes

    def extend(self, owner: str, batch: Batch, now: float) -> bool:
        return False

    def claim_due(
        self, owner: str, now: float, graphs: Mapping[str, int], skip: Collection[str], limit: int
    ) -> list[Claimed]:
        due = self.due(now, graphs=graphs, skip=skip, limit=limit)
        return [claimed for run in due if (claimed := self._claim(run, owner))]

    def shrink(self) -> None:
        self.database.shrink()

    def overwrite_deleted(self) -> bool:
        return rewrite(self.database)

    def _open(self, run: RunRow, follows: RunRow | None) -> None:
        if run.parent_id and (self.run(run.parent_id) or run).owner != run.owner:
            raise fenced(run.parent_id)
        last = self.last_started(run.thread)
        require_opening(run, self._first_unfinished(run.thread), last, follows)
        self._supersede(last, run.created_at)
        self._execute(f"{ADD_RUN}?)", *with_checksums(run), None if run.parent_id else 0)

    def _append(self, owner: str, batch: Batch, now: float) -> Appended:
        if batch.opens:
            self._open(*batch.opens)
        run_id, records = batch.run_id, batch.records
        # The fence. It moves the head too, so that records missing from the end of a journal are noticed.
        if records:
            head, usage = batch.after + len(records), batch.usage
            n = self._con.execute(
                "UPDATE runs SET head = ?, digest = ?, usage = ?, usage_checksum = ?, updated_at = ?"
                " WHERE id = ? AND owner = ? AND head IN (0, ?) RETURNING n",
                (head, records[-1][1], usage, usage_checksum(run_id, usage), now, run_id, owner, batch.after),
            ).get
        else:
            n = self._con.execute("SELECT n FROM runs WHERE id = ? AND owner = ?", (run_id, owner)).get
        if n is None:
            raise fenced(run_id)
        rows = [(n, seq, now, digest, body) for seq, (body, digest) in enumerate(records, batch.after + 1)]
        self._con.executemany(_ADD_RECORD, rows)
        if batch.snapshot:
            self._add_snapshot(run_id, batch.snapshot)
        if batch.signature:
            self._execute("UPDATE runs SET signature = ? WHERE n = ?", batch.signature, n)
        for mail_id in batch.delivered:
            self._execute("DELETE FROM mail WHERE id = ?", mail_id)
        for question in batch.asked:
            self._execute(_ADD_QUESTION, *question)
        if batch.spent or batch.returned:
            self._settle_signals(batch, now)
        for listener in batch.listeners:
            self._listen(run_id, listener)
        for address in batch.abandoned:
            self._abandon(run_id, address, now)
        mail = self.mail(run_id) if batch.wants_mail or batch.release else []
        if batch.release:
            self._release(run_id, batch.release, now, has_mail=bool(mail))
        return Appended(mail, self.tree(run_id) if batch.release else None)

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
