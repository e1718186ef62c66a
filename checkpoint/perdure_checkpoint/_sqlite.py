"""The SQLite backend. `Backend` says what each transition means; here each is plain SQL."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import apsw

from ._backend import (
    CANCELLED,
    UNFINISHED,
    Appended,
    Batch,
    Listener,
    ListenerRow,
    Mail,
    QuestionRow,
    Release,
    RunRow,
    Signal,
    Snapshot,
    Status,
    busy,
    checksum,
    no_such_run,
)
from ._errors import Fenced, NotFound, PerdureError, ThreadBusy, ThreadMoved
from ._seals import (
    forwarded,
    listener_checksum,
    mail_checksum,
    require_listener,
    sealed_run,
    signal_checksum,
    usage_checksum,
)
from ._sqlite_queries import LISTENER, SIGNAL, TREE, SqliteQueries

_ADD_RUN = f"INSERT INTO runs ({', '.join(RunRow._fields)}, due) VALUES ({'?, ' * len(RunRow._fields)}?)"
_ADD_QUESTION = f"REPLACE INTO questions ({', '.join(QuestionRow._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
_ADD_RECORD = "INSERT INTO records (run, seq, at, digest, body) VALUES (?, ?, ?, ?, ?)"
_ADD_MAIL = "INSERT INTO mail (run_id, address, kind, payload, checksum) VALUES (?, ?, ?, ?, ?)"
_FIRST_UNFINISHED = (
    "INDEXED BY runs_unfinished WHERE thread = ? AND status IN ('pending', 'running', 'waiting') ORDER BY n LIMIT 1"
)


class SqliteBackend(SqliteQueries):
    def enqueue(self, run: RunRow, request: bytes) -> None:
        due = None if self._first_unfinished(run.thread) else run.created_at
        if self._execute(f"{_ADD_RUN} ON CONFLICT (id) DO NOTHING RETURNING n", *sealed_run(run), due).get:
            self._mail(run.id, "", "request", request)

    def claim(self, run_id: str, owner: str, statuses: Collection[Status]) -> tuple[RunRow, list[Mail]] | None:
        run = self._existing(run_id)
        if run.owner != owner and self.is_alive(run.owner):
            raise ThreadBusy(f"Run {run_id} is executing in another process. Wait for it, or cancel it.")
        if run.status not in statuses:
            return None
        if run.status in ("pending", "failed"):
            first, last = self._first_unfinished(run.thread), self.last_started(run.thread)
            if run.status == "failed" and (first or last != run):
                return None
            if run.status == "pending":
                if first != run:
                    return None
                self._supersede(last, run.created_at)
        self._execute(
            "UPDATE runs SET owner = ?, status = 'running', wake_at = NULL, error = NULL,"
            " due = iif(parent_id IS NULL, 0, NULL) WHERE id = ?",
            owner,
            run_id,
        )
        return run, self.mail(run_id)

    def append(self, owner: str, batches: Sequence[Batch], now: float) -> list[Appended | PerdureError]:
        outcomes: list[Appended | PerdureError] = []
        for batch in batches:
            try:
                outcomes.append(self._append(owner, batch, now))
            except (Fenced, ThreadBusy, ThreadMoved) as refusal:
                outcomes.append(refusal)
        return outcomes

    def post(self, run_id: str, address: str, kind: str, payload: bytes, now: float) -> None:
        self._stop_waiting(run_id, address)
        run = self.run(run_id)
        while run and run.status != "completed":
            self._mail(run.id, address, kind, payload)
            if run.parent_id is None or run.address is None:
                self._execute(
                    "UPDATE runs SET due = min(coalesce(due, ?1), ?1) WHERE id = ?2 AND status = 'waiting'", now, run.id
                )
                return
            address, kind, payload = run.address, "wake", b"null"
            run = self.run(run.parent_id)

    def answer(self, question_id: str, payload: bytes, by: str | None, now: float) -> bool:
        closed = self._execute(
            "UPDATE questions SET status = 'answered', answer = ?, answered_by = ? WHERE id = ? AND status = 'open'"
            " RETURNING run_id, address",
            *(payload, by, question_id),
        ).get
        if closed:
            self.post(closed[0], closed[1], "answer", payload, now)
        return bool(closed)

    def signal(self, thread: str, name: str, payload: bytes, now: float) -> str | None:
        found = self._execute(
            f"SELECT {LISTENER} FROM listeners WHERE thread = ? AND name = ? AND (until IS NULL OR until > ?)"
            " ORDER BY n LIMIT 1",
            *(thread, name, now),
        ).get
        if found:
            listener = require_listener(ListenerRow._make(found))
            self.post(listener.run_id, listener.address, "signal", payload, now)
            return listener.run_id
        self._execute(
            "INSERT INTO signals (thread, name, payload, checksum) VALUES (?, ?, ?, ?)",
            *(thread, name, payload, signal_checksum(thread, name, payload)),
        )
        return None

    def cancel(self, run_id: str, now: float) -> None:
        run = self._existing(run_id)
        if run.status in ("completed", "cancelled"):
            return
        self._cancel_tree(run_id, now, itself=True)
        if run.parent_id and run.address:
            self.post(run.parent_id, run.address, "wake", b"null", now)

    def prune(self, thread: str, base: Snapshot) -> None:
        ours = "run IN (SELECT n FROM runs WHERE thread = ?)"
        last = self._execute(f"SELECT run, id FROM records WHERE {ours} AND seq = ?", thread, base.seq).get
        if last:  # or else another process has pruned as far already
            self._execute("DELETE FROM snapshots WHERE thread = ? AND seq <= ?", thread, base.seq)
            self._add_snapshot(last[0], last[1], base)
            self._delete_records(f"{ours} AND seq <= ?", thread, base.seq)

    def delete(self, thread: str) -> int:
        threads, doomed, runs = [thread], {thread}, list[RunRow]()
        for name in threads:
            members = self.runs(thread=name)
            runs += members
            for child in (child for run in members for child in self.tree(run.id).runs[1:]):
                # A thread that the user named may hold other runs too, and is theirs to delete.
                if child.thread == child.id and child.thread not in doomed:
                    doomed.add(child.thread)
                    threads.append(child.thread)
        if not runs and not self._rows("SELECT 1 FROM signals WHERE thread = ? LIMIT 1", thread):
            raise NotFound(f"There is no thread {thread!r} in this workspace. `perdure runs` lists them.")
        for run in runs:
            root = self.run(run.root_id) or run
            if root.status in UNFINISHED or (root.status == "failed" and root.thread not in doomed):
                raise ThreadBusy(f"The {root.status} run {root.id} needs thread {run.thread!r}. Cancel that run first.")
        for run in runs:
            self._delete_records("run = (SELECT n FROM runs WHERE id = ?)", run.id)
            for table in ("questions", "mail", "listeners"):
                self._execute(f"DELETE FROM {table} WHERE run_id = ?", run.id)
        for table in ("runs", "snapshots", "signals"):
            self._con.executemany(f"DELETE FROM {table} WHERE thread = ?", [(name,) for name in threads])
        return len(runs)

    def shrink(self) -> None:
        self.database.shrink()

    def _open(self, run: RunRow, follows: RunRow | None) -> None:
        if run.parent_id and (self.run(run.parent_id) or run).owner != run.owner:
            raise Fenced(f"Run {run.parent_id} was cancelled, so it starts no child.")
        if unfinished := self._first_unfinished(run.thread):
            raise busy(unfinished)
        last = self.last_started(run.thread)
        if (last and last.digest) != (follows and follows.digest):
            raise ThreadMoved
        self._supersede(last, run.created_at)
        self._execute(_ADD_RUN, *sealed_run(run), None if run.parent_id else 0)

    def _append(self, owner: str, batch: Batch, now: float) -> Appended:
        if batch.opens:
            self._open(*batch.opens)
        run_id, records = batch.run_id, batch.records
        # The fence. It moves the head too, so that records missing from the end of a journal are noticed.
        if records:
            n = self._execute(
                "UPDATE runs SET head = ?, digest = ?, usage = ?, usage_checksum = ?, updated_at = ?"
                " WHERE id = ? AND owner = ? AND head IN (0, ?) RETURNING n",
                *(batch.after + len(records), records[-1][1], batch.usage, usage_checksum(run_id, batch.usage), now),
                *(run_id, owner, batch.after),
            ).get
        else:
            n = self._execute("SELECT n FROM runs WHERE id = ? AND owner = ?", run_id, owner).get
        if n is None:
            raise Fenced(f"Run {run_id} was cancelled or taken over, so this process has stopped executing it.")
        rows = [(n, seq, now, digest, body) for seq, (body, digest) in enumerate(records, batch.after + 1)]
        self._con.executemany(_ADD_RECORD, rows)
        if batch.snapshot:
            self._add_snapshot(n, self._con.last_insert_rowid(), batch.snapshot)
        if batch.signature:
            self._execute("UPDATE runs SET signature = ? WHERE n = ?", batch.signature, n)
        for mail_id in batch.delivered:
            self._execute("DELETE FROM mail WHERE id = ?", mail_id)
        for question in batch.asked:
            self._execute(_ADD_QUESTION, *question)
        for listener in batch.listeners:
            self._listen(run_id, listener)
        for address in batch.abandoned:
            self._abandon(run_id, address, now)
        mail = self.mail(run_id) if batch.wants_mail or batch.release else []
        if batch.release:
            self._release(run_id, batch.release, now, has_mail=bool(mail))
        return Appended(mail, self.tree(run_id) if batch.release else None)

    def _release(self, run_id: str, release: Release, now: float, *, has_mail: bool) -> None:
        due = {"pending": now, "running": 0, "waiting": now if has_mail else release.wake_at}.get(release.status)
        thread = self._execute(
            "UPDATE runs SET owner = NULL, status = ?, wake_at = ?, error = ?, due = iif(parent_id IS NULL, ?, NULL)"
            " WHERE id = ? RETURNING thread",
            *(*release, due, run_id),
        ).get
        if release.status == "completed" and has_mail:
            self._execute("DELETE FROM mail WHERE run_id = ?", run_id)
        if release.status not in UNFINISHED:
            self._execute(
                f"UPDATE runs SET due = created_at WHERE n = (SELECT n FROM runs {_FIRST_UNFINISHED})"
                " AND status = 'pending'",
                thread,
            )

    def _listen(self, run_id: str, listener: Listener) -> None:
        address, threads, name, until = listener
        early = self._execute(
            "DELETE FROM signals WHERE n = (SELECT min(n) FROM signals"
            f" WHERE thread IN (SELECT value FROM json_each(?)) AND name = ?) RETURNING {SIGNAL}",
            json.dumps(list(threads)),
            name,
        ).get
        if early:
            signal = Signal._make(early)
            self._execute(_ADD_MAIL, run_id, address, "signal", signal.payload, forwarded(signal, run_id, address))
        else:
            self._con.executemany(
                "INSERT INTO listeners (run_id, address, thread, name, until, checksum) VALUES (?, ?, ?, ?, ?, ?)",
                [(run_id, address, t, name, until, listener_checksum(run_id, address, t, name)) for t in threads],
            )

    def _mail(self, run_id: str, address: str, kind: str, payload: bytes) -> None:
        self._execute(_ADD_MAIL, run_id, address, kind, payload, mail_checksum(run_id, address, kind, payload))

    def _stop_waiting(self, run_id: str, address: str | None = None) -> None:
        where = "run_id = ?" if address is None else "run_id = ? AND address = ?"
        values = (run_id,) if address is None else (run_id, address)
        self._execute(f"UPDATE questions SET status = 'withdrawn' WHERE {where} AND +status = 'open'", *values)
        self._execute(f"DELETE FROM listeners WHERE {where}", *values)

    def _abandon(self, run_id: str, address: str, now: float) -> None:
        self._stop_waiting(run_id, address)
        for child in self._runs("WHERE parent_id = ? AND address = ?", run_id, address):
            self._cancel_tree(child.id, now, itself=child.status in UNFINISHED)

    def _supersede(self, previous: RunRow | None, now: float) -> None:
        """A failed run can be resumed until the next one starts. From then on nothing in it waits."""
        if previous and previous.status == "failed":
            self._cancel_tree(previous.id, now, itself=False)

    def _cancel_tree(self, run_id: str, now: float, *, itself: bool) -> None:
        for (member,) in reversed(self._rows(f"{TREE} SELECT id FROM tree", run_id)):
            run = self._existing(member)
            self._stop_waiting(member)
            if not (itself if member == run_id else run.status in UNFINISHED):
                continue
            if run == self.last_started(run.thread):
                self._execute("UPDATE runs SET owner = '' WHERE id = ?", member)
                record = (CANCELLED, checksum(run.digest, CANCELLED))
                self._append("", Batch(member, run.head, [record], run.usage), now)
            self._release(member, Release("cancelled", error=run.error), now, has_mail=False)

    def _add_snapshot(self, run: int, record: int, snapshot: Snapshot) -> None:
        self._execute(
            "REPLACE INTO snapshots (thread, run, record, seq, digest, body, checksum, base)"
            " SELECT thread, n, ?2, ?3, ?4, ?5, ?6, ?7 FROM runs WHERE n = ?1",
            *(run, record, *snapshot),
        )

    def _delete_records(self, where: str, *values: Any) -> None:
        # Readers hold offsets, so SQLite must never give one out again: an empty row keeps the highest taken.
        highest = self._execute("SELECT max(id) FROM records").get
        self._execute(f"DELETE FROM records WHERE {where}", *values)
        self._execute("DELETE FROM records WHERE run = 0")
        self._execute("INSERT OR IGNORE INTO records VALUES (?, 0, 0, 0, x'', x'')", highest)

    def _first_unfinished(self, thread: str) -> RunRow | None:
        return next(iter(self._runs(_FIRST_UNFINISHED, thread)), None)

    def _existing(self, run_id: str) -> RunRow:
        if run := self.run(run_id):
            return run
        raise no_such_run(run_id)

    @property
    def _con(self) -> apsw.Connection:
        assert self._writing, "transitions happen inside transaction()"
        return self._writing[1]

    def _execute(self, sql: str, *values: Any) -> apsw.Cursor:
        return self._con.execute(sql, values)
