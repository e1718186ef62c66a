"""Several machines on one database."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from perdure import Agent, AsyncRuntime, Retry, Runtime
from perdure.cli.app import main
from perdure.runtime.recorder import copier, recorder
from perdure.runtime.recorder.moving import move_workspace
from perdure.testing import ScriptedModel, call
from perdure_checkpoint.postgres.connection import Connection
from perdure_checkpoint.storage.rows import Release
from perdure_checkpoint.system.fork import no_fork
from perdure_checkpoint.system.threads import running_loop
from perdure_session import AlreadyClaimed, Claimed, History
from tests.checkpoint.storage.driver import NOW, Driver
from tests.harness.runtime.recorder.history_support import clerk, refund, whole
from tests.support import chain, eventually, says


@pytest.fixture
def machine(tmp_path, url, ready_schema):
    with ExitStack() as stack:
        yield lambda name, *graphs, **options: stack.enter_context(
            Runtime(tmp_path / name, graphs, database=url(**options))
        )


@pytest.fixture
def unhurried(monkeypatch):
    """History is copied only when something asks for it."""
    monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)


@pytest.fixture
def trips(monkeypatch):
    """The thread and the statements of each round trip."""
    made = []

    def noted(self, statements, *args, exchange=Connection.exchange):
        made.append((threading.current_thread(), statements))
        return exchange(self, statements, *args)

    monkeypatch.setattr(Connection, "exchange", noted)
    return made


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


def test_a_group_takes_as_many_round_trips_for_fifty_runs_as_for_one(backend, trips):
    def cost(call, *args):
        trips.clear()
        call(*args)
        return sum(thread is threading.current_thread() for thread, _ in trips)

    with Driver(backend) as engine:
        backend.is_alive(engine.owner)
        for count in (1, 50):
            names = [f"{count}-{n}" for n in range(count)]
            assert cost(engine.send, *(engine.opening(name) for name in names)) == 2
            assert cost(engine.send, *(engine.batch(name, b"more") for name in names)) == 2
            assert cost(engine.send, *(engine.batch(name, release=Release("waiting", NOW)) for name in names)) == 3
            assert cost(engine.claim_due) == 3
            assert cost(backend.brief_trees, names) == 1
        assert [tree.runs[0].id for tree in backend.brief_trees(["50-7", "none", "1-0"])] == ["50-7", "1-0"]
        assert cost(backend.extend, engine.owner, engine.batch("1-0", b"alone"), NOW) == 1
        assert engine.bodies("1-0")[-1] == b"alone"


def test_the_event_loop_sends_a_lone_batch_itself_and_goes_on_while_it_is_held_up(backend, postgres, schema):
    async def extend(batch, meanwhile=lambda: None):
        is_on_disk = asyncio.get_running_loop().create_future()
        assert backend.start_extending(engine.owner, batch, NOW, is_on_disk.set_result)
        await asyncio.sleep(0)
        meanwhile()
        return await is_on_disk

    async def use():
        with postgres.connect() as other:
            other.execute(f"SELECT FROM {schema}.threads FOR UPDATE")
            assert await extend(batch := engine.batch("run", large), meanwhile=other.commit)
            assert not await extend(batch), "it was written twice"
            other.execute(f"SELECT FROM {schema}.threads FOR UPDATE")
            backend.server.timeout = 0.01
            assert not await extend(batch), "a silent server is given up on"
            backend.server.timeout = 60

    large = os.urandom(1 << 20)  # more than a socket takes at once
    with Driver(backend) as engine:
        engine.open("run")
        asyncio.run(use())
        assert engine.bodies("run") == [b"run", large]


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


def test_more_writers_of_history_than_a_pooler_has_connections_do_not_block_each_other(pooler, schema, workspace):
    agent = clerk()

    def talk(rt):
        return whole(rt.history, rt.run(agent, "Hi").id)

    with ThreadPoolExecutor(2 * pooler.size) as pool, ExitStack() as stack:
        url = pooler.url(schema=schema)
        assert all(
            pool.map(talk, [stack.enter_context(Runtime(workspace, database=url)) for _ in range(2 * pooler.size)])
        )


class TestHistory:
    @staticmethod
    def talk(rt, word, thread):
        child = Agent("child", model=ScriptedModel(["below"]))
        parent = Agent("parent", model=ScriptedModel([call("child", task="look"), word]), tools=[child])
        return rt.run(parent, "Name an animal.", thread=thread)

    @staticmethod
    def found(rt, word):
        return [session.id for session in rt.history.search_sessions(query=word).sessions]

    def test_any_machine_searches_the_fleet_and_none_has_a_folder(self, machine, tmp_path):
        with machine("a") as a, machine("b") as b:
            runs = self.talk(a, "aardvark", "one"), self.talk(b, "bison", "two")
            a.recover()
        reader = machine("reader")
        assert [self.found(reader, word) for word in ("aardvark", "bison")] == [[run.id] for run in runs]
        [child] = [run for run in reader.runs() if run.parent_id == runs[0].id]
        assert reader.history.get_session(child.id).parent_session_id == runs[0].id
        assert (reader.rebuild_history(), reader.verify(), list(tmp_path.iterdir())) == (4, [], [])

    def test_a_machine_that_prunes_and_is_gone_loses_no_message(self, machine, unhurried):
        run = self.talk(machine("worker"), "aardvark", "one")
        with machine("throwaway") as throwaway:
            assert throwaway.prune(keep_last=1) > 0
        late = machine("late")
        assert (self.found(late, "aardvark"), whole(late.history, run.id)) == ([run.id], True)
        assert (late.rebuild_history(), whole(late.history, run.id)) == (2, True)

    def test_a_deletion_reaches_every_machine_and_keeps_the_spending(self, machine, tmp_path, unhurried):
        worker, laptop = machine("worker"), machine("laptop")
        first = self.talk(worker, "aardvark", "one")
        assert self.found(laptop, "aardvark") == [first.id]
        spent = first.usage.input_tokens + self.talk(worker, "aardvark", "two").usage.input_tokens
        with machine("throwaway") as throwaway:
            assert (throwaway.delete_thread("one"), throwaway.delete_thread("two")) == (2, 2)
        for other in (laptop, machine("late")):
            assert (self.found(other, "aardvark"), other.history.list_sessions().total) == ([], 0)
            assert sum(line.input_tokens for line in other.history.cost_by("agent")) == spent > 0
        assert list(tmp_path.iterdir()) == []

    def test_deleting_the_newest_thread_does_not_send_the_fleet_back_to_the_start(self, machine, trips):
        with machine("worker") as worker:
            self.talk(worker, "aardvark", "one")
            worker.delete_thread(self.talk(worker, "bison", "two").thread)
        trips.clear()
        assert machine("late").history.list_sessions().total == 2
        assert "INTO cursors" not in str(trips)

    def test_it_goes_on_after_a_copy_of_a_workspace_whose_newest_thread_was_deleted(self, machine, url, workspace):
        with Runtime(workspace) as rt:
            self.talk(rt, "aardvark", "one")
            for _ in range(2):
                rt.run(clerk(), "Hi", thread="two")
            rt.delete_thread("two")
        move_workspace(workspace, url())
        rt = machine("next")
        run = rt.run(clerk(refund), "Hi")
        assert rt.history.get_session(run.id).status == "running"
        rt.answer(run.questions[0].id, True)
        assert rt.history.get_session(run.id).status == "completed"

    def test_a_worker_notices_that_a_queued_run_was_cancelled(self, machine, url, monkeypatch):
        monkeypatch.setattr(recorder, "BATCH_SECONDS", 0.01)
        monkeypatch.setattr(recorder, "_IDLE_SECONDS", 0.01)
        with ThreadPoolExecutor() as pool, machine("worker", clerk()) as worker, History(url()) as history:
            pool.submit(worker.work)
            run = machine("client").submit(chain(says("never")), {})
            eventually(lambda: history.get_workflow_run(run.id))
            worker.cancel(run.id)
            eventually(lambda: history.get_workflow_run(run.id).status == "cancelled")

    def test_one_connection_in_the_pool_is_enough(self, machine):
        rt = machine("small", pool=1)
        runs = [self.talk(rt, "aardvark", thread) for thread in "ab"]
        with rt.history.with_transaction():
            assert whole(rt.history, rt.get(runs[0].id).id)
        assert (rt.prune(keep_last=1) > 0, rt.delete_thread("a"), rt.rebuild_history()) == (True, 2, 2)
        assert (rt.recover(), self.found(rt, "aardvark")) == ([], [runs[1].id])

    def test_a_batch_takes_few_round_trips_however_many_runs_it_has(self, machine, unhurried, trips, monkeypatch):
        monkeypatch.setattr(copier, "_LONGEST_TRANSACTION", 600)
        rt, agent = machine("worker"), clerk()
        family = chain(lambda state, ctx: ctx.run(agent, "Go") and None)

        def cost(count, graph, given):
            runs = [rt.submit(graph, given, thread=f"{graph.name} {count} {number}") for number in range(count)]
            queueing = catch_up()
            rt.work(until_idle=True)
            copying = catch_up()
            assert rt.history.get_session(runs[-1].id).status == "completed"
            return queueing, copying

        def catch_up():
            trips.clear()
            rt.history.get_workflow_run("any")
            return sum(thread is threading.current_thread() for thread, _ in trips)

        catch_up()
        for graph, given in ((family, {}), (agent, "Hi"), (agent, "A second turn")):
            few, many = cost(2, graph, given), cost(8, graph, given)
            assert many[0] <= few[0] and many[1] <= few[1] < 30

    def test_a_process_that_closes_at_once_leaves_most_of_a_backlog(self, machine, url, unhurried, monkeypatch):
        monkeypatch.setattr(copier, "_PAGE", 10)
        worker = machine("worker")
        runs = [worker.run(clerk(), "Hi") for _ in range(3)]
        with History(url()) as history:
            with machine("brief") as brief:
                brief.submit(chain(says("hi")), {})
                brief._async._open.recorder._opened_at = time.monotonic() + 60  # as if it had only just opened
            assert 0 < history.list_sessions().total < 3
        assert all(whole(worker.history, run.id) for run in runs)


CLAIMANT = """
from perdure_session.mirror import Mirror
from tests.harness.runtime.recorder.history_support import clerk

