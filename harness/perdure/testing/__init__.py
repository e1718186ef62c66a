"""Stand-ins for a model and for time, a crash at every commit, and recorded runs. `.plugin` has pytest fixtures."""

from .clock import Clock
from .crashes import crash_matrix
from .findings import CrashReport
from .replaying import record, replay
from .scripted import ScriptedModel, call

__all__ = ["Clock", "CrashReport", "ScriptedModel", "call", "crash_matrix", "record", "replay"]
