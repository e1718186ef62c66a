"""The program that wrote the files beside it, under the first release: runs that stopped amid concurrent calls.

It stands for a user's code, so it is never changed.
"""

import asyncio
import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel

from perdure import END, START, Command, Graph, Limits, RunFailed, Runtime, StepFailed, Usage, add, current_step, merge

WRITTEN = datetime(2024, 1, 1, tzinfo=UTC)
HOUR = 3600
NAMES = ["ann", "bob", "cy"]

effects = []  # all that this process has done to the outside world


@dataclass
class Weather:
    """What differs from one process to the next."""

    gap: float = 0.02  # seconds between one coroutine's turn and the next
    backwards: bool = False
    fatal: bool = False


class State(BaseModel):
    got: Annotated[dict[str, Any], merge] = {}
    count: Annotated[int, add] = 0
    text: str = ""


def effect(*words: Any) -> str:
    effects.append(" ".join(map(str, words)))
    return effects[-1]


def take(thing: str) -> str:
    """Equal calls give different results, so each shows whose record it came from."""
    return effect(thing, 1 + sum(done.startswith(thing) for done in effects))


def delay(ctx, name):
    return ctx.deps.gap * (NAMES[::-1] if ctx.deps.backwards else NAMES).index(name)


async def turn(ctx, name):
    await asyncio.sleep(delay(ctx, name))


async def confirm(ctx, name, thing):
    return await ctx.step("confirm", effect, name, thing, await ctx.ask(f"Confirm {name}?"))


def by_name(results):
    return {"got": dict(zip(NAMES, results, strict=True))}


async def items(state, ctx):
    async def book(name):
        await turn(ctx, name)
        reference = await ctx.uuid()
        seat = await ctx.step("reserve", take, "seat")
        printed = await ctx.step("print", lambda name, text: effect("print", name) and text, name, str(reference))
        return [await confirm(ctx, name, seat), printed == str(reference)]

    return by_name(await asyncio.gather(*map(book, NAMES)))


async def bare(state, ctx):
    async def draw() -> str:
        return take("ticket")

    references = await asyncio.gather(ctx.uuid(), ctx.uuid())
    printed = await ctx.step("print", lambda *texts: effect("print") and list(texts), *map(str, references))
    *tickets, word = await asyncio.gather(*(ctx.step("draw", draw) for _ in NAMES), ctx.ask("Which word?"))
    return {"got": {"tickets": tickets, "word": word, "same": printed == list(map(str, references))}}


async def nested(state, ctx):
    async def leg(name, way):
        await asyncio.sleep(ctx.deps.gap / 3 * ((way == "back") != ctx.deps.backwards))
        return await ctx.step("reserve", take, "leg")

    async def trip(name):
        await turn(ctx, name)
        return await confirm(ctx, name, " and ".join(await asyncio.gather(leg(name, "out"), leg(name, "back"))))

    return by_name(await asyncio.gather(*map(trip, NAMES)))


async def group(state, ctx):
    async def book(name):
        await turn(ctx, name)
        return await confirm(ctx, name, await ctx.step("reserve", take, "room"))

    async with asyncio.TaskGroup() as tasks:
        booked = [tasks.create_task(book(name)) for name in NAMES]
    return by_name(task.result() for task in booked)


async def reassigned(state, ctx):
    async def book(name):
        await turn(ctx, name)
        name = name.title()
        return await confirm(ctx, name, await ctx.step("reserve", take, "desk"))

    return by_name(await asyncio.gather(*map(book, NAMES)))


async def collected(state, ctx):
    async def book(name, results):
        await turn(ctx, name)
        results.append(locker := await ctx.step("reserve", take, "locker"))
        return await confirm(ctx, name, locker)

    lockers = []
    return by_name(await asyncio.gather(*(book(name, lockers) for name in NAMES)))


async def lists(state, ctx):
    """Only a list tells these coroutines apart, and the first release noted nothing of lists."""

    async def book(party):
        await turn(ctx, party[0])
        table = await ctx.step("reserve", take, "table")
        return await confirm(ctx, party[0], await ctx.step("lay", effect, "laid", table, "for", party[0]))

    names = NAMES[::-1] if state.text == "last first" else NAMES
    return {"got": dict(zip(names, await asyncio.gather(*(book([name]) for name in names)), strict=True))}


async def limited(state, ctx):
    """Two coroutines wait while they hold the semaphore, so the third has done nothing yet."""
    room = asyncio.Semaphore(2)

    async def book(name):
        async with room:
            await turn(ctx, name)
            return await confirm(ctx, name, await ctx.step("reserve", take, "berth"))

    return by_name(await asyncio.gather(*map(book, NAMES)))


