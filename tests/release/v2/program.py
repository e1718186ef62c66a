"""The program that wrote the files beside it. It stands for a user's code, so it is never changed after the release."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from perdure import (
    Agent,
    Context,
    InvalidInput,
    Limits,
    Outcome,
    Retry,
    RunFailed,
    Runtime,
    Usage,
    current_context,
    current_step,
    instrument,
    step,
    tool,
    workflow,
)
from perdure.store import Embeddings
from perdure.testing import ScriptedModel, call
from perdure.toolsets import Memory, Plan

from ..v1.program import HOUR, TYPES, VALUES, WRITTEN, chain, effect, effects, embed, write_sessions

__all__ = ["write_sessions"]  # the formats beside history have not changed, so the same program writes them

ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "globex"}
FRENCH = {"language": "fr", "since": WRITTEN}
TOKEN = "sk-4eC39HqLyjWDarjtT1zdp7dc"
BULK = "." * 40_000  # an event of this size is followed by a snapshot

fatal = set()  # the effects after which this process dies
unlucky = set()  # the effects that fail when they are next tried


def risky_effect(name: str) -> str:
    done = effect(name)
    if name in fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return done


@step
async def do(name: str) -> str:
    return effect(name)


@step
async def fail_once(name: str) -> str:
    done = effect(name)
    if name in unlucky:
        unlucky.remove(name)
        raise ConnectionError(f"no route for {TOKEN}")
    return done


# Undo.


def unbook(what: str, result: str, ctx) -> None:
    risky_effect(f"unbook {what} after {result}")
    if what == "hotel":
        ctx.emit(BULK)


@step(undo=unbook)
async def book(what: str) -> str:
    done = effect(what)
    if what == "car":
        raise TimeoutError("the reply was lost")
    return done


@workflow
async def stay(ctx: Context) -> str:
    return await book("hotel")


@workflow(on_failure="undo")
async def trip(ctx: Context, car: bool = False) -> list[str]:
    booked = [await book("flight"), await book("train"), (await ctx.run(stay, {})).output]
    if car:
        with contextlib.suppress(TimeoutError):
            await book("car")
    ctx.emit(BULK)
    return [*booked, await ctx.wait_for("go")]


@workflow(retry=Retry(delay=0))
async def rebook(ctx: Context) -> list[str]:
    seat = await book("seat")
    try:
        await fail_once("print")
    except ConnectionError:
        await ctx.undo()
        raise
    return [seat, await ctx.ask("Window or aisle?")]


async def reserve(state):
    return {"log": [await book("table")]}


async def move_on(state, ctx):
    ctx.emit(BULK)
    return {"log": [await ctx.ask("Anything else?")]}


dining = chain("dining", reserve, move_on)


# Rounds, and code that has changed.


@workflow
async def till(ctx: Context, total: int = 0) -> int:
    ctx.emit(BULK)
    if amount := await ctx.wait_for("amount", type=int):
        await do(f"bank {amount}")
        await ctx.continue_as_new({"total": total + amount})
    return total


@workflow(name="checkout")
async def old_checkout(ctx: Context) -> list[str]:
    return [await do("charge"), await ctx.ask("Ship it?"), await ctx.ask("Close it?")]


@workflow(name="checkout")
async def careless_checkout(ctx: Context) -> list[str]:
    return [await do("bill"), await ctx.ask("Ship it?"), await ctx.ask("Close it?")]


@workflow
async def checkout(ctx: Context) -> list[str]:
    screened = [await do("screen")] if await ctx.patched("screening") else []
    return [*screened, await do("charge"), await ctx.ask("Ship it?"), await ctx.ask("Close it?")]


# Races, deadlines, and steps whose outcomes come too late.


@workflow
async def race(ctx: Context) -> list[str]:
    waits = {asyncio.create_task(ctx.wait_for(name, 24 * HOUR)): name for name in ("paid", "cancelled")}
    [winner], [loser] = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    loser.cancel()
    return [waits[winner], winner.result(), await ctx.ask("Close it?")]


@workflow
async def deadline(ctx: Context) -> list[str]:
    try:
        first = await ctx.ask("Lead?", timeout=1)
    except TimeoutError:
        first = "nobody"
    return [first, await ctx.ask("Director?", timeout=24 * HOUR)]


async def give_up(state, ctx):
    started, given_up = asyncio.Event(), asyncio.Event()

    async def post() -> str:
        started.set()
        await given_up.wait()
        return effect("post")

    posting = asyncio.create_task(ctx.step("post", post))
    await started.wait()
    posting.cancel()
    await asyncio.wait([posting])
    given_up.set()


abandoning = chain("abandoning", give_up, move_on)


@workflow
async def dispatch(ctx: Context) -> list[str]:
    return [await do("label"), await ctx.step("collect", fail_once, "dispatch", idempotent=True)]


@workflow
async def insisting(ctx: Context) -> list[str]:
    try:
        await ctx.run(dispatch, {})
    except RunFailed as failed:
        return [failed.run.status, *(await ctx.run(dispatch, {})).output, await ctx.ask("Was it collected?")]
    return []


class Basket:
    def __init__(self, owner):
        self.owner, self.items, self.tags, self.state = owner, ["pear", "fig"], {"new"}, {"open": True}


@step
def pack(baskets: list, numbers) -> list[list[str]]:
    [basket] = baskets
    basket.spare = Basket(effect("pack"))
    basket.items.pop(0)
    basket.tags ^= {"new", "packed"}
    basket.state.pop("open")
    baskets += [basket.spare, basket, (next(numbers), WRITTEN)]
    return [basket.items]


@workflow
def packing(ctx) -> list:
    """Its step changes its arguments in every way that a record can say."""
    baskets, numbers = [basket := Basket("ann")], iter([1, 2])
    [items] = pack(baskets, numbers)
    ctx.ask("Send it?")
    is_same = items is basket.items and baskets[1:3] == [basket.spare, basket]
    return [is_same, basket.spare.owner, items, [*basket.tags], basket.state, baskets[3], next(numbers)]


line_is_free = threading.Event()


@step(timeout=0.2)
def fax() -> str:
    line_is_free.wait()
    return effect("fax")


@workflow
async def faxing(ctx: Context) -> list[str]:
    return [await fax.aio(), await ctx.ask("Did it arrive?")]


# Failures.


@workflow(retry=Retry(delay=0))
async def tidy(ctx: Context, parcel: str) -> list[str]:
    done = [await do("charge"), await do("pack")]
    try:
        await ctx.step("ship", fail_once, parcel, idempotent=True)
    except ConnectionError:
        await ctx.store.put(("parcels",), parcel, "returned")
        await do("refund")
        raise
    return [*done, await ctx.ask("Close it?")]


@workflow
async def share(ctx: Context, people: int) -> list[int]:
    each, _ = await ctx.step("divide", divmod, 12, people, call_id="bill", idempotent=True)
    visits = await ctx.store.increment(("stats",), "visits")
    return [each, visits, await ctx.ask("Tip?", int)]


@workflow
async def transfer(ctx: Context) -> list[str]:
    ctx.emit(BULK)
    return [await do("debit"), await fail_once("wire")]


@step(idempotent=True)
def render() -> str:
    key = current_step().key
    current_context().store.put(("keys",), key, "used")
    risky_effect("render")
    return key


@workflow
def poison() -> str:
    return render()


# Users, schedules and children.


@workflow
async def greet(ctx: Context, name: str = "") -> list:
    ctx.spend(Usage(input_tokens=10, output_tokens=2, cost_usd=0.5), model="abacus", agent="greeter")
    ctx.emit(BULK)
    return [name, dict(ctx.labels), ctx.context and dict(ctx.context), ctx.scheduled_at, await ctx.ask("Which medlar?")]


@workflow
async def double(ctx: Context, number: int) -> int:
    ctx.spend(Usage(input_tokens=1, cost_usd=0.25), model="abacus")
    return 2 * number


@workflow
async def research(ctx: Context) -> list[str]:
    return [await do("read"), await ctx.ask("What is known?")]


@workflow
async def report(ctx: Context, children: int = 0) -> list:
    doubled = [(await ctx.run(double, {"number": number})).output for number in range(children)]
    return [sum(doubled), *(await ctx.join(await ctx.start(research, {}))).output]


# Agents.


@tool(approval=True)
def pay_back(cents: int) -> str:
    """Pay money back."""
    if cents > 1000:
        raise TimeoutError("the reply was lost")
    return effect("pay back")


interruptions = []  # each is called while the model writes its next reply


def reply(request):
    effects.append("reply")
    while interruptions:
        with ThreadPoolExecutor() as pool:
            pool.submit(interruptions.pop()).result()
    last = request.messages[-1]
    if last.content == "Refund me":
        return call(pay_back, cents=900)
    if last.content == "Refund it all":
        return call(pay_back, cents=9000)
    if last.content == "Get organised":
        plan = call("update_plan", goal="Make jam", steps=[{"text": "Pick", "status": "done"}, {"text": "Boil"}])
        return [plan, call("remember", name="pet", text="Has a dog"), call(scout, task="Refund me")]
    return "Paid." if "pay back done" in last.content else "Noted."


model = ScriptedModel(reply, price=2)
scout = Agent("scout", model, description="Runs errands.", tools=[pay_back])
clerk = Agent(
    "clerk",
    model,
    instructions=lambda ctx: f"Serve {ctx.thread}.",
    tools=[pay_back, Plan(), Memory(("memories",)), scout.as_tool(background=True)],
)

GRAPHS = [stay, trip, rebook, till, checkout, race, deadline, abandoning, faxing, tidy, share, transfer, poison]
GRAPHS += [insisting, packing, dining, greet, double, research, report, scout, clerk]


def runtime(workspace, database=None, *, graphs=GRAPHS, later=0, **options):
    return Runtime(
        workspace,
        graphs,
        types=TYPES,
        deps={"token": TOKEN},
        database=database,
        embeddings=Embeddings(embed, fields=["text"], model="topics"),
        clock=lambda: WRITTEN.timestamp() + later,
        **options,
    )


def last(rt, thread):
    return rt.runs(thread=thread, limit=1)[0]


def answer(rt, thread, value):
    return rt.answer(last(rt, thread).questions[0].id, value, by="Ada")


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def restore_a_backup(workspace, database):
    with tempfile.TemporaryDirectory() as original, runtime(original) as rt:
        rt.run(till, {}, thread="restored")
        rt.schedule("restored", double, {"number": 1}, cron="@yearly")
        rt.backup(workspace)
    if database:
        subprocess.run([sys.executable, "-P", "-m", "perdure", "--workspace", workspace, "copy", database], check=True)


def write_schedules(open_runtime):
    """It comes first, since a worker would take the other runs too."""
    with open_runtime(later=-2 * HOUR) as rt:
        options = {"tz": "Europe/Paris", "labels": ACME, "context": FRENCH}
        rt.schedule("hourly", greet, {"name": "tick"}, cron="0 * * * *", **options)
    for later in (-HOUR, 0):  # the second tick is skipped, because the first one's run waits
        with open_runtime(later=later) as rt:
            rt.work(until_idle=True)


def write_changed_code(open_runtime):
    with open_runtime(graphs=[old_checkout]) as rt:
        rt.run(old_checkout, {}, thread="unpatched")
        rt.run(old_checkout, {}, thread="mismatch")
    with open_runtime(graphs=[careless_checkout]) as rt, contextlib.suppress(RunFailed):
        answer(rt, "mismatch", "yes")
    with open_runtime() as rt:
        answer(rt, "unpatched", "yes")
        rt.run(checkout, {}, thread="patched")


def write_undos(rt):
    for thread in ("standing", "undone", "undo requested"):
        rt.run(trip, {}, thread=thread)
    rt.cancel(last(rt, "undone").id, undo=True)
    for thread in ("undo in doubt", "killed in an undo"):
        rt.cancel(rt.run(trip, {"car": True}, thread=thread).id, undo=True)
    rt.cancel(last(rt, "undo in doubt").id, undo=True)
    rt.run(rebook, {}, thread="afresh")
    rt.run(dining, {}, thread="earlier node")


def write_waits(rt):
    rt.run(till, {}, thread="rounds")
    rt.signal("rounds", "amount", 5)
    with contextlib.suppress(InvalidInput):
        rt.signal("rounds", "amount", "lots")
    rt.signal("rounds", "amount", 7)
    for thread in ("race", "returned"):
        rt.run(race, {}, thread=thread)
        rt.signal(thread, "cancelled", "by phone")
    rt.signal("race", "paid", "too late")
    rt.cancel(last(rt, "returned").id)
    rt.run(race, {}, thread="signalled")
    rt.signal("early", "paid", "in advance", labels=ACME)
    rt.run(abandoning, {}, thread="abandoned")
    rt.run(insisting, {}, thread="retried")
    rt.run(packing, {}, thread="changed objects")

    late, cancelled = rt.run(faxing, {}, thread="late"), rt.run(faxing, {}, thread="cancelled")
    rt.cancel(cancelled.id)
    line_is_free.set()
    wait_until(lambda: rt.get(cancelled.id).late_outcomes)
    wait_until(lambda: [question.kind for question in rt.wait(late.id).questions] == ["ask"])


def write_failures(rt):
    rt.run(tidy, {"parcel": "P1"}, thread="cleaned up")
    rt.run(tidy, {"parcel": "P2"}, thread="redone")
    answer(rt, "redone", Outcome.retry())
    answer(rt, "redone", Outcome.retry())
    with contextlib.suppress(RunFailed):
        rt.run(share, {"people": 0}, thread="corrected")
    rt.resume(last(rt, "corrected").id, update={"people": 4})
    with contextlib.suppress(RunFailed):
        rt.run(transfer, {}, thread="held")
    rt.submit(transfer, {}, thread="held")


def write_users(rt):
    from opentelemetry.sdk.trace import TracerProvider

    stop = instrument(TracerProvider())
    rt.run(greet, {"name": "Ada"}, thread="labelled", labels=ACME, context=FRENCH)
    stop()
    rt.run(report, {"children": 17}, thread="joining", labels=GLOBEX)
    rt.run(report, {}, thread="orphaned join")
    rt.run(report, {}, thread="joined")
    answer(rt, "joined", "little")
    rt.wait(rt.submit(double, {"number": 1}, thread="deleted", labels=GLOBEX, key="order-6").id)
    rt.delete_thread("deleted")
    rt.run(report, {"children": 1}, thread="erased", labels={"tenant": "initech"})
    rt.erase(labels={"tenant": "initech"})
    rt.store.put(("odd",), "values", VALUES)
    rt.store.put(("offers",), "spring", 10, ttl=HOUR)

    rt.history.upsert_agent_team("kitchen", lead_agent_id="chef")
    rt.history.upsert_agent_team_member("porter", team_id="kitchen", name="porter")
    rt.history.upsert_agent_team_task("wash", team_id="kitchen", title="Wash \x00 up")


def write_agents(rt, elsewhere):
    for thread in ("detached", "settled", "hold", "rung"):
        rt.run(clerk, "Refund me", thread=thread)
    for thread in ("detached", "settled"):
        rt.run(clerk, "Any news?", thread=thread, on_busy="steer")
    rt.run(clerk, "Refund it all", thread="unread")
    answer(rt, "unread", True)
    rt.run(clerk, "Any news?", thread="unread", on_busy="steer")
    for thread in ("detached", "unread"):
        rt.resume(last(rt, thread).id, update={"summary": ""})  # an edit stores a snapshot
    answer(rt, "settled", True)
    elsewhere.submit(clerk, "Wait a moment", thread="hold", on_busy="steer")
    answer(rt, "hold", True)
    interruptions.append(lambda: elsewhere.submit(clerk, "One more thing", thread="reopened", on_busy="steer"))
    rt.run(clerk, "Hello", thread="reopened")
    rt.run(clerk, "Get organised", thread="organised")
    wait_until(lambda: rt.questions(thread="organised"))


def write_mail(rt):
    """The Runtime has no code, so all this stays in the mail or the queue."""
    rt.cancel(last(rt, "undo requested").id, undo=True)
    rt.signal("signalled", "paid", "by card")
    answer(rt, "patched", "yes")
    rt.cancel(last(rt, "orphaned join").questions[0].run_id)
    rt.submit(clerk, "Any news?", thread="rung", on_busy="steer", key="message-1", limits=Limits(steps=50))
    rt.submit(greet, {"name": "Bo"}, thread="queued", labels=ACME, context=FRENCH, key="order-7", priority=5)
    rt.submit(double, {"number": 3}, thread="delayed", at=timedelta(hours=1))
    rt.cancel(rt.submit(double, {"number": 0}, thread="dropped").id)


def lose_notice(notice):
    logging.disable()  # or each notice would print a traceback
    raise ConnectionError("the chat is down")


def write_runs(workspace, database=None):
    def open_runtime(**options):
        return runtime(workspace, database, **options)

    unlucky.update(["print", "P1", "P2", "wire", "dispatch"])
    restore_a_backup(workspace, database)
    write_schedules(open_runtime)
    with open_runtime(notify=lambda notice: None) as rt:  # from now on, notices are stored
        rt.run(deadline, {}, thread="deadline")
    with open_runtime(later=2) as rt:
        rt.recover()
        for amount in (5, 0):
            rt.signal("pruned", "amount", amount)
        rt.run(till, {}, thread="pruned")
        rt.prune(keep_last=1)
    write_changed_code(open_runtime)
    with open_runtime() as rt, open_runtime(graphs=[]) as elsewhere:
        for write in (write_undos, write_waits, write_failures, write_users):
            write(rt)
        write_agents(rt, elsewhere)
    with open_runtime(graphs=[], notify=lose_notice) as rt:
        write_mail(rt)


def die_in_a_step(workspace, database=None):
    fatal.add("render")
    rt = runtime(workspace, database)
    if runs := rt.runs(thread="poison"):
        rt.wait(runs[0].id)
    rt.run(poison, {}, thread="poison")


def die_in_an_undo(workspace, database=None):
    fatal.add("unbook train after train done")
    notifying = threading.Event()

    async def hang(notice):
        notifying.set()
        await asyncio.Event().wait()

    with runtime(workspace, database, later=1, notify=hang) as rt:
        notifying.wait()
        answer(rt, "killed in an undo", Outcome.done("car found"))


DEATHS = [*["die_in_a_step"] * 3, "die_in_an_undo"]  # after two deaths, a run is tried alone
