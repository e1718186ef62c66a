"""Writes out the characters that take no room, so that whoever answers a question sees all that it says."""

import re

# Unicode's default-ignorable code points, with the marks of interlinear annotation.
_INVISIBLE = (
    "[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f"
    "\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_EMOJI = "[\u203c\u2049\u2122\u2139\u2190-\u2bff\U0001f000-\U0001faff]"
_JOINED_LETTER = "[\u0620-\u0dff]"  # from Arabic to Sinhala
_SPELLING = f"{_EMOJI}\ufe0f?(?:\u200d(?={_EMOJI}))?|{_JOINED_LETTER}[\u200c\u200d](?={_JOINED_LETTER})"


def revealed(text: str) -> str:
    return re.sub(_INVISIBLE, lambda found: ascii(found[0])[1:-1], text)


def revealed_prose(text: str) -> str:
    """As `revealed`, but what ordinary emoji and words are spelled with stays as it is."""
    return re.sub(f"({_SPELLING})|{_INVISIBLE}", lambda found: found[1] or revealed(found[0]), text)
