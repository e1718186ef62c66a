"""Metrics, as the SDK's own reader collects them."""

import os
import threading
import weakref

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.trace import NoOpTracerProvider

from perdure import InvalidInput, Outcome, Runtime, instrument
from tests.harness import checkout
from tests.postgres.servers import Postgres
from tests.support import chain, eventually, failure, says

on_both = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)

quick = chain(says("done"), name="quick")
asking = chain(lambda state, ctx: {"value": ctx.ask("Secret?")}, name="asking")
failing = chain(lambda state: {"value": 1 / 0}, name="failing")


class Meters:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def turn_on(self):
        return instrument(NoOpTracerProvider(), meter_provider=self.provider)

    def collect(self):
        """Each value, by its metric's name and then its attributes' values."""
        data = self.reader.get_metrics_data()
        metrics = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return {
            " ".join([metric.name.removeprefix("perdure."), *point.attributes.values()]): point.value
            for metric in metrics
            for point in metric.data.data_points
        }

    def of(self, graph, kind):
        return [value for name, value in self.collect().items() if name.startswith(kind) and name.endswith(graph)]


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def meters(monkeypatch):
    # Other tests may have left Runtimes open.
    monkeypatch.setattr("perdure.telemetry.sources._sources", weakref.WeakValueDictionary())
    stop = (meters := Meters()).turn_on()
    yield meters
    stop()


@on_both
def test_the_queue_and_the_questions_are_counted_and_aged(meters, workspace):
    clock = Clock()
    with Runtime(workspace, [quick, asking], clock=clock) as rt:
        assert meters.of("quick", "queue") == meters.of("asking", "question") == [0, 0]
        first = rt.run(asking, {}, thread="t")
        rt.submit(asking, {}, thread="t")
        clock.now += 10
        rt.run(asking, {})
        assert meters.of("asking", "queue") == [1, 0], "it cannot start while its thread is busy"

        rt.submit(quick, {})
        clock.now += 5
        assert meters.of("quick", "queue") == [1, 5]
        assert meters.of("asking", "question") == [2, 15]

        with Runtime(workspace, clock=clock) as without_code:
            without_code.answer(first.questions[0].id, "yes")
            clock.now += 2
            assert meters.of("asking", "queue") == [2, 2], "two Runtimes on one database count it once"
        assert meters.of("asking", "question") == [1, 7]

        rt.work(until_idle=True)
        assert meters.of("quick", "queue") == meters.of("asking", "queue") == [0, 0]


@on_both
def test_the_lag_is_the_age_of_what_history_lacks(meters, workspace, monkeypatch):
    monkeypatch.setattr("perdure.runtime.recorder.recorder.BATCH_SECONDS", 600)
    clock = Clock()
    with Runtime(workspace, clock=clock) as rt:
        for seconds in (30, 7):
            run = rt.run(quick, {})
            clock.now += seconds
            assert meters.collect()["history.lag"] == seconds
            rt.history.list_messages(run.id)
            assert meters.collect()["history.lag"] == 0


@on_both
def test_a_failure_is_counted_once_and_a_child_s_is_not(meters, rt):
    failure(rt.run, failing, {})
    failure(rt.run, chain(lambda state, ctx: ctx.run(failing, {}), name="parent"), {})
    first = rt.submit(quick, {}, thread="t")
    misfit = rt.submit(quick, {"log": 5}, thread="t")  # which can be checked only when its turn comes
    rt.work(until_idle=True)
    assert [rt.get(run.id).status for run in (first, misfit)] == ["completed", "failed"]
    assert {name: value for name, value in meters.collect().items() if name.startswith("run.")} == {
        "run.failures failing ZeroDivisionError": 1,
        "run.failures parent RunFailed": 1,
        "run.failures quick InvalidInput": 1,
    }


def test_gauges_stop_with_telemetry_and_with_the_runtime_and_in_a_forked_child(meters, workspace):
    with Runtime(workspace) as rt:
        rt.submit(quick, {})
        meters.turn_on()()
        assert meters.collect() == {}
        stop = meters.turn_on()
        assert meters.collect()["queue.depth quick"] == 1
        if not (child := os.fork()):
            os._exit(len(meters.collect()))
        assert os.waitpid(child, 0)[1] == 0
    meters.collect()  # what closing flushed
    assert meters.collect() == {}
    stop()


def test_an_outage_leaves_the_gauges_out_and_holds_no_more_threads(meters, workspace, installed, monkeypatch):
    with installed(Postgres) as server, Runtime(workspace, database=server.url(patience=600)) as rt:
        rt.submit(quick, {})
        server.stop()
        try:
            with monkeypatch.context() as patch:
                patch.setattr("perdure.telemetry.metrics._READ_SECONDS", 0.02)
                assert [meters.collect() for _ in range(10)] == [{}] * 10
            assert sum(thread.name == "perdure-monitor" for thread in threading.enumerate()) <= 2
        finally:
            server.start()
        eventually(lambda: meters.collect().get("queue.depth quick") == 1)


def test_a_tracer_provider_is_not_taken_for_a_meter_provider():
    with pytest.raises(InvalidInput, match="MeterProvider"):
        instrument(meter_provider=NoOpTracerProvider())


def test_a_failure_that_is_undone_counts_once_and_a_cancel_with_undo_not_at_all(meters, rt):
    run = rt.answer(rt.run(checkout.checkout, {"order": "stuck"}).questions[0].id, "")
    failure(rt.answer, run.questions[0].id, Outcome.done(None))
    rt.cancel(rt.run(checkout.sleeper, {"order": "A1"}).id, undo=True)
    failures = {name: count for name, count in meters.collect().items() if name.startswith("run.failures")}
    assert failures == {"run.failures checkout LookupError": 1}
