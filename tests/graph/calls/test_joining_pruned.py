"""A prune never turns the result of a background child into None for a node."""

from perdure import Context, workflow
from tests.support import failure


@workflow
async def pay(order: str) -> str:
    return f"paid {order}"


@workflow
async def start(ctx: Context) -> str:
    return await ctx.start(pay, {"order": "A1"}, thread="ann")


@workflow
async def join_later(ctx: Context, child: str | None = None) -> str:
    child = child or await ctx.start(pay, {"order": "A1"}, thread="ann")
    await ctx.ask("Go on?", bool)
    return (await ctx.join(child)).output


def prune_after_another_run(rt):
    rt.wait(rt.runs(thread="ann")[0].id)
    rt.run(pay, {"order": "A2"}, thread="ann")
    rt.prune(keep_last=1)


def test_its_starter_still_gets_it(rt):
    run = rt.run(join_later, {})
    prune_after_another_run(rt)
    assert rt.answer(run.questions[0].id, True).output == "paid A1"


def test_a_run_that_comes_for_it_after_its_starter_has_ended_is_told_that_it_is_gone(rt):
    run = rt.run(join_later, {"child": rt.run(start, {}).output})
    prune_after_another_run(rt)
    assert "has been pruned" in failure(rt.answer, run.questions[0].id, True).run.error
