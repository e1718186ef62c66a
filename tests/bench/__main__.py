"""Runs the workloads on each system in turn, round after round, and prints the medians as a table."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median

from .chart import draw
from .one import in_new_process
from .workloads import SIZES

SYSTEMS = {
    "floor": SIZES,
    "perdure-async": SIZES,
    "perdure": SIZES,
    "perdure-pydantic-async": ["loop", "chat", "fanout", "many"],  # an agent's state is always a model
    "perdure-pydantic": ["loop", "chat", "fanout", "many"],
    "langgraph": SIZES,
    "langgraph-delta": ["chat"],
    "dbos": ["loop", "chat", "fanout", "many"],
    "burr": ["loop", "chat"],
}


def ratio(above, below):
    """The median of each round's own ratio, since the machine's speed drifts between rounds."""
    return median(a["seconds"] / b["seconds"] for a, b in zip(above, below, strict=True))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every workload's size")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--chart", type=Path, help="also draw the times in this SVG file")
    options = parser.parse_args()
    systems, times = list(dict.fromkeys(["floor", *options.systems])), defaultdict(dict)
    print("| Workload | System | Seconds | Times the floor | Times LangGraph's speed | MB on disk |")
    print("|---|---|--:|--:|--:|--:|")
    for workload in options.workloads:
        n, results = round(SIZES[workload] * options.scale), defaultdict(list)
        for _ in range(options.rounds):
            for system in (system for system in systems if workload in SYSTEMS[system]):
                results[system].append(in_new_process(system, workload, n))
        for system, rounds in results.items():
            seconds, size = (median(result[key] for result in rounds) for key in ("seconds", "bytes"))
            times[workload][system] = seconds
            speed = f"{ratio(results['langgraph'], rounds):.1f}" if "langgraph" in results else ""
            cells = workload, system, f"{seconds:.3f}", f"{ratio(rounds, results['floor']):.2f}", speed
            print(f"| {' | '.join(cells)} | {size / 1e6:.2f} |", flush=True)
    if options.chart:
        options.chart.write_text(draw(times))


if __name__ == "__main__":
    main()
