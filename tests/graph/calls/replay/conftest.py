import zlib

import pytest

from perdure import Runtime
from perdure.testing import Clock

from .kit import World


def pytest_generate_tests(metafunc):
    """A third of these tests run on both databases, to keep the suite quick. `--postgres` runs them all there."""
    is_sampled = zlib.crc32(metafunc.function.__name__.encode()) % 3 == 0
    if is_sampled and not (metafunc.config.option.postgres or metafunc.definition.get_closest_marker("sqlite_only")):
        metafunc.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def world():
    return World()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def boot(workspace, clock):
    """Opens a new Runtime on the test's workspace, as a restart does. With no graph it can only store what comes."""
    return lambda *graphs, **options: Runtime(workspace, graphs, clock=clock, grace=0.5, **options)


@pytest.fixture
def rt(boot):
    with boot() as runtime:
        yield runtime
