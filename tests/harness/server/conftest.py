import pytest

from tests.harness.server import shop
from tests.harness.server.support import serving


@pytest.fixture(scope="session")
def shared(tmp_path_factory, request):
    """One server of the shop for the tests that do not mind each other's runs. It is mounted inside another app."""
    database = request.getfixturevalue("postgres").url(schema="shared") if request.config.option.postgres else None
    with serving(tmp_path_factory.mktemp("shared"), shop.graphs, database=database, prefix="/ops/perdure") as client:
        yield client


@pytest.fixture
def gate(tmp_path):
    yield (path := tmp_path / "gate")
    path.touch()
