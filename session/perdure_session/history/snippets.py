"""Chooses and cuts the passages that show why a session matched."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from ..database import WHOLE, WordIndex, composed, find_terms
from .records import Snippet

_SHOWN = 3
_LEAD, _WIDTH = 50, 200  # Characters before the first match, and in all.
_USUAL_LENGTH = 400

Spans = dict[str, list[tuple[int, int]]]


def saturated(count: int, relative_length: float = 1.0) -> float:
    """BM25's curve: each repeat of a term adds less, and a match in a short text counts for more."""
    return count * 2.2 / (count + 1.2 * (0.25 + 0.75 * relative_length))


def best_snippets(index: WordIndex, sessions: Sequence[int], weights: dict[str, float]) -> list[list[Snippet]]:
    """For each session, the entries that hold the most and rarest terms, best first."""
    estimates: dict[int, dict[int, float]] = {session: defaultdict(float) for session in sessions}
    for term, weight in weights.items() if sessions else ():
        for session, entry in index.entries(term, sessions):
            estimates[session][entry] += weight
    finalists = [
        (s, entry) for s, own in estimates.items() for entry in heapq.nlargest(2 * _SHOWN, own, key=own.__getitem__)
    ]
    texts = index.texts(finalists, index.snippet_bytes()) if finalists else {}
    snippets = {key: _snippet(key[1], texts[key], weights) for key in finalists}
    # More of a message may have been indexed than is now.
    for key, text in index.texts((key for key in finalists if not snippets[key].matches), WHOLE).items():
        snippets[key] = _snippet(key[1], text, weights)
    best = defaultdict(list)
    for (session, _), snippet in sorted(snippets.items(), key=lambda item: -item[1].score):
        best[session].append(snippet)
    return [best[session][:_SHOWN] for session in sessions]


def _snippet(entry: int, text: str, weights: dict[str, float]) -> Snippet:
    source_id, is_call = divmod(entry, 2)
    source: Literal["session", "message", "tool_call"] = "tool_call" if is_call else "message" if entry else "session"
    found = find_terms(list(weights), text := composed(text))
    score = sum(weights[term] * saturated(len(spans), len(text) / _USUAL_LENGTH) for term, spans in found.items())
    passage, matches = _passage(text, found)
    return Snippet(source=source, source_id=source_id or None, text=passage, matches=matches, score=score)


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
    matches: list[tuple[int, int]] = []
    for left, right in sorted(span for spans in found.values() for span in spans if start <= span[0] < span[1] <= end):
        if matches and left + shift < matches[-1][1]:
            matches[-1] = (matches[-1][0], max(matches[-1][1], right + shift))
        else:
            matches.append((left + shift, right + shift))
    return before + text[start:end] + after, matches
