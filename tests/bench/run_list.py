"""How the run list scales: `python -m tests.bench.run_list [FOLDER [RUNS]]`.

Executes 100,000 runs in one workspace and 1,000 in another, then makes the same requests of both, turn about, through
the whole ASGI app but no socket. It prints the median CPU time of each, and fails if a ratio is over two. Workspaces
that FOLDER has already are used again.

The rare graph's runs and the named thread's are the oldest, and as many at either size, so that a scan would show.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx2

from perdure import AsyncRuntime, RunFailed
from perdure.server import create_app
from tests.support import chain

RARE, AT_ONCE = 60, 500


async def work(state, ctx):
    if state.total % 13 == 1:
        raise ValueError("one in thirteen fails")
    if state.total % 13 == 2:
        await ctx.ask("One in thirteen waits. Go on?", bool)
    if state.total % 13 == 3:
        await ctx.run(child, {})


child, rare, chat, *common = (chain(work, name=name) for name in ("child", "rare", "chat", "a", "b", "c"))


async def fill(workspace, runs):
    async with AsyncRuntime(workspace) as rt:

        async def run(n):
            with suppress(RunFailed):
                await rt.run(common[n % 3], {"total": n})

        for _ in range(RARE):
            await rt.run(rare, {})
            await rt.run(chat, {}, thread="named")
        for first in range(2 * RARE, runs, AT_ONCE):
            await asyncio.gather(*map(run, range(first, min(first + AT_ONCE, runs))))


async def compare(small, large, rounds=41):
    """For each request, the median seconds of CPU in both workspaces."""
    filters = ["", "children=true", "status=completed", "status=failed", "status=waiting", "status=cancelled"]
    filters += ["graph=a", "graph=rare", "graph=rare&status=completed", "graph=rare&status=failed"]
    filters += ["graph=a&status=cancelled", "thread=named", "thread=named&graph=chat", "cursor={old}"]
    async with AsyncExitStack() as stack:
        sides = []
        for workspace in (small, large):
            rt = await stack.enter_async_context(AsyncRuntime(workspace))
            transport = httpx2.ASGITransport(create_app(rt))
            http = await stack.enter_async_context(httpx2.AsyncClient(transport=transport, base_url="http://localhost"))
            sides.append((http, (await rt.runs(graph="rare", limit=1))[0].id))
        medians = {}
        for request in (f"{path}?{query}".removesuffix("?") for path in ("/api/runs", "/") for query in filters):
            times = [[], []]
            for _ in range(rounds):
                for taken, (http, old) in zip(times, sides, strict=True):
                    began = time.process_time()
                    (await http.get(request.format(old=old))).raise_for_status()
                    taken.append(time.process_time() - began)
            medians[request] = [statistics.median(taken) for taken in times]
        return medians


def main(folder=None, runs=100_000):
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {size: Path(folder or scratch, str(size)) for size in (1000, int(runs))}
        for size, workspace in sizes.items():
            if not workspace.exists():
                asyncio.run(fill(unfinished := workspace.with_suffix(f".{time.time_ns()}"), size))
                unfinished.rename(workspace)
        medians = asyncio.run(compare(*sizes.values()))
    print("| Request | {:,} runs | {:,} runs | Ratio |\n|---|--:|--:|--:|".format(*sizes))
    for request, (small, large) in medians.items():
        print(f"| `{request}` | {small * 1000:.1f} ms | {large * 1000:.1f} ms | {large / small:.2f} |")
    return any(large > 2 * small for small, large in medians.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
