"""Session history: what was said and called, what it cost, how sessions nest, and search over it."""

from .costs import Costs
from .imports import Imports, import_converted, is_imported
from .messages import Messages
from .records import (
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
from .retention import Retention
from .search import Search
from .sessions import SESSIONS, Sessions, descends_from, earlier_sessions

__all__ = [
    "SESSIONS",
    "CostLine",
    "Costs",
    "ImportReport",
    "Imports",
    "Messages",
    "Retention",
    "RetentionReport",
    "Search",
    "SearchPage",
    "Session",
    "SessionMessage",
    "SessionPage",
    "SessionStatus",
    "SessionToolCall",
    "SessionTree",
    "Sessions",
    "Snippet",
    "Spending",
    "descends_from",
    "earlier_sessions",
    "import_converted",
    "is_imported",
]
