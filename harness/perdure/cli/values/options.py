"""Reads the short values of options: times, labels and caps."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Annotated

import typer

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import checked_labels

HavingLabels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Only those with this label. Repeatable.")
]

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_seconds(text: str, option: str) -> float:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhdw]?)", text.strip().lower())
    if not found:
        raise InvalidInput(f"{option} takes a length of time, like 90s, 15m, 12h, 30d or 2w, not {text!r:.60}.")
    return float(found[1]) * _SECONDS[found[2]]


def parse_moment(text: str, option: str) -> datetime | timedelta:
    """A date and time, which is local unless it has an offset, or a length of time from now."""
    try:
        if text.strip()[-1:].lower() in tuple("smhdw"):
            return timedelta(seconds=parse_seconds(text, option))
        return datetime.fromisoformat(text.strip()).astimezone()
    except (InvalidInput, ValueError, OverflowError):
        raise InvalidInput(
            f"{option} takes a date and time, like 2030-01-31T09:00, or a time from now, like 15m, not {text!r:.60}."
        ) from None


def parse_labels(pairs: Sequence[str] | None) -> dict[str, str] | None:
    """None if there are none, with which a run takes its thread's."""
    return checked_labels(_parse_pairs(pairs, "--label", "tenant=acme")) if pairs else None


def parse_caps(pairs: Sequence[str] | None) -> dict[str, int]:
    caps = _parse_pairs(pairs or (), "--per", "tenant=2")
    for cap in caps.values():
        if not re.fullmatch(r"[1-9][0-9]{0,8}", cap):
            raise InvalidInput(f"--per gives a label a whole number from 1 up, as in tenant=2, not {cap!r:.60}.")
    checked_labels(caps)
    return {name: int(cap) for name, cap in caps.items()}


def _parse_pairs(pairs: Sequence[str], option: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInput(f"{option} takes a name and a value, as in {example}, not {pair!r:.60}.")
        if found.setdefault(name, value) != value:
            raise InvalidInput(f"{option} gives {name!r:.60} two values. Keep one.")
    return found
