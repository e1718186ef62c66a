"""Catches a forgotten `await`. A bare coroutine is true, so `if ctx.ask(...)` would go ahead with nobody asked."""

import inspect
from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from ..current import CURRENT
from ..errors import GraphError

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


def must_await(prefix: str) -> Callable[[F], F]:
    """For an async method that a node calls as `prefix.method(...)`. Outside a node it stays as it is."""

    def decorate(method: F) -> F:
        name = f"{prefix}.{method.__name__}(...)"

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
            attempt = CURRENT.get()
            return (
                method(*args, **kwargs) if attempt is None else _Call(partial(method, *args, **kwargs), name, attempt)
            )

        mark = getattr(inspect, "markcoroutinefunction", None)  # Python 3.12 and later
        return cast(F, mark(call) if mark else call)

    return decorate


def tracked(make: Callable[[], Coroutine[Any, Any, Any]], name: str, attempt: Any) -> Coroutine[Any, Any, Any]:
    """The coroutine that `make` gives, for a call that the user wrote as `name`."""
    return _Call(make, name, attempt)


class Unawaited:
    """Tracks the `ctx` coroutines of one attempt that were created but have not been awaited yet."""

    def __init__(self) -> None:
        self.error: GraphError | None = None  # about a call that the node dropped
        self.names: dict[int, str] = {}  # by the `id` of each call
        self._batch: dict[int, int] = {}  # calls that were created together, as for `gather`, share a number
        self._begun = 0
        self._last_begun: int | None = None
        self._given_up: set[int] = set()

    def made(self, call: int, name: str) -> None:
        self.names[call], self._batch[call] = name, self._begun

    def began(self, call: int) -> None:
        if self.names.pop(call, None):
            self._last_begun = self._batch.pop(call)
            self._begun += 1

    def call_raised(self) -> None:
        """The calls that were made together with one that raised may never be reached, which is no mistake."""
        if self._last_begun is not None:
            self._given_up.add(self._last_begun)

    def dropped(self, call: int) -> None:
        if (name := self.names.pop(call, None)) and self._batch.pop(call) not in self._given_up:
            self.error = self.error or _forgotten(name)

    def check(self, cancelled: Iterable[object]) -> None:
        """Once the node has returned, count every call that has not begun as forgotten, unless it was `cancelled`."""
        for call in self.names.keys() - map(id, cancelled):
            self.dropped(call)


class _Call(Coroutine[Any, Any, Any]):
    """A coroutine that fails its task if it is taken for its result, or dropped, before it has begun."""

    __slots__ = ("_attempt", "_coroutine", "_make", "_name")

    def __init__(self, make: Callable[[], Coroutine[Any, Any, Any]], name: str, attempt: Any) -> None:
        self._make, self._name = make, name  # created late, or Python would warn when a suspended node drops it
        self._attempt = attempt  # until it begins
        attempt.unawaited.made(id(self), name)

    def __await__(self) -> Generator[Any, None, Any]:
        self._begin()
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        self._begin()
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        self._begin()
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.unawaited.began(id(self))
        elif hasattr(self, "_coroutine"):
            self._coroutine.close()

    def __repr__(self) -> str:
        return f"<{self._name}{' without await' if self._attempt else ''}>"

    def __bool__(self) -> bool:
        self._used()
        return True

    def __str__(self) -> str:
        self._used()
        return repr(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | int | float):
            self._used()
        return self is other

    __hash__ = object.__hash__

    def __del__(self) -> None:
        if attempt := self._attempt:
            if not attempt.is_over:  # a node that failed or suspended never had the chance to await it
                attempt.unawaited.dropped(id(self))
            self.close()

    def _begin(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.unawaited.began(id(self))
            self._coroutine = self._make()

    def _used(self) -> None:
        if attempt := self._attempt:
            self.close()
            attempt.fail(_forgotten(self._name))


def _forgotten(name: str) -> GraphError:
    return GraphError(f"{name} was not awaited, so it did nothing. Write `await {name}`.")
