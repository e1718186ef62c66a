"""The engine's observer, which passes what it is told to tracing and to metrics."""

import threading
import time
from weakref import WeakValueDictionary

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from perdure_checkpoint.codec import Json
from perdure_checkpoint.storage import RunRow
from perdure_graph.engine import Engine, Execution, Watch

from .faults import harmless
from .metrics import Metrics
from .providers import FLUSH_SECONDS, behind_proxy, default_meter_provider, default_tracer_provider
from .tracing import Tracing


class Telemetry:
    def __init__(self, tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None, content: bool):
        self._tracer_provider = tracer_provider or default_tracer_provider()
        self._meter_provider = meter_provider or default_meter_provider(self._tracer_provider)
        self._tracing, self._metrics = Tracing(self._tracer_provider, content), Metrics(self._meter_provider)
        self._executing: WeakValueDictionary[str, Execution] = WeakValueDictionary()

    def start(self) -> None:
        Engine.observer, Metrics.provider_in_use = self, self._meter_provider

    def stop(self) -> None:
        if Engine.observer is self:
            Engine.observer = Metrics.provider_in_use = None

    def watch(self, execution: Execution) -> Watch | None:
        self._executing[execution.row.id] = execution
        return self._tracing.watch(execution)

    def notes_for_queue(self) -> dict[str, Json]:
        return self._tracing.notes_for_queue()

    def run_failed(self, row: RunRow, cause: BaseException | None) -> None:
        execution = self._executing.get(row.id)
        self._metrics.count_failure(row, cause, execution.progress if execution else None)

    def run_taken_over(self, row: RunRow) -> None:
        self._metrics.count_takeover(row)

    @harmless
    def flush(self) -> None:
        # On threads that can be left behind, since an exporter keeps trying a collector that is down.
        deadline, threads = time.monotonic() + FLUSH_SECONDS, []
        for provider in (self._tracer_provider, behind_proxy(self._meter_provider)):
            if force_flush := getattr(provider, "force_flush", None):
                threads.append(threading.Thread(target=harmless(force_flush), name="perdure-telemetry", daemon=True))
                threads[-1].start()
        for thread in threads:
            thread.join(deadline - time.monotonic())
