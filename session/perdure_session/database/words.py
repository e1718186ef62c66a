"""What a query's terms are, and where a text has them. The index, queries and snippets all fold text alike."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

from perdure_checkpoint.system import fold, fold_with_offsets

from .values import storable

LONGEST_PHRASE = 64
_LONGEST_WORD = 64  # so that base 64 and the like are not stored again in the index
_TOO_LONG = re.compile(f" ([^ ]{{{_LONGEST_WORD}}})[^ ]+")
_JSON_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.")
_IGNORED = "\N{COMBINING GRAPHEME JOINER}"  # which folds to nothing
_NON_JOINER = "\N{ZERO WIDTH NON-JOINER}"  # for which some writers of Persian put nothing, and some a space
_NUMBER_IN_A_WORD = re.compile(" [^0-9 ]++([0-9]{2,64}+)[^0-9 ]*+(?![^ ])")  # its only one, so not those of a hash

Span = tuple[int, int]


def words_of(text: str) -> str:
    """The folded words of a text, between spaces."""
    return _TOO_LONG.sub(r" \1", " " + fold(text))[1:]


def indexed_words(text: str) -> str:
    """A text's words, and then the parts of them that are found alone too, such as the number in ORD7788."""
    words = words_of(text)
    parts = _NUMBER_IN_A_WORD.findall(f" {words}")
    if _NON_JOINER in text:
        parts += [words_of(word.replace(_NON_JOINER, " ")) for word in text.split() if _NON_JOINER in word]
    return " ".join([words, *parts])


def unescaped(text: str) -> str:
    """JSON with the characters that its escapes stand for, or a word after a line break would begin with an n."""
    return _replace_escapes(text, lambda character, _: character)


def _replace_escapes(text: str, replace: Callable[[str, int], str]) -> str:
    """`replace` is given what an escape stands for, and its length. Text that is not JSON is left as it is."""
    if "\\" not in text or not text.startswith(("{", "[", '"')):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return storable(
        _JSON_ESCAPE.sub(lambda escape: replace(json.loads(f'"{escape[0]}"'), len(escape[0])), text), "text"
    )


def terms_of(query: str) -> list[str]:
    """Each distinct term of a query as its folded words, which must occur in that order. Punctuation alone is none."""
    terms = []
    for term in query.split():
        words = words_of(term).split()
        # FTS5 opens a reader for every word of a phrase at once, so a huge one is matched in pieces.
        terms += [" ".join(words[at : at + LONGEST_PHRASE]) for at in range(0, len(words), LONGEST_PHRASE)]
    return list(dict.fromkeys(terms))


def find_terms(terms: Sequence[str], text: str) -> dict[str, list[Span]]:
    """Where in a text each term occurs. Those that do not are left out."""
    folded, ends = fold_with_offsets(text)
    apart = find_terms(terms, text.replace(_NON_JOINER, " ")) if _NON_JOINER in text else {}
    found = {}
    for term in terms:
        words = term.split()
        first = re.escape(words[0])
        # Looking behind only after the first word lets the search skip ahead to that word.
        starts = [f"{first}(?<![^ ]{first})", *map(re.escape, words[1:])]
        tails = ["[^ ]*" if len(word) == _LONGEST_WORD else "" for word in words]
        pattern = " +".join(map(str.__add__, starts, tails)) + "(?![^ ])"
        places = [match.span() for match in re.finditer(pattern, folded)]
        if term.isdigit():
            numbers = _NUMBER_IN_A_WORD.finditer(f" {folded}")
            places += [(number.start(1) - 1, number.end(1) - 1) for number in numbers if number[1] == term]
        # A match goes on to the last character that ends where its own last does, and so takes in its accents.
        spans = [
            (bisect_right(ends, start), bisect_right(ends, ends[bisect_right(ends, end - 1)])) for start, end in places
        ]
        if spans := sorted({*spans, *apart.get(term, ())}):
            found[term] = spans
    return found


def joined(spans: Iterable[Span]) -> list[Span]:
    """The spans in order, with those that overlap made one."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start < result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        else:
            result.append((start, end))
    return result


def find_matches(query: str, text: str) -> list[tuple[int, int]]:
    """The start and end of each place in a text that a term of the query matches, in order, to mark them by."""
    same_length = _replace_escapes(storable(text, "text"), lambda character, length: character.ljust(length, _IGNORED))
    found = find_terms(terms_of(storable(query, "query")), same_length)
    return joined(span for spans in found.values() for span in spans)
