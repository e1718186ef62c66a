"""Writes history and the ledger behind the journal."""

from .moving import move_workspace
from .recorder import Recorder

__all__ = ["Recorder", "move_workspace"]
