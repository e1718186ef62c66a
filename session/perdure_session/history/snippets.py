"""Chooses and cuts the passages that show why a session matched."""

import heapq
import json
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from ..database import NUMBERS, Entry, Listed, Sql, find_terms, joined, row_of, word_index
from .records import Snippet

_SHOWN = 3
_LEAD, _WIDTH = 50, 200  # Characters before the first match, and in all.
_USUAL_LENGTH = 400
_BEFORE = "(SELECT count(*) FROM {} AS earlier WHERE earlier.session = hit.session AND earlier.id < hit.{})"
_CALL_OFFSET = f"""CASE WHEN message_id IS NULL THEN {_BEFORE.format("tool_calls", "id")}
    ELSE {_BEFORE.format("messages", "message_id")} END"""
# For each table: its key, its row's session, and the snippet's message, offset and question.
_PLACES = {
    "sessions": ("number", "hit.number", "NULL, NULL, NULL"),
    "messages": ("id", "hit.session", f"id, {_BEFORE.format('messages', 'id')}, NULL"),
    "tool_calls": ("id", "hit.session", f"message_id, {_CALL_OFFSET}, NULL"),
    "session_questions": ("id", "hit.session", "NULL, NULL, question"),
}

Spans = dict[str, list[tuple[int, int]]]


def saturated(count: int, relative_length: float = 1.0) -> float:
    """BM25's curve: each repeat of a term adds less, and a match in a short text counts for more."""
    return count * 2.2 / (count + 1.2 * (0.25 + 0.75 * relative_length))


def best_snippets(con: Sql, results: Sequence[Sequence[int]], weights: dict[str, float]) -> list[list[Snippet]]:
    """For the sessions of each result, the entries that hold the most and rarest terms, best first."""
    index, sessions = word_index(con), list(chain.from_iterable(results))
    estimates: dict[int, dict[int, float]] = {session: defaultdict(float) for session in sessions}
    for term, weight in weights.items() if sessions else ():
        for session, entry in index.entries(term, sessions):
            estimates[session][entry] += weight
    finalists = [
        (s, entry) for s, own in estimates.items() for entry in heapq.nlargest(2 * _SHOWN, own, key=own.__getitem__)
    ]
    places, texts = _places(con, finalists), index.texts(finalists)
    hits = defaultdict(list)
    for key in finalists:
        hits[key[0]].append(_hit(texts[key], weights, places[row_of(key)]))
    return [_best([_without_repeats(hits[session]) for session in result]) for result in results]


class _Hit(NamedTuple):
    snippet: Snippet
    terms: set[str]


def _hit(text: str, weights: dict[str, float], place: dict[str, Any]) -> _Hit:
    found = find_terms(list(weights), text := unicodedata.normalize("NFC", text))
    score = sum(weights[term] * saturated(len(spans), len(text) / _USUAL_LENGTH) for term, spans in found.items())
    passage, matches = _passage(text, found)
    return _Hit(Snippet(text=passage, matches=matches, score=score, **place), set(found))


def _without_repeats(hits: list[_Hit]) -> list[Snippet]:
    """A session's snippets, best first. A call's arguments are also in the message that asked for it, and show once."""
    calls = [(snippet.message_id, terms) for snippet, terms in hits if snippet.source == "tool_call"]
    kept = [
        snippet
        for snippet, terms in hits
        if snippet.source != "message" or not any(id == snippet.message_id and terms <= own for id, own in calls)
    ]
    return sorted(kept, key=lambda snippet: -snippet.score)


def _best(by_session: list[list[Snippet]]) -> list[Snippet]:
    """Each session's best is taken before any one's second, so that a thread's result shows all its terms."""
    in_turn = [snippet for rank in zip_longest(*by_session) for snippet in rank if snippet]
    return sorted(in_turn[:_SHOWN], key=lambda snippet: -snippet.score)


def _places(con: Sql, entries: Sequence[Entry]) -> dict[tuple[str, int], dict[str, Any]]:
    """The fields of a snippet that say where it is, by its row."""
    keys, places = defaultdict(list), {}
    for table, key in map(row_of, entries):
        keys[table].append(key)
    for table, own in keys.items():
        column, session, fields = _PLACES[table]
        query = f"""SELECT {column}, (SELECT id FROM sessions WHERE number = {session}), {fields}
            FROM {table} AS hit WHERE {column} IN {NUMBERS}"""
        for key, session_id, message_id, offset, question in con.execute(query, [Listed(own)]):
            places[table, key] = {
                "source": table.removeprefix("session_").removesuffix("s"),
                "source_id": None if table == "sessions" else key,
                "session_id": session_id,
                "message_id": message_id,
                "offset": offset,
                "question_id": question and json.loads(question).get("id"),
            }
    return places


def _passage(text: str, found: Spans) -> tuple[str, list[tuple[int, int]]]:
    """The text around the first term found, which is the rarest, and the matches inside it."""
    first, last = next(iter(found.values()))[0] if found else (0, 0)
    start = max(0, min(first - _LEAD, len(text) - _WIDTH))
    end = max(last, start + _WIDTH)
    if start and (space := text.find(" ", start, first)) >= 0:
        start = space + 1
    if end < len(text) and (space := text.rfind(" ", last, end)) >= 0:
        end = space
    before, after = "…" if start else "", "…" if end < len(text) else ""
    shift = len(before) - start
    inside = joined(span for spans in found.values() for span in spans if start <= span[0] < span[1] <= end)
    return before + text[start:end] + after, [(left + shift, right + shift) for left, right in inside]
