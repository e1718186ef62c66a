"""A timer of asyncio that expired near a call expires at the same place on a replay, though it cancelled no call."""

import asyncio
from contextlib import suppress

import pytest

from tests.support import chain, failure

from .kit import AT_ONCE, finish, mismatch


async def by_wait(task):
    return not (await asyncio.wait([task], timeout=0.02))[0]


async def by_shield(task):
    try:
        await asyncio.wait_for(asyncio.shield(task), 0.02)
    except TimeoutError:
        return True
    return False


async def by_sleep(task):
    done, _ = await asyncio.wait([task, asyncio.create_task(asyncio.sleep(0.02))], return_when=asyncio.FIRST_COMPLETED)
    return task not in done


@pytest.mark.parametrize("is_late", [by_wait, by_shield, by_sleep])
def test_a_step_that_was_late_is_late_on_every_replay(boot, world, is_late):
    tries = []

    async def node(state, ctx):
        noticed = asyncio.Event()

        async def pay():
            await noticed.wait()
            return world.do("pay")

        tries.append(await is_late(task := asyncio.create_task(ctx.step("pay", pay))))
        noticed.set()
        return {"log": [await task, await ctx.ask("Go on?"), await ctx.ask("Sure?")]}

    with boot() as rt:
        run = rt.run(chain(node), {})
    with boot(chain(node)) as rt:
        assert finish(rt, run).state.log == ["pay", "ok", "ok"]
    assert (tries, world.done) == ([True] * 3, ["pay"])


def test_a_loop_that_ran_out_of_time_between_two_calls_goes_no_further(rt, world):
    tries = []

    async def node(state, ctx):
        tries.append(log := [])
        try:
            async with asyncio.timeout(0.2):
                for who in ("ann", "bob"):
                    log.append(await ctx.step("pay", world.do, "pay", who))
                    await asyncio.sleep(3600 if len(tries) == 1 else 0)
        except TimeoutError:
            log.append("out of time")
        await ctx.ask("Go on?")

    finish(rt, rt.run(chain(node), {}))
    assert (tries[0][-1], tries[1], world.done) == ("out of time", tries[0], ["pay ann"])


async def by_timeout(work, seconds):
    async with asyncio.timeout(seconds):
        await work


def running_timeouts(ctx):
    return ctx._attempt.lanes.current().timeouts_around()


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("skips_a_call", [False, True])
@pytest.mark.parametrize("limit", [by_timeout, asyncio.wait_for])
def test_a_round_that_timed_out_does_not_use_up_the_payment_of_the_next(rt, world, limit, beside, skips_a_call):
    rounds, quoted = [], []

    async def order(ctx):
        await ctx.step("quote", world.do, "quote")
        if not quoted:
            quoted.append(skips_a_call and await ctx.now())
            running_timeouts(ctx)[0].expire()
            await asyncio.sleep(3600)
        await ctx.step("pay", world.do, "pay")

    async def with_retries(ctx):
        for number in range(3):
            with suppress(TimeoutError):
                await limit(order(ctx), 3600)
                return rounds.append(number)

    async def node(state, ctx):
        await (asyncio.gather(with_retries(ctx)) if beside else with_retries(ctx))
        await ctx.ask("Go on?")

    finish(rt, rt.run(chain(node), {}))
    assert (rounds, world.done) == ([1, 1], ["quote", "quote", "pay"])


@pytest.mark.parametrize("limit", [by_timeout, asyncio.wait_for])
@pytest.mark.parametrize("slow", ["before", "after"])
def test_a_timeout_that_the_nodes_own_work_ran_into_expires_again_though_that_work_is_quick(rt, world, limit, slow):
    tries = []

    async def order(ctx):
        await asyncio.sleep(3600 * (slow == "before" and not tries))
        await ctx.step("pay", world.do, "pay")
        if not tries:
            running_timeouts(ctx)[0].expire()
            await asyncio.sleep(3600)

    async def node(state, ctx):
        try:
            await limit(order(ctx), 0.01 if slow == "before" and not tries else 3600)
        except TimeoutError:
            tries.append("late")
        await ctx.ask("Go on?")

    finish(rt, rt.run(chain(node), {}))
    assert (tries, world.done) == (["late", "late"], ["pay"] * (slow == "after"))


@pytest.mark.parametrize("hangs", [False, True])
def test_a_replay_that_is_too_slow_for_its_timeout_does_not_retry_a_payment(rt, world, monkeypatch, hangs):
    monkeypatch.setattr("perdure_graph.calls.pacing.DEADLINE_SECONDS", 0.1 if hangs else 60)
    tries = []

    async def node(state, ctx):
        tries.append(is_replay := bool(tries))
        for _ in range(2):
            with suppress(TimeoutError):
                async with asyncio.timeout(0.01 if is_replay else 60):
                    await ctx.step("pay", world.do, "pay")
                    await asyncio.sleep(is_replay * (3600 if hangs else 0.05))
                    break
        await ctx.ask("Go on?")

    run = rt.run(chain(node), {})
    assert mismatch(finish, rt, run) if hangs else finish(rt, run).status == "completed"
    assert world.done == ["pay"]


