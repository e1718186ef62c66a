"""Workers on PostgreSQL through kills, a freeze and a crash of the server: python -m tests.bench.chaos [--runs N]

Half the runs are orders. Each reserves in an idempotent step, pays in a step that must not repeat, and has a child run
notify in another. Effects are lines in a file. The other half are an agent's turns, two to a thread, with two tool
calls each. While the queue drains, workers that are at work get SIGKILL and are replaced, one gets SIGSTOP until its
runs have been taken over and then SIGCONT, and the server crashes and stays down for over a lease.
No worker has a folder.

No step has `recover=`, which could not tell a frozen call from one that never happened. So a step that was cut short
asks, and is answered from the file once the faults are over. Then the journal and the effects must both say that each
run finished exactly once, and history must have each message exactly once. Last, processes race for the ledger's tasks,
and each task must have one winner.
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
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from perdure import START, Agent, AsyncRuntime, Graph, Outcome, Runtime, tool
from perdure.testing import ScriptedModel, call
from perdure_session import Claimed, History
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


@tool(idempotent=True)
async def trace(parcel: str) -> str:
    """Find a parcel."""
    await asyncio.sleep(0.005)
    return f"{parcel} is on its way"


def reply(request):
    asked = next(message.content for message in reversed(request.messages) if message.role == "user")
    if (last := request.messages[-1]).role == "user":
        return call(trace, parcel=f"{asked} A")
    return call(trace, parcel=f"{asked} B") if " A " in last.content else f"Found {asked}."


clerk = Agent("clerk", ScriptedModel(reply), tools=[trace])


def check_turn(history, run_id, number):
    """Returns how many messages history has of an agent's turn."""
    asked, messages = f"parcel {number}", history.list_messages(run_id)
    results = [f"{asked} {letter} is on its way" for letter in "AB"]
    assert [message.content for message in messages] == [asked, "", results[0], "", results[1], f"Found {asked}."]
    calls = [(made.message_id, made.tool_output) for made in history.list_tool_calls(run_id)]
    assert calls == [(messages[1].id, results[0]), (messages[3].id, results[1])], (run_id, calls)
    return len(messages)


def claim_all(rt, member):
    """Once told to start, try for every task, and print those that were won."""
    tasks = rt.history.list_agent_team_tasks("crew")
    print("ready", flush=True)
    sys.stdin.read()
    for task in tasks:
        if isinstance(rt.history.claim_agent_team_task("crew", task.id, member, member), Claimed):
            print(task.id)


