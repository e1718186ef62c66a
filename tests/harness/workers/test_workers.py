import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from enum import Enum

import pytest
from pydantic import BaseModel, field_validator

from perdure import START, AsyncRuntime, Graph, InvalidInput, Limits, NotFound, Runtime, ThreadBusy
from tests.bench.drain import drain
from tests.support import State, chain, eventually, says

SLOW_STEP = """
def slow():
    effect("started")
    while not os.path.exists("release"):
        if current_step()._attempt.host.stopping:
            Path("stopping").touch()
        time.sleep(0.01)
    return effect("finished")

def work(state, ctx):
    return {"log": [ctx.step("slow", slow), ctx.step("next", effect, "next")]}

child = one_node(work, "child")
graph = one_node(lambda state, ctx: {"log": ctx.run(child, {}).state.log})
"""


def asks():
    return chain(lambda state, ctx: {"log": [ctx.ask("Word?")]})


class Gate:
    """A graph whose runs stay in their node until it opens, unless their value is false."""

    def __init__(self):
        self.entered, self.open = threading.Event(), threading.Event()

        async def gate(state):
            self.entered.set()
            while state.value and not self.open.is_set():
                await asyncio.sleep(0.005)
            return {"log": [state.value]}

        self.graph = chain(gate)


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def test_a_submitted_run_is_pending_until_someone_waits_for_it(rt):
    run = rt.submit(chain(says("ran")), {"value": 1})
    assert (run.status, run.state, rt.get(run.id).status) == ("pending", None, "pending")
    assert rt.wait(run.id).state == State(log=["ran"], value=1)


def test_wait_returns_a_run_that_asks_or_fails(rt):
    assert rt.wait(rt.submit(asks(), {}).id).questions[0].prompt == "Word?"
    run = rt.wait(rt.submit(chain(says("one"), says("two"), name="long"), {}, limits=Limits(steps=1)).id)
    assert (run.status, run.error.split(":")[0]) == ("failed", "LimitExceeded")
    with pytest.raises(NotFound):
        rt.wait("nothing")


def test_a_run_goes_on_after_its_waiter_gives_up(rt):
    gate = Gate()
    run = rt.submit(gate.graph, {"value": 1})
    with pytest.raises(TimeoutError, match="It goes on"):
        rt.wait(run.id, 0.3)
    gate.open.set()
    assert rt.wait(run.id).status == "completed"
    assert rt.wait(run.id, 0).status == "completed"


def test_submit_refuses_a_bad_input_and_queues_nothing(rt):
    with pytest.raises(InvalidInput, match="'valeu'"):
        rt.submit(chain(says("ran")), {"valeu": 1})
    assert rt.runs() == []


class Size(Enum):
    LARGE = 1


class Parcel(BaseModel):
    size: Size
    day: date = date(2030, 1, 1)
    label: str = ""

    @field_validator("label")
    @classmethod
    def stamp(cls, label):
        return label + "!"


def test_a_queued_input_means_what_it_would_to_run(rt):
    graph = chain(lambda state: None, state=Parcel)
    for given in (Parcel(size=Size.LARGE, day=date(2031, 2, 3), label="a"), Parcel(size=Size.LARGE), {"label": "b"}):
        queued = rt.wait(rt.submit(graph, given, thread="queued").id)
        assert queued.state == rt.run(graph, given, thread="direct").state
    assert (queued.state.day, queued.state.label) == (date(2031, 2, 3), "b!")


def test_runs_on_one_thread_take_turns_in_the_order_submitted(rt):
    graph = chain(lambda state: {"log": [state.value]})
    runs = [rt.submit(graph, {"value": number}, thread="t") for number in range(8)]
    rt.cancel(runs[3].id)
    rt.work(until_idle=True)
    assert rt.get(runs[-1].id).state.log == [0, 1, 2, 4, 5, 6, 7]


def test_a_queued_input_that_its_thread_refuses_fails_and_lets_the_next_go(rt):
    graph = chain(says("ran"))
    runs = [rt.submit(graph, given, thread="t") for given in ({}, {"total": "many"}, {})]
    assert rt.wait(runs[2].id).state.log == ["ran", "ran"]
    assert "total" in rt.get(runs[1].id).error


def test_a_worker_keeps_to_its_concurrency(rt):
    inside, most = set(), []

    async def count(state, ctx):
        inside.add(ctx.run_id)
        most.append(len(inside))
        while max(most) < 3:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.01)
        inside.remove(ctx.run_id)

    graph = chain(count)
    for _ in range(12):
        rt.submit(graph, {})
    rt.work(3, until_idle=True)
    assert (len(most), max(most)) == (12, 3)
    with pytest.raises(InvalidInput, match="concurrency"):
        rt.work(0)


def test_a_worker_serves_queued_due_and_answered_runs_of_its_own_graphs(workspace, rt, pool):
    def everything(state, ctx):
        ctx.sleep(0.05)
        return {"log": [ctx.ask("Word?"), ctx.wait_for("go")]}

    graph = chain(everything)
    with Runtime(workspace) as other:
        foreign, run = other.submit(chain(says("no"), name="foreign"), {}), other.submit(graph, {}, thread="t")
    with Runtime(workspace, [graph]) as worker:
        working = pool.submit(worker.work)
        rt.answer(rt.wait(run.id, 30).questions[0].id, "word")
        rt.signal("t", "go", "signal")
        assert rt.wait(run.id, 30).state["log"] == ["word", "signal"]
    assert working.result() is None
    assert rt.get(foreign.id).status == "pending"


