"""Outcomes reach a node in the order in which they came, and a wait that it gave up stays given up."""

import asyncio
import gc
import logging

import pytest

from perdure import AlreadyAnswered, AsyncRuntime
from tests.support import chain

from .kit import AT_ONCE, DAY, HOUR, finish, first_of, prompts, question, reply


def racing(world, calls):
    """Acts on the first of `calls(ctx)`, and then waits, so that the race is replayed."""

    async def node(state, ctx):
        winner, value = await first_of(**calls(ctx))
        await ctx.step(winner, world.do, winner, value)
        await ctx.ask("Close?")
        return {"value": winner}

    return node


def two_signals(ctx):
    return {"paid": ctx.wait_for("paid"), "cancelled": ctx.wait_for("cancelled")}


async def leftovers(state, ctx):
    log = []
    try:
        while True:
            log.append(await ctx.wait_for("paid", timeout=0))
    except TimeoutError:
        return {"log": log}


def staged(world, order):
    """A step's function whose calls end in `order`, once all have begun."""
    begun = set()

    async def quote(name: str) -> str:
        begun.add(name)
        while len(begun) < len(order) or len(world.done) < order.index(name):
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.02)
        return world.do(name)

    return quote


@pytest.mark.parametrize("kind", ["step", "idempotent step", "child"])
def test_as_completed_gives_the_same_order_on_every_replay(boot, world, kind):
    quote, tries = staged(world, "cab"), []

    async def quoting(state, ctx):
        return {"value": await ctx.step("quote", quote, state.value)}

    async def node(state, ctx):
        async def one(name):
            if kind == "child":
                return (await ctx.run(child, {"value": name})).state.value
            return await ctx.step("quote", quote, name, idempotent=kind != "step")

        tries.append([await call for call in asyncio.as_completed([asyncio.create_task(one(name)) for name in "abc"])])
        await ctx.ask("One?")
        await ctx.ask("Two?")

    child = chain(quoting, name="child")
    with boot() as rt:
        run = reply(rt, rt.run(chain(node), {}))
    with boot(chain(node)) as rt:
        finish(rt, run)
    assert tries == [tries[0]] * 3 and world.done == ["c", "a", "b"]


def test_the_order_outlasts_a_retry_and_an_update(rt, world):
    quote, tries = staged(world, "cab"), []

    async def node(state, ctx):
        calls = [asyncio.create_task(ctx.step("quote", quote, name)) for name in "abc"]
        tries.append([await call for call in asyncio.as_completed(calls)])
        if len(tries) == 1:
            raise OSError
        await ctx.ask("Go on?")

    run = rt.run(chain(node, retry=AT_ONCE), {})
    finish(rt, rt.resume(run.id, update={"value": 1}))
    assert len(tries) >= 3 and tries == [tries[0]] * len(tries)


def test_the_step_that_failed_a_task_group_first_fails_it_on_replay(rt, world):
    async def slow() -> None:
        await asyncio.sleep(0.15)
        raise KeyError("slow")

    async def quick() -> None:
        raise ValueError("quick")

    async def node(state, ctx):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.step("slow", slow))
                group.create_task(ctx.step("quick", quick))
        except ExceptionGroup as errors:
            tries.append([type(error) for error in errors.exceptions])
        await ctx.ask("Go on?")

    tries = []
    finish(rt, rt.run(chain(node), {}))
    assert tries == [tries[0]] * 2 and tries[0][0] is ValueError


@pytest.mark.parametrize("sent", [("paid", "cancelled"), ("cancelled", "paid")], ids=" then ".join)
@pytest.mark.parametrize("when", ["to the running code", "while no process has the run", "before the run"])
def test_the_first_of_two_signals_wins(boot, world, sent, when):
    graph = chain(racing(world, two_signals))
    if when != "before the run":
        with boot() as rt:
            rt.run(graph, {}, thread="t")
    with boot(*[graph][: when == "to the running code"]) as rt:
        for name in sent:
            rt.signal("t", name, 1)
    with boot(graph) as rt:
        if when == "before the run":
            rt.submit(graph, {}, thread="t")
        rt.work(until_idle=True)
        winner = finish(rt, rt.runs()[0]).state.value
    assert world.done == [f"{winner} 1"]
    # Signals that were kept are there for both waits from the start, so either may win, but only once.
    assert winner == sent[0] or when == "before the run"


@pytest.mark.parametrize("first", ["lead", "deputy"])
def test_the_first_of_two_answers_that_came_while_no_process_had_the_run_wins(boot, world, first):
    graph = chain(racing(world, lambda ctx: {"lead": ctx.ask("lead?"), "deputy": ctx.ask("deputy?")}))
    with boot() as rt:
        run = rt.run(graph, {})
    with boot() as rt:
        for who in sorted(["lead", "deputy"], key=lambda who: who != first):
            reply(rt, run, "yes", to=who)
    with boot(graph) as rt:
        [run] = rt.recover()
        assert (finish(rt, run).state.value, world.done) == (first, [f"{first} yes"])


