"""URLs, passwords, and setting a schema up."""

import logging
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from perdure import InvalidInput, NotFound, Runtime, StorageError
from perdure.cli.app import main
from perdure.store import Store
from perdure_checkpoint.errors import NewerFormat
from perdure_checkpoint.opening import open_backend
from tests.support import chain, failure, says

from .servers import PASSWORD


def test_many_processes_may_set_one_schema_up_at_once(url, workspace, postgres, schema):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: open_backend(workspace, url()).close(), range(8)))
    assert postgres.sql(f"SELECT version FROM {schema}.perdure_format") == [(2,)]


def test_a_newer_format_is_refused_untouched(backend, url, workspace, postgres, schema):
    [(written_by,)] = postgres.sql(f"UPDATE {schema}.perdure_format SET version = 99 RETURNING xmin::text")
    with pytest.raises(NewerFormat, match="version 99"):
        Runtime(workspace, database=url())
    assert postgres.sql(f"SELECT xmin::text, (SELECT count(*) FROM {schema}.owners) FROM {schema}.perdure_format") == [
        (written_by, 0)
    ]


def test_another_programs_schema_is_refused(url, workspace, postgres, schema):
    postgres.sql(f"CREATE SCHEMA {schema} CREATE TABLE runs (distance int)")
    with pytest.raises(StorageError, match="not Perdure's"):
        Runtime(workspace, database=url())


def test_the_tables_have_the_columns_that_sqlite_has(backend, workspace, postgres, schema):
    with closing(open_backend(workspace)) as sqlite, sqlite.database.snapshot() as con:
        listing = "SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.name NOT LIKE 'sql%'"
        theirs = set(con.execute(listing))
    ours = postgres.sql(
        "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = %s", schema
    )
    assert {column for column in ours if column[0] in dict(theirs)} == theirs | {
        ("store_state", "one"),
        ("store_state", "lists_unembedded"),
    }


@pytest.fixture(scope="module")
def guarded(postgres):
    postgres.sql(f"DROP ROLE IF EXISTS guarded; CREATE ROLE guarded LOGIN PASSWORD '{PASSWORD}'")
    yield f"guarded:{PASSWORD}"
    postgres.sql("DROP OWNED BY guarded CASCADE; DROP ROLE guarded")


def test_a_role_needs_no_more_than_its_own_schema(guarded, postgres, schema, workspace):
    url = postgres.url(guarded, schema=schema)
    with pytest.raises(StorageError, match="Grant the role"):
        Runtime(workspace, database=url)
    postgres.sql(f"CREATE SCHEMA {schema} AUTHORIZATION guarded")
    with Runtime(workspace, database=url) as rt:
        run = rt.run(chain(says("hello")), {})
        assert (rt.recover(), rt.history.get_session(run.id).status, rt.verify()) == ([], "completed", [])
        server = rt._async._backend.server
        assert PASSWORD not in repr([rt, run, rt.store, rt._async._backend, vars(server), server.settings])


@pytest.mark.parametrize(
    ("form", "error"),
    [
        ("postgresql://guarded:{secret}x@/postgres?host={host}", StorageError),
        ("postgresql://guarded:{secret}@/missing?host={host}", StorageError),
        ("postgresql://guarded:{secret}@/postgres?host={host}/nowhere", StorageError),
        ("postgresql:///postgres?user=guarded&password={secret}x&host={host}", StorageError),
        ("postgresql://guarded:a@{secret}@/postgres?host={host}", InvalidInput),
        ("postgresql://guarded:1/{secret}@/postgres?host={host}", InvalidInput),
        ("postgresql://guarded:{secret}%zz@/postgres?host={host}", InvalidInput),
        ("postgresql://:{secret}/postgres?host={host}", InvalidInput),
        ("postgresql:///postgres?password=a&{secret}&host={host}", InvalidInput),
        ("postgresql+psycopg://guarded:{secret}@/postgres?host={host}", InvalidInput),
        ("host={host} password={secret}", InvalidInput),
        ("postgresql://guarded:{secret}@/postgres?host={host}&lease=soon", InvalidInput),
        ("postgresql://guarded:{secret}@/postgres?host={host}&schema=a%22b", InvalidInput),
    ],
)
def test_no_message_has_the_password(guarded, postgres, workspace, caplog, capsys, form, error):
    url = form.format(secret=PASSWORD, host=postgres.folder)
    caplog.set_level(logging.DEBUG)
    with pytest.raises(error) as caught:
        Runtime(workspace, database=url)
    assert main(["--workspace", str(workspace), "--database", url, "--traceback", "runs"]) in (1, 2)
    said = [
        *traceback.format_exception(caught.value),
        repr(caught.value.__context__),
        caplog.text,
        *capsys.readouterr(),
    ]
    assert PASSWORD not in "".join(said)


def test_text_that_postgresql_cannot_hold_fails_nothing(url, workspace):
    def node(state):
        raise ValueError("a\0b")

    with Runtime(workspace, database=url()) as rt:
        longest = "".join(chr(0x20000 + 37 * n) for n in range(500))
        assert rt.signal(longest, longest[::-1], "\0") is None
        run = failure(rt.run, chain(node), {"value": "\0'); --"}, thread=longest).run
        assert (rt.get(run.id).state.value, rt.get(run.id).error, rt.verify()) == (
            "\0'); --",
            "ValueError: a\ufffdb",
            [],
        )
        with pytest.raises(NotFound):
            rt.get("\0")


def test_a_name_that_postgresql_cannot_hold_finds_no_other(url, workspace):
    with Runtime(workspace, database=url()) as rt:
        run = rt.run(chain(says("kept")), {}, thread="a\ufffd")
        with pytest.raises(NotFound):
            rt.delete_thread("a\0")
        with pytest.raises(InvalidInput, match="surrogate"):
            rt.runs(thread="a\ud800")
        assert (rt.runs(thread="a\0"), [kept.id for kept in rt.runs()]) == ([], [run.id])


def test_a_version_may_be_past_64_bits(url, workspace):
    with Runtime(workspace, database=url()) as rt:
        run = rt.submit(chain(says("hello"), version=10**30), {})
        rt.work(until_idle=True)
        assert rt.get(run.id).status == "completed"


def test_a_store_opens_on_its_own_and_a_run_reads_its_state_after_closing(url, workspace):
    with Runtime(workspace, database=url()) as rt:
        rt.store.put(("a",), "b", 1)
        rt.run(chain(says("late")), {})
        [listed] = rt.runs()
    with Store(workspace, database=url()) as store:
        assert (store.get(("a",), "b"), listed.state.log) == (1, ["late"])


def test_psycopg_is_imported_only_when_needed_and_its_absence_names_the_extra(tmp_path):
    program = """
import sys, perdure
perdure.Runtime("workspace").close()
assert "psycopg" not in sys.modules
sys.modules["psycopg"] = None
try:
    perdure.Runtime("workspace", database="postgresql:///unused")
except ImportError as error:
    print(error)
"""
    assert "'.[postgres]'" in subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)


@pytest.mark.parametrize("opened", [Runtime, Store])
def test_a_function_is_refused_as_the_database(opened, workspace):
    with pytest.raises(InvalidInput, match="must be a PostgreSQL URL, not a function"):
        opened(workspace, database=lambda: None)
