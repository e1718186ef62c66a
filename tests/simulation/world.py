"""What surrounds the engine: a program's nodes, the service that their steps call, and bad luck."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from typing import Annotated, NamedTuple
from unittest.mock import patch

from pydantic import BaseModel

from perdure import START, Command, Graph, Outcome, Retry, Send, StepFailed, append, current_step
from perdure_checkpoint._threads import running_loop
from perdure_graph import _plan
from perdure_graph._catalog import Catalog

from .programs import STEPS, fold, label_of
from .timeline import Timeline

MOST_OF_A_FAULT = 3  # of each kind in one history, so that it ends

_schema = cache(_plan.StateSchema)  # every program has the same state, whose validators are slow to build


class State(BaseModel):
    log: Annotated[list[str], append] = []
    digest: Annotated[int, fold] = 0
    flag: bool | None = None


class Flaky(Exception):
    """Bad luck in a node, or a reply that was lost after the effect."""


class Declined(Exception):
    """Bad luck before the effect."""


class Refused(Exception):
    """The outcome of a step that its node catches."""


class Odds(NamedTuple):
    """Each history draws its own, so that some have much of one fault and none of another."""

    death: float  # for each callback
    freeze: float  # that a death is only apparent
    lost_commit: float
    snapshot: float
    failure: float

    @staticmethod
    def draw(luck):
        choices = [0, 0.003, 0.01, 0.03], [0, 0.4, 0.8], [0, 0.005, 0.03], [0, 0.03, 0.2], [0, 0.04, 0.15]
        return Odds(*map(luck.choice, choices))


class World:
    def __init__(self, program, backend):
        self.program, self.backend = program, backend
        self.luck = random.Random(f"{program.seed} luck")
        self.timeline, self.odds = Timeline(self.luck), Odds.draw(self.luck)
        self.processes, self.counts, self.trace = [], Counter(), []
        self.ledger = {}  # the label and outcome of each effect, by its idempotency key
        self.entries = []  # of tasks into their nodes: run, task, label, time, and whether the process was disowned
        self.unsent = []  # signals that a task has begun to wait for
        self._results = {}
        self.child = Graph("child", State)
        self._add_node(self.child, "part", self._part)
        self.child.add_conditional_edges(START, lambda state: [Send("part", label) for label in state.log], ["part"])
        self.graph = self._graph()
        self.catalog = Catalog(partial(nullcontext, backend), ())  # code alone, so processes may share it
        with patch.object(_plan, "StateSchema", _schema):
            self.catalog.add_all([self.graph, self.child])

    def note(self, *what):
        self.trace.append((self.timeline.now, *what))

    def require(self, condition, complaint):
        """Raising would only hand the complaint to the engine, as a node's failure."""
        if not condition:
            self.timeline.errors.append(AssertionError(complaint))

    def strikes(self, fault, odds):
        if self.luck.random() >= odds or self.counts[fault] >= MOST_OF_A_FAULT:
            return False
        self.counts[fault] += 1
        self.note(fault)
        return True

    def outcome(self, key):
        """What an honest person says of a step in doubt: nothing, as long as its call may yet take effect."""
        if key in self.ledger:
            receipt = self.ledger[key][1]
            return Outcome.done(receipt) if receipt else Outcome.failed("Refused")
        return None if any(process.may_yet_call(key) for process in self.processes) else Outcome.retry()

    def _add_node(self, graph, name, fn, to=()):
        luck = self.luck
        retry = Retry(attempts=2, delay=luck.choice([0, 0.002])) if luck.random() < 0.7 else None
        timeout = 0.008 if luck.random() < 0.1 else None
        graph.add_node(name, _plain(fn) if luck.random() < 0.25 else fn, to=to, retry=retry, timeout=timeout)

    def _graph(self):
        program, graph = self.program, Graph("simulated", State)
        for name in program.nodes:
            self._add_node(graph, name, partial(self._node, name), program.targets(name, "goto"))
        for a, b, kind in program.edges:
            if kind == "always":
                graph.add_edge(a, b)
            elif kind == "router" and b == program.targets(a, kind)[0]:
                graph.add_conditional_edges(a, partial(self._router, a), program.targets(a, kind))
        return graph

    def _router(self, name, state):
        route = as_route(self.program.choose(name, "router", list(state.log)))
        return asyncio.sleep(self.timeline.lag(), route) if self.luck.random() < 0.1 else route

    async def _node(self, name, given, ctx):
        seen = list(given.log) if isinstance(given, State) else [given]
        await self._task(ctx, label_of(name, seen))
        return Command(self.program.update(name, seen), as_route(self.program.choose(name, "goto", seen)))

    async def _part(self, label, ctx):
        await self._task(ctx, label)
        return {"log": [label]}

    async def _task(self, ctx, label):
        process = self.timeline.current.process
        self.entries.append((ctx.run_id, ctx._attempt.task.id, label, self.timeline.now, process.disowned))
        self.counts["tries of plain nodes"] += isinstance(ctx, Blocking)
        self.note("task", ctx.run_id, label, "in process", self.processes.index(process))
        await self._perform(ctx, label)
        await self._dawdle()
        if self.strikes("failed nodes", self.odds.failure):
            raise Flaky

    async def _perform(self, ctx, label):
        for act in self.program.script(label):
            await self._dawdle()
            place = (ctx.run_id, ctx._attempt.task.id, act.label)
            result = await (self._step(ctx, act) if act.kind in STEPS else self._other(ctx, act, place))
            self.require(self._results.setdefault(place, result) == result, f"{act.label} changed its result on replay")

    async def _other(self, ctx, act, place):
        match act.kind:
            case "ask":
                answer = await ctx.ask(act.label)
                self.require(answer.startswith(f"{act.label} "), f"{act.label} got the answer {answer}")
                return answer
            case "signal":
                if (place, "asked") not in self._results:
                    self._results[place, "asked"] = True
                    self.unsent.append(act.label)
                return await ctx.wait_for(act.label)
            case "sleep":
                await ctx.sleep(0.01)
            case "now":
                await ctx.now()
            case "gather" if isinstance(ctx, Blocking):
                for part in act.parts:
                    await self._perform(ctx, part)
            case "gather":
                await asyncio.gather(*(self._perform(ctx, part) for part in act.parts))
            case "child":
                run = await ctx.run(self.child, {"log": act.parts})
                self.require(run.state.log == act.parts * 2, f"{act.label} got the state {run.state}")
                return run.id

    async def _step(self, ctx, act):
        call = partial(self._call_plain if act.plain else self._call, act)
        try:
            receipt = await ctx.step(
                act.kind,
                (lambda *_: call()) if act.plain else _ignoring_arguments(call),
                *([] if act.anonymous else [act.label]),
                idempotent=act.kind == "idempotent",
                recover=self._recover if act.kind == "recover" else None,
                retry=Retry(delay=0.001, on=Declined) if act.kind == "retry" else None,
                timeout=0.002 if act.timed else None,
            )
        except StepFailed as error:
            if "Refused" not in str(error):
                raise
            self.require(act.kind == "refused", f"{act.label} got another step's error")
        else:
            self.require(receipt.startswith(f"{act.label} "), f"{act.label} got the result {receipt}")
            return receipt

    async def _recover(self, key):
        self.counts["calls of recover="] += 1
        outcome = self.outcome(key)
        await self._dawdle()
        return outcome

    async def _call(self, act):
        calls, step = self.timeline.current.process.calls, current_step()
        calls.append(step.key)
        self._tempt_fate()
        try:
            await self._dawdle()
            if act.kind == "recover":
                await step.note_operation(act.label)
            receipt = self._call_plain(act)
            await self._dawdle()
            return receipt
        finally:
            calls.remove(step.key)

    def _call_plain(self, act):
        key = current_step().key
        self._tempt_fate()
        if self.strikes("steps that failed before their effect", self.odds.failure):
            raise Declined
        self.note("effect", act.kind, act.label, key)
        self.require(act.kind == "idempotent" or key not in self.ledger, f"the effect {act.label} happened twice")
        self.counts["idempotent repeats" if key in self.ledger else "effects"] += 1
        receipt = None if act.kind == "refused" else f"{act.label} at {self.timeline.now}"
        self.ledger[key] = (act.label, receipt)
        if self.strikes("steps that failed after their effect", self.odds.failure):
            raise Flaky
        if not receipt:
            raise Refused
        return receipt

    def _tempt_fate(self):
        """A step is over in a few callbacks, so an end that comes at random would seldom come there."""
        loop = self.timeline.current
        if loop.fuse > 0 and self.luck.random() < 0.12:
            loop.fuse = self.luck.randint(1, 3)

    async def _dawdle(self):
        if (roll := self.luck.random()) < 0.4 and running_loop():
            await asyncio.sleep(self.timeline.lag() if roll < 0.25 else 0)


class Blocking:
    """A plain node's `ctx`, for code that was written to await it."""

    def __init__(self, ctx):
        self._ctx, self._attempt, self.run_id = ctx, ctx._attempt, ctx.run_id

    def __getattr__(self, name):
        async def call(*args, **options):
            return getattr(self._ctx, name)(*args, **options)

        return call


def _plain(node):
    """An async node as a plain one. In a thread it awaits nothing that would suspend it, so one `send` finishes it."""

    def run(given, ctx):
        try:
            node(given, Blocking(ctx)).send(None)
        except StopIteration as end:
            return end.value

    return run


def _ignoring_arguments(call):
    async def step(*_):
        return await call()

    return step


def as_route(chosen):
    return chosen and [Send(*item) if isinstance(item, tuple) else item for item in chosen]
