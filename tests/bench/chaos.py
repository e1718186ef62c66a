"""Workers on PostgreSQL through kills, a freeze and a crash of the server: python -m tests.bench.chaos [--runs N]

Each run reserves in an idempotent step, pays in a step that must not repeat, and has a child run notify in another.
Effects are lines in a file. While the queue drains, workers that are at work get SIGKILL and are replaced, one gets
SIGSTOP until its runs have been taken over and then SIGCONT, and the server crashes and stays down for over a lease.

No step has `recover=`, which could not tell a frozen call from one that never happened. So a step that was cut short
asks, and is answered from the file once the faults are over. Then the journal and the effects must both say that each
run finished exactly once.
"""

import argparse
import asyncio
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from perdure import START, AsyncRuntime, Graph, Outcome, Runtime
from tests.postgres.servers import Postgres
from tests.support import eventually

from .drain import Effects, Order, check_effects, check_journal


def step_node(kind, idempotent=False):
    async def node(state, ctx):
        return {"log": [await ctx.step(kind, ctx.deps.make, kind, state.number, idempotent=idempotent)]}

    return node


notice = Graph("notice", Order)
notice.add_node("send", step_node("notify"))
notice.add_edge(START, "send")

order = Graph("order", Order)
order.add_node("reserve", step_node("reserve", idempotent=True))
order.add_node("pay", step_node("pay"))
order.add_node("notify", notice)
order.add_edge(START, "reserve")
order.add_edge("reserve", "pay")
order.add_edge("pay", "notify")


class Chaos:
    def __init__(self, server, folder, lease, concurrency):
        self.server, self.folder, self.lease, self.concurrency = server, folder, lease, concurrency
        self.url, self.effects, self.luck = server.url(lease=lease), Effects(folder), random.Random(0)
        self.crew, self.figures = [], Counter()

    def hire(self):
        options = ["--serve", self.folder, self.url, "--concurrency", str(self.concurrency)]
        with open(self.folder / "log", "a") as log:
            command = [sys.executable, "-m", "tests.bench.chaos", *options]
            self.crew.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=log))

    def has_lease(self, worker):
        return self.server.sql("SELECT 1 FROM perdure.owners WHERE process LIKE %s", f"% {worker.pid}@%")

    def holds_runs(self, worker):
        query = "SELECT 1 FROM perdure.owners JOIN perdure.runs ON owner = token WHERE process LIKE %s LIMIT 1"
        return self.server.sql(query, f"% {worker.pid}@%")

    def kill(self, worker):
        self.crew.remove(worker)
        worker.kill()
        worker.wait()
        self.hire()

    def freeze(self, worker):
        worker.send_signal(signal.SIGSTOP)
        eventually(lambda: not self.holds_runs(worker))
        time.sleep(self.lease / 2)  # for the others to go on with its runs
        worker.send_signal(signal.SIGCONT)
        # With a new token, it has stopped all that it did under the old one.
        eventually(lambda: self.has_lease(worker))

    def restart(self, worker):
        eventually(lambda: all(map(self.has_lease, self.crew)))  # since one that is starting would give up at once
        self.server.stop()
        time.sleep(1.2 * self.lease)
        self.server.start()

    def drain(self, rt, faults):
        """`faults` come at counts of effects and not at times, so that a slow machine gets as many as a fast one."""
        while any(rt.runs(status=status, limit=1) for status in ("pending", "running")):
            time.sleep(0.01 if faults else 0.1)
            assert all(worker.poll() is None for worker in self.crew), (self.folder / "log").read_text()
            due = faults and self.effects.count() >= faults[0][0]
            if due and (working := [worker for worker in self.crew if self.holds_runs(worker)]):
                _, fault = faults.pop(0)
                getattr(self, fault)(self.luck.choice(working))
                self.figures[f"{fault}s"] += 1

    def run(self, workers, runs, kills):
        """Returns figures, or raises AssertionError."""

        async def submit():
            async with AsyncRuntime(self.folder, database=self.url) as rt:
                return await asyncio.gather(*(rt.submit(order, {"number": number}) for number in range(runs)))

        submitted, began = asyncio.run(submit()), time.monotonic()
        moments = self.luck.sample(range(1, 2 * runs), kills)
        faults = sorted([(runs // 4, "restart"), (runs // 2, "freeze"), *((moment, "kill") for moment in moments)])
        with Runtime(self.folder, database=self.url) as rt:
            try:
                for _ in range(workers):
                    self.hire()
                self.drain(rt, faults)
                time.sleep(0.2)  # for any call that was under way as its worker thawed
                while rt.runs(status="waiting", limit=1) or rt.runs(status="running", limit=1):
                    for question in rt.questions():
                        outcome = self.effects.look_up(question.key)
                        rt.answer(question.id, outcome)
                        self.figures["steps found done" if outcome != Outcome.retry() else "steps found undone"] += 1
                    time.sleep(0.1)
            finally:
                for worker in self.crew:
                    worker.kill()
                    worker.wait()
        self.figures["seconds"] = round(time.monotonic() - began)
        with Runtime(self.folder, [order], database=self.url) as rt:
            self.figures["resumptions"] = sum(check_journal(rt, run) for run in submitted)
            assert len(rt.runs()) == 2 * runs, "a run has two children, or none"
            assert rt.history.list_sessions(status="completed").total == 2 * runs, "history lacks a run"
            assert rt.verify() == []
        assert "deadlock" not in self.server.log
        self.figures["idempotent repeats"] = check_effects(self.effects.read(), runs)
        return self.figures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.chaos", description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--lease", type=float, default=2)
    parser.add_argument("--concurrency", type=int, default=16, help="runs that each worker executes at once")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        folder, url = options.serve
        with Runtime(Path(folder, "unused"), [order], database=url, deps=Effects(Path(folder))) as rt:
            return rt.work(options.concurrency)
    with Postgres(fsync=True) as server, tempfile.TemporaryDirectory() as folder:
        chaos = Chaos(server, Path(folder), options.lease, options.concurrency)
        figures = chaos.run(options.workers, options.runs, options.kills)
    print(f"{options.workers} workers finished each of {options.runs:,} runs exactly once.")
    for name, value in figures.items():
        print(f"{name:>20}  {value}")


if __name__ == "__main__":
    main()
