"""Keeps each request that an agent sends to a model, and reads them back for `Runtime.model_calls`."""

from .pieces import instructions_of
from .writing import CallLog, LastRequest, Sources

__all__ = ["CallLog", "LastRequest", "Sources", "instructions_of"]