def test_nor_does_a_replay_whose_own_work_fails(rt, world):
    async def node(state, ctx):
        for _ in range(2):
            with suppress(ConnectionError):
                await ctx.step("pay", world.do, "pay")
                world.flaky("notify")
                break
        await ctx.ask("Go on?")

    run = rt.run(chain(node), {})
    world.outages = 1
    failed = mismatch(finish, rt, run)
    assert "again" in str(failed) and rt.resume(run.id).status == "completed"
    assert world.done.count("pay") == 1


def test_a_timer_that_another_function_sets_on_one_try_alone_does_not_move_an_expiry(rt, world):
    tries = []

    async def connect():
        await asyncio.wait_for(asyncio.sleep(0), 60)

    async def node(state, ctx):
        if tries:
            await connect()
        noticed = asyncio.Event()

        async def pay():
            await noticed.wait()

        task = asyncio.create_task(ctx.step("pay", pay))
        tries.append(not (await asyncio.wait([task], timeout=3600 if tries else 0.02))[0])
        noticed.set()
        await task
        await ctx.ask("Go on?")

    finish(rt, rt.run(chain(node), {}))
    assert tries == [True, True]


@pytest.mark.parametrize("again", ["retry", "resume"])
def test_a_timeout_that_failed_the_node_is_not_replayed(rt, world, again):
    tries = []

    async def node(state, ctx):
        async def pay():
            await asyncio.sleep(0.1)
            return world.do("pay")

        tries.append(task := asyncio.create_task(ctx.step("pay", pay)))
        await asyncio.sleep(0.01)
        return {"log": [await asyncio.wait_for(asyncio.shield(task), 0.01 if len(tries) == 1 else 30)]}

    if again == "retry":
        run = rt.run(chain(node, retry=AT_ONCE), {})
    else:
        run = rt.resume(failure(rt.run, chain(node), {}).run.id)
    assert run.state.log == world.done == ["pay"]


def test_a_timeout_waits_for_a_call_that_may_be_a_repeat(rt, world, monkeypatch):
    monkeypatch.setattr("perdure_graph.calls.pacing.DEADLINE_SECONDS", 0.1)
    tries = []

    async def node(state, ctx):
        tries.append(len(tries))
        idle = asyncio.create_task(asyncio.Event().wait())  # which might yet come for the record
        with suppress(TimeoutError):
            await asyncio.wait_for(ctx.step("pay", world.do, "pay", len(tries)), 0.01 if tries[-1] else 60)
        idle.cancel()
        await ctx.ask("Go on?")

    mismatch(finish, rt, rt.run(chain(node), {}))
    assert world.done == ["pay 1"]


def test_a_call_that_is_cancelled_while_it_may_be_a_repeat_does_not_clear_the_way(rt, world):
    tries = []

    async def node(state, ctx):
        async def pay():
            began.set()
            await ctx.step("pay", world.do, "pay", len(tries))

        tries.append(began := asyncio.Event())
        idle, first = asyncio.create_task(asyncio.Event().wait()), asyncio.create_task(pay())
        await began.wait()
        if len(tries) > 1:
            first.cancel()
        await asyncio.wait([first])
        idle.cancel()
        if first.cancelled():
            await asyncio.create_task(pay())
        await ctx.ask("Go on?")

    mismatch(finish, rt, rt.run(chain(node), {}))
    assert world.done == ["pay 1"]


@pytest.mark.parametrize("fallback", ["pay", "wire"])
def test_a_timeout_that_only_a_replay_meets_repeats_nothing(rt, world, fallback, monkeypatch):
    monkeypatch.setattr("perdure_graph.calls.pacing.DEADLINE_SECONDS", 0.1)
    tries = []

    async def node(state, ctx):
        async def pay(name, is_slow):
            await asyncio.sleep(3600 * is_slow())
            return await ctx.step(name, world.do, "pay")

        tries.append(len(tries))
        try:
            paid = await asyncio.wait_for(pay("pay", lambda: tries[-1]), 0.01 if tries[-1] else 60)
        except TimeoutError:
            paid = await asyncio.wait_for(pay(fallback, lambda: 0), 60)
        return {"log": [paid, await ctx.ask("Go on?")]}

    run = rt.run(chain(node), {})
    if fallback == "pay":
        assert finish(rt, run).state.log == ["pay", "ok"]
    else:
        mismatch(finish, rt, run)
    assert world.done == ["pay"]
