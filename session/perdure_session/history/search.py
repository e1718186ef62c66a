"""Lists and searches sessions.

The terms of a query may match in different entries of a session, so no index can intersect them. The rarest term
gives the candidates and the others narrow them. Neither database's own ranking is used, since each reads every match.
"""

import math
from collections import Counter
from typing import Literal

from perdure_checkpoint.storage import Labels

from ..database import (
    DEFAULT_PAGE,
    Listed,
    SessionFilter,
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
from .sessions import by_number
from .snippets import best_snippets, saturated

SearchOrder = Literal["newest", "relevance"]

_FEW = 1000


class Search(Store):
    def list_sessions(
        self,
        *,
        limit: int = DEFAULT_PAGE,
        offset: int = 0,
        status: SessionStatus | None = None,
        parent_session_id: str | None = None,
        labels: Labels | None = None,
    ) -> SessionPage:
        """Sessions, newest first, and 500 at most."""
        require_choice(status, SessionStatus, "status")
        with self._read() as con:
            filters = SessionFilter(con, labels, parent_session_id=parent_session_id, status=status)
            return _listing(con, filters, *window(limit, offset))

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
        labels: Labels | None = None,
        order: SearchOrder = "newest",
        limit: int = DEFAULT_PAGE,
        offset: int = 0,
    ) -> SearchPage:
        """The sessions that pass every filter and hold every term of `query`, which is plain text."""
        require_choice(status, SessionStatus, "status")
        require_choice(order, SearchOrder, "order")
        limit, offset = window(limit, offset)
        query = "" if query is None else storable(query, "query").strip()
        with self._read() as con:
            filters = SessionFilter(
                con,
                labels,
                parent_session_id=parent_session_id,
                thread_id=thread_id,
                tool_name=tool_name,
                agent_definition_id=agent_id,
                status=status,
                source_channel=source_channel,
            )
            if not query:
                page = _listing(con, filters, limit, offset)
                return SearchPage(sessions=page.sessions, total=page.total, snippets={s.id: [] for s in page.sessions})
            index = word_index(con)
            if index.is_writing():
                index.catch_up()
            frequencies = _rarest_first(index, terms := terms_of(query))
            candidates, hits = _holding_all(con, frequencies, filters)
            matches = _newest_first(con, candidates, filters)
            if filters.labels and matches:
                # Counted in the matches alone, or a score would tell how often other tenants use a word.
                counts = {term: sum(hits[term][number] for number in matches) for term in terms}
                frequencies = dict(sorted(counts.items(), key=lambda pair: pair[1]))
            weights = {term: 1 / math.log2(1 + frequency) for term, frequency in frequencies.items()}
            if order == "relevance":
                matches.sort(key=lambda number: -sum(weights[term] * saturated(hits[term][number]) for term in weights))
            shown = matches[offset : offset + limit]
            sessions = by_number(con, shown)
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


def _listing(con: Sql, filters: SessionFilter, limit: int, offset: int) -> SessionPage:
    query, values = filters.newest()
    numbers = [number for (number,) in con.execute(f"{query} LIMIT ? OFFSET ?", [*values, limit, offset])]
    is_all = not offset and len(numbers) < limit
    return SessionPage(
        sessions=by_number(con, numbers), total=len(numbers) if is_all else con.execute(*filters.count()).get
    )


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


def _holding_all(
    con: Sql, frequencies: dict[str, int], filters: SessionFilter
) -> tuple[list[int], dict[str, dict[int, int]]]:
    """The sessions that hold every term, and for each term in how many of their entries. Some may fail the filters."""
    if not frequencies:
        return [], {}
    index, hits = word_index(con), dict[str, dict[int, int]]()
    found = _few_passing(con, filters) if not filters.is_empty and min(frequencies.values()) >= _FEW else None
    for term, frequency in frequencies.items():
        if found is None:
            found = list(hits.setdefault(term, index.scan(term)))
            continue
        break_even = len(found) * index.entries_per_probe
        common = frequency >= break_even or (frequency >= _FEW and index.frequency(term, break_even) == break_even)
        hits[term] = Counter(session for session, _ in index.entries(term, found)) if common else index.scan(term)
        found = [number for number in found if number in hits[term]]
    return found or [], hits


def _few_passing(con: Sql, filters: SessionFilter) -> list[int] | None:
    """The sessions that pass the filters, as candidates, unless they are many."""
    rows, values = filters.rows()
    passing = [number for (number,) in con.execute(f"SELECT number FROM {rows} LIMIT {_FEW}", values)]
    return passing if len(passing) < _FEW else None


def _newest_first(con: Sql, numbers: list[int], filters: SessionFilter) -> list[int]:
    condition, values = filters.condition()
    query = f"""
        SELECT number FROM json_each(?) CROSS JOIN sessions ON number = CAST(value AS BIGINT)
        WHERE {condition} ORDER BY started_at DESC, number DESC
    """
    return [number for (number,) in con.execute(query, [Listed(numbers), *values])]
