"""Lists of runs and of open questions, filtered from indexes.

No planner knows how rare one label or word is. So each filter's index is sampled, and the rarest leads the query.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, get_args

from .labels import Labels
from .queries import QUESTION, RUN, Queries, at_most
from .rows import QuestionRow, RunRow, Status

_SAMPLE = 200
# Not EXISTS, which both planners turn into a join. That reads each run's row first, and may not stop at a full page.
_HAS_LABEL = "(SELECT other.value FROM run_labels other WHERE other.run = {} AND other.name = ?) = ?"
_HAS_TERM = "(SELECT true FROM question_terms other WHERE other.question = {} AND other.term = ? LIMIT 1)"
_HAS_PREFIX = _HAS_TERM.replace("= ?", ">= ? AND other.term < ?")

Clause = tuple[str, Sequence[Any]]  # SQL and its values


class Terms(NamedTuple):
    """A question matches if it has each of `exact`, and a term that starts with each of `prefixes`."""

    exact: Sequence[str] = ()
    prefixes: Sequence[str] = ()


class Filters(Queries):
    def runs(
        self,
        *,
        statuses: Collection[Status] = (),
        thread: str | None = None,
        graph: str | None = None,
        labels: Labels | None = None,
        roots_only: bool = False,
        before: str | None = None,
        limit: int | None = None,
    ) -> list[RunRow]:
        """Newest first, starting after the run `before`."""
        if before is not None and not (statuses or thread or graph or labels or roots_only):
            self._wait_for_writers("runs")  # history pages back to the newest run it knows, and never looks there again
        leader = self._leading_label(labels, statuses, graph) if labels and thread is None else None
        number = "run_labels.run" if leader else "n"
        plus = "+" if leader or thread is not None else ""  # keeps the planner off that column's indexes
        where: list[Clause] = [("parent_id IS NULL AND starter_id IS NULL" if roots_only else "true", ())]
        if graph is not None:
            where.append((f"{plus}graph = ?", [graph]))
            statuses = statuses or get_args(Status)  # so that SQLite reads only the newest few of each from the index
        if statuses:
            where.append((f"{plus}status IN ({', '.join('?' * len(statuses))})", list(statuses)))
        for clause, value in (("thread = ?", thread), (f"{number} < (SELECT n FROM runs WHERE id = ?)", before)):
            where += [] if value is None else [(clause, [value])]
        has_label = _HAS_LABEL.format(number)  # which is then checked before the run's row is read
        where += [("name = ? AND value = ?" if each == leader else has_label, each) for each in (labels or {}).items()]
        source = "run_labels JOIN runs ON n = run_labels.run" if leader else "runs"
        condition, values = _all_of(where)
        query = f"SELECT {RUN} FROM {source} WHERE {condition} ORDER BY {number} DESC LIMIT ?"
        return [RunRow._make(row) for row in self._rows(query, *values, at_most(limit))]

    def questions(
        self,
        terms: Terms = Terms(),  # noqa: B008
        *,
        now: float = 0,
        before: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[QuestionRow]:
        """Open questions that have not expired by `now`, newest first: those just older or just newer than one."""
        source, number, where = self._open_questions(terms, now)
        for comparison, question in (("<", before), (">", after)):
            if question is not None:
                where.append((f"{number} {comparison} (SELECT n FROM questions WHERE id = ?)", [question]))
        condition, values = _all_of(where)
        is_upwards = after is not None and before is None
        order = f"{number}{'' if is_upwards else ' DESC'}"
        rows = self._rows(
            f"SELECT {QUESTION} FROM {source} WHERE {condition} ORDER BY {order} LIMIT ?", *values, at_most(limit)
        )
        return [QuestionRow._make(row) for row in (reversed(rows) if is_upwards else rows)]

    def count_matching_questions(self, terms: Terms, now: float) -> int:
        source, _, where = self._open_questions(terms, now)
        condition, values = _all_of(where)
        return int(self._rows(f"SELECT count(*) FROM {source} WHERE {condition}", *values)[0][0])

    def unindexed_questions(self, limit: int) -> list[QuestionRow]:
        """The open questions that format 1 stored, which have no terms."""
        query = (
            f"SELECT {QUESTION} FROM questions INDEXED BY questions_unindexed WHERE status = 'open' AND terms IS NULL"
        )
        return [QuestionRow._make(row) for row in self._rows(f"{query} LIMIT ?", limit)]

    def _open_questions(self, terms: Terms, now: float) -> tuple[str, str, list[Clause]]:
        """Where to select from, the column that orders it, and the conditions."""
        exact, ranges = self._narrowed(terms)

        def conditions(number: str) -> list[Clause]:
            where: list[Clause] = [(_HAS_TERM.format(number), [term]) for term in exact]
            where += [(_HAS_PREFIX.format(number), each) for each in ranges]
            return [*where, ("(expires_at IS NULL OR expires_at > ?)", [float(now)])]

        starting = "SELECT question FROM question_terms WHERE term >= ? AND term < ?"
        # The questions of a prefix come in no order, so it leads only if they are few.
        beyond = self._each([(f"{starting} LIMIT 1 OFFSET {_SAMPLE}", each) for each in ranges])
        if rare := next((each for each, more in zip(ranges, beyond, strict=True) if more is None), None):
            source = f"({starting.replace('SELECT', 'SELECT DISTINCT')}) AS found JOIN questions ON n = found.question"
            return (
                source,
                "found.question",
                [("true", rare), ("+status = 'open'", ()), *conditions("found.question")],
            )
        if not exact:
            return "questions INDEXED BY questions_open", "n", [("status = 'open'", ()), *conditions("n")]
        having = "SELECT question FROM question_terms WHERE term = ? ORDER BY question DESC"
        leader = exact.pop(self._rarest([(having, [term]) for term in exact]))
        where = [("term = ?", [leader]), *conditions("question_terms.question")]
        return "question_terms JOIN questions ON n = question", "question", where

    def _narrowed(self, terms: Terms) -> tuple[list[str], list[tuple[str, str]]]:
        """The exact terms and the ranges of terms to look for. A prefix that only one word has is as good as exact."""
        ranges = [(prefix, f"{prefix}\U0010ffff") for prefix in terms.prefixes]
        end = "SELECT term FROM question_terms WHERE term >= ? AND term < ? ORDER BY term {} LIMIT 1"
        ends = self._each([(end.format(order), each) for each in ranges for order in ("ASC", "DESC")])
        exact, wide = list(terms.exact), []
        for each, first, last in zip(ranges, ends[::2], ends[1::2], strict=True):
            if first == last:
                exact.append(first or each[0])
            else:
                wide.append(each)
        return exact, wide

    def _leading_label(self, labels: Labels, statuses: Collection[Status], graph: str | None) -> tuple[str, str] | None:
        """None if the runs of that status or graph are rarer than those of any label."""
        labelled = "SELECT run FROM run_labels WHERE name = ? AND value = ? ORDER BY run DESC"
        samples: list[Clause] = [(labelled, label) for label in labels.items()]
        if graph is not None:
            among = list(statuses or get_args(Status))
            condition = f"graph = ? AND status IN ({', '.join('?' * len(among))})"
            samples.append((f"SELECT n FROM runs WHERE {condition} ORDER BY n DESC", [graph, *among]))
        elif len(statuses) == 1:
            samples.append(("SELECT n FROM runs WHERE status = ? ORDER BY n DESC", list(statuses)))
        return [*labels.items(), None][self._rarest(samples)]

    def _rarest(self, newest_first: list[Clause]) -> int:
        """Which of these lists of row numbers has to go furthest back to fill a sample."""
        if len(newest_first) == 1:
            return 0
        reached = self._each([(f"{query} LIMIT 1 OFFSET {_SAMPLE}", values) for query, values in newest_first])
        return min(range(len(reached)), key=lambda index: reached[index] or 0)

    def _each(self, queries: list[Clause]) -> Sequence[Any]:
        """The one value that each query gives, or None."""
        if not queries:
            return []
        columns = ", ".join(f"({query})" for query, _ in queries)
        row: Sequence[Any] = self._rows(f"SELECT {columns}", *(value for _, values in queries for value in values))[0]
        return row


def _all_of(clauses: list[Clause]) -> tuple[str, list[Any]]:
    return " AND ".join(sql for sql, _ in clauses), [value for _, values in clauses for value in values]
