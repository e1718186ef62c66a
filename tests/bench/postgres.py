"""Steps a second on one PostgreSQL server: python -m tests.bench.postgres

It starts a server with PostgreSQL's defaults, fsync included, and gives each measurement a new process and a new
database. Every system commits a step before it starts the next. Perdure also brings its history up to date inside
the clock. LangGraph's saver uses one connection at a time, so `langgraph-pool` gives each run a saver on a shared pool.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.postgres.servers import Postgres

from .workloads import SIZES, STEPS_PER_RUN

SYSTEMS = {
    "perdure-async": SIZES,
    "perdure": SIZES,
    "langgraph": SIZES,
    "langgraph-delta": ["chat"],
    "langgraph-pool": ["many"],
    "dbos": SIZES,
}
STEPS = {"many": STEPS_PER_RUN, "agent": 2}  # for each unit of a workload's size


def measure(system, workload, n, url):
    if not system.startswith("perdure"):
        from . import peers

        return peers.SYSTEMS[system](workload, n, url)
    from .ours import perdure

    with tempfile.TemporaryDirectory() as folder:
        return perdure(workload, n, Path(folder, "unused"), use_async=system == "perdure-async", database=url)


def in_new_process(server, system, workload, n):
    server.sql("CREATE DATABASE bench")
    server.sql("CHECKPOINT")  # so that none pays for another's writes
    command = [sys.executable, "-m", __spec__.name, "--one", system, workload, str(n), server.url(database="bench")]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{system} failed on {workload}. `make bench` installs the other libraries.\n{done.stderr}")
    server.sql("DROP DATABASE bench WITH (FORCE)")
    return float(done.stdout.splitlines()[-1])


def compare(server, systems, workload, n, rounds):
    times = defaultdict(list)
    for _ in range(rounds):
        for system in (system for system in systems if workload in SYSTEMS[system]):
            times[system].append(in_new_process(server, system, workload, n))
    fastest = min(
        (name for name in times if not name.startswith("perdure")), key=lambda s: median(times[s]), default=""
    )
    for system, seconds in times.items():
        # The median of each round's own ratio, since the machine's speed drifts between rounds.
        lead = fastest and f"{median(peer / own for peer, own in zip(times[fastest], seconds, strict=True)):.2f}"
        print(f"| {workload} | {system} | {n * STEPS.get(workload, 1) / median(seconds):,.0f} | {lead} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.postgres", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every workload's size")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        system, workload, n, url = options.one
        return print(measure(system, workload, int(n), url))
    with Postgres(fsync=True) as server:
        print(f"PostgreSQL {server.sql('SHOW server_version')[0][0]}, over a Unix socket\n")
        print("| Workload | System | Steps a second | Times the fastest peer's |\n|---|---|--:|--:|")
        for workload in options.workloads:
            compare(server, options.systems, workload, round(SIZES[workload] * options.scale), options.rounds)


if __name__ == "__main__":
    main()
