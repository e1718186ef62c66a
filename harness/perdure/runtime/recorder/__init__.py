"""Writes history and the ledger behind the journal."""

from .recorder import Recorder

__all__ = ["Recorder"]
