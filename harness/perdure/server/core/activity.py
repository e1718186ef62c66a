"""What happened in one run, task by task, read from its journal with none of the user's code."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from perdure_graph.definition import END, START, Shape
from perdure_graph.progress import UNDO_NODE, Event, RunEvent, StepEvent, TaskEvent, name_in, records

from .internals import Replay

SpanKind: TypeAlias = Literal["running", "completed", "waiting", "backoff", "failed", "interrupted", "undone"]
TaskStatus: TypeAlias = Literal["running", "waiting", "retrying", "failed", "stopped", "unstarted", "completed"]
NodeStatus: TypeAlias = Literal[TaskStatus, "idle"]

BY_URGENCY: tuple[TaskStatus, ...] = ("failed", "retrying", "running", "waiting", "stopped", "unstarted", "completed")


@dataclass(slots=True)
class Span:
    kind: SpanKind
    start: float
    end: float | None = None


@dataclass(slots=True)
class StepActivity:
    """One try of a step."""

    name: str
    span: Span
    error: str | None = None


@dataclass(slots=True)
class TaskActivity:
    id: int
    node: str
    status: TaskStatus = "unstarted"
    spans: list[Span] = field(default_factory=list)
    steps: list[StepActivity] = field(default_factory=list)
    open_steps: dict[str, StepActivity] = field(default_factory=dict)  # by the key of the call
    last_heard: float = 0.0  # when it last began to work, or recorded a call
    error: str | None = None  # the latest, even if a retry then went well
    retries: int = 0
    interruptions: int = 0

    def begin(self, kind: SpanKind, at: float) -> None:
        self.spans.append(Span(kind, at))
        self.last_heard = at

    def end(self, at: float, outcome: SpanKind = "completed") -> None:
        """Close the open span. `outcome` is how the work in it went."""
        while self.open_steps:
            cut_short = self.open_steps.popitem()[1].span
            cut_short.kind, cut_short.end = "interrupted", max(at, cut_short.start)
        while len(self.spans) > 1 and self.spans[-1].start > at:  # a retry whose time never came
            self.spans.pop()
            self.spans[-1].end = None
        if self.spans and (span := self.spans[-1]).end is None:
            span.end = max(at, span.start)
            span.kind = outcome if span.kind == "running" else span.kind


@dataclass
class RunActivity:
    """`taken` holds the edges taken. An outage lasts from a process's last record to its successor's first."""

    shape: Shape | None = None  # None until the run starts, and once it has been pruned
    start: float = 0.0
    last: float = 0.0
    status: str = "pending"
    tasks: dict[int, TaskActivity] = field(default_factory=dict)
    taken: set[tuple[str, str]] = field(default_factory=set)
    outages: list[tuple[float, float]] = field(default_factory=list)

    def by_node(self) -> dict[str, list[TaskActivity]]:
        """In the order in which the nodes first ran."""
        groups: dict[str, list[TaskActivity]] = {}
        for task in self.tasks.values():
            groups.setdefault(task.node, []).append(task)
        return groups

    def matching(self, node: str | None, status: str | None) -> list[TaskActivity]:
        return [task for task in self.tasks.values() if node in (None, task.node) and status in (None, task.status)]

    def nodes(self) -> dict[str, tuple[NodeStatus, Counter[TaskStatus]]]:
        """Each node's most urgent status, and how many of its tasks have each."""
        groups, found = self.by_node(), dict[str, tuple[NodeStatus, Counter[TaskStatus]]]()
        for node in self.shape.outline()[0] if self.shape else ():
            counts = Counter(task.status for task in groups.get(node, ()))
            passed = node == START or (node == END and self.status == "completed")
            urgent = next((status for status in BY_URGENCY if counts[status]), None)
            found[node] = (urgent or ("completed" if passed else "idle"), counts)
        return found

    def record_outage(self, at: float) -> None:
        """Record that the run's process died, and that nothing executed the run until `at`."""
        self.outages.append((self.last, at))
        for task in self.tasks.values():
            if task.status in ("running", "retrying"):
                task.end(self.last, "interrupted")
                task.status, task.interruptions = "stopped", task.interruptions + 1


