"""Databases that publish their changes, revoke what is usually public, or cannot notify."""

import logging
import lzma
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from perdure import Runtime, StorageError
from perdure_checkpoint.opening import open_backend
from perdure_checkpoint.system.host import uptime
from tests.checkpoint.storage.driver import Driver
from tests.support import chain, eventually, says

from .test_upgrade import DUMP


@pytest.fixture
def database(postgres, schema):
    """A database, and the role that owns it, both with the name `schema`. Gives a superuser's connection to it."""
    import psycopg

    postgres.sql(f"CREATE ROLE {schema} LOGIN")
    postgres.sql(f"CREATE DATABASE {schema} OWNER {schema}")
    with psycopg.connect(postgres.url(database=schema), autocommit=True) as connection:
        yield connection
    postgres.sql(f"DROP DATABASE {schema} WITH (FORCE)")


@pytest.mark.parametrize("format_1", [False, True])
def test_a_database_that_publishes_all_its_tables_can_be_used(database, postgres, schema, workspace, format_1):
    if format_1:
        database.execute(lzma.decompress(DUMP.read_bytes()).decode())
    database.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    with Runtime(workspace, database=postgres.url(database=schema, schema="kept")) as rt:
        assert rt.run(chain(says("hello")), {}).status == "completed"
    keyless = """SELECT relname FROM pg_class WHERE relnamespace = 'kept'::regnamespace AND relkind = 'r'
    AND relreplident = 'd' AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)"""
    assert database.execute(keyless).fetchall() == []


def test_a_submit_succeeds_where_notifying_is_revoked(database, postgres, schema, workspace):
    database.execute("REVOKE EXECUTE ON FUNCTION pg_notify FROM PUBLIC")
    with Runtime(workspace, database=postgres.url(schema, schema)) as rt:
        runs = [rt.submit(chain(says("hello")), {}) for _ in range(2)]
        assert [rt.wait(run.id).status for run in runs] == ["completed"] * 2


def test_an_error_at_an_implicit_commit_is_raised_unless_its_statement_is_optional(backend, postgres, schema):
    """A full queue of notifications fails in this way: after the statement has succeeded."""
    postgres.sql(f"CREATE TABLE {schema}.late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    twice = (f"INSERT INTO {schema}.late VALUES (?), (1)", 1)
    with closing(backend.server.dedicated_connection()) as connection:
        with pytest.raises(StorageError, match="duplicate key"):
            connection.exchange([twice], 10)
        assert connection.exchange([("BEGIN",), ("SELECT 1",), ("COMMIT",)], 10, twice) == [[], [(1,)], []]


@pytest.mark.parametrize(
    "revoked",
    [
        ["pg_stat_activity"],
        ["FUNCTION pg_terminate_backend"],
        ["FUNCTION pg_postmaster_start_time"],
        ["FUNCTION pg_postmaster_start_time", "FUNCTION pg_stat_get_activity", "pg_locks"],
    ],
    ids=" ".join,
)
def test_a_dead_workers_run_is_taken_over_whatever_is_revoked(database, postgres, schema, workspace, revoked):
    for name in revoked:
        database.execute(f"REVOKE ALL ON {name} FROM PUBLIC")
    with Runtime(workspace, database=postgres.url(schema, schema, lease=1)) as rt:
        run = rt.submit(chain(says("hello")), {})
        database.execute("INSERT INTO perdure.owners VALUES ('dead', 'gone', now())")
        database.execute("UPDATE perdure.runs SET owner = 'dead', status = 'running', due = 0")
        rt.work(until_idle=True)
        assert rt.get(run.id).status == "completed"


def test_a_follower_waits_for_a_commit_under_way_where_locks_are_hidden(database, postgres, schema, workspace):
    database.execute("REVOKE ALL ON pg_locks FROM PUBLIC")
    queued = "SELECT FROM pg_locks WHERE relation = 'perdure.records'::regclass AND NOT granted"
    with closing(open_backend(workspace, postgres.url(schema, schema))) as backend, Driver(backend) as engine:
        engine.open("first")
        with ThreadPoolExecutor(1) as pool, database.transaction():
            database.execute("INSERT INTO perdure.records (run, seq, at, digest, body) VALUES (1, 2, 0, '', 'slow')")
            engine.open("last")
            bodies = pool.submit(engine.bodies)
            eventually(lambda: database.execute(queued).fetchall())
        assert bodies.result() == [b"first", b"slow", b"last"]


def test_lease_trouble_that_lasts_is_a_warning_once(url, postgres, schema, workspace, caplog):
    def levels():
        return [record.levelname for record in caplog.records if "Cannot renew" in record.message]

    caplog.set_level(logging.DEBUG, "perdure")
    with closing(open_backend(workspace, url(lease=0.3))) as backend, Driver(backend) as engine:
        eventually(lambda: backend.has_lease(engine.owner))
        postgres.sql(f"ALTER TABLE {schema}.owners ADD CHECK (false) NOT VALID")
        eventually(lambda: "WARNING" in levels()[:-2])
    assert levels().count("WARNING") == 1


@pytest.mark.parametrize(("platform", "counts_sleep"), [("darwin", "CLOCK_MONOTONIC"), ("linux", "CLOCK_BOOTTIME")])
def test_the_clock_of_leases_is_the_one_that_counts_sleep(monkeypatch, platform, counts_sleep):
    with monkeypatch.context() as patch:
        patch.setattr(time, "CLOCK_BOOTTIME", 7, raising=False)
        patch.setattr(sys, "platform", platform)
        patch.setattr(time, "clock_gettime", lambda clock: ("read", clock))
        assert uptime() == ("read", getattr(time, counts_sleep))
