"""Many agents at once, whose model takes 100 ms a call: python -m tests.bench.crowd [AGENTS ...]

Each makes ten tool calls and then answers. A step is a model's call or a tool's. Its overhead is the time from the end
of the agent's previous step to its start, which has the commits in it, and any wait for the processor.
"""

import asyncio
import sys
import tempfile
import time
from statistics import quantiles

from perdure import Agent, AsyncRuntime, Context

from .ours import Caller
from .workloads import message

TOOL_CALLS, MODEL_SECONDS = 10, 0.1


async def crowd(workspace, agents):
    ended, overheads = {}, []

    def begin(name):
        if name in ended:
            overheads.append(time.perf_counter() - ended[name])

    class Slow(Caller):
        async def complete(self, request):
            begin(name := request.messages[0].content)
            ended[name] = time.perf_counter() + MODEL_SECONDS  # when the reply comes, however late the loop notices
            await asyncio.sleep(MODEL_SECONDS)
            return await super().complete(request)

    async def lookup(i: int, ctx: Context) -> str:
        """Look up record i."""
        begin(ctx.thread)
        ended[ctx.thread] = time.perf_counter()
        return message(i)["content"]

    agent = Agent("agent", model=Slow(TOOL_CALLS), tools=[lookup])
    async with AsyncRuntime(workspace, [agent]) as rt:
        await rt.history.list_sessions()
        start = time.perf_counter()
        runs = await asyncio.gather(*(rt.run(agent, str(n), thread=str(n)) for n in range(agents)))
        assert (await rt.history.list_sessions(status="completed")).total == agents
        seconds = time.perf_counter() - start
    assert len(overheads) == agents * 2 * TOOL_CALLS and all(run.output == "done" for run in runs)
    percentiles = quantiles(overheads, n=100)
    return agents * (2 * TOOL_CALLS + 1) / seconds, percentiles[49], percentiles[98]


if __name__ == "__main__":
    print("| Agents | Steps a second | p50 overhead, ms | p99 overhead, ms |\n|--:|--:|--:|--:|")
    for count in map(int, sys.argv[1:] or (10, 100, 1000)):
        with tempfile.TemporaryDirectory() as folder:
            rate, p50, p99 = asyncio.run(crowd(folder, count))
        print(f"| {count:,} | {rate:,.0f} | {p50 * 1000:.1f} | {p99 * 1000:.1f} |", flush=True)
