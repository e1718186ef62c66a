import secrets
from contextlib import closing
from functools import partial

import pytest

from perdure.backends import open_backend

from . import servers


@pytest.fixture
def schema():
    return f"t{secrets.token_hex(6)}"


@pytest.fixture
def url(postgres, schema):
    """Gives the URL of this test's own schema, with any other parameters."""
    return partial(postgres.url, schema=schema)


@pytest.fixture
def backend(url, workspace):
    with closing(open_backend(workspace, url())) as opened:
        yield opened


@pytest.fixture(scope="session")
def pooler(installed, postgres):
    with installed(servers.Pooler, postgres) as server:
        yield server


@pytest.fixture
def own_postgres(installed):
    """A server that the test may stop."""
    with installed(servers.Postgres) as server:
        yield server
