"""The app that the server's tests serve. Whatever must stay text has markup in it."""

import asyncio
import os
from typing import Annotated, Any

from pydantic import BaseModel, field_validator

from perdure import START, Agent, Graph, append, tool
from perdure.testing import ScriptedModel, call

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
TOOL = "<b>pay</b>"


class Order(BaseModel):
    item: str = ""
    cents: int = 0
    gate: str = ""
    notes: Annotated[list[Any], append] = []


class Address(BaseModel):
    street: str
    floor: int = 0

    @field_validator("street")
    @classmethod
    def _is_served(cls, street):
        if street == "Nowhere":
            raise ValueError("we do not deliver there")
        return street


@tool
def look_up(item: str) -> str:
    """Look an item up."""
    return f"In stock {MARKUP}"


replies = [[f"Looking {MARKUP}", call(look_up, item=MARKUP), call("<i>unknown</i>")], "One zeppelin is in stock."]
clerk = Agent("clerk", ScriptedModel(replies, price=1000), tools=[look_up])


async def gated(state):
    """Stays until the file that the state names exists."""
    while state.gate and not os.path.exists(state.gate):
        await asyncio.sleep(0.01)


async def consult(state, ctx):
    return {"notes": [(await ctx.run(clerk, f"Do we have {state.item}?")).output]}


async def pay(state, ctx):
    verdict = await ctx.approve(TOOL, {"item": state.item, "cents": state.cents})
    return {"notes": [verdict.arguments if verdict else f"denied: {verdict.reason}"]}


async def deliver(state, ctx):
    return {"notes": [(await ctx.ask("Where to?", Address)).model_dump()]}


async def listen(state, ctx):
    return {"notes": [await ctx.wait_for("paid")]}


_charged = set()


async def charge(state, ctx):
    async def card() -> str:
        if ctx.run_id not in _charged:
            _charged.add(ctx.run_id)
            await asyncio.sleep(60)
        return "second try"

    try:
        return {"notes": [await ctx.step("card", card)]}
    except Exception as error:
        return {"notes": [str(error)]}


def divide(state):
    return {"notes": [100 // state.cents]}


def line(name, *nodes, **options):
    graph, last = Graph(name, Order), START
    for node in nodes:
        graph.add_node(node.__name__, node, **options)
        graph.add_edge(last, last := node.__name__)
    return graph


order = line("order", gated, consult, pay)
approval = line("approval", pay, gated)
delivery = line("delivery", deliver)
listener = line("listener", listen, gated)
billing = line("billing", charge, timeout=0.2)
division = line("division", divide, gated)
graphs = [order, approval, delivery, listener, billing, division]
