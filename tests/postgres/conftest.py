from contextlib import closing
from functools import partial

import pytest

from perdure_checkpoint.opening import open_backend

from . import servers


@pytest.fixture
def url(postgres, schema):
    """Gives the URL of this test's own schema, with any other parameters."""
    return partial(postgres.url, schema=schema)


@pytest.fixture
def backend(url, workspace):
    with closing(open_backend(workspace, url())) as opened:
        yield opened


@pytest.fixture
def own_postgres(installed):
    """A server that the test may stop."""
    with installed(servers.Postgres) as server:
        yield server
