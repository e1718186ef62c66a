"""Session history: what was said and called, what it cost, and how sessions nest. `_ledger` builds on this."""

from ._records import (
    CostLine,
    ImportReport,
    RetentionReport,
    SearchPage,
    Session,
    SessionMessage,
    SessionPage,
    SessionStatus,
    SessionToolCall,
    SessionTree,
    Snippet,
    Spending,
)
from ._schema import DEFAULT_FTS_SNIPPET_BYTES
from ._store import db_path

__all__ = [
    "DEFAULT_FTS_SNIPPET_BYTES",
    "CostLine",
    "ImportReport",
    "RetentionReport",
    "SearchPage",
    "Session",
    "SessionMessage",
    "SessionPage",
    "SessionStatus",
    "SessionToolCall",
    "SessionTree",
    "Snippet",
    "Spending",
    "db_path",
]
