"""The app that the command line's tests run."""

import enum
import os
import signal
import time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from perdure import END, START, Agent, Graph, Send, append
from perdure.testing import ScriptedModel


class State(BaseModel):
    text: str = ""
    log: Annotated[list[Any], append] = []


class Address(BaseModel):
    city: str


class Size(enum.Enum):
    SMALL = "1"
    LARGE = "2"


class Receipt(BaseModel):
    number: int


deps = {"currency": "EUR"}
types = [Receipt]

ASKED = {
    "bool": bool,
    "str": str,
    "int": int,
    "optional": str | None,
    "choice": Literal["yes", "later"],
    "size": Size,
    "decimal": Decimal,
    "model": Address,
    "any": Any,
}


def graph_of(fn):
    graph = Graph(fn.__name__, State)
    graph.add_node(fn.__name__, fn)
    graph.add_edge(START, fn.__name__)
    return graph


def effect(text: str) -> str:
    with open("effects", "a") as file:
        file.write(text + "\n")
    return text


@graph_of
def echo(state):
    print("a stray print")
    return {"log": [state.text]}


@graph_of
def priced(state, ctx):
    return {"log": [ctx.deps["currency"], ctx.step("receipt", lambda: Receipt(number=7)).number]}


@graph_of
async def asks(state, ctx):
    return {"log": [repr(await ctx.ask(f"Which {state.text}?", ASKED.get(state.text, str)))]}


@graph_of
async def approves(state, ctx):
    return {"log": [repr(await ctx.approve("refund", {"order": "A1", "cents": 900}))]}


@graph_of
def picky(state):
    if state.text != "fixed":
        raise ValueError(f"cannot use {state.text}")
    return {"log": ["went through"]}


@graph_of
def dies(state, ctx):
    def pay() -> str:
        effect("paid")
        if not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "second receipt"

    return {"log": [ctx.step("pay", pay)]}


@graph_of
def times_out(state, ctx):
    def pay() -> str:
        effect("paid")
        if len(Path("effects").read_text().split()) == 1:
            raise TimeoutError("no reply")
        return "second receipt"

    return {"log": [ctx.step("pay", pay)]}


@graph_of
def slow(state, ctx):
    def work():
        effect("began")
        while not Path("go").exists():
            if ctx._attempt.host.stopping:
                Path("stopping").touch()
            time.sleep(0.01)
        return effect("ended")

    return {"log": [ctx.step("work", work), ctx.step("more", effect, "more")]}


@graph_of
async def listens(state, ctx):
    return {"log": [await ctx.wait_for("shipped")]}


@graph_of
async def parent(state, ctx):
    return {"log": (await ctx.run(asks, {"text": "bool"})).state.log}


fan = Graph("fan", State)
fan.add_node("plan", lambda state: {"log": ["planned"]})
fan.add_node("work", lambda item: {"log": [item]})
fan.add_node("sum up", lambda state: {"log": [state.text]})
fan.add_edge(START, "plan")
fan.add_conditional_edges("plan", lambda state: [Send("work", n) for n in range(3)], ["work", END])
fan.add_edge("work", "sum up")

parrot = Agent("parrot", model=ScriptedModel(lambda request: f"You said: {request.messages[-1].content}"))
