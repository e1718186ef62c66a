import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import AlreadyAnswered, InvalidInput, NotFound, RunFailed, current_step
from tests.support import chain, eventually, failure, says, wired

LOOPING_CHILDREN = """
def tick(name, turn):
    effect(f"{name} {turn}")
    if turn == 3:
        until("cancelled")

async def loop(state, ctx):
    for turn in range(1000):
        await ctx.step("tick", tick, state.value, turn)

child = one_node(loop, "child")

async def parent(state, ctx):
    await asyncio.gather(*(ctx.run(child, {"value": name}) for name in "ab"), return_exceptions=True)
    await ctx.step("after", effect, "after")

graph = one_node(parent)
"""


def asks(name="asks"):
    return chain(lambda state, ctx: {"log": [ctx.ask("Word?")]}, name=name)


def test_scenario_28_cancel_from_another_process_while_children_loop(app, rt, tmp_path):
    tree = app(LOOPING_CHILDREN)
    process = tree.start("rt.run(graph, {}, thread='t').status")
    eventually(lambda: len(tree.effects) == 8)
    run = rt.cancel(rt.runs(thread="t")[0].id)
    assert [outcome.step for outcome in run.unknown_outcomes] == ["tick", "tick"]
    (tmp_path / "cancelled").touch()
    assert tree.result(process) == "cancelled"
    assert len(tree.effects) == 8
    assert [run.status for run in rt.runs()] == ["cancelled"] * 3
    assert rt.recover() == rt.verify() == []


@pytest.mark.parametrize("idempotent", [False, True])
def test_scenario_28_cancel_while_a_grandchild_loops(rt, idempotent):
    ticks = []

    def loop(state, ctx):
        for turn in range(100_000):
            try:
                ctx.step("tick", ticks.append, turn, idempotent=idempotent)
            except Exception:
                ticks.append("swallowed")

    graph = wired("START>middle>after", middle=wired("START>leaf>after", name="middle", leaf=chain(loop, name="leaf")))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(rt.run, graph, {}, thread="t")
        eventually(lambda: len(ticks) > 5)
        rt.cancel(rt.runs(thread="t")[0].id)
        at_cancel = len(ticks)
        assert running.result().status == "cancelled"
    assert ticks == list(range(len(ticks)))
    assert len(ticks) <= at_cancel + 1  # one that had been handed to its thread
    assert [(run.status, run.state.log) for run in rt.runs()] == [("cancelled", [])] * 3


def test_cancel_lists_the_step_that_it_cut_short(rt):
    keys = []

    async def pay():
        await current_step().note_operation("op-7")
        keys.append(current_step().key)
        await asyncio.sleep(3600)

    async def node(state, ctx):
        await ctx.step("check", str)
        await ctx.step("pay", pay)

    with ThreadPoolExecutor() as pool:
        pool.submit(rt.run, wired("START>child", child=chain(node)), {})
        eventually(lambda: keys)
        child, root = rt.runs()
        [outcome] = rt.cancel(root.id).unknown_outcomes
    assert (outcome.run_id, outcome.step, outcome.key, outcome.operation_id) == (child.id, "pay", keys[0], "op-7")
    rt.prune(keep_last=1)
    assert rt.get(root.id).unknown_outcomes == [outcome]


def test_a_plain_step_that_ends_after_the_cancel_is_no_longer_unknown(rt):
    entered, release = threading.Event(), threading.Event()

    def pay():
        entered.set()
        return release.wait(30)

    with ThreadPoolExecutor() as pool:
        pool.submit(rt.run, chain(lambda state, ctx: {"value": ctx.step("pay", pay)}), {})
        assert entered.wait(30)
        run = rt.cancel(rt.runs()[0].id)
        assert len(run.unknown_outcomes) == 1
        release.set()
    eventually(lambda: not rt.get(run.id).unknown_outcomes)
    assert (rt.get(run.id).status, rt.get(run.id).state.value) == ("cancelled", None)


def test_cancelling_a_dead_processs_run_lists_its_open_step(app, rt):
    app("graph = one_node(lambda state, ctx: ctx.step('pay', die_once))").killed("rt.run(graph, {})")
    assert [outcome.step for outcome in rt.cancel(rt.runs()[0].id).unknown_outcomes] == ["pay"]


def test_cancel_is_final_and_frees_the_thread(rt):
    graph = wired("START>first>child", child=asks())
    run = rt.run(graph, {}, thread="t")
    assert [rt.cancel(run.id).status for _ in range(2)] == ["cancelled"] * 2
    assert rt.questions() == []
    with pytest.raises(AlreadyAnswered, match="withdrawn"):
        rt.answer(run.questions[0].id, "late")
    with pytest.raises(InvalidInput, match="final"):
        rt.resume(run.id)
    assert rt.run(graph, {}, thread="t").state.log == ["first", "first"]
    assert rt.verify() == []


def test_cancel_leaves_a_completed_run_and_ends_a_failed_or_sleeping_one(rt):
    assert rt.cancel(rt.run(chain(says("done")), {}).id).status == "completed"
    failed = rt.cancel(failure(rt.run, chain(lambda state: 1 / 0), {}).run.id)
    assert (failed.status, failed.error) == ("cancelled", "ZeroDivisionError: division by zero")
    asleep = rt.cancel(rt.run(chain(lambda state, ctx: ctx.sleep(60)), {}).id)
    assert (asleep.status, asleep.wake_at) == ("cancelled", None)
    with pytest.raises(NotFound):
        rt.cancel("nothing")


def test_cancelling_a_child_raises_in_its_parent(rt):
    child = asks()

    async def parent(state, ctx):
        try:
            await ctx.run(child, {})
        except RunFailed as error:
            return {"value": error.run.status}

    run = rt.run(wired("START>middle", middle=chain(parent)), {})
    rt.cancel(run.questions[0].run_id)
    assert rt.wait(run.id, 30).state.value == "cancelled"


def test_cancelling_an_executing_child_leaves_its_sibling_alone(rt):
    entered, release = [], threading.Event()

    async def work(state, ctx):
        entered.append(ctx.run_id)
        while not release.is_set():
            await asyncio.sleep(0.005)

    child = chain(work, name="child")

    async def parent(state, ctx):
        ends = await asyncio.gather(ctx.run(child, {}), ctx.run(child, {}), return_exceptions=True)
        return {"log": sorted(type(end).__name__ for end in ends)}

    with ThreadPoolExecutor() as pool:
        running = pool.submit(rt.run, chain(parent), {})
        eventually(lambda: len(entered) == 2)
        rt.cancel(entered[0])
        release.set()
        assert running.result().state.log == ["Run", "RunFailed"]
