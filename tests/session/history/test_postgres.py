"""What is particular to history in PostgreSQL."""

import random
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import perdure_session as session
from perdure import Agent, Runtime
from perdure.testing import ScriptedModel, call
from perdure_session import History, InvalidInput, NewerFormat, NotClaimed, PerdureError, StorageError
from perdure_session.database.owners import end_leases
from tests.postgres.servers import PASSWORD, Postgres
from tests.session.files_support import FIRST, SAMPLES
from tests.support import eventually

from .history_support import LEASE, found, holding, process, script, start


@pytest.fixture
def place(new_url):
    return new_url()


@pytest.fixture(autouse=True)
def leases_ended():
    yield
    end_leases()


def add_tasks(history, count):
    with history.with_transaction():
        history.upsert_agent_team("team", lead_agent_id="lead")
        for n in range(count):
            history.upsert_agent_team_task(f"t{n}", team_id="team", title="Task")


def widest(length, seed=0):
    """Text of four bytes a character, which the server cannot compress."""
    rng = random.Random(seed)
    return "".join(chr(rng.randrange(0x20000, 0x2A000)) for _ in range(length))


class TestLongNames:
    def test_500_characters_fit_and_more_may_be_refused(self, history):
        name = widest(498) + "\0\uffff"
        start(history, name, agent=name, thread_id=name)
        start(history, "child", parent_session_id=name)
        history.upsert_agent_run(name, kind="subagent", parent_run_id=name, parent_thread_id=name)
        history.append_run_event(name, "tick")
        history.upsert_agent_team(name, lead_agent_id="lead")
        history.upsert_agent_team_member(name, team_id=name, name=widest(150, seed=1))
        history.upsert_agent_team_task(name, team_id=name, title="Task")
        assert history.claim_agent_team_task(name, name, name, "token")
        for length in (700, 5000):
            with pytest.raises(InvalidInput, match=r"too long.*500 characters"):
                start(history, widest(length))
        assert (found(history, thread_id=name), history.list_sessions().total) == ([name], 2)

    def test_a_runtimes_own_rows_always_fit(self, postgres, schema, workspace):
        name, tool = widest(500), widest(3000)
        agent = Agent(name, ScriptedModel([call(tool), call(tool + "s"), "No such\0tool."]))
        with Runtime(workspace, database=postgres.url(schema=schema)) as rt:
            run = rt.run(agent, "Go.", thread=name)
            assert found(rt.history, "such-tool", thread_id=name, agent_id=name, tool_name=tool) == [run.id]
            assert found(rt.history, tool_name=tool) == [run.id]
            assert found(rt.history, tool_name=tool[:500]) == []


class TestOpening:
    def test_a_password_is_in_no_error_and_no_folder(self, postgres, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        url = postgres.url(f"nobody:{PASSWORD}", patience=0)
        near_misses = [url.replace("postgresql", scheme) for scheme in ("postgresql+psycopg", "POSTGRESQL")]
        for given in (url, f"{url}&lease=x", url.encode(), [url], Path(url), *near_misses):
            for use in (History, session.list_sessions, session.db_path):
                with pytest.raises(PerdureError) as raised:
                    use(given)
                assert PASSWORD not in "".join(traceback.format_exception(raised.value))
        assert not any(tmp_path.iterdir())

    def test_made_by_many_at_once_and_a_newer_format_is_refused_untouched(self, postgres, schema):
        url, together = postgres.url(schema=schema), threading.Barrier(8)

        def first_use(n):
            together.wait()
            session.record_session_start(url, f"s{n}", "a", "A", "k", owned=False)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(first_use, range(8)))
        assert session.list_sessions(url).total == 8
        postgres.sql(f"UPDATE {schema}.history_format SET version = 99")
        with pytest.raises(NewerFormat, match=r"version 99.*version 2"):
            session.record_session_start(url, "late", "a", "A", "k")
        assert postgres.sql(
            f"SELECT version, (SELECT count(*) FROM {schema}.sessions) FROM {schema}.history_format"
        ) == [(99, 8)]

    def test_a_database_that_publishes_all_tables(self, postgres, schema):
        import psycopg

        postgres.sql(f"CREATE DATABASE {schema}")
        url = postgres.url(database=schema)
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("CREATE PUBLICATION everything FOR ALL TABLES")
            with History(url) as history:
                start(history, "s", "hello")
                assert history.prune_sessions_before(history.record_session_end("s").ended_at.replace(year=3000)) == 1
            for (table,) in connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'perdure'"):
                connection.execute(f"DELETE FROM perdure.{table} WHERE false")