@pytest.mark.parametrize("rival", ["answer", "signal"])
@pytest.mark.parametrize(("after", "done"), [(HOUR, "rival yes"), (2 * DAY, "timer None")], ids=["in time", "late"])
def test_a_timer_and_what_came_while_no_process_had_the_run(boot, clock, world, rival, after, done):
    def calls(ctx):
        return {"rival": ctx.ask("Lead?") if rival == "answer" else ctx.wait_for("go"), "timer": ctx.sleep(DAY)}

    with boot() as rt:
        run = rt.run(graph := chain(racing(world, calls)), {}, thread="t")
    clock.advance(after)
    with boot() as rt:
        reply(rt, run, "yes") if rival == "answer" else rt.signal("t", "go", "yes")
    clock.advance(7 * DAY)
    with boot(graph) as rt:
        [run] = rt.recover()
        finish(rt, run)
    assert world.done == [done]


def test_of_two_timers_that_are_both_due_the_earlier_wins(rt, clock, world):
    run = rt.run(chain(racing(world, lambda ctx: {"long": ctx.sleep(DAY), "short": ctx.sleep(HOUR)})), {})
    clock.advance(2 * DAY)
    [run] = rt.recover()
    assert (run.wake_at, finish(rt, run).state.value, world.done) == (None, "short", ["short None"])


@pytest.mark.parametrize("kind", ["ask", "approve"])
def test_a_cancelled_question_leaves_the_inbox_and_takes_no_answer(boot, world, kind):
    def calls(ctx):
        return {
            "lead": ctx.ask("Lead?", bool) if kind == "ask" else ctx.approve("refund", {}),
            "go": ctx.wait_for("go"),
        }

    with boot() as rt:
        lead = question(rt.run(graph := chain(racing(world, calls)), {}, thread="t"))
        run = rt.signal("t", "go", "now")
        assert prompts(run) == [open.prompt for open in rt.questions()] == ["Close?"]
    with boot(graph) as rt:
        with pytest.raises(AlreadyAnswered) as late:
            rt.answer(lead.id, True)
        assert not late.value.expired
        assert (finish(rt, run).state.value, world.done, rt.questions()) == ("go", ["go now"], [])


def test_a_question_that_was_cancelled_may_be_put_again(rt, clock):
    async def node(state, ctx):
        reminders = 0
        while (first := await first_of(answer=ctx.ask("Sign?"), timer=ctx.sleep(DAY)))[0] == "timer":
            reminders += 1
        await ctx.ask("Close?")
        return {"log": [reminders, first[1]]}

    ids = [question(rt.run(chain(node), {})).id]
    for _ in range(2):
        clock.advance(DAY + 1)
        [run] = rt.recover()
        ids.append(question(run).id)
    assert len(set(ids)) == 3
    assert finish(rt, reply(rt, run, "signed")).state.log == [2, "signed"]


def test_a_cancelled_wait_takes_no_signal(rt, world):
    rt.run(chain(racing(world, two_signals), leftovers), {}, thread="t")
    run = rt.signal("t", "cancelled", 0)
    assert rt.signal("t", "paid", 1) is None
    assert (finish(rt, run).state.log, world.done) == ([1], ["cancelled 0"])


def test_a_signal_that_a_cancelled_wait_had_been_handed_is_kept_ahead_of_later_ones(boot, world):
    with boot() as rt:
        rt.run(graph := chain(racing(world, two_signals), leftovers), {}, thread="t")
    with boot() as rt:
        for name, value in [("cancelled", 0), ("paid", 1), ("paid", 2)]:
            rt.signal("t", name, value)
    with boot(graph) as rt:
        [run] = rt.recover()
        rt.signal("t", "paid", 3)
        assert (finish(rt, run).state.log, world.done, rt.verify()) == ([1, 2, 3], ["cancelled 0"], [])


def test_a_loop_of_races_loses_no_signal_and_takes_none_twice(boot):
    async def node(state, ctx):
        log = []
        while (first := await first_of(item=ctx.wait_for("item"), stop=ctx.wait_for("stop")))[0] == "item":
            log.append(first[1])
        await ctx.ask("Close?")
        return {"log": log}

    with boot() as rt:
        rt.run(chain(node), {}, thread="t")
        for number in range(4):
            rt.signal("t", "item", number)
    with boot(chain(node)) as rt:
        assert finish(rt, rt.signal("t", "stop")).state.log == [0, 1, 2, 3]


def test_a_race_in_a_child_stays_decided(rt, world):
    child = chain(racing(world, two_signals), name="child")

    async def parent(state, ctx):
        return {"value": (await ctx.run(child, {})).state.value}

    rt.run(chain(parent, leftovers), {}, thread="t")
    run = rt.signal("t", "cancelled", 0)
    assert rt.signal("t", "paid", 1) is None
    state = finish(rt, run).state
    assert (state.value, state.log, world.done) == ("cancelled", [1], ["cancelled 0"])


