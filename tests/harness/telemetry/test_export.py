"""Real processes, exporting by OTLP to a collector of the test's own."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from perdure import InvalidInput
from perdure.telemetry.providers import exporters
from tests.forked import Forked
from tests.support import PRELUDE, eventually

from .support import Span, named, outline, statuses


def from_wire(span):
    attributes = {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}
    ids = map(int.from_bytes, (span.trace_id, span.span_id, span.parent_span_id))
    return Span(
        span.name, *ids, attributes, span.status.code == span.status.STATUS_CODE_ERROR, span.start_time_unix_nano
    )


def points_of(metric):
    points = getattr(metric, metric.WhichOneof("data")).data_points
    return {tuple(pair.value.string_value for pair in point.attributes): point.as_int for point in points}


@pytest.fixture
def collector(monkeypatch):
    """It has the spans, and the last points of each metric. With `metrics` set to None, it takes only traces."""
    got = SimpleNamespace(spans=[], metrics={}, paths=set())

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            got.paths.add(self.path)
            if self.path == "/v1/traces":
                request = ExportTraceServiceRequest.FromString(body)
                scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
                got.spans.extend(from_wire(span) for scope in scopes for span in scope.spans)
            elif got.metrics is None:
                return self.send_error(404)
            else:
                request = ExportMetricsServiceRequest.FromString(body)
                scopes = [scope for resource in request.resource_metrics for scope in resource.scope_metrics]
                got.metrics |= {metric.name: points_of(metric) for scope in scopes for metric in scope.metrics}
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")  # so that nothing is sent by luck
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield got
        server.shutdown()


@pytest.fixture
def collected(collector):
    return collector.spans


SHOP = """
def pay(state, ctx):
    ctx.step("charge", effect, "charge")
    if not os.path.exists("died"):
        from opentelemetry import trace

        trace.get_tracer_provider().force_flush()
        die_once()
    ctx.step("ship", effect, "ship")

def order(state, ctx):
    ctx.run(payment, {})

payment, graph = one_node(pay, "payment"), one_node(order, "shop")
"""


@pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)
def test_a_worker_counts_a_takeover_and_closes_the_spans_that_a_killed_process_left_open(app, collector, tmp_path):
    collected = collector.spans
    app(SHOP + "instrument()").killed("rt.run(graph, {})")
    assert [span.name for span in collected] == ["step charge"]

    (tmp_path / "shop.py").write_text(PRELUDE + SHOP)
    command = ["perdure", "--workspace", "workspace", "--app", "shop.py", "worker", "--until-idle", "--telemetry"]
    worker = Forked(
        f"import runpy, sys; sys.argv = {command}; runpy.run_module('perdure', run_name='__main__')", tmp_path
    )
    printed = worker.communicate(100)
    assert worker.returncode == 0, printed
    assert [path.replace("invoke_workflow ", "") for path in outline(collected)] == [
        "shop",
        "shop > task order",
        "shop > task order > payment",
        "shop > task order > payment > task pay",
        "shop > task order > payment > task pay > step charge",
        "shop > shop",
        "shop > shop > task order",
        "shop > shop > task order > payment",
        "shop > shop > task order > payment > task pay",
        "shop > shop > task order > payment > task pay > step ship",
    ]
    assert len({span.trace for span in collected}) == 1
    assert statuses(collected, "task pay") == statuses(collected, "invoke_workflow shop") == ["crashed", "completed"]
    assert [span.failed for span in named(collected, "task pay")] == [True, False]
    assert collector.metrics["perdure.run.takeovers"] == {("shop",): 1}
    assert collector.metrics["perdure.queue.depth"][("shop",)] == 0


OWN_TRACER = "from opentelemetry.sdk.trace import TracerProvider; instrument(TracerProvider())"
LATER_METER = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider

instrument()
metrics.set_meter_provider(MeterProvider())
"""


@pytest.mark.parametrize(
    ("set_up", "variables", "paths", "complains"),
    [
        (LATER_METER, {}, {"/v1/traces", "/v1/metrics"}, False),
        ("instrument()", {"METRICS": "none"}, {"/v1/traces"}, False),
        ("instrument()", {"TRACES": "none"}, set(), False),
        (OWN_TRACER, {}, set(), False),
        (OWN_TRACER, {"METRICS": "otlp"}, {"/v1/metrics"}, True),
    ],
    ids=["by default", "turned off", "traces turned off", "own tracer provider", "asked for"],
)
def test_a_collector_of_traces_alone_is_no_fault_unless_metrics_were_asked_for(
    app, collector, monkeypatch, set_up, variables, paths, complains
):
    collector.metrics = None
    for signal, exporter in variables.items():
        monkeypatch.setenv(f"OTEL_{signal}_EXPORTER", exporter)
    process = app(f"graph = one_node(lambda state: None)\n{set_up}").start("rt.run(graph, {}).status")
    out, err = process.communicate(timeout=100)
    assert (out, collector.paths, bool(err)) == ('"completed"\n', paths, complains), err


def test_exporters_are_those_that_the_sdk_reads_from_the_environment(collector, monkeypatch):
    for given, names in [("", ["otlp_proto_http"]), (" NONE", []), ("console, otlp", ["console", "otlp_proto_http"])]:
        monkeypatch.setenv("OTEL_TRACES_EXPORTER", given)
        assert list(exporters("traces")) == names
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon")
    with pytest.raises(InvalidInput, match=r"pigeon.*change OTEL_EXPORTER_OTLP_PROTOCOL\."):
        exporters("metrics")


def test_spans_are_sent_before_sigterm_ends_the_process(app, collected):
    run = app("""
        def node(state, ctx):
            os.kill(os.getpid(), signal.SIGTERM)
            while True:
                ctx.step("again", time.sleep, 0.01)

        graph = one_node(node)
        instrument()
    """)
    assert run.start("rt.run(graph, {})").wait(60) == -15
    eventually(lambda: collected)
    assert statuses(collected, "invoke_workflow graph") == ["interrupted"]


def test_nothing_of_it_is_imported_while_it_is_off(app):
    run = app("""
        graph = one_node(lambda state, ctx: {"value": ctx.step("s", str)})

        def without_the_extra():
            sys.modules["opentelemetry"] = None
            try:
                instrument()
            except MissingExtra as error:
                return str(error)
    """)
    status, imported, refusal = run("[rt.run(graph, {}).status, 'opentelemetry' in sys.modules, without_the_extra()]")
    assert (status, imported, "`otel` extra" in refusal) == ("completed", False, True)
