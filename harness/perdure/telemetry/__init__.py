"""OpenTelemetry traces and metrics. Nothing of OpenTelemetry is imported until they are turned on."""

from .sources import Backlog, Tally, add_source, remove_source
from .switch import instrument

__all__ = ["Backlog", "Tally", "add_source", "instrument", "remove_source"]
