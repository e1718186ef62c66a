"""Stand-ins for a model and for time, and a crash at every commit. The pytest fixtures are in `.plugin`."""

from ._clock import Clock
from ._crashes import crash_matrix
from ._findings import CrashReport
from ._scripted import ScriptedModel, call

__all__ = ["Clock", "CrashReport", "ScriptedModel", "call", "crash_matrix"]
