"""Sessions as plain files, in the format of TARS: an index, and a file of messages for each."""

from .budget import HistorySnapshot, estimate_message_token_cost, load_history, load_history_snapshot
from .index import INDEX_FILE, SESSIONS_FOLDER, FileSession, Goal, editing_index, read_entry, read_index
from .messages import append_message, encode_messages, read_messages, read_with_torn, rewrite_messages
from .store import FileSessionStore

__all__ = [
    "INDEX_FILE",
    "SESSIONS_FOLDER",
    "FileSession",
    "FileSessionStore",
    "Goal",
    "HistorySnapshot",
    "append_message",
    "editing_index",
    "encode_messages",
    "estimate_message_token_cost",
    "load_history",
    "load_history_snapshot",
    "read_entry",
    "read_index",
    "read_messages",
    "read_with_torn",
    "rewrite_messages",
]
