"""A process of the first release that is still running when the schema is migrated. Its statements are replayed."""

import lzma
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from perdure_checkpoint.opening import open_backend
from tests.support import eventually

DUMP = Path(__file__).parents[1] / "release" / "v1" / "postgres.sql.xz"
PROCESS = "perdure 0a1b2c3d 4711@old-host"
SET_UP = f"SELECT set_config('search_path', 'kept', true), set_config('application_name', '{PROCESS}', true)"
# Each commit, claim, store write, deletion and prune of the release begins with its receipt.
RECEIPT = """INSERT INTO receipts VALUES (md5(random()::text), 1, now()) ON CONFLICT (writer)
DO UPDATE SET at = now(), serial = CASE WHEN receipts.serial < excluded.serial THEN excluded.serial END"""
RENEW = "UPDATE owners SET expires = clock_timestamp() + make_interval(secs => 0.5) WHERE token = ANY('{old}')"
OTHER_WRITES = [
    f"INSERT INTO owners SELECT unnest('{{new}}'::text[]), '{PROCESS}', clock_timestamp() ON CONFLICT DO NOTHING",
    "DELETE FROM owners WHERE token = ANY('{old}')",
    "DELETE FROM receipts WHERE at < now() - interval '30 days'",
    "INSERT INTO readers VALUES ('host', 1, now()) ON CONFLICT (name) DO UPDATE SET record = 1, at = now()",
]
EXTEND = """SELECT kept.extend(id, 'old', head, 0, usage, usage_checksum, '{x}', '{y}')
FROM (SELECT * FROM kept.runs WHERE thread = 'killed') run"""


@pytest.fixture
def released(postgres):
    """A schema of format 1, in which the owner `old` has the run of the thread `killed`."""
    postgres.sql("DROP SCHEMA IF EXISTS kept CASCADE")
    postgres.sql(lzma.decompress(DUMP.read_bytes()).decode())
    postgres.sql(f"INSERT INTO kept.owners VALUES ('old', '{PROCESS}', now() + interval '1 hour')")
    postgres.sql("UPDATE kept.runs SET owner = 'old' WHERE thread = 'killed'")


@contextmanager
def connected(server):
    """Gives a function that commits statements as the release does."""
    import psycopg

    def commit(*statements):
        with connection.transaction():
            for statement in (SET_UP, *statements):
                connection.execute(statement)

    with psycopg.connect(server.url(), autocommit=True, prepare_threshold=None) as connection:
        yield commit


def assert_shut_out(commit, postgres):
    import psycopg

    for statement in (RECEIPT, RENEW, *OTHER_WRITES):
        with pytest.raises(psycopg.errors.RaiseException, match="Stop it, and upgrade Perdure"):
            commit(statement)
    assert postgres.sql(EXTEND) == [(False,)]


@pytest.mark.parametrize("through", ["postgres", "pooler"])
def test_it_can_write_nothing_once_the_schema_is_migrated(released, through, request, postgres, workspace):
    server = request.getfixturevalue(through)
    with connected(server) as commit:
        commit(RECEIPT)
        assert postgres.sql(EXTEND) == [(True,)]
        open_backend(workspace, server.url(schema="kept")).close()
        assert_shut_out(commit, postgres)
        commit("SELECT * FROM runs")
    assert postgres.sql("DELETE FROM kept.receipts RETURNING 1"), "an operator still can"


def test_it_is_shut_out_of_a_restored_dump_too(released, postgres, workspace):
    open_backend(workspace, postgres.url(schema="kept")).close()
    dump = subprocess.check_output([postgres.programs / "pg_dump", "-n", "kept", postgres.url()])
    postgres.sql("DROP SCHEMA kept CASCADE")
    restore = [postgres.programs / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", postgres.url()]
    subprocess.run(restore, input=dump, check=True, stdout=subprocess.DEVNULL)
    with connected(postgres) as commit:
        assert_shut_out(commit, postgres)


def test_its_run_is_taken_over_only_when_its_lease_has_run_out(released, postgres, workspace):
    with closing(open_backend(workspace, postgres.url(schema="kept", lease=0.2))) as backend:
        [run] = backend.runs(thread="killed")
        assert backend.is_alive(run.owner) and run not in backend.due(0)
        postgres.sql("UPDATE kept.owners SET expires = now()")
        backend.wait_for_heartbeats()
        assert run in backend.due(0)


def test_a_migration_gets_through_while_it_is_busy(released, postgres, workspace):
    import psycopg

    pause, stop, rounds = "SELECT pg_sleep(0.01)", threading.Event(), set()
    work = [
        (RECEIPT, "SELECT FROM threads FOR UPDATE", pause, "UPDATE signals SET name = name", "SELECT FROM runs"),
        (RECEIPT, pause, "UPDATE store_items SET version = version"),
        (RENEW,),
        ("SELECT FROM runs", pause, "SELECT FROM questions"),
        ("SELECT FROM questions", pause, "SELECT FROM runs"),
    ]

    def repeat(statements):
        with connected(postgres) as commit:
            while not stop.is_set():
                try:
                    commit(*statements)
                except psycopg.errors.RaiseException:
                    return "refused"
                except psycopg.errors.DeadlockDetected:  # the release tries again
                    assert RECEIPT not in statements
                rounds.add(statements)
        return "stopped"

    with ThreadPoolExecutor(len(work)) as pool:
        ends = [pool.submit(repeat, statements) for statements in work]
        try:
            eventually(lambda: len(rounds) == len(work))
            open_backend(workspace, postgres.url(schema="kept")).close()
            assert [end.result(30) for end in ends[:3]] == ["refused"] * 3
        finally:
            stop.set()
    assert [end.result() for end in ends[3:]] == ["stopped"] * 2
