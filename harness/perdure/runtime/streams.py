"""Follows runs by reading their journals, so a reader can never hold a run up or miss what was stored."""

import asyncio
import math
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, TypeAlias

from perdure_checkpoint.codec import Codec, Patch
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.journal import Reading
from perdure_checkpoint.storage import Backend, RecordRow
from perdure_graph.engine import POLL_SECONDS, Engine, Execution, Follower, read_records
from perdure_graph.progress import OFFSET_BITS, CustomEvent, Event, Task, events_of, records

_PAGE = 500
_LIVE_BACKLOG = 10_000  # events that were never stored, kept for a slow reader before the oldest are dropped
_SHORTEST_POLL = 0.002

_DRAFT_ID = re.compile("[0-9a-f]{8}")  # as an agent makes them
_PLAIN = Codec()

_Page: TypeAlias = list[tuple[RecordRow, list[Event]]]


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


@dataclass
class _Draft:
    """What a task of a node named "model" has stored of its reply."""

    is_of_agent: bool = False
    id: str = ""
    pieces: list[str] = field(default_factory=list)

    def note(self, record: records.Record) -> None:
        match record:
            case records.Spend() if record.call:
                self.is_of_agent = True
            case records.Emit("model", {"draft": str(draft), "text": str(text)}) if _DRAFT_ID.fullmatch(draft):
                if draft != self.id:
                    self.is_of_agent, self.id, self.pieces = True, draft, []
                self.pieces.append(text)

    def rest_of(self, reply: str, new_id: str) -> dict[str, str] | None:
        """The event's value that makes this draft the whole reply, or replaces it if the reply began otherwise."""
        if self.id and reply.startswith(stored := "".join(self.pieces)):
            return {"draft": self.id, "text": rest} if (rest := reply[len(stored) :]) else None
        return {"draft": new_id, "text": reply} if reply or self.id else None


class _StoredEvents:
    """The events of a run's records, with the last draft of each reply of an agent. Its methods block.

    An agent stores drafts only while a reply is slow to arrive, and then the reply itself. The last draft is worked out
    here from those two, so that a quick reply is stored once and costs no commit of its own.
    """

    def __init__(self, backend: Backend, run_id: str, after: int) -> None:
        self._backend = backend
        self._follower = Follower(backend, run_id, max(after >> OFFSET_BITS, 1) - 1)
        self._drafts: dict[tuple[str, int], _Draft] = {}  # by run and task

    def next_page(self, codec: Codec) -> _Page:
        return [(row, self._events(row, record, codec)) for row, record in self._follower.next_page(_PAGE)]

    def _events(self, row: RecordRow, record: records.Record, codec: Codec) -> list[Event]:
        events = list(events_of(row, record, codec))
        match record:
            case records.Start(task, "model", 1):
                self._drafts[row.run_id, task] = _Draft()
            case records.OfCall(task=task) if draft := self._drafts.get((row.run_id, task)):
                draft.note(record)
            case records.Done(task, "model", patch):
                draft = self._drafts.pop((row.run_id, task), None) or self._read_draft(row, task)
                if draft.is_of_agent and (rest := draft.rest_of(_reply_in(patch), f"{row.offset:x}")):
                    [done] = events
                    last = CustomEvent(row.run_id, done.offset, done.at, "model", task, rest)
                    return [last, replace(done, offset=done.offset + 1)]
        return events

    def _read_draft(self, row: RecordRow, task: int) -> _Draft:
        """For a task that began before this reader did, or before a fork or a prune."""
        draft = _Draft()
        for record in reversed(list(self._records_before(row, task))):
            draft.note(record)
        return draft

    def _records_before(self, row: RecordRow, task: int) -> Iterator[records.Record]:
        """A task's records, latest first. The journal is read from one snapshot at a time, going back."""
        stop = row.seq
        while True:
            reading = Reading(self._backend, row.run_id, snapshot_at=stop - 2)
            if (start := reading.position.seq + 1) >= stop:
                return
            earlier = takewhile(lambda each: each[0].seq < stop, read_records(reading))  # noqa: B023
            for each, record in reversed(list(earlier)):
                if each.run_id != row.run_id or (isinstance(record, records.Start) and record.id <= task):
                    return
                if isinstance(record, records.OfCall) and record.task == task:
                    yield record
            stop = start


def _reply_in(patch: Patch) -> str:
    match _PLAIN.decode_plainly(patch["messages"][1]) if "messages" in patch else None:
        case [{"content": str(text)}, *_]:
            return text
    return ""


class _Reader:
    def __init__(self, run_id: str, after: int) -> None:
        self.run_id = run_id
        self.after = after
        self.live: deque[tuple[int, CustomEvent]] = deque(maxlen=_LIVE_BACKLOG)  # each after that record of its run
        self.woken = asyncio.Event()

    def weave(self, page: _Page, heads: dict[str, float]) -> list[Event]:
        """Stored events with the live ones among them. `heads` says how far some runs have now been read."""
        queues: dict[str, deque[tuple[int, CustomEvent]]] = {}
        for item in self.live:
            queues.setdefault(item[1].run_id, deque()).append(item)
        events: list[Event] = []

        def release(run_id: str, head: float) -> None:
            queue = queues.get(run_id)
            while queue and queue[0][0] <= head:
                events.append(replace(queue.popleft()[1], offset=self.after))

        for row, stored in page:
            release(row.run_id, row.seq - 1)
            for event in stored:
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
        stored = _StoredEvents(backend, run_id, after)

        def read(talking: set[str]) -> tuple[bool, dict[str, float], _Page]:
            over = is_over()
            # A run that is over commits nothing more, so its live events have nothing left to wait for.
            heads = {run: math.inf if over or not (row := backend.run(run)) else row.head for run in talking}
            page = stored.next_page(engine.catalog.shared_codec())
            return (over, heads, page) if len(page) < _PAGE else (False, {}, page)

        self._readers.add(reader)
        engine.committer.listeners.add(reader.woken.set)
        try:
            while True:
                reader.woken.clear()
                over, heads, page = await engine.threads.run(read, {event.run_id for _, event in reader.live})
                if events := reader.weave(page, heads):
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
