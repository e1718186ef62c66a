"""The built-in reducers. On the types they are made for, they are stored as patches and never called."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")


def append(old: Iterable[T], new: Iterable[T]) -> list[T]:
    """Adds an update's items to the end of a list."""
    return [*old, *new]


def add(old: Any, new: Any) -> Any:
    """Adds an update to a number."""
    return old + new


def merge(old: Mapping[K, T], new: Mapping[K, T]) -> dict[K, T]:
    """Sets an update's keys in a dict, and keeps the others."""
    return {**old, **new}
