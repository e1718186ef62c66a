"""A clock that moves only when it is told to."""

import time
from datetime import datetime, timedelta

from perdure_checkpoint.errors import InvalidInput


class Clock:
    """For `Runtime(clock=...)`. It stands at `start`, or at the time when it was made."""

    def __init__(self, start: datetime | None = None) -> None:
        self._now = time.time() if start is None else start.timestamp()

    def __call__(self) -> float:
        return self._now

    def advance(self, by: float | timedelta) -> None:
        """Move on by so many seconds. `wait`, `work` or `recover` then wakes the runs that are due."""
        seconds = by.total_seconds() if isinstance(by, timedelta) else by
        if not seconds >= 0:
            raise InvalidInput(f"A clock only moves forward, not by {by!r}.")
        self._now += seconds
