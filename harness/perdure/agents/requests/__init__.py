"""Keeps each request that an agent sends to a model, and reads them back for `Runtime.model_calls`."""

from .pieces import instructions_of
from .reading import ModelCall, read_model_calls
from .writing import CallLog, LastRequest, Sources

__all__ = ["CallLog", "LastRequest", "ModelCall", "Sources", "instructions_of", "read_model_calls"]
