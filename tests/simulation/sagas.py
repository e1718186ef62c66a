"""The programs of `undone_runs.py`: workflows and graphs whose steps have undos, and the code that performs them.

The graphs are fixed, since they are slow to build. Each is given a label, and performs the script of that label.
"""

import asyncio
import itertools
import random
from contextlib import suppress
from typing import NamedTuple

from perdure import START, Graph, Retry, RunFailed, Send, StepFailed, workflow
from perdure_graph.engine.bindings import stamp_of

from .acts import Blocking
from .bank import STEPS, Bank, Lost, Teller
from .programs import Program
from .service import Declined
from .world import State, World

KINDS = {"step": 12, "ship": 2, "gather": 3, "child": 4, "guard": 4, "undo": 1, "ask": 1, "sleep": 1}
CAUGHT = (Declined, Lost, RunFailed, StepFailed, TimeoutError)


class Act(NamedTuple):
    kind: str
    label: str
    target: object = None  # a step, a graph, or a graph and how it is waited for
    scripts: tuple = ()
    twist: bool = False  # a step, child or gather catches its error, and a guard raises it again


class Sagas(World):
    def __init__(self, seed, backend, kinds):
        self._kinds = kinds
        self._rng, self._numbers = random.Random(f"{seed} sagas"), itertools.count()
        self.scripts = {}  # by the label of a run: a workflow's rounds, or a graph's branches and then its last task
        self._used = {}
        super().__init__(Program(seed, [], [], busy=0), backend)
        self.bank, self.teller = Bank(self), Teller(self)

    def _graphs(self):
        self.graph = self._draw_run("root", 0)
        for graph in self._used.values():
            stamp_of(graph)  # now, or the first history to use this graph would spend some of its luck on that
        return list(self._used.values())

    def _draw_run(self, label, depth):
        rng = self._rng
        form = rng.choice(["workflow", "workflow", "plain workflow", "graph"])
        graph = GRAPHS[form, rng.choice(["stop", "undo"]), rng.random() < 0.4]
        count = 3 if form == "graph" else rng.choice([1, 1, 1, 1, 2])
        most = 1 if count == 3 else 2 if depth or count == 2 else 4
        self.scripts[label] = [self._draw_script(rng.randint((most + 1) // 2, most), depth) for _ in range(count)]
        return self._used.setdefault(graph.name, graph)

    def _draw_script(self, length, depth, barred=()):
        return [self._draw_act(depth, barred) for _ in range(length)]

    def _draw_act(self, depth, barred):
        rng, number = self._rng, next(self._numbers)
        barred = (*barred, *["child", "start"] * (depth == 2), *["child", "start", "gather", "guard"] * (number > 7))
        kinds = {kind: weight for kind, weight in self._kinds.items() if kind not in barred}
        (kind,), twist = rng.choices(list(kinds), kinds.values()), rng.random() < 0.25
        label = f"{kind}{number}"
        match kind:
            case "step":
                return Act(kind, label, rng.choice([each for name, each in STEPS.items() if name != "ship"]), (), twist)
            case "ship":
                return self._ship(label)
            case "child":
                return Act(kind, label, self._draw_run(label, depth + 1), (), twist)
            case "start":
                meanwhile = self._draw_script(rng.randint(0, 1), depth, (*barred, "gather", "guard", "undo"))
                wait = rng.choice(["join", "join", "join briefly", "leave"])
                return Act(kind, label, (self._draw_run(label, depth + 1), wait), [meanwhile], twist)
            case "gather":
                barred = (*barred, "gather", "guard", "undo")
                lanes = [self._draw_script(rng.randint(1, 2), depth, barred) for _ in range(2)]
                return Act(kind, label, None, lanes, twist)
            case "guard":
                body = self._draw_script(rng.randint(1, 2), depth, (*barred, "guard"))
                return Act(kind, label, None, [[*body, self._ship(f"ship{number}")]], rng.random() < 0.6)
        return Act(kind, label)

    def _ship(self, label):
        """Its label says how many of its calls are declined."""
        return Act("step", f"{label} declines {self._rng.choice([0, 1, 1, 2, 9])}", STEPS["ship"])


class Try:
    """One try at a task. `held` has the receipts that it relies on, which it returns."""

    def __init__(self, ctx, *, is_plain=False):
        self.ctx, self.is_plain, self.held = Blocking(ctx) if is_plain else ctx, is_plain, []
        self.process = ctx._attempt.process.threads
        self.world, self.task = self.process.world, (ctx.run_id, ctx._attempt.task.id)

    async def perform(self, label, number):
        world = self.world
        world.note("task", *self.task, label, number, "in process", world.processes.index(self.process))
        await self._perform(world.scripts[label][number], self.held)
        await world.dawdle()
        if world.strikes("failed nodes", world.odds.failure):
            raise Lost
        return self.held

    async def _perform(self, script, held):
        for act in script:
            await self.world.dawdle()
            with suppress(*CAUGHT if act.twist and act.kind in ("step", "child", "start") else ()):
                held += await getattr(self, f"_{act.kind}")(act) or ()
        return held

    async def _step(self, act):
        step = act.target
        timeline = self.world.timeline
        self.world.bank.called.setdefault((*self.task, act.label), []).append((timeline.now, timeline.current.process))
        receipt = await (self.ctx.step(step._name, step, act.label) if self.is_plain else step.aio(act.label))
        self.world.bank.note_return(act.label, receipt)
        return [receipt]

    async def _child(self, act):
        return receipts_of(await self.ctx.run(act.target, input_for(act.target, act.label)))

    async def _start(self, act):
        graph, wait = act.target
        run_id = await self.ctx.start(graph, input_for(graph, act.label))
        held = await self._perform(act.scripts[0], [])
        self.world.counts[f"background children to {wait}"] += 1
        if wait == "leave":
            return held
        try:
            return held + receipts_of(await self.ctx.join(run_id, 0.01 if wait == "join briefly" else None))
        except TimeoutError:
            self.world.counts["joins that timed out"] += 1
            return held

    async def _gather(self, act):
        lanes = (self._perform(script, []) for script in act.scripts)
        if self.is_plain:
            results = [await lane for lane in lanes]
        else:
            results = await asyncio.gather(*lanes, return_exceptions=act.twist)
        for error in (each for each in results if isinstance(each, BaseException) and not isinstance(each, CAUGHT)):
            raise error
        return [receipt for result in results if isinstance(result, list) for receipt in result]

    async def _guard(self, act):
        try:
            await self._perform(act.scripts[0], self.held)
        except CAUGHT:
            await self._undo(act)
            self.world.counts["ctx.undo and then a raise" if act.twist else "ctx.undo and then more work"] += 1
            if act.twist:
                raise

    async def _undo(self, act):
        self.world.bank.undos_asked.append((self.world.timeline.now, self.ctx.run_id))
        await self.ctx.undo()
        self.world.bank.taken_back += [(self.world.timeline.now, receipt) for receipt in self.held]
        self.held.clear()

    async def _ask(self, act):
        await self.ctx.ask(act.label)

    async def _sleep(self, act):
        await self.ctx.sleep(0.005)

    async def round(self, label, number, earlier):
        held = [*earlier, *await self.perform(label, number)]
        if number + 1 < len(self.world.scripts[label]):
            await self.ctx.continue_as_new({"label": label, "number": number + 1, "earlier": held})
        return held


def input_for(graph, label):
    return {"log": [label]} if graph.name.startswith("graph") else {"label": label}


def receipts_of(run):
    return list(run.state.log[1:] if run.graph.startswith("graph") else run.output)


async def _flow(ctx, label: str, number: int = 0, earlier: tuple[str, ...] = ()):
    return await Try(ctx).round(label, number, earlier)


def _plain_flow(ctx, label: str, number: int = 0, earlier: tuple[str, ...] = ()):
    try:
        Try(ctx, is_plain=True).round(label, number, earlier).send(None)
    except StopIteration as end:
        return end.value


async def _branch(given, ctx):
    return {"log": await Try(ctx).perform(*given)}


async def _last(state, ctx):
    return {"log": await Try(ctx).perform(state.log[0], 2)}


def _build(form, on_failure, retries):
    name, retry = f"{form} {'retry ' * retries}{on_failure}", Retry(2, delay=0.001) if retries else None
    if form != "graph":
        return workflow(name=name, retry=retry, on_failure=on_failure)(_flow if form == "workflow" else _plain_flow)
    graph = Graph(name, State, on_failure=on_failure)
    graph.add_node("branch", _branch, retry=retry)
    graph.add_node("last", _last, retry=retry)
    graph.add_conditional_edges(START, lambda state: [Send("branch", [state.log[0], n]) for n in (0, 1)], ["branch"])
    graph.add_edge("branch", "last")
    return graph


GRAPHS = {
    options: _build(*options)
    for options in itertools.product(["workflow", "plain workflow", "graph"], ["stop", "undo"], [False, True])
}
