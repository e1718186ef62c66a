"""Folds text into the words that searches compare, so that case, accents and width do not matter.

History and the inbox both index what `fold` gives, and each database only splits that at spaces. SQLite's own Unicode
tokenizer would take a sentence of Chinese for one word, cut Hindi words at their vowel signs, and glue recent emoji to
their neighbours. The folded words are stored, so an index must be rebuilt when the rules here change.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import accumulate

from .fork import no_fork

# Each character of these scripts counts as a word. Most have no spaces, and Korean joins particles to words.
_UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR")
# Marks that writers often leave out. The vowel signs of other scripts, such as Hindi's, are part of a word's spelling.
_OPTIONAL_MARKS = ("COMBINING", "ARABIC", "HEBREW")
_TATWEEL = "\u0640"  # which only stretches an Arabic word
_ZERO_WIDTH_SPACE = "\u200b"  # the one invisible character that is meant to separate words
# Arabic's kaf, yeh and alef maksura as Persian writes them. A keyboard has only the one kind or the other.
_SAME_LETTERS = {"\u0643": "\u06a9", "\u064a": "\u06cc", "\u0649": "\u06cc"}
_HALF_WIDTH_KANA = re.compile("[\uff66-\uff9f]+")


def fold(text: str) -> str:
    """The words of a text, with one or more spaces between them."""
    return _composed(text).translate(_FOLDS)


def fold_with_offsets(text: str) -> tuple[str, Sequence[int]]:
    """`fold(text)`, and for each character of the text, where in the result its part ends."""
    if text.isascii():
        return fold(text), range(1, len(text) + 1)
    parts = list(map(_FOLDS.__getitem__, map(ord, text)) if _composed(text) == text else _folded_clusters(text))
    return "".join(parts), list(accumulate(map(len, parts)))


def _folded_clusters(text: str) -> Iterable[str]:
    """One part for each character. A letter and the marks that compose with it are folded together, as the letter's."""
    with no_fork:
        from apsw.unicode import grapheme_iter

    for cluster in grapheme_iter(text):
        yield fold(cluster)
        yield from [""] * (len(cluster) - 1)


def _composed(text: str) -> str:
    """Not NFKC throughout, which would turn a symbol such as ™ into letters of the word before it."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _HALF_WIDTH_KANA.sub(lambda kana: unicodedata.normalize("NFKC", kana[0]), text))


class _Folds(dict[int, str]):
    def __missing__(self, code: int) -> str:
        folded = self[code] = _fold_character(chr(code))
        return folded


_FOLDS = _Folds()


def _fold_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf" and character != _ZERO_WIDTH_SPACE:  # such as a soft hyphen, a joiner or a mark of direction
        return ""
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category[0] not in "LNM" or _name(character).startswith("VARIATION SELECTOR"):
        return " "
    plain = unicodedata.normalize("NFKC", character).casefold()
    if _name(plain[0]).startswith(_UNSPACED_SCRIPTS):
        return f" {plain} "
    return "".join(map(_without_accent, unicodedata.normalize("NFD", plain)))


def _without_accent(character: str) -> str:
    name, category = _name(character), unicodedata.category(character)[0]
    if character == _TATWEEL or (category == "M" and name.startswith(_OPTIONAL_MARKS)):
        return ""
    if name.startswith("LATIN") and not character.isascii():
        # Unicode has no decomposition for ł, đ, ø or æ. Other scripts are not transliterated, which would make one
        # word of many that only sound alike.
        with no_fork:
            from anyascii import anyascii

        return "".join(filter(str.isalnum, anyascii(character))).lower() or character
    return _SAME_LETTERS.get(character, character) if category in "LNM" else " "


def _name(character: str) -> str:
    return unicodedata.name(character, "")
