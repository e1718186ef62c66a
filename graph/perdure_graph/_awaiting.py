"""Catches a forgotten `await`. A bare coroutine is true, so `if ctx.ask(...)` would go ahead with nobody asked."""

import inspect
from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ._errors import GraphError
from ._matching import CURRENT

if TYPE_CHECKING:
    from ._attempt import Attempt

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


def must_await(prefix: str) -> Callable[[F], F]:
    """For an async method that a node calls as `prefix.method(...)`. Outside a node it stays as it is."""

    def decorate(method: F) -> F:
        name = f"{prefix}.{method.__name__}(...)"

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
            attempt, coroutine = CURRENT.get(None), method(*args, **kwargs)
            return coroutine if attempt is None else _Call(coroutine, name, attempt)

        mark = getattr(inspect, "markcoroutinefunction", None)  # Python 3.12 and later
        return cast(F, mark(call) if mark else call)

    return decorate


class _Call(Coroutine[Any, Any, Any]):
    """A coroutine that fails its task if it is taken for its result, or dropped, before it has begun."""

    __slots__ = ("_attempt", "_coroutine", "_made_at", "_name")

    def __init__(self, coroutine: Coroutine[Any, Any, Any], name: str, attempt: "Attempt") -> None:
        self._coroutine, self._name = coroutine, name
        self._made_at = attempt.changes
        self._attempt: Attempt | None = attempt  # until it begins

    def __await__(self) -> Generator[Any, None, Any]:
        self._attempt = None
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        self._attempt = None
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        self._attempt = None
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._attempt = None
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
        attempt = self._attempt
        if attempt and (attempt.closed or attempt.suspended):  # the node failed or waits, and never came to it
            self.close()
        # Once another call has ended, this may be one of a batch that was given up on. Python still warns of it.
        elif attempt and attempt.changes == self._made_at:
            attempt.forgotten = attempt.forgotten or self._error()
            self.close()

    def _used(self) -> None:
        if attempt := self._attempt:
            self.close()
            attempt.fail(self._error())

    def _error(self) -> GraphError:
        return GraphError(f"{self._name} was not awaited, so it did nothing. Write `await {self._name}`.")
