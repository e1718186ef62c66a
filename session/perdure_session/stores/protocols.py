"""The protocols. A store is safe to share between threads, and what it returns is the caller's own copy."""

from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

from ..message import Message
from .records import EventEnvelope, StoredState, StoredTurn, ToolExecution, ToolLogEntry


@runtime_checkable
class SimpleMessageStore(Protocol):
    """Each session's messages, and a log of its tool calls."""

    def load(self, session_id: str) -> list[Message]:
        """The messages in the order they were added."""

    def append(self, session_id: str, message: Message) -> None:
        """Add a message to the end of the session."""

    def log_tool(self, session_id: str, name: str, args: Any, result: Any, duration_us: int) -> None:
        """Add a call to the session's tool log. `args` and `result` are any JSON values."""

    def load_tool_log(self, session_id: str) -> list[ToolLogEntry]:
        """The tool calls in the order they were logged."""

    def clear(self, session_id: str) -> None:
        """Remove the session's messages and its tool log."""


@runtime_checkable
class EventStore(Protocol):
    """Each thread's events, grouped in turns."""

    def append(self, thread_id: str, turn: int, envelope: EventEnvelope) -> None:
        """Raises `TurnFinished`, and stores nothing, if the turn has finished."""

    def finish_turn(self, thread_id: str, turn: int) -> None:
        """Raises `TurnFinished` the second time. A turn that was never seen is created empty."""

    def get_turn(self, thread_id: str, turn: int) -> StoredTurn | None:
        """The turn, or None."""

    def get_turns(self, thread_id: str) -> list[StoredTurn]:
        """The turns in ascending order."""

    def get_events(self, thread_id: str) -> list[EventEnvelope]:
        """Every event in the order it was added, whatever its turn."""

    def event_count(self, thread_id: str) -> int:
        """How many events the thread has, in all its turns."""

    def get_events_since(self, thread_id: str, offset: int) -> list[EventEnvelope]:
        """`get_events` without the first `offset`. An event's offset never changes."""

    def clear(self, thread_id: str) -> None:
        """Remove the thread's events and turns."""


@runtime_checkable
class MessageStore(Protocol):
    """Each thread's conversation."""

    def append(self, thread_id: str, message: Message) -> None:
        """Add a message to the end of the thread."""

    def get_history(self, thread_id: str) -> list[Message]:
        """The messages in the order they were added."""

    def count(self, thread_id: str) -> int:
        """How many messages the thread has."""

    def clear(self, thread_id: str) -> None:
        """Remove the thread's messages."""

    def replace_history(self, thread_id: str, messages: Iterable[Message]) -> None:
        """A reader sees all of the old history or all of the new, and a failure leaves the old."""


@runtime_checkable
class StateStore(Protocol):
    """Each thread's latest state."""

    def save(self, state: StoredState) -> None:
        """Replace the thread's state."""

    def load(self, thread_id: str) -> StoredState | None:
        """The state that was saved last, or None."""

    def delete(self, thread_id: str) -> None:
        """Does nothing if there is no such state."""


@runtime_checkable
class ToolExecutionStore(Protocol):
    """Tool calls by id, so that a loop can tell after a crash which ones started and which ones ended."""

    def record_execution(self, execution: ToolExecution) -> None:
        """Call before the tool runs. Adds or replaces the call, unless it is stored as completed."""

    def update_execution(self, execution: ToolExecution) -> None:
        """Call afterwards. Adds or replaces the call."""

    def get_execution(self, tool_call_id: str) -> ToolExecution | None:
        """The call, or None."""

    def get_execution_by_operation_id(self, operation_id: str) -> ToolExecution | None:
        """Of several calls with that operation id, the one added last."""
