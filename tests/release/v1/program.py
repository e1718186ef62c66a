"""The program that wrote the files beside it. It stands for a user's code, so it is never changed after the release."""

import contextlib
import enum
import operator
import os
import signal
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, HttpUrl, PrivateAttr

import perdure_session as session
from perdure import (
    END,
    START,
    Agent,
    Approve,
    Command,
    Graph,
    Limits,
    Message,
    Retry,
    RunFailed,
    Runtime,
    Send,
    Usage,
    add,
    append,
    current_step,
    merge,
    tool,
)
from perdure.store import Embeddings
from perdure.testing import ScriptedModel, call

WRITTEN = datetime(2024, 1, 1, tzinfo=UTC)
HOUR = 3600
T = TypeVar("T")

effects = []  # all that this process has done to the outside world


def effect(name: str, *details: Any) -> str:
    effects.append(name)
    return f"{name} done"


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: float


@dataclass
class Line:
    sku: str
    count: int = 1


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")

    lines: list[Line]
    note: str = "none"
    _seen: int = PrivateAttr(0)


class Box(BaseModel, Generic[T]):
    item: T


TYPES = [Colour, Point, Order, Box[int | str], HttpUrl, Message, Usage, session.Message]
VALUES = {
    "json": [None, True, -7, 0.1, 1e16, 1e-7, 'é 漢 🙂 "\\\n\x00', {"a": []}],
    "not json": [2**80, float("inf"), "\ud800", b"\x00\xff", 1 + 2j, Decimal("1.10"), Fraction(1, 3), UUID(int=5)],
    "times": [
        date(2024, 2, 29),
        datetime(2024, 10, 27, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/London")),
        datetime(2024, 1, 1, 0, 0, 0, 5),
        time(9, tzinfo=timezone(timedelta(hours=5.5), "IST")),
        timedelta(-1, 2, 3),
    ],
    "paths": [Path("a/b"), PurePosixPath("/a"), PureWindowsPath("C:/a")],
    "addresses": [
        *map(ip_address, ["192.0.2.1", "::ffff:192.0.2.1"]),
        *map(ip_network, ["192.0.2.0/24", "2001:db8::/32"]),
        *map(ip_interface, ["192.0.2.1/24", "2001:db8::1/32"]),
    ],
    "containers": [(1, (2,)), {1, 2}, frozenset({3}), {1: "a", (2, 3): "b"}, {"$": 1, "@": 2}],
    "classes": [
        Colour.RED,
        Point(1, 2.5),
        Order(lines=[Line("tea")], gift=True),
        Box[int | str](item=1),
        HttpUrl("https://example.com/a"),
    ],
    "ours": [Message(role="user", content="Hello"), Usage(input_tokens=3), session.Message(role="user")],
}


class State(BaseModel):
    log: Annotated[list[str], append] = []
    count: Annotated[int, add] = 0
    facts: Annotated[dict[str, Any], merge] = {}
    highest: Annotated[int, max] = 0
    tags: Annotated[set[str], operator.or_] = set()
    text: str = ""
    order: Order | None = None


def chain(name, *nodes):
    graph, last = Graph(name, State), START
    for node in nodes:
        graph.add_node(node.__name__, node)
        graph.add_edge(last, last := node.__name__)
    return graph


async def charge_then_ask(state, ctx):
    assert await ctx.now() - WRITTEN < timedelta(minutes=1)
    receipt = await ctx.step("charge", effect, "charge", VALUES, await ctx.uuid())
    ctx.emit({"charged": Decimal("9.99")})
    cents = await ctx.ask("How many cents back?", int)
    return {"log": [receipt, await ctx.step("refund", effect, "refund")], "count": cents}


async def delegate(state, ctx):
    done = await ctx.run(counting, {"count": 4})
    child = await ctx.run(asking, {"facts": {"rate": 1e16}})
    return {"log": child.state.log, "count": done.state.count + child.state.count}


def tally(state, ctx):
    ctx.spend(Usage(input_tokens=10, output_tokens=2, cost_usd=0.5), model="abacus")
    return {"count": 1}


async def nap(state, ctx):
    await ctx.step("lock up", effect, "lock up")
    await ctx.sleep(HOUR)
    return {"log": ["woke"]}


async def listen(state, ctx):
    return {"log": [await ctx.wait_for("first"), await ctx.wait_for("second")]}


def wire(fatal: bool) -> str:
    current_step().note_operation(current_step().key)
    effect("wire")
    if fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return "wire done"


def transfer(state, ctx):
    return {"log": [ctx.step("debit", effect, "debit"), ctx.step("wire", lambda: wire(ctx.deps == "fatal"))]}


def look_up(key: str) -> str:
    effects.append("look up")
    raise KeyError(key)


def divide(state, ctx):
    try:
        ctx.step("look up", look_up, "rate")
    except KeyError as error:
        missing = error.args[0]
    return {"log": [missing, ctx.step("reserve", effect, "reserve")], "highest": 100 // state.count}


def fill(state):
    return {"facts": VALUES, "text": "tea " * 20, "order": Order(lines=[Line("tea")]), "tags": {"a"}}


def amend(state):
    order = state.order.model_copy(update={"lines": [Line("tea", 2), Line("cake")]})
    return {"text": state.text + "and cake", "order": order, "tags": {"b"}}


async def branch(number: int, ctx):
    name = await ctx.step("check", effect, f"check {number}")
    if number == 2:
        name += await ctx.ask("Anything to add?")
    return {"log": [name], "count": number, "highest": 10 - number, "facts": {str(number): True}}


def rewrite(state):
    return Command({"count": 1, "text": f"{state.count:04}" * 300}, "rewrite" if state.count < 39 else "sign_off")


async def sign_off(state, ctx):
    return {"log": [await ctx.ask("Who signs?")]}


def flaky() -> str:
    if effect("flaky") and effects.count("flaky") == 1:
        raise ConnectionError("try again")
    return "flaky done"


async def weather(state, ctx):
    """Has been through every kind of wait, and a failure, by the time of its last question."""
    log = [await ctx.step("flaky", flaky, retry=Retry(on=ConnectionError, delay=0))]
    await ctx.sleep(1)
    log += [await ctx.wait_for("go"), *(await ctx.run(asking, {})).state.log]
    log.append((await ctx.approve("ship", {"by": "air"})).arguments["by"])
    return {"log": [*log, str(6 // state.count), await ctx.ask("Anything else?")]}


asking, counting, parent = chain("asking", charge_then_ask), chain("counting", tally), chain("parent", delegate)
sleeping, listening, paying = chain("sleeping", nap), chain("listening", listen), chain("paying", transfer)
failing, holding, veteran = chain("failing", divide), chain("holding", fill, amend), chain("veteran", weather)

parallel = Graph("parallel", State)
parallel.add_node("branch", branch)
parallel.add_node("beside", lambda state: {"log": ["beside"], "highest": 3, "text": "kept"})
parallel.add_node("join", lambda state: {"log": [f"joined {state.count}"]})
parallel.add_conditional_edges(START, lambda state: [Send("branch", number) for number in (1, 2, 3)], ["branch"])
parallel.add_edge(START, "beside")
parallel.add_edge("branch", "join")
parallel.add_edge("beside", "join")
parallel.add_edge("join", END)

looping = Graph("looping", State)
looping.add_node("rewrite", rewrite, to=["rewrite", "sign_off"])
looping.add_node("sign_off", sign_off)
looping.add_edge(START, "rewrite")


def track(order: str) -> str:
    """Say where an order is."""
    return effect("track")


@tool(approval=lambda amount: amount > 50)
def pay_back(order: str, amount: float) -> str:
    """Pay money back."""
    return effect("pay back")


def reply(request):
    effects.append("reply")
    last = request.messages[-1]
    if last.role == "tool":
        return f"Settled: {last.content}."
    if "marmalade" in last.content:
        return [call(track, order="A1"), call(pay_back, order="A1", amount=90.5)]
    return "Quite so."


def summarize(request):
    effects.append("summarize")
    return "They discussed tea."


model = ScriptedModel(reply, price=2)
support = Agent(
    "support",
    model,
    instructions="Be brief.",
    tools=[track, pay_back],
    context_tokens=1200,
    compact=ScriptedModel(summarize),
)


class Chat(BaseModel):
    messages: Annotated[list[Message], append] = []


desk = Graph("desk", Chat)
desk.add_node("support", support.as_node(messages="messages"))
desk.add_edge(START, "support")

GRAPHS = [asking, counting, parent, sleeping, listening, paying, failing, holding, veteran, parallel, looping]
GRAPHS += [support, desk]
TEA = "On the subject of tea, " * 40
COMPLAINT = "My marmalade never came"


def embed(texts):
    effects.extend(f"embed {text}" for text in texts)
    return [["dog" in text, "soup" in text, 0.1] for text in texts]


def runtime(workspace, database=None, *, graphs=GRAPHS, later=0, deps=None):
    return Runtime(
        workspace,
        graphs,
        types=TYPES,
        deps=deps,
        database=database,
        embeddings=Embeddings(embed, fields=["text"], model="topics"),
        clock=lambda: WRITTEN.timestamp() + later,
    )


def write_runs(workspace, database=None):
    with runtime(workspace, database) as rt:
        for _ in range(3):
            rt.run(counting, {}, thread="pruned")
        rt.prune(keep_last=1)
        rt.run(veteran, {}, thread="veteran")
    with runtime(workspace, database, later=2) as rt:
        rt.recover()
        run = rt.answer(rt.signal("veteran", "go", "went").questions[0].id, 1)
        with contextlib.suppress(RunFailed):
            rt.answer(run.questions[0].id, Approve({"by": "sea"}))
        rt.resume(run.id, update={"count": 2})
    with runtime(workspace, database) as rt:
        rt.run(holding, {}, thread="values")
        rt.fork(rt.checkpoints("values")[1].id, {"text": "coffee " * 10}, thread="fork")
        rt.run(asking, {}, thread="question", limits=Limits(steps=50, cost_usd=2.5))
        edited = rt.run(asking, {}, thread="edited")
        rt.resume(edited.id, update={"text": "edited"})
        answered = rt.run(asking, {}, thread="answered")
        rt.run(parent, {}, thread="parent")
        rt.run(parallel, {}, thread="parallel")
        rt.run(looping, {}, thread="snapshot")
        rt.run(sleeping, {}, thread="sleeping")
        rt.run(listening, {}, thread="listening")
        rt.signal("listening", "second", "kept for later")
        rt.submit(counting, {"count": 6, "facts": {"rate": 1e16}}, thread="queued", key="order-7")
        with contextlib.suppress(RunFailed):
            rt.run(failing, {}, thread="failed")
        for text in [*[TEA] * 6, COMPLAINT]:
            rt.run(support, text, thread="agent")
        rt.run(desk, {"messages": [Message(role="user", content=COMPLAINT)]}, thread="desk")

        rt.store.put(("odd", "a\x00b"), "values", VALUES)
        rt.store.put(("cache",), "brief", "soon gone", ttl=HOUR)
        rt.store.put(("notes",), "pet", {"text": "has a dog"})
        rt.store.put(("notes",), "food", {"text": "likes soup"})
        rt.store.increment(("stats",), "visits", 2)
        rt.store.increment(("stats",), "visits", 3)
    with runtime(workspace, database, graphs=[]) as rt:  # without the code, so that the answer stays in the mail
        rt.answer(answered.questions[0].id, 70, by="finance")


def die_in_a_step(workspace, database=None):
    runtime(workspace, database, deps="fatal").run(paying, {}, thread="killed")


SYSTEM = session.Message(role="system", content="Be brief.")
CONVERSATION = [
    session.Message(role="user", content="Find the quince", id="m1", timestamp=WRITTEN),
    session.Message(
        role="assistant",
        id="m2",
        timestamp=WRITTEN,
        model="abacus",
        tool_calls=(session.ToolRequest(id="c1", name="find", arguments='{"what": "quince"}'),),
        usage=session.TokenUsage(input=5, output=2, cost_usd=0.25),
    ),
    session.Message(role="tool", content="Aisle 4", id="m3", timestamp=WRITTEN, tool_call_id="c1", extra={"mine": 1}),
]
TOOLS = [{"name": "find", "description": "Find a thing.", "parameters": {"type": "object"}}]
EVENT = session.EventEnvelope(event_id="e1", sequence=1, timestamp=WRITTEN, event={"said": "hi"})
LOOP_STATE = session.StoredState(thread_id="t", turn_count=2, metadata={"a": [1]}, created_at=WRITTEN)
EXECUTION = session.ToolExecution(
    tool_call_id="c1", thread_id="t", tool_name="find", input={"n": 1}, operation_id="op", started_at=WRITTEN
)


def write_sessions(workspace):
    transcript = session.TranscriptSession(workspace, "chat", agent="finder", prefix=[SYSTEM])
    transcript.commit_turn([session.Message(role="user", content="Compacted away")], tools=TOOLS)
    transcript.commit_turn(CONVERSATION, tools=TOOLS, partial="It is in")

    files = session.FileSessionStore(workspace)
    main = files.set_goal(files.ensure_main().id, "Stock the larder")
    session.rewrite_messages(files.transcript_path(main.id), CONVERSATION)

    with session.SqliteStores(Path(workspace) / "stores.db") as stores:
        stores.messages.replace_history("t", CONVERSATION)
        stores.events.append("t", 1, EVENT)
        stores.events.finish_turn("t", 1)
        stores.states.save(LOOP_STATE)
        stores.tool_executions.record_execution(EXECUTION)
        stores.simple.append("s", SYSTEM)
        stores.simple.log_tool("s", "find", {"n": 1}, "Aisle 4", 12)

    with session.History(workspace, clock=lambda: WRITTEN) as history:
        session.import_path(history, Path(workspace) / "session_raw")
        history.record_session_start("own", "writer", "Writer", "own")
        history.record_message("own", "user", "Crème brûlée 漢字")
        history.upsert_agent_run("job", kind="subagent", status="running", metadata={"n": 1})
        history.append_run_event("job", "started", {"by": "cron"})
        history.upsert_agent_team("team", lead_agent_id="lead")
        history.upsert_agent_team_member("cook", team_id="team", name="cook")
        history.upsert_agent_team_task("bake", team_id="team", title="Bake")
        history.claim_agent_team_task("team", "bake", "cook", "token")
