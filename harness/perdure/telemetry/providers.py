"""Makes the providers that `instrument` was not given, with the exporters that the SDK reads from `OTEL_*`.

The SDK's whole configurator is not used, because it also sets the global providers of metrics and logs, and would so
shut out those that the program sets later.
"""

import atexit
import contextvars
import functools
import logging
import os
from typing import Any, Literal

from opentelemetry import metrics, trace
from opentelemetry.sdk import _configuration as sdk  # the module on which OpenTelemetry's distributions are built
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    MetricExporter,
    MetricExportResult,
    MetricReader,
    PeriodicExportingMetricReader,
)

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import bound

from .faults import harmless

FLUSH_SECONDS = 2
_OVER_HTTP = "otlp_proto_http"
_own_tracer_providers: list[trace.TracerProvider] = []


def default_tracer_provider() -> trace.TracerProvider:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        sampler, ids = sdk._import_sampler(sdk._get_sampler()), sdk._import_id_generator(sdk._get_id_generator())
        sdk._init_tracing(exporters("traces"), id_generator=ids, sampler=sampler)
        _own_tracer_providers.append(trace.get_tracer_provider())
    return trace.get_tracer_provider()


def default_meter_provider(tracer_provider: trace.TracerProvider) -> metrics.MeterProvider:
    """The global one, unless that has not been set, and metrics are asked for or can follow our traces."""
    provider = metrics.get_meter_provider()
    is_asked_for = bool(_setting("METRICS_EXPORTER") or _setting("EXPORTER_OTLP_METRICS_ENDPOINT"))
    traces_only = _setting("EXPORTER_OTLP_TRACES_ENDPOINT") and not _setting("EXPORTER_OTLP_ENDPOINT")
    follows = tracer_provider in _own_tracer_providers and _OVER_HTTP in exporters("traces") and not traces_only
    return (_is_proxy(provider) and (is_asked_for or follows) and _own_meter_provider(is_asked_for)) or provider


def exporters(signal: Literal["traces", "metrics"]) -> dict[str, Any]:
    """The classes that the SDK chooses, by name. The default is OTLP over HTTP, which the `otel` extra installs."""
    variables = (f"{signal.upper()}_EXPORTER", f"EXPORTER_OTLP_{signal.upper()}_PROTOCOL", "EXPORTER_OTLP_PROTOCOL")
    try:
        names = (
            sdk._get_exporter_names(signal)
            if _setting(variables[0])
            else [sdk._get_exporter_entry_point("otlp", signal)]
        )
        if not any("grpc" in _setting(variable) for variable in variables):
            names = [_OVER_HTTP if name == "otlp_proto_grpc" else name for name in names]
        return dict(sdk._import_config_components(names, f"opentelemetry_{signal}_exporter"))
    except RuntimeError as error:
        given = " and ".join(f"OTEL_{variable}" for variable in variables if _setting(variable))
        raise InvalidInput(
            f"OpenTelemetry cannot export {signal}: {error}. Install what is missing, or change {given}."
        ) from None


def behind_proxy(provider: metrics.MeterProvider) -> metrics.MeterProvider:
    """The provider that gets this one's instruments. A proxy hands them to the global one, once that is set."""
    return metrics.get_meter_provider() if _is_proxy(provider) else provider


def _is_proxy(provider: metrics.MeterProvider) -> bool:
    return hasattr(provider, "on_set_meter_provider")  # its class is private


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()


@functools.cache
def _own_meter_provider(is_asked_for: bool) -> MeterProvider | None:
    """It is not made global. That would shut out one that the program sets later, and send other libraries' metrics."""
    made = [cls() if is_asked_for else _quiet(cls) for cls in exporters("metrics").values()]
    if not made:
        return None
    readers = [each if isinstance(each, MetricReader) else PeriodicExportingMetricReader(each) for each in made]
    provider = MeterProvider(readers, shutdown_on_exit=False)  # which would wait long for a collector that is down
    atexit.register(harmless(provider.shutdown), FLUSH_SECONDS * 1000)
    return provider


def _quiet(cls: Any) -> MetricExporter:
    """An exporter that logs no failure until it has once succeeded, since a collector may take only traces."""
    may_log = contextvars.ContextVar("perdure_may_log", default=True)  # so that the program's own exporters still do
    logging.getLogger(cls.__module__).addFilter(lambda _: may_log.get())

    class Exporter(cls):  # type: ignore[misc]
        should_succeed = False

        def export(self, *args: Any, **kwargs: Any) -> Any:
            try:
                with bound(may_log, self.should_succeed):
                    result = super().export(*args, **kwargs)
            except OSError:  # older exporters raise when they cannot connect
                if self.should_succeed:
                    raise
                return MetricExportResult.FAILURE
            self.should_succeed |= result is MetricExportResult.SUCCESS
            return result

    return Exporter()
