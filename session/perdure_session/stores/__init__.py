"""Store protocols for agent loops other than Perdure's own, and their implementation in a file or in memory."""

from .protocols import EventStore, MessageStore, SimpleMessageStore, StateStore, ToolExecutionStore
from .records import EventEnvelope, StoredState, StoredTurn, ToolExecution, ToolLogEntry
from .sqlite import MemoryStores, SqliteStores

__all__ = [
    "EventEnvelope",
    "EventStore",
    "MemoryStores",
    "MessageStore",
    "SimpleMessageStore",
    "SqliteStores",
    "StateStore",
    "StoredState",
    "StoredTurn",
    "ToolExecution",
    "ToolExecutionStore",
    "ToolLogEntry",
]
