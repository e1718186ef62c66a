"""A workload with a bit of everything, the program that serves it, and an oracle that knows nothing of the journal.

Nodes, steps and the program note what they do and what they are told in a `Log` outside the workspace. Whatever is
in there has been acknowledged, so no fault may undo it.
"""

import asyncio
import json
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel

from perdure import START, Agent, Graph, Outcome, RunFailed, Send, append, current_step, tool
from perdure.testing import ScriptedModel, call

ITEMS = ("tea", "pot", "cup")
EFFECTS = ("reserve", *(f"pack {item}" for item in ITEMS), "ship", "charge", "receipt")
STAGES = {"reserve": 0, "pack": 1, "ship": 1, "bill": 2, "close": 3}  # a node depends on all of a lower stage
PAUSE = 0.0005  # on either side of an effect, so that a fault often falls between it and its records


class Log:
    """Lines of a kind, an order and more. With a path they are in a file, where they outlive the process."""

    def __init__(self, lines=(), path=None):
        self.lines = list(lines)
        self._fd = path and os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        if path:
            self.lines += map(json.loads, path.read_text().splitlines())

    def __call__(self, *line):
        if self._fd:
            os.write(self._fd, json.dumps(line).encode() + b"\n")
        self.lines.append(list(line))

    def of(self, kind):
        return [line[1:] for line in list(self.lines) if line[0] == kind]

    def close(self):
        os.close(self._fd)


def act(log, order, what) -> str:
    time.sleep(PAUSE)
    log("effect", order, what, current_step().key)
    time.sleep(PAUSE)
    return f"{what} done"


async def act_async(log, order, what) -> str:
    await asyncio.sleep(PAUSE)
    log("effect", order, what, current_step().key)
    await asyncio.sleep(PAUSE)
    return f"{what} done"


def look_up(log, key):
    return next((Outcome.done(f"{what} done") for _, what, k in log.of("effect") if k == key), Outcome.retry())


class Order(BaseModel):
    name: str
    done: Annotated[list[str], append] = []


def reserve(state, ctx):
    ctx.deps("began", state.name, "reserve")
    result = ctx.step("reserve", act, ctx.deps, state.name, "reserve")
    ctx.deps("saw", state.name, "reserve")
    return {"done": [result]}


async def pack(parcel, ctx):
    (order, item), log = parcel, ctx.deps
    log("began", order, "pack")
    await ctx.step("weigh", act_async, log, order, f"weigh {item}", idempotent=True)
    log("saw", order, f"weigh {item}")
    await ctx.store.put(("packed", order), item, True)
    log("put", order, item)
    result = await ctx.step("pack", act_async, log, order, f"pack {item}", recover=lambda key: look_up(log, key))
    log("saw", order, f"pack {item}")
    return {"done": [result]}


def ship(state, ctx):
    ctx.deps("began", state.name, "ship")
    carrier = ctx.ask("Which carrier?")
    result = ctx.step("ship", act, ctx.deps, state.name, "ship")
    ctx.deps("saw", state.name, "ship")
    return {"done": [f"{result} by {carrier}"]}


@tool(approval=True)
def charge(order: str, ctx) -> str:
    return act(ctx.deps, order, "charge")


async def receipt(order: str, ctx) -> str:
    return await act_async(ctx.deps, order, "receipt")


def _calls(request):
    return [call(name, order=request.messages[0].content) for name in ("charge", "receipt")]


clerk = Agent(
    "clerk",
    ScriptedModel([_calls, lambda request: " and ".join(message.content for message in request.messages[-2:])]),
    tools=[charge, receipt],
)


async def bill(state, ctx):
    ctx.deps("began", state.name, "bill")
    return {"done": [(await ctx.run(clerk, state.name)).output]}


async def close(state, ctx):
    ctx.deps("began", state.name, "close")
    return {"done": [await ctx.wait_for("delivered")]}


shipping = Graph("shipping", Order)
shipping.add_node("ship", ship)
shipping.add_edge(START, "ship")

graph = Graph("order", Order)
for name, node in {"reserve": reserve, "pack": pack, "ship": shipping, "bill": bill, "close": close}.items():
    graph.add_node(name, node)
graph.add_conditional_edges("reserve", lambda state: [Send("pack", (state.name, item)) for item in ITEMS], ["pack"])
for edge in ((START, "reserve"), ("reserve", "ship"), ("pack", "bill"), ("ship", "bill"), ("bill", "close")):
    graph.add_edge(*edge)

