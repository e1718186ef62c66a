"""A checkout that reserves, charges and ships, and takes all of it back if shipping fails or the order is cancelled.

    python examples/checkout.py

The shop's systems are a list here, which the steps get from `ctx.deps`.
"""

from perdure import Context, Retry, Runtime, step, workflow


class NoCarrier(Exception):
    """Nothing was shipped."""


def release(shop: list[str], order: str) -> None:
    shop.append(f"released the goods of {order}")


def refund(shop: list[str], result: str) -> None:
    shop.append(f"refunded {result}")


@step(undo=release)
async def reserve(shop: list[str], order: str) -> None:
    shop.append(f"reserved the goods of {order}")


@step(undo=refund)
async def charge(shop: list[str], order: str, cents: int) -> str:
    shop.append(f"charged {cents} cents for {order}")
    return f"the payment for {order}"


@step(retry=Retry(attempts=2, delay=0, on=NoCarrier))
async def ship(shop: list[str], order: str, to: str) -> None:
    if to == "the Moon":
        raise NoCarrier(f"Nobody delivers to {to}.")
    shop.append(f"shipped {order} to {to}")


@workflow(on_failure="undo")
async def checkout(order: str, cents: int, to: str, ctx: Context) -> str:
    await reserve(ctx.deps, order)
    receipt = await charge(ctx.deps, order, cents)
    await ctx.wait_for("packed")
    await ship(ctx.deps, order, to)
    return receipt


if __name__ == "__main__":
    shop: list[str] = []
    with Runtime(".perdure/checkout", [checkout], deps=shop) as rt:
        rt.recover()
        for order, to, is_packed in (("A1", "Leeds", True), ("B2", "the Moon", True), ("C3", "Lyon", False)):
            run = rt.submit(checkout, {"order": order, "cents": 500, "to": to})
            if is_packed:
                rt.signal(run.thread, "packed")
            rt.work(until_idle=True)
            run = rt.get(run.id) if is_packed else rt.cancel(run.id, undo=True)
            print(f"{order} {run.status}, undone: {run.undone}", *shop, sep="\n  ")
            shop.clear()
