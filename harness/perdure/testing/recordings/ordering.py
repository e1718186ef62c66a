"""Matches each task of a replayed run with a recorded one, and decides which goes next.

Tasks go one at a time, in an order that does not depend on timing, so the same difference always comes first.
"""

import asyncio
import heapq
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from perdure_graph.definition import Plan
from perdure_graph.engine import Execution
from perdure_graph.progress import Task, call_id, capture, records

from . import format
from .journals import EDIT, Position, position_of, sent_to
from .matching import keyed, records_of

# How long a task has the run to itself. After that it may be waiting for a parallel one, by some means of its own.
_SECONDS_ALONE = 1.0


class _Entries:
    """The recorded tasks of a run that no task has yet been matched with."""

    def __init__(self, run: format.Run, plan: Plan) -> None:
        self.left = dict(enumerate(run.tasks))
        self._queues = defaultdict[object, deque[int]](deque)
        for number, entry in self.left.items():
            for key in ((entry.node, entry.sent), entry.node) if entry.node in plan.nodes else [None]:
                self._queues[key].append(number)

    def take(self, task: Task) -> format.Task | None:
        """The next of its node, preferably with its argument. A new node may be a recorded one under another name."""
        node = task.activation.node
        for key in ((node, sent_to(task)), node if node in self._queues else None):
            queue = self._queues.get(key, deque())
            while queue:
                if entry := self.left.pop(queue.popleft(), None):
                    return entry
        return None


class OrderedExecution(Execution):
    """Each task has its recorded calls put in its journal just before it starts."""

    def __init__(self, recorded: format.Run, *args: Any) -> None:
        super().__init__(*args)
        self.recorded = recorded
        self.entries: dict[int, format.Task] = {}  # by the id of the task that plays each
        self._unmatched = _Entries(self.recorded, self.plan)
        self._new: list[tuple[Position, int]] = []  # a heap of the tasks that have yet to be matched
        self._later: list[tuple[int, int, int]] = []  # a heap of those that go once no new one is left
        self._detached: dict[int, int] = {}  # by task, how many others have ended when its turn comes
        self._added: set[int] = set()  # the tasks that the recording does not have
        self._at_work: set[int] = set()
        self._patience: asyncio.TimerHandle | None = None
        self._ended = self._edits = 0
        self._is_choosing = self._is_impatient = False

    def admit(self, tasks: Sequence[Task], *, early: bool = False) -> None:
        for task in tasks:
            if task.undoes:  # the steps that were undone have been marked already
                self.undoing.finish(task)
                self.process.loop.call_soon(self.dispatch)
            elif task.id not in self.entries:
                heapq.heappush(self._new, (position_of(task, self.progress), task.id))

    def dispatch(self) -> None:
        if not self._is_choosing:
            self._is_choosing = True
            while self._may_go_on() and self._go_on():
                pass
            self._is_choosing = False
            super().dispatch()

    def _may_go_on(self) -> bool:
        self._is_impatient &= bool(self._at_work)
        has_room = not self._at_work or (self._is_impatient and bool(self._new))
        return has_room and not self.halted and not self.ended.done()

    def _go_on(self) -> bool:
        """Start a task, or take one step towards that. False if nothing is left to do."""
        tasks = self.progress.tasks
        due = (task_id for task_id, ended in self._detached.items() if ended <= self._ended)
        if task_id := next(due, None):
            self._start_detached(task_id)
        elif self._new:
            self._match(tasks[heapq.heappop(self._new)[1]])
        elif self._later:
            task_id = heapq.heappop(self._later)[2]
            if task_id in self._added and not self._unmatched.left and self._has_ended_early():
                self.entries[task_id].ending = "unfinished"
            self._start(tasks[task_id])
        elif self._reopen():
            pass
        elif self._detached:
            self._start_detached(min(self._detached))
        else:
            if all(each.unfinished for each in self.progress.activations.values()):  # no router is at work
                self._finish()
            return False
        return True

    def _match(self, task: Task) -> None:
        found = self._unmatched.take(task)
        entry = self.entries[task.id] = found or format.Task(node=task.activation.node, edits=self._edits)
        if entry.detached is not None:
            self.record(records.Suspend(task.id, task.activation.node, None))
            self._advance_by_bell()
            self._detached[task.id] = self._ended + entry.detached
        elif not found or entry.ending != "done" or entry.edits > self._edits:
            # A failure stops the run, so the tasks that did not fail go first.
            is_last = entry.ending == "failed"
            self._added |= set() if found else {task.id}
            heapq.heappush(self._later, (entry.edits, is_last, task.id))
        else:
            self._start(task)

    def _has_ended_early(self) -> bool:
        """Whether the recorded run stopped with work left, for another reason than a fault that is now mended."""
        failure, is_about_to_fail = self.recorded.failure, any(is_last for _, is_last, _ in self._later)
        return self.recorded.status != "completed" and (not failure or failure.imposed or is_about_to_fail)

    def _reopen(self) -> bool:
        """Go back from the end to read a message, if the recorded run did."""
        steering = self.plan.steering
        if not (
            steering and self.progress.ended and any(e.node == steering.node for e in self._unmatched.left.values())
        ):
            return False
        self._advance_by_bell()
        return bool(self._new)

    def _advance_by_bell(self) -> None:
        """As when a steering message comes: waiting tasks are detached, and the run goes on from where it stands."""
        self._ring(True)
        self.receive([])
        self._ring(False)

    def _ring(self, rings: bool) -> None:
        if self.progress.is_rung != rings:
            self.record(records.Bell(rings))

    def _start_detached(self, task_id: int) -> None:
        del self._detached[task_id]
        self.record(records.Due(task_id))
        self._start(self.progress.tasks[task_id])

    def _start(self, task: Task) -> None:
        entry = self.entries[task.id]
        if entry.ending == "unfinished" and not entry.calls:
            self.record(records.Suspend(task.id, task.activation.node, None))
            return
        while self._edits < entry.edits:
            self._edit()
        for record in self._records_of(task, entry):
            self.record(record)
        if entry.refusal and task.arg:
            task.arg[0]["v"]["refusal"] = entry.refusal
        self._ring(bool(entry.steered))
        self.first_new_task = task.id + (entry.steered == "after a crash")
        self._at_work.add(task.id)
        if self._patience:
            self._patience.cancel()
        self._patience = self.process.loop.call_later(_SECONDS_ALONE, self._lose_patience)
        super().admit([task])

    def _edit(self) -> None:
        """Apply the next of the updates that were given to `resume`."""
        progress, patch = self.progress, self.recorded.edits[self._edits]
        write_id, progress.next_id, self._edits = progress.next_id, progress.next_id + 1, self._edits + 1
        progress.replace_views(lambda view: view.written(write_id, EDIT, patch, {}))
        self.journal.append(records.Reset(capture(progress)))  # and not folded, which would replace the tasks

    def _lose_patience(self) -> None:
        self._is_impatient = not self.running_children
        self.dispatch()

    def _records_of(self, task: Task, entry: format.Task) -> Iterator[records.Record]:
        calls = keyed(entry)
        yield from records_of(task.id, calls)
        yield from (records.Patched(task.id, name, value) for name, value in entry.patches.items())
        yield from (records.Spend(**spend, task=task.id) for spend in entry.spent)
        for key, call in calls.items():
            if call.undone:
                yield records.Undone(call_id(self.row.id, task.id, key), call.undone, call.call)

    def _finish(self) -> None:
        """Called when no task is left to start."""
        raise NotImplementedError
