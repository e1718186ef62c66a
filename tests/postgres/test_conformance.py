from contextlib import closing

import pytest

from perdure import StorageError
from perdure.backends import BackendSuite, open_backend
from tests.simulation.simulate import simulate


@pytest.fixture(autouse=True)
def pgvector_where_needed(request):
    if "vectors" in request.node.name and request.cls is not TestSqlite:
        request.getfixturevalue("pgvector")


@pytest.mark.sqlite_only
class TestSqlite(BackendSuite):
    @pytest.fixture
    def backend(self, workspace):
        with closing(open_backend(workspace, None)) as opened:
            yield opened


class TestPostgres(BackendSuite):
    pass


class TestPostgresBehindPgBouncer(BackendSuite):
    @pytest.fixture
    def backend(self, pooler, schema, workspace):
        with closing(open_backend(workspace, pooler.url(schema=schema))) as opened:
            yield opened


@pytest.mark.parametrize(
    "check",
    [
        "test_of_racing_openings_and_answers_one_wins",
        "test_no_signal_slips_past_a_listener",
        "test_no_wake_up_is_lost_to_a_release",
    ],
)
def test_the_suite_catches_a_backend_that_takes_no_locks(url, schema, workspace, check):
    with pytest.raises((AssertionError, StorageError), match=r"should be|duplicate key"):
        for attempt in range(20):
            with closing(open_backend(workspace, url(schema=f"{schema}_{attempt}"))) as careless:
                careless._lock = lambda threads=(), runs=(): None
                getattr(BackendSuite(), check)(careless)


def test_the_simulation_gives_the_references_state(backend):
    report = simulate(range(20), backend)
    assert not report.failures, "\n".join(report.failures)
    assert report.counts["takeovers"] and report.counts["fenced commits"] and report.counts["child runs"]
