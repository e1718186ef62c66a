"""What happened in one run, task by task, read from its journal with none of the user's code."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.journal import Reading
from perdure_checkpoint.storage import Backend
from perdure_graph import END, START, Event, Progress, RunEvent, Shape, StepEvent, TaskEvent, events_of, replay

SpanKind: TypeAlias = Literal["running", "completed", "waiting", "backoff", "failed", "interrupted"]
TaskStatus: TypeAlias = Literal["running", "waiting", "retrying", "failed", "stopped", "completed"]
NodeStatus: TypeAlias = Literal["running", "waiting", "retrying", "failed", "stopped", "completed", "idle"]

BY_URGENCY: tuple[TaskStatus, ...] = ("failed", "retrying", "running", "waiting", "stopped", "completed")


@dataclass(slots=True)
class Span:
    kind: SpanKind
    start: float
    end: float | None = None


@dataclass(slots=True)
class TaskStory:
    id: int
    node: str
    status: TaskStatus = "running"
    spans: list[Span] = field(default_factory=list)
    steps: list[StepEvent] = field(default_factory=list)  # those that ended
    error: str | None = None  # the latest, even if a retry then went well
    retries: int = 0
    interruptions: int = 0

    def begin(self, kind: SpanKind, at: float) -> None:
        self.spans.append(Span(kind, at))

    def end(self, at: float, outcome: SpanKind = "completed") -> None:
        """Close the open span. `outcome` is how the work in it went."""
        while len(self.spans) > 1 and self.spans[-1].start > at:  # a retry whose time never came
            self.spans.pop()
            self.spans[-1].end = None
        if self.spans and (span := self.spans[-1]).end is None:
            span.end = max(at, span.start)
            span.kind = outcome if span.kind == "running" else span.kind


@dataclass
class Story:
    """`outages` are the stretches from a process's last record to the first of the one that took over."""

    shape: Shape | None = None  # None until the run starts, and once it has been pruned
    start: float = 0.0
    last: float = 0.0
    status: str = "pending"
    tasks: dict[int, TaskStory] = field(default_factory=dict)
    taken: set[tuple[str, str]] = field(default_factory=set)
    outages: list[tuple[float, float]] = field(default_factory=list)

    def by_node(self) -> dict[str, list[TaskStory]]:
        """In the order in which the nodes first ran."""
        groups: dict[str, list[TaskStory]] = {}
        for task in self.tasks.values():
            groups.setdefault(task.node, []).append(task)
        return groups

    def nodes(self) -> dict[str, tuple[NodeStatus, Counter[TaskStatus]]]:
        """Each node's most urgent status, and how many of its tasks have each."""
        groups, found = self.by_node(), dict[str, tuple[NodeStatus, Counter[TaskStatus]]]()
        for node in self.shape.outline()[0] if self.shape else ():
            counts = Counter(task.status for task in groups.get(node, ()))
            passed = node == START or (node == END and self.status == "completed")
            urgent = next((status for status in BY_URGENCY if counts[status]), None)
            found[node] = (urgent or ("completed" if passed else "idle"), counts)
        return found

    def cut_off(self, at: float) -> None:
        """The process ended some time after the last record."""
        self.outages.append((self.last, at))
        for task in self.tasks.values():
            if task.status in ("running", "retrying"):
                task.end(self.last, "interrupted")
                task.status, task.interruptions = "stopped", task.interruptions + 1


def read_story(backend: Backend, run_id: str) -> Story:
    story = Story()
    first = next(iter(backend.follow(0, 1, run_id)), None)
    # Once a run's beginning is pruned, the first record of its tree may be a child's.
    reading = Reading(backend, run_id, snapshot_at=first.seq - 1 if first and first.run_id == run_id else 0)
    if reading.pruned or not reading.run.head:
        return story
    reader = _Reader(story, progress := Progress(Codec()))
    for record in replay(reading, progress):
        if record.run_id == run_id:
            reader.read(list(events_of(record, progress.codec)), record.at)
    story.shape, story.status = progress.shape, reading.run.status if story.status == "pending" else story.status
    return story


class _Reader:
    def __init__(self, story: Story, progress: Progress) -> None:
        self._story, self._progress = story, progress
        self._waiting: set[int] = set()
        self._latest: dict[str, int] = {}  # each node's last activation

    def read(self, events: list[Event], at: float) -> None:
        story, progress = self._story, self._progress
        story.start = story.start or at
        for event in events:
            if isinstance(event, RunEvent):
                self._run(event, at)
            elif isinstance(event, TaskEvent):
                self._task(event, at)
            elif isinstance(event, StepEvent) and event.status != "started" and event.task_id in story.tasks:
                story.tasks[event.task_id].steps.append(event)
        if not any(isinstance(event, TaskEvent) for event in events):  # no event says that a task woke
            for task_id in [each for each in self._waiting if not _waits(progress, each)]:
                self._go_on(story.tasks[task_id], at)
        for arrivals in (progress.arrivals, progress.ended):
            story.taken.update((arrival.source, arrival.node) for arrival in arrivals.values())
        story.last = at

    def _run(self, event: RunEvent, at: float) -> None:
        story = self._story
        if event.status == story.status == "running":
            story.cut_off(at)
        story.status = event.status
        if event.status == "running":
            for live in self._progress.tasks.values():
                task = story.tasks.setdefault(live.id, TaskStory(live.id, live.activation.node, "stopped"))
                if task.status in ("stopped", "failed") and not live.waiting:
                    self._go_on(task, at)
            return
        for task in story.tasks.values():
            if task.status in ("running", "retrying") or (task.status == "waiting" and event.status == "cancelled"):
                self._waiting.discard(task.id)
                task.end(at, "interrupted")
                task.status = "stopped"

    def _task(self, event: TaskEvent, at: float) -> None:
        task = self._story.tasks.setdefault(event.task_id, TaskStory(event.task_id, event.node))
        if event.status == "started":
            self._arrive(task.id)
            return self._go_on(task, at)
        if not task.spans:  # its start was pruned
            task.begin("running", self._story.start)
        self._waiting.discard(task.id)
        task.end(at, "failed" if event.error else "completed")
        task.status, task.error = event.status, event.error or task.error
        if event.status == "waiting":
            task.begin("waiting", at)
            self._waiting.add(task.id)
        elif event.status == "retrying":
            until = max(at, self._progress.tasks[task.id].until or at)
            task.spans += [Span("backoff", at, until), Span("running", until)]
            task.retries += 1

    def _arrive(self, task_id: int) -> None:
        """Note the edge that led to a task. On a straight path, the arrival does not outlast its record."""
        activation = self._progress.tasks[task_id].activation
        node, scope = activation.node, activation.scope
        if activation.id == task_id:
            source = max((name for name in scope if name != node), key=scope.__getitem__)
            self._story.taken.add((node if self._latest.get(node, 0) > scope[source] else source, node))
            self._latest[node] = task_id

    def _go_on(self, task: TaskStory, at: float) -> None:
        self._waiting.discard(task.id)
        task.end(at)
        task.begin("running", at)
        task.status = "running"


def _waits(progress: Progress, task_id: int) -> bool:
    return task_id in progress.tasks and progress.tasks[task_id].waiting
