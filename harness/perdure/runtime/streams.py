"""Follows runs by reading their journals, so a reader can never hold a run up or miss what was stored."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, TypeAlias

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import RecordRow
from perdure_graph.engine import POLL_SECONDS, Engine, Execution, Follower
from perdure_graph.progress import OFFSET_BITS, CustomEvent, Event, Task, events_of, records

_PAGE = 500
_LIVE_BACKLOG = 10_000  # events that were never stored, kept for a slow reader before the oldest are dropped
_SHORTEST_POLL = 0.002

_Page: TypeAlias = list[tuple[RecordRow, records.Record]]


class EventStream(AsyncIterator[Event]):
    """Events one by one. The blocking Runtime takes the `batches` instead, and crosses to the loop once for each."""

    def __init__(self, batches: AsyncGenerator[list[Event]]) -> None:
        self.batches, self._ready = batches, deque[Event]()

    async def __anext__(self) -> Event:
        while not self._ready:
            self._ready += await anext(self.batches)
        return self._ready.popleft()

    async def aclose(self) -> None:
        self._ready.clear()
        await self.batches.aclose()


class _Reader:
    def __init__(self, run_id: str, after: int) -> None:
        self.run_id = run_id
        self.after = after
        self.live: deque[tuple[int, CustomEvent]] = deque(maxlen=_LIVE_BACKLOG)  # each after that record of its run
        self.woken = asyncio.Event()

    def weave(self, page: _Page, heads: dict[str, float], codec: Codec) -> list[Event]:
        """Stored events with the live ones among them. `heads` says how far some runs have now been read."""
        queues: dict[str, deque[tuple[int, CustomEvent]]] = {}
        for item in self.live:
            queues.setdefault(item[1].run_id, deque()).append(item)
        events: list[Event] = []

        def release(run_id: str, head: float) -> None:
            queue = queues.get(run_id)
            while queue and queue[0][0] <= head:
                events.append(replace(queue.popleft()[1], offset=self.after))

        for row, record in page:
            release(row.run_id, row.seq - 1)
            for event in events_of(row, record, codec):
                if event.offset > self.after:
                    events.append(event)
                    self.after = event.offset
        for run_id, head in heads.items():
            release(run_id, head)
        self.live.clear()
        self.live.extend(item for queue in queues.values() for item in queue)
        return events


class Streams:
    def __init__(self) -> None:
        self._readers: set[_Reader] = set()

    def publish(self, execution: Execution, task: Task, value: Any) -> None:
        """Show an event that is not stored to the readers of its run."""
        journal = execution.journal
        for reader in self._readers:
            if execution.descends_from(reader.run_id):
                at = datetime.fromtimestamp(execution.process.clock(), UTC)
                event = CustomEvent(execution.row.id, 0, at, task.activation.node, task.id, value)
                reader.live.append((journal.position.seq, event))
                reader.woken.set()
                if journal.batch.records:  # which come first, so the event would wait for them
                    journal.flush()

    async def follow(
        self, engine: Engine, run_id: str, after: int, is_over: Callable[[], bool]
    ) -> AsyncGenerator[list[Event]]:
        """Batches of events past an offset. `is_over` is asked on a thread before each read, so nothing slips by."""
        if not isinstance(after, int) or not 0 <= after < 2**63:
            raise InvalidInput(f"after must be an event's offset, or 0 for the beginning, not {after!r:.60}.")
        reader, backend, patience = _Reader(run_id, after), engine.backend, _SHORTEST_POLL
        follower = Follower(backend, run_id, max(after >> OFFSET_BITS, 1) - 1)

        def read(talking: set[str]) -> tuple[bool, dict[str, float], _Page]:
            over = is_over()
            # A run that is over commits nothing more, so its live events have nothing left to wait for.
            heads = {run: math.inf if over or not (row := backend.run(run)) else row.head for run in talking}
            page = follower.next_page(_PAGE)
            return (over, heads, page) if len(page) < _PAGE else (False, {}, page)

        self._readers.add(reader)
        engine.committer.listeners.add(reader.woken.set)
        try:
            while True:
                reader.woken.clear()
                over, heads, page = await engine.threads.run(read, {event.run_id for _, event in reader.live})
                if events := reader.weave(page, heads, engine.catalog.shared_codec()):
                    patience = _SHORTEST_POLL  # the end of a run, and other processes' commits, wake no reader
                    yield events
                if over and not reader.live:
                    return
                if not over and len(page) < _PAGE:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(reader.woken.wait(), patience)
                    patience = min(2 * patience, POLL_SECONDS)
        finally:
            self._readers.remove(reader)
            engine.committer.listeners.discard(reader.woken.set)
