"""What one step costs in a long function, and one round of a workflow that continues as new.

python -m tests.bench.steps [--dbos]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

from perdure import Runtime, step, workflow

from .one import in_new_process
from .workloads import timed

WINDOW = 200


def identity(i: int) -> int:
    return i


async def async_identity(i: int) -> int:
    return i


def workflows(**options):
    plain, awaitable = step(**options)(identity), step(**options)(async_identity)

    def decorated(n: int):
        return len([plain(i) for i in range(n)])

    def by_ctx(n: int, ctx):
        return len([ctx.step("identity", identity, i, **options) for i in range(n)])

    async def async_decorated(n: int):
        return len([await awaitable(i) for i in range(n)])

    async def async_by_ctx(n: int, ctx):
        return len([await ctx.step("async_identity", async_identity, i, **options) for i in range(n)])

    return {
        "plain @step": decorated,
        "plain ctx.step": by_ctx,
        "async @step": async_decorated,
        "async ctx.step": async_by_ctx,
    }


def seconds_for_steps(form, n, idempotent):
    flow = workflow(workflows(idempotent=idempotent)[form])
    with tempfile.TemporaryDirectory() as folder, Runtime(folder, [flow]) as rt:
        rt.history.list_sessions()
        seconds, (count, _) = timed(lambda: (rt.run(flow, {"n": n}).output, rt.history.list_sessions()))
    assert count == n
    return seconds


@workflow
async def tally(ctx, total: int = 0) -> int:
    await ctx.continue_as_new({"total": await ctx.step("add", async_identity, total + await ctx.wait_for("amount"))})


def rounds(marks, window=WINDOW):
    """For a workflow at each of these rounds, the median seconds of a signal that wakes it. They take turns."""
    with tempfile.TemporaryDirectory() as folder, Runtime(folder, [tally]) as rt:
        for mark in marks:
            rt.run(tally, {}, thread=str(mark))
            for _ in range(mark):
                rt.signal(str(mark), "amount", 1)
        times = defaultdict(list)
        for _ in range(window):
            for mark in marks:
                began = time.perf_counter()
                run = rt.signal(str(mark), "amount", 1)
                times[mark].append(time.perf_counter() - began)
        assert run.state.total == marks[-1] + window
    return {mark: median(each) for mark, each in times.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.steps", description=__doc__)
    parser.add_argument("--dbos", action="store_true", help="also time DBOS, which `make bench` installs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(seconds_for_steps(*json.loads(options.one)))
    times = defaultdict(list)
    for _ in range(options.rounds):
        for form, idempotent in ((form, idempotent) for idempotent in (False, True) for form in workflows()):
            command = [sys.executable, "-m", "tests.bench.steps", "--one", json.dumps([form, 1000, idempotent])]
            times[form + ", idempotent" * idempotent].append(float(subprocess.check_output(command)))
        if options.dbos:
            times["DBOS"].append(in_new_process("dbos", "loop", 1000)["seconds"])
    print("| Call | ms for each of 1,000 |\n|---|--:|")
    for form, each in times.items():
        print(f"| {form} | {median(each):.2f} |", flush=True)
    for mark, seconds in rounds([200, 20_000]).items():
        print(f"A round after {mark:,} takes {seconds * 1000:.2f} ms.")


if __name__ == "__main__":
    main()
