"""Lists and searches sessions.

The terms of a query may match in different entries of a session, so no index can intersect them. The rarest term
gives the candidates and the others narrow them. Neither database's own ranking is used, since each reads every match.
"""

import math
from collections import Counter
from typing import Literal

from ..database import (
    DEFAULT_PAGE,
    Listed,
    Sql,
    Store,
    WordIndex,
    require_choice,
    storable,
    terms_of,
    window,
    word_index,
)
from .records import SearchPage, SessionPage, SessionStatus
from .sessions import SESSIONS, by_number
from .snippets import best_snippets, saturated

SearchOrder = Literal["newest", "relevance"]

_FEW = 1000


class _Filters:
    """Exact filters, the most selective first. Only that one may use an index, since SQLite cannot tell them apart."""

    def __init__(self, **equal: str | None) -> None:
        self.given = {column: value for column, value in equal.items() if value is not None}
        self.values = list(self.given.values())

    def sql(self, *, indexed: bool = True) -> str:
        conditions = [_condition(column, indexed and place == 0) for place, column in enumerate(self.given)]
        return " AND ".join(conditions) or "true"


def _condition(column: str, indexed: bool) -> str:
    if column != "tool_name":
        return f"{column} = ?" if indexed else f"+{column} = ?"
    if indexed:
        return "number IN (SELECT session FROM tool_calls WHERE tool_name = ?)"
    return "EXISTS (SELECT 1 FROM tool_calls WHERE tool_name = ? AND session = number)"


class Search(Store):
    def list_sessions(
        self,
        *,
        limit: int = DEFAULT_PAGE,
        offset: int = 0,
        status: SessionStatus | None = None,
        parent_session_id: str | None = None,
    ) -> SessionPage:
        """Sessions, newest first, and 500 at most."""
        require_choice(status, SessionStatus, "status")
        with self._read() as con:
            return _listing(con, _Filters(parent_session_id=parent_session_id, status=status), *window(limit, offset))

    def search_sessions(
        self,
        query: str | None = None,
        *,
        agent_id: str | None = None,
        tool_name: str | None = None,
        source_channel: str | None = None,
        parent_session_id: str | None = None,
        status: SessionStatus | None = None,
        thread_id: str | None = None,
        order: SearchOrder = "newest",
        limit: int = DEFAULT_PAGE,
        offset: int = 0,
    ) -> SearchPage:
        """The sessions that pass every filter and hold every term of `query`, which is plain text."""
        require_choice(status, SessionStatus, "status")
        require_choice(order, SearchOrder, "order")
        limit, offset = window(limit, offset)
        query = "" if query is None else storable(query, "query").strip()
        filters = _Filters(
            parent_session_id=parent_session_id,
            thread_id=thread_id,
            tool_name=tool_name,
            agent_definition_id=agent_id,
            status=status,
            source_channel=source_channel,
        )
        with self._read() as con:
            if not query:
                page = _listing(con, filters, limit, offset)
                return SearchPage(sessions=page.sessions, total=page.total, snippets={s.id: [] for s in page.sessions})
            index = word_index(con)
            if index.is_writing():
                index.catch_up()
            frequencies = _rarest_first(index, terms_of(query))
            scores = _scores(con, frequencies, filters)
            matches = _newest_first(con, list(scores), filters)
            if order == "relevance":
                matches.sort(key=lambda number: -scores[number])
            shown = matches[offset : offset + limit]
            sessions = by_number(con, shown)
            weights = {term: _weight(frequency) for term, frequency in frequencies.items()}
            snippets = dict(zip((s.id for s in sessions), best_snippets(index, shown, weights), strict=True))
            return SearchPage(sessions=sessions, total=len(matches), snippets=snippets)

    def fts_snippet_bytes(self) -> int:
        """How many bytes at the start of each message are indexed."""
        with self._read() as con:
            return word_index(con).snippet_bytes()

    def set_fts_snippet_bytes(self, size: int) -> None:
        """Set how much of each later message is indexed, for every process that uses the workspace."""
        with self._write() as con:
            word_index(con).set_snippet_bytes(size)

    def reindex_fts(self) -> int:
        """Rebuild the index at the current snippet size, and count its entries."""
        with self._write() as con:
            return word_index(con).rebuild()


def _listing(con: Sql, filters: _Filters, limit: int, offset: int) -> SessionPage:
    where = f"WHERE {filters.sql()}"
    order = "ORDER BY started_at DESC, number DESC LIMIT ? OFFSET ?"
    sessions = SESSIONS.select(con, f"{where} {order}", [*filters.values, limit, offset])
    count = "sum(total) FROM session_counts" if filters.given.keys() <= {"status"} else "count(*) FROM sessions"
    return SessionPage(sessions=sessions, total=con.execute(f"SELECT {count} {where}", filters.values).get)


def _rarest_first(index: WordIndex, terms: list[str]) -> dict[str, int]:
    """Each term's frequency, counted just far enough to tell the rarest. Empty if some term occurs nowhere."""
    most = _FEW
    while terms:
        frequencies = {}
        for term in terms:
            frequencies[term] = index.frequency(term, most)
            if not frequencies[term]:
                return {}
        if len(terms) == 1 or min(frequencies.values()) < most:
            return dict(sorted(frequencies.items(), key=lambda pair: pair[1]))
        most *= 8
    return {}


def _scores(con: Sql, frequencies: dict[str, int], filters: _Filters) -> dict[int, float]:
    """The relevance of each session that holds every term. Some may yet fail the filters."""
    if not frequencies:
        return {}
    index = word_index(con)
    scores = _few_passing(con, filters) if filters.given and min(frequencies.values()) >= _FEW else None
    for term, frequency in frequencies.items():
        if scores is None:
            hits = index.scan(term)
            scores = dict.fromkeys(hits, 0.0)
        else:
            break_even = len(scores) * index.entries_per_probe
            common = frequency >= break_even or (frequency >= _FEW and index.frequency(term, break_even) == break_even)
            hits = Counter(session for session, _ in index.entries(term, scores)) if common else index.scan(term)
        weight = _weight(frequency)
        scores = {
            number: score + weight * saturated(hits[number]) for number, score in scores.items() if number in hits
        }
    return scores or {}


def _few_passing(con: Sql, filters: _Filters) -> dict[int, float] | None:
    """The sessions that pass the filters, as candidates, unless they are many."""
    rows = con.execute(f"SELECT number FROM sessions WHERE {filters.sql()} LIMIT {_FEW}", filters.values)
    passing = {number: 0.0 for (number,) in rows}
    return passing if len(passing) < _FEW else None


def _newest_first(con: Sql, numbers: list[int], filters: _Filters) -> list[int]:
    query = f"""
        SELECT number FROM json_each(?) CROSS JOIN sessions ON number = CAST(value AS BIGINT)
        WHERE {filters.sql(indexed=False)} ORDER BY started_at DESC, number DESC
    """
    return [number for (number,) in con.execute(query, [Listed(numbers), *filters.values])]


def _weight(frequency: int) -> float:
    return 1 / math.log2(1 + frequency)
