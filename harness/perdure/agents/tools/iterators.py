"""Reads the iterators that a tool returns. An iterator does its work as it is read, so this is part of the step."""

import asyncio
import copy
import inspect
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from perdure_checkpoint.codec import ITEM_BYTES, MAX_BYTES, MAX_DEPTH, MAX_RECORD_BYTES, estimate_size

from .results import SCALARS, members_of, not_kept

_ITEMS_BETWEEN_PAUSES = 4096


def read_iterators(result: Any) -> Any:
    """The result with its iterators read, or a note in its place if they give more than can be stored."""
    if type(result) in SCALARS:
        return result
    if inspect.isawaitable(result) or isinstance(result, AsyncIterator):
        return _read_iterators_async(result)
    try:
        return _Reader().read(result)
    except _TooMuch as stopped:
        return stopped.note()


async def _read_iterators_async(result: Any) -> Any:
    value = await result if inspect.isawaitable(result) else result
    try:
        return await _Reader().read_async(value) if isinstance(value, AsyncIterator) else _Reader().read(value)
    except _TooMuch as stopped:
        return stopped.note()


class _TooMuch(Exception):
    def note(self) -> str:
        return not_kept(f"It was stopped after {self.args[0]:,} items, and may have no end.")


class _Reader:
    """Reads the iterators of one result, which share one limit on size."""

    def __init__(self) -> None:
        self._items = self._stored = self._memory = 0
        # Each value and what it became, by id. The value is kept so that its id is not used again.
        self._done: dict[int, tuple[Any, Any]] = {}

    def read(self, value: Any, depth: int = 0) -> Any:
        """The value itself, unless there is an iterator in it."""
        if type(value) in SCALARS or depth > MAX_DEPTH:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # so that a cycle ends here
            self._done[id(value)] = value, self._read_new(value, depth + 1)
        return self._done[id(value)][1]

    async def read_async(self, items: AsyncIterator[Any]) -> list[Any]:
        listed = []
        try:
            async for item in items:
                listed.append(self._take(item, 1))
                if not len(listed) % _ITEMS_BETWEEN_PAUSES:  # one that never waits would hold up every other run
                    await asyncio.sleep(0)
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()
        return listed

    def _read_new(self, value: Any, depth: int) -> Any:
        if isinstance(value, Iterator):
            try:
                return [self._take(item, depth) for item in value]
            finally:
                if inspect.isgenerator(value):
                    value.close()
        changed = {key: new for key, part in members_of(value) if (new := self.read(part, depth)) is not part}
        if not changed:
            return value
        if isinstance(value, dict):
            return {**value, **changed}
        if isinstance(value, list | tuple):
            return [changed.get(index, part) for index, part in enumerate(value)]
        value = copy.copy(value)
        for name, new in changed.items():  # the serializer of a field that is declared as an iterator wants one
            object.__setattr__(value, name, iter(new) if isinstance(getattr(value, name), Iterator) else new)
        return value

    def _take(self, item: Any, depth: int) -> Any:
        self._items += 1
        self._stored += ITEM_BYTES + estimate_size(item)
        self._memory += sys.getsizeof(item)  # a small dict, or an array, takes far more memory than storage
        if self._stored > MAX_BYTES or self._memory > MAX_RECORD_BYTES:
            raise _TooMuch(self._items)
        known = len(self._done)
        item = self.read(item, depth)
        while len(self._done) > known:  # or else these entries would take more memory than the items
            self._done.popitem()
        return item
