"""Workflows that undo in each of the ways there are, for the tests of all that shows a run."""

import asyncio

from perdure import Retry, step, workflow


def release(order: str) -> None: ...


def refund(order: str) -> None:
    if order == "stuck":
        raise ConnectionError("The bank is down.")


@step(undo=release)
async def reserve(order: str) -> None:
    await asyncio.sleep(0.01)


@step(undo=refund)
async def charge(order: str, cents: int) -> str:
    await asyncio.sleep(0.02)
    return f"receipt for {cents}"


@step(idempotent=True)
async def ship(address: str) -> None:
    if not address:
        raise LookupError("There is no such address.")


@workflow(on_failure="undo")
async def checkout(ctx, order: str, cents: int = 500, notes: list[str] = []) -> str:  # noqa: B006
    await reserve(order)
    receipt = await charge(order, cents)
    await ship(await ctx.ask("Where to?"))
    return receipt


@workflow
async def careless(order: str) -> None:
    await charge(order, 1)
    await ship("")


@workflow
async def basket(ctx) -> None:
    await reserve("basket")
    await ctx.run(checkout, {"order": "A1"})


@workflow
async def sleeper(ctx, order: str) -> None:
    await charge(order, 1)
    await asyncio.gather(ctx.wait_for("packed"), ctx.sleep(3600))


@workflow(retry=Retry(2, on=LookupError, delay=0))
async def regret(ctx, order: str, fail: bool = False) -> str:
    await charge(order, 1)
    await ctx.undo()
    if fail:
        raise LookupError("Not this time.")
    return "regretted"


@workflow
async def rounds(ctx, left: int) -> str:
    await reserve("round")
    if left:
        await ctx.continue_as_new({"left": left - 1})
    return await ctx.ask("Enough?")


graphs = [checkout, careless, basket, sleeper, regret, rounds]
