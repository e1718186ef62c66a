"""Kills real processes with SIGKILL at random moments of their work, and counts what was lost or repeated.

    python -m tests.faults.kills 1000 [--seed 0]

Each process is forked from this one, which has imported everything, so a kill costs little more than the work.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

import apsw

from perdure import Runtime
from tests.faults.orders import Log, flaws, graph, judge, serve

ORDERS = [f"order-{number}" for number in range(8)]


def live(folder, orders):
    with closing(Log(path=folder / "log")) as log, Runtime(folder / "workspace", [graph], deps=log) as rt:
        serve(rt, log, orders, at_once=3)


def fork(folder):
    if pid := os.fork():
        return pid
    try:
        live(folder, ORDERS)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill_at_random(pid, log, chance):
    """Kill a process once it has done some more work, or else as it starts. Returns its exit code."""
    if chance.random() < 0.1:
        time.sleep(chance.uniform(0, 0.03))
    else:
        wanted, deadline = log.read_bytes().count(b'["effect"') + chance.randint(1, 8), time.monotonic() + 60
        while log.read_bytes().count(b'["effect"') < wanted:
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
                raise TimeoutError("A process made no progress for a minute.")
            time.sleep(0.0005)
        time.sleep(chance.expovariate(200))
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def executing(folder):
    """The graphs of the runs that the kill cut short. It reads a copy, so that the next process finds the mess."""
    with tempfile.TemporaryDirectory() as copy:
        for path in (folder / "workspace").glob("checkpoints.db*"):
            shutil.copy(path, copy)
        with closing(apsw.Connection(f"{copy}/checkpoints.db")) as con:
            if not con.table_exists(None, "runs"):
                return set()
            return {name for (name,) in con.execute("SELECT graph FROM runs WHERE owner IS NOT NULL")}


def one_workspace(folder, most, chance, counts):
    """Kill and restart a program until it has finished its orders, and return what went wrong."""
    (folder / "log").touch()
    for _ in range(most):
        if (code := kill_at_random(fork(folder), folder / "log", chance)) != -signal.SIGKILL:
            break
        graphs = executing(folder)
        counts["kills"] += 1
        counts["in the middle of a run"] += bool(graphs)
        counts["in the middle of a child run"] += "shipping" in graphs
        counts["in the middle of an agent"] += "clerk" in graphs
    else:
        code = os.waitstatus_to_exitcode(os.waitpid(fork(folder), 0)[1])
    with closing(Log(path=folder / "log")) as log, Runtime(folder / "workspace", [graph]) as rt:
        (lost, repeated), others = judge(log, ORDERS), [f"a process failed with {code}"] if code else flaws(rt, ORDERS)
    unknown = Counter({question: outcome for _, _, question, outcome in log.of("unknown")}.values())
    counts["orders"] += len(ORDERS)
    counts["unknown outcomes that had happened"] += unknown["done"]
    counts["unknown outcomes that had not"] += unknown["retry"]
    counts.update({"lost": len(lost), "repeated": len(repeated), "other faults": len(others)})
    return lost + repeated + others


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kills", type=int)
    parser.add_argument("--seed", type=int, default=0, help="of the moments; the rest of the timing is the OS's")
    options = parser.parse_args()
    chance, counts, failed = random.Random(options.seed), Counter(), False
    with tempfile.TemporaryDirectory() as warm_up:
        live(Path(warm_up), ORDERS[:1])
    while counts["kills"] < options.kills and not failed:
        folder = Path(tempfile.mkdtemp(prefix="perdure-kills-"))
        if failed := one_workspace(folder, options.kills - counts["kills"], chance, counts):
            print(*failed, f"The workspace and its log are in {folder}.", sep="\n", file=sys.stderr)
        else:
            shutil.rmtree(folder)
    for name, count in counts.items():
        print(f"{count:>6}  {name}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
