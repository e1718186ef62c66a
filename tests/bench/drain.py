"""Workers killed at random while they drain a queue: `python -m tests.bench.drain [--workers N] [--runs N]`.

Each run reserves in an idempotent step, pays in a step that must not repeat, and has a child run notify in another.
Effects are lines in a file, which `recover=` consults as it would a bank. At random moments, a random worker that
is at work gets SIGKILL and is replaced. Then the journal and the effects must both say that each run
finished exactly once.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

from perdure import START, AsyncRuntime, Graph, Outcome, Runtime, append, current_step


class Order(BaseModel):
    number: int
    log: Annotated[list[str], append] = []


class Effects:
    def __init__(self, folder):
        self.path = folder / "effects"
        self.path.touch()

    async def make(self, kind, number):
        await asyncio.sleep(0.005)
        with self.path.open("a") as file:
            file.write(f"{kind} {number} {current_step().key} {os.getpid()}\n")
        await asyncio.sleep(0.005)
        return kind

    def read(self):
        return [line.split() for line in self.path.read_text().splitlines()]

    def count(self):
        return self.path.read_bytes().count(b"\n")

    def look_up(self, key):
        line = next((line for line in self.path.read_text().splitlines() if key in line), None)
        return Outcome.done(line.split()[0]) if line else Outcome.retry()


def step_node(kind, idempotent=False):
    async def node(state, ctx):
        options = {"idempotent": True} if idempotent else {"recover": ctx.deps.look_up}
        return {"log": [await ctx.step(kind, ctx.deps.make, kind, state.number, **options)]}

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


def drain(folder, workers, runs, kills=50, concurrency=16):
    """Returns figures about the drain, or raises AssertionError."""
    effects, rng = Effects(folder), random.Random(0)

    def start():
        command = [sys.executable, "-m", "tests.bench.drain", "--serve", folder, "--concurrency", str(concurrency)]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2])

    async def submit():
        async with AsyncRuntime(folder) as rt:
            return await asyncio.gather(*(rt.submit(order, {"number": number}) for number in range(runs)))

    submitted = asyncio.run(submit())
    # Counted in effects and not in seconds, so that a slow machine gets as many kills as a fast one.
    moments = sorted(rng.sample(range(1, 3 * runs * 9 // 10), kills), reverse=True)
    began, crew = time.monotonic(), [start() for _ in range(workers)]
    with Runtime(folder, [order]) as rt:
        try:
            while rt.runs(status="pending", limit=1) or rt.runs(status="running", limit=1):
                time.sleep(0.01)
                assert all(worker.poll() is None for worker in crew), "a worker ended by itself"
                if not moments or effects.count() < moments[-1]:
                    continue
                busy = {int(pid) for *_, pid in effects.read()[-workers * concurrency :]}
                if working := [worker for worker in crew if worker.pid in busy]:
                    crew.remove(victim := rng.choice(working))
                    victim.kill()
                    victim.wait()
                    crew.append(start())
                    moments.pop()
        finally:
            for worker in crew:
                worker.kill()
                worker.wait()
        seconds = time.monotonic() - began
        takeovers = sum(check_journal(rt, run) for run in submitted)
        assert len(rt.runs()) == 2 * runs, "a run has two children, or none"
        assert rt.verify() == []
    repeats = check_effects(effects.read(), runs)
    return {
        "seconds": round(seconds, 1),
        "kills": kills - len(moments),
        "takeovers": takeovers,
        "idempotent repeats": repeats,
    }


def check_journal(rt, submitted):
    """Returns how often the run was taken over from a dead worker."""
    run = rt.get(submitted.id)
    assert (run.status, run.state.log) == ("completed", ["reserve", "pay", "notify"]), (run, run.error, run.questions)
    events = list(rt.events(run.id))
    finished = [event.node for event in events if event.kind == "task" and event.status == "completed"]
    assert finished == ["reserve", "pay", "send", "notify"], (run, finished)
    statuses = Counter(event.status for event in events if event.kind == "run" and event.run_id == run.id)
    assert statuses["completed"] == 1, (run, statuses)
    return statuses["running"] - 1


def check_effects(lines, runs):
    """Returns how often the idempotent step was repeated, which it may be only with the same key."""
    for kind in ("pay", "notify"):
        assert sorted(int(line[1]) for line in lines if line[0] == kind) == list(range(runs)), f"{kind} was not once"
    reservations = [(int(number), key) for kind, number, key, _ in lines if kind == "reserve"]
    assert sorted(number for number, _ in set(reservations)) == list(range(runs)), "a key changed"
    return len(reservations) - runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--concurrency", type=int, default=16, help="runs that each worker executes at once")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        with Runtime(options.serve, [order], deps=Effects(options.serve)) as rt:
            rt.work(options.concurrency)
        return
    with tempfile.TemporaryDirectory() as folder:
        figures = drain(Path(folder), options.workers, options.runs, options.kills, options.concurrency)
    print(f"{options.workers} workers finished each of {options.runs:,} runs exactly once.")
    for name, value in figures.items():
        print(f"{name:>20}  {value}")


if __name__ == "__main__":
    main()