@pytest.mark.parametrize("serve", [Runtime.recover, lambda rt: rt.work(until_idle=True)])
def test_a_run_that_cannot_be_started_is_logged_once_and_holds_up_no_other(rt, caplog, serve):
    graph = Graph("picky", State, input=lambda given: {"value": given["key"]})
    graph.add_node("node", says("ran"))
    graph.add_edge(START, "node")
    rt.submit(graph, {"key": 1}, thread="t")
    bad, good = rt.submit(graph, {}, thread="t"), rt.submit(graph, {"key": 2})
    serve(rt)
    assert rt.get(good.id).status == "completed"
    [message] = [message for message in caplog.messages if bad.id in message]
    assert "KeyError" in message


def test_a_busy_thread_rejects_a_run(rt):
    graph = asks()
    first = rt.run(graph, {}, thread="t")
    with pytest.raises(ThreadBusy, match=first.id):
        rt.run(graph, {}, thread="t")
    with pytest.raises(InvalidInput, match="queue"):
        rt.run(graph, {}, thread="t", on_busy="enqueue")
    assert len(rt.runs()) == 1


def test_a_run_queues_behind_one_that_is_executing(rt, pool):
    gate = Gate()
    first = pool.submit(rt.run, gate.graph, {"value": 1}, thread="t")
    assert gate.entered.wait(30)
    second = pool.submit(rt.run, gate.graph, {"value": 2}, thread="t", on_busy="queue")
    eventually(lambda: rt.runs(status="pending"))
    gate.open.set()
    assert (first.result().state.log, second.result().state.log) == ([1], [1, 2])


def test_a_run_queued_behind_one_that_waits_is_returned_pending(rt):
    graph = asks()
    first, second = (rt.run(graph, {}, thread="t", on_busy="queue") for _ in range(2))
    assert second.status == "pending"
    rt.answer(first.questions[0].id, "one")
    assert rt.answer(rt.wait(second.id).questions[0].id, "two").state.log == ["one", "two"]


def test_replace_cancels_what_is_ahead_but_not_for_a_bad_input(rt, pool):
    gate = Gate()
    first = pool.submit(rt.run, gate.graph, {"value": 1, "log": ["first input"]}, thread="t")
    assert gate.entered.wait(30)
    queued = rt.submit(gate.graph, {"value": 2}, thread="t")
    with pytest.raises(InvalidInput):
        rt.run(gate.graph, {"total": "many"}, thread="t", on_busy="replace")
    assert [run.status for run in rt.runs()] == ["pending", "running"]
    assert rt.run(gate.graph, {"value": 0}, thread="t", on_busy="replace").state.log == ["first input", 0]
    assert (first.result().status, rt.get(queued.id).status) == ("cancelled", "cancelled")


def test_many_callers_that_queue_on_one_thread_each_run_once(workspace):
    graph = chain(lambda state: {"log": [state.value]})

    async def main():
        async with AsyncRuntime(workspace) as one, AsyncRuntime(workspace) as two:
            calls = [(one, two)[n % 2].run(graph, {"value": n}, thread="t", on_busy="queue") for n in range(20)]
            return await asyncio.gather(*calls)

    runs = asyncio.run(main())
    assert [run.state.log[-1] for run in runs] == list(range(20))
    assert sorted(len(run.state.log) for run in runs) == list(range(1, 21))


def test_sigterm_lets_a_workers_step_finish_and_starts_no_other(app, rt, tmp_path):
    worker = app(SLOW_STEP, runtime="Runtime('workspace', [graph], grace=60)")
    process = worker.start("[rt.submit(graph, {}), rt.submit(graph, {}), rt.work(1)]")
    eventually(lambda: worker.effects)
    process.terminate()
    eventually((tmp_path / "stopping").exists)
    time.sleep(0.2)  # in which a process that did not wait would end
    (tmp_path / "release").touch()
    assert process.wait(60) == -15
    assert worker.effects == ["started", "finished"]
    assert [run.status for run in rt.runs(children=False)] == ["pending", "running"]
    assert worker("[run.state.log for run in rt.recover()]") == [["finished", "next"]] * 2
    assert worker.effects.count("started") == 2


def test_a_step_that_outlasts_the_grace_period_becomes_a_question(workspace):
    entered = asyncio.Event()

    async def hang():
        entered.set()
        await asyncio.sleep(3600)

    async def work(state, ctx):
        await ctx.step("hang", hang)

    async def main():
        async with AsyncRuntime(workspace, grace=0.05) as rt:
            await rt.submit(chain(work), {})
            worker = asyncio.create_task(rt.work())
            await entered.wait()
            worker.cancel()
            await asyncio.wait([worker])
            return await rt.recover()

    [run] = asyncio.run(main())
    assert [question.kind for question in run.questions] == ["unknown_outcome"]


@pytest.mark.sqlite_only
def test_workers_killed_at_random_finish_each_run_once(tmp_path):
    figures = drain(tmp_path, workers=2, runs=30, kills=3, concurrency=4)
    assert figures["takeovers"] > 0


@pytest.mark.parametrize("change", [{"update": {"value": 2}}, {"limits": Limits(steps=1)}])
def test_resume_does_not_run_a_queued_run_without_the_change_that_it_was_given(rt, change):
    run = rt.submit(chain(says("a"), says("b")), {"value": 1})
    with pytest.raises(InvalidInput, match="has not started"):
        rt.resume(run.id, **change)
    assert rt.get(run.id).status == "pending"
    assert rt.resume(run.id).state.log == ["a", "b"]
