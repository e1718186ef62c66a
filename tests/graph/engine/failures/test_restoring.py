"""A restored backup cannot know what its original went on to do, so it asks."""

import asyncio

import pytest

from perdure import Agent, Outcome, Runtime, tool
from perdure.testing import ScriptedModel, call
from tests.graph.calls.replay.kit import reply
from tests.support import chain, failure, wired

from .kit import parent_of, paying


def approved_payments(world, **options):
    async def settle(state, ctx):
        await ctx.ask("Pay?")
        return {"log": [await ctx.step("pay", world.keyed, "paid", who, **options) for who in ("ann", "bob", "cy")]}

    return chain(settle, name="payments")


@pytest.fixture
def restore(rt, tmp_path):
    """Takes a backup now. The function that it returns opens the copy."""

    def take():
        copy = rt.backup(tmp_path / "copy")
        return lambda *graphs: Runtime(copy, graphs)

    return take


def asked(run):
    return [(question.kind, question.tool, question.key) for question in run.questions]


@pytest.mark.parametrize("as_child", [False, True])
def test_the_copy_asks_about_each_step_that_the_original_made(rt, world, restore, as_child):
    graph = parent_of(approved_payments(world)) if as_child else approved_payments(world)
    run, opened = rt.run(graph, {}), restore()
    reply(rt, run)
    with opened(graph) as copy:
        run = reply(copy, run)
    for key in world.keys:
        with opened(graph) as copy:
            assert asked(run) == [("unknown_outcome", "pay", key)]
            assert "had not begun when the backup was made" in run.questions[0].prompt
            run = reply(copy, run, Outcome.done("found"))
    assert (run.state.log, world.done) == (["found"] * 3, ["paid ann", "paid bob", "paid cy"])


def test_a_step_that_did_not_happen_says_nothing_of_the_next_until_the_run_is_confirmed(rt, world, restore):
    graph = approved_payments(world)
    run, other = rt.run(graph, {}), rt.run(graph, {})
    with restore()(graph) as copy:
        run = reply(copy, reply(copy, run), Outcome.retry())
        assert ([question.tool for question in run.questions], world.done) == (["pay"], ["paid ann"])
        assert copy.confirm_restore(run.id) == 1
        assert reply(copy, run, Outcome.retry()).state.log == ["paid ann", "paid bob", "paid cy"]
        assert [question.kind for question in reply(copy, other).questions] == ["unknown_outcome"]


@pytest.mark.parametrize("shape", ["branches", "coroutines"])
def test_parallel_steps_are_each_asked_about(rt, world, restore, shape):
    def pays(who):
        async def node(state, ctx):
            await ctx.step(who, world.do, who, 1)
            await ctx.step(who, world.do, who, 2)

        return node

    async def both(state, ctx):
        await asyncio.gather(pays("ann")(state, ctx), pays("bob")(state, ctx))

    graph = wired("START>ann START>bob", ann=pays("ann"), bob=pays("bob")) if shape == "branches" else chain(both)
    rt.submit(graph, {})
    with restore()(graph) as copy:
        [run] = copy.recover()
        run = reply(copy, run, Outcome.retry(), to="'ann'")
        run = reply(copy, run, Outcome.retry(), to="'ann'")
        run = reply(copy, run, Outcome.done("found"), to="'bob'")
        assert ([question.tool for question in run.questions], world.done) == (["bob"], ["ann 1", "ann 2"])


def test_a_recover_function_is_asked_in_place_of_a_person(rt, world, restore):
    graph = approved_payments(world, recover=lambda key: Outcome.done(world.keys.index(key)))
    run, opened = rt.run(graph, {}), restore()
    reply(rt, run)
    with opened(graph) as copy:
        assert (reply(copy, run).state.log, len(world.done)) == ([0, 1, 2], 3)


@pytest.mark.parametrize(
    "options", [{"idempotent": True}, {"recover": lambda key: Outcome.retry()}], ids=["idempotent", "recover"]
)
def test_a_key_that_the_original_may_not_have_used_is_not_trusted(rt, world, restore, options):
    async def pay(state, ctx):
        await ctx.step("pay", lambda reference: world.keyed("paid"), await ctx.uuid(), **options)

    run, opened = rt.submit(graph := chain(pay), {}), restore()
    rt.wait(run.id)
    with opened(graph) as copy:
        assert ([question.kind for question in copy.wait(run.id).questions], world.done) == (
            ["unknown_outcome"],
            ["paid"],
        )


def test_an_idempotent_step_that_had_begun_is_repeated_under_its_key(rt, world, restore):
    world.outages, graph = 1, chain(lambda state, ctx: {"value": ctx.step("pay", world.keyed, "paid", idempotent=True)})
    failed = failure(rt.run, graph, {}).run
    with restore()(graph) as copy:
        assert (copy.resume(failed.id).state.value, world.keys) == ("paid", world.keys[:1] * 2)


def test_queued_and_failed_runs_ask_but_new_runs_and_the_original_do_not(rt, world, restore):
    graph = paying(world)
    queued, failed = rt.submit(graph, {"value": "ann"}), failure(rt.run, graph, {"value": "lost"}, thread="t").run
    opened = restore()
    assert rt.wait(queued.id).state.log == ["paid ann"]
    with opened(graph) as copy:
        assert copy.get(failed.id).holds == "unknown_outcome"
        assert asked(copy.resume(failed.id)) == [("unknown_outcome", "pay", world.keys[0])]
        assert asked(copy.wait(queued.id)) == [("unknown_outcome", "pay", world.keys[1])]
        assert copy.run(graph, {"value": "bob"}).state.log == ["paid bob"]


def test_an_agents_tool_is_asked_about(rt, world, restore):
    @tool(approval=True)
    def refund() -> str:
        """Refund the order."""
        return world.do("refunded")

    agent = Agent("support", ScriptedModel([call(refund), "Done."]), tools=[refund])
    run, opened = rt.run(agent, "Refund"), restore()
    reply(rt, run, True)
    with opened(agent) as copy:
        run = reply(copy, run, True)
        assert [(question.kind, question.tool) for question in run.questions] == [("unknown_outcome", "refund")]
        assert (reply(copy, run, Outcome.done("found")).output, world.done) == ("Done.", ["refunded"])


def test_confirming_a_restore_spares_the_questions_for_good(rt, world, restore):
    graph = parent_of(approved_payments(world))
    waiting, _, cancelled = (rt.run(graph, {}) for _ in range(3))
    rt.cancel(cancelled.id)
    opened = restore()
    with opened() as copy:
        assert (copy.confirm_restore(), copy.confirm_restore(), rt.confirm_restore()) == (2, 0, 0)
    with opened(graph) as copy:
        assert reply(copy, waiting).state.log == ["paid ann", "paid bob", "paid cy"]
        assert copy.verify() == []
