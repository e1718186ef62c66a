"""The graphs that the sweep runs. This is also the `--app` of its commands."""

from itertools import pairwise
from typing import Annotated

from pydantic import BaseModel

from perdure import END, START, Agent, Context, Graph, Send, add, append, step, tool, workflow
from perdure.testing import ScriptedModel, call


class State(BaseModel):
    size: int = 0
    done: Annotated[int, add] = 0
    rows: Annotated[list[dict[str, str]], append] = []
    answer: str = ""


def graph_of(name, *nodes, loops=False):
    """The nodes in a line. If it `loops`, the last one repeats for ever."""
    graph, previous = Graph(name, State, output="answer"), START
    for node in nodes:
        graph.add_node(node.__name__, node)
        graph.add_edge(previous, previous := node.__name__)
    if loops:
        graph.add_conditional_edges(previous, lambda state: previous, [previous, END])
    return graph


@tool(approval=True)
def refund() -> str:
    """Give the money back."""
    return "Refunded."


def reply(request):
    said = request.messages[-1].content
    return call("refund") if said == "Refund it" else f"Here is what I found about {said[:40]}. " * 6


def new_chat():
    return Agent("chat", ScriptedModel(reply), tools=[refund], context_tokens=3000)


chat = new_chat()


async def respond(state):
    return {"done": 1, "answer": f"Reply {state.done}"}


async def ask(state, ctx):
    await ctx.ask(f"Ship parcel {state.size}?", bool)


async def listen(state, ctx):
    """Does one more thing for each signal."""
    match await ctx.wait_for("next"):
        case "child":
            await ctx.run(quick, {})
        case "background":
            await ctx.join(await ctx.start(quick, {}))
    return {"done": 1}


quick, asking, listening = (
    graph_of("quick", respond),
    graph_of("asking", ask),
    graph_of("listening", listen, loops=True),
)


async def run_child(state, ctx):
    await ctx.run(quick, {})


async def start_child(state, ctx):
    await ctx.join(await ctx.start(quick, {}))


async def wait_apart(number, ctx):
    await ctx.wait_for(f"branch {number}")


def fanning(name, branch):
    """One task of `branch` for each of `size`, and then a loop that waits for signals."""
    graph = Graph(name, State)
    graph.add_node("branch", branch)
    graph.add_node("listen", listen)
    graph.add_conditional_edges(START, lambda state: [Send("branch", n) for n in range(state.size)], ["branch"])
    graph.add_edge("branch", "listen")
    graph.add_conditional_edges("listen", lambda state: "listen", ["listen", END])
    return graph


wide, parent, starter = fanning("wide", wait_apart), fanning("parent", run_child), fanning("starter", start_child)

looping = graph_of("looping", respond)
looping.add_node("listen", listen)
looping.add_conditional_edges("respond", lambda s: "respond" if s.done < s.size else "listen", ["respond", "listen"])
looping.add_conditional_edges("listen", lambda state: "listen", ["listen", END])


def side_by_side(size):
    """So many branches of two nodes each, which all join."""

    async def count(state):
        return {"done": 1}

    graph = Graph("side by side", State)
    graph.add_node("join", count)
    for number in range(size):
        graph.add_node(first := f"first {number}", count)
        graph.add_node(second := f"second {number}", count)
        for source, target in pairwise([START, first, second, "join"]):
            graph.add_edge(source, target)
    return graph


async def release(seat: int) -> None:
    pass


@step(undo=release)
async def reserve(seat: int) -> None:
    pass


@workflow
async def booking(seats: int, ctx: Context) -> None:
    for seat in range(seats):
        await reserve(seat)
    while await ctx.wait_for("next") != "end":
        pass


@workflow
async def totalling(amounts: list[int]) -> dict[str, int]:
    return {"total": sum(amounts)}


graphs = [chat, quick, asking, listening, wide, parent, starter, looping, booking, totalling]
