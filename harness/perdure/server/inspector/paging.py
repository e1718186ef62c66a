"""Numbered pages, for the lists whose length is known."""

from typing import Annotated, NamedTuple, TypeVar

from fastapi import Query

T = TypeVar("T")

PageNumber = Annotated[int, Query(ge=1, le=10**9)]


class Paging(NamedTuple):
    wanted: int
    size: int
    total: int

    @property
    def last(self) -> int:
        return max(1, -(-self.total // self.size))

    @property
    def number(self) -> int:
        """A page past the end is the last, since a list may have shrunk."""
        return min(self.wanted, self.last)

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def of(self, items: list[T]) -> list[T]:
        return items[self.offset : self.offset + self.size]
