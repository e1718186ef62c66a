"""A worker's places for runs. A run gives its seat up while all that it does is wait to retry."""

import asyncio
from collections import deque
from collections.abc import Callable


class Seats:
    def __init__(self, count: int, freed: Callable[[], None]) -> None:
        self.free = count
        self._freed = freed
        self._queue: deque[asyncio.Future[None]] = deque()  # runs that want theirs back come before new ones

    def take(self) -> "Seat":
        self.free -= 1
        return Seat(self)

    def _give_back(self) -> None:
        while self._queue:
            if not (waiter := self._queue.popleft()).done():
                waiter.set_result(None)
                return
        self.free += 1
        self._freed()

    def _request(self) -> asyncio.Future[None]:
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self.free > 0:
            self.free -= 1
            granted.set_result(None)
        else:
            self._queue.append(granted)
        return granted


class Seat:
    def __init__(self, seats: Seats) -> None:
        self._seats = seats
        self._is_left = False
        self._request: asyncio.Future[None] | None = None  # since it was last left

    def leave(self) -> None:
        if self._request and not self._request.done():
            self._request.cancel()
        elif not self._is_left:
            self._seats._give_back()
        self._is_left, self._request = True, None

    def retake(self) -> asyncio.Future[None] | None:
        """What to wait for, if anything. Several tasks of a run may wait for the same."""
        if self._is_left:
            self._is_left, self._request = False, self._seats._request()
        return self._request if self._request and not self._request.done() else None
