"""The PostgreSQL backend. Appending and claiming take three round trips at most, however many runs there are."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import PerdureError, ThreadBusy, ThreadMoved
from ..storage import (
    MAIL,
    RUN,
    STARTED,
    UNFINISHED,
    Appended,
    Batch,
    Claimed,
    Mail,
    QuestionRow,
    RunRow,
    Tree,
    due_after,
    fenced,
    require_opening,
    usage_checksum,
    with_checksums,
)
from . import copy
from .connection import Rows
from .queries import DUE, TREES, PostgresQueries, due_values, trees_from
from .server import Transaction
from .values import columns

_TYPES: dict[object, str] = {str: "text", str | None: "text", bytes: "bytea", bytes | None: "bytea", int: "int8"}
_TYPES |= {float: "float8", float | None: "float8"}
_CHANGING = ("signature", "updated_at", "status", "owner", "head", "digest", "usage", "wake_at", "error", "holds")
_CHANGED = ("id", *_CHANGING, "usage_checksum")


def _arrays(row: type[RunRow | QuestionRow], names: Sequence[str]) -> str:
    return ", ".join(f"?::{_TYPES.get(row.__annotations__[name], 'text')}[]" for name in names)


_OWNED = f"""SELECT {RUN} FROM runs WHERE id = ANY(?1::text[]) AND +owner = ?2"""
_ALIVE = "SELECT 1 FROM owners WHERE token = ?"
_FIRST_UNFINISHED = "FROM runs WHERE thread = name AND status IN ('pending', 'running', 'waiting') ORDER BY n LIMIT 1"
_FIRST = f"SELECT first.* FROM unnest(?::text[]) name, LATERAL (SELECT {RUN} {_FIRST_UNFINISHED}) first"
_LAST = f"""SELECT last.* FROM unnest(?::text[]) name,
LATERAL (SELECT {RUN} FROM runs WHERE thread = name AND {STARTED} ORDER BY n DESC LIMIT 1) last"""
_MAIL = f"SELECT run_id, {MAIL} FROM mail WHERE run_id = ANY(?::text[]) ORDER BY run_id, id"
_ADD_RUNS = f"""INSERT INTO runs ({", ".join(RunRow._fields)}, due)
SELECT * FROM unnest({_arrays(RunRow, RunRow._fields)}, ?::float8[])"""
_CHANGE_RUNS = f"""UPDATE runs SET {", ".join(f"{name} = new.{name}" for name in (*_CHANGED[1:], "due"))}
FROM unnest({_arrays(RunRow, _CHANGED)}, ?::float8[]) new ({", ".join(_CHANGED)}, due)
WHERE runs.n = (SELECT n FROM runs WHERE id = new.id)"""
_ADD_RECORDS = """INSERT INTO records (run, seq, at, digest, body)
SELECT (SELECT n FROM runs WHERE id = run_id), seq, ?, digest, body
FROM unnest(?::text[], ?::int8[], ?::bytea[], ?::bytea[]) new (run_id, seq, body, digest)"""
_ADD_QUESTIONS = f"""INSERT INTO questions ({", ".join(QuestionRow._fields)})
SELECT * FROM unnest({_arrays(QuestionRow, QuestionRow._fields)})"""
_PROMOTE = f"""UPDATE runs SET due = created_at
WHERE n = ANY(ARRAY(SELECT (SELECT n {_FIRST_UNFINISHED}) FROM unnest(?::text[]) name)) AND +status = 'pending'
RETURNING 1"""
_BYTES_AT_ONCE = 64 * 1024 * 1024  # an array may hold 1 GiB, and one record a quarter of that

Outcome = Appended | PerdureError


class PostgresBackend(PostgresQueries):
    @cached_property
    def _extend(self) -> str:
        return f'SELECT "{self.server.settings.schema}".extend(?, ?, ?, ?, ?, ?, ?, ?)'

    def append(self, owner: str, batches: Sequence[Batch], now: float) -> list[Outcome]:
        opened = [batch.opens.run for batch in batches if batch.opens]
        self._lock(
            [*(run.thread for run in opened), *(t for b in batches for call in b.listeners for t in call.threads)],
            [*(batch.run_id for batch in batches if not batch.opens), *(r.parent_id for r in opened if r.parent_id)],
        )
        # Abandoning a call may cancel a child that has a batch here too, and a returned signal may wake one. So each
        # batch that does either goes by itself.
        outcomes = self._append(owner, [batch for batch in batches if not (batch.abandoned or batch.returned)], now)
        for batch in batches:
            if batch.abandoned or batch.returned:
                outcomes |= self._append(owner, [batch], now)
        return [outcomes[id(batch)] for batch in batches]

    def extend(self, owner: str, batch: Batch, now: float) -> bool:
        """One statement and no receipt: it moves the head from exactly `after`, so it can take effect only once."""
        bodies, digests = columns(batch.records)
        usage = batch.usage, usage_checksum(batch.run_id, batch.usage)
        values = batch.run_id, owner, batch.after, float(now), *usage, bodies, digests
        return self.server.once(self._extend, *values) == [(True,)]

    def claim_due(
        self, owner: str, now: float, graphs: Mapping[str, int], skip: Collection[str], limit: int
    ) -> list[Claimed]:
        transaction, values = self._transaction, due_values(now, graphs, skip)
        found = transaction.rows(
            f"""SELECT id, name FROM (SELECT id, thread FROM runs WHERE {DUE} ORDER BY due, n OFFSET 0) due,
            LATERAL (SELECT name FROM threads WHERE name = thread FOR UPDATE SKIP LOCKED) free
            WHERE EXISTS (SELECT FROM owners WHERE token = ?5) LIMIT ?6""",
            *(*values, owner, limit),
        )
        if not found:
            return []
        ids, threads = columns(found)
        transaction.locked(threads)
        # That statement saw the runs as they were before it had their locks, so look again.
        rows, lasts, mail_rows = transaction.ask(
            (f"SELECT {RUN} FROM runs WHERE id = ANY(?5::text[]) AND ({DUE}) IS TRUE ORDER BY due, n", *values, ids),
            (_LAST, threads),
            (_MAIL, ids),
        )
        runs, last, mail = [RunRow._make(row) for row in rows], _by_thread(lasts), _by_run(mail_rows)
        for run in runs:
            if run.status == "pending":
                self._supersede(last.get(run.thread), run.created_at)
        transaction.execute(
            "UPDATE runs SET owner = ?, status = 'running', wake_at = NULL, error = NULL, due = 0"
            " WHERE id = ANY(?::text[])",
            *(owner, [run.id for run in runs]),
        )
        return [Claimed(run, mail[run.id]) for run in runs]

    def shrink(self) -> None:
        """Autovacuum frees the space of deleted rows. What is left is the receipts of processes that were killed."""
        self._rows("DELETE FROM receipts WHERE at < now() - interval '30 days'")

    def overwrite_deleted(self) -> bool:
        """The files are the server's."""
        return True

    def backup(self, destination: Path) -> None:
        copy.to_sqlite(self.server, destination)

    def _append(self, owner: str, batches: Sequence[Batch], now: float) -> dict[int, Outcome]:
        outcomes: dict[int, Outcome] = {}
        admitted, mail = self._admit(owner, batches, outcomes) if batches else ([], {})
        self._write_calls(admitted, mail, now)
        self._write_runs(admitted, mail, now)
        self._write_records([batch for batch, _ in admitted], now)
        trees = self._release_runs([(batch, run) for batch, run in admitted if batch.release], mail)
        for batch, run in admitted:
            outcomes[id(batch)] = Appended(mail.get(run.id, []), trees.get(run.id))
        return outcomes

    def _admit(
        self, owner: str, batches: Sequence[Batch], settled: dict[int, Outcome]
    ) -> tuple[list[tuple[Batch, RunRow]], dict[str, list[Mail]]]:
        """The fence. It gives the batches that pass, each with its run, and the mail that they will still have.

        The outcomes of the others go into `settled`.
        """
        opened = [batch.opens.run for batch in batches if batch.opens]
        ids = [*(batch.run_id for batch in batches if not batch.opens), *(r.parent_id for r in opened if r.parent_id)]
        threads = [run.thread for run in opened]
        reading_mail = [batch.run_id for batch in batches if (batch.wants_mail or batch.release) and not batch.opens]
        alive, rows, firsts, lasts, mail_rows = self._transaction.ask(
            (_ALIVE, owner),
            (_OWNED, ids, owner) if ids else None,
            (_FIRST, threads) if threads else None,
            (_LAST, threads) if threads else None,
            (_MAIL, reading_mail) if reading_mail else None,
        )
        owned = {row[0]: RunRow._make(row) for row in rows} if alive else {}
        first, last, mail = _by_thread(firsts), _by_thread(lasts), _by_run(mail_rows)
        admitted = []
        for batch in batches:
            if not batch.opens:
                run = owned.get(batch.run_id)
                if run and (not batch.records or run.head in (0, batch.after)):
                    admitted.append((batch, run))
                    if batch.delivered and run.id in mail:
                        mail[run.id] = [item for item in mail[run.id] if item.id not in batch.delivered]
                elif run and (run.head, run.digest) == (batch.after + len(batch.records), batch.records[-1][1]):
                    settled[id(batch)] = Appended()  # by `extend`, whose reply was lost
                else:
                    settled[id(batch)] = fenced(batch.run_id)
                continue
            run, follows = batch.opens
            if not alive or run.owner != owner or (run.parent_id and run.parent_id not in owned):
                settled[id(batch)] = fenced(run.parent_id or run.id)
                continue
            try:
                require_opening(run, first.get(run.thread), last.get(run.thread), follows)
            except (ThreadBusy, ThreadMoved) as refusal:
                settled[id(batch)] = refusal
            else:
                self._supersede(last.get(run.thread), run.created_at)
                first[run.thread] = run
                admitted.append((batch, with_checksums(run)))
        return admitted, mail

    def _write_calls(self, admitted: list[tuple[Batch, RunRow]], mail: dict[str, list[Mail]], now: float) -> None:
        """All that a batch changes besides its run and its records. A listener may find a signal, which is mail."""
        if delivered := [mail_id for batch, _ in admitted for mail_id in batch.delivered]:
            self._execute("DELETE FROM mail WHERE id = ANY(?::int8[])", delivered)
        if asked := list({question.id: question for batch, _ in admitted for question in batch.asked}.values()):
            self._execute("DELETE FROM questions WHERE id = ANY(?::text[])", [question.id for question in asked])
            self._execute(_ADD_QUESTIONS, *columns(asked))
        for batch, run in admitted:
            if self._change_waits(batch, now) and (batch.wants_mail or batch.release):
                mail[run.id] = self.mail(run.id)

    def _write_runs(self, admitted: list[tuple[Batch, RunRow]], mail: dict[str, list[Mail]], now: float) -> None:
        added, changed = [], []
        for batch, before in admitted:
            run, due = _after(batch, before, now), 0.0 if batch.release is None else None
            if batch.release:
                due = due_after(batch.release, now, has_mail=bool(mail.get(run.id)))
                self._transaction.notifies_workers |= due is not None and due <= now and not run.parent_id
            due = None if run.parent_id else due
            if batch.opens:
                added.append((*run, due))
            elif run != before:
                changed.append((*(getattr(run, name) for name in _CHANGED), due))
        for statement, rows in ((_ADD_RUNS, added), (_CHANGE_RUNS, changed)):
            if rows:
                self._execute(statement, *columns(rows))

    def _write_records(self, batches: list[Batch], now: float) -> None:
        rows, weight = list[tuple[str, int, bytes, bytes]](), 0
        for batch in batches:
            for seq, (body, digest) in enumerate(batch.records, batch.after + 1):
                rows.append((batch.run_id, seq, body, digest))
                if (weight := weight + len(body)) > _BYTES_AT_ONCE:
                    self._execute(_ADD_RECORDS, now, *columns(rows))
                    rows, weight = [], 0
        if rows:
            self._execute(_ADD_RECORDS, now, *columns(rows))
        for batch in batches:
            if batch.snapshot:
                self._add_snapshot(batch.run_id, batch.snapshot)

    def _release_runs(self, released: list[tuple[Batch, RunRow]], mail: dict[str, list[Mail]]) -> dict[str, Tree]:
        """Give each thread whose run has ended to the next in its queue, and read the trees as they are left."""
        if not released:
            return {}
        statuses = [(run, batch.release.status) for batch, run in released if batch.release]
        if unread := [run.id for run, status in statuses if status == "completed" and mail.get(run.id)]:
            self._execute("DELETE FROM mail WHERE run_id = ANY(?::text[])", unread)
        held = {batch.run_id for batch, _ in released if batch.release and batch.release.holds}
        free = [run.thread for run, status in statuses if status not in UNFINISHED and run.id not in held]
        promoted, trees = self._transaction.ask(
            (_PROMOTE, free) if free else None, (TREES, [run.id for run, _ in statuses])
        )
        self._transaction.notifies_workers |= bool(promoted)
        return trees_from(trees)

    def _delete_thread(self, thread: str) -> None:
        super()._delete_thread(thread)
        self._transaction.drop_lock(thread)

    def _lock(self, threads: Collection[str] = (), runs: Collection[str] = ()) -> None:
        self._transaction.lock(threads, runs)

    def _notify_workers(self) -> None:
        self._transaction.notifies_workers = True

    def _execute(self, sql: str, *values: Any) -> None:
        self._transaction.execute(sql, *values)

    @property
    def _transaction(self) -> Transaction:
        assert self._local.transaction, "transitions happen inside transact()"
        return self._local.transaction


def _after(batch: Batch, run: RunRow, now: float) -> RunRow:
    if batch.records:
        run = run._replace(
            head=batch.after + len(batch.records),
            digest=batch.records[-1][1],
            usage=batch.usage,
            usage_checksum=usage_checksum(run.id, batch.usage),
            updated_at=now,
        )
    if batch.signature:
        run = run._replace(signature=batch.signature)
    if release := batch.release:
        run = run._replace(
            owner=None, status=release.status, wake_at=release.wake_at, error=release.error, holds=release.holds
        )
    return run


def _by_thread(rows: Rows) -> dict[str, RunRow]:
    return {run.thread: run for run in map(RunRow._make, rows)}


def _by_run(rows: Rows) -> dict[str, list[Mail]]:
    mail = defaultdict(list)
    for run_id, *item in rows:
        mail[run_id].append(Mail._make(item))
    return mail
