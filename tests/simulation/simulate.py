"""Runs random programs on the real engine under simulated time and faults, and judges what comes of each.

python -m tests.simulation.simulate COUNT [--first SEED] [--jobs N] [--trace]
    [--undo | --background | --steer | --equal]
"""

import argparse
import gc
import hashlib
import sys
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from perdure_graph.definition.shape import load_networkx

from .busy_threads import BusyThreads
from .equal_calls import EqualCalls
from .process import shortcuts_at_random, sqlite_in_memory
from .single_run import SingleRun
from .steered_runs import SteeredRuns
from .timeline import EPOCH
from .undone_runs import BackgroundRuns, UndoneRuns

SEEDS_IN_A_SHARE = 100
ONLY = {"undo": UndoneRuns, "background": BackgroundRuns, "steer": SteeredRuns, "equal": EqualCalls}


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)
    digest: int = 0  # of every journal's bytes, and of every effect, answer and fault with its time
    seconds: float = 0

    def add(self, other):
        self.counts.update(other.counts)
        self.failures += other.failures
        self.digest ^= other.digest
        self.seconds += other.seconds


def simulate(seeds, backend=None, *, only=None, show_trace=False):
    """A history for each seed. `backend` is any empty `Backend`; by default, SQLite in memory."""
    if backend is None:
        with sqlite_in_memory() as backend:
            return simulate(seeds, backend, only=only, show_trace=show_trace)
    load_networkx()  # or the first history of a process would spend some of its luck on that
    report = Report()
    with _collecting_by_hand():
        for seed in seeds:
            report.add(_one(seed, backend, only, show_trace))
            gc.collect(0)
    return report


def kind_of(seed):
    rare = {7: UndoneRuns, 10: EqualCalls, 13: SteeredRuns, 19: BackgroundRuns}
    return BusyThreads if seed % 3 == 2 else rare.get(seed % 24, SingleRun)


def _one(seed, backend, only, show_trace):
    kind, flag = (ONLY[only], f" --{only}") if only else (kind_of(seed), "")
    began, history, failures = time.process_time(), kind(seed, backend), []
    try:
        with shortcuts_at_random(seed):
            history.run()
    except Exception as error:
        what = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
        failures.append(f"{what}\n  Replay it: python -m tests.simulation.simulate 1 --first {seed}{flag} --trace")
    trace = history.world.trace
    for at, *what in sorted(trace, key=lambda event: event[0]) if show_trace else ():
        print(f"{(at - EPOCH) * 1000:10.3f} ms ", *(part.decode() if type(part) is bytes else part for part in what))
    digest = int.from_bytes(hashlib.blake2b(repr(trace).encode(), digest_size=8).digest())
    return Report(Counter(history.counts, histories=1), failures, digest, time.process_time() - began)


@contextmanager
def _collecting_by_hand():
    """Left to itself, the collector would finalize what a dead process left at a moment that no seed decides."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # its coroutines are closed with no loop
        gc.disable()
        try:
            yield
        finally:
            gc.collect()
            gc.enable()
            sys.unraisablehook = hook


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("count", type=int, help="how many histories to compare, one for each seed")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share them")
    for name in ONLY:
        parser.add_argument(
            f"--{name}", dest="only", action="store_const", const=name, help="only histories of this kind"
        )
    parser.add_argument("--trace", action="store_true", help="print every record, effect, answer and fault")
    options = parser.parse_args()
    seeds, report = range(options.first, options.first + options.count), Report()
    if options.jobs == 1 and (options.trace or len(seeds) <= SEEDS_IN_A_SHARE):
        report = simulate(seeds, only=options.only, show_trace=options.trace)
        print(*report.failures, sep="\n", end="\n" * bool(report.failures))
    else:
        shares = [seeds[start : start + SEEDS_IN_A_SHARE] for start in range(0, len(seeds), SEEDS_IN_A_SHARE)]
        with ProcessPoolExecutor(options.jobs) as pool:
            for share in pool.map(partial(simulate, only=options.only), shares):
                print(*share.failures, sep="\n", end="\n" * bool(share.failures), flush=True)
                report.add(share)
    for what, count in report.counts.most_common():
        print(f"{count:12,} {what}")
    print(f"{len(report.failures):,} of {len(seeds):,} histories failed. Their traces' digest is {report.digest:016x}.")
    print(f"CPU: {report.seconds:.1f} s", file=sys.stderr)
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
