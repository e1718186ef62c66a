import itertools

import pytest

from perdure_session import History
from perdure_session.database.owners import end_leases
from perdure_session.database.schema import DEFAULT_FTS_SNIPPET_BYTES
from tests.session.history.history_support import Clock

# Making a schema takes many times as long as most tests do, so they share a few, which are emptied.
_EMPTY = """
SET LOCAL search_path = {0};
SET LOCAL session_replication_role = replica;  -- which turns off triggers and foreign keys
DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = '{0}'
        AND tablename NOT IN ('settings', 'session_totals') AND tablename NOT LIKE '%format'
    LOOP EXECUTE format('DELETE FROM %I', name); END LOOP;
    PERFORM setval(oid, 1, false) FROM pg_class WHERE relkind = 'S' AND relnamespace = '{0}'::regnamespace;
END $$;
UPDATE settings SET value = CASE name WHEN 'snippet_bytes' THEN {1} ELSE 0 END;
UPDATE session_totals SET total = 0;
"""


@pytest.fixture
def new_url(postgres):
    """Gives the URL of an empty history, another at each call. A test that alters tables needs a schema of its own."""
    numbers = itertools.count()

    def new(**options):
        schema = f"shared_history_{next(numbers)}"
        if postgres.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", schema):
            postgres.sql(_EMPTY.format(schema, DEFAULT_FTS_SNIPPET_BYTES))
        return postgres.url(schema=schema, **options)

    yield new
    end_leases()


@pytest.fixture(params=["folder", "postgres"])
def new_place(request, tmp_path):
    """Gives an empty place for history, another at each call. A test that takes it runs on both databases."""
    if request.param == "postgres":
        return request.getfixturevalue("new_url")
    numbers = itertools.count()
    return lambda **_: tmp_path / f"history {next(numbers)}"


@pytest.fixture
def place(new_place):
    return new_place()


@pytest.fixture
def clock():
    """It stands still until the test moves it."""
    return Clock()


@pytest.fixture
def history(place, clock):
    with History(place, clock=clock, fsync=False) as history:
        yield history
