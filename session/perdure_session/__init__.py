"""What agents said and did: searchable history, a run ledger, transcripts, and stores for other agent loops."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:
    from perdure_checkpoint.errors import InvalidInput as InvalidInput
    from perdure_checkpoint.errors import NewerFormat as NewerFormat
    from perdure_checkpoint.errors import NotFound as NotFound
    from perdure_checkpoint.errors import NotStorable as NotStorable
    from perdure_checkpoint.errors import PerdureError as PerdureError
    from perdure_checkpoint.errors import StorageError as StorageError

    from .database import DEFAULT_FTS_SNIPPET_BYTES as DEFAULT_FTS_SNIPPET_BYTES
    from .database import db_path as db_path
    from .database import find_matches as find_matches
    from .errors import CannotOpenStore as CannotOpenStore
    from .errors import CwdNotEligible as CwdNotEligible
    from .errors import DamagedFile as DamagedFile
    from .errors import InvalidSessionState as InvalidSessionState
    from .errors import SessionKindUnsupported as SessionKindUnsupported
    from .errors import SessionNotFound as SessionNotFound
    from .errors import StaleTranscript as StaleTranscript
    from .errors import TurnFinished as TurnFinished
    from .facade import History as History
    from .facade import with_connection as with_connection
    from .facade import with_transaction as with_transaction
    from .file_sessions import FileSession as FileSession
    from .file_sessions import FileSessionStore as FileSessionStore
    from .file_sessions import Goal as Goal
    from .file_sessions import HistorySnapshot as HistorySnapshot
    from .file_sessions import append_message as append_message
    from .file_sessions import estimate_message_token_cost as estimate_message_token_cost
    from .file_sessions import load_history as load_history
    from .file_sessions import load_history_snapshot as load_history_snapshot
    from .file_sessions import read_messages as read_messages
    from .file_sessions import rewrite_messages as rewrite_messages
    from .functions import *  # noqa: F403
    from .history import CostLine as CostLine
    from .history import ImportReport as ImportReport
    from .history import RetentionReport as RetentionReport
    from .history import SearchPage as SearchPage
    from .history import Session as Session
    from .history import SessionMessage as SessionMessage
    from .history import SessionPage as SessionPage
    from .history import SessionStatus as SessionStatus
    from .history import SessionToolCall as SessionToolCall
    from .history import SessionTree as SessionTree
    from .history import Snippet as Snippet
    from .history import Spending as Spending
    from .interop import ImportSummary as ImportSummary
    from .interop import export_session as export_session
    from .interop import import_path as import_path
    from .interop import load_conversation as load_conversation
    from .interop import render_markdown as render_markdown
    from .jsonl import Damage as Damage
    from .ledger import AgentRun as AgentRun
    from .ledger import AgentRunPage as AgentRunPage
    from .ledger import AgentTeam as AgentTeam
    from .ledger import AgentTeamMember as AgentTeamMember
    from .ledger import AgentTeamPage as AgentTeamPage
    from .ledger import AgentTeamTask as AgentTeamTask
    from .ledger import AlreadyClaimed as AlreadyClaimed
    from .ledger import Blocked as Blocked
    from .ledger import Claimed as Claimed
    from .ledger import Completed as Completed
    from .ledger import GateFailed as GateFailed
    from .ledger import NotClaimed as NotClaimed
    from .ledger import RecoveryReport as RecoveryReport
    from .ledger import RunEvent as RunEvent
    from .ledger import RunTelemetry as RunTelemetry
    from .ledger import UnknownTask as UnknownTask
    from .ledger import WorkflowRun as WorkflowRun
    from .ledger import WorkflowRunPage as WorkflowRunPage
    from .message import Message as Message
    from .message import TokenUsage as TokenUsage
    from .message import ToolRequest as ToolRequest
    from .stores import EventEnvelope as EventEnvelope
    from .stores import EventStore as EventStore
    from .stores import MemoryStores as MemoryStores
    from .stores import MessageStore as MessageStore
    from .stores import SimpleMessageStore as SimpleMessageStore
    from .stores import SqliteStores as SqliteStores
    from .stores import StateStore as StateStore
    from .stores import StoredState as StoredState
    from .stores import StoredTurn as StoredTurn
    from .stores import ToolExecution as ToolExecution
    from .stores import ToolExecutionStore as ToolExecutionStore
    from .stores import ToolLogEntry as ToolLogEntry
    from .tools import ToolSnapshot as ToolSnapshot
    from .tools import ToolSpec as ToolSpec
    from .transcripts import Compaction as Compaction
    from .transcripts import Partial as Partial
    from .transcripts import Transcript as Transcript
    from .transcripts import TranscriptMeta as TranscriptMeta
    from .transcripts import TranscriptSession as TranscriptSession
    from .transcripts import adopt_legacy_transcripts as adopt_legacy_transcripts
    from .transcripts import read_transcript as read_transcript
else:
    # A part loads when one of its names is first used. The names that are not listed are those of `functions`.
    _PARTS = {
        ".database": "DEFAULT_FTS_SNIPPET_BYTES db_path find_matches",
        ".errors": """
            CannotOpenStore CwdNotEligible DamagedFile InvalidSessionState SessionKindUnsupported SessionNotFound
            StaleTranscript TurnFinished
        """,
        ".facade": "History with_connection with_transaction",
        ".file_sessions": """
            FileSession FileSessionStore Goal HistorySnapshot append_message estimate_message_token_cost load_history
            load_history_snapshot read_messages rewrite_messages
        """,
        ".history": """
            CostLine ImportReport RetentionReport SearchPage Session SessionMessage SessionPage SessionStatus
            SessionToolCall SessionTree Snippet Spending
        """,
        ".interop": "ImportSummary export_session import_path load_conversation render_markdown",
        ".jsonl": "Damage",
        ".ledger": """
            AgentRun AgentRunPage AgentTeam AgentTeamMember AgentTeamPage AgentTeamTask AlreadyClaimed Blocked Claimed
            Completed GateFailed NotClaimed RecoveryReport RunEvent RunTelemetry UnknownTask WorkflowRun WorkflowRunPage
        """,
        ".message": "Message TokenUsage ToolRequest",
        ".stores": """
            EventEnvelope EventStore MemoryStores MessageStore SimpleMessageStore SqliteStores StateStore StoredState
            StoredTurn ToolExecution ToolExecutionStore ToolLogEntry
        """,
        ".tools": "ToolSnapshot ToolSpec",
        ".transcripts": """
            Compaction Partial Transcript TranscriptMeta TranscriptSession adopt_legacy_transcripts read_transcript
        """,
        "perdure_checkpoint.errors": "InvalidInput NewerFormat NotFound NotStorable PerdureError StorageError",
    }
    _PART_OF = {name: part for part, names in _PARTS.items() for name in names.split()}

    def __getattr__(name: str) -> _Any:
        if name == "__all__":
            return sorted([*_PART_OF, *_import_module(".functions", __name__).__all__])
        if name in _PART_OF or (not name.startswith("_") and name in __getattr__("__all__")):
            part = _import_module(_PART_OF.get(name, ".functions"), __name__)
            return globals().setdefault(name, getattr(part, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))]
