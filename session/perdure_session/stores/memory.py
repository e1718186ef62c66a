"""The stores in memory. They hold JSON, like the SQLite ones, so that a caller shares nothing with them."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..message import Message
from .checks import dump, dump_tool_log, key, load, turn_finished, whole
from .protocols import EventStore, MessageStore, SimpleMessageStore, StateStore, ToolExecutionStore
from .records import EventEnvelope, StoredState, StoredTurn, ToolExecution, ToolLogEntry


class MemoryStores:
    """One store of each protocol, gone when the process ends."""

    def __init__(self) -> None:
        self.simple: SimpleMessageStore = _Simple()
        self.events: EventStore = _Events()
        self.messages: MessageStore = _Messages()
        self.states: StateStore = _States()
        self.tool_executions: ToolExecutionStore = _ToolExecutions()


class _Messages:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[str, list[str]] = {}

    def append(self, thread_id: str, message: Message) -> None:
        text = dump(Message, message)
        with self._lock:
            self._threads.setdefault(key(thread_id), []).append(text)

    def get_history(self, thread_id: str) -> list[Message]:
        with self._lock:
            return [load(Message, text) for text in self._threads.get(key(thread_id), ())]

    def count(self, thread_id: str) -> int:
        with self._lock:
            return len(self._threads.get(key(thread_id), ()))

    def clear(self, thread_id: str) -> None:
        with self._lock:
            self._threads.pop(key(thread_id), None)

    def replace_history(self, thread_id: str, messages: Iterable[Message]) -> None:
        texts = [dump(Message, message) for message in messages]
        with self._lock:
            self._threads[key(thread_id)] = texts


class _Simple:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._messages = _Messages()
        self._logs: dict[str, list[str]] = {}

    def load(self, session_id: str) -> list[Message]:
        return self._messages.get_history(session_id)

    def append(self, session_id: str, message: Message) -> None:
        self._messages.append(session_id, message)

    def log_tool(self, session_id: str, name: str, args: Any, result: Any, duration_us: int) -> None:
        text = dump_tool_log(name, args, result, duration_us)
        with self._lock:
            self._logs.setdefault(key(session_id), []).append(text)

    def load_tool_log(self, session_id: str) -> list[ToolLogEntry]:
        with self._lock:
            return [load(ToolLogEntry, text) for text in self._logs.get(key(session_id), ())]

    def clear(self, session_id: str) -> None:
        with self._lock:
            self._messages.clear(session_id)
            self._logs.pop(session_id, None)


@dataclass
class _Thread:
    events: list[str] = field(default_factory=list)
    turns: dict[int, list[str]] = field(default_factory=dict)
    finished: set[int] = field(default_factory=set)

    def stored(self, turn: int) -> StoredTurn:
        events = tuple(load(EventEnvelope, text) for text in self.turns[turn])
        return StoredTurn(turn=turn, events=events, finished=turn in self.finished)


class _Events:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[str, _Thread] = {}

    def append(self, thread_id: str, turn: int, envelope: EventEnvelope) -> None:
        text = dump(EventEnvelope, envelope)
        with self._lock:
            thread = self._open_turn(thread_id, turn)
            thread.events.append(text)
            thread.turns[turn].append(text)

    def finish_turn(self, thread_id: str, turn: int) -> None:
        with self._lock:
            self._open_turn(thread_id, turn).finished.add(turn)

    def get_turn(self, thread_id: str, turn: int) -> StoredTurn | None:
        with self._lock:
            thread = self._thread(thread_id)
            return thread.stored(turn) if whole(turn, "turn") in thread.turns else None

    def get_turns(self, thread_id: str) -> list[StoredTurn]:
        with self._lock:
            thread = self._thread(thread_id)
            return [thread.stored(turn) for turn in sorted(thread.turns)]

    def get_events(self, thread_id: str) -> list[EventEnvelope]:
        return self.get_events_since(thread_id, 0)

    def event_count(self, thread_id: str) -> int:
        with self._lock:
            return len(self._thread(thread_id).events)

    def get_events_since(self, thread_id: str, offset: int) -> list[EventEnvelope]:
        with self._lock:
            return [load(EventEnvelope, text) for text in self._thread(thread_id).events[whole(offset, "offset") :]]

    def clear(self, thread_id: str) -> None:
        with self._lock:
            self._threads.pop(key(thread_id), None)

    def _thread(self, thread_id: str) -> _Thread:
        return self._threads.get(key(thread_id)) or _Thread()

    def _open_turn(self, thread_id: str, turn: int) -> _Thread:
        thread = self._threads.setdefault(key(thread_id), _Thread())
        if whole(turn, "turn") in thread.finished:
            raise turn_finished(thread_id, turn)
        thread.turns.setdefault(turn, [])
        return thread


class _States:
    def __init__(self) -> None:
        self._states: dict[str, str] = {}

    def save(self, state: StoredState) -> None:
        text = dump(StoredState, state)
        self._states[state.thread_id] = text

    def load(self, thread_id: str) -> StoredState | None:
        text = self._states.get(key(thread_id))
        return None if text is None else load(StoredState, text)

    def delete(self, thread_id: str) -> None:
        self._states.pop(key(thread_id), None)


class _Call(NamedTuple):
    operation_id: str | None
    completed: bool
    text: str


class _ToolExecutions:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[str, _Call] = {}

    def record_execution(self, execution: ToolExecution) -> None:
        self._put(execution, over_completed=False)

    def update_execution(self, execution: ToolExecution) -> None:
        self._put(execution, over_completed=True)

    def get_execution(self, tool_call_id: str) -> ToolExecution | None:
        call = self._calls.get(key(tool_call_id))
        return load(ToolExecution, call.text) if call else None

    def get_execution_by_operation_id(self, operation_id: str) -> ToolExecution | None:
        key(operation_id)
        with self._lock:
            call = next((call for call in reversed(self._calls.values()) if call.operation_id == operation_id), None)
        return load(ToolExecution, call.text) if call else None

    def _put(self, execution: ToolExecution, *, over_completed: bool) -> None:
        text = dump(ToolExecution, execution)
        with self._lock:
            old = self._calls.get(execution.tool_call_id)
            if over_completed or not (old and old.completed):
                self._calls[execution.tool_call_id] = _Call(
                    execution.operation_id, execution.status == "completed", text
                )
