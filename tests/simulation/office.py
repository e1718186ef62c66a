"""The world of `busy_threads.py`: tickets, each of which is one run of a graph or of an agent on a shared thread.

The graph is fixed. Its first task fans out to scripts and jobs, and its last joins them. Every label begins with its
ticket's name and a colon, and each task adds its label to the log.
"""

import asyncio
import random
from collections import defaultdict
from dataclasses import dataclass, field

from perdure import START, Graph, Send

from .acts import Try
from .agents import Agents
from .programs import MAYBE, Act, Program
from .world import State, World

JOBS = {"letter": 6, "agent": 2, "poison": 1}
WAYS = {"submit": 4, "key": 4, "reject": 2, "queue": 2, "replace": 2}  # the last three are `on_busy`
LETTER = "letter"  # the one name of the signals that any run on a thread may take
MOST_KILLS = 25  # by one node: several times what the crash limit allows, since retries and resumes start it over


@dataclass
class Ticket:
    name: str
    thread: str
    graph: Graph
    way: str  # in which it is handed in
    parts: list  # labels
    jobs: list
    priority: int  # these two only if it is submitted
    delay: float
    earliest: float | None = None  # that a delayed one may start
    run_ids: set = field(default_factory=set)  # that callers were given for it

    @property
    def labels(self):
        """Of its tasks, in the order in which their updates merge."""
        return [f"{self.name}:first", *self.parts, *self.jobs, f"{self.name}:last"]


class Office(World):
    def __init__(self, seed, backend):
        super().__init__(Program(seed, [], [], busy=0.3), backend)
        self._rng = rng = random.Random(f"{seed} tickets")
        threads = [f"seed {seed}", f"seed {seed} too"][: rng.choice([1, 1, 2])]
        self.threads = {thread: self.agents.clerk if rng.random() < 0.25 else self.graph for thread in threads}
        self.tickets = {}
        # In a rush, every thread has a ticket queued before any is served, so that priorities matter.
        self.is_rush = len(threads) > 1 and random.Random(f"{seed} rush").random() < 0.3
        for number, way in enumerate(rng.choices(list(WAYS), WAYS.values(), k=rng.choice([2, 2, 3]))):
            thread = rng.choice(threads)
            self.new_ticket(*((threads[number % 2], "submit") if self.is_rush else (thread, way)))
        self.views = defaultdict(list)  # the logs that a run's first task was given, by the run's id
        self.letters = {}  # by value: whether it is sure to have been stored
        self.readers = defaultdict(set)  # of each letter: runs and tasks
        self.mended, self.kills = set(), defaultdict(int)  # by the name of a ticket that has poison
        self.on_poison = None  # called with the process that must die

    def new_ticket(self, thread, way):
        name, rng = f"t{len(self.tickets)}", self._rng
        kinds = rng.choices(list(JOBS), JOBS.values(), k=rng.choice([0, 1, 1]))
        if self.is_rush and not self.tickets and rng.random() < 0.5:  # so that it dies beside another run
            kinds = ["poison"]
        jobs = [f"{name}:{rng.choice(['', '', 'nested '])}{kind}" for kind in kinds]
        parts = [f"{name}:part{number}" for number in range(rng.randint(0 if jobs else 1, 2 - len(jobs)))]
        order = random.Random(f"{self.program.seed} order of {name}")
        priority, delay = order.choice([-1, 0, 0, 1, 2]), order.choice([0, 0, 0, 0.01, 0.2])
        self.tickets[name] = Ticket(name, thread, self.threads[thread], way, parts, jobs, priority, delay)
        return self.tickets[name]

    def ticket_of(self, label):
        return self.tickets[label.partition(":")[0]]

    def ticket_name(self, label):
        return self.ticket_of(label).name

    def _graph(self):
        graph = Graph("office", State)
        self._add_node(graph, "first", self._first)
        self._add_node(graph, "part", self._part)
        graph.add_node("job", self._job)
        self._add_node(graph, "last", self._last)
        graph.add_edge(START, "first")
        graph.add_conditional_edges("first", self._fan_out, ["part", "job"])
        graph.add_edge("part", "last")
        graph.add_edge("job", "last")
        return graph

    def _other_graphs(self):
        self.agents, self.deputy = Agents(self), Graph("deputy", State)
        self.deputy.add_node("job", self._job)
        self.deputy.add_conditional_edges(START, lambda state: Send("job", state.log[0]), ["job"])
        return [self.deputy, self.agents.clerk, self.agents.helper]

    def _fan_out(self, state):
        ticket = self.ticket_of(state.log[-1])
        return [*(Send("part", label) for label in ticket.parts), *(Send("job", label) for label in ticket.jobs)]

    async def _first(self, state, ctx):
        self.views[ctx.run_id].append(list(state.log))
        return await self._part(self.ticket_of(state.log[-1]).labels[0], ctx)

    async def _last(self, state, ctx):
        return await self._part(self.ticket_of(state.log[-1]).labels[-1], ctx)

    async def _job(self, label, ctx):
        self._enter(ctx, label)
        await self.dawdle()
        if "nested" in label:
            await ctx.run(self.deputy, {"log": [label.replace("nested ", "")]})
        elif "agent" in label:
            run = await ctx.run(self.agents.clerk, label)
            self.require(run.output.startswith(f"{label} is done"), f"{label} got the answer {run.output}")
            self.counts["agents as children"] += 1
        elif "letter" in label:
            await self._answer_letter(Try(self, ctx), label)
        elif (name := self.ticket_of(label).name) not in self.mended:
            await self._kill_process(name)
        await self._leave()
        return {"log": [label]}

    async def _answer_letter(self, me, label):
        """Take a signal, and leave time for the run to fail or be cancelled before it acts on it."""
        value = await me.ctx.wait_for(LETTER)
        self.note("read", value, label)
        me.same(Act("signal", label), value)
        self.readers[value].add(me.task)
        await me.ctx.sleep(0.01)
        await self._leave()
        await me.step(Act("once", f"{label}{MAYBE}reply", "argument", seconds=0), "reply")

    async def _kill_process(self, name):
        self.kills[name] += 1
        self.require(self.kills[name] <= MOST_KILLS, f"the poison of {name} goes on killing processes")
        self.timeline.at(self.timeline.now, loop := asyncio.get_running_loop(), self.on_poison, loop.process)
        await loop.create_future()
