"""The reads of a backend.

The SQL is SQLite's. PostgreSQL's connection translates its placeholders and its hints to the planner.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import NotFound
from .labels import Labels, has_labels
from .rows import (
    JOINED,
    BriefTree,
    Deletion,
    ListenerRow,
    Mail,
    QuestionRow,
    RecordRow,
    RunRow,
    Signal,
    Snapshot,
    Stored,
    Tree,
)
from .sums import Sum

RUN = ", ".join(f"runs.{name}" for name in RunRow._fields)
# Damage can turn a blob into text. It is read as bytes again, so that the checksum reports the damage.
_READ_AS = {"body": "CAST(body AS BLOB)", "terms": "NULL"}
QUESTION = ", ".join(_READ_AS.get(name, f"questions.{name}") for name in QuestionRow._fields)
SIGNAL = "n, thread, name, CAST(payload AS BLOB), CAST(checksum AS BLOB)"
LISTENER = ", ".join(ListenerRow._fields)
RECORD = "records.id, runs.id, seq, at, CAST(body AS BLOB), CAST(records.digest AS BLOB)"
SNAPSHOT = "seq, CAST(digest AS BLOB), CAST(body AS BLOB), CAST(checksum AS BLOB), base"
MAIL = "id, address, kind, CAST(payload AS BLOB), CAST(checksum AS BLOB)"
# Either column is enough. Otherwise damage to one would hide the run, and its thread would go on from the run before.
STARTED = "(head != 0 OR length(digest) > 0)"
# The runs of a thread start in order, so the search goes back from the head of its queue, and not through all of that.
LAST_STARTED = f"""thread = {{0}} AND {STARTED} AND n < coalesce((
    SELECT n FROM runs INDEXED BY runs_unfinished
    WHERE thread = {{0}} AND status IN ('pending', 'running', 'waiting') AND +status = 'pending' AND NOT {STARTED}
    ORDER BY n LIMIT 1
), 9223372036854775807) ORDER BY n DESC LIMIT 1"""
UNFINISHED_OF_THREAD = "INDEXED BY runs_unfinished WHERE thread = ? AND status IN ('pending', 'running', 'waiting')"
# The children, of both kinds, that are not in the sum of the run with this id. It uses the index `runs_unsummed`.
UNSUMMED_CHILDREN = "coalesce(parent_id, starter_id) = {} AND summed = 0"
UNREAD = b"a body that was too long to read"  # it is told from a stored one by `is`
LABELS_OF_THREAD = """SELECT coalesce(labels, '{{}}') FROM (
    SELECT labels FROM (SELECT labels FROM runs WHERE thread = {0} LIMIT 1) AS of_run
    UNION ALL SELECT labels FROM (SELECT labels FROM signals WHERE thread = {0} LIMIT 1) AS of_signal
) AS either ORDER BY labels IS NULL LIMIT 1"""
# The priorities that root runs have, highest first. The queue is read at each, so that no timer is ever passed over.
LEVELS = """WITH RECURSIVE levels (level) AS (
    SELECT max(priority) FROM runs INDEXED BY runs_by_due WHERE due IS NOT NULL
    UNION ALL SELECT (SELECT max(priority) FROM runs INDEXED BY runs_by_due WHERE due IS NOT NULL AND priority < level)
    FROM levels WHERE level IS NOT NULL
)"""


def at_most(limit: int | None) -> int:
    return 2**62 if limit is None or limit < 0 else min(limit, 2**62)


class Queries(ABC):
    """Each read sees one committed moment. Inside a transaction, it also sees that transaction's writes."""

    def run(self, run_id: str) -> RunRow | None:
        return next(iter(self._runs("WHERE id = ?", run_id)), None)

    def last_started(self, thread: str) -> RunRow | None:
        return next(iter(self._runs(f"WHERE {LAST_STARTED.format('?1')}", thread)), None)

    def started_before(self, run: RunRow) -> RunRow | None:
        """The run whose records come just before this one's in their thread's journal."""
        earlier = f"thread = ? AND n < (SELECT n FROM runs WHERE id = ?) AND {STARTED}"
        return next(iter(self._runs(f"WHERE {earlier} ORDER BY n DESC LIMIT 1", run.thread, run.id)), None)

    def first_with_signature(self, run: RunRow) -> RunRow | None:
        """The first run that started on this one's thread and has the same signature."""
        same = f"thread = ? AND signature = ? AND {STARTED}"
        return next(iter(self._runs(f"WHERE {same} ORDER BY n LIMIT 1", run.thread, run.signature)), None)

    def first_unfinished(self, thread: str) -> RunRow | None:
        """The run that has the thread, or is next in its queue."""
        return next(iter(self._runs(f"{UNFINISHED_OF_THREAD} ORDER BY n LIMIT 1", thread)), None)

    def journal_bytes(self, run: RunRow) -> int:
        """The size of a thread's records up to the end of one run. It counts them, so it is for short threads."""
        of_run = "SELECT sum(length(body)) FROM records WHERE run = runs.n"
        up_to = "thread = ? AND n <= (SELECT n FROM runs WHERE id = ?)"
        return int(self._rows(f"SELECT sum(({of_run})) FROM runs WHERE {up_to}", run.thread, run.id)[0][0] or 0)

    def first_record(self, run: RunRow) -> RecordRow | None:
        """The first of a run's own records that has not been pruned."""
        return next(iter(self._records_of(run, "ASC", 1, None)), None)

    def last_records(self, run: RunRow, count: int | None, *, longest: int | None = None) -> list[RecordRow]:
        """The last of a run's own records as far as this row's `head`, oldest first.

        A body of more than `longest` bytes is not read, and is `UNREAD` instead.
        """
        return self._records_of(run, "DESC", count, longest)[::-1]

    def _records_of(self, run: RunRow, order: str, count: int | None, longest: int | None) -> list[RecordRow]:
        rows = self._rows(
            "SELECT id, seq, at,"
            " CASE WHEN length(body) > CAST(? AS BIGINT) THEN NULL ELSE CAST(coalesce(body, '') AS BLOB) END,"
            " CAST(digest AS BLOB) FROM records WHERE run = (SELECT n FROM runs WHERE id = ?) AND seq <= ?"
            f" ORDER BY id {order} LIMIT ?",
            *(at_most(longest), run.id, run.head, at_most(count)),
        )
        return [
            RecordRow(offset, run.id, seq, at, UNREAD if body is None else body, digest)
            for offset, seq, at, body, digest in rows
        ]

    def key_salt(self) -> str:
        """Random, and kept by backups and copies. With it, one key gives other run ids in another workspace."""
        return str(self._rows("SELECT salt FROM key_salt")[0][0])

    def labels_of(self, thread: str) -> str | None:
        """The labels that a thread's first run or signal gave it. None if it has had neither."""
        rows = self._rows(LABELS_OF_THREAD.format("?1"), thread)
        return rows[0][0] if rows else None

    def signalled_threads(self, labels: Labels) -> list[str]:
        """Those that have all of these labels and a kept signal. The others are found by their runs."""
        rows = self._rows("SELECT DISTINCT thread, labels FROM signals WHERE labels IS NOT NULL")
        return [thread for thread, stored in rows if has_labels(stored, labels)]

    def threads(self, after: str, limit: int) -> list[str]:
        """Thread names in order, starting after this one."""
        rows = self._rows("SELECT DISTINCT thread FROM runs WHERE thread > ? ORDER BY thread LIMIT ?", after, limit)
        return [thread for (thread,) in rows]

    def question(self, question_id: str) -> QuestionRow | None:
        rows = self._rows(f"SELECT {QUESTION} FROM questions WHERE id = ?", question_id)
        return QuestionRow._make(rows[0]) if rows else None

    def closed_questions(self, run_id: str, now: float) -> list[QuestionRow]:
        """Those that were answered, withdrawn or have expired, in the order asked."""
        closed = "run_id = ? AND (+status != 'open' OR expires_at <= ?)"
        rows = self._rows(f"SELECT {QUESTION} FROM questions WHERE {closed} ORDER BY +n", run_id, float(now))
        return [QuestionRow._make(row) for row in rows]

    def awaited_signals(self, run_id: str, now: float) -> list[str]:
        rows = self._rows(
            "SELECT name FROM listeners WHERE run_id = ? AND (until IS NULL OR until > ?)", run_id, float(now)
        )
        return [name for (name,) in rows if name != JOINED]

    def has_signal(self, threads: Sequence[str], names: Sequence[str]) -> bool:
        """Whether a signal with one of these names is kept for one of these threads."""
        among = [", ".join("?" * len(each)) for each in (threads, names)]
        where = "thread IN ({}) AND name IN ({}) AND run_id IS NULL".format(*among)
        return bool(self._rows(f"SELECT 1 FROM signals WHERE {where} LIMIT 1", *threads, *names))

    def mail(self, run_id: str) -> list[Mail]:
        return [Mail._make(row) for row in self._rows(f"SELECT {MAIL} FROM mail WHERE run_id = ? ORDER BY id", run_id)]

    def listeners(self, run_id: str) -> list[ListenerRow]:
        rows = self._rows(f"SELECT {LISTENER} FROM listeners WHERE run_id = ?", run_id)
        return [ListenerRow._make(row) for row in rows]

    def signals(self, after: int, limit: int) -> list[Signal]:
        """The kept signals of every thread, oldest first, starting after this `n`."""
        rows = self._rows(
            f"SELECT {SIGNAL} FROM signals WHERE n > ? AND run_id IS NULL ORDER BY n LIMIT ?", after, limit
        )
        return [Signal._make(row) for row in rows]

    def snapshots(self, thread: str) -> list[Snapshot]:
        rows = self._rows(f"SELECT {SNAPSHOT} FROM snapshots WHERE thread = ? ORDER BY seq", thread)
        return [Snapshot._make(row) for row in rows]

    def owned(self, owner: str) -> dict[str, bool]:
        """The runs that an owner holds, each with whether it has mail."""
        rows = self._rows(
            "SELECT id, EXISTS (SELECT 1 FROM mail WHERE run_id = runs.id) FROM runs WHERE owner = ?", owner
        )
        return {run_id: bool(has_mail) for run_id, has_mail in rows}

    def deletions(self, after: int) -> list[Deletion]:
        """The deleted runs past this `n`, in order."""
        rows = self._rows(f"SELECT {', '.join(Deletion._fields)} FROM deletions WHERE n > ? ORDER BY n", after)
        return [Deletion._make(row) for row in rows]

    def dropped_after(self, mark: Sequence[Any] | None) -> tuple[list[str] | None, list[Any]]:
        """The ids of the queued runs that have ended with no record since a mark, and the mark to ask with next.

        The ids are None if there is no mark, or if it is not one of this database's. Any run may have ended then.
        """
        number, run_id = mark or (0, "")
        since = "SELECT n, run_id FROM dropped WHERE n >= ? AND n <= ? ORDER BY n"
        rows = self._rows(since, number, at_most(None))
        if rows and rows[-1][0] - max(number, 1) >= len(rows):  # a gap may be a commit that is under way
            self._wait_for_writers("dropped")
            rows = self._rows(since, number, rows[-1][0])
        is_ours = mark and (not number or (rows and tuple(rows[0]) == (number, run_id)))
        ids = [each for n, each in rows if n > number] if is_ours else None
        return ids, list(rows[-1]) if rows else [0, ""]

    def used_ids(self, ids: Sequence[str]) -> dict[str, bool]:
        """Map each id to True if a run has it, or False if a deleted run had it. An unused id is left out."""
        marks = ", ".join(f"?{number}" for number in range(1, len(ids) + 1))
        rows = self._rows(
            f"SELECT run_id, 0 FROM deletions WHERE run_id IN ({marks})"
            f" UNION ALL SELECT id, 1 FROM runs WHERE id IN ({marks}) ORDER BY 2",
            *ids,
        )
        return {run_id: bool(exists) for run_id, exists in rows}

    def count_queued(self, now: float) -> list[tuple[str, int, float | None]]:
        """For each graph, how many root runs wait for a worker or for their turn, and when the first fell due.

        The time is None if all are behind others on their threads. A run that was let go midway has a `due` of 0.
        """
        return self._rows(
            "SELECT name, count(*), min(since) FROM ("
            " SELECT +graph AS name, CASE WHEN due = 0 THEN updated_at ELSE due END AS since"
            " FROM runs INDEXED BY runs_by_due WHERE due <= ? AND +owner IS NULL UNION ALL"
            " SELECT +graph, NULL FROM runs INDEXED BY runs_by_status WHERE status = 'pending' AND due IS NULL"
            ") queued GROUP BY name",
            float(now),
        )

    def count_questions(self, now: float) -> list[tuple[str, int, float]]:
        """For each graph, how many questions are open and have not expired by `now`, and when the first was asked."""
        return self._rows(
            "SELECT (SELECT graph FROM runs WHERE runs.id = run_id), count(*), min(created_at)"
            " FROM questions INDEXED BY questions_open"
            " WHERE status = 'open' AND (expires_at IS NULL OR expires_at > ?) GROUP BY 1",
            float(now),
        )

    def first_record_time(self, after: int) -> float | None:
        """When the first record past an offset was written, if there is one."""
        rows = self._rows("SELECT at FROM records WHERE id > ? AND run != 0 ORDER BY id LIMIT 1", after)
        return rows[0][0] if rows else None

    def ping(self) -> None:
        """Raise `StorageError` unless the runs can be read."""
        self._rows("SELECT max(n) FROM runs")

    def damage(self) -> list[str]:
        """Describe each fault that an integrity check finds."""
        [(strays,)] = self._rows(
            "SELECT count(*) FROM records WHERE run != 0 AND NOT EXISTS (SELECT 1 FROM runs WHERE n = run)"
        )
        return [f"the run that {strays} records belong to is missing"] if strays else []

    @abstractmethod
    def is_alive(self, owner: str | None) -> bool:
        """A token that has died stays dead."""

    @abstractmethod
    def runs_by_id(self, ids: Sequence[str]) -> dict[str, RunRow]:
        """The runs that have these ids. A missing one is left out."""

    @abstractmethod
    def tree(self, run_id: str) -> Tree: ...

    @abstractmethod
    def brief_tree(self, run_id: str) -> Tree:
        """The tree without the completed runs that have been summed up. Its size follows what is still going on."""

    def brief_trees(self, ids: Sequence[str]) -> list[Tree]:
        """Those of these runs, in their order. A run that has been deleted is left out."""
        trees = []
        for run_id in ids:
            with suppress(NotFound):
                trees.append(self.brief_tree(run_id))
        return trees

    @abstractmethod
    def read(self, run_id: str, snapshot_at: int | None = None) -> Stored:
        """The newest snapshot at or before a position (or else the base one) and the records from there on."""

    @abstractmethod
    def follow(self, after: int, limit: int, run_id: str | None = None) -> list[RecordRow]:
        """Records past an offset, in order: of a run and its descendants, or of every run.

        All that was committed before the call is there, and none with a lower offset than the last can still turn up.
        """

    @abstractmethod
    def due(
        self,
        now: float,
        *,
        graphs: Mapping[str, int] | None = None,
        skip: Collection[str] = (),
        among: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> list[RunRow]:
        """Root runs that can go on and have no living owner: highest priority first, and then longest overdue.

        `graphs` has the names to look for, each with the highest version to accept. `skip` has ids to leave out,
        and `among` the only ids to look at.
        """

    @abstractmethod
    def _can_go_on(self, now: float, graphs: Mapping[str, int] | None, skip: Collection[str]) -> tuple[str, list[Any]]:
        """The condition of `due` for a row of `runs`, with its values. They are ?1 to ?4, and ?1 is `now`."""

    @abstractmethod
    def _rows(self, sql: str, *values: Any) -> list[Any]: ...

    def _wait_for_writers(self, table: str) -> None:  # noqa: B027
        """Wait for the transactions that are writing to a table now. With one writer at a time there is no need."""

    def _tree_of(self, rows: list[RunRow], questions: list[QuestionRow], *, brief: bool = False) -> Tree:
        """From a run's descendants of both kinds, parents first, and all their open questions."""
        if brief and any(row.below is not None and not Sum.below(row) for row in rows):
            return self.tree(rows[0].id)  # a sum is only a shortcut, so a damaged one is passed over
        kind = BriefTree if brief else Tree
        if not any(row.starter_id for row in rows[1:]):
            return kind(rows, questions)
        runs, background = _split(rows, ())
        awaited = {row.id for row in runs}
        if not awaited.issuperset(question.run_id for question in questions):
            awaited = {row.id for row in _split(rows, self._joined_from(rows))[0]}
        return kind(runs, [question for question in questions if question.run_id in awaited], background)

    def _joined_from(self, rows: list[RunRow]) -> set[str]:
        unfinished = (row.id for row in rows if row.status in ("running", "waiting"))
        return {each.thread for run_id in unfinished for each in self.listeners(run_id) if each.name == JOINED}

    def _runs(self, clauses: str, *values: Any) -> list[RunRow]:
        return [RunRow._make(row) for row in self._rows(f"SELECT {RUN} FROM runs {clauses}", *values)]


def _split(rows: list[RunRow], joined: Collection[str]) -> tuple[list[RunRow], list[RunRow]]:
    """The first run with those that it waits for, and the others."""
    near, others = {rows[0].id: rows[0]}, []
    for row in rows[1:]:
        if row.parent_id in near or (row.id in joined and row.starter_id in near):
            near[row.id] = row
        else:
            others.append(row)
    return list(near.values()), others
