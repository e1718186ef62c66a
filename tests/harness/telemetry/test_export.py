"""Real processes, exporting by OTLP to a collector of the test's own."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import PRELUDE, eventually

from .support import Span, named, outline, statuses


def from_wire(span):
    attributes = {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}
    ids = map(int.from_bytes, (span.trace_id, span.span_id, span.parent_span_id))
    return Span(
        span.name, *ids, attributes, span.status.code == span.status.STATUS_CODE_ERROR, span.start_time_unix_nano
    )


@pytest.fixture
def collected(monkeypatch):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
            spans.extend(from_wire(span) for scope in scopes for span in scope.spans)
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
        yield spans
        server.shutdown()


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


def test_a_worker_closes_the_spans_that_a_killed_process_left_open(app, collected, tmp_path):
    app(SHOP + "instrument()").killed("rt.run(graph, {})")
    assert [span.name for span in collected] == ["step charge"]

    (tmp_path / "shop.py").write_text(PRELUDE + SHOP)
    worker = [sys.executable, "-m", "perdure", "--workspace", "workspace", "--app", "shop.py", "worker"]
    subprocess.run([*worker, "--until-idle", "--telemetry"], cwd=tmp_path, check=True, timeout=100)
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
    eventually(lambda: collected, 5)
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
