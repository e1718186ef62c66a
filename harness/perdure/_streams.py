"""Follows runs by reading their journals, so a reader can never hold a run up or miss what was stored."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from perdure_checkpoint._backend import Record
from perdure_checkpoint._codec import Codec
from perdure_graph._engine import POLL_SECONDS, Engine
from perdure_graph._events import OFFSET_BITS, CustomEvent, Event, events_of
from perdure_graph._executor import Execution
from perdure_graph._progress import Task

_PAGE = 500
_LIVE_BACKLOG = 10_000  # events that were never stored, kept for a slow reader before the oldest are dropped


class _Reader:
    def __init__(self, run_id: str, after: int) -> None:
        self.run_id = run_id
        self.after = after
        self.last_record = max(after >> OFFSET_BITS, 1) - 1
        self.live: deque[tuple[int, CustomEvent]] = deque(maxlen=_LIVE_BACKLOG)  # each with its run's head at the time
        self.stirred = asyncio.Event()

    def weave(self, records: list[Record], earlier: list[tuple[int, CustomEvent]], codec: Codec) -> list[Event]:
        """Stored events with the live ones among them. `earlier` are live ones from before the records were read."""
        waiting: dict[str, deque[tuple[int, CustomEvent]]] = {}
        for item in (*earlier, *self.live):
            waiting.setdefault(item[1].run_id, deque()).append(item)
        events: list[Event] = []
        for record in records:
            queue = waiting.get(record.run_id)
            while queue and queue[0][0] < record.seq:
                events.append(replace(queue.popleft()[1], offset=self.after))
            for event in events_of(record, codec):
                if event.offset > self.after:
                    events.append(event)
                    self.after = event.offset
            self.last_record = record.offset
        # What is left of the earlier ones follows these records, unless there are more records to read first.
        due = {id(item) for item in earlier} if len(records) < _PAGE else set()
        self.live.clear()
        for item in (item for queue in waiting.values() for item in queue):
            if id(item) in due:
                events.append(replace(item[1], offset=self.after))
            else:
                self.live.append(item)
        return events


class Streams:
    def __init__(self) -> None:
        self._readers: set[_Reader] = set()

    def live(self, execution: Execution, task: Task, value: Any) -> None:
        for reader in self._readers:
            if execution.descends_from(reader.run_id):
                at = datetime.fromtimestamp(execution.engine.clock(), UTC)
                event = CustomEvent(execution.row.id, 0, at, task.activation.node, task.id, value)
                reader.live.append((execution.journal.batch.after, event))
                reader.stirred.set()

    async def follow(
        self, engine: Engine, run_id: str, after: int, is_over: Callable[[], bool]
    ) -> AsyncGenerator[list[Event]]:
        """Batches of events past an offset. `is_over` is asked on a thread before each read, so nothing slips by."""
        reader = _Reader(run_id, after)
        self._readers.add(reader)
        engine.committer.listeners.add(reader.stirred.set)
        try:
            while True:
                reader.stirred.clear()
                earlier = list(reader.live)
                reader.live.clear()
                over, records = await engine.threads.run(
                    lambda: (is_over(), engine.backend.follow(reader.last_record, _PAGE, run_id))
                )
                if events := reader.weave(records, earlier, engine.catalog.shared_codec()):
                    yield events
                if len(records) < _PAGE and not reader.live:
                    if over:
                        return
                    with suppress(TimeoutError):
                        await asyncio.wait_for(reader.stirred.wait(), POLL_SECONDS)
        finally:
            self._readers.remove(reader)
            engine.committer.listeners.discard(reader.stirred.set)
