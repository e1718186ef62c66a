"""A primary and its synchronous standby."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import quote

import pytest

from perdure import Runtime, StorageError
from perdure.runtime.recorder import recorder
from perdure.store import Store
from perdure_checkpoint.opening import open_backend
from tests.harness.runtime.recorder.history_support import clerk, whole
from tests.support import eventually

from . import servers
from .test_outages import Held

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def primary(own_postgres):
    return own_postgres


@pytest.fixture
def standby(installed, primary):
    with installed(servers.Standby, primary) as server:
        eventually(lambda: primary.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))
        yield server


def url_of(*hosts):
    return f"postgresql://perdure@/postgres?port=5432&host={','.join(quote(str(h.folder), safe='') for h in hosts)}"


def test_a_promotion_only_pauses_a_worker(primary, standby, workspace):
    held, url = Held(), url_of(standby, primary)
    with ThreadPoolExecutor() as pool, Runtime(workspace, [held.graph], database=url) as rt:
        with pytest.raises(StorageError, match=r"read-only.*Name the primary"):
            Runtime(workspace, database=standby.url(schema="another", patience=0))
        pool.submit(rt.work)
        run = rt.submit(held.graph, {})
        eventually(lambda: held.effects)
        primary.stop()
        held.go.set()
        standby.promote()
        assert (rt.wait(run.id).status, held.effects, rt.verify()) == ("completed", ["first", "second"], [])


def test_a_standby_serves_history_as_far_as_it_has_been_copied(primary, standby, workspace, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
    with Runtime(workspace, database=primary.url()) as rt:
        copied = rt.run(clerk(), "Hi")
        rt.history.list_sessions()
        rt.run(clerk(), "Hi")
        eventually(lambda: standby.sql("SELECT count(*) FROM perdure.runs WHERE status = 'completed'") == [(2,)])
        with Runtime(workspace, database=standby.url(patience=0)) as reader:
            assert [found.id for found in reader.history.search_sessions("marmalade").sessions] == [copied.id]
            assert whole(reader.history, copied.id)
    assert caplog.text == ""


def test_a_commit_that_only_the_primary_has_is_not_acknowledged(primary, standby, workspace):
    with ThreadPoolExecutor() as pool, Store(workspace, database=url_of(primary, standby)) as store:
        standby.stop()
        adding = pool.submit(store.increment, ("a",), "n")
        [(first,)] = eventually(lambda: primary.sql(WAITING))
        primary.sql("SELECT pg_terminate_backend(%s)", first)  # which leaves its commit made, on the primary alone
        eventually(lambda: adding.done() or primary.sql(f"{WAITING} AND pid <> {first}"))
        primary.stop()
        standby.start()
        standby.promote()
        assert (adding.result(), store.get(("a",), "n")) == (1, 1)


def test_tries_that_were_given_up_do_not_pile_up_behind_a_lock(postgres, url, schema, workspace):
    """As they would behind a renewal that waits for a standby, until the server had no connection left."""
    seen = set()

    def waiting():
        now = set(postgres.sql("SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock'"))
        seen.update(now)
        return now

    with closing(open_backend(workspace, url(lease=0.3))) as backend, postgres.connect() as other:
        owner = backend.register_owner()
        eventually(lambda: backend.has_lease(owner))
        other.execute(f"LOCK TABLE {schema}.owners")
        try:
            assert eventually(lambda: (now := waiting()) and seen - now, 10)
        finally:
            other.rollback()
            backend.unregister_owner(owner)