async def throttled(state, ctx):
    room = asyncio.Semaphore(1)

    async def book(name):
        await turn(ctx, name)
        async with room:
            permit = await ctx.step("reserve", take, "permit")
        return await confirm(ctx, name, permit)

    return by_name(await asyncio.gather(*map(book, NAMES)))


async def workers(state, ctx):
    """Which worker takes which job depends on the weather."""
    jobs, got = asyncio.Queue(), {}
    for job in range(1, 7):
        jobs.put_nowait(job)

    async def work(name):
        await turn(ctx, name)
        while not jobs.empty():
            job = jobs.get_nowait()
            got[str(job)] = await ctx.step("pack", effect, "pack", job)
            if job in (2, 4, 5):
                got[str(job)] += await ctx.ask(f"Anything to add to {job}?")

    await asyncio.gather(*map(work, NAMES))
    return {"got": got}


async def finishing(state, ctx):
    async def quote(name: str, seconds: float) -> str:
        await asyncio.sleep(seconds)
        return effect("quote", name)

    calls = [asyncio.create_task(ctx.step("quote", quote, *each)) for each in [("ann", 0.4), ("bob", 0.6), ("cy", 0.2)]]
    order = [await call for call in asyncio.as_completed(calls)]
    return {"got": {"order": order, "word": await ctx.ask("Which word?")}}


async def first_of(**calls):
    tasks = {name: asyncio.create_task(call) for name, call in calls.items()}
    done, rest = await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
    for task in rest:
        task.cancel()
    return next((name, task.result()) for name, task in tasks.items() if task in done)


async def race(state, ctx):
    winner, _ = await first_of(paid=ctx.wait_for("paid"), cancelled=ctx.wait_for("cancelled"))
    action = "ship" if winner == "paid" else "release"
    return {"got": {"did": await ctx.step(action, effect, action), "word": await ctx.ask("Close the order?")}}


async def leftover(state, ctx):
    try:
        return {"got": {"left": await ctx.wait_for("paid", timeout=0)}}
    except TimeoutError:
        return {"got": {"left": None}}


async def escalated(state, ctx):
    who, word = await first_of(lead=ctx.ask("Lead?"), manager=ctx.sleep(HOUR))
    if who == "manager":
        word = await ctx.ask("Manager?")
    return {"got": {"did": await ctx.step("decide", effect, who, word)}}


@dataclass
class Invoice:
    payee: str

    def pay(self) -> str:
        return effect("invoice", self.payee)


class Row:
    def __init__(self, payee):
        self.payee = payee


async def closures(state, ctx):
    async def pay(name):
        await turn(ctx, name)
        paid = [await ctx.step("tip", lambda: effect("tip", name)), await ctx.step("invoice", Invoice(name).pay)]
        paid.append(await ctx.step("wage", lambda row: effect("wage", row.payee), Row(name)))
        return await confirm(ctx, name, ", ".join(paid))

    return by_name(await asyncio.gather(*map(pay, NAMES)))


def looped(state, ctx):
    """Stops with the first two paid."""
    got = {}
    for name in NAMES:
        got[name] = [ctx.step("tip", lambda: effect("tip", name)), ctx.step("invoice", Invoice(name).pay)]  # noqa: B023
        if name == "bob":
            ctx.ask("Go on?")
    return {"got": got}


async def visit(state, ctx):
    return {"text": await confirm(ctx, state.text, await ctx.step("reserve", take, "visa"))}


async def children(state, ctx):
    async def send(name):
        await turn(ctx, name)
        stamp = await ctx.run(stamping, {})
        return [stamp.state.text, (await ctx.run(visiting, {"text": name})).state.text]

    return by_name(await asyncio.gather(*map(send, NAMES)))


def pooled(state, ctx):
    def weigh(name):
        time.sleep(delay(ctx, name))
        return ctx.step("weigh", effect, "weigh", name)

    with ThreadPoolExecutor(3) as pool:
        weights = list(pool.map(weigh, NAMES))
    word = ctx.ask("Which word?")
    return by_name(ctx.step("post", effect, weight, word) for weight in weights)


async def killed(state, ctx):
    """Dies with Ann's money sent, Bob's on its way and Cy's not begun."""

    def wire(account: str) -> str:
        current_step().note_operation(current_step().key)
        if ctx.deps.fatal and account == "account 2":
            os.kill(os.getpid(), signal.SIGKILL)
        return effect("wire", account)

    async def pay(name):
        await turn(ctx, name)
        account = await ctx.step("open", take, "account")
        await asyncio.sleep(ctx.deps.gap * 3)
        return await ctx.step("wire", wire, account)

    return by_name(await asyncio.gather(*map(pay, NAMES)))


