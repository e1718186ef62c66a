"""OpenTelemetry traces. Nothing of OpenTelemetry is imported until they are turned on."""

from .switch import instrument

__all__ = ["instrument"]
