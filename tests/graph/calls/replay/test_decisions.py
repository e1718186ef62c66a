"""A denial stands whatever the code becomes, and an approval covers only what the person was shown."""

import pytest

from perdure import Agent, Deny, tool
from perdure.testing import ScriptedModel, call
from tests.support import chain

from .kit import finish, mismatch, prompts, question, reply


def refunding(world, approval):
    @tool(approval=approval)
    def refund(total: int) -> str:
        """Pay money back."""
        return world.do("refund", total)

    return refund


@pytest.mark.parametrize("denied", ["before the deploy", "after the deploy"])
@pytest.mark.parametrize("later", [False, lambda total: total > 1000], ids=["never asks", "asks above more"])
def test_a_tool_node_takes_its_denied_path_though_it_no_longer_asks(boot, world, later, denied):
    def build(approval):
        return chain(refunding(world, approval).as_node(denied=lambda denial: {"value": denial.reason}))

    with boot() as rt:
        run = rt.run(build(True), {"total": 900})
    with boot(*[build(later)][: denied == "after the deploy"]) as rt:
        reply(rt, run, Deny("too much"))
    with boot(build(later)) as rt:
        rt.work(until_idle=True)
        run = rt.get(run.id)
    assert (run.status, run.state.value, world.done) == ("completed", "too much", [])


def test_an_agent_is_told_of_a_denial_though_its_tool_no_longer_asks(boot, world):
    def build(approval):
        refund = refunding(world, approval)
        model = ScriptedModel(
            lambda sent: sent.messages[-1].content if sent.messages[-1].role == "tool" else call(refund, total=900)
        )
        return Agent("desk", model, tools=[refund])

    with boot() as rt:
        run = rt.run(build(True), "Refund me")
    with boot(build(False)) as rt:
        assert "too much" in reply(rt, run, Deny("too much")).output
    assert world.done == []


@pytest.mark.parametrize("then", ["step", "idempotent step", "child"])
def test_a_node_that_no_longer_asks_may_not_act_against_a_denial(rt, world, then):
    asks = [True]
    child = chain(lambda state, ctx: {"value": ctx.step("refund", world.do, "refund")}, name="child")

    def node(state, ctx):
        if asks and not ctx.approve("refund", {"cents": 900}):
            return {"value": "denied"}
        ctx.run(child, {}) if then == "child" else ctx.step("refund", world.do, "refund", idempotent=then != "step")

    run = rt.run(chain(node), {})
    asks.clear()
    mismatch(reply, rt, run, False)
    asks.append(True)
    assert (rt.resume(run.id).state.value, world.done) == ("denied", [])


def test_a_node_that_no_longer_asks_goes_on_after_an_approval(rt, world):
    asks = [True]

    def node(state, ctx):
        if not asks or ctx.approve("refund", {"cents": 900}):
            ctx.step("refund", world.do, "refund")

    run = rt.run(chain(node), {})
    asks.clear()
    assert (reply(rt, run, True).status, world.done) == ("completed", ["refund"])


def test_a_node_may_make_steps_after_a_denial_that_it_heard(rt, world):
    def node(state, ctx):
        if not ctx.approve("refund", {"cents": 900}):
            ctx.step("apologise", world.do, "apologise")
        ctx.ask("Go on?")
        ctx.step("close", world.do, "close")

    finish(rt, reply(rt, rt.run(chain(node), {}), False))
    assert world.done == ["apologise", "close"]


def pricing(world, prices):
    def node(state, ctx):
        if ctx.approve("refund", {"order": "A1"}, prompt=f"Refund {prices[0]} cents?"):
            ctx.step("refund", world.do, "refund", prices[0])
        ctx.ask("Close?")

    return chain(node)


def test_an_approval_whose_prompt_changed_is_asked_again(boot, world):
    graph = pricing(world, prices := [5])
    with boot() as rt:
        first = rt.run(graph, {})
    prices[0] = 5000
    with boot(graph) as rt:
        run = reply(rt, first, True)
        assert (prompts(run), world.done) == (["Refund 5000 cents?"], [])
        assert question(run).id != question(first).id
        finish(rt, reply(rt, run, True))
    assert world.done == ["refund 5000"]


def test_a_denial_is_never_turned_into_an_approval_by_a_new_prompt(rt, world):
    run = rt.run(pricing(world, prices := [5]), {})
    prices[0] = 6
    assert (reply(rt, run, False).status, world.done) == ("waiting", [])
