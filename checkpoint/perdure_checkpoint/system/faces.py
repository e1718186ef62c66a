"""Gives a method its other face, blocking or awaitable, with the same signature and docstring.

An operation is written once. The class with the other face lists it, as in `run = blocking(AsyncRuntime.run)`, and has
a `_bridge` that knows how to reach the original: on an event loop, or on a thread.
"""

from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Bridged(Protocol):
    def _bridge(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the original method of this name."""


def blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Bridged, P], T]:
    @wraps(method, updated=())  # which would mark it as a coroutine function
    def call(self: Bridged, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._bridge(method.__name__, args, kwargs)
        return result

    return call


def awaitable(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Bridged, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: Bridged, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._bridge(method.__name__, args, kwargs)
        return result

    return call
