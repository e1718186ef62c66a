"""What durability adds to pydantic-ai's agent, which makes 200 tool calls in turn: on Perdure, and on DBOS.

python -m tests.bench.frameworks [--systems bare perdure dbos]
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

CALLS = 200


def agent_with(capabilities, tool):
    """Its model is scripted: it calls the tool as often as the prompt says, and then answers."""
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, UsageLimits
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    async def model(messages, info):
        made, wanted = len(messages) // 2, int(messages[0].parts[-1].content)
        part = ToolCallPart("fetch", {"page": made}) if made < wanted else TextPart(str(made))
        return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=20))

    agent = Agent(FunctionModel(model), name="reader", tools=[tool], capabilities=capabilities)

    async def read(calls: int) -> int:
        return int((await agent.run(str(calls), usage_limits=UsageLimits(request_limit=None))).output)

    return read


async def fetch(page: int) -> str:
    return f"{page:04} " * 200


async def timed(run, calls):
    await run(2)  # which leaves imports and schemas outside the clock
    wall, cpu = time.perf_counter(), time.process_time()
    assert await run(calls) == calls
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


async def bare(folder, calls):
    return await timed(agent_with([], fetch), calls)


async def perdure(folder, calls):
    from perdure import AsyncRuntime, workflow
    from perdure.integrations.pydantic_ai import PerdureDurability

    read = workflow(agent_with([PerdureDurability()], fetch))

    async def run(calls):
        output = (await rt.run(read, {"calls": calls})).output
        await rt.history.list_sessions()  # so that history is written inside the clock
        return output

    async with AsyncRuntime(folder, [read]) as rt:
        return await timed(run, calls)


async def dbos(folder, calls):
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{folder}/dbos.sqlite", "log_level": "ERROR"})
    read = DBOS.workflow()(agent_with([DBOSDurability()], DBOS.step()(fetch)))  # or else it would not record the tool
    DBOS.launch()
    return await timed(read, calls)


SYSTEMS = {system.__name__: system for system in (bare, perdure, dbos)}


def measure(system, calls):
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        seconds = asyncio.run(SYSTEMS[system](folder, calls))
        return seconds | {"bytes": sum(path.stat().st_size for path in Path(folder).rglob("*"))}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.frameworks", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one, CALLS)), flush=True)
        os._exit(0)  # DBOS's threads would keep the process
    results = defaultdict(list)
    for _ in range(options.rounds):
        for system in dict.fromkeys(["bare", *options.systems]):
            printed = subprocess.check_output([sys.executable, "-m", "tests.bench.frameworks", "--one", system])
            results[system].append(json.loads(printed.splitlines()[-1]))
    print("| System | Seconds | Added | CPU seconds | Added | MB on disk |\n|---|--:|--:|--:|--:|--:|")
    for system, rounds in results.items():
        cells = [system]
        for clock in ("wall", "cpu"):
            added = median(each[clock] - base[clock] for each, base in zip(rounds, results["bare"], strict=True))
            cells += [f"{median(each[clock] for each in rounds):.2f}", f"{added:.2f}"]
        print(f"| {' | '.join(cells)} | {median(each['bytes'] for each in rounds) / 1e6:.2f} |")


if __name__ == "__main__":
    main()