class Chaos:
    def __init__(self, server, folder, lease, concurrency):
        self.server, self.folder, self.lease, self.concurrency = server, folder, lease, concurrency
        self.url, self.effects, self.luck = server.url(lease=lease), Effects(folder), random.Random(0)
        self.crew, self.figures = [], Counter()

    def start(self, *options, **pipes):
        command = [sys.executable, "-m", "tests.bench.chaos", "--serve", self.folder, self.url, *options]
        with open(self.folder / "log", "a") as log:
            return subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=log, text=True, **pipes)

    def hire(self):
        self.crew.append(self.start("--concurrency", str(self.concurrency)))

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
            time.sleep(0.02 if faults else 0.1)
            assert all(worker.poll() is None for worker in self.crew), (self.folder / "log").read_text()
            due = faults and self.effects.count() >= faults[0][0]
            if due and (working := [worker for worker in self.crew if self.holds_runs(worker)]):
                _, fault = faults.pop(0)
                getattr(self, fault)(self.luck.choice(working))
                self.figures[f"{fault}s"] += 1

    def race(self, history, racers, tasks):
        history.upsert_agent_team("crew", lead_agent_id="lead")
        for number in range(tasks):
            history.upsert_agent_team_task(f"task{number}", team_id="crew", title="Dig")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with ExitStack() as stack:
            crew = {
                f"racer{n}": stack.enter_context(self.start("--claim", f"racer{n}", **pipes)) for n in range(racers)
            }
            for racer in crew.values():
                racer.stdout.readline()
            for racer in crew.values():
                racer.stdin.close()
            won = [(task, member) for member, racer in crew.items() for task in racer.stdout.read().split()]
        assert not any(racer.returncode for racer in crew.values()), (self.folder / "log").read_text()
        assert sorted(won) == sorted((t.id, t.claimed_by_member_id) for t in history.list_agent_team_tasks("crew"))
        self.figures["tasks claimed"], self.figures["racers that won"] = len(won), len({member for _, member in won})

    def check_history(self, history, orders, turns):
        assert history.list_sessions().total == 2 * len(orders) + len(turns), "history has a run too many"
        self.figures["messages"] = sum(check_turn(history, run.id, number) for number, run in enumerate(turns))
        assert self.server.sql("SELECT count(*) FROM perdure.messages") == [(self.figures["messages"],)]
        assert history.search_sessions("found", limit=1).total == len(turns), "a message cannot be searched for"
        ends = "SELECT count(*), count(DISTINCT run_id) FROM perdure.run_events WHERE event_type = 'completed'"
        assert self.server.sql(ends) == [(2 * len(orders) + len(turns),) * 2], "a run ended twice in the ledger"

    def run(self, workers, runs, kills, racers, tasks):
        """Returns figures, or raises AssertionError."""
        pairs = runs // 2

        async def submit():
            async with AsyncRuntime(self.folder / "unused", database=self.url) as rt:
                calls = (
                    (rt.submit(order, {"number": n}), rt.submit(clerk, f"parcel {n}", thread=f"chat{n // 2}"))
                    for n in range(pairs)
                )
                return await asyncio.gather(*chain.from_iterable(calls))

        submitted, began = asyncio.run(submit()), time.monotonic()
        orders, turns = submitted[::2], submitted[1::2]
        moments = self.luck.sample(range(1, 2 * pairs), kills)
        faults = sorted([(pairs // 4, "restart"), (pairs // 2, "freeze"), *((moment, "kill") for moment in moments)])
        with Runtime(self.folder / "unused", database=self.url) as rt:
            try:
                for _ in range(workers):
                    self.hire()
                self.drain(rt, faults)
                time.sleep(0.2)  # for any call that was under way as its worker thawed
                while any(rt.runs(status=status, limit=1) for status in ("pending", "waiting", "running")):
                    for question in rt.questions():
                        outcome = self.effects.look_up(question.key)
                        rt.answer(question.id, outcome)
                        self.figures["steps found done" if outcome != Outcome.retry() else "steps found undone"] += 1
                    time.sleep(0.1)
                self.figures["seconds"] = round(time.monotonic() - began)
                with History(self.url) as history:  # which, unlike `rt.history`, copies nothing itself
                    eventually(lambda: history.list_sessions(status="completed", limit=1).total == 3 * pairs, 600)
                self.figures["seconds with history"] = round(time.monotonic() - began)
            finally:
                for worker in self.crew:
                    worker.kill()
                    worker.wait()
        with Runtime(self.folder / "unused", [order, clerk], database=self.url) as rt, History(self.url) as history:
            self.figures["resumptions"] = sum(check_journal(rt, run) for run in orders)
            assert len(rt.runs(status="completed")) == len(rt.runs()) == 3 * pairs, "a run has two children, or none"
            self.check_history(history, orders, turns)
            self.race(history, racers, tasks)
            assert rt.verify() == []
        assert "deadlock" not in self.server.log
        assert not (self.folder / "unused").exists(), "a process made a folder"
        self.figures["idempotent repeats"] = check_effects(self.effects.read(), pairs)
        return self.figures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.chaos", description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--lease", type=float, default=2)
    parser.add_argument("--concurrency", type=int, default=16, help="runs that each worker executes at once")
    parser.add_argument("--racers", type=int, default=8, help="processes that race for the tasks")
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--claim", help=argparse.SUPPRESS)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        folder, url = options.serve
        with Runtime(Path(folder, "unused"), [order, clerk], database=url, deps=Effects(Path(folder))) as rt:
            return claim_all(rt, options.claim) if options.claim else rt.work(options.concurrency)
    with Postgres(fsync=True) as server, tempfile.TemporaryDirectory() as folder:
        chaos = Chaos(server, Path(folder), options.lease, options.concurrency)
        figures = chaos.run(options.workers, options.runs, options.kills, options.racers, options.tasks)
    print(f"{options.workers} workers finished each of {options.runs:,} runs exactly once.")
    for name, value in figures.items():
        print(f"{name:>20}  {value}")


if __name__ == "__main__":
    main()
