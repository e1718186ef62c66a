import asyncio
import contextvars
import gc
import inspect
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import apsw
import pytest

from perdure import (
    AsyncRuntime,
    Interrupted,
    InvalidInput,
    NotFound,
    PerdureError,
    Runtime,
    StorageError,
    ThreadBusy,
)
from tests.support import chain, eventually, failure, says


def asks(state, ctx):
    return {"log": [ctx.ask("word?")]}


def test_both_runtimes_have_the_same_methods():
    def surface(cls):
        methods = inspect.getmembers(cls, inspect.isfunction)
        public = [(name, fn) for name, fn in methods if name[0] != "_" or name == "__init__"]
        return {name: list(map(str, inspect.signature(fn).parameters.values())) for name, fn in public}

    assert surface(Runtime) == surface(AsyncRuntime)


def test_the_async_runtime(workspace):
    async def main():
        async with AsyncRuntime(workspace, deps="dep") as rt:
            graph = chain(asks, lambda state, ctx: {"log": [ctx.deps]})
            runs = await asyncio.gather(*(rt.run(graph, {"log": [n]}) for n in range(20)))
            return await asyncio.gather(*(rt.answer(run.questions[0].id, "yes") for run in runs))

    assert [run.state.log for run in asyncio.run(main())] == [[n, "yes", "dep"] for n in range(20)]


def test_the_blocking_runtime_works_where_a_loop_runs_and_from_many_threads(rt):
    graph = chain(says("a"))

    async def notebook_cell():
        return rt.run(graph, {}).state.log

    assert asyncio.run(notebook_cell()) == ["a"]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: rt.run(graph, {"total": n}).state.total, range(40))) == list(range(40))


def test_an_async_node_cannot_deadlock_on_the_blocking_runtime(rt):
    async def node(state):
        rt.runs()

    assert "cannot call the blocking Runtime" in str(failure(rt.run, chain(node), {}))


def test_nodes_see_the_callers_context_variables(rt):
    request = contextvars.ContextVar("request")

    async def second(state, ctx):
        return {"log": [await ctx.step("get", lambda: request.get())]}

    request.set("r1")
    assert rt.run(chain(lambda state: {"log": [request.get()]}, second), {}).state.log == ["r1", "r1"]


def test_runs_are_listed_newest_first_filtered_and_paged(workspace):
    with Runtime(workspace) as rt:
        done = [rt.run(chain(says("a")), {}, thread="t").id for _ in range(3)]
        waiting = rt.run(chain(asks, name="asks"), {}).id
        assert [run.id for run in rt.runs(status="waiting")] == [waiting]
        assert [run.id for run in rt.runs(before=done[2], limit=1)] == [done[1]]
        runs = rt.runs(thread="t")
        with pytest.raises(InvalidInput, match="Did you mean 'waiting'"):
            rt.runs(status="wating")
        with pytest.raises(NotFound, match="no run 'abc'"):
            rt.get("abc")
    assert [len(run.state.log) for run in runs] == [3, 2, 1]


def test_a_thread_has_one_unfinished_run(rt):
    first = rt.run(chain(asks), {}, thread="t")
    with pytest.raises(ThreadBusy, match=f"waiting run {first.id}"):
        rt.run(chain(asks), {}, thread="t")


def test_two_runtimes_take_turns_on_a_thread(rt, workspace):
    graph = chain(lambda state: {"log": [len(state.log)]})
    with Runtime(workspace) as other:
        assert [runtime.run(graph, {}, thread="t").state.log for runtime in (rt, other, rt)][-1] == [0, 1, 2]


def test_a_waiting_run_holds_no_memory(rt):
    held = []

    def node(state, ctx):
        held.append(weakref.ref(ctx._attempt.host.progress))
        ctx.ask("word?")

    rt.run(chain(node), {}, thread="t")
    eventually(lambda: gc.collect() >= 0 and held[0]() is None)


def test_closing_leaves_no_thread_or_file_open(workspace):
    def census():
        gc.collect()
        files = [os.path.realpath(f"/dev/fd/{fd}") for fd in os.listdir("/dev/fd")]
        return set(threading.enumerate()), [path for path in files if str(workspace) in path]

    threads, _ = census()
    with Runtime(workspace) as rt:
        rt.answer(rt.run(chain(asks), {}).questions[0].id, "yes")
    eventually(lambda: census()[0] <= threads, 3)
    assert census()[1] == []
    with pytest.raises(StorageError, match="closed"):
        rt.runs()