class TestTransactions:
    def test_a_failed_statement_that_is_ignored_commits_nothing_and_says_so(self, history):
        with pytest.raises(StorageError, match="none of it is written"), history.with_transaction() as con:
            start(history, "s")
            with pytest.raises(StorageError, match="missing"):
                con.execute("SELECT missing FROM sessions")
        assert history.list_sessions().total == 0

    def test_postgresqls_own_quoting_and_named_values(self, history):
        with history.with_connection() as con:
            assert con.execute(r"SELECT E'it\'s?', $x$it's \?$x$, ?::int", [1]).get == ("it's?", r"it's \?", 1)
            with pytest.raises(InvalidInput, match="by name"):
                con.execute("SELECT :id", {"id": 1})

    def test_a_block_that_idles_past_the_lease_is_ended(self, new_url):
        with History(url := new_url(lease=LEASE)) as history:
            with pytest.raises(StorageError, match=r"longer than the lease.*Nothing"), history.with_transaction():
                start(history, "lost", owned=False)
                session.record_session_start(url, "waited for the lock", "a", "A", "k", owned=False)
            assert found(history) == ["waited for the lock"]

    def test_more_writers_than_a_pooler_has_connections(self, pooler, postgres, new_url):
        url = new_url(patience=5).replace(postgres.url(), pooler.url())
        waiting = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        handles = [History(url) for _ in range(pooler.size + 2)]
        add_tasks(handles[0], 20)

        def claims(history):
            with history:
                return [n for n in range(20) if history.claim_agent_team_task("team", f"t{n}", "m", "token")]

        with ThreadPoolExecutor(len(handles)) as pool, handles[0] as first:
            with first.with_transaction():
                racing = [pool.submit(claims, history) for history in handles[1:]]
                eventually(lambda: len(postgres.sql(waiting)) == pooler.size - 1)
                start(first, "s", "the first work that this process owns")
            assert sorted(n for each in racing for n in each.result()) == list(range(20))
            assert (found(first, "owns"), first.recover_orphans().total) == (["s"], 0)

    def test_each_operation_happens_once_through_crashes_of_the_server(self, installed):
        with installed(Postgres) as server, History(server.url()) as history, ThreadPoolExecutor(2) as pool:
            start(history, "s")
            done, stop = [], threading.Event()

            def work(run):
                while not stop.is_set():
                    history.record_message("s", run, str(history.append_run_event(run, "tick").sequence))
                    assert found(history, "1") == ["s"]
                    done.append(run)

            workers = [pool.submit(work, run) for run in "ab"]
            try:
                for crashes in (True, True, False):
                    enough = len(done) + 5
                    eventually(lambda enough=enough: len(done) > enough or any(each.done() for each in workers))
                    if crashes:
                        server.stop()
                        server.start()
            finally:
                stop.set()
            assert [each.result() for each in workers] == [None, None]
            for run in "ab":
                numbers = [int(each.content) for each in history.list_messages("s", limit=1000) if each.role == run]
                assert numbers == list(range(1, done.count(run) + 1))
            assert history.recover_orphans().total == 0

    def test_an_import_and_an_export_that_are_cut_off_start_again(self, postgres, place):
        class CutOff(History):
            def cut(self, operation, *args, **kwargs):
                result = operation(*args, **kwargs)
                if operation.__name__ not in cuts:
                    cuts.append(operation.__name__)
                    postgres.sql(
                        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                        "WHERE state = 'idle in transaction'"
                    )
                return result

            def _import(self, *args, **kwargs):
                return self.cut(super()._import, *args, **kwargs)

            def list_messages(self, *args, **kwargs):
                return self.cut(super().list_messages, *args, **kwargs)

        cuts = []
        with CutOff(place) as history:
            summary = session.import_path(history, SAMPLES / "tinyagents")
            assert (len(summary.session_ids), summary.sessions, summary.messages) == (2, 2, 15)
            assert (len(session.load_conversation(history, FIRST)), len(cuts)) == (10, 2)


