"""Lost requests, lost replies and restarts."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from perdure import Runtime, StorageError
from perdure.runtime.recorder import recorder
from perdure_checkpoint.opening import open_backend
from perdure_checkpoint.postgres import server
from tests.harness.runtime.recorder.history_support import clerk, whole
from tests.support import chain, eventually

from .network import Network


@pytest.fixture
def network(postgres):
    with Network(postgres) as between:
        yield between


def everything_once(network, schema, workspace, faults):
    effects = []

    def pay(state, ctx):
        ctx.step("pay", effects.append, "paid")
        return {"log": [ctx.ask("sure?"), ctx.wait_for("go")]}

    with Runtime(workspace, database=network.url(schema=schema)) as rt:
        network.fault = itertools.cycle(faults).__next__
        assert rt.signal("t", "go", "early") is None
        assert [rt.store.increment(("n",), "n") for _ in range(3)] == [1, 2, 3]
        assert rt.store.put(("n",), "new", 1, if_version=0) == 1
        submitted = rt.submit(chain(pay), {}, thread="t")
        rt.work(until_idle=True)
        run = rt.answer(rt.get(submitted.id).questions[0].id, "yes")
        assert (run.status, run.state.log, effects) == ("completed", ["yes", "early"], ["paid"])
        assert rt.run(chain(pay), {}, thread="t").status == "waiting"
        assert rt.answer(rt.questions()[0].id, "again").status == "waiting", "the signal was kept twice"
        assert (len(rt.runs()), rt.verify()) == (2, [])


@pytest.mark.parametrize("faults", [["reply"], ["request", None], ["request", "reply"]], ids=str)
def test_nothing_is_lost_or_doubled_when_every_commit_loses_its_connection(network, schema, workspace, faults):
    everything_once(network, schema, workspace, faults)
    assert network.faults > 8


def test_without_receipts_a_lost_reply_doubles_a_write(network, schema, workspace, monkeypatch):
    monkeypatch.setattr(server, "_RECEIPT_AGAIN", "SELECT ?::text, ?::int8")
    with Runtime(workspace, database=network.url(schema=schema)) as rt:
        network.fault = lambda: "reply"  # but not of the repeat, which now has no receipt to be known by
        assert rt.store.increment(("n",), "n") == 2


def test_a_commit_that_arrives_after_its_repeat_is_refused(network, schema, workspace):
    with closing(open_backend(workspace, network.url(schema=schema))) as backend:
        network.fault = itertools.chain(["late"], itertools.repeat(None)).__next__
        backend.server.transact(lambda sql: sql.execute("UPDATE store_state SET retired_version = retired_version + 1"))
        network.let_through.set()
        assert network.arrived.wait(60)
        assert backend.server.rows("SELECT retired_version FROM store_state") == [(1,)]


def test_a_write_that_stays_in_doubt_says_so(network, schema, workspace):
    with Runtime(workspace, database=network.url(schema=schema, patience=0)) as rt:
        network.fault = lambda: "request"
        with pytest.raises(StorageError, match="may have been made"):
            rt.store.put(("a",), "b", 1)


class Held:
    """A graph of two steps, the first of which waits to be let go."""

    def __init__(self):
        self.effects, self.go = [], threading.Event()
        self.graph = chain(lambda state, ctx: {"log": [ctx.step("a", self.first), ctx.step("b", self.second)]})

    def first(self):
        self.effects.append("first")
        return self.go.wait(60)

    def second(self):
        self.effects.append("second")


def test_a_crash_of_the_server_for_longer_than_the_lease_only_pauses_a_run(own_postgres, workspace):
    held, url = Held(), own_postgres.url(lease=1)
    with (
        ThreadPoolExecutor() as pool,
        Runtime(workspace, database=url) as rt,
        Runtime(workspace, [held.graph], database=url) as rival,
    ):
        pool.submit(rival.work)
        running = pool.submit(rt.run, held.graph, {})
        eventually(lambda: held.effects)
        own_postgres.stop()
        held.go.set()
        time.sleep(1.2)
        assert held.effects == ["first"]
        own_postgres.start()
        run = running.result()
        assert (run.status, held.effects) == ("completed", ["first", "second"])
        assert [event.status for event in rt.events(run.id) if event.kind == "run"] == ["running", "completed"]


def test_an_outage_past_all_patience_fails_no_run_and_the_same_runtime_goes_on(own_postgres, workspace, caplog):
    held = Held()
    with ThreadPoolExecutor() as pool, Runtime(workspace, database=own_postgres.url(lease=1, patience=0.2)) as rt:
        running = pool.submit(rt.run, held.graph, {})
        eventually(lambda: held.effects)
        pool.submit(rt.work)
        own_postgres.stop()
        held.go.set()
        with pytest.raises(StorageError, match="Cannot reach PostgreSQL"):
            running.result()
        eventually(lambda: "could not be stored" in caplog.text and "will look for runs again" in caplog.text)
        own_postgres.start()
        # The step's outcome never reached the database, so the worker asks.
        [question] = eventually(rt.questions)
        assert (question.kind, held.effects) == ("unknown_outcome", ["first"])
        assert rt.run(chain(lambda state: {"total": 1}, name="other"), {}).state.total == 1


def test_closing_does_not_wait_out_an_outage_for_history(own_postgres, workspace, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
    monkeypatch.setattr(recorder, "_CLOSING_SECONDS", 0.1)
    with Runtime(workspace, database=own_postgres.url(patience=600)) as rt:
        run = rt.run(clerk(), "Hi")
        own_postgres.stop()
    assert "leaves the rest" in caplog.text
    own_postgres.start()
    with Runtime(workspace, database=own_postgres.url()) as rt:
        assert whole(rt.history, run.id)


@pytest.mark.parametrize("faults", [["reply"], ["request", None]], ids=str)
def test_history_has_each_row_once_when_its_commits_lose_their_connection(network, schema, workspace, faults):
    with Runtime(workspace, database=network.url(schema=schema)) as rt:
        for _ in range(2):
            run = rt.run(clerk(), "Hi")
            network.fault = itertools.cycle(faults).__next__
            assert whole(rt.history, run.id)


def test_a_commit_outwaits_the_servers_statement_timeout(postgres, url, schema, workspace):
    outwaited = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND xact_start < now() - interval '0.4s'"
    with (
        ThreadPoolExecutor() as pool,
        Runtime(workspace, database=url(options="-cstatement_timeout%3D300")) as rt,
        postgres.connect() as other,
    ):
        other.execute(f"INSERT INTO {schema}.threads VALUES ('t')")
        running = pool.submit(rt.run, chain(lambda state: {"total": 1}), {}, thread="t")
        eventually(lambda: running.done() or postgres.sql(outwaited))
        other.rollback()
        assert running.result().state.total == 1


@pytest.fixture
def rationed(postgres, schema):
    """The URL of a role that may have two connections."""
    postgres.sql(f"CREATE ROLE {schema} LOGIN CONNECTION LIMIT 2; CREATE SCHEMA AUTHORIZATION {schema}")
    return postgres.url(schema, schema=schema)


def test_a_lease_is_renewed_when_the_pool_has_every_connection(rationed, workspace):
    with closing(open_backend(workspace, rationed)) as backend:
        backend.server.view(lambda _: backend.server.rows("SELECT 1"))
        owner = backend.register_owner()
        assert eventually(lambda: backend.has_lease(owner), 10)
        backend.unregister_owner(owner)


def test_a_shortage_of_connections_is_logged_once_with_its_remedy(rationed, postgres, workspace, caplog):
    with ThreadPoolExecutor(6) as pool, closing(open_backend(workspace, rationed)) as backend:
        assert all(pool.map(lambda _: backend.server.rows("SELECT 1 FROM pg_sleep(0.04)"), range(24)))
    assert caplog.text.count("Lower pool in the URL") == 1
