"""The terms that an open question is indexed under, and those that a filter looks for. They are stored."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from perdure_checkpoint.codec import Json
from perdure_checkpoint.storage import Labels, RunRow, Terms, decode_labels
from perdure_checkpoint.system import fold

MOST_INDEXED, MOST_SOUGHT = 1000, 16  # words of a question, and of a filter's text
_LONGEST_WORD, _LONGEST_TEXT = 40, 100_000
_NUMBER = re.compile(r"(?<=\D)\d+")


def terms_of(body: Json, lineage: Sequence[RunRow]) -> str:
    """`lineage` is the run that asks, and then its ancestors."""
    threads = [run.thread for run in lineage]
    terms = [_exact("kind", body["kind"]), *(_exact("thread", thread) for thread in threads)]
    terms += [_exact("graph", run.graph) for run in lineage]
    terms += [_exact("label", *label) for label in decode_labels(lineage[0].labels).items()]
    named = [run.thread for run in lineage if run.thread != run.id or not run.parent_id]
    texts = _texts([*named, body.get("tool"), body["prompt"], body.get("arguments")])
    words = list(islice(dict.fromkeys(word for text in texts for word in _words(text)), MOST_INDEXED))
    # So that 1042 finds ORD1042.
    terms += [f"w{each}" for word in words for each in (word, *_NUMBER.findall(word)[:2])]
    return json.dumps(dict.fromkeys(terms, 0), ensure_ascii=False, separators=(",", ":"))


def terms_sought(labels: Labels, text: str | None, **equal: str | None) -> Terms:
    """`equal` has a `graph`, `thread` or `kind`. Each word of `text` must begin a word of the question."""
    exact = [_exact(what, value) for what, value in equal.items() if value is not None]
    exact += [_exact("label", *label) for label in labels.items()]
    words = sorted(dict.fromkeys(_words(text or "")), key=len, reverse=True)[:MOST_SOUGHT]
    if text and text.strip() and not words:
        exact.append(_exact("nothing"))
    return Terms(exact, [f"w{word}" for word in words])


def _exact(*parts: str) -> str:
    """A hash, since a name may be longer than an index takes."""
    return "=" + hashlib.blake2b(json.dumps(parts).encode(), digest_size=12).hexdigest()


def _words(text: str) -> list[str]:
    return [word[:_LONGEST_WORD] for word in fold(text[:_LONGEST_TEXT]).split()]


def _texts(data: Json) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in (part for entry in data.items() for part in entry) if isinstance(data, dict) else data:
            yield from _texts(item)
    elif data is not None:
        yield str(data)
