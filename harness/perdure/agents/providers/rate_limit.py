"""A limit on calls and tokens that any number of runs, models and Runtimes in a process share."""

import asyncio
import math
import threading
import time
from collections import deque
from dataclasses import dataclass

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import per_loop

from .prices import is_amount

# Seconds between checks by the first call in line, since a call on any thread may end up smaller than its estimate.
_RECHECK = 0.25


@dataclass
class Ticket:
    """A call that was let through."""

    at: float
    tokens: int


class RateLimit:
    """A limit that models share: at most `requests` calls and about `tokens` tokens start in any `per` seconds."""

    def __init__(self, requests: int | None = None, *, tokens: int | None = None, per: float = 60.0) -> None:
        for name, value in {"requests": requests, "tokens": tokens}.items():
            if value is not None and not (isinstance(value, int) and value > 0):
                raise InvalidInput(f"RateLimit({name}={value!r}) must be a whole number from 1 up, or None.")
        if not (is_amount(per) and per > 0):
            raise InvalidInput(f"RateLimit(per={per!r}) must be a number of seconds above 0.")
        self._requests, self._tokens, self._per = requests, tokens, per
        self._window: deque[Ticket] = deque()
        self._paused_until = -math.inf
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"RateLimit({self._requests}, tokens={self._tokens}, per={self._per})"

    async def _admit(self, tokens: int) -> Ticket:
        async with await per_loop(self, asyncio.Lock):
            while not isinstance(turn := self._take(tokens, time.monotonic()), Ticket):
                await asyncio.sleep(min(turn, _RECHECK))
            return turn

    def _take(self, tokens: int, now: float) -> Ticket | float:
        """A ticket, or how many seconds to wait before asking again."""
        with self._lock:
            window = self._window
            while window and window[0].at + self._per <= now:
                window.popleft()
            if now < self._paused_until:
                return self._paused_until - now
            too_many = self._requests and len(window) >= self._requests
            too_large = self._tokens and tokens + sum(ticket.tokens for ticket in window) > self._tokens
            if window and (too_many or too_large):  # a call larger than the whole limit goes alone
                return window[0].at + self._per - now
            window.append(Ticket(now, tokens))
            return window[-1]

    def _pause(self, seconds: float) -> None:
        with self._lock:
            self._paused_until = max(self._paused_until, time.monotonic() + seconds)
