"""The PostgreSQL backend. Appending and claiming take three round trips at most, however many runs there are."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

from ..errors import PerdureError, StorageError, ThreadBusy, ThreadMoved, WouldWait
from ..storage import (
    LABELS_OF_THREAD,
    LAST_STARTED,
    LEVELS,
    MAIL,
    NO_LABELS,
    QUESTION,
    RECORD,
    RUN,
    SNAPSHOT,
    UNFINISHED,
    UNSUMMED_CHILDREN,
    Appended,
    Backend,
    Batch,
    Claimed,
    Mail,
    QuestionRow,
    RecordRow,
    RunRow,
    Snapshot,
    Stored,
    Tree,
    at_most,
    due_after,
    fenced,
    no_such_run,
    require_can_open,
    require_labels,
    usage_checksum,
    with_checksums,
)
from . import copy, schema
from .connection import Denied, Rows, Statement
from .leases import Leases
from .listening import listening
from .server import Server, Transaction
from .settings import parse
from .store import PostgresStore
from .values import columns, for_lookup

T = TypeVar("T")

# OFFSET 0 keeps each subquery a look-up. As a join, one planned while its table was small would scan all of it.
_DESCENDANTS = """WITH RECURSIVE tree (top, depth, member, n) AS (
    SELECT id, 0, id, n FROM runs WHERE id = ANY(?1::text[])
    UNION ALL SELECT top, depth + 1, child.id, child.n
    FROM tree, LATERAL (SELECT id, n FROM runs WHERE {} OFFSET 0) child
)"""
_TREE = _DESCENDANTS.format("parent_id = member")
_FAMILY = _DESCENDANTS.format("parent_id = member UNION ALL SELECT id, n FROM runs WHERE starter_id = member")
_MEMBERS = f"""SELECT top, questions.n, {RUN}, {QUESTION}
FROM tree CROSS JOIN LATERAL (SELECT * FROM runs WHERE n = tree.n OFFSET 0) runs
LEFT JOIN LATERAL (SELECT * FROM questions WHERE run_id = member AND +status = 'open' OFFSET 0) questions ON true
ORDER BY depth, runs.n"""
_TREES = f"{_FAMILY} {_MEMBERS}"
_BRIEF_TREES = f"{_DESCENDANTS.format(UNSUMMED_CHILDREN.format('member'))} {_MEMBERS}"
# The version is a signature's first part. A graph that is not named has none to compare it with, and so is left out.
_DUE = """due <= ?1 AND NOT EXISTS (SELECT FROM owners WHERE token = owner) AND runs.id <> ALL(?2::text[])
AND (?3::text[] IS NULL
    OR split_part(signature, '-', 1)::numeric <= (?4::text[])[array_position(?3::text[], graph)]::numeric)"""
_WRITERS = """SELECT virtualtransaction FROM pg_locks WHERE relation = ?::regclass AND mode = 'RowExclusiveLock'
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_RUN_WIDTH = len(RunRow._fields)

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
LATERAL (SELECT {RUN} FROM runs WHERE {LAST_STARTED.format("name")}) last"""
_LABELS = f"SELECT wanted, ({LABELS_OF_THREAD.format('wanted')}) FROM unnest(?::text[]) wanted"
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
_PROMOTE = f"""UPDATE runs SET due = coalesce(wake_at, created_at)
WHERE n = ANY(ARRAY(SELECT (SELECT n {_FIRST_UNFINISHED}) FROM unnest(?::text[]) name)) AND +status = 'pending'
RETURNING 1"""
_BYTES_AT_ONCE = 64 * 1024 * 1024  # an array may hold 1 GiB, and one record a quarter of that

_Outcome = Appended | PerdureError


class _Local(threading.local):
    transaction: Transaction | None = None


class PostgresBackend(Backend):
    server: Server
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
        self._extend = f'SELECT "{self.server.settings.schema}".extend(?, ?, ?, ?, ?, ?, ?, ?)'
        self._settled = 0  # no record can still turn up at or below this offset
        self._sees_locks = True  # until the server refuses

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
        self._leases.wait_for_heartbeats("EXISTS (SELECT FROM runs WHERE owner = token)")

    def listening(self, wake: Callable[[], None]) -> AbstractContextManager[object]:
        return listening(self.server, wake)

    def runs_by_id(self, ids: Sequence[str]) -> dict[str, RunRow]:
        return {run.id: run for run in self._runs("WHERE id = ANY(?::text[])", list(ids))}

    def tree(self, run_id: str) -> Tree:
        for tree in self._trees_from(self._rows(_TREES, [run_id]), brief=False).values():
            return tree
        raise no_such_run(run_id)

    def brief_tree(self, run_id: str) -> Tree:
        for tree in self.brief_trees([run_id]):
            return tree
        raise no_such_run(run_id)

    def brief_trees(self, ids: Sequence[str]) -> list[Tree]:
        trees = self._trees_from(self._rows(_BRIEF_TREES, list(ids)), brief=True)
        return [trees[id] for id in ids if id in trees]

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
        found, snapshots, records = (
            inside.fetch(*statements) if inside else self.server.fetch(*statements, snapshot=True)
        )
        if not found:
            raise no_such_run(run_id)
        snapshot = Snapshot._make(snapshots[0]) if snapshots else None
        return Stored(RunRow._make(found[0]), snapshot, [RecordRow._make(row) for row in records])

    def follow(self, after: int, limit: int, run_id: str | None = None) -> list[RecordRow]:
        """Offsets come from a sequence, and so are not in the order of commits.

        Within a tree they are, since its writers take turns at its root's lock. Across trees, a gap may be a commit
        that is under way, so a reader that meets one waits for those. Writers never wait for it, or for each other.
        """
        select = f"SELECT {RECORD} FROM records JOIN runs ON run = n"
        if run_id is not None:
            rows = self._rows(
                f"""{_TREE} {select} WHERE records.id IN (SELECT id FROM tree, LATERAL (
                    SELECT id FROM records WHERE run = tree.n AND id > ?2 ORDER BY id LIMIT ?3
                ) page ORDER BY id LIMIT ?3) ORDER BY records.id""",
                *([run_id], after, limit),
            )
            return [RecordRow._make(row) for row in rows]
        page = f"{select} WHERE records.id > ? AND records.id <= ? ORDER BY records.id LIMIT ?"
        settled = self._settled
        rows = self._rows(page, after, at_most(None), limit)
        if rows and rows[-1][0] > settled and rows[-1][0] - after != len(rows):
            [(highest,)] = self._rows("SELECT coalesce(max(id), 0) FROM records")
            self._wait_for_writers("records")
            self._settled, rows = highest, self._rows(page, after, highest, limit)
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
        _, values = self._can_go_on(now, graphs, skip)
        rows = self._rows(f"SELECT {RUN} FROM {_queue(among)} LIMIT ?6", *values, list(among or ()), at_most(limit))
        return [RunRow._make(row) for row in rows]

    def _can_go_on(self, now: float, graphs: Mapping[str, int] | None, skip: Collection[str]) -> tuple[str, list[Any]]:
        if not self._local.transaction:
            self._leases.publish()
        names, versions = None if graphs is None else list(graphs), [f"{n:d}" for n in (graphs or {}).values()]
        return _DUE, [now, list(skip), names, versions]

    def append(self, owner: str, batches: Sequence[Batch], now: float) -> list[_Outcome]:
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
        return self.server.once(*self._extension(owner, batch, now)) == [(True,)]

    def start_extending(self, owner: str, batch: Batch, now: float, done: Callable[[bool], None]) -> bool:
        return self.server.start_once(self._extension(owner, batch, now), lambda rows: done(rows == [(True,)]))

    def _extension(self, owner: str, batch: Batch, now: float) -> Statement:
        """It needs no receipt, because it moves the head from exactly `after` and so can take effect only once."""
        usage = batch.usage, usage_checksum(batch.run_id, batch.usage)
        return self._extend, batch.run_id, owner, batch.after, float(now), *usage, *columns(batch.records)

    def claim_due(
        self,
        owner: str,
        now: float,
        graphs: Mapping[str, int],
        skip: Collection[str],
        limit: int,
        among: Sequence[str] | None = None,
    ) -> list[Claimed]:
        transaction, (_, values) = self._transaction, self._can_go_on(now, graphs, skip)
        found = transaction.rows(
            f"""SELECT id, name FROM {_queue(among)},
            LATERAL (SELECT name FROM threads WHERE name = thread FOR UPDATE SKIP LOCKED) free
            WHERE EXISTS (SELECT FROM owners WHERE token = ?6) LIMIT ?7""",
            *(*values, list(among or ()), owner, limit),
        )
        if not found:
            return []
        ids, threads = columns(found)
        transaction.mark_locked(threads)
        # That statement saw the runs as they were before it had their locks, so look again.
        rows, mail_rows = transaction.fetch(
            (
                f"SELECT {RUN} FROM runs WHERE id = ANY(?5::text[]) AND ({_DUE}) IS TRUE"
                " ORDER BY priority DESC, due, n",
                *values,
                ids,
            ),
            (_MAIL, ids),
        )
        runs, mail = [RunRow._make(row) for row in rows], _by_run(mail_rows)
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
        """It has no files of its own. The server's are out of its reach."""
        return True

    def backup(self, destination: Path) -> None:
        copy.to_sqlite(self.server, destination)

    def _wait_for_writers(self, table: str) -> None:
        """A writer locks the table before it draws a number from its sequence, so `pg_locks` shows them all.

        Where that view is revoked, this queues behind them for the lock, in short tries since it holds up later ones.
        """
        if self._sees_locks:
            with suppress(Denied):
                return self._watch_writers(table)
            self._sees_locks = False
        self.server.fetch(("SET LOCAL lock_timeout = '50ms'",), (f"LOCK TABLE {table} IN SHARE MODE",))

    def _watch_writers(self, table: str) -> None:
        writers, pause, deadline = set(self._rows(_WRITERS, table)), 0.002, time.monotonic() + self.server.timeout
        while writers:
            if time.monotonic() > deadline:
                raise StorageError(f"A transaction on {self.server.settings} has been writing for too long. End it.")
            time.sleep(pause := min(1.5 * pause, 0.1))
            writers &= set(self._rows(_WRITERS, table))

    def _rows(self, sql: str, *values: Any) -> list[Any]:
        return (self._local.transaction or self.server).rows(
            sql, *(map(for_lookup, values) if sql.startswith("SELECT") else values)
        )

    def _append(self, owner: str, batches: Sequence[Batch], now: float) -> dict[int, _Outcome]:
        outcomes: dict[int, _Outcome] = {}
        admitted, mail = self._fence(owner, batches, outcomes) if batches else ([], {})
        self._write_calls(admitted, mail, now)
        self._write_runs(admitted, mail, now)
        self._write_records([batch for batch, _ in admitted], now)
        trees = self._release_runs([(batch, run) for batch, run in admitted if batch.release], mail)
        for batch, run in admitted:
            if batch.release and run.starter_id:
                self._wake_joiners(run.id, now)
            self._undo_if_requested(batch, mail.get(run.id, ()), now)
            outcomes[id(batch)] = Appended(mail.get(run.id, []), trees.get(run.id))
        return outcomes

    def _fence(
        self, owner: str, batches: Sequence[Batch], outcomes: dict[int, _Outcome]
    ) -> tuple[list[tuple[Batch, RunRow]], dict[str, list[Mail]]]:
        """Return the batches that `owner` may write, each with its run, and the mail that those runs will have left.

        The outcomes of the others go into `outcomes`.
        """
        opened = [batch.opens.run for batch in batches if batch.opens]
        ids = [*(batch.run_id for batch in batches if not batch.opens), *(r.parent_id for r in opened if r.parent_id)]
        threads = [run.thread for run in opened]
        reading_mail = [batch.run_id for batch in batches if (batch.wants_mail or batch.release) and not batch.opens]
        alive, rows, firsts, lasts, label_rows, mail_rows = self._transaction.fetch(
            (_ALIVE, owner),
            (_OWNED, ids, owner) if ids else None,
            (_FIRST, threads) if threads else None,
            (_LAST, threads) if threads else None,
            (_LABELS, named) if (named := [run.thread for run in opened if run.thread != run.id]) else None,
            (_MAIL, reading_mail) if reading_mail else None,
        )
        owned = {row[0]: RunRow._make(row) for row in rows} if alive else {}
        first, last, mail = _by_thread(firsts), _by_thread(lasts), _by_run(mail_rows)
        labels, admitted = dict(label_rows), []
        for batch in batches:
            if not batch.opens:
                run = owned.get(batch.run_id)
                if run and (not batch.records or run.head in (0, batch.after)):
                    self._supersede(batch.supersedes, run.created_at)
                    admitted.append((batch, run))
                    if batch.delivered and run.id in mail:
                        mail[run.id] = [item for item in mail[run.id] if item.id not in batch.delivered]
                elif run and (run.head, run.digest) == (batch.after + len(batch.records), batch.records[-1][1]):
                    outcomes[id(batch)] = Appended()  # by `extend`, whose reply was lost
                else:
                    outcomes[id(batch)] = fenced(batch.run_id)
                continue
            run, follows = batch.opens
            if not alive or run.owner != owner or (run.parent_id and run.parent_id not in owned):
                outcomes[id(batch)] = fenced(run.parent_id or run.id)
                continue
            try:
                require_labels(run, labels.get(run.thread))
                require_can_open(run, first.get(run.thread), last.get(run.thread), follows)
            except (ThreadBusy, ThreadMoved) as refusal:
                outcomes[id(batch)] = refusal
            else:
                self._supersede(last.get(run.thread), run.created_at)
                first[run.thread], labels[run.thread] = run, run.labels or NO_LABELS
                admitted.append((batch, with_checksums(run)))
        return admitted, mail

    def _write_calls(self, admitted: list[tuple[Batch, RunRow]], mail: dict[str, list[Mail]], now: float) -> None:
        """Write the batches' questions, listeners and signals. A signal that a listener finds is added to `mail`."""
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
            run, due = _run_after(batch, before, now), 0.0 if batch.release is None else None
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
        promoted, trees = self._transaction.fetch(
            (_PROMOTE, free) if free else None, (_BRIEF_TREES, [run.id for run, _ in statuses])
        )
        self._transaction.notifies_workers |= bool(promoted)
        return self._trees_from(trees, brief=True)

    def _trees_from(self, rows: Rows, *, brief: bool) -> dict[str, Tree]:
        runs: dict[str, dict[str, RunRow]] = {}
        asked = defaultdict[str, list[tuple[int, QuestionRow]]](list)
        for top, n, *row in rows:
            runs.setdefault(top, {})[row[0]] = RunRow._make(row[:_RUN_WIDTH])
            if n is not None:
                asked[top].append((-n, QuestionRow._make(row[_RUN_WIDTH:])))
        return {
            top: self._tree_of(list(runs[top].values()), [row for _, row in sorted(asked[top])], brief=brief)
            for top in runs
        }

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


def _queue(among: Sequence[str] | None) -> str:
    """The runs that are due, in order, to select from. It is read only as far as is needed. ?5 is `among`."""
    if among is not None:
        return f"(SELECT * FROM runs WHERE id = ANY(?5::text[]) AND ({_DUE}) IS TRUE OFFSET 0) runs"
    at_level = f"SELECT * FROM runs WHERE priority = level AND {_DUE} ORDER BY due, n OFFSET 0"
    return (
        f"({LEVELS} SELECT found.* FROM levels, LATERAL ({at_level}) found WHERE ?5::text[] IS NOT NULL OFFSET 0) runs"
    )


def _run_after(batch: Batch, run: RunRow, now: float) -> RunRow:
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
