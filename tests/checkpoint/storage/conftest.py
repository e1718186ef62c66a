from contextlib import closing

import pytest

from perdure_checkpoint.opening import open_backend


@pytest.fixture(params=[pytest.param("sqlite", marks=pytest.mark.sqlite_only), "postgres", "pooler"])
def backend(request, workspace):
    """A new and empty database: SQLite, PostgreSQL, and PostgreSQL behind PgBouncer."""
    url = None
    if request.param != "sqlite":
        url = request.getfixturevalue(request.param).url(schema=request.getfixturevalue("ready_schema"))
        if "vectors" in request.node.name:
            request.getfixturevalue("pgvector")
    with closing(open_backend(workspace, url)) as opened:
        yield opened
