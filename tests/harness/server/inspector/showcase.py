"""Graphs and agents that give each page of the inspector something to show. Only the models' words are scripted."""

import asyncio
import os
import random
import signal
import time
from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from perdure import END, START, Agent, Graph, Image, Limits, Message, Retry, RunFailed, Runtime, Send, add, append, tool
from perdure.testing import ScriptedModel, call
from perdure.toolsets import Plan
from perdure_session import Session

_tried = set()


def fails_once(what):
    if what not in _tried:
        _tried.add(what)
        raise ConnectionError("the service answered 503")


def takes(seconds, **update):
    async def node(state):
        await asyncio.sleep(seconds)
        return update

    return node


def find_order(order: str) -> dict:
    """Look an order up."""
    return {"order": order, "item": "Pour-over kettle", "cents": 8900, "delivered": "three days ago"}


@tool(approval=True)
def issue_refund(order: str, cents: int, note: str = "") -> str:
    """Pay money back to the customer.

    Args:
        cents: At most what was paid.
    """
    return f"Refunded {cents} cents on {order}"


def script(*replies, name="large-model", price=60):
    return ScriptedModel(replies, name=name, price=price)


support = Agent(
    "support",
    script(
        ["I am sorry about that. Let me look at the order.", call(find_order, order="A-1042")],
        call(issue_refund, order="A-1042", cents=8900, note="The kettle arrived dented."),
        "I have refunded $89.00 for the kettle. It should reach your card within five days.",
    ),
    tools=[find_order, issue_refund],
)
assessor = Agent(
    "assessor", script(call(find_order, order="A-1042"), "Damaged in transit: refund in full."), tools=[find_order]
)
reader = Agent("reader", script("The paper reports a gain on two of three tasks.", name="small-model", price=12))
editor = Agent("editor", script(call("reader", task="Check the second paper."), "The gains are small."), tools=[reader])


class Refund(BaseModel):
    order: str = Field(description="As on the receipt.")
    cents: int = 0
    notes: Annotated[list[str], append] = []
    paid: bool = False


async def check_fraud(state):
    await asyncio.sleep(0.3)
    fails_once(state.order)
    return {"notes": ["No sign of fraud"]}


async def assess(state, ctx):
    await asyncio.sleep(0.25)
    if os.environ.get("SHOWCASE_CRASH"):
        os.kill(os.getpid(), signal.SIGKILL)
    return {"cents": 8900, "notes": [(await ctx.run(assessor, f"Assess order {state.order}.")).output]}


async def pay(state, ctx):
    await asyncio.sleep(0.15)
    if await ctx.approve("issue_refund", {"order": state.order, "cents": state.cents}):
        await ctx.step("refund", asyncio.sleep, 0.3)
        return {"paid": True}


refund = Graph("refund", Refund)
refund.add_node("triage", takes(0.2))
refund.add_node("find_order", takes(0.45, notes=["Delivered three days ago"]))
refund.add_node("check_fraud", check_fraud, retry=Retry(delay=0.25))
refund.add_node("assess", assess)
refund.add_node("pay", pay)
refund.add_node("decline", takes(0.1))
for edge in [
    (START, "triage"),
    ("triage", "find_order"),
    ("triage", "check_fraud"),
    ("find_order", "assess"),
    ("check_fraud", "assess"),
]:
    refund.add_edge(*edge)
refund.add_conditional_edges("assess", lambda state: "pay" if state.cents else "decline", ["pay", "decline"])


class Tally(BaseModel):
    done: Annotated[int, add] = 0
    rounds: Annotated[int, add] = 0


async def embed(page):
    await asyncio.sleep(random.Random(page).lognormvariate(-1.5, 0.5))
    if page % 97 == 5:
        fails_once(page)
    return {"done": 1}


crawl = Graph("crawl", Tally)
crawl.add_node("list_pages", takes(0.2))
crawl.add_node("embed", embed, retry=Retry(delay=0.2))
crawl.add_node("build_index", takes(0.3))
crawl.add_edge(START, "list_pages")
crawl.add_conditional_edges("list_pages", lambda state: [Send("embed", page) for page in range(1000)], ["embed"])
crawl.add_edge("embed", "build_index")


async def sign_off(state, ctx):
    await ctx.ask("Release 4.2 to everyone?", bool)


PATHS = """plan>fetch>lint>merge_checks fetch>types>merge_checks fetch>unit_tests>coverage>merge_checks
fetch>licences>merge_checks plan>changelog>translate>proofread>bundle merge_checks>build>linux>package
build>macos>notarize>package build>windows>sign_binary>package package>smoke_test fix>build
bundle>stage>canary>watch_errors bundle>docs_site>sign_off sign_off>publish>announce publish>close_tickets
publish>retry_upload roll_back>post_mortem"""
paths = [path.split(">") for path in PATHS.split()]
release = Graph("release", Tally)
for name in dict.fromkeys(name for path in paths for name in path):
    release.add_node(
        name,
        sign_off if name == "sign_off" else takes(random.Random(name).uniform(0.02, 0.12), rounds=int(name == "fix")),
    )
for edge in [(START, "plan"), *(edge for path in paths for edge in pairwise(path))]:
    release.add_edge(*edge)
release.add_conditional_edges("smoke_test", lambda state: "bundle" if state.rounds else "fix", ["bundle", "fix"])
release.add_conditional_edges("watch_errors", lambda state: "sign_off", ["sign_off", "roll_back"])
release.add_conditional_edges("retry_upload", lambda state: END, ["retry_upload", END])


