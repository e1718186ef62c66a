"""What `resume` changes and what it leaves, and where limits are checked."""

import pickle

import pytest

from perdure import IncompatibleGraph, InvalidInput, LimitExceeded, Limits, Usage
from tests.graph.calls.replay.kit import reply
from tests.support import chain, failure, says

from .kit import parent_of


def spender(world):
    async def loop(state, ctx):
        for number in range(5):
            await ctx.step("buy", world.do, number)
            await ctx.spend(Usage(input_tokens=10, cost_usd=1))

    return chain(loop, name="spender")


def picky(state):
    if state.value == "bad":
        raise ValueError("bad value")
    return {"log": [state.value]}


@pytest.mark.parametrize(
    ("change", "after"),
    [
        (Limits(steps=9), Limits(steps=9, tokens=500, cost_usd=2.5, seconds=600, concurrency=3)),
        (Limits(None, 7), Limits(steps=None, tokens=7, cost_usd=2.5, seconds=600, concurrency=3)),
        (Limits(steps=10_000, cost_usd=None), Limits(tokens=500, seconds=600, concurrency=3)),
    ],
)
def test_resume_changes_only_the_limits_that_it_names(rt, boot, change, after):
    graph = chain(says("a"), says("b"))
    run = failure(rt.run, graph, {}, limits=Limits(1, 500, 2.5, 600, 3)).run
    assert failure(rt.resume, run.id, limits=Limits()).run.limits == run.limits
    with boot(graph) as later:
        assert later.resume(run.id, limits=pickle.loads(pickle.dumps(change))).limits == after
    assert (rt.get(run.id).limits, rt.get(run.id).state.log) == (after, ["a", "b"])


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(("name", "unit"), [("cost_usd", 1), ("tokens", 10)])
def test_a_loop_in_one_node_stops_at_the_limit_and_goes_on_from_there(rt, world, depth, name, unit):
    graph = spender(world)
    for level in range(depth):
        graph = parent_of(graph, f"parent{level}")
    failed = failure(rt.run, graph, {}, limits=Limits(**{name: 2 * unit}))
    assert (type(failed.__cause__), world.done, failed.run.unknown_outcomes) == (LimitExceeded, ["0", "1"], [])
    innermost = rt.runs(graph="spender")[0].id
    failure(rt.resume, innermost, limits=Limits(steps=50))
    assert world.done == ["0", "1"]
    failure(rt.resume, innermost, limits=Limits(**{name: 3 * unit}))
    assert world.done == ["0", "1", "2"]
    run = rt.resume(failed.run.id, limits=Limits(**{name: None}))
    assert (run.usage.cost_usd, run.limits, world.done) == (5, Limits(steps=50), list("01234"))


def test_a_limit_does_not_stop_a_step_that_cleans_up(rt, world):
    async def order(state, ctx):
        try:
            await ctx.spend(Usage(cost_usd=5))
            raise ValueError("out of stock")
        except ValueError:
            await ctx.step("refund", world.do, "refunded")
            raise

    run = failure(rt.run, chain(order), {}, limits=Limits(cost_usd=1)).run
    assert (run.error, world.done) == ("ValueError: out of stock", ["refunded"])


def test_an_update_for_a_grandchild_lands_there_alone(rt, boot):
    graph = parent_of(parent_of(chain(picky, name="leaf"), "middle"))
    root = failure(rt.run, graph, {"value": "bad"}).run
    [leaf] = rt.runs(graph="leaf")
    with boot(graph) as later:
        assert later.resume(leaf.id, update={"value": "good"}, limits=Limits(steps=7)).id == root.id
    states = {run.graph: (run.status, run.state.value, run.state.log) for run in rt.runs()}
    assert states == {
        "parent": ("completed", "bad", ["good"]),
        "middle": ("completed", "bad", ["good"]),
        "leaf": ("completed", "good", ["good"]),
    }
    assert (rt.get(root.id).limits, rt.verify()) == (Limits(steps=7), [])


def test_an_update_for_a_waiting_child_leaves_its_question_open(rt):
    async def ask(state, ctx):
        return {"log": [await ctx.ask("Go on?"), state.value]}

    run = rt.run(parent_of(chain(ask)), {"value": "old"})
    resumed = rt.resume(run.questions[0].run_id, update={"value": "new"})
    assert (resumed.status, resumed.questions) == ("waiting", run.questions)
    state = reply(rt, run).state
    assert (state.value, state.log) == ("old", ["ok", "new"])


def test_a_bad_update_for_a_child_changes_nothing(rt):
    failure(rt.run, parent_of(chain(picky)), {"value": "bad"})
    before = rt.runs()
    with pytest.raises(InvalidInput, match="total"):
        rt.resume(before[0].id, update={"total": "many"})
    assert [(run.status, run.error, run.state) for run in rt.runs()] == [(r.status, r.error, r.state) for r in before]


def test_an_update_for_a_child_that_has_completed_is_refused(rt):
    async def delegate(state, ctx):
        await ctx.run(chain(picky, name="child"), {"value": "fine"})
        picky(state)

    failure(rt.run, chain(delegate), {"value": "bad"})
    child, root = rt.runs()
    with pytest.raises(InvalidInput, match=f"The child run {child.id} is completed"):
        rt.resume(child.id, update={"value": "good"})
    assert [run.state.value for run in rt.runs()] == ["fine", "bad"]
    assert rt.get(root.id).status == "failed"


@pytest.mark.parametrize("follow", ["run", "submit"])
def test_an_update_for_a_child_whose_root_was_followed_changes_nothing(rt, follow):
    graph = parent_of(chain(picky))
    failure(rt.run, graph, {"value": "bad"}, thread="t")
    child = rt.runs()[0]
    getattr(rt, follow)(graph, {"value": "fine"}, thread="t")
    with pytest.raises(InvalidInput, match="followed by another"):
        rt.resume(child.id, update={"value": "good"})
    assert (rt.get(child.id).status, rt.get(child.id).state.value) == ("failed", "bad")


def test_an_update_for_a_child_whose_root_has_no_code_here_changes_nothing(boot):
    leaf = chain(picky)
    with boot() as rt:
        failure(rt.run, parent_of(leaf, thread="ann"), {"value": "bad"})
        child = rt.runs()[0]
    with boot(leaf) as rt:
        rt.run(parent_of(leaf, thread="bob"), {"value": "fine"})
        with pytest.raises(IncompatibleGraph):
            rt.resume(child.id, update={"value": "good"})
        assert (rt.get(child.id).status, rt.get(child.id).state.value) == ("failed", "bad")


@pytest.mark.parametrize("given", [{"total": "many"}, {"unheard_of": 1}])
def test_a_bad_input_from_old_code_does_not_block_its_thread(boot, given):
    old, new = chain(says("old")), chain(says("new"), version=2)
    with boot(old) as web, boot(new) as worker:
        worker.run(new, {}, thread="t")
        bad, good = web.submit(old, given, thread="t"), web.submit(old, {}, thread="t")
        web.work(until_idle=True)
        worker.work(until_idle=True)
        bad, good = worker.get(bad.id), worker.get(good.id)
        assert (bad.status, good.status, good.state.log) == ("failed", "completed", ["new", "new"])
        assert next(iter(given)) in bad.error
