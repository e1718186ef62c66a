"""Users' text and values, for people to read on a terminal or a page."""

import json
import re
from typing import Any

from perdure_checkpoint.codec import to_plain_json

# Control characters, the marks that reorder or break a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Text that a terminal or a browser will show rather than obey. Line breaks and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int | None = None) -> str:
    line = " ".join(safe(text).split())
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def as_text(value: Any, indent: int | None = None) -> str:
    """A value as JSON for people to read."""
    return json.dumps(to_plain_json(value), ensure_ascii=False, indent=indent)
