"""What agents said and did: searchable history, a run ledger, transcripts, and stores for other agent loops."""

from perdure_checkpoint._errors import InvalidInput, NewerFormat, NotFound, NotStorable, PerdureError, StorageError

from . import _history, _ledger
from ._errors import InvalidSessionState, SessionNotFound
from ._history import *  # noqa: F403
from ._ledger import *  # noqa: F403
from ._message import Message, TokenUsage, ToolRequest

__all__ = [
    "InvalidInput",
    "InvalidSessionState",
    "Message",
    "NewerFormat",
    "NotFound",
    "NotStorable",
    "PerdureError",
    "SessionNotFound",
    "StorageError",
    "TokenUsage",
    "ToolRequest",
]
__all__ += getattr(_history, "__all__", [])
__all__ += getattr(_ledger, "__all__", [])