def test_the_child_that_ended_first_still_wins(rt, world):
    child = chain(lambda state, ctx: {"log": [ctx.ask(f"{state.value}?")]}, name="child")

    async def bid(ctx, name):
        return (await ctx.run(child, {"value": name})).state.log[0]

    run = rt.run(chain(racing(world, lambda ctx: {name: bid(ctx, name) for name in ("ann", "bob")})), {})
    run = reply(rt, run, "yes", to="bob")
    run = reply(rt, run, to="Close?")
    assert (run.status, run.state.value, world.done, rt.questions()) == ("completed", "bob", ["bob yes"], [])
    assert sorted(child.status for child in rt.runs(graph="child")) == ["cancelled", "completed"]


def test_cancelling_a_run_in_a_race_withdraws_all_of_it(rt, world):
    def calls(ctx):
        return {"lead": ctx.ask("Lead?"), "paid": ctx.wait_for("paid"), "timer": ctx.sleep(DAY)}

    run = rt.run(graph := chain(racing(world, calls)), {}, thread="t")
    assert (rt.cancel(run.id).status, rt.questions(), rt.signal("t", "paid", 1)) == ("cancelled", [], None)
    assert (prompts(rt.run(graph, {}, thread="t")), world.done) == (["Close?"], ["paid 1"])


def test_a_race_that_waits_logs_nothing_and_withdraws_nothing(rt, world, caplog):
    def calls(ctx):
        return {"lead": ctx.ask("Lead?"), "paid": ctx.wait_for("paid"), "timer": ctx.sleep(DAY)}

    with caplog.at_level(logging.WARNING):
        run = rt.run(chain(racing(world, calls)), {})
        assert prompts(run) == ["Lead?"]
        finish(rt, run)
        gc.collect()  # asyncio reports a task's unread exception when the task is collected
    assert (caplog.messages, world.done) == ([], ["lead ok"])


def test_waits_that_are_cancelled_only_because_the_node_unwinds_stay_open(rt):
    async def node(state, ctx):
        tasks = [asyncio.ensure_future(call) for call in (ctx.ask("Lead?"), ctx.wait_for("paid"))]
        try:
            return {"log": await asyncio.gather(*tasks)}
        finally:
            for task in tasks:
                task.cancel()

    lead = question(rt.run(chain(node), {}, thread="t"))
    assert question(rt.signal("t", "paid", 1)).id == lead.id
    assert rt.answer(lead.id, "yes").state.log == ["yes", 1]


def test_a_race_on_a_host_loop_with_its_own_task_factory(workspace, world):
    async def main():
        asyncio.get_running_loop().set_task_factory(lambda loop, it, **options: asyncio.Task(it, loop=loop, **options))
        async with AsyncRuntime(workspace) as rt:
            await rt.run(chain(racing(world, two_signals), leftovers), {}, thread="t")
            run = await rt.signal("t", "cancelled", 0)
            assert await rt.signal("t", "paid", 1) is None
            return (await rt.answer(question(run).id, "ok")).state

    state = asyncio.run(main())
    assert (state.value, state.log, world.done) == ("cancelled", [1], ["cancelled 0"])


def test_a_race_stays_decided_after_a_kill(app):
    shop = app("""
        async def order(state, ctx):
            waits = {name: asyncio.create_task(ctx.wait_for(name)) for name in ("paid", "cancelled")}
            done, rest = await asyncio.wait(waits.values(), return_when=asyncio.FIRST_COMPLETED)
            for wait in rest:
                wait.cancel()
            action = "ship" if waits["paid"] in done else "release"
            await ctx.step(action, effect, action)
            die_once()
            return {"log": [action, await ctx.wait_for("paid")]}

        graph = one_node(order)
    """)
    shop.killed("[rt.run(graph, {}, thread='t'), rt.signal('t', 'cancelled')]")
    assert shop("[rt.signal('t', 'paid', 1), rt.recover(), rt.runs()[0].state.log][-1]") == ["release", 1]
    assert shop.effects == ["release"]


def test_a_new_call_waits_with_the_run_if_a_record_like_it_is_behind_a_lock_whose_holder_waits(rt, world, monkeypatch):
    monkeypatch.setattr("perdure_graph.calls.pacing.DEADLINE_SECONDS", 0.2)
    monkeypatch.setattr("perdure_graph.calls.pacing.PATIENCE_SECONDS", 0.2)

    async def node(state, ctx):
        lock, is_replay = asyncio.Lock(), bool(world.done)

        async def pay_ann(lock):
            for _ in range(3 * is_replay):
                await asyncio.sleep(0)
            async with lock:
                await ctx.step("pay", world.do, "ann")

        async def hold(lock):
            async with lock:
                await ctx.ask("Let go?", str)

        async def pay_bob():
            await ctx.ask("Pay bob?", str)
            await ctx.step("pay", world.do, "bob")

        await asyncio.gather(pay_ann(lock), hold(lock), pay_bob())

    run = reply(rt, rt.run(chain(node), {}), to="bob")
    assert (reply(rt, run, to="Let go").status, world.done) == ("completed", ["ann", "bob"])
