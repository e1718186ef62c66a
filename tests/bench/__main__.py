"""Runs the workloads on each system in turn, round after round, and prints the medians as a table."""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from statistics import median

from .workloads import SIZES

SYSTEMS = {
    "floor": SIZES,
    "perdure": SIZES,
    "perdure-async": SIZES,
    "langgraph": SIZES,
    "langgraph-delta": ["chat"],
    "dbos": ["loop", "chat", "fanout", "many"],
    "burr": ["loop", "chat"],
}


def measure(system, workload, n):
    command = [sys.executable, "-m", "tests.bench.one", system, workload, str(n)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{system} failed on {workload}. `make bench` installs the other libraries.\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every workload's size")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    systems = list(dict.fromkeys(["floor", *options.systems]))
    print("| Workload | System | Seconds | Times the floor | MB on disk |\n|---|---|--:|--:|--:|")
    for workload in options.workloads:
        n, results = round(SIZES[workload] * options.scale), defaultdict(list)
        for _ in range(options.rounds):
            for system in (system for system in systems if workload in SYSTEMS[system]):
                results[system].append(measure(system, workload, n))
        floor = median(result["seconds"] for result in results["floor"])
        for system, rounds in results.items():
            seconds, size = (median(result[key] for result in rounds) for key in ("seconds", "bytes"))
            print(
                f"| {workload} {n:,} | {system} | {seconds:.3f} | {seconds / floor:.1f} | {size / 1e6:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