EXPECTED = [f"{what} done" for what in EFFECTS[:4]] + ["ship done by post", "charge done and receipt done", "signed"]


def serve(rt, log, orders, at_once=2):
    """What the program does each time that it starts: see that nothing is lost, recover, and finish every order."""
    for loss in _losses(rt, log):
        log("lost", loss)
    rt.recover()
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(lambda order: _finish(rt, log, order), orders))


def _losses(rt, log):
    runs, asked = {run.id: run for run in rt.runs()}, {question.id for question in rt.questions()}
    for order, run_id, status in log.of("told"):
        if run_id not in runs or (status == "completed" and runs[run_id].status != status):
            yield f"{order} was told {status}"
    yield from (f"{order}'s answer" for order, question_id in log.of("answered") if question_id in asked)
    stored = {(item.namespace[1], item.key) for item in rt.store.search(("packed",))}
    yield from (f"{order}'s put of {item}" for order, item in log.of("put") if (order, item) not in stored)


def _finish(rt, log, order):
    if not rt.runs(thread=order):
        if order[-1] in "13579":
            log("told", order, (run := rt.submit(graph, {"name": order}, thread=order)).id, run.status)
            rt.wait(run.id)
        else:
            _unless_it_fails(rt.run, graph, {"name": order}, thread=order)
    for _ in range(100):
        [run] = rt.runs(thread=order)
        log("told", order, run.id, run.status)
        if run.status == "completed":
            return log("result", order, run.state.done)
        # A node met the fault in the store, or happened to be at work at five kills in a row.
        if run.status == "failed" and ("StorageError" in run.error or "CrashLimit" in run.error):
            _unless_it_fails(rt.resume, run.id)
        elif run.status != "waiting":
            return log("lost", f"{order} was left {run.status}: {run.error}")
        elif run.questions:
            question = run.questions[0]
            answer = {"ask": "post", "approval": True}.get(question.kind) or look_up(log, question.key)
            if question.kind == "unknown_outcome":
                log("unknown", order, question.key, question.id, answer.kind)
            _unless_it_fails(rt.answer, question.id, answer)
            log("answered", order, question.id)
        elif [order] in log.of("signalled"):
            return log("lost", f"{order}'s signal")
        else:
            _unless_it_fails(rt.signal, order, "delivered", "signed")
            log("signalled", order)


def _unless_it_fails(method, *args, **options):
    with suppress(RunFailed):
        method(*args, **options)


def judge(log, orders):
    """What was lost, and what was repeated."""
    lost, repeated = [loss for (loss,) in log.of("lost")], []
    results = dict(log.of("result"))
    lost += [f"{order} came to {results.get(order)}" for order in orders if results.get(order) != EXPECTED]
    counts = Counter((order, what) for order, what, _ in log.of("effect"))
    for order, what in ((order, what) for order in orders for what in EFFECTS):
        if counts[order, what] != 1:
            (repeated if counts[order, what] else lost).append(f"{order}: {what} happened {counts[order, what]} times")
    stage, seen, names = Counter(), set(), {}
    for kind, order, *rest in log.lines:
        if kind == "began":
            if STAGES[rest[0]] < stage[order]:
                lost.append(f"{order}: {rest[0]} ran again after a task that depends on it had begun")
            stage[order] = max(stage[order], STAGES[rest[0]])
        elif kind == "saw":
            seen.add((order, rest[0]))
        elif kind == "effect":
            names[rest[1]] = rest[0]
            if (order, rest[0]) in seen:
                repeated.append(f"{order}: {rest[0]} happened after its node had its result")
        elif kind == "unknown" and (order, names.get(rest[0])) in seen:
            lost.append(f"{order}: the result of {names[rest[0]]}, which its node had been given")
    return lost, repeated


def flaws(rt, orders):
    """What is wrong with a workspace whose orders have all completed: damage, or a history that is not whole."""
    found = [problem.message for problem in rt.verify()]
    runs = rt.runs()
    if len(runs) != 3 * len(orders):
        found.append(f"{len(orders)} orders have {len(runs)} runs")
    for run in runs:
        session = rt.history.get_session(run.id)
        roles = [message.role for message in rt.history.list_messages(run.id)] if run.graph == "clerk" else None
        if session.status != "completed" or roles not in (None, ["user", "assistant", "tool", "tool", "assistant"]):
            found.append(f"history has run {run.id} of {run.graph} as {session.status}, with {roles}")
    return found
