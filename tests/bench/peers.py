"""The benchmark's workloads on other libraries, and on bare SQLite (the floor). `db` is a file or a URL."""

import asyncio
import json
import operator
import sys
import time
from contextlib import AsyncExitStack
from typing import Annotated, TypedDict

from .workloads import STEPS_PER_RUN, message, timed


def floor(workload, n, db):
    """One fsynced transaction per step; parallel work shares a transaction."""
    import apsw

    con = apsw.Connection(db)
    con.pragma("journal_mode", "wal")
    con.pragma("synchronous", "full")
    con.execute("create table log(id integer primary key, body)")
    batches = {
        "loop": lambda: ([{"n": i}] for i in range(n)),
        "chat": lambda: ([message(i)] for i in range(n)),
        "fanout": lambda: [[{"n": i} for i in range(n)]],
        "many": lambda: ([{"n": s}] * n for s in range(STEPS_PER_RUN)),
        "agent": lambda: ([row] for i in range(n) for row in ({"call": i}, message(i))),
    }[workload]

    def write():
        for batch in batches():
            with con:
                con.executemany("insert into log(body) values(?)", ((json.dumps(r),) for r in batch))

    seconds, _ = timed(write)
    con.close()
    return seconds


def saver_for(db, use_async=False):
    if db.startswith("postgresql:"):
        from langgraph.checkpoint.postgres import PostgresSaver as Saver
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver as AsyncSaver
    else:
        from langgraph.checkpoint.sqlite import SqliteSaver as Saver
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver as AsyncSaver
    return (AsyncSaver if use_async else Saver).from_conn_string(db)


def langgraph_agent(n, db):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    def lookup(i: int) -> str:
        """Look up record i."""
        return message(i)["content"]

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **kwargs):
            return self

        def _generate(self, messages, stop=None, **kwargs):
            i = len(messages) // 2
            calls = [{"name": "lookup", "args": {"i": i}, "id": f"call-{i}"}] if i < n else []
            return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])

    config = {"configurable": {"thread_id": "0"}, "recursion_limit": 2 * n + 10}
    with saver_for(db) as saver:
        saver.setup()
        agent = create_agent(Scripted(), [lookup], checkpointer=saver)
        seconds, out = timed(lambda: agent.invoke({"messages": [("user", "go")]}, config, durability="sync"))
    assert len(out["messages"]) == 2 * n + 2
    return seconds


def langgraph(workload, n, db, delta=False, pooled=False):
    if workload == "agent":
        return sys.exit("no agent workload is written for delta channels") if delta else langgraph_agent(n, db)

    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph import END, START, StateGraph
    from langgraph.types import Send

    reducer = DeltaChannel(lambda old, writes: old + [x for w in writes for x in w]) if delta else operator.add

    class State(TypedDict):
        n: int
        items: Annotated[list, reducer]

    steps = STEPS_PER_RUN if workload == "many" else n
    builder = StateGraph(State)
    if workload == "fanout":
        builder.add_node("work", lambda i: {"items": [i]})
        builder.add_node("join", lambda s: {"n": len(s["items"])})
        builder.add_conditional_edges(START, lambda s: [Send("work", i) for i in range(n)])
        builder.add_edge("work", "join")
    else:

        def step(s):
            return {"n": s["n"] + 1} | ({"items": [message(s["n"])]} if workload == "chat" else {})

        async def astep(s):
            return step(s)

        async def aroute(s):
            return route(s)

        def route(s):
            return "step" if s["n"] < steps else END

        builder.add_node("step", astep if workload == "many" else step)
        builder.add_edge(START, "step")
        builder.add_conditional_edges("step", aroute if workload == "many" else route)

    def config(thread):
        return {"configurable": {"thread_id": str(thread)}, "recursion_limit": steps + 10}

    async def many():
        async with AsyncExitStack() as stack:
            saver = await stack.enter_async_context(saver_for(db, use_async=True))
            await saver.setup()
            graphs = [builder.compile(checkpointer=saver)] * n
            if pooled:
                from psycopg_pool import AsyncConnectionPool

                pool = AsyncConnectionPool(db, min_size=20, kwargs={"autocommit": True, "prepare_threshold": 0})
                await (await stack.enter_async_context(pool)).wait()
                graphs = [builder.compile(checkpointer=type(saver)(pool)) for _ in range(n)]
            start = time.perf_counter()
            outs = await asyncio.gather(*(graphs[t].ainvoke({"n": 0}, config(t), durability="sync") for t in range(n)))
            assert all(out["n"] == steps for out in outs)
            return time.perf_counter() - start

    if workload == "many":
        return asyncio.run(many())
    with saver_for(db) as saver:
        saver.setup()
        graph = builder.compile(checkpointer=saver)
        seconds, out = timed(lambda: graph.invoke({"n": 0}, config(0), durability="sync"))
    assert out["n"] == n
    return seconds


def dbos(workload, n, db):
    from dbos import DBOS

    url = db if db.startswith("postgresql:") else f"sqlite:///{db}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def step(i):
        return message(i) if workload in ("chat", "agent") else i

    @DBOS.workflow()
    def sequence(count):
        return len([step(i) for i in range(count)])

    @DBOS.step()
    def model(i):
        return {"role": "assistant", "tool_calls": [{"name": "lookup", "args": {"i": i}}] if i < n else []}

    @DBOS.workflow()
    def agent():
        """DBOS has no agent of its own, so this is the least that one would do."""
        messages = [model(0)]
        while calls := messages[-1]["tool_calls"]:
            messages += [step(calls[0]["args"]["i"]), model(len(messages) // 2 + 1)]
        return len(messages) // 2

    @DBOS.step()
    async def astep(i):
        return i

    @DBOS.workflow()
    async def asequence(count):
        return len([await astep(i) for i in range(count)])

    @DBOS.workflow()
    async def fanout(count):
        return len(await asyncio.gather(*(astep(i) for i in range(count))))

    async def many():
        return len(await asyncio.gather(*(asequence(STEPS_PER_RUN) for _ in range(n))))

    DBOS.launch()
    calls = {"fanout": lambda: asyncio.run(fanout(n)), "many": lambda: asyncio.run(many()), "agent": agent}
    seconds, count = timed(calls.get(workload, lambda: sequence(n)))
    DBOS.destroy()
    assert count == n
    return seconds


def burr(workload, n, db):
    from burr.core import ApplicationBuilder, action, default, expr
    from burr.core.persistence import SQLitePersister

    if workload not in ("loop", "chat"):
        sys.exit(f"no {workload} workload is written for burr")

    @action(reads=["n"], writes=["n", "items"])
    def step(state):
        if workload == "chat":
            state = state.append(items=message(state["n"]))
        return state.update(n=state["n"] + 1)

    @action(reads=[], writes=[])
    def done(state):
        return state

    persister = SQLitePersister.from_values(db)
    persister.connection.execute("pragma journal_mode=wal")
    persister.initialize()
    app = (
        ApplicationBuilder()
        .with_actions(step=step, done=done)
        .with_transitions(("step", "step", expr(f"n < {n}")), ("step", "done", default))
        .with_state(n=0, items=[])
        .with_entrypoint("step")
        .with_state_persister(persister)
        .build()
    )
    seconds, (_, _, state) = timed(lambda: app.run(halt_after=["done"]))
    persister.cleanup()
    assert state["n"] == n
    return seconds


SYSTEMS = {
    "floor": floor,
    "langgraph": langgraph,
    "langgraph-delta": lambda *args: langgraph(*args, delta=True),
    "langgraph-pool": lambda *args: langgraph(*args, pooled=True),
    "dbos": dbos,
    "burr": burr,
}
