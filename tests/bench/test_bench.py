import pytest

from .one import measure
from .workloads import SIZES


@pytest.mark.parametrize("system", ["floor", "perdure", "perdure-async"])
@pytest.mark.parametrize("workload", SIZES)
def test_each_workload_runs_and_stores_something(system, workload):
    assert measure(system, workload, 5)["bytes"] > 0


def test_a_thousand_messages_of_a_kilobyte_take_under_four_megabytes():
    assert measure("perdure-async", "chat", 1000)["bytes"] < 4e6