def claim():
    rt.history.upsert_agent_team("garden", lead_agent_id="planner")
    rt.history.upsert_agent_team_task("dig", team_id="garden", title="Dig the bed")
    return rt.history.claim_agent_team_task("garden", "dig", "first", "token")

def freeze_while_copying(self, positions, real=Mirror.set_cursors):
    real(self, positions)
    if not os.path.exists("frozen"):
        self.cursor("sends what was held back")
        Path("frozen").touch()
        os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_recover_releases_the_claims_of_a_machine_once_its_lease_has_run_out(app, machine, url, tmp_path):
    other = app(CLAIMANT, runtime=f"Runtime('other', database={url(lease=1)!r})")
    claimant = other.start("(claim(), effect('claimed'), until('never'))")
    eventually((tmp_path / "effects").exists)
    rt = machine("next", lease=1)
    rt.recover()
    assert isinstance(rt.history.claim_agent_team_task("garden", "dig", "second", "token"), AlreadyClaimed)
    claimant.kill()
    rt.recover()
    assert isinstance(rt.history.claim_agent_team_task("garden", "dig", "second", "token"), Claimed)


def test_a_copier_that_freezes_holds_history_up_for_a_lease_and_doubles_nothing(app, machine, url, tmp_path):
    source = CLAIMANT + "Mirror.set_cursors = freeze_while_copying"
    other = app(source, runtime=f"Runtime('other', database={url(lease=1)!r})")
    frozen = other.start("len(rt.history.list_messages(rt.run(clerk(), 'Hi').id))")
    eventually((tmp_path / "frozen").exists)
    rt = machine("next")
    rt.run(clerk(), "Hi")
    assert [whole(rt.history, run.id) for run in rt.runs()] == [True, True]
    os.kill(frozen.pid, signal.SIGCONT)
    assert other.result(frozen) == 4
    assert [whole(rt.history, run.id) for run in rt.runs()] == [True, True]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_while_the_copying_waits_nothing_else_does(machine, postgres, schema, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "BATCH_SECONDS", 0.01)
    monkeypatch.setattr(recorder, "_CLOSING_SECONDS", 0.1)
    rt, reader = machine("worker"), machine("reader")
    reader.history.list_sessions()
    with postgres.connect() as other:
        other.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [f"perdure history {schema}"])
        runs = [rt.run(clerk(), "Hi")]
        eventually(lambda: postgres.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'advisory'"))
        runs.append(rt.run(clerk(), "Hi"))
        if not (child := os.fork()):
            os._exit(no_fork.interrupted)
        assert os.waitpid(child, 0)[1] == 0
        assert rt._async._open.monitor.history_lag().result(30) > 0
        queued = rt.submit(chain(says("hi")), {})
        rt.recover(wait=0)
        eventually(lambda: rt.get(queued.id).status == "completed")
        rt.close()
        assert "leaves the rest" in caplog.text
    assert all(whole(reader.history, run.id) for run in runs)


def test_no_command_makes_a_file(url, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    with Runtime(".perdure", database=url()) as rt:
        run = rt.run(clerk(), "Hi", thread="t")
    commands = ["runs", f"show {run.id}", "search marmalade", "verify", "rebuild-history", "prune --keep-last 1"]
    for command in [*commands, "delete t"]:
        assert main(["--database", url(), *command.split()]) == 0, command
    assert list(home.iterdir()) == []
