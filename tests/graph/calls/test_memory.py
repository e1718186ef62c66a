"""A long task lets go of what its finished steps and coroutines held."""

import asyncio
import gc
import weakref

from tests.support import chain


class Conversation:
    pass


def test_what_a_step_closed_over_and_what_a_coroutine_was_given_are_freed(rt):
    held = []

    async def turn(ctx, number, conversation):
        held.append(weakref.ref(conversation))
        await ctx.step("reply", lambda: bool(conversation), call_id=str(number))

    async def node(state, ctx):
        for number in range(20):
            await asyncio.create_task(turn(ctx, number, Conversation()))
        gc.collect()
        return {"value": sum(ref() is not None for ref in held)}

    assert rt.run(chain(node), {}).state.value <= 1 < len(held)
