"""Lists and searches sessions.

The terms of a query may match in different entries of a session, so no index can intersect them. The rarest term
gives the candidates and the others narrow them. Neither database's own ranking is used, since each reads every match.

Each turn of a conversation is a session of its own. So the terms may also be spread over the sessions of one thread,
which then makes one result.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Literal

from perdure_checkpoint.storage import Labels

from ..database import (
    DEFAULT_PAGE,
    Listed,
    SessionFilter,
    Sql,
    Store,
    WordIndex,
    reindex,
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
        thread_id: str | None = None,
        imported: bool | None = None,
        labels: Labels | None = None,
    ) -> SessionPage:
        """Sessions, newest first, and 500 at most."""
        require_choice(status, SessionStatus, "status")
        with self._read() as con:
            filters = SessionFilter(
                con, labels, parent_session_id=parent_session_id, thread_id=thread_id, status=status, imported=imported
            )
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
        imported: bool | None = None,
        labels: Labels | None = None,
        order: SearchOrder = "newest",
        limit: int = DEFAULT_PAGE,
        offset: int = 0,
    ) -> SearchPage:
        """The sessions that pass every filter and hold every term of `query`, which is plain text.

        A thread whose sessions hold the terms only between them is listed once, under the newest that holds any.
        """
        require_choice(status, SessionStatus, "status")
        require_choice(order, SearchOrder, "order")
        limit, offset = window(limit, offset)
        query = "" if query is None else storable(query, "query").strip()
        with self._read_upgraded() if query else self._read() as con:
            filters = SessionFilter(
                con,
                labels,
                parent_session_id=parent_session_id,
                thread_id=thread_id,
                tool_name=tool_name,
                agent_definition_id=agent_id,
                status=status,
                source_channel=source_channel,
                imported=imported,
            )
            if not query:
                page = _listing(con, filters, limit, offset)
                return SearchPage(sessions=page.sessions, total=page.total, snippets={s.id: [] for s in page.sessions})
            index = word_index(con)
            if index.is_writing():
                index.catch_up()
            frequencies = _rarest_first(index, terms := terms_of(query))
            hits = _Hits(index, frequencies)
            results = _results(con, hits, filters) if frequencies else {}
            matches = _newest_first(con, list(results), filters)
            if filters.labels and matches:
                # Counted in the matches alone, or a score would tell how often other tenants use a word.
                counts = {term: sum(hits.count(term, results[number]) for number in matches) for term in terms}
                frequencies = dict(sorted(counts.items(), key=lambda pair: pair[1]))
            weights = {term: 1 / math.log2(1 + frequency) for term, frequency in frequencies.items()}
            if order == "relevance":
                matches.sort(key=lambda n: -sum(weights[t] * saturated(hits.count(t, results[n])) for t in weights))
            shown = matches[offset : offset + limit]
            sessions = by_number(con, shown)
            best = best_snippets(con, [results[number] for number in shown], weights)
            snippets = dict(zip((s.id for s in sessions), best, strict=True))
            return SearchPage(sessions=sessions, total=len(matches), snippets=snippets)

    def fts_snippet_bytes(self) -> int:
        """How many bytes at the start of each message are indexed. By default that is all of them."""
        with self._read() as con:
            return word_index(con).snippet_bytes()

    def set_fts_snippet_bytes(self, size: int) -> None:
        """Set how much of each later message is indexed, for every process that uses the workspace."""
        with self._write() as con:
            word_index(con).set_snippet_bytes(size)

    def reindex_fts(self) -> int:
        """Rebuild the index at the current snippet size, and count its entries."""
        with self._write() as con:
            return reindex(con)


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


class _Hits:
    """In how many entries of a session each term is, looked up only as far as it is asked for."""

    def __init__(self, index: WordIndex, frequencies: dict[str, int]) -> None:
        self.frequencies = frequencies  # rarest first
        self._index = index
        self._counts: dict[str, dict[int, int]] = {term: {} for term in frequencies}
        self._scanned: set[str] = set()

    def holders(self, term: str, among: Collection[int] | None) -> Collection[int]:
        """The sessions that hold a term. They include all of `among` that do, and with None, all that do."""
        if term not in self._scanned:
            if among is not None and self._is_quicker_to_probe(term, len(among)):
                self._counts[term] |= Counter(session for session, _ in self._index.entries(term, among))
            else:
                self._counts[term] = self._index.scan(term)
                self._scanned.add(term)
        return self._counts[term].keys()

    def count(self, term: str, sessions: list[int]) -> int:
        counts = self._counts[term]
        return counts[sessions[0]] if len(sessions) == 1 else sum(counts.get(number, 0) for number in sessions)

    def _is_quicker_to_probe(self, term: str, sessions: int) -> bool:
        frequency, break_even = self.frequencies[term], sessions * self._index.entries_per_probe
        return frequency >= break_even or (frequency >= _FEW and self._index.frequency(term, break_even) == break_even)


def _results(con: Sql, hits: _Hits, filters: SessionFilter) -> dict[int, list[int]]:
    """Under the session that stands for each result, those that hold its terms. Some results may fail the filters."""
    rarest, *others = hits.frequencies
    few = _few_passing(con, filters) if not filters.is_empty and hits.frequencies[rarest] >= _FEW else None
    found = candidates = set(hits.holders(rarest, few))
    for term in others:
        found = found.intersection(hits.holders(term, found))
    results = {number: [number] for number in found}
    threads = [turns for turns in _turns(con, candidates - found, filters) if found.isdisjoint(turns)]
    newest_holders: dict[int, set[int]] = defaultdict(set)  # of each term, by the thread's newest turn
    for term in hits.frequencies:
        holders = hits.holders(term, [turn for turns in threads for turn in turns]) if threads else ()
        threads = [turns for turns in threads if any(turn in holders for turn in turns)]
        for turns in threads:
            newest_holders[turns[0]].add(next(turn for turn in turns if turn in holders))
    for turns in threads:
        sessions = [turn for turn in turns if turn in newest_holders[turns[0]]]
        results[sessions[0]] = sessions
    return results


def _turns(con: Sql, sessions: Collection[int], filters: SessionFilter) -> list[list[int]]:
    """For each thread of these sessions, its sessions that pass the filters, newest first, if there are several."""
    condition, values = filters.condition()
    query = f"""
        SELECT thread_id, number FROM (
            SELECT DISTINCT thread_id AS thread FROM json_each(?) CROSS JOIN sessions ON number = CAST(value AS BIGINT)
        ) AS threads CROSS JOIN sessions ON thread_id = thread
        WHERE {condition} ORDER BY started_at DESC, number DESC
    """
    threads = defaultdict(list)
    for thread, number in con.execute(query, [Listed(sessions), *values]) if sessions else ():
        threads[thread].append(number)
    return [turns for turns in threads.values() if len(turns) > 1]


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