def test_closing_cuts_a_stuck_step_short_after_the_grace_period(workspace):
    started = threading.Event()

    async def stuck():
        started.set()
        await asyncio.Event().wait()

    async def node(state, ctx):
        await ctx.step("stuck", stuck)

    with ThreadPoolExecutor(1) as pool:
        with Runtime(workspace, grace=0.05) as rt:
            running = pool.submit(rt.run, chain(node), {})
            assert started.wait(60)
        with pytest.raises(Interrupted, match="recover"):
            running.result()
    with Runtime(workspace, [chain(node)]) as rt:
        assert [question.kind for run in rt.recover() for question in run.questions] == ["unknown_outcome"]


def test_a_step_that_outlives_its_runtime_is_not_looked_up_while_it_runs(workspace):
    started, release, lookups = threading.Event(), threading.Event(), []
    graph = chain(lambda state, ctx: ctx.step("pay", lambda: started.set() or release.wait(60), recover=lookups.append))
    with ThreadPoolExecutor(1) as pool, Runtime(workspace, grace=0) as rt:
        pool.submit(rt.run, graph, {})
        assert started.wait(60)
    with ThreadPoolExecutor(1) as pool, Runtime(workspace, [graph]) as rt:
        recovering = pool.submit(rt.recover)
        time.sleep(0.3)
        assert lookups == []
        release.set()
        assert [run.status for run in recovering.result()] == ["waiting"]
    assert len(lookups) == 1


@pytest.mark.sqlite_only
def test_an_owner_that_was_replaced_writes_nothing_more_and_starts_no_step(rt, workspace):
    calls, taken = [], threading.Event()

    def node(state, ctx):
        calls.append("node")
        if len(calls) == 1:
            taken.wait(60)
        ctx.step("pay", calls.append, "pay")
        return {"total": 1}

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(rt.run, chain(node), {})
        eventually(lambda: calls)
        for lock in (workspace / "owners").iterdir():  # the first owner now looks dead
            lock.unlink()
        with Runtime(workspace, [chain(node)]) as other:  # only now, or it would look dead too
            [run] = other.recover()
        taken.set()
        first.result()
    time.sleep(0.1)
    assert (calls, rt.get(run.id).state.total) == (["node", "node", "pay"], 1)


@pytest.mark.sqlite_only
def test_a_held_write_lock_does_not_freeze_the_event_loop(workspace):
    async def main():
        async with AsyncRuntime(workspace) as rt:
            blocker = apsw.Connection(str(workspace / "checkpoints.db"))
            blocker.set_busy_timeout(5000)
            blocker.execute("BEGIN IMMEDIATE")
            running = asyncio.create_task(rt.run(chain(says("a")), {}))
            await asyncio.sleep(0.2)
            assert not running.done()
            assert await rt.runs() == []
            blocker.close()
            return (await running).status

    assert asyncio.run(main()) == "completed"


def test_a_run_whose_graph_is_not_registered_is_logged_and_left(workspace, caplog):
    with Runtime(workspace) as rt:
        run = rt.submit(chain(says("a")), {})
    with Runtime(workspace) as rt:
        assert rt.recover() == []
        assert f"Run {run.id} can go on, but its graph 'chain' is not registered" in caplog.text
        with pytest.raises(NotFound, match="not registered"):
            rt.resume(run.id)


def test_an_async_runtime_stays_on_one_loop(workspace):
    rt, loop = AsyncRuntime(workspace), asyncio.new_event_loop()
    loop.run_until_complete(rt.runs())
    with pytest.raises(PerdureError, match="one event loop"):
        asyncio.run(rt.runs())
    loop.run_until_complete(rt.close())
    loop.close()


def test_deleting_the_thread_none_deletes_nothing(rt):
    run = rt.run(chain(says("a")), {}, thread="kept")
    with pytest.raises(InvalidInput, match="thread's name must be text, not None"):
        rt.delete_thread(None)
    assert rt.get(run.id).state == run.state and rt.verify() == []


@pytest.mark.parametrize(
    ("method", "arguments", "named"),
    [
        *((method, {"limit": bad}, "limit") for method in ("runs", "questions") for bad in (1.5, True, -1, 2**63)),
        *((method, {"thread": "\ud800"}, "surrogate") for method in ("runs", "checkpoints", "delete_thread")),
        ("checkpoints", {"thread": None}, "thread's name"),
        ("runs", {"graph": chain(says("a"))}, "graph's name"),
        ("runs", {"before": 5}, "run's id"),
        ("questions", {"before": "\ud800"}, "question's id"),
        ("get", {"run_id": "\ud800"}, "surrogate"),
        ("wait", {"run_id": "any", "timeout": "1"}, "timeout"),
        ("work", {"concurrency": 2**63, "until_idle": True}, "concurrency"),
    ],
)
def test_an_argument_that_no_database_takes_is_refused_by_name(rt, method, arguments, named):
    with pytest.raises(InvalidInput, match=named):
        getattr(rt, method)(**arguments)
