"""The judge of `busy_threads.py`. It watches the runs after every commit, and reads their journals at the end."""

import json
import math
from collections import Counter, defaultdict
from itertools import pairwise

from perdure_checkpoint.storage.rows import UNFINISHED

from .history import require_same
from .journals import Journals
from .office import LETTER


class Audit:
    def __init__(self, world):
        self._world, self._backend, self._counts = world, world.backend, world.counts
        self.cancelling, self.replacing = set(), set()  # the runs and the threads that an operator has aimed at
        self._changes = defaultdict(list)  # of each run's status: when, and its row. In the order that runs were made
        self._queued = set()
        self._journals = None

    # After each commit.

    def watch(self, rows):
        """`rows` are all the runs, oldest first."""
        world, changed = self._world, []
        for row in rows:
            if not (changes := self._changes[row.id]) or changes[-1][1].status != row.status:
                changes.append((world.timeline.now, row))
                changed.append(row)
                world.note("status", row.id, row.status, row.holds or "")
            if not row.head:
                self._queued.add(row.id)
        for row in changed:
            if len(changes := self._changes[row.id]) > 1:
                was = changes[-2][1].status
                world.require(was not in ("completed", "cancelled"), f"the {was} run {row.id} became {row.status}")
            if row.status == "cancelled":
                self._watch_cancel(row)
        for thread in dict.fromkeys(row.thread for row in changed if not row.parent_id):
            self._watch_queue([row for row in rows if row.thread == thread])

    def _watch_cancel(self, row):
        require, (members, questions, _) = self._world.require, self._backend.tree(row.id)
        if not row.parent_id and row.id not in self.cancelling:
            require(row.thread in self.replacing, f"run {row.id} was cancelled, and nobody had asked for that")
            self._counts["runs that were replaced"] += 1
        require(not questions, f"a question of the cancelled run {row.id} is still in the inbox")
        require(all(each.status not in UNFINISHED for each in members), f"the cancel of {row.id} missed a child")

    def _watch_queue(self, rows):
        world, unfinished = self._world, [row for row in rows if row.status in UNFINISHED]
        world.require(all(row.status == "pending" for row in unfinished[1:]), "a run went ahead of its turn")
        holder = next((row.id for row in rows if row.holds), None)
        for row in (row for row in unfinished if row.status == "pending"):
            held_by = world.catalog.get(row.id).held_by
            world.require(held_by == holder, f"run {row.id} is held by {holder}, and says {held_by}")
            self._counts["queued runs that were held"] += bool(holder)
        if unfinished and (first := unfinished[0]).status == "pending":
            is_due = any(row.id == first.id for row in self._backend.due(world.timeline.now))
            is_delayed = (first.wake_at or 0) > world.timeline.now
            world.require(
                is_due or holder or is_delayed, f"run {first.id} is first in the queue, and no worker would find it"
            )

    # At the end.

    def judge(self, roots, results):
        world = self._world
        self._journals = journals = Journals(self._backend, roots)
        runs = {run_id: world.catalog.get(run_id) for run_id in journals.rows}
        assert not self._backend.questions(), "a question is still in the inbox"
        for run in runs.values():
            assert run.status not in UNFINISHED, f"the child run {run.id} was left {run.status}"
            if run.graph in (world.agents.clerk.name, world.agents.helper.name) and journals.rows[run.id].head:
                world.agents.judge(run)
        for run in (run for run in results if run.status == "completed"):
            assert run.state == runs[run.id].state, f"a caller was given the state {run.state}"
        tickets = {}
        for thread in world.threads:
            made = [journals.rows[run_id] for run_id in self._changes]
            started = [row for row in made if row.thread == thread and row.head]
            self._judge_turns(started)
            if started:
                judge = self._judge_logs if started[0].graph == world.graph.name else self._judge_conversation
                tickets |= judge([runs[row.id] for row in started])
        self._judge_tickets(tickets, runs)
        for root in roots:
            self._judge_holds(root)
        self._judge_intents()
        self._judge_outcomes(runs)
        self._judge_letters()
        self._counts["child runs"] += len(runs) - len(roots)

    def _judge_turns(self, started):
        journals = self._journals
        for earlier, row in pairwise(started):
            began = journals.of_run[row.id][0]["when"]
            assert journals.of_run[earlier.id][-1]["when"] <= began, f"run {row.id} began before {earlier.id} ended"
            since, then = [change for change in self._changes[earlier.id] if change[0] <= began][-1]
            self._counts[f"queued runs that followed a {then.status} one"] += row.id in self._queued
            if then.status == "failed":
                hold = self._least_hold(earlier, since)
                is_barred = hold == "unknown_outcome" or (hold and row.id in self._queued)
                assert not is_barred, f"run {row.id} started behind the failed run {earlier.id}, despite its {hold}"
                self._counts["runs started over a failed run's effects"] += bool(hold)

    def _least_hold(self, root, when):
        """A late outcome may have settled a step before it reached the journal, so such a step need not hold."""
        journals = self._journals
        if not all(map(journals.ended_late, journals.doubts(root.id, when))):
            return "unknown_outcome"
        return "effects" if root.graph == self._world.graph.name and journals.took_effects(root.id, when) else None

    def _judge_holds(self, root):
        for (when, row), following in pairwise([*self._changes[root.id], None]):
            if row.status == "failed":
                least = self._least_hold(root, when)
                allowed = {least, "unknown_outcome" if self._journals.has_doubt_below(root.id, when) else least}
                journals = self._journals
                may_have_acted = journals.posted_an_effect(root.id) or journals.gave_out_a_key(root.id, when)
                if root.graph == self._world.graph.name and may_have_acted:
                    allowed.add(least or "effects")
                assert row.holds in allowed, f"the failed run {row.id} holds for {row.holds}, and not for {least}"
                self._counts[f"failed runs that held for: {row.holds}"] += 1
                if "CrashLimit" in row.error and following and following[1].status == "running":
                    self._counts["resumes after the crash limit"] += 1

    def _judge_logs(self, runs):
        """Each run's log is the one before, its input, and the labels of its finished tasks. Gives each its ticket."""
        world, log, tickets = self._world, [], {}
        for run in runs:
            assert run.state.log[: len(log)] == log != run.state.log, f"run {run.id} has lost some of {log}"
            tickets[run.id] = ticket = world.tickets[run.state.log[len(log)]]
            log = [*log, ticket.name]
            assert all(view == log for view in world.views[run.id]), f"run {run.id} did not begin with {log}"
            tasks = {task: label for run_id, task, label, *_ in world.entries if run_id == run.id}
            done = [label for task, label in tasks.items() if (run.id, task) in self._journals.finished]
            log += sorted(done, key=ticket.labels.index)
            assert run.state.log == log, f"run {run.id} left {run.state.log}, and not {log}"
            if run.status == "completed":
                require_same("tasks", done, ticket.labels)
                self._judge_effects(ticket)
        return tickets

    def _judge_effects(self, ticket):
        world, prefix = self._world, f"{ticket.name}:"
        scripts = [label for label in ticket.labels if label not in ticket.jobs]
        found = [label for label in world.service.certain_effects() if label.startswith(prefix)]
        require_same("effects", found, [effect for label in scripts for effect in world.program.effects(label)])
        for name, verdict in world.verdicts.items():
            if name.startswith(prefix):
                verdict()

    def _judge_conversation(self, runs):
        """The same for an agent, whose messages only grow, and have each run's input once."""
        messages, asked, tickets = [], [], {}
        for run in runs:
            assert run.state.messages[: len(messages)] == messages, f"run {run.id} has lost some of the conversation"
            messages = run.state.messages
            *before, name = (each.content for each in (*messages, *run.state.incoming) if each.role == "user")
            assert before == asked, f"run {run.id} follows the inputs {asked}, and has {before}"
            asked.append(name)
            tickets[run.id] = self._world.tickets[name]
            self._counts["agents as root runs"] += 1
        return tickets

    def _judge_tickets(self, tickets, runs):
        for ticket in self._world.tickets.values():
            run_ids = ticket.run_ids | {run_id for run_id, its in tickets.items() if its is ticket}
            assert len(run_ids) <= 1, f"the ticket {ticket.name} has the runs {sorted(run_ids)}"
            for run_id in run_ids:
                assert tickets.get(run_id) is ticket or runs[run_id].status == "cancelled", f"{ticket.name} never ran"

    def _judge_intents(self):
        """An ordinary step takes effect only after an intent of its own, committed before any cancel."""
        made = Counter()
        for effect in (effect for effect in self._world.service.log if not effect.is_idempotent):
            made[effect.call] += 1
            cancelled = self._cancelled_at(effect.call[0])
            intents = [when for when in self._journals.intents(effect.call) if when <= min(effect.at, cancelled)]
            assert len(intents) >= made[effect.call], (
                f"{effect.label} took effect with no intent before it and any cancel"
            )
            self._counts["steps that took effect after a cancel"] += effect.at > cancelled

    def _cancelled_at(self, run_id):
        """When this run was, or one above it."""
        (when, row), parent = self._changes[run_id][-1], self._journals.rows[run_id].parent_id
        return min(when if row.status == "cancelled" else math.inf, self._cancelled_at(parent) if parent else math.inf)

    def _judge_outcomes(self, runs):
        """No ordinary effect goes unreported, even if its node gave it up and finished."""
        journals = self._journals
        for effect in self._world.service.log:
            call, run = effect.call, runs[effect.call[0]]
            if effect.is_idempotent:
                continue
            if journals.has_outcome_since(call, effect.at) and not journals.is_in_doubt(call, math.inf):
                continue
            if effect.undone:  # by its node's clean-up, so what is in doubt is a later call
                continue
            root = runs[journals.rows[run.id].root_id]
            run = run if root.status == "completed" else root
            reporter = run if journals.is_needed(*call[:2], math.inf) else runs[call[0]]
            late = [each for each in run.late_outcomes if each.key == effect.key]
            assert all(each.error or each.value == effect.receipt for each in late), f"{effect.label} ended as {late}"
            is_unknown = any(each.key == effect.key for each in reporter.unknown_outcomes)
            is_in_mail = run.status != "cancelled" and call in journals.late_mail
            assert late or is_unknown or is_in_mail, f"the {run.status} run {run.id} does not report {effect.label}"
            self._counts["effects in late_outcomes"] += bool(late)
            self._counts["effects in unknown_outcomes"] += is_unknown

    def _judge_letters(self):
        """Each was acted on by one task or is still kept, unless two runs that read it have failed."""
        world, journals = self._world, self._journals
        kept = [json.loads(each.payload)["v"] for each in self._backend.signals(0, 1000) if each.name == LETTER]
        replied = {call[:2] for call in journals.of_call if call[2].startswith("reply#") and journals.intents(call)}
        takers = defaultdict(set)
        for run_id, records in journals.of_run.items():
            for record in (record for record in records if record["k"] == "signal"):
                takers[record["value"]["v"]].add(run_id)
        for value, was_stored in world.letters.items():
            acted, left = len(world.readers[value] & replied), kept.count(value)
            assert acted + left <= 1, f"the signal {value!r} was acted on {acted} times, and is kept {left} times"
            failures = sum(any(row.status == "failed" for _, row in self._changes[each]) for each in takers[value])
            is_accounted_for = acted or left or failures > 1 or not (was_stored or takers[value])
            assert is_accounted_for, f"the signal {value!r} is lost, though no node acted on it"
            self._counts["signals that were kept again"] += bool(left and takers[value])
            self._counts["signals that went to the next run"] += len(takers[value]) > 1
