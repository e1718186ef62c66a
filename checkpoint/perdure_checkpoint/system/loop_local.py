"""Things that belong to one event loop, such as connections: made on first use there, and closed when it ends.

An agent outlives any Runtime and may serve several at once, so it cannot hold a connection itself.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_held: dict[tuple[asyncio.AbstractEventLoop, Hashable], tuple[Any, AsyncGenerator[None]]] = {}


async def per_loop(key: Hashable, make: Callable[[], T], close: Callable[[T], Awaitable[object]] | None = None) -> T:
    """This loop's value for `key`."""
    slot = (asyncio.get_running_loop(), key)

    # A loop has no shutdown hook, but `asyncio.run` and the Runtime both close its unfinished generators last.
    async def keep(value: T) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            _held.pop(slot, None)
            if close:
                await close(value)

    if slot not in _held:
        made = make()
        _held[slot] = (made, keeper := keep(made))
        await anext(keeper)
    found: T = _held[slot][0]
    return found


async def close_loop_locals() -> None:
    """Close this loop's values now. It is for a loop's owner that will not wait for cancelled tasks to clean up."""
    loop = asyncio.get_running_loop()
    keepers = [keeper for (owner, _), (_, keeper) in _held.copy().items() if owner is loop]
    await asyncio.gather(*(keeper.aclose() for keeper in keepers), return_exceptions=True)
