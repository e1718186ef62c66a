import asyncio
from xml.etree import ElementTree

import pytest

from . import chart, crowd, filtered_lists, growth, steps, tenants
from .one import measure
from .workloads import SIZES


@pytest.mark.parametrize("system", ["floor", "perdure", "perdure-pydantic-async"])
@pytest.mark.parametrize("workload", SIZES)
def test_each_workload_runs_and_stores_something(system, workload):
    assert measure(system, workload, 5)["bytes"] > 0


def test_a_thousand_messages_of_a_kilobyte_take_under_four_megabytes():
    assert measure("perdure-async", "chat", 1000)["bytes"] < 4e6


def test_two_hundred_tool_calls_of_a_kilobyte_take_under_two_megabytes():
    empty = measure("perdure-async", "agent", 0)["bytes"]  # a page for each table and index
    assert empty < 0.6e6 and measure("perdure-async", "agent", 200)["bytes"] - empty < 1.7e6


@pytest.mark.sqlite_only
def test_the_measurements_of_labels_run(tmp_path):
    place = str(filtered_lists.filled(tmp_path, 40)), None
    assert len(list(filtered_lists.compare([place], rounds=1))) == len(filtered_lists.LISTS)
    asyncio.run(tenants.fill(place, backlog=20, tenants=1, asleep=5))
    [(rates, waits)] = tenants.measure(place, tenants=1, all_caps=[tenants.ONE_CAP], scale=0.002, rounds=1)
    assert (len(rates), len(waits)) == (1, 5)


def test_the_other_measurements_run(workspace, monkeypatch):
    monkeypatch.setattr(crowd, "MODEL_SECONDS", 0)
    assert min(asyncio.run(crowd.crowd(workspace, 2))) > 0
    assert steps.seconds_for_steps("plain @step", 3, False) > 0 and list(steps.rounds([1, 2], 2)) == [1, 2]
    assert list(growth.resuming([2, 3], rounds=2)) == [2, 3]
    drawn = ElementTree.fromstring(chart.draw({"loop": {"floor": 1, "perdure": 2}}))
    assert [float(bar.get("width")) for bar in drawn if bar.get("rx")] == [chart.LONGEST / 2, chart.LONGEST]
