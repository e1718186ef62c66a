"""Chooses the providers that `instrument` was not given, and makes those that export by OTLP."""

import atexit
import contextvars
import functools
import logging
import os
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from .faults import harmless

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import MetricExporter

FLUSH_SECONDS = 2


class _OwnTracerProvider(TracerProvider):
    """Its class shows that the program left exporting to us."""


def default_tracer_provider() -> trace.TracerProvider:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        provider = _OwnTracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
    return trace.get_tracer_provider()


def default_meter_provider(tracer_provider: trace.TracerProvider) -> metrics.MeterProvider:
    """The global one, unless that has not been set and there is a collector to send metrics to."""
    provider = metrics.get_meter_provider()
    if not _is_proxy(provider):
        return provider
    if exporters := _setting("METRICS_EXPORTER"):
        is_asked_for = has_collector = "otlp" in map(str.strip, exporters.lower().split(","))
    else:
        is_asked_for = bool(_setting("EXPORTER_OTLP_METRICS_ENDPOINT"))
        traces_only = _setting("EXPORTER_OTLP_TRACES_ENDPOINT") and not _setting("EXPORTER_OTLP_ENDPOINT")
        has_collector = is_asked_for or (isinstance(tracer_provider, _OwnTracerProvider) and not traces_only)
    return (has_collector and _own_meter_provider(is_asked_for)) or provider


def behind_proxy(provider: metrics.MeterProvider) -> metrics.MeterProvider:
    """The provider that gets this one's instruments. A proxy hands them to the global one, once that is set."""
    return metrics.get_meter_provider() if _is_proxy(provider) else provider


def _is_proxy(provider: metrics.MeterProvider) -> bool:
    return hasattr(provider, "on_set_meter_provider")  # its class is private


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()


@functools.cache
@harmless
def _own_meter_provider(is_asked_for: bool) -> metrics.MeterProvider:
    """It is not made global. That would shut out one that the program sets later, and send other libraries' metrics."""
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    reader = PeriodicExportingMetricReader(_metric_exporter(is_asked_for))
    provider = MeterProvider([reader], shutdown_on_exit=False)  # which would wait long for a collector that is down
    atexit.register(harmless(provider.shutdown), FLUSH_SECONDS * 1000)
    return provider


def _metric_exporter(is_asked_for: bool) -> "MetricExporter":
    """A collector may take only traces. So failures are logged only if metrics were asked for, or were once taken."""
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.sdk.metrics.export import MetricExportResult

    may_log = contextvars.ContextVar("perdure_may_log", default=True)  # so that the program's own exporters still do
    logging.getLogger(OTLPMetricExporter.__module__).addFilter(lambda _: may_log.get())

    class Exporter(OTLPMetricExporter):
        should_succeed = is_asked_for

        def export(self, *args: Any, **kwargs: Any) -> MetricExportResult:
            token = may_log.set(self.should_succeed)
            try:
                result = super().export(*args, **kwargs)
            except OSError:  # older exporters raise when they cannot connect
                if self.should_succeed:
                    raise
                return MetricExportResult.FAILURE
            finally:
                may_log.reset(token)
            self.should_succeed |= result is MetricExportResult.SUCCESS
            return result

    return Exporter()
