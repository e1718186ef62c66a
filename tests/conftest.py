import pytest

from perdure import Runtime
from tests.support import App


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def rt(workspace):
    with Runtime(workspace, grace=0.5) as runtime:
        yield runtime


@pytest.fixture
def app(tmp_path):
    """Makes `App`s whose workspace is the one that `rt` opens, and ends their processes afterwards."""
    apps = []

    def make(source, **options):
        apps.append(App(tmp_path, source, **options))
        return apps[-1]

    yield make
    for made in apps:
        made.stop()
