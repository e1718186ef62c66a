"""The first kind of history: one run of a random graph, which must end as the reference interpreter says."""

import itertools
import math

from perdure import Limits
from perdure_checkpoint.journal.reading import Reading
from perdure_graph.engine.loading.contents import StateAt, merged_values
from perdure_graph.engine.loading.journals import load, replay
from perdure_graph.progress.fold import Progress
from perdure_graph.runs.limits import total_usage

from .history import History, require_same
from .programs import generate
from .reference import Conflict, Interpreter, TooLong
from .world import State, World

BUSY_TASKS = 3  # on average, so that a large program tests the scheduler without costing much more
STEPS_AFTER_A_CONFLICT = 500


class SingleRun(History):
    def __init__(self, seed, backend):
        self.thread = f"seed {seed}"
        self.reference, self.expected = _interpreted(seed)
        super().__init__(World(self.reference.program, backend), [self.thread])
        self._root = self._starter = None
        self._seen = 0, None  # the run and its children, as they stood after so many commits

    def _next_move(self, process, tree):
        rt, luck, world = process.rt, self.luck, self.world
        if not tree:
            return None if self._starter and not self._starter.loop.dead else self._start(process)
        root = tree.runs[0]
        if root.status == "failed":
            self._require_bad_luck(root)
            self.counts["resumes"] += 1
            return rt.resume(root.id)
        if world.unsent and luck.random() < 0.7:
            return self._signal(process, self.thread, world.unsent.pop())
        if tree.questions and luck.random() < 0.8 and (reply := world.person.reply(rt, luck.choice(tree.questions))):
            return reply
        if self.backend.is_alive(root.owner) and luck.random() < 0.7:
            return None
        roll = luck.random()
        return rt.recover() if roll < 0.7 else rt.work(until_idle=True) if roll < 0.85 else rt.resume(root.id)

    async def _start(self, process):
        self._starter = process  # one at a time, since a second input would rightly make a second run
        start = process.rt.run if self.luck.random() < 0.8 else process.rt.submit
        # After a conflict the reference knows nothing, so the program may go on to a loop with no end.
        steps = {"steps": STEPS_AFTER_A_CONFLICT} if self.expected is None else {}
        limits = Limits(concurrency=self.luck.choice([1, 2, 256, 256]), **steps)
        labels, context = self.world.tenants.labels(self.thread), self.world.tenants.context(self.world.ticket_name(""))
        try:
            return await start(self.world.graph, {}, thread=self.thread, limits=limits, labels=labels, context=context)
        finally:
            self._starter = None

    def _look(self):
        if self._seen[0] != self.counts["commits"]:
            self._root = self._root or next((row.id for row in self.backend.runs(thread=self.thread)), None)
            self._seen = self.counts["commits"], self._root and self.backend.tree(self._root)
            if self._seen[1]:
                self.world.person.check_inbox(self._seen[1])
        return self._seen[1]

    def _is_over(self, tree):
        root = tree.runs[0]
        if self.expected is None and "LimitExceeded" in (root.error or ""):
            return True  # the reference stopped at its conflict, and never came to a loop with no end
        return root.status == "completed" or (root.status == "failed" and "ConflictingUpdate" in root.error)

    def _is_in_hand(self, tree):
        return self.backend.is_alive(tree.runs[0].owner)

    # The verdict.

    def _judge(self):
        world, tree = self.world, self._look()
        rows, questions = tree.runs, tree.questions
        states = [self._reload(row) for row in rows]
        state = states[0] if rows[0].status == "completed" else None
        assert state == self.expected, f"the run ended with {state or rows[0].error}, and not {self.expected}"
        for run in self._results:
            assert run.status != "completed" or run.state == state, f"a caller was given the state {run.state}"
        tasks = {}
        for run_id, task, label, *_ in world.entries:
            assert tasks.setdefault((run_id, task), label) == label, f"the task {label} ran again with another input"
        if state:
            assert not questions, "a question is still open"
            for row in rows:
                ends = ("completed", "failed", "cancelled") if row.graph == world.rival.name else ("completed",)
                assert row.status in ends, f"a child run was left {row.status}"
            ran = [label for (run_id, _), label in tasks.items() if run_id == self._root]
            require_same("tasks", ran, self.reference.tasks)
            effects = [effect for task in self.reference.tasks for effect in world.program.effects(task)]
            require_same("effects", world.service.certain_effects(), effects)
            spent = total_usage([row.usage for row in rows]).input_tokens
            spends = sum(act.kind == "spend" for act in world.begun.values())
            assert spent == spends, f"{spends} tokens were spent, and {spent} counted"
            for verdict in world.verdicts.values():
                verdict()
        self.counts.update({"tasks": len(tasks), "child runs": len(rows) - 1, "conflicts": int(not state)})
        self.counts["reruns of unfinished tasks"] += len(world.entries) - len(tasks)

    def _reload(self, row):
        """A run's state from its records alone, after checking that each task ran between its start and its result."""
        plan = next(graph for graph in self.world.graphs if graph.name == row.graph)._planned()
        progress, started, finished = Progress(plan.codec(())), {}, {}
        for record, _ in replay(Reading(self.backend, row.id, snapshot_at=0), progress):
            if progress.checkpoint:
                finished[progress.checkpoint.id] = record.at
            if progress.next_id - 1 not in started:
                started |= dict.fromkeys(range(len(started), progress.next_id), record.at)
        for run_id, task, label, at, disowned in self.world.entries:
            if run_id == row.id:
                assert at > started.get(task, math.inf), f"the task {label} ran before what led to it was on disk"
                # An owner that was replaced may start what it was about to. It is fenced at its first commit.
                assert at < finished.get(task, math.inf) or disowned, f"the task {label} ran again after it finished"
        state = _state(progress, plan)
        if self.counts["snapshots"]:
            assert _state(load(self.backend, row.id, progress.codec).progress, plan) == state, "a snapshot is wrong"
        return state


def _interpreted(seed):
    """The reference, having run the seed's first program of a useful size; and its state, unless in conflict."""
    for draw in itertools.count():
        reference = Interpreter(generate(f"{seed}.{draw}"))
        try:
            state = State(**reference.run())
        except Conflict:
            state = None
        except TooLong:
            continue
        if len(reference.tasks) > 1:
            reference.program.busy = BUSY_TASKS / len(reference.tasks)
            return reference, state


def _state(progress, plan):
    return StateAt(merged_values(progress, plan), progress.codec, plan).state()
