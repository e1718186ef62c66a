"""A timer of asyncio that expired near a call expires at the same place on a replay, though it cancelled no call."""

import asyncio

import pytest

from tests.support import chain, failure

from .kit import AT_ONCE, finish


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
