"""`timeout=` on questions, and asyncio's timeouts around `ctx` calls."""

import asyncio
import threading
from typing import Annotated

import pytest
from pydantic import AfterValidator

from perdure import (
    Agent,
    AlreadyAnswered,
    AsyncRuntime,
    InvalidInput,
    Outcome,
    OutcomeUnknown,
    tool,
)
from perdure.testing import ScriptedModel, call
from tests.support import chain, eventually

from .kit import AT_ONCE, DAY, HOUR, finish, prompts, question, reply


def in_(clock, seconds):
    return pytest.approx(clock() + seconds, abs=0.001)


def escalating(kind="ask"):
    def node(state, ctx):
        try:
            lead = ctx.ask("Lead?", bool, timeout=DAY) if kind == "ask" else ctx.approve("refund", {}, timeout=DAY)
        except TimeoutError:
            return {"log": ["expired", ctx.ask("Manager?")]}
        return {"log": [bool(lead), ctx.ask("Close?")]}

    return chain(node)


@pytest.mark.parametrize("kind", ["ask", "approve"])
def test_a_question_expires_with_no_worker_and_the_node_then_gets_timeout_error(boot, clock, kind):
    with boot() as rt:
        lead = question(run := rt.run(escalating(kind), {}))
    assert lead.expires_at.timestamp() == in_(clock, DAY)
    assert (lead.expires_at.utcoffset().total_seconds(), run.wake_at) == (0, lead.expires_at)
    with boot() as web:
        clock.advance(DAY - 1)
        assert [open.expires_at for open in web.questions()] == [lead.expires_at]
        clock.advance(2)
        assert web.questions() == web.get(run.id).questions == []
        with pytest.raises(AlreadyAnswered) as late:
            web.answer(lead.id, True)
        assert late.value.expired is True
    with boot(escalating(kind)) as worker:
        worker.work(until_idle=True)
        assert question(run := worker.get(run.id), "Manager?").expires_at is None
        with pytest.raises(AlreadyAnswered) as late:
            worker.answer(lead.id, True)
        assert late.value.expired is True
        assert finish(worker, run).state.log == ["expired", "ok"]


@pytest.mark.parametrize("kind", ["ask", "approve"])
def test_an_answer_in_time_counts_however_late_the_run_wakes(boot, clock, kind):
    with boot() as rt:
        run = rt.run(escalating(kind), {})
    clock.advance(DAY - 1)
    with boot() as web:
        reply(web, run, True)
    clock.advance(7 * DAY)
    with boot(escalating(kind)) as rt:
        with pytest.raises(AlreadyAnswered) as second:
            reply(rt, run, False)
        assert second.value.expired is False
        [run] = rt.recover()
        assert (run.wake_at, finish(rt, run).state.log) == (None, [True, "ok"])


def test_the_deadline_outlasts_replays_and_retries(rt, clock):
    outages = [OSError()]

    async def node(state, ctx):
        async def beside():
            await ctx.wait_for("poke")
            if outages:
                raise outages.pop()

        await asyncio.gather(ctx.ask("Lead?", timeout=DAY), beside())

    first = question(rt.run(chain(node, retry=AT_ONCE), {}, thread="t"))
    clock.advance(HOUR)
    again = question(rt.signal("t", "poke"))
    assert (again.id, again.expires_at, outages) == (first.id, first.expires_at, [])


def test_the_deadline_outlasts_a_rejected_answer(rt, clock):
    def even(number):
        assert number % 2 == 0, "it must be even"
        return number

    def node(state, ctx):
        ctx.ask("How many?", Annotated[int, AfterValidator(even)], timeout=DAY)

    first = question(rt.run(chain(node), {}))
    clock.advance(HOUR)
    with pytest.raises(InvalidInput):
        rt.answer(first.id, 3)
    assert rt.question(first.id).expires_at == first.expires_at
    clock.advance(DAY - HOUR + 1)
    [run] = rt.recover()
    assert (run.status, run.error.partition(":")[0], rt.questions()) == ("failed", "TimeoutError", [])


def test_a_childs_question_expires(rt, clock):
    def parent(state, ctx):
        return {"log": ctx.run(escalating(), {}).state.log}

    run = rt.run(chain(parent, name="parent"), {})
    assert run.wake_at == question(run).expires_at
    clock.advance(DAY + 1)
    rt.work(until_idle=True)
    assert finish(rt, rt.get(run.id)).state.log == ["expired", "ok"]


def test_an_unknown_outcome_never_expires(rt, clock):
    def pay() -> str:
        raise OutcomeUnknown("no reply")

    run = rt.run(chain(lambda state, ctx: {"value": ctx.step("pay", pay, timeout=HOUR)}), {})
    clock.advance(400 * DAY)
    assert (question(run).expires_at, rt.recover()) == (None, [])
    assert reply(rt, run, Outcome.done("found")).state.value == "found"


def refunding(world):
    @tool(approval=True, approval_timeout=HOUR)
    def refund(total: int) -> str:
        """Pay money back."""
        return world.do("refund", total)

    return refund


@pytest.mark.parametrize("answered", [True, False], ids=["approved", "expired"])
def test_an_agents_approval_that_expires_is_a_denial_that_the_model_is_told_of(rt, clock, world, answered):
    refund = refunding(world)
    model = ScriptedModel(lambda sent: "Done." if sent.messages[-1].role == "tool" else call(refund, total=5))
    run = rt.run(Agent("desk", model, tools=[refund]), "Refund me")
    assert question(run).expires_at.timestamp() == in_(clock, HOUR)
    if answered:
        reply(rt, run, True)
    clock.advance(HOUR + 1)
    rt.recover()
    told = model.requests[-1].messages[-1].content
    assert (rt.get(run.id).output, world.done) == ("Done.", ["refund 5"] * answered)
    assert told == "refund 5" if answered else "denied" in told.lower()


