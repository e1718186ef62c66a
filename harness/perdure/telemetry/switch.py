"""Turns telemetry on and off. Nothing of OpenTelemetry is imported until it is turned on."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from perdure_checkpoint.errors import InvalidInput, MissingExtra

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


def instrument(
    provider: "TracerProvider | None" = None, *, meter_provider: "MeterProvider | None" = None, content: bool = False
) -> Callable[[], None]:
    """Trace every run that this process executes from now on, and report metrics. Returns a function that stops both.

    Each provider defaults to the global one. If you have set neither, both export as the `OTEL_*` variables direct, by
    default by OTLP over HTTP. Prompts, arguments, results and exceptions' messages are sent only with `content`.
    """
    if provider is not None and not hasattr(provider, "get_tracer"):
        raise InvalidInput(f"instrument() takes an OpenTelemetry TracerProvider, not {provider!r:.60}.")
    if meter_provider is not None and not hasattr(meter_provider, "get_meter"):
        raise InvalidInput(f"meter_provider is an OpenTelemetry MeterProvider, not {meter_provider!r:.60}.")
    try:
        from .observer import Telemetry

        telemetry = Telemetry(provider, meter_provider, content)
    except ImportError as error:
        raise MissingExtra("Telemetry", "otel") from error
    telemetry.start()
    return telemetry.stop
