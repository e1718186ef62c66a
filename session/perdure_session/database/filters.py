"""Finds sessions by exact values and by labels.

No planner knows how rare one value is. So one filter is chosen here to lead a query, and only it may use an index.
"""

from collections.abc import Sequence
from typing import Any

from perdure_checkpoint.storage import Label, Labels, checked_labels

from .sql import Sql

Clause = tuple[str, list[Any]]  # SQL and its values

_IS_LABEL = "name = ? AND value = ?"
# Not EXISTS, which the planners turn into a join that reads each session's row first.
_HAS_LABEL = "(SELECT other.value FROM session_labels AS other WHERE other.session = {} AND other.name = ?) = ?"
_JOIN = " CROSS JOIN sessions ON number = session"
_FIRST_SAMPLE = 64


class SessionFilter:
    """Give the columns with the most selective first. A value of None is no filter."""

    def __init__(self, con: Sql, labels: Labels | None, **equal: str | bool | None) -> None:
        self._equal = {column: value for column, value in equal.items() if value is not None}
        self.labels = [] if labels is None else list(checked_labels(labels).items())
        self.is_empty = not (self._equal or self.labels)
        lists: list[Clause] = [(f"session_labels WHERE {_IS_LABEL}", list(label)) for label in self.labels]
        lists += [(f"sessions WHERE {_condition(*each, True)}", [each[1]]) for each in self._equal.items()][:1]
        self._leading_label = [*self.labels, None][shortest(con, lists)]

    def rows(self) -> Clause:
        """What follows FROM in a query for the sessions that pass."""
        if not self._leading_label:
            condition, values = self.condition(is_indexed=True)
            return f"sessions WHERE {condition}", values
        condition, values = self.condition(without=self._leading_label)
        return f"session_labels{_JOIN} WHERE {_IS_LABEL} AND {condition}", [*self._leading_label, *values]

    def condition(self, *, is_indexed: bool = False, without: Label | None = None) -> Clause:
        """For a row of `sessions`. With `without`, it is joined to that label's row of `session_labels`."""
        labels = [label for label in self.labels if label != without]
        has_label = _HAS_LABEL.format("session_labels.session" if without else "number")
        conditions = [_condition(*each, is_indexed and place == 0) for place, each in enumerate(self._equal.items())]
        values = [*self._equal.values(), *(part for label in labels for part in label)]
        return " AND ".join(conditions + [has_label] * len(labels)) or "true", values

    def newest(self) -> Clause:
        """A query for the numbers of the sessions that pass, newest first."""
        rows, values = self.rows()
        order = "began DESC, session DESC" if self._leading_label else "started_at DESC, number DESC"
        return f"SELECT number FROM {rows} ORDER BY {order}", values

    def count(self) -> Clause:
        rows, values = self.rows()
        if not self.labels and self._equal.keys() <= {"status"}:
            return f"SELECT sum(total) FROM session_counts WHERE {self.condition(is_indexed=True)[0]}", values
        if not self._equal:
            rows = rows.replace(_JOIN, "")
        return f"SELECT count(*) FROM {rows}", values


def shortest(con: Sql, lists: Sequence[Clause]) -> int:
    """Which of these has the fewest rows, counting just far enough to tell."""
    most = _FIRST_SAMPLE
    while len(lists) > 1:
        columns = ", ".join(f"(SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT {most}) AS few)" for rows, _ in lists)
        counts: tuple[int, ...] = con.execute(f"SELECT {columns}", [each for _, own in lists for each in own]).get
        if min(counts) < most:
            return counts.index(min(counts))
        most *= 8
    return 0


def _condition(column: str, value: object, is_indexed: bool) -> str:
    """It has one `?`, for the value."""
    if column == "imported" and value and is_indexed:
        return "number IN (SELECT session FROM imports WHERE ? = 1)"
    if column == "imported":
        return "(SELECT count(*) FROM imports WHERE imports.session = number) = ?"
    if column != "tool_name":
        return f"{column} = ?" if is_indexed else f"+{column} = ?"
    if is_indexed:
        return "number IN (SELECT session FROM tool_calls WHERE tool_name = ?)"
    return "EXISTS (SELECT 1 FROM tool_calls WHERE tool_name = ? AND session = number)"