def read_activity(replay: Replay, undone_from_above: Iterable[str] = ()) -> RunActivity:
    activity = RunActivity()
    reader = _Reader(activity, replay)
    for record, at, events in replay:
        reader.read(record, events, at)
    for key in undone_from_above:
        reader.mark_undone(key)
    if replay.shape().name:  # or else the run has not begun, or has been pruned
        activity.shape = replay.shape()
        activity.status = replay.stored_status if activity.status == "pending" else activity.status
    return activity


class _Reader:
    """A journal says when a task was scheduled, and not when it got one of the run's slots.

    That is worked out as the engine decides it: in order, as slots come free, and never once the run has a failure.
    """

    def __init__(self, activity: RunActivity, replay: Replay) -> None:
        self._activity, self._replay = activity, replay
        self._waiting: set[int] = set()
        self._latest: dict[str, int] = {}  # the id of each node's latest task
        self._undoable: dict[str, StepActivity] = {}  # the last try of each step with an undo, by idempotency key
        self._silent: dict[int, TaskStatus] = {}  # the earlier status of tasks that got a slot and recorded nothing
        self._restarted: set[int] = set()  # the tasks that were unfinished when the run last went on
        self._queued = OrderedDict[int, None]()
        self._in_slots: set[int] = set()
        self._slots = 0
        self._is_only_edited = False  # as a child is, which is then let go until its parent comes to it

    def mark_undone(self, key: str) -> None:
        if step := self._undoable.get(key):
            step.span.kind = "undone"

    def read(self, record: records.Record, events: list[Event], at: float) -> None:
        activity = self._activity
        activity.start = activity.start or at
        for event in events:
            if isinstance(event, RunEvent):
                self._run(event, at)
            elif isinstance(event, TaskEvent):
                self._task(event, at)
        if isinstance(record, records.OfCall) and record.task in activity.tasks:
            self._call(record, next((each for each in events if isinstance(each, StepEvent)), None), at)
        elif isinstance(record, records.Undone) and record.step:
            self.mark_undone(record.effect)
        elif isinstance(record, records.Undoing):
            self._end_forward_work(at)
        elif isinstance(record, records.Fail) and record.until is None:
            self._slots = 0
        if not any(isinstance(event, TaskEvent) for event in events):  # no event says that a task woke
            for task_id in [each for each in self._waiting if not self._replay.is_waiting(each)]:
                self._start_working(activity.tasks[task_id], at)
        while self._queued and len(self._in_slots) < self._slots:
            task = activity.tasks[next(iter(self._queued))]
            self._silent[task.id] = task.status
            self._start_working(task, at)
        activity.taken.update(self._replay.arrivals())
        if not isinstance(record, records.Status | records.Reset):
            self._is_only_edited = isinstance(record, records.Resume) and (record.edited or self._is_only_edited)
        if not isinstance(record, records.Crashed):  # which the next process writes, at the end of the outage
            activity.last = at

    def _run(self, event: RunEvent, at: float) -> None:
        activity = self._activity
        if event.status == activity.status == "running" and self._is_only_edited:
            self._take_back(self._silent)
        elif event.status == activity.status == "running":
            activity.record_outage(at)
        activity.status = event.status
        if event.status == "failed":  # only after its running tasks have ended, so the silent ones did not run
            self._take_back(self._silent)
        self._queued, self._in_slots, self._silent, self._slots = OrderedDict(), set(), {}, 0
        if event.status == "running":
            self._slots, unfinished = self._replay.concurrency(), self._replay.unfinished_tasks()
            self._restarted = set(unfinished)
            for task_id, node in unfinished.items():
                task = activity.tasks.setdefault(task_id, TaskActivity(task_id, node, "stopped"))
                if task.status in ("stopped", "failed", "unstarted") and not self._replay.is_waiting(task_id):
                    self._queued[task_id] = None
            return
        for task in activity.tasks.values():
            if task.status in ("running", "retrying") or (task.status == "waiting" and event.status == "cancelled"):
                self._stop(task, at)

    def _end_forward_work(self, at: float) -> None:
        # The run has a failure, or was taken only to be undone.
        self._take_back(self._silent.keys() & self._restarted if self._slots else self._silent)
        self._queued.clear()
        self._slots = self._replay.concurrency()
        for task in self._activity.tasks.values():
            if task.node != UNDO_NODE and task.status in ("running", "retrying", "waiting"):
                self._stop(task, at)

    def _take_back(self, task_ids: Iterable[int]) -> None:
        """These tasks were taken to have begun, and did not."""
        for task in (self._activity.tasks[task_id] for task_id in list(task_ids)):
            task.spans.pop()
            task.status = self._silent.pop(task.id)
            self._in_slots.discard(task.id)

    def _hear_from(self, task: TaskActivity, at: float) -> None:
        self._silent.pop(task.id, None)
        if task.id in self._queued:
            self._start_working(task, at)

    def _stop(self, task: TaskActivity, at: float) -> None:
        self._waiting.discard(task.id)
        self._in_slots.discard(task.id)
        self._silent.pop(task.id, None)
        task.end(at, "interrupted")
        task.status = "stopped"

    def _call(self, record: records.OfCall, event: StepEvent | None, at: float) -> None:
        task = self._activity.tasks[record.task]
        self._hear_from(task, at)
        if event or (isinstance(record, records.Begin) and not record.key.startswith("ctx.")):
            has_ended = event is not None and event.status != "started"
            if not (step := task.open_steps.get(record.key)):
                # An idempotent step need not record its start, so it is taken to follow its task's last record.
                step = StepActivity(name_in(record.key), Span("running", task.last_heard if has_ended else at))
                task.steps.append(step)
                task.open_steps[record.key] = step
            if key := self._replay.key_for_undo(record):
                self._undoable[key] = step
            if event and has_ended:
                del task.open_steps[record.key]
                step.error, step.span.end = event.error, max(at, step.span.start)
                step.span.kind = "completed" if event.status == "completed" else "failed"
        task.last_heard = at

    def _task(self, event: TaskEvent, at: float) -> None:
        task = self._activity.tasks.setdefault(event.task_id, TaskActivity(event.task_id, event.node))
        if event.status == "started":
            self._note_edge_to(task)
            if task.node == UNDO_NODE:  # which needs no slot
                return self._start_working(task, at)
            self._queued[task.id] = None
            return
        self._hear_from(task, at)
        if event.status != "retrying":
            self._in_slots.discard(task.id)
        if not task.spans:  # its start was pruned
            task.begin("running", self._activity.start)
        self._waiting.discard(task.id)
        task.end(at, "failed" if event.error else "completed")
        task.status, task.error = event.status, event.error or task.error
        if event.status == "waiting":
            task.begin("waiting", at)
            self._waiting.add(task.id)
        elif event.status == "retrying":
            until = max(at, self._replay.retry_time(task.id) or at)
            task.spans += [Span("backoff", at, until), Span("running", until)]
            task.retries, task.last_heard = task.retries + 1, until

    def _note_edge_to(self, task: TaskActivity) -> None:
        """On a straight path, a task starts in the record that takes its edge, so `arrivals` never has that edge."""
        if predecessor := self._replay.predecessor(task.id):
            source, source_task = predecessor
            looped = self._latest.get(task.node, 0) > source_task
            self._activity.taken.add((task.node if looped else source, task.node))
            self._latest[task.node] = task.id

    def _start_working(self, task: TaskActivity, at: float) -> None:
        self._waiting.discard(task.id)
        self._queued.pop(task.id, None)
        self._in_slots.add(task.id)
        task.end(at)
        task.begin("running", at)
        task.status = "running"
