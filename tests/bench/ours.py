"""The workloads on Perdure, through its public API with its defaults. History is flushed inside the clock."""

import asyncio
import operator
import time
from pathlib import Path
from typing import Annotated, TypedDict

from pydantic import BaseModel

from perdure import (
    END,
    START,
    Agent,
    AsyncRuntime,
    Graph,
    Limits,
    Message,
    ModelReply,
    Runtime,
    Send,
    TokenUsage,
    ToolCall,
    tool,
)

from .workloads import STEPS_PER_RUN, message, timed

UNLIMITED = Limits(steps=None)


class State(TypedDict):
    n: int
    items: Annotated[list, operator.add]


class Model(BaseModel):
    n: int = 0
    items: Annotated[list, operator.add] = []

    def __getitem__(self, name):
        return getattr(self, name)


def as_async(fn):
    async def node(state):
        return fn(state)

    return node


def sequence(steps, chat, style, state=State):
    def step(state):
        return {"n": state["n"] + 1} | ({"items": [message(state["n"])]} if chat else {})

    graph = Graph("sequence", state)
    graph.add_node("step", style(step))
    graph.add_edge(START, "step")
    graph.add_conditional_edges("step", lambda state: "step" if state["n"] < steps else END, ["step", END])
    return graph


def fanout(n, style, state=State):
    graph = Graph("fanout", state)
    graph.add_node("work", style(lambda i: {"items": [i]}))
    graph.add_node("join", style(lambda state: {"n": len(state["items"])}))
    graph.add_conditional_edges(START, lambda state: [Send("work", i) for i in range(n)], ["work"])
    graph.add_edge("work", "join")
    return graph


class Caller:
    """A model that asks for `lookup` so many times, and then answers."""

    def __init__(self, calls):
        self.calls = calls

    async def complete(self, request):
        i = len(request.messages) // 2
        calls = [ToolCall(id=f"call-{i}", name="lookup", arguments=f'{{"i": {i}}}')] if i < self.calls else []
        reply = Message(role="assistant", content="" if calls else "done", tool_calls=calls, model="scripted")
        return ModelReply(reply, TokenUsage(input=250 * i, output=8, cost_usd=0.001))


def agent(n, use_async):
    def lookup(i: int) -> str:
        """Look up record i."""
        return message(i)["content"]

    async def alookup(i: int) -> str:
        """Look up record i."""
        return message(i)["content"]

    return Agent("agent", model=Caller(n), tools=[tool(alookup if use_async else lookup, name="lookup")])


async def many(workspace, n, style, state, database):
    graph = sequence(STEPS_PER_RUN, False, style, state)
    async with AsyncRuntime(workspace, [graph], database=database) as rt:
        await rt.history.list_sessions()
        start = time.perf_counter()
        runs = await asyncio.gather(*(rt.run(graph, {"n": 0}, thread=str(thread)) for thread in range(n)))
        assert all(run.state["n"] == STEPS_PER_RUN for run in runs)
        assert (await rt.history.list_sessions(status="completed")).total == n
        return time.perf_counter() - start


def perdure(workload, n, db, use_async=False, database=None, state=State):
    workspace, style = Path(db).parent, as_async if use_async else lambda fn: fn
    if workload == "many":
        return asyncio.run(many(workspace, n, style, state, database))
    if workload == "agent":
        graph, given = agent(n, use_async), "go"
    elif workload == "fanout":
        graph, given = fanout(n, style, state), {"n": 0}
    else:
        graph, given = sequence(n, workload == "chat", style, state), {"n": 0}
    with Runtime(workspace, [graph], database=database) as rt:
        rt.history.list_sessions()

        def work():
            run = rt.run(graph, given, thread="0", limits=UNLIMITED)
            return run.state, rt.history.get_session(run.id)

        seconds, (last, session) = timed(work)
    assert session.status == "completed"
    assert len(last.messages) == 2 * n + 2 if workload == "agent" else last["n"] == n
    return seconds
