"""Users' text and values, for people to read on a terminal or a page."""

import re
from collections.abc import Iterable

# Control characters, the marks that reorder or break a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Unicode's default-ignorable code points, with the marks of interlinear annotation.
_INVISIBLE = (
    "[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f"
    "\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_EMOJI = "[\u203c\u2049\u2122\u2139\u2190-\u2bff\U0001f000-\U0001faff]"
_JOINED_LETTER = "[\u0620-\u0dff]"  # from Arabic to Sinhala
# Where emoji and ordinary words are spelled with such characters.
_SPELLING = f"{_EMOJI}\ufe0f?(?:\u200d(?={_EMOJI}))?|{_JOINED_LETTER}[\u200c\u200d](?={_JOINED_LETTER})"

WHY_HOLDING = {"unknown_outcome": "a step is in doubt", "effects": "it has taken effects"}  # by `Run.holds`


def safe(text: str) -> str:
    """Text that a terminal or a browser will show rather than obey. Line breaks and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int | None = None) -> str:
    line = " ".join(safe(text).split())
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def revealed(text: str) -> str:
    """Write out the characters that take no room, so that whoever answers a question sees all that it says."""
    return re.sub(_INVISIBLE, lambda found: ascii(found[0])[1:-1], text)


def revealed_prose(text: str) -> str:
    """As `revealed`, but what ordinary emoji and words are spelled with stays as it is."""
    return re.sub(f"({_SPELLING})|{_INVISIBLE}", lambda found: found[1] or revealed(found[0]), text)


def split_at_matches(text: str, matches: Iterable[tuple[int, int]]) -> list[tuple[str, bool]]:
    """A search result's text in pieces, each with whether it matched."""
    pieces, done = [], 0
    for start, end in matches:
        pieces += [(text[done:start], False), (text[max(start, done) : end], True)]
        done = max(done, end)
    return [*pieces, (text[done:], False)]
