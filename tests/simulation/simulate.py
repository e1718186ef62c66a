"""Runs a random program on the real engine under random timing and faults, and compares it with the reference.

python -m tests.simulation.simulate FIRST_SEED COUNT
"""

import asyncio
import random
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from typing import Annotated

from pydantic import BaseModel

from perdure import (
    START,
    AlreadyAnswered,
    AsyncRuntime,
    Command,
    Graph,
    Limits,
    Outcome,
    Retry,
    RunFailed,
    Send,
    StorageError,
    append,
    current_step,
)
from perdure_checkpoint._journal import Journal

from .programs import fold, generate
from .reference import Conflict, Interpreter, TooLong


class State(BaseModel):
    log: Annotated[list[str], append] = []
    digest: Annotated[int, fold] = 0
    flag: bool | None = None


class Flaky(Exception):
    pass


class World:
    """The engine's surroundings: effects to count, and a source of bad luck."""

    def __init__(self, program):
        self.program, self.luck, self.effects = program, random.Random(program.seed), Counter()
        self.child = Graph("child", State)
        self.child.add_node("pay", self.pay_when_asked)
        self.child.add_edge(START, "pay")

    async def dawdle(self):
        for _ in range(self.luck.randrange(4)):
            await asyncio.sleep(self.luck.choice([0, 0, 0.001]))

    async def effect(self):
        await self.dawdle()
        self.effects[current_step().key] += 1
        await self.dawdle()

    async def pay_when_asked(self, state, ctx):
        await ctx.ask("go on?", bool)
        await ctx.step("effect", self.effect)

    def node(self, name):
        async def run(given, ctx):
            seen = list(given.log) if isinstance(given, State) else [given]
            manner = random.Random(f"{self.program.seed} {name} {seen}").random()
            if manner < 0.1:
                await ctx.run(self.child, {})
            elif manner < 0.2:
                await self.pay_when_asked(given, ctx)
            else:
                await ctx.step("effect", self.effect)
            await self.dawdle()
            if self.luck.random() < 0.08:
                raise Flaky
            return Command(self.program.update(name, seen), as_route(self.program.choose(name, "goto", seen)))

        return run

    def graph(self):
        program, graph = self.program, Graph("simulated", State)
        for name in program.nodes:
            retry = Retry(attempts=2, delay=0) if self.luck.random() < 0.7 else None
            graph.add_node(name, self.node(name), to=program.targets(name, "goto"), retry=retry)
        for a, b, kind in program.edges:
            if kind == "always":
                graph.add_edge(a, b)
            elif kind == "router" and b == program.targets(a, kind)[0]:
                graph.add_conditional_edges(
                    a,
                    lambda state, a=a: as_route(program.choose(a, "router", list(state.log))),
                    program.targets(a, kind),
                )
        return graph


def as_route(chosen):
    return chosen and [Send(*item) if isinstance(item, tuple) else item for item in chosen]


@contextmanager
def faults(rt, luck):
    """Some commits fail, before or after they reach the disk, and snapshots come at random."""
    backend, take_batch = rt._backend, Journal._take_batch
    transaction = backend.transaction

    @contextmanager
    def unreliable(**options):
        roll = luck.random()
        with transaction(**options):
            yield
            if roll < 0.02:
                raise StorageError("lost before the commit")
        if roll > 0.98:
            raise StorageError("lost after the commit")

    def snapshot_often(journal):
        if luck.random() < 0.2:
            journal._weight = journal._weigh_at = 10**9
        return take_batch(journal)

    backend.transaction, Journal._take_batch = unreliable, snapshot_often
    try:
        yield
    finally:
        backend.transaction, Journal._take_batch = transaction, take_batch


async def drive(rt, world, graph, thread):
    """Do what an operator would, until the run completes or meets a conflict."""
    limits = Limits(concurrency=world.luck.choice([1, 2, 256]))
    for _ in range(10_000):
        with suppress(StorageError, RunFailed):
            runs = await rt.runs(thread=thread)
            if not runs:
                await rt.run(graph, {}, thread=thread, limits=limits)
            elif runs[0].status == "completed" or "ConflictingUpdate" in (runs[0].error or ""):
                return runs[0]
            elif runs[0].status == "waiting" and runs[0].questions:
                question = world.luck.choice(runs[0].questions)
                truth = Outcome.done() if question.key in world.effects else Outcome.retry()
                with suppress(AlreadyAnswered):
                    await rt.answer(question.id, True if question.kind == "ask" else truth)
            elif runs[0].status == "failed":
                assert "Flaky" in runs[0].error, runs[0].error
                await rt.resume(runs[0].id)
            else:
                await rt.recover()
    raise AssertionError("the run never finished")


async def simulate(rt, seed):
    program = generate(seed)
    reference, world = Interpreter(program), World(program)
    try:
        expected = State(**reference.run())
    except Conflict:
        expected = None
    except TooLong:
        return False
    with faults(rt, random.Random(seed)):
        run = await drive(rt, world, world.graph(), f"seed {seed}")
    assert set(world.effects.values()) <= {1}, f"seed {seed}: an effect was repeated"
    assert (run.state if run.status == "completed" else None) == expected, f"seed {seed}: {run.error}"
    assert expected is None or len(world.effects) == reference.tasks, f"seed {seed}: a task ran too often or never"
    return True


async def simulate_all(workspace, seeds):
    """How many of the seeds gave a program to compare."""
    async with AsyncRuntime(workspace) as rt:
        return sum([await simulate(rt, seed) for seed in seeds])


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        compared = asyncio.run(simulate_all(folder, range(first, first + count)))
    print(f"{compared} histories gave the reference's state, and no effect was repeated.")
