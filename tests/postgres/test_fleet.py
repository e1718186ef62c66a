"""Several machines on one database."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from perdure import Agent, AsyncRuntime, Retry, Runtime
from perdure.testing import ScriptedModel, call
from perdure_checkpoint.postgres.connection import Connection
from perdure_checkpoint.storage.rows import Release
from perdure_checkpoint.system.threads import running_loop
from tests.checkpoint.storage.driver import NOW, Driver
from tests.support import chain, eventually, says


@pytest.fixture
def machine(tmp_path, url):
    with ExitStack() as stack:
        yield lambda name, *graphs, **options: stack.enter_context(
            Runtime(tmp_path / name, graphs, database=url(**options))
        )


def test_a_worker_is_woken_without_waiting_for_its_poll(machine, postgres, schema):
    graph = chain(lambda state, ctx: {"value": ctx.ask("which?")})
    worker, client = machine("worker", graph), machine("client")
    worker._async._backend.poll_seconds = 600
    listeners = partial(postgres.sql, "SELECT pid FROM pg_stat_activity WHERE query = %s", f'LISTEN "{schema}"')
    with ThreadPoolExecutor() as pool, worker:
        pool.submit(worker.work)
        for _ in range(2):  # the second time, on a new connection
            [(pid,)] = eventually(listeners)
            run = client.submit(graph, {})
            [question] = eventually(client.questions)
            machine("desk").answer(question.id, "this")
            eventually(lambda run=run: client.get(run.id).status == "completed")
            postgres.sql("SELECT pg_terminate_backend(%s, 10000)", pid)


def test_in_a_rolling_deploy_each_worker_takes_only_what_it_can_run(machine, caplog):
    old, new, other = chain(says("old")), chain(says("new"), version=2), chain(says("other"), name="other")
    client = machine("client")
    runs = [client.submit(graph, {}) for graph in (new, other, old)]
    machine("old", old).work(until_idle=True)
    assert [client.get(run.id).status for run in runs] == ["pending", "pending", "completed"]
    machine("new", new).work(until_idle=True)
    assert ([client.get(run.id).status for run in runs], caplog.text) == (["completed", "pending", "completed"], "")


def test_a_claim_passes_over_a_run_that_another_transaction_has_locked(backend, postgres, schema):
    with Driver(backend) as worker, postgres.connect() as other:
        worker.enqueue("locked")
        worker.enqueue("free")
        other.execute(f"SELECT FROM {schema}.threads WHERE name = 'locked' FOR UPDATE")
        assert [run.id for run, _ in worker.claim_due()] == ["free"]


def test_a_slow_commit_holds_up_followers_of_everything_but_no_writer_and_no_stream(backend):
    written, commit = threading.Event(), threading.Event()
    with Driver(backend) as engine, ThreadPoolExecutor() as pool:
        opening = engine.opening("slow")

        def slow():
            backend.append(engine.owner, [opening], NOW)
            backend.run("slow")  # which sends what was held back
            written.set()
            commit.wait(60)

        pool.submit(backend.transact, slow)
        written.wait(60)
        engine.open("quick")
        assert engine.bodies("quick") == [b"quick"]
        following, paging = pool.submit(engine.bodies), pool.submit(backend.runs, before="quick")
        time.sleep(0.2)
        commit.set()
        assert (following.result(), [run.id for run in paging.result()]) == ([b"slow", b"quick"], ["slow"])


def test_a_group_takes_as_many_round_trips_for_fifty_runs_as_for_one(backend, monkeypatch):
    trips, me = [], threading.current_thread()

    def counted(self, *args, exchange=Connection.exchange):
        trips.append(threading.current_thread())
        return exchange(self, *args)

    def cost(call, *args):
        trips.clear()
        call(*args)
        return trips.count(me)

    monkeypatch.setattr(Connection, "exchange", counted)
    with Driver(backend) as engine:
        backend.is_alive(engine.owner)
        for count in (1, 50):
            names = [f"{count}-{n}" for n in range(count)]
            assert cost(engine.send, *(engine.opening(name) for name in names)) == 2
            assert cost(engine.send, *(engine.batch(name, b"more") for name in names)) == 2
            assert cost(engine.send, *(engine.batch(name, release=Release("waiting", NOW)) for name in names)) == 3
            assert cost(engine.claim_due) == 3
        assert cost(backend.extend, engine.owner, engine.batch("1-0", b"alone"), NOW) == 1
        assert engine.bodies("1-0")[-1] == b"alone"


def test_the_event_loop_never_waits_for_the_database(url, workspace, monkeypatch):
    on_the_loop, tries = [], []

    def watched(self, statements, *rest, exchange=Connection.exchange):
        on_the_loop.extend(statements if running_loop() else [])
        return exchange(self, statements, *rest)

    def slow_once(state, ctx):
        tries.append(1)
        time.sleep(0.3 if len(tries) == 1 else 0)

    async def parent(state, ctx):
        await ctx.store.put(("a",), "b", await ctx.ask("what?"))
        await ctx.run(chain(slow_once, name="child", timeout=0.2, retry=Retry(attempts=20, delay=0)), {})
        await ctx.step("slow", time.sleep, 0.2, timeout=0.01)

    async def use(rt):
        async with rt:
            run = await rt.wait((await rt.submit(chain(parent), {})).id)
            await rt.answer(run.questions[0].id, "this")
            await rt.cancel(run.id)
            await rt.recover()
            await rt.work(until_idle=True)
            await rt.delete_thread(run.thread)

    rt, blocking = AsyncRuntime(workspace, database=url()), Runtime(workspace, database=url())
    monkeypatch.setattr(Connection, "exchange", watched)
    asyncio.run(use(rt))
    with blocking:
        blocking.run(chain(says("alone")), {})
    assert (on_the_loop, len(tries) > 1) == ([], True)


def test_workers_behind_pgbouncer_leave_nothing_in_its_sessions(pooler, schema, tmp_path):
    import psycopg

    async def node(state, ctx):
        return {"total": await ctx.step("count", ctx.store.increment, ("runs",), "count")}

    graph = chain(node)
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        crew = [stack.enter_context(Runtime(tmp_path / n, [graph], database=pooler.url(schema=schema))) for n in "abc"]
        for worker in crew:
            pool.submit(worker.work, 2)
        runs = [crew[0].submit(graph, {}) for _ in range(12)]
        assert sorted(crew[1].wait(run.id).state.total for run in runs) == list(range(1, 13))
        assert crew[2].history.list_sessions(status="completed").total == 12
    leftovers = """SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_cursors WHERE name <> ''),
        current_setting('search_path') ~ %s, current_setting('enable_seqscan')"""
    with ExitStack() as stack:  # each open transaction keeps one of the pooler's sessions
        sessions = [stack.enter_context(psycopg.connect(pooler.url())) for _ in range(pooler.size)]
        found = {session.execute(leftovers, [schema]).fetchone() for session in sessions}
    assert [row[1:] for row in found] == [(0, 0, 0, False, "on")] * pooler.size


class TestHistory:
    @staticmethod
    def talk(rt, word, thread):
        child = Agent("child", model=ScriptedModel(["below"]))
        parent = Agent("parent", model=ScriptedModel([call("child", task="look"), word]), tools=[child])
        return rt.run(parent, "Name an animal.", thread=thread)

    @staticmethod
    def found(rt, word):
        return [session.id for session in rt.history.search_sessions(query=word).sessions]

    def test_any_machine_searches_the_fleet_and_only_those_that_do_keep_an_index(self, machine, tmp_path):
        with machine("a") as a, machine("b") as b:
            runs = self.talk(a, "aardvark", "one"), self.talk(b, "bison", "two")
            a.recover()
        assert list(tmp_path.iterdir()) == []
        reader = machine("reader")
        assert [self.found(reader, word) for word in ("aardvark", "bison")] == [[run.id] for run in runs]
        [child] = [run for run in reader.runs() if run.parent_id == runs[0].id]
        assert reader.history.get_session(child.id).parent_session_id == runs[0].id

    def test_pruning_waits_for_another_machines_index(self, machine, tmp_path):
        worker = machine("worker")
        with machine("laptop") as laptop:
            assert self.found(laptop, "aardvark") == []
        run = self.talk(worker, "aardvark", "one")
        assert worker.prune(keep_last=1) == 0
        assert self.found(machine("laptop"), "aardvark") == [run.id]
        assert worker.prune(keep_last=1) > 0
        # One that joins now has each run that remains, and a backup gives it the rest.
        assert machine("late").history.get_session(run.id).status == "completed"
        worker.backup(tmp_path / "seeded")
        assert self.found(machine("seeded"), "aardvark") == [run.id]

    def test_a_deletion_waits_for_no_index_and_reaches_each(self, machine, tmp_path):
        def tokens(rt):
            return [(line.key, line.sessions, line.input_tokens) for line in rt.history.cost_by("agent")]

        worker = machine("worker")
        first = self.talk(worker, "aardvark", "one")
        with machine("laptop") as laptop:
            assert self.found(laptop, "aardvark") == [first.id]
        self.talk(worker, "aardvark", "two")
        spent = tokens(worker)
        assert (worker.delete_thread("one"), worker.delete_thread("two")) == (2, 2)
        for name in ("laptop", "late"):
            with machine(name) as other:
                assert (other.history.list_sessions().total, tokens(other)) == (0, spent)
        assert [path for path in tmp_path.rglob("sessions.db*") if b"aardvark" in path.read_bytes()] == []

    def test_an_index_that_has_been_silent_too_long_is_not_waited_for(self, machine):
        with machine("gone") as gone:
            gone.history.list_sessions()
        worker = machine("worker", history_wait=0)
        self.talk(worker, "aardvark", "one")
        assert worker.prune(keep_last=1) > 0