def test_a_tool_nodes_approval_that_expires_takes_the_denied_path(rt, clock, world):
    rt.run(chain(refunding(world).as_node(denied=lambda denial: {"value": "denied"})), {"total": 5})
    clock.advance(HOUR + 1)
    [run] = rt.recover()
    assert (run.status, run.state.value, world.done) == ("completed", "denied", [])


async def with_wait_for(call, seconds):
    return await asyncio.wait_for(call, seconds)


async def with_timeout(call, seconds):
    async with asyncio.timeout(seconds):
        return await call


around = pytest.mark.parametrize("within", [with_wait_for, with_timeout])


@around
def test_a_step_that_was_given_up_on_is_given_up_on_again_without_the_wait(boot, world, within):
    patience, gave_up = [0.05], threading.Event()

    async def courier() -> str:
        while not gave_up.is_set():
            await asyncio.sleep(0.005)
        return world.do("courier")

    async def node(state, ctx):
        try:
            by = await within(ctx.step("courier", courier), patience[0])
        except TimeoutError:
            gave_up.set()
            by = await ctx.step("post", world.do, "post")
        return {"log": [by, await ctx.ask("Tell them?")]}

    with boot() as rt:
        run = rt.run(chain(node), {})
    patience[0] = HOUR
    with boot(chain(node)) as rt:
        assert rt.answer(question(run).id, "ok", wait=8).state.log == ["post", "ok"]
    assert sorted(world.done) == ["courier", "post"]


@around
def test_a_step_that_was_in_time_is_in_time_on_replay(rt, world, within):
    async def node(state, ctx):
        return {"log": [await within(ctx.step("courier", world.do, "courier"), HOUR), await ctx.ask("Tell them?")]}

    assert (finish(rt, rt.run(chain(node), {})).state.log, world.done) == (["courier", "ok"], ["courier"])


WAITS = {
    "ask": lambda ctx: ctx.ask("Lead?"),
    "approve": lambda ctx: ctx.approve("refund", {}),
    "signal": lambda ctx: ctx.wait_for("paid"),
    "sleep": lambda ctx: ctx.sleep(7 * DAY),
    "child": lambda ctx: ctx.run(chain(lambda state, ctx: {"value": ctx.ask("Lead?")}, name="child"), {}),
}


def impatient(within, wait, seconds):
    async def node(state, ctx):
        try:
            await within(WAITS[wait](ctx), seconds)
        except TimeoutError:
            return {"log": ["gave up", await ctx.ask("Manager?")]}

    return chain(node, name=f"{wait} {within.__name__}")


@around
@pytest.mark.parametrize("wait", WAITS)
def test_a_short_timeout_around_a_wait_fires_and_replays(rt, within, wait):
    run = rt.run(impatient(within, wait, 0.1), {})
    assert wait == "child" or (prompts(run), run.wake_at) == (["Manager?"], None)  # a child goes on until the node ends
    run = reply(rt, run, to="Manager?")
    assert (run.status, run.state.log, rt.questions()) == ("completed", ["gave up", "ok"], [])


def test_a_long_timeout_around_a_wait_is_refused(rt):
    """They run at once, since each is given two seconds before it is refused."""
    graphs = [impatient(within, wait, DAY) for wait in WAITS for within in (with_wait_for, with_timeout)]
    for graph in graphs:
        rt.submit(graph, {})
    rt.work(until_idle=True)
    errors = {run.graph: run.error or "" for run in rt.runs(children=False)}
    refused = {name for name, error in errors.items() if error.startswith("GraphError") and "timeout=" in error}
    assert refused == {graph.name for graph in graphs}


def test_a_timeout_that_has_ended_or_is_the_nodes_own_does_not_stand_in_a_waits_way(rt):
    async def node(state, ctx):
        async with asyncio.timeout(DAY):
            await ctx.now()
        return {"value": await ctx.ask("Lead?")}

    assert finish(rt, rt.run(chain(node, timeout=HOUR), {})).state.value == "ok"


def test_a_hosts_timeout_around_the_run_is_not_taken_for_the_nodes(workspace):
    async def node(state, ctx):
        return {"value": await ctx.ask("Lead?")}

    async def main():
        async with AsyncRuntime(workspace) as rt, asyncio.timeout(HOUR):
            run = await asyncio.wait_for(rt.run(chain(node), {}), HOUR)
            return await rt.answer(question(run).id, "yes")

    assert asyncio.run(main()).state.value == "yes"


@pytest.mark.parametrize("idempotent", [False, True], ids=["recovered", "idempotent"])
def test_a_step_is_not_repeated_while_a_thread_that_it_started_runs(rt, world, idempotent):
    release = threading.Event()

    def send():
        world.do("begin")
        release.wait(30)
        world.do("end")

    async def pay() -> None:
        if not world.done:
            threading.Timer(0.4, release.set).start()
        await asyncio.to_thread(send)

    def recover(key):
        return Outcome.done(None) if "end" in world.done else Outcome.retry()

    async def node(state, ctx):
        options = {"idempotent": True} if idempotent else {"recover": recover}
        await ctx.step("pay", pay, timeout=None if release.is_set() else 0.1, **options)

    rt.run(chain(node, retry=AT_ONCE), {})
    eventually(lambda: "end" in world.done)
    assert world.done[:2] == ["begin", "end"] and (idempotent or len(world.done) == 2)