async def parked(state, ctx):
    async def book(name):
        await turn(ctx, name)
        return await confirm(ctx, name, await ctx.step("reserve", take, "bay"))

    return by_name(await asyncio.gather(*map(book, NAMES)))


async def rewrite(state, ctx):
    """Writes enough for a snapshot, once the branch beside it waits."""
    if not state.count:
        await asyncio.sleep(ctx.deps.gap * 8)
    return Command({"count": 1, "text": f"{state.count:04}" * 300}, "rewrite" if state.count < 39 else END)


class NoCourier(Exception):
    pass


def ship() -> str:
    effect("ship")
    raise NoCourier("none is free")


async def caught(state, ctx):
    try:
        how = await ctx.step("ship", ship)
    except StepFailed as error:
        how = await ctx.step("post", effect, "post after", error.type_name, error.message)
    return {"got": {"how": how, "word": await ctx.ask("Which word?")}}


async def counted(state, ctx):
    await ctx.store.increment(("credit",), "ann", 500)
    ctx.spend(Usage(input_tokens=10, cost_usd=0.5), model="abacus")
    word = await ctx.ask("Which word?")
    await ctx.store.increment(("credit",), "ann", 7)
    ctx.spend(Usage(input_tokens=1, cost_usd=0.25), model="abacus")
    return {"got": {"word": word, "credit": await ctx.store.get(("credit",), "ann")}}


def prompted(state, ctx):
    """The first approval has been given, and the second is open."""
    got = {}
    for order in ("A1", "A2"):
        if ctx.approve("refund", {"order": order}, prompt=f"Give back the money for {order}?"):
            got[order] = ctx.step("refund", effect, "refund", order)
    return {"got": got}


def lap(state, ctx):
    ctx.step("lap", effect, "lap", state.count + 1)
    return Command({"count": 1}, "lap" if state.count < 4 else END)


async def overrun(state, ctx):
    return {"count": (await ctx.run(lapping, {})).state.count}


def chain(*nodes, name=None):
    graph, last = Graph(name or nodes[0].__name__, State), START
    for node in nodes:
        graph.add_node(node.__name__, node)
        graph.add_edge(last, last := node.__name__)
    return graph


def stamp(state, ctx):
    return {"text": ctx.step("stamp", take, "stamp")}


visiting, stamping = chain(visit), chain(stamp)

lapping = Graph("lap", State)
lapping.add_node("lap", lap, to=["lap", END])
lapping.add_edge(START, "lap")

snapshot = chain(parked, name="snapshot")
snapshot.add_node("rewrite", rewrite, to=["rewrite", END])
snapshot.add_edge(START, "rewrite")

ASKING = [items, bare, nested, group, reassigned, collected, lists, limited, throttled, workers, finishing, closures]
ASKING += [looped, children, pooled, caught, counted]
GRAPHS = {node.__name__: chain(node) for node in [*ASKING, escalated, killed, prompted, overrun]}
GRAPHS |= {graph.name: graph for graph in [chain(race, leftover), snapshot, visiting, stamping, lapping]}


def runtime(workspace, database=None, *, graphs=None, later=0, **weather):
    return Runtime(
        workspace,
        GRAPHS.values() if graphs is None else graphs,
        deps=Weather(**weather),
        database=database,
        clock=lambda: WRITTEN.timestamp() + later,
    )


def write_runs(workspace, database=None):
    def start(name, given=None, thread=None, **options):
        effects.clear()
        return rt.run(GRAPHS[name], given or {}, thread=thread or name, **options)

    with runtime(workspace, database, gap=0.3) as rt:
        for node in ASKING:
            start(node.__name__)
        start("lists", {"text": "last first"}, "lists, last first")
        start("snapshot")
        start("escalated")
        rt.answer(start("prompted").questions[0].id, True)
        with contextlib.suppress(RunFailed):
            start("overrun", limits=Limits(steps=3))
        for thread in ("race", "race, mailed", "race, failed"):
            start("race", thread=thread)
            rt.signal(thread, "cancelled")
        # Within two replays the first release takes the loser for the winner, and refuses its step.
        with contextlib.suppress(RunFailed):
            rt.answer(rt.signal("race, failed", "paid", 500).questions[0].id, "ok")
    with runtime(workspace, database, graphs=[]) as rt:  # without the code, so that the signal stays in the mail
        rt.signal("race, mailed", "paid", 500)
    with runtime(workspace, database, graphs=[GRAPHS["escalated"]], later=2 * HOUR) as rt:
        rt.recover()


def die_in_a_step(workspace, database=None):
    runtime(workspace, database, gap=0.3, fatal=True).run(GRAPHS["killed"], {}, thread="killed")
