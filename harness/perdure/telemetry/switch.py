"""OpenTelemetry traces. Nothing of OpenTelemetry is imported until they are turned on."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from perdure_checkpoint.errors import InvalidInput, MissingExtra
from perdure_graph.engine import Engine

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


def instrument(provider: "TracerProvider | None" = None, *, content: bool = False) -> Callable[[], None]:
    """Trace every run that this process executes from now on. Returns a function that turns that off again.

    `provider` defaults to the global one. If that has not been set, it is set to export by OTLP over HTTP, as the
    `OTEL_*` variables direct. Prompts, arguments, results and exceptions' messages are sent only with `content`.
    """
    if provider is not None and not hasattr(provider, "get_tracer"):
        raise InvalidInput(f"instrument() takes an OpenTelemetry TracerProvider, not {provider!r:.60}.")
    try:
        from .tracing import Tracing, global_provider

        Engine.observer = tracing = Tracing(provider or global_provider(), content)
    except ImportError as error:
        raise MissingExtra("Telemetry", "otel") from error

    def stop() -> None:
        if Engine.observer is tracing:
            Engine.observer = None

    return stop
