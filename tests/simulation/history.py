"""One history: processes race to finish a random program while faults strike, and the result is then judged."""

import asyncio
import itertools
import math
from collections import Counter
from contextlib import suppress

from perdure import AlreadyAnswered, Interrupted, Limits, RunFailed, StorageError, ThreadBusy
from perdure_checkpoint._reading import Reading
from perdure_graph._limits import total_usage
from perdure_graph._loading import StateAt, load, merged_values, replay
from perdure_graph._progress import Progress

from .acts import SHELF
from .process import Process, snapshots_at_random, start_afresh
from .programs import generate
from .reference import Conflict, Interpreter, TooLong
from .timeline import EPOCH
from .world import State, World

MOST_SECONDS, MOST_EVENTS = 300, 100_000
BUSY_TASKS = 3  # on average, so that a large program tests the scheduler without costing much more
BAD_LUCK = ("Flaky", "Declined", "NoCourier", "longer than its timeout", "the store lost it")


class History:
    def __init__(self, seed, backend):
        self.backend, self.thread = backend, f"seed {seed}"
        self.reference, self.expected = _interpreted(seed)
        self.world = world = World(self.reference.program, backend)
        self.luck, self.counts = world.luck, world.counts
        self._root = self._starter = None
        self._operators, self._idle, self._sending, self._results = [], [], {}, []
        self._booting = 0
        self._seen = 0, None  # the run and its children, as they stood after so many commits

    def run(self):
        """Raises at the first thing that is wrong. Either way, the backend is left empty."""
        world, timeline = self.world, self.world.timeline
        start_afresh(self.backend)
        with timeline.in_force(), snapshots_at_random(self.luck, world.odds.snapshot):
            try:
                self._play()
                self._judge()
            finally:
                self._clear()

    # Processes.

    def _play(self):
        timeline = self.world.timeline
        for _ in range(self.luck.choice([1, 2, 2, 3])):
            self._boot_soon()
        for _ in range(MOST_EVENTS):
            timeline.step()
            if timeline.errors:
                raise timeline.errors[0]
            if not self._operators and not self._booting:
                return
            if timeline.now > EPOCH + MOST_SECONDS:
                break
        raise AssertionError("the run never finished")

    def _boot_soon(self):
        self._booting += 1
        self.world.timeline.at(self.world.timeline.now + self.world.timeline.lag(), None, self._boot)

    def _boot(self):
        self._booting -= 1
        self.world.processes.append(process := Process(self.world))
        if odds := self.world.odds.death:
            process.loop.fuse = math.ceil(self.luck.expovariate(odds))
            process.loop.blow = lambda: self._strike(process)
        for _ in range(self.luck.choice([1, 1, 2])):
            self._operators.append(operator := process.loop.create_task(self._operate(process)))
            operator.add_done_callback(self._operator_left)

    def _strike(self, process):
        world = self.world
        if world.strikes("owners wrongly believed dead", world.odds.freeze):
            process.disown()
            process.loop.frozen_until = world.timeline.now + self.luck.choice([0, 0.003, 0.03]) * self.luck.random()
        elif world.strikes("shutdowns", 0.15):
            process.engine.grace = self.luck.choice([0, 0.001, 1])
            process.loop.create_task(process.engine.drain()).add_done_callback(lambda _: self._kill(process))
        elif world.strikes("crashes", 1):
            self.counts["crashes inside a step"] += bool(process.calls or process.intents())
            self._kill(process)
        else:
            return
        world.note("process", world.processes.index(process), "is gone")
        self._boot_soon()
        self._stir()

    def _kill(self, process):
        process.kill()
        self._stir()
        self._operators = [operator for operator in self._operators if operator.get_loop() is not process.loop]
        self.world.unsent += self._sending.pop(process, [])

    def _operator_left(self, operator):
        operator.result()
        self._operators = [other for other in self._operators if other is not operator]
        process = operator.get_loop().process
        if process.disowned and not any(other.get_loop() is process.loop for other in self._operators):
            # Its late results and its threads get a moment more.
            self.world.timeline.at(self.world.timeline.now + 0.01 * self.luck.random(), None, self._kill, process)

    # Operators, who each do whatever the run seems to need, with no regard for one another.

    async def _operate(self, process):
        patience = 0.01
        while not process.disowned and not process.engine.closing:
            tree = self._look()
            if tree and self._is_over(tree.runs[0]):
                break
            work, run = self._next_move(process, tree), None
            try:
                run = work and await work
            except (AlreadyAnswered, ThreadBusy):
                self.counts["races lost"] += 1
            except (Interrupted, RunFailed, StorageError):
                pass
            self._results += run if isinstance(run, list) else [run] if run else []
            if work and (after := self._look()) != tree and not (after and self.backend.is_alive(after.runs[0].owner)):
                patience = 0.01
                self._stir()
            else:
                await self._rest(patience * self.luck.random())
                patience = min(patience * 1.5, 1)
        self._stir()

    def _next_move(self, process, tree):
        rt, luck, world = process.rt, self.luck, self.world
        if not tree:
            return None if self._starter and not self._starter.loop.dead else self._start(process)
        root = tree.runs[0]
        if root.status == "failed":
            if "ReplayMismatch" in root.error:
                assert world.person.expects_mismatch(root.error), root.error
                self.counts["mismatches over a list that shrank"] += 1
            else:
                assert any(sign in root.error for sign in BAD_LUCK), root.error
            if "longer than its timeout" in root.error and not world.strikes("resumes after a timeout", 1):
                world.lift_timeouts()
            self.counts["resumes"] += 1
            return rt.resume(root.id)
        if world.unsent and luck.random() < 0.7:
            return self._signal(process, world.unsent.pop())
        if tree.questions and luck.random() < 0.8 and (reply := world.person.reply(rt, luck.choice(tree.questions))):
            return reply
        if self.backend.is_alive(root.owner) and luck.random() < 0.7:
            return None
        roll = luck.random()
        return rt.recover() if roll < 0.7 else rt.work(until_idle=True) if roll < 0.85 else rt.resume(root.id)

    async def _start(self, process):
        self._starter = process  # one at a time, since a second input would rightly make a second run
        start = process.rt.run if self.luck.random() < 0.8 else process.rt.submit
        limits = Limits(concurrency=self.luck.choice([1, 2, 256, 256]))
        try:
            return await start(self.world.graph, {}, thread=self.thread, limits=limits)
        finally:
            self._starter = None

    async def _signal(self, process, name):
        """Sent again only if its sender cannot tell that it went."""
        self.counts["signals"] += 1
        self.world.note("signal", name)
        self._sending.setdefault(process, []).append(name)
        try:
            return await process.rt.signal(self.thread, name, self.luck.random())
        except (Interrupted, StorageError):
            self.world.unsent.append(name)
            raise
        finally:
            with suppress(KeyError):
                self._sending[process].remove(name)

    def _look(self):
        if self._seen[0] != self.counts["commits"]:
            self._root = self._root or next((row.id for row in self.backend.runs(thread=self.thread)), None)
            self._seen = self.counts["commits"], self._root and self.backend.tree(self._root)
            if self._seen[1]:
                self.world.person.check_inbox(self._seen[1])
        return self._seen[1]

    def _is_over(self, root):
        if self.expected is None and "LimitExceeded" in (root.error or ""):
            return True  # the reference stopped at its conflict, and never came to a loop with no end
        return root.status == "completed" or (root.status == "failed" and "ConflictingUpdate" in root.error)

    async def _rest(self, seconds):
        loop = asyncio.get_running_loop()
        self._idle.append(stirred := loop.create_future())
        loop.call_later(seconds, _wake, stirred)
        await stirred

    def _stir(self):
        """Wake every idle operator at about the same time, so that they race."""
        while self._idle:
            if not (stirred := self._idle.pop()).done():
                stirred.get_loop().call_soon_threadsafe(_wake, stirred)

    # The verdict.

    def _judge(self):
        world, (rows, questions) = self.world, self._look()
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
            _require_same("tasks", ran, self.reference.tasks)
            effects = [effect for task in self.reference.tasks for effect in world.program.effects(task)]
            _require_same("effects", world.service.certain_effects(), effects)
            spent = total_usage([row.usage for row in rows]).input_tokens
            spends = sum(act.kind == "spend" for act in world.begun.values())
            assert spent == spends, f"{spends} tokens were spent, and {spent} counted"
            for verdict in world.verdicts.values():
                verdict()
        self.counts.update({"tasks": len(tasks), "child runs": len(rows) - 1, "conflicts": int(not state)})
        self.counts["reruns of unfinished tasks"] += len(world.entries) - len(tasks)

    def _reload(self, row):
        """A run's state from its records alone, after checking that each task ran between its start and its result."""
        graphs = self.world.graph, self.world.child, self.world.rival
        plan = next(graph for graph in graphs if graph.name == row.graph)._planned()
        progress, started, finished = Progress(plan.codec(())), {}, {}
        for record in replay(Reading(self.backend, row.id, snapshot_at=0), progress):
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

    def _clear(self):
        for process in self.world.processes:
            process.kill()
            process.loop.dispose()
        if rows := self.backend.runs(thread=self.thread):
            self.world.trace += [(r.at, "record", r.run_id, r.body) for r in self.backend.follow(0, 10**6, rows[0].id)]

            def remove():
                for row in rows:
                    self.backend.cancel(row.id, self.world.timeline.now)
                self.backend.delete(self.thread, 2**62)

            self.backend.transact(remove)
        for key in self.world.store.keys(SHELF):
            self.world.store.delete(SHELF, key)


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


def _require_same(what, found, expected):
    extra, lost = Counter(found) - Counter(expected), Counter(expected) - Counter(found)
    assert not extra and not lost, f"of the reference's {what}, {list(lost)} were lost, and {list(extra)} are extra"


def _wake(future):
    if not future.done():
        future.set_result(None)
