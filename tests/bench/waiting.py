"""What waiting runs cost: `python -m tests.bench.waiting [--runs N] [--keep FOLDER]`.

Fills one workspace with N waiting runs and another with 1,000, through `run`. Half of them wait on a question, a
quarter on a timer and a quarter on a signal. Fresh processes then measure each, turn about, and medians are printed.
The files are in the OS's cache. Filling takes minutes, so `--keep` names a folder to build in once and use again.
Resident memory is read from /proc, so it needs Linux.
"""

import argparse
import asyncio
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from pydantic import BaseModel

from perdure import START, AsyncRuntime, Graph, Runtime

SMALL, AT_ONCE, PAGE, ROUNDS, WORKER_SECONDS = 1000, 500, 50, 7, 2
YEARS = 10 * 365 * 86400


class Ticket(BaseModel):
    number: int


async def hold(state, ctx):
    if state.number % 2:
        await ctx.ask(f"Close ticket {state.number}?", bool)
    elif state.number % 4:
        await ctx.sleep(YEARS)
    else:
        await ctx.wait_for("reply")


ticket = Graph("ticket", Ticket)
ticket.add_node("hold", hold)
ticket.add_edge(START, "hold")


async def fill(workspace, count):
    async with AsyncRuntime(workspace) as rt:
        for first in range(0, count, AT_ONCE):
            numbers = range(first, min(first + AT_ONCE, count))
            runs = await asyncio.gather(*(rt.run(ticket, {"number": number}) for number in numbers))
            assert {run.status for run in runs} == {"waiting"}


def workspace_with(folder, count):
    workspace, partial = folder / str(count), folder / f"{count}.partial"
    if not workspace.exists():
        shutil.rmtree(partial, ignore_errors=True)
        began = time.perf_counter()
        asyncio.run(fill(partial, count))
        partial.rename(workspace)
        print(f"Built {count:,} waiting runs in {time.perf_counter() - began:.0f} s.", flush=True)
    return workspace


def measure(workspace):
    figures = {}

    def timed(name, call):
        began = time.perf_counter()
        result = call()
        figures[f"{name}, ms"] = 1000 * (time.perf_counter() - began)
        return result

    with timed("open", lambda: Runtime(workspace, [ticket])) as rt:
        assert timed("recover()", rt.recover) == []
        assert len(timed(f"first {PAGE} questions", lambda: rt.questions(limit=PAGE))) == PAGE
        worker, cpu = threading.Thread(target=rt.work), time.process_time()
        worker.start()
        time.sleep(WORKER_SECONDS)
        figures["idle worker, % of a core"] = 100 * (time.process_time() - cpu) / WORKER_SECONDS
        status = Path("/proc/self/status").read_text()
        figures["worker's peak resident MiB"] = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    worker.join()
    return figures


def compare(folder, count):
    workspaces = {size: workspace_with(folder, size) for size in (SMALL, count)}
    samples = {size: [] for size in workspaces}
    for _ in range(ROUNDS):
        for size, workspace in workspaces.items():
            command = [sys.executable, "-m", "tests.bench.waiting", "--measure", workspace]
            samples[size].append(json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2])))
    print(f"{'waiting runs':<30}" + "".join(f"{size:>12,}" for size in samples))
    for name in samples[SMALL][0]:
        medians = (statistics.median(sample[name] for sample in taken) for taken in samples.values())
        print(f"{name:<30}" + "".join(f"{median:>12.1f}" for median in medians))
    sizes = (sum(path.stat().st_size for path in workspace.rglob("*.db")) for workspace in workspaces.values())
    print(f"{'on disk with history, MiB':<30}" + "".join(f"{size / 2**20:>12.1f}" for size in sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        compare((options.keep or Path(scratch)).absolute(), options.runs)


if __name__ == "__main__":
    main()
