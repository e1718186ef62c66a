"""Stand-ins for a model and for time, and a crash at every commit. The pytest fixtures are in `.plugin`."""

from .clock import Clock
from .crashes import crash_matrix
from .findings import CrashReport
from .scripted import ScriptedModel, call

__all__ = ["Clock", "CrashReport", "ScriptedModel", "call", "crash_matrix"]
