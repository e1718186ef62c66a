"""What agents said and did: searchable history, a run ledger, transcripts, and stores for other agent loops."""

from perdure_checkpoint._errors import InvalidInput, NewerFormat, NotFound, NotStorable, PerdureError, StorageError
from perdure_checkpoint._tools import ToolSnapshot, ToolSpec

from . import _history, _ledger
from ._errors import (
    CannotOpenStore,
    CwdNotEligible,
    DamagedFile,
    InvalidSessionState,
    SessionKindUnsupported,
    SessionNotFound,
    StaleTranscript,
    TurnFinished,
)
from ._exchange._conversation import load_conversation
from ._exchange._export import export_session, render_markdown
from ._exchange._import import ImportSummary, import_path
from ._files._budget import HistorySnapshot, estimate_message_token_cost, load_history, load_history_snapshot
from ._files._index import FileSession, Goal
from ._files._messages import append_message, read_messages, rewrite_messages
from ._files._store import FileSessionStore
from ._history import *  # noqa: F403
from ._jsonl import Damage
from ._ledger import *  # noqa: F403
from ._message import Message, TokenUsage, ToolRequest
from ._stores._memory import MemoryStores
from ._stores._protocols import EventStore, MessageStore, SimpleMessageStore, StateStore, ToolExecutionStore
from ._stores._records import AgentState, EventEnvelope, StoredTurn, ToolExecution, ToolLogEntry
from ._stores._sqlite import SqliteStores
from ._transcripts._adoption import adopt_legacy_transcripts
from ._transcripts._format import Compaction, Partial, TranscriptMeta
from ._transcripts._reader import Transcript, read_transcript
from ._transcripts._session import TranscriptSession

__all__ = [
    "AgentState",
    "CannotOpenStore",
    "Compaction",
    "CwdNotEligible",
    "Damage",
    "DamagedFile",
    "EventEnvelope",
    "EventStore",
    "FileSession",
    "FileSessionStore",
    "Goal",
    "HistorySnapshot",
    "ImportSummary",
    "InvalidInput",
    "InvalidSessionState",
    "MemoryStores",
    "Message",
    "MessageStore",
    "NewerFormat",
    "NotFound",
    "NotStorable",
    "Partial",
    "PerdureError",
    "SessionKindUnsupported",
    "SessionNotFound",
    "SimpleMessageStore",
    "SqliteStores",
    "StaleTranscript",
    "StateStore",
    "StorageError",
    "StoredTurn",
    "TokenUsage",
    "ToolExecution",
    "ToolExecutionStore",
    "ToolLogEntry",
    "ToolRequest",
    "ToolSnapshot",
    "ToolSpec",
    "Transcript",
    "TranscriptMeta",
    "TranscriptSession",
    "TurnFinished",
    "adopt_legacy_transcripts",
    "append_message",
    "estimate_message_token_cost",
    "export_session",
    "import_path",
    "load_conversation",
    "load_history",
    "load_history_snapshot",
    "read_messages",
    "read_transcript",
    "render_markdown",
    "rewrite_messages",
]
__all__ += _history.__all__
__all__ += _ledger.__all__
