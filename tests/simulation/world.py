"""What surrounds the engine: a program's graph, what its nodes have been seen to do, and bad luck."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from typing import Annotated, NamedTuple
from unittest.mock import patch

from pydantic import BaseModel

from perdure import START, Command, Graph, Retry, Send, append
from perdure.store import Store
from perdure_checkpoint.system.threads import running_loop
from perdure_graph.definition import plan
from perdure_graph.engine.catalog import Catalog

from .acts import Blocking, Try
from .deaths import Deaths
from .person import Person
from .programs import fold, label_of
from .service import Flaky, Service
from .tenants import Tenants
from .timeline import Timeline

MOST_OF_A_FAULT = 3  # of each kind in one history, so that it ends

_schema = cache(plan.schema_for)  # every program has the same state, whose validators are slow to build


class State(BaseModel):
    log: Annotated[list[str], append] = []
    digest: Annotated[int, fold] = 0
    flag: bool | None = None


class Odds(NamedTuple):
    """Each history draws its own, so that some have much of one fault and none of another."""

    death: float  # for each callback
    freeze: float  # that a death is only apparent
    lost_commit: float
    snapshot: float
    failure: float
    lost_write: float  # to the store

    @staticmethod
    def draw(luck):
        choices = [0, 0.003, 0.01, 0.03], [0, 0.4, 0.8], [0, 0.005, 0.03], [0, 0.03, 0.2], [0, 0.04, 0.15]
        return Odds(*map(luck.choice, choices), lost_write=luck.choice([0, 0.1, 0.3]))


class World:
    def __init__(self, program, backend):
        self.program, self.backend = program, backend
        self.luck = random.Random(f"{program.seed} luck")
        self.timeline, self.odds = Timeline(self.luck), Odds.draw(self.luck)
        self.processes, self.counts, self.trace = [], Counter(), []
        self.service, self.person, self.deaths = Service(self), Person(self), Deaths(self)
        self.tenants = Tenants(self)
        self.on_commit = lambda: None
        self.entries = []  # of tasks into their nodes: run, task, label, time, and whether the process was disowned
        self.unsent = []  # signals that a task has begun to wait for
        # These are by an act's name, which is its label in one task.
        self.begun = {}  # the act
        self.results = {}  # what it gave, and must give again
        self.branches = {}  # the way that it went, once an effect has followed from that
        self.turns = {}  # which coroutine took each of its turns or jobs, on the last try
        self.verdicts = {}  # what must hold of it once the run has completed
        self.graphs = self._graphs()
        self.catalog = Catalog(partial(nullcontext, backend), (), self.timeline.clock)  # code alone, so it is shared
        with patch.object(plan, "schema_for", _schema):
            self.catalog.add_all(self.graphs)
        self.store = Store._attach(backend.store, self.catalog.shared_codec, self.timeline.clock, None)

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

    async def dawdle(self):
        if (roll := self.luck.random()) < 0.4 and running_loop():
            await asyncio.sleep(self.timeline.lag() if roll < 0.25 else 0)

    def ticket_name(self, label):
        """What the run that has this task was started for."""
        return "the only one"

    def lift_timeouts(self):
        """A node's few milliseconds may never be enough, since the engine gives idle coroutines seconds."""
        for graph in self.graphs:
            nodes = graph._planned().nodes
            nodes |= {name: node._replace(timeout=None) for name, node in nodes.items()}

    def _add_node(self, graph, name, fn, to=()):
        luck = self.luck
        retry = Retry(attempts=2, delay=luck.choice([0, 0.002])) if luck.random() < 0.7 else None
        timeout = 0.008 if luck.random() < 0.1 else None
        graph.add_node(name, _plain(fn) if luck.random() < 0.25 else fn, to=to, retry=retry, timeout=timeout)

    def _graphs(self):
        self.child, self.rival = self._child("child"), self._child("rival")
        self.graph = self._graph()
        return [self.graph, self.child, self.rival, *self._other_graphs()]

    def _child(self, name):
        graph = Graph(name, State)
        self._add_node(graph, "part", self._part)
        graph.add_conditional_edges(START, lambda state: [Send("part", label) for label in state.log], ["part"])
        return graph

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

    def _other_graphs(self):
        return []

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
        self._enter(ctx, label)
        await Try(self, ctx).perform(label)
        await self._leave()

    def _enter(self, ctx, label):
        process = self.timeline.current.process
        self.entries.append((ctx.run_id, ctx._attempt.task.id, label, self.timeline.now, process.disowned))
        self.counts["tries of plain nodes"] += isinstance(ctx, Blocking)
        self.note("task", ctx.run_id, label, "in process", self.processes.index(process))
        self.require(not ctx._attempt.closed, f"the task {label} began after it was given up")
        self.tenants.check_task(ctx, self.ticket_name(label))

    async def _leave(self):
        await self.dawdle()
        if self.strikes("failed nodes", self.odds.failure):
            raise Flaky


def _plain(node):
    """An async node as a plain one. In a thread it awaits nothing that would suspend it, so one `send` finishes it."""

    def run(given, ctx):
        try:
            node(given, Blocking(ctx)).send(None)
        except StopIteration as end:
            return end.value

    return run


def as_route(chosen):
    return chosen and [Send(*item) if isinstance(item, tuple) else item for item in chosen]
