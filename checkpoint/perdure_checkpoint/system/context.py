"""Gives a context variable a value for the length of a `with` block."""

from contextlib import suppress
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class bound(Generic[T]):
    """A class, since every step uses it and `contextmanager` is several times slower."""

    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> T:
        self._token = self._variable.set(self._value)
        return self._value

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):  # a coroutine that is collected unfinished is closed in another context
            self._variable.reset(self._token)
