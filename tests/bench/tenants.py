"""How workers share themselves among tenants, on both databases: `python -m tests.bench.tenants [--scale X]`.

The worker is another process, and each run has one node that does nothing. Latency is the time from just before a new
tenant's `submit` until its node starts, while 10,000 runs are queued for another. Throughput is counted over a stretch
of 400 runs. Each case takes its turn in every round, and the backlog is then topped up. The sleeping runs are submitted
with `at=`, which puts them in the queue's indexes just as a timer does. PostgreSQL gets a copy of SQLite's queue.
"""

import argparse
import asyncio
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from datetime import timedelta
from itertools import count, islice
from pathlib import Path
from statistics import median

from perdure import AsyncRuntime, Runtime
from tests.postgres.servers import Postgres
from tests.support import chain

from .filtered_lists import in_postgres

BACKLOG, ASLEEP, TENANTS, STRETCH, AT_ONCE = 10_000, 100_000, 1000, 400, 1000
ONE_CAP, TWO_CAPS = {"tenant": 2}, {"tenant": 2, "user": 1}
# For each queue: how many tenants have its backlog, how many runs sleep beside it, and the caps to compare.
QUEUES = {
    "one tenant": (1, 0, [None, ONE_CAP, TWO_CAPS]),
    "1,000 tenants": (TENANTS, 0, [None, ONE_CAP, TWO_CAPS]),
    "one tenant, 100,000 asleep": (1, ASLEEP, [None, ONE_CAP]),
}


async def starts(state, ctx):
    print(ctx.labels["tenant"], time.time(), flush=True)


job = chain(starts)


async def fill(place, backlog, tenants, asleep):
    async with AsyncRuntime(place[0], database=place[1]) as rt:
        for size, among, at in ((asleep, TENANTS, timedelta(days=1)), (backlog, tenants, None)):
            # A user's runs are next to each other, as after a bulk upload.
            labels = [{"tenant": f"t{n % among}", "user": f"u{n % among}.{10 * n // size}"} for n in range(size)]
            for first in range(0, size, AT_ONCE):
                await asyncio.gather(*(rt.submit(job, {}, labels=each, at=at) for each in labels[first:][:AT_ONCE]))
        await rt.history.list_sessions()  # so that the worker inherits no copying


@contextmanager
def worker(place, per):
    """Gives the tenant and the time of each start, and a list of those that have been read."""
    command, seen = [sys.executable, "-m", __spec__.name, "--serve", json.dumps([*place, per])], []

    def read():
        for tenant, at in map(str.split, process.stdout):
            seen.append((tenant, float(at)))
            yield seen[-1]

    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield read(), seen
        finally:
            process.terminate()
            list(read())


def serve(workspace, database, per):
    with Runtime(workspace, [job], database=database) as rt:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # and so close, which frees its places under the caps
        rt.work(per=per)


def latencies(rt, started, names):
    for name in names:
        began = time.time()
        rt.submit(job, {}, labels={"tenant": name, "user": name})
        yield next(at for tenant, at in started if tenant == name) - began


def measure(place, tenants, all_caps, scale=1.0, rounds=3, probes=5):
    """For each of the caps: the runs a second in each round, and the seconds that each new tenant waited."""
    rates, waits, stretch, numbers = defaultdict(list), defaultdict(list), max(2, round(STRETCH * scale)), count()
    with Runtime(place[0], database=place[1]) as rt:
        for _ in range(rounds):
            for index, per in enumerate(all_caps):
                with worker(place, per) as (started, seen):
                    times = [next(started)[1] for _ in range(stretch + stretch // 4)]
                    rates[index].append(stretch / (times[-1] - times[-stretch]))
                    if per:  # or the new tenant would wait for the whole backlog
                        # Among many tenants each wait uses up a round of the backlog, so there is only one.
                        names = [f"{'az'[n % 2]}{n}" for n in islice(numbers, probes if tenants == 1 else 1)]
                        waits[index] += latencies(rt, started, names)
                asyncio.run(fill(place, len(seen), tenants, 0))
    return [(rates[index], waits[index]) for index in range(len(all_caps))]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.tenants", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--queues", nargs="+", choices=QUEUES, default=list(QUEUES))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options, is_late = parser.parse_args(), False
    if options.serve:
        return serve(*json.loads(options.serve))
    print(
        "| Database | Queue | `per` | Runs a second | New tenant's wait, ms: median, longest |\n|---|---|---|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as scratch, Postgres() as server:
        for number, queue in enumerate(options.queues):
            (tenants, asleep, all_caps), workspace = QUEUES[queue], Path(scratch, str(number))
            asyncio.run(fill((workspace, None), round(BACKLOG * options.scale), tenants, round(asleep * options.scale)))
            for database, url in (("SQLite", None), ("PostgreSQL", in_postgres(workspace, Path(scratch), server))):
                results = measure(
                    (scratch if url else str(workspace), url), tenants, all_caps, options.scale, options.rounds
                )
                for per, (rates, waits) in zip(all_caps, results, strict=True):
                    waited = f"{median(waits) * 1000:,.0f}, {max(waits) * 1000:,.0f}" if waits else ""
                    print(f"| {database} | {queue} | {per or ''} | {median(rates):,.0f} | {waited} |", flush=True)
                    is_late |= tenants == 1 and max(waits, default=0) > 1
    return is_late


if __name__ == "__main__":
    sys.exit(main())
