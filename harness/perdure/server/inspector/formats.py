"""Times, amounts and values in words."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from perdure_checkpoint.errors import InvalidInput

from ...display import json_text
from ..core import parse_json

LONGEST_SHOWN = 20_000
_UNITS = [(86400, "d"), (3600, "h"), (60, "min"), (1, "s")]


def duration(seconds: float) -> str:
    if seconds < 0.0005:
        return "<1 ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.1f} s".replace(".0 ", " ")
    whole = round(seconds)
    (size, unit), (lesser, lesser_unit) = next(pair for pair in pairwise(_UNITS) if whole >= pair[0][0])
    rest = whole % size // lesser
    return f"{whole // size} {unit}" + (f" {rest} {lesser_unit}" if rest else "")


def age(moment: datetime, now: float) -> str:
    seconds = now - moment.timestamp()
    if -1 < seconds < 60:
        return "just now"
    if abs(seconds) > 30 * 86400:
        return f"{moment.astimezone(UTC):%Y-%m-%d}"
    size, unit = next(pair for pair in _UNITS if abs(seconds) >= pair[0])
    span = f"{abs(seconds) / size:.0f} {unit}"
    return f"{span} ago" if seconds > 0 else f"in {span}"


def dollars(usd: float) -> str:
    if 0 < usd < 0.00005:
        return "<$0.0001"
    return f"${usd:,.2f}" if usd >= 1 or not usd else f"${usd:.4f}"


def as_json(value: Any) -> str:
    """On one line if that is short."""
    line = json_text(value)
    return line if len(line) <= 72 else json_text(value, indent=2)


def abridged(text: str) -> str:
    return (
        text
        if len(text) <= LONGEST_SHOWN
        else f"{text[:LONGEST_SHOWN]}\n… and {len(text) - LONGEST_SHOWN:,} more characters"
    )


def pairs(labels: Mapping[str, str]) -> list[str]:
    """Labels as an address or a form has them."""
    return [f"{name}={value}" for name, value in labels.items()]


def parsed(text: str | None) -> Any:
    """A tool's arguments as a value, or as text if the model wrote invalid JSON."""
    try:
        return parse_json(text or "{}", "")
    except InvalidInput:
        return text