def one_node(name, fn, **options):
    graph = Graph(name, Tally)
    graph.add_node(fn.__name__, fn, **options)
    graph.add_edge(START, fn.__name__)
    return graph


class Guest(BaseModel):
    name: str
    diet: Literal["any", "vegetarian", "vegan"] = "any"


class Company(BaseModel):
    name: str
    vat_number: str = ""


class Booking(BaseModel):
    city: str
    arrival: date
    nights: int = Field(2, ge=1, description="Up to a fortnight.")
    room: Literal["single", "double", "suite"]
    breakfast: bool = True
    bill_to: Company | None = None
    guests: list[Guest] = []


async def plan_trip(state, ctx):
    await ctx.ask("Where should the team stay for the spring meeting?", Booking)


async def charge(state, ctx):
    async def charge_card(customer, cents) -> str:
        await asyncio.sleep(5)

    await ctx.step("charge_card", charge_card, "cus_481", 12_000)


async def survey(state, ctx):
    await asyncio.gather(*(ctx.run(reader, f"Summarise paper {n}.") for n in range(3)))
    await ctx.run(editor, "Write the digest.")


class Ledger(BaseModel):
    invoices: list[dict] = []
    total: Annotated[int, add] = 0


async def post_invoice(invoice, ctx):
    def exchange_rate(currency):
        return 1

    def book(invoice, rate):
        return invoice["cents"] * rate

    rate = await ctx.step("exchange_rate", exchange_rate, invoice["currency"], idempotent=True)
    return {"total": await ctx.step("book", book, invoice, rate, idempotent=True)}


ledger = Graph("ledger", Ledger)
ledger.add_node("post_invoice", post_invoice)
ledger.add_conditional_edges(START, lambda state: [Send("post_invoice", i) for i in state.invoices], ["post_invoice"])


async def await_parcel(state, ctx):
    await ctx.start(reader, "Read the customs rules.")
    await ctx.wait_for("delivered")


STEPS = {"Read the sales figures": "done", "Draw the chart": "doing", "Write the summary": "todo"}
analyst = Agent(
    "analyst",
    script(
        call("update_plan", goal="A report on March", steps=[{"text": k, "status": v} for k, v in STEPS.items()]),
        ["I will have the figures checked.", call("checker", task="Check the sums for March.")],
        call(issue_refund, order="A-1042", cents=100),
    ),
    "You write short reports for the finance team. Keep a plan, and have figures checked.",
    tools=[Plan(), Agent("checker", script("The sums agree.", name="local-model", price=None)), issue_refund],
)


async def remind(state, ctx):
    await ctx.sleep(3 * 86400)


trip, billing = one_node("trip", plan_trip), one_node("billing", charge, timeout=0.1)
digest, parcel, reminder = one_node("digest", survey), one_node("parcel", await_parcel), one_node("reminder", remind)
graphs = [refund, support, analyst, crawl, release, trip, billing, digest, ledger, parcel, reminder]


def fill(workspace):
    """Make a run of each graph, and a month of spending before them. Returns the runs' ids by name."""
    back, chance = [0], random.Random(1)
    with Runtime(workspace, graphs, clock=lambda: time.time() - back[0]) as rt:
        for day in range(26, 0, -1):
            back[0] = day * 86400
            for _ in range(chance.choice([0, 1, 1, 2, 3])):
                rt.run(digest, {}, labels={"tenant": chance.choice(["acme", "globex"])})
        back[0] = 0
        runs = {graph.name: rt.run(graph, {}) for graph in (crawl, release, digest, reminder, parcel, trip, billing)}
        whose = {"labels": {"tenant": "acme", "user": "u7"}, "context": {"language": "en"}}
        asked = rt.run(support, "My kettle arrived dented. The order is A-1042.", thread="ticket-310", **whose)
        runs["support"] = rt.answer(asked.questions[0].id, True, by="night desk")
        runs["answered"] = asked.questions[0]
        rt.run(support, "The kettle from order A-1042 has a dent in its side.", thread="ticket-311", **whose)
        rt.schedule("nightly digest", digest, {}, cron="0 3 29 2 *", tz="Europe/Paris", labels={"tenant": "acme"})
        chart = Image.from_file(Path(__file__).parents[4] / "docs" / "inspector.png")
        runs["analyst"] = rt.run(analyst, [Message(role="user", content="Report on March.", images=[chart])])
        invoices = [{"number": n, "currency": "EUR", "cent" if n == 2 else "cents": 1200} for n in range(60)]
        try:
            rt.run(ledger, {"invoices": invoices}, limits=Limits(concurrency=2))
        except RunFailed as failure:
            runs["ledger"] = failure.run
        names = dict.fromkeys(["id", "agent_definition_id", "agent_definition_name", "session_key"], "old-helpdesk")
        imported = Session(**names, thread_id="ticket-12", status="completed", started_at=asked.created_at)
        said = {"user": "Do you sell a kettle?", "assistant": "We do, in steel and in glass."}
        rt.history.import_session(imported, [Message(role=role, content=text) for role, text in said.items()])
        for n, plan in enumerate(["free", "team", "team"], 481):
            rt.store.put(("customers", f"cus_{n}"), "profile", {"plan": plan, "seats": n % 7, "tags": ["eu"]})
        rt.store.put(("limits",), "refunds-today", 3, ttl=7200)
    return {name: run.id for name, run in runs.items()}
