"""Stand-ins for a model and for time. The pytest fixtures are in `perdure.testing.plugin`."""

from ._clock import Clock
from ._scripted import ScriptedModel, call

__all__ = ["Clock", "ScriptedModel", "call"]