class TestLeases:
    def test_a_frozen_process_loses_its_claim_and_can_then_make_another(self, new_url):
        code = """
        import contextlib
        history = session.History(workspace)
        history.claim_agent_team_task("team", "t0", "m", "token")
        with contextlib.suppress(session.StorageError), history.with_transaction():
            print("holding the lock")
            input()
        print(history.complete_agent_team_task("team", "t0", "m", "token"))
        print(bool(history.claim_agent_team_task("team", "t1", "m", "token")))
        input()
        """
        with History(url := new_url(lease=LEASE)) as history:
            add_tasks(history, 2)
            with process(url, code) as child:
                assert child.stdout.readline() == "holding the lock\n"
                child.send_signal(signal.SIGSTOP)
                assert eventually(lambda: history.recover_orphans().tasks) == ["t0"]
                child.send_signal(signal.SIGCONT)
                print(file=child.stdin, flush=True)
                assert [child.stdout.readline() for _ in range(2)] == [f"{NotClaimed()}\n", "True\n"]
                assert history.recover_orphans().total == 0

    def test_a_claim_outlives_its_handle_and_its_runtime(self, postgres, schema, tmp_path):
        code = """
        import perdure
        with perdure.Runtime(args[0], database=workspace) as rt:
            rt.history.claim_agent_team_task("team", "t0", "m", "token")
        session.claim_agent_team_task(workspace, "team", "t1", "m", "token")
        """
        with History(url := postgres.url(schema=schema, lease=LEASE)) as history:
            add_tasks(history, 2)
            with holding(url, code, tmp_path):
                assert history.recover_orphans().total == 0
            assert history.recover_orphans().tasks == ["t0", "t1"]

    def test_nothing_is_left_once_no_work_is_owned(self, postgres, schema, workspace):
        def open_connections():
            return postgres.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = %s", schema)

        url, threads = postgres.url(schema=schema, application_name=schema), set(threading.enumerate())
        session.record_session_start(url, "s", "a", "A", "k")
        eventually(lambda: len(open_connections()) == 1)
        session.record_session_end(url, "s")
        assert set(threading.enumerate()) <= threads
        with Runtime(workspace, database=url) as rt:
            rt.history.reopen_session("s")
            rt.history.record_session_end("s")
        eventually(lambda: not open_connections() and set(threading.enumerate()) <= threads)
        assert postgres.sql(f"SELECT * FROM {schema}.owners") == []

    def test_a_forked_child_cannot_use_or_harm_its_parents_handle(self, place):
        code = """
        import os
        history = session.History(workspace)
        history.record_session_start("s", "a", "A", "k")
        if not os.fork():
            try:
                history.list_sessions()
            except session.StorageError as error:
                print(error)
            history.close()
            sys.exit()
        os.wait()
        history.record_message("s", "user", "still here")
        with history.with_connection() as con:
            print(con.execute("SELECT count(*) FROM owners").get)
        """
        # A new interpreter, so that the child runs what is registered for its exit.
        refusal, owners = subprocess.check_output([sys.executable, "-c", script(place, code)], text=True).splitlines()
        assert ("before the process forked" in refusal, owners) == (True, "1")
