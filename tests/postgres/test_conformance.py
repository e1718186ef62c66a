from contextlib import closing

import pytest

from perdure import StorageError
from perdure_checkpoint.opening import open_backend
from tests.checkpoint.storage import test_races
from tests.simulation.simulate import simulate


@pytest.mark.parametrize(
    "check",
    [
        "test_of_racing_openings_and_answers_one_wins",
        "test_no_signal_slips_past_a_listener",
        "test_no_wake_up_is_lost_to_a_release",
    ],
)
def test_the_suite_catches_a_backend_that_takes_no_locks(url, schema, workspace, check):
    with pytest.raises((AssertionError, StorageError), match=r"assert|duplicate key"):
        for attempt in range(20):
            with closing(open_backend(workspace, url(schema=f"{schema}_{attempt}"))) as careless:
                careless._lock = lambda threads=(), runs=(): None
                getattr(test_races, check)(careless)


def test_the_simulation_gives_the_references_state(backend):
    report = simulate(range(20), backend)
    assert not report.failures, "\n".join(report.failures)
    assert report.counts["takeovers"] and report.counts["fenced commits"] and report.counts["child runs"]
