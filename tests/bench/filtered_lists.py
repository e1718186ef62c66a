"""How filtered lists scale, on both databases: `python -m tests.bench.filtered_lists [--runs N] [--keep FOLDER]`.

Executes 1,000 runs in one workspace and 100,000 in another, and moves copies of both to PostgreSQL. Then it asks each
for the same first pages, turn about, prints the median times, and fails if a ratio is over two.

The shapes are awkward on purpose. The tenant `rare` has only the oldest runs. `huge` has half of all. The other half
has the region `eu`, the graph `shipping`, the word "parcel" and every failure, which `huge` shares in a few old runs.
"""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from operator import attrgetter
from pathlib import Path
from statistics import median

from perdure import Agent, AsyncRuntime, RunFailed, Runtime
from perdure.runtime.recorder.moving import move_workspace
from perdure.testing import ScriptedModel
from tests.postgres.servers import Postgres
from tests.support import chain

PAGE, FEW, AT_ONCE = 20, 25, 500
RARE, HUGE, EU, SPREAD = {"tenant": "rare"}, {"tenant": "huge"}, {"region": "eu"}, {"user": "spread"}
SEARCH, COSTS = "history.search_sessions", "history.cost_by"
LISTS = [
    *(("runs", {"labels": labels}) for labels in (RARE, HUGE, SPREAD, HUGE | SPREAD, HUGE | EU)),
    *(("runs", {"labels": labels, "status": "waiting"}) for labels in (RARE, HUGE)),
    ("runs", {"labels": HUGE, "status": "failed"}),
    ("runs", {"labels": HUGE, "status": "cancelled"}),
    *(("runs", {"labels": HUGE, "graph": graph}) for graph in ("billing", "shipping", "rare")),
    ("runs", {"labels": EU, "graph": "shipping", "status": "waiting"}),
    ("runs", {"labels": EU, "graph": "rare", "status": "waiting"}),
    *(("questions", {"labels": labels}) for labels in (RARE, HUGE, HUGE | EU)),
    *(("questions", {"graph": graph}) for graph in ("rare", "billing")),
    ("questions", {"thread": "named"}),
    *(("questions", {"kind": kind}) for kind in ("approval", "ask")),
    *(("questions", {"text": text}) for text in ("zebra", "invoice", "inv", "invoice parcel", "ancient")),
    *(("questions", {"labels": HUGE, "text": text}) for text in ("invoice", "parcel")),
    ("questions", {"labels": RARE, "text": "about"}),
    *(("history.list_sessions", {"labels": labels}) for labels in (RARE, HUGE, HUGE | EU)),
    *((SEARCH, {"labels": RARE, "query": query}) for query in ("zebra", "about")),
    *((SEARCH, {"labels": HUGE, "query": query}) for query in ("unicorn", "invoice", "parcel")),
    *((COSTS, {"labels": labels, "group": "day"}) for labels in (RARE, HUGE | SPREAD, HUGE)),
]


async def work(state, ctx):
    fate, text = state.value
    if fate == "fails":
        raise ValueError(text)
    if fate == "asks":
        await (ctx.approve("refund", {}, prompt=text) if "zebra" in text else ctx.ask(text))


GRAPHS = {name: chain(work, name=name) for name in ("rare", "billing", "shipping")}
support = Agent("support", ScriptedModel(lambda request: "Noted.", price=1))


def planned(count):
    """Each run's graph, fate, words and labels, oldest first."""
    few = min(FEW, count // 10)
    for fate in ("asks", "talks") * few:
        yield "rare", fate, "zebra", RARE | EU
    for fate in ("asks", "talks", "fails") * few:
        yield "shipping", fate, "invoice parcel unicorn", HUGE | EU
    for n in range(rest := count - 5 * few):
        fate = {0: "asks", 1: "asks", 2: "talks", 3: "talks", 5: "fails"}.get(n % 10, "ends")
        age = "ancient" if n < rest // 10 else "recent"
        if n % 2:
            yield "shipping", fate, f"parcel {age}", {"tenant": f"t{n % 1000}", "user": f"u{n // 20}"} | EU
        else:
            user = SPREAD if n // 2 % (rest // 2 // few) == 0 else {"user": f"u{n // 20}"}
            yield "billing", fate, f"invoice {age}", HUGE | user


async def fill(workspace, count):
    async with AsyncRuntime(workspace) as rt:

        async def run(n, graph, fate, words, labels):
            text, thread = f"About {words} {n}", None if n else "named"
            with suppress(RunFailed) if fate == "fails" else nullcontext():
                if fate == "talks":
                    await rt.run(support, text, labels=labels)
                else:
                    await rt.run(GRAPHS[graph], {"value": [fate, text]}, labels=labels, thread=thread)

        runs = list(enumerate(planned(count)))
        for first in range(0, count, AT_ONCE):
            await asyncio.gather(*(run(n, *plan) for n, plan in runs[first : first + AT_ONCE]))


def filled(folder, count):
    if not (workspace := folder / str(count)).exists():
        asyncio.run(fill(unfinished := folder / f"{count}.{time.time_ns()}", count))
        unfinished.rename(workspace)
    return workspace


def in_postgres(workspace, scratch, server):
    url = server.url(schema=f"moved_{workspace.name}")
    move_workspace(shutil.copytree(workspace, copy := scratch / f"moved {workspace.name}"), url)
    shutil.rmtree(copy)
    server.sql("VACUUM ANALYZE")  # as autovacuum would have done while the runs came in
    return url


def compare(places, rounds):
    """For each list, its median seconds in each place, which is a workspace and a database."""
    with ExitStack() as stack:
        runtimes = [stack.enter_context(Runtime(workspace, database=url)) for workspace, url in places]
        for method, filters in LISTS:
            times, page = [[] for _ in places], {} if method == COSTS else {"limit": PAGE}
            for _ in range(rounds):
                for taken, rt in zip(times, runtimes, strict=True):
                    began = time.perf_counter()
                    attrgetter(method)(rt)(**filters, **page)
                    taken.append(time.perf_counter() - began)
            yield [median(taken) for taken in times]


def measure(folder, scratch, server, sizes, rounds):
    """Each list's name, and its seconds at both sizes on SQLite and then on PostgreSQL."""
    workspaces = [filled(folder, size) for size in sizes]
    on_sqlite = list(compare([(workspace, None) for workspace in workspaces], rounds))
    on_postgres = compare([(scratch, in_postgres(workspace, scratch, server)) for workspace in workspaces], rounds)
    for (method, filters), *times in zip(LISTS, on_sqlite, on_postgres, strict=True):
        given = filters.get("labels", {}) | {name: value for name, value in filters.items() if name != "labels"}
        yield f"`{method.removeprefix('history.')}` {' '.join(f'{name}={given[name]}' for name in given)}", times


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.filtered_lists", description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the workspaces, and use them again")
    options, misses = parser.parse_args(), 0
    print("| First page | SQLite, ms | Ratio | PostgreSQL, ms | Ratio |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch, Postgres() as server:
        sizes = 1000, options.runs
        for name, times in measure(options.keep or Path(scratch), Path(scratch), server, sizes, options.rounds):
            cells = [f"{small * 1000:.1f}, {large * 1000:.1f} | {large / small:.1f}" for small, large in times]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            misses += any(large > 2 * small for small, large in times)
    return misses > 0


if __name__ == "__main__":
    sys.exit(main())
