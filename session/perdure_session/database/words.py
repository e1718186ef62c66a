"""What counts as a word. The index, queries and snippets all go through `fold`, so they cannot disagree.

SQLite's own Unicode tokenizer takes a sentence of Chinese for one word, cuts Hindi words at their vowel signs, and
glues recent emoji to their neighbours. So text is folded here, and each database only splits it at spaces.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

_UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
LONGEST_PHRASE = 64
_LONGEST_WORD = 64  # so that base 64 and the like are not stored again in the index
_TOO_LONG = re.compile(f" ([^ ]{{{_LONGEST_WORD}}})[^ ]+")


class _Folds(dict[int, str]):
    def __missing__(self, code: int) -> str:
        folded = self[code] = _fold_character(chr(code))
        return folded


_FOLDS = _Folds()


def _fold_character(character: str) -> str:
    name = unicodedata.name(character, "")
    if unicodedata.category(character)[0] not in "LNM" or name.startswith("VARIATION SELECTOR"):
        return " "
    if name.startswith("COMBINING"):
        return ""
    plain = unicodedata.normalize("NFKC", character).casefold()
    if unicodedata.name(plain[0], "").startswith(_UNSPACED_SCRIPTS):
        return f" {plain} "
    parts = unicodedata.normalize("NFD", plain)
    if parts[0].isascii():
        return "".join(part if part.isalnum() else " " for part in parts if not unicodedata.combining(part))
    return plain


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def fold(text: str) -> str:
    """The words of a text between spaces, without case or Latin accents."""
    return _TOO_LONG.sub(r" \1", " " + composed(text).translate(_FOLDS))[1:]


def terms_of(query: str) -> list[str]:
    """Each distinct term of a query as its folded words, which must occur in that order. Punctuation alone is none."""
    terms = []
    for term in query.split():
        words = fold(term).split()
        # FTS5 opens a reader for every word of a phrase at once, so a huge one is matched in pieces.
        terms += [" ".join(words[at : at + LONGEST_PHRASE]) for at in range(0, len(words), LONGEST_PHRASE)]
    return list(dict.fromkeys(terms))


def find_terms(terms: Sequence[str], text: str) -> dict[str, list[tuple[int, int]]]:
    """Where in a composed text each term occurs. Those that do not are left out."""
    folded = text.translate(_FOLDS)
    ends = range(1, len(text) + 1) if text.isascii() else list(accumulate(len(_FOLDS[ord(c)]) for c in text))
    found = {}
    for term in terms:
        words = term.split()
        first = re.escape(words[0])
        # Looking behind only after the first word lets the search skip ahead to that word.
        starts = [f"{first}(?<![^ ]{first})", *map(re.escape, words[1:])]
        tails = ["[^ ]*" if len(word) == _LONGEST_WORD else "" for word in words]
        pattern = " +".join(map(str.__add__, starts, tails)) + "(?![^ ])"
        spans = [
            (bisect_right(ends, match.start()), bisect_right(ends, match.end() - 1) + 1)
            for match in re.finditer(pattern, folded)
        ]
        if spans:
            found[term] = spans
    return found
