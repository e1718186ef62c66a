"""The app that the browser tests serve beside the shop: forms with much in them, and runs that fail."""

import asyncio
import os
from datetime import date
from typing import Annotated, Any

from pydantic import BaseModel, Field

from perdure import START, Agent, Delta, Graph, Message, ModelReply, Send, TokenUsage, add, append, tool
from perdure.testing import ScriptedModel, call
from perdure.toolsets import Plan
from tests.harness.server import shop
from tests.harness.server.shop import Address, line

SECRET = "sk-live-of-the-bank"


class Guest(BaseModel):
    name: str
    age: int = Field(30, ge=0)


class Stay(BaseModel):
    city: str
    arrival: date
    nights: int = Field(2, le=14)
    billing: Address | None = None
    pickup: Address = Address(street="Station Road", floor=1)
    guests: list[Guest] = []


class Payment(BaseModel):
    amount: float
    payees: list[Guest]


async def pay_out(state, ctx):
    arguments = {"amount": 89.5, "payees": [{"name": "Ada", "age": 36}, {"name": "Bo", "age": 7}]}
    return {"notes": [(await ctx.approve("pay", arguments, schema=Payment.model_json_schema())).arguments]}


async def book(state, ctx):
    return {"notes": [(await ctx.ask("Which stay?", Stay)).model_dump(mode="json")]}


class Books(BaseModel):
    invoices: list[dict[str, Any]] = []
    total: Annotated[int, add] = 0
    log: Annotated[list[str], append] = []


async def post(invoice, ctx):
    def rate(currency, key):
        return 2

    def convert(invoice, times):
        return invoice["cents"] * times

    times = await ctx.step("rate", rate, "EUR", ctx.deps["key"], idempotent=True)
    return {"total": await ctx.step("convert", convert, invoice, times, idempotent=True)}


books = Graph("books", Books)
books.add_node("post", post)
books.add_conditional_edges(START, lambda state: [Send("post", each) for each in state.invoices], ["post"])


async def delegate(state, ctx):
    return {"notes": (await ctx.run(shop.division, {"cents": state.cents})).state.notes}


async def shrug(state, ctx):
    try:
        await ctx.run(shop.division, {})
    except Exception:
        return {"notes": ["went on"]}


async def hand_over(state, ctx):
    await ctx.start(shop.listener, {})


@tool(approval=True)
def refund(cents: int) -> str:
    """Pay money back."""
    return "Refunded"


helper = Agent(
    "helper", ScriptedModel([call(refund, cents=900), "It waits for approval.", "It is paid."]), tools=[refund]
)

PIXEL = "data:image/png;base64,"
PIXEL += "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
BEGINNING, ENDING = f"First {shop.MARKUP} ", "and at last the end."


async def slowly(request):
    """Stops halfway until the file that the first message names exists."""
    request.on_delta(Delta(BEGINNING))
    while not os.path.exists(request.messages[0].content):
        await asyncio.sleep(0.01)
    request.on_delta(Delta(ENDING))
    return ModelReply(Message(role="assistant", content=BEGINNING + ENDING), TokenUsage())


steps = [{"text": "Read", "status": "done"}, {"text": shop.MARKUP, "status": "doing"}]
writer = Agent("writer", ScriptedModel([call("update_plan", goal="A report", steps=steps), slowly]), tools=[Plan()])
scout = Agent("scout", ScriptedModel(["Found it."], name="unpriced", price=None))
chief = Agent(
    "chief",
    ScriptedModel([call("scout", task="Look around."), "Done."], price=1000),
    f"Lead {shop.MARKUP}",
    tools=[scout],
)

trip = Graph("trip", Stay)
trip.add_node("note", lambda state: None)
trip.add_edge(START, "note")

graphs = [*shop.graphs, line("payout", pay_out), line("booking", book), books, trip]
graphs += [line("parent", delegate), line("forgiving", shrug), line("starter", hand_over), helper, writer, chief]
remote = line("remote", book)  # whose code only the worker has
deps = {"key": SECRET}
