import pytest

from perdure.testing import record, replay
from tests.harness.testing.support import world


@pytest.fixture(autouse=True)
def empty_world():
    world.clear()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recordings" / "run.json"


@pytest.fixture
def replayed(path):
    """Records a run and replays it, which must touch nothing and end in the same way."""

    def play(rt, run, graph, **options):
        run, before = rt.get(run.id), list(world)
        again = replay(record(rt, run.id, path), graph, **options)
        assert world == before
        assert (again.status, vars(again.state), again.undone) == (run.status, vars(run.state), run.undone)
        return again

    return play


@pytest.fixture
def difference(path):
    """What a replay of the last recording says of other code."""

    def of(graph, **options):
        before = list(world)
        with pytest.raises(AssertionError, match="differs from the recording") as caught:
            replay(path, graph, **options)
        assert world == before and len(str(caught.value)) < 1000
        return str(caught.value)

    return of
