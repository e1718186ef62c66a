"""Finds the timestamps in what an agent is given, so as to tell a reading of the clock from data."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

_TIMESTAMP = re.compile(
    r"""(?P<iso>\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?P<seconds>:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)
    | (?P<ctime>[A-Z][a-z]{2}\ [A-Z][a-z]{2}\ {1,2}\d\d?\ \d\d:\d\d:\d\d\ \d{4})
    | (?P<time_of_day>(?<![\d:])\d\d:\d\d:\d\d(\.\d+)?(?![\d:]))
    | (?<![\w.])\d{10}(\d{3}){0,3}(\.\d+)?(?!\w)  # the seconds since 1970, or a finer count of them
    """,
    re.VERBOSE,
)
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_MARK = "@"  # stands in a text for a timestamp


def without_readings(text: str, since: float, until: float) -> str:
    """The text with a mark for each timestamp that the clock may have shown between these times."""
    return _TIMESTAMP.sub(lambda match: _MARK if _was_shown(match, since, until) else match[0], text)


def without_times(text: str, since: float) -> str:
    """The text with a mark for each timestamp. A bare number may be an id, unless the clock has shown it `since`."""
    now = time.time()
    return _TIMESTAMP.sub(lambda match: _MARK if match.lastgroup or _was_shown(match, since, now) else match[0], text)


def split_timestamps(prompt: Any, since: float) -> tuple[Any, list[tuple[str, bool]]]:
    """The prompt with a mark for every timestamp, and each of those with whether the clock has shown it `since`."""
    found, now = [], time.time()

    def mark(match: re.Match[str]) -> str:
        found.append((match[0], _was_shown(match, since, now)))
        return _MARK

    return _with_texts(prompt, lambda text: _TIMESTAMP.sub(mark, text)), found


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_texts(member, change) for key, member in value.items()}
    if isinstance(value, list):
        return [_with_texts(member, change) for member in value]
    return change(value) if isinstance(value, str) else value


def _was_shown(match: re.Match[str], since: float, until: float) -> bool:
    lasts = 60 if match["iso"] and not match["seconds"] else 1
    return any(since - lasts < moment < until + 1 for moment in _moments(match, until))


def _moments(match: re.Match[str], now: float) -> Iterator[float]:
    """The times that a timestamp may mean. One with no zone is local, or UTC."""
    if match["iso"]:
        texts = [match[0]]
    elif match["ctime"]:  # not read by `strptime`, which expects the locale's names
        _, month, day, clock, year = match[0].split()
        texts = [f"{year}-{_MONTHS.index(month) + 1:02}-{day:0>2}T{clock}"] if month in _MONTHS else []
    elif match["time_of_day"]:
        today = datetime.fromtimestamp(now, UTC).date()
        texts = [f"{today + timedelta(days)}T{match[0]}" for days in (-1, 0, 1)]
    else:
        yield float(match[0][:10])
        return
    for text in texts:
        with suppress(ValueError, OverflowError, OSError):
            moment = datetime.fromisoformat(text)
            yield moment.timestamp()
            yield moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
