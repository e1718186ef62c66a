"""The third kind of history: one run whose steps have undos fails, is resumed or is cancelled, at any moment.

It is judged by the bank's log. The journals say only where `continue_as_new` came, and which children ended themselves.
"""

import json
import math
from collections import Counter
from itertools import chain, permutations

from perdure import InvalidInput, Limits
from perdure_checkpoint.storage.rows import UNFINISHED
from perdure_graph.engine.ownership import POLL_SECONDS

from .history import History
from .journals import Journals
from .sagas import KINDS, Sagas, input_for, receipts_of

UNDOES_NOTHING = ("LimitExceeded", "CrashLimit", "Flaky")  # the last is from `deps_for`
EXPECTED = (*UNDOES_NOTHING, "Declined", "Lost", "longer than its timeout", "cancelled")


class UndoneRuns(History):
    kinds = KINDS

    def __init__(self, seed, backend):
        self.thread = f"seed {seed}"
        super().__init__(Sagas(seed, backend, self.kinds), [self.thread])
        luck, self.world.on_commit = self.luck, self._committed
        self._root = self._starter = None
        self._seen = 0, None
        self._cancel_odds = luck.choice([0, 0.03, 0.1])  # for each commit
        self._resumes, self._last_resort = luck.choice([0, 1, 3]), luck.choice(["undo", "undo", "undo", "leave"])
        self._plainly_cancelled = set()
        self._cancelled_at = {}  # by run, when a plain `cancel` first returned
        self._stopped = {}  # by run, when `cancel(undo=True)` first returned
        self._too_late = set()  # the runs that had completed by then, so that only their background children stop

    def _play(self):
        """A process may ask for the undo of a failed run as it goes, after every operator has left that run alone."""
        super()._play()
        while not self._is_over(self._look()):
            super()._play()

    def _look(self):
        if self._seen[0] != self.counts["commits"]:
            self._root = self._root or next((row.id for row in self.backend.runs(thread=self.thread)), None)
            if tree := self._root and self.backend.tree(self._root):
                below = (self.backend.tree(row.id).questions for row in tree.background if row.starter_id)
                tree = tree._replace(questions=list(dict.fromkeys(chain(tree.questions, *below))))
            self._seen = self.counts["commits"], tree
        return self._seen[1]

    def _is_over(self, tree):
        return self._has_ended(tree) and not any(row.starter_id and row.status in UNFINISHED for row in tree.background)

    def _has_ended(self, tree):
        if (root := tree.runs[0]).status != "failed":
            return root.status not in UNFINISHED
        return (not self._resumes and self._last_resort == "leave") or self.world.catalog.get(root.id)._was_undone

    def _is_in_hand(self, tree):
        return self.backend.is_alive(tree.runs[0].owner)

    def _next_move(self, process, tree):
        rt, luck = process.rt, self.luck
        if not tree:
            return None if self._starter and not self._starter.loop.dead else self._start(process)
        if (root := tree.runs[0]).status == "failed" and not self._has_ended(tree):
            return self._resume(rt, root) if self._resumes else self._cancel(rt, root, undo=True)
        teller = self.world.teller
        if tree.questions and luck.random() < 0.8 and (reply := teller.reply(rt, luck.choice(tree.questions))):
            return reply
        if self._is_in_hand(tree) and luck.random() < 0.7:
            return None
        return rt.recover() if luck.random() < 0.8 else rt.work(until_idle=True)

    async def _start(self, process):
        world, luck, self._starter = self.world, self.luck, process
        start = process.rt.run if luck.random() < 0.8 else process.rt.submit
        limits = Limits(concurrency=luck.choice([1, 256, 256]), steps=luck.choice([2, 4, *[1000] * 8]))
        labels, context = world.tenants.labels(self.thread), world.tenants.context(world.ticket_name(""))
        given = input_for(world.graph, "root")
        try:
            return await start(world.graph, given, thread=self.thread, limits=limits, labels=labels, context=context)
        finally:
            self._starter = None

    async def _resume(self, rt, root):
        self._resumes -= 1
        self.counts["resumes"] += 1
        self.world.note("resume")
        try:
            return await rt.resume(root.id, limits=Limits())
        except InvalidInput as error:
            assert "undone" in str(error) or "cancelled" in str(error), error

    async def _cancel(self, rt, row, *, undo):
        world = self.world
        world.note("cancel", row.id, "with undo" * undo)
        whose = "child" if row.parent_id else "background child" if row.starter_id else "root"
        self.counts[f"cancels {'with' if undo else 'without'} undo of a {whose}"] += 1
        if not undo:
            self._plainly_cancelled.add(row.id)
        try:
            run = await rt.cancel(row.id, undo=undo)
        except InvalidInput as error:
            assert row.id != self._root or self._plainly_cancelled, error
            return None
        world.note("cancel returned", row.id, run.status)
        if not undo:
            self._cancelled_at.setdefault(row.id, world.timeline.now)
        if undo and not rt._open.engine.closing:
            self._stopped.setdefault(row.id, world.timeline.now)
            self._too_late |= {row.id} if run.status == "completed" else set()
        return None

    def _committed(self):
        if self.world.strikes("cancels at a random moment", self._cancel_odds):
            self._cancel_odds /= 2
            self.world.timeline.at(self.world.timeline.now + self.world.timeline.lag(), None, self._interject)

    def _interject(self):
        """From any process, whatever its operators are in the middle of."""
        living = [each for each in self.world.processes if not each.disowned and not each.engine.closing]
        if living and (tree := self._look()):
            process, luck = self.luck.choice(living), self.luck

            async def interject():
                row = tree.runs[0] if luck.random() < 0.4 else luck.choice(tree.everyone)
                await self._attempt(self._cancel(process.rt, row, undo=luck.random() < 0.8))
                await self._operate(process)

            self._employ(process, interject())

    # The verdict.

    def _judge(self):
        world, tree = self.world, self.backend.tree(self._root)
        rows, questions = tree.runs, tree.questions
        self._journals = Journals(self.backend, rows[:1])
        run = world.catalog.get(self._root)
        self.counts[f"runs that ended {run.status}{', with steps undone' * bool(run.undone)}"] += 1
        self.counts["child runs"] += len(rows) - 1
        for row in tree.everyone:
            assert not row.error or any(sign in row.error for sign in EXPECTED), row.error
        if run.status != "failed" or run._was_undone:
            assert not questions, "a question is still open"
            assert all(row.status not in UNFINISHED for row in rows), "a child run was left unfinished"
        self._judge_background(run, tree)
        payments = [each for each in world.bank.payments.values() if each.has_undo]
        self._judge_what_stands(run, [each for each in payments if not each.undone])
        self._judge_what_was_undone(run, [each for each in payments if each.undone])
        rows_by_id = self._journals.rows
        for at, run_id, name in world.bank.starts:
            lineage = [row.id for row, _ in self._lineage(run_id)]
            # A step that timed out may get its thread only after its run has completed.
            own_tree = {each for each in lineage if rows_by_id[each].root_id == rows_by_id[run_id].root_id}
            is_late = any(at > self._stopped.get(each, at) for each in set(lineage) - (own_tree & self._too_late))
            assert not is_late or self._plainly_cancelled.intersection(lineage), f"{name} started after a cancel"

    def _judge_background(self, run, tree):
        own_steps = sum(json.loads(row.usage).get("steps", 0) for row in tree.everyone)
        assert run.usage.steps == own_steps, "the run's usage leaves out a background child"
        for row in (row for row in tree.background if row.starter_id):
            starter = self._journals.rows[row.starter_id]
            self.counts[f"background children that ended {row.status}"] += 1
            started = [each for each in self._journals.of_run[starter.id] if each.get("run") == row.id]
            assert len(started) == 1, f"run {row.id} was started by {len(started)} records"
            began = self._journals.of_run[row.id][:1]
            for above, _ in list(self._lineage(row.id))[1:]:
                cancelled_at = self._cancelled_at.get(above.id, math.inf)
                assert row.updated_at <= cancelled_at or not began, f"run {row.id} outlived the cancel of {above.id}"

    def _judge_what_stands(self, run, standing):
        bank, kept = self.world.bank, []
        reported = {each.key for each in (*run.unknown_outcomes, *run.late_outcomes)}
        for payment in standing:
            lineage = list(self._lineage(payment.run_id, payment.task))
            # The runs that can still reach it: those below the first that has continued as new.
            reach = next((n for n, (row, task) in enumerate(lineage) if self._has_continued(row, task)), len(lineage))
            owing = [row.id for row, _ in lineage[:reach] if self._owes_an_undo(row)]
            if payment.given_up:
                fate = "were given up by a person"
            elif reach < len(lineage) and not owing:
                fate = "lay before continue_as_new"
            elif owing:
                assert payment.key in reported, f"run {owing[0]} was undone, and {payment.receipt} still stands"
                fate = "were reported"
            else:
                fate = f"were left by a {run.status} run"
                kept.append(payment)
            self.counts[f"effects that {fate}"] += 1
        twice = [label for label, count in Counter(each.label for each in kept).items() if count > 1]
        assert not twice, f"the effects {twice} stand twice"
        for at, payment in ((at, bank.of(receipt)) for at, receipt in bank.taken_back):
            is_late = (payment.undone or 0) > at and not self._is_out_of_reach(payment)
            assert payment not in kept and not is_late, f"ctx.undo returned, and {payment.receipt} still stood"

    def _judge_what_was_undone(self, run, undone):
        self.counts["effects that were undone"] += len(undone)
        self.counts["effects that an ancestor undid"] += sum(each.undone_by[0] != each.run_id for each in undone)
        for receipt in receipts_of(run) if run.status == "completed" else ():
            assert not self.world.bank.of(receipt).undone, f"the completed run relies on {receipt}, which was undone"
        for a, b in permutations(undone, 2):
            if a.undone_by == b.undone_by and a.returned < b.began and self._is_ordered(a, b):
                assert b.undone < a.undone, f"{a.receipt} was undone before {b.receipt}, which followed it"
        said, truth = Counter(run.undone), Counter(each.step for each in undone)
        assert not said - truth, f"Run.undone has {list(said - truth)}, which were not undone"
        # A run forgets what lies before `continue_as_new`, and one that is cut off may not know how an undo went.
        known = Counter(each.step for each in undone if not self._is_out_of_reach(each) and self._saw_end(each))
        assert not known - said, f"Run.undone lacks {list(known - said)}"

    def _is_ordered(self, a, b):
        """Between a background child and another run, the order is known only to within the time between two looks.

        Nor can a step come first that a coroutine began after `ctx.undo`, when `a` may already have been going.
        """
        if any(a.began < at <= b.began and run_id == a.undone_by[0] for at, run_id in self.world.bank.undos_asked):
            return False
        roots = {self._journals.rows[each.run_id].root_id for each in (a, b)}
        return len(roots) == 1 or b.began - a.returned > POLL_SECONDS

    def _saw_end(self, payment):
        row = self._journals.rows[payment.undone_by[0]]
        return row.status in ("completed", "failed") or self._ended_itself(row) or self._was_wholly_undone()

    def _was_wholly_undone(self):
        return self._owes_an_undo(self._journals.rows[self._root])

    def _lineage(self, run_id, task=None):
        """A run and its ancestors, each with the task through which it leads there."""
        while run_id:
            yield (row := self._journals.rows[run_id]), task
            run_id = row.parent_id or row.starter_id
            task = run_id and int(row.address.partition("/")[0])

    def _has_continued(self, row, task):
        return any(each.get("anew") and each["task"] == task for each in self._journals.of_run[row.id])

    def _is_out_of_reach(self, payment):
        return any(self._has_continued(*each) for each in self._lineage(payment.run_id, payment.task))

    def _ended_itself(self, row):
        """Whether it came to the end of its own undo, and was not cut off."""
        kinds = Counter(each["k"] for each in self._journals.of_run[row.id])
        return kinds["undoing"] and kinds["undo"] == kinds["undoended"]

    def _owes_an_undo(self, row):
        if row.status == "failed":
            is_policy = row.graph.endswith("undo") and not any(sign in row.error for sign in UNDOES_NOTHING)
            return is_policy or (row.id in self._stopped and not row.parent_id)
        is_by_request = row.id == self._root and row.id not in self._plainly_cancelled
        return row.status == "cancelled" and (is_by_request or self._ended_itself(row))


class BackgroundRuns(UndoneRuns):
    """The same, with children that are started in the background."""

    kinds = KINDS | {"start": 5}
