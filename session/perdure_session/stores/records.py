"""What the stores hold."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import AwareDatetime, Field

from ..message import TokenUsage
from ..records import Record


def _now() -> datetime:
    return datetime.now(UTC)


class ToolLogEntry(Record):
    """One call in a `SimpleMessageStore`'s log of tools."""

    name: str
    args: Any
    result: Any
    duration_us: int


class EventEnvelope(Record):
    """An event, which is any JSON value. The store keeps `sequence` but does not order by it."""

    event_id: str
    sequence: int
    timestamp: AwareDatetime = Field(default_factory=_now)
    event: Any


class StoredTurn(Record):
    """A turn's events, in the order they were added."""

    turn: int
    events: tuple[EventEnvelope, ...]
    finished: bool


class StoredState(Record):
    """What a `StateStore` keeps for a thread: its totals, and any JSON of the loop's own."""

    thread_id: str
    turn_count: int = 0
    total_usage: TokenUsage = Field(default_factory=TokenUsage)
    metadata: dict[str, Any] = {}
    created_at: AwareDatetime = Field(default_factory=_now)


class ToolExecution(Record):
    """One call of a tool. `operation_id` is the name that an outside service gave to the work, if any."""

    tool_call_id: str
    thread_id: str
    tool_name: str
    display_name: str = ""
    input: Any = None
    status: Literal["in_flight", "completed"] = "in_flight"
    result: Any = None
    operation_id: str | None = None
    started_at: AwareDatetime = Field(default_factory=_now)
    completed_at: AwareDatetime | None = None
