"""What a thread's records add up to. Running and loading both go through `Progress.apply`, so they cannot disagree.

It is bookkeeping alone: every decision, and every result of the user's code, is in the records.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import UNSET

from perdure_checkpoint.codec import Codec, Json

from ..definition import END, START, Shape
from . import records
from .arrivals import Arrival, Arrivals, Rank
from .call_fold import START_CHILD, CallState, address_of, apply_to_call, first_state, hand_over, is_step_or_child
from .views import View, merge

_NO_SHAPE = Shape("", 0, [], [], {}, {})
UNDO_NODE = "__undo__"  # what a task that undoes has for its node's name
WHOLE_RUN = -1  # in place of the id of the task to undo
KEYS_IN_A_ROUND = 10**9


@dataclass(slots=True, eq=False)
class Task:
    id: int
    activation: "Activation"
    arg: list[Json] | None = None  # a Send's argument
    result: View | None = None
    goto: Json = None
    calls: dict[str, CallState] = field(default_factory=dict)
    failures: int = 0
    waiting: bool = False
    until: float | None = None  # when it wakes, or is next tried
    lingering: str | None = None  # the owner token of a thread that outlived its attempt
    position: int = 0  # of the last record of its calls
    failed_at: int = 0  # the position when it last failed
    crashes: int = 0  # deaths of its process since it last made progress
    below: int = 0  # how many records its child runs had at the last crash
    edited: bool = False  # it was resumed with an update since it last failed
    patches: dict[str, bool] | None = None
    afresh: bool = False  # it has undone its steps and failed
    round: int = 0  # how often it has started afresh. Each round numbers its keys from further on, so all ids are new.
    undoes: int = 0  # for a task outside the graph, the task whose effects it takes back
    caller: str | None = None  # the key of the `ctx.undo` there that waits for it
    detached: bool = False  # it has left the graph, and nothing waits for it but the end of the run
    held: bool = False  # it could go on, but the model is to have its turn first

    def overdue_waits(self, now: float) -> list[str]:
        """The keys of the waits whose deadlines have passed with no record of that yet, earliest first."""
        due = [(call.until, key) for key, call in self.calls.items() if call.is_timer and (call.until or 0) <= now]
        return [key for _, key in sorted(due)]

    @property
    def has_doubt(self) -> bool:
        """Whether it waits to be told if a step took effect, its own or a child's."""
        return any(call.doubt_below or (call.question and is_step_or_child(key)) for key, call in self.calls.items())

    def holder_of(self, key: str) -> str:
        """The key of the call that now has this one's effect or child."""
        call = self.calls.get(key)
        while call and (later := self.calls.get(call.successor or "")) and later.child == call.child:
            key, call = call.successor or "", later
        return key

    def wake(self) -> None:
        if self.waiting:
            self.waiting, self.until = False, None


@dataclass(slots=True, eq=False)
class Activation:
    id: int
    node: str
    view: View
    scope: dict[str, int]  # the latest activation of each node on the way here
    rank: Rank
    tasks: list[Task] = field(default_factory=list)
    unfinished: int = 0
    merged: View | None = None  # its results, if routing has merged them already

    def results(self) -> list[View]:
        return [task.result or self.view for task in self.tasks] or [self.view]

    def take_results(self) -> list[View]:
        """Also drops the tasks. They refer back to this, and that cycle would keep the state in memory."""
        results, self.tasks = [self.merged] if self.merged else self.results(), []
        return results


class Progress:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.shape = _NO_SHAPE
        self.limits: Json = {}
        self.context: Json = None
        self.scheduled_at: float | None = None
        self.failure: str | None = None
        self.failure_types: list[str] = []  # the class of the exception, and its bases
        self.traceback: str | None = None
        self.alone = False  # no other run of its process is at work
        self.died_alone = False  # its process died while it was alone, so this run was the cause
        self.notes: dict[str, Json] = {}  # an observer's
        self.next_id = 1
        self.final = View(codec, {})  # the state, while nothing is under way
        self.request = View(codec, {})  # an agent's account of what it last sent to its model on this thread
        self.activations: dict[int, Activation] = {}
        self.arrivals = Arrivals()
        self.ended: dict[int, Arrival] = {}
        self.tasks: dict[int, Task] = {}  # the unfinished ones
        self.checkpoint: Task | None = None  # the task that the last record finished, if any
        self.steps_before = 0  # that `Limits.steps` no longer counts
        self.undoing: Literal["failed", "cancelled"] | None = None  # how the run ends, once it is being undone
        self.undos: dict[int, Task] = {}  # those of `tasks` that undo, oldest first
        self.is_rung = False  # a steering message may be waiting
        self.abandoned: dict[str, CallState] = {}  # by address, the steps and children that finished tasks gave up
        self.forget_effects()

    def forget_effects(self) -> None:
        self.first_task = self.next_id  # the children of earlier tasks cannot be undone
        self.undoable: dict[str, CallState] = {}  # the steps of finished tasks that have an undo, by address
        self.settled: dict[str, list[Json] | None] = {}  # by effect, its result or None
        self.undone: dict[str, list[Json]] = {}  # by effect, the `order` and `step` of its `Undone`
        # For a fork, the effects that it builds on and never undoes. Each has the run that owns it, and its name.
        self.shared: dict[str, list[str]] = {}

    def outside_graph(self, task_id: int, node: str) -> Activation:
        return Activation(task_id, node, View(self.codec, {}), {}, (0, 0), unfinished=1)

    def add_undo(self, task_id: int, **fields: Any) -> Task:
        task = self.tasks[task_id] = self.undos[task_id] = Task(
            task_id, self.outside_graph(task_id, UNDO_NODE), **fields
        )
        return task

    def waits_for_undo(self, task: Task) -> bool:
        """A task does not run while its effects are being undone, and two undos of the same effects take turns."""
        if not task.undoes:
            return any(undo.undoes == task.id for undo in self.undos.values())
        earlier = (undo.undoes for undo in self.undos.values() if undo.id < task.id)
        return any(task.undoes in (scope, WHOLE_RUN) for scope in earlier)

    def apply(self, record: records.Record) -> None:
        """Fold in any record but a `Reset`, which `snapshots.fold` takes."""
        self.checkpoint = None
        if type(record) is records.Spend:
            self.request = self.request.patched(record.request)
        if not isinstance(record, records.OfCall):
            _HANDLERS[type(record)](self, record)
        elif task := self.tasks.get(record.task):
            if self.shared and isinstance(record, records.Redo) and record.key in task.calls:
                self.shared.pop(task.calls[record.key].identity or "", None)
            _on_call(task, record)
        elif isinstance(record, records.Late):  # other mail for a finished task came too late to matter
            address = address_of(record.task, record.key)
            for kept in (self.undoable, self.abandoned):
                if address in kept and not kept[address].has_outcome:
                    apply_to_call(kept[address], record, 0)
        elif isinstance(record, records.Bell):
            self._hear(record)

    def _hear(self, bell: records.Bell) -> None:
        self.is_rung = bell.rings
        for name, limit in bell.limits.items():
            if limit is not None and ((present := self.limits.get(name)) is None or limit < present):
                self.limits = self.limits | {name: limit}
        if bell.resumes:
            self._on_resume(records.Resume(self.limits))

    def add(self, arrival: Arrival) -> None:
        if arrival.node == END:
            self.ended[arrival.source_id] = arrival
        else:
            self.arrivals.add(arrival)

    def is_alone(self, activation: Activation) -> bool:
        """Whether all that follows will descend from the activation's one task."""
        return len(self.activations) == len(activation.tasks) == 1 and not self.arrivals and not self.ended

    def at_work(self) -> list[Task]:
        """The tasks that do not wait, and one of each finished activation, which stands for its routers."""
        unrouted = [each.tasks[0] for each in self.activations.values() if each.tasks and not each.unfinished]
        return [*(task for task in self.tasks.values() if not task.waiting), *unrouted]

    def places(self) -> list[Activation | Arrival]:
        return [*self.activations.values(), *self.arrivals, *self.ended.values()]

    def branches(self) -> list[View]:
        """The end of every branch, in a fixed order."""
        order = self.shape.node_order
        places = self.places()
        places.sort(key=lambda p: (order.get(p.source if isinstance(p, Arrival) else p.node, 0), p.rank))
        views = [view for p in places for view in ([p.view] if isinstance(p, Arrival) else p.results())]
        return list({id(view): view for view in views}.values()) or [self.final]

    def views(self) -> Iterator[View]:
        if not (places := self.places()):
            yield self.final
        for place in places:
            yield place.view
            yield from place.results() if isinstance(place, Activation) else ()

    def replace_views(self, change: Callable[[View], View]) -> None:
        """Change every view once, however many places share it."""
        changed = {view: change(view) for view in dict.fromkeys(self.views())}
        self.final = changed.get(self.final, self.final)
        for place in self.places():
            place.view = changed[place.view]
            if isinstance(place, Activation):
                place.merged = None
                for task in place.tasks:
                    task.result = task.result and changed[task.result]

    def _on_run(self, record: records.Run) -> None:
        view = merge(self.branches()).view.alone(record.carry)
        if record.drop:
            view = View(self.codec, {name: value for name, value in view.values.items() if name not in record.drop})
        if record.shape:
            self.shape = Shape(**record.shape)
        self.limits, self.failure, self.final = record.limits, None, View(self.codec, {})
        self.context, self.scheduled_at = record.context, record.scheduled_at
        self.activations, self.arrivals, self.ended, self.tasks, self.notes = {}, Arrivals(), {}, {}, {}
        self.steps_before, self.undoing, self.undos, self.abandoned = 0, None, {}, {}
        self.is_rung = False
        self.forget_effects()
        start = Activation(self.next_id, START, view.alone(record.patch), {START: self.next_id}, (0, 0))
        start.tasks.append(Task(start.id, start, result=start.view))
        self.activations[start.id] = start
        self.next_id += 1
        self.checkpoint = start.tasks[0]

    def _on_start(self, record: records.Start) -> None:
        node, first_id = record.node, record.id
        source: Activation | Arrival
        if record.after is not None:  # straight on from a lone task, with no route or arrival in between
            source = self.activations.pop(record.after)
            view, depth = source.take_results()[0], source.rank[0]
            arguments = [None if record.arg is UNSET else [record.arg]]
        else:
            arrivals = [self.arrivals.take(source_id, node) for source_id in record.sources]
            view = merge([arrival.view for arrival in arrivals]).view.patched(record.patch)
            source, depth, arguments = arrivals[0], max(a.rank[0] for a in arrivals), task_arguments(arrivals)
        if not (self.activations or self.arrivals or self.ended):
            view = view.alone()
        rank = (depth + 1, zlib.crc32(node.encode(), source.rank[1]))
        activation = Activation(first_id, node, view, source.scope | {node: first_id}, rank, [], len(arguments))
        for task_id, arg in enumerate(arguments, first_id):
            self.tasks[task_id] = task = Task(task_id, activation, arg)
            activation.tasks.append(task)
        self.activations[first_id] = activation
        self.next_id = first_id + (activation.unfinished or 1)
        if activation.unfinished > 1:
            _ = view.values  # worked out once here, and not again for each branch

    def _on_done(self, record: records.Done) -> None:
        task = self.tasks.pop(record.task)
        activation = task.activation
        if task.detached:
            task.result, self.is_rung = activation.view, self.is_rung or bool(record.steering)
        elif self.is_alone(activation):
            task.result = activation.view.alone(record.patch)
        else:
            task.result = activation.view.written(task.id, activation.node, record.patch, record.deltas)
        for key, call in task.calls.items():
            if call.undo:
                self.undoable[address_of(task.id, key)] = call
            if (call.tries or (call.child and not key.startswith(START_CHILD))) and call.is_abandoned:
                self.abandoned[address_of(task.id, key)] = call
        if record.anew:
            self.forget_effects()
            self.abandoned = {address: call for address, call in self.abandoned.items() if call.is_in_doubt}
        task.goto, task.calls, task.arg, task.crashes = record.goto, {}, None, 0
        activation.unfinished -= 1
        self.checkpoint = None if task.detached else task

    def _on_detach(self, record: records.Detach) -> None:
        task = self.tasks[record.task]
        stand_in = self.tasks[record.stand_in] = Task(record.stand_in, task.activation, task.arg)
        task.activation.tasks[task.activation.tasks.index(task)] = stand_in
        task.activation, task.detached, self.next_id = self.outside_graph(task.id, record.node), True, stand_in.id + 1

    def _on_hold(self, record: records.Hold) -> None:
        self.tasks[record.task].held = True

    def _on_reopen(self, record: records.Reopen) -> None:
        ended, self.ended = self.ended.values(), {}
        for arrival in ended:
            arrival.node = record.node
            self.add(arrival)

    def _on_route(self, record: records.Route) -> None:
        source = self.activations.pop(record.id)
        view = merge(source.take_results()).view.patched(record.patch)
        for node, plain, args in record.to:
            self.add(Arrival(source.id, source.node, node, view, source.scope, source.rank, plain, args))
        if len(record.to) > 1:
            _ = view.values

    def _on_notes(self, record: records.Notes) -> None:
        for name, note in record.notes.items():
            if note is None:
                self.notes.pop(name, None)
            else:
                self.notes[name] = note

    def _on_suspend(self, record: records.Suspend) -> None:
        task = self.tasks[record.task]
        task.waiting, task.until, task.crashes = True, record.until, 0

    def _on_due(self, record: records.Due) -> None:
        task = self.tasks[record.task]
        task.held = False
        task.wake()

    def _on_fail(self, record: records.Fail) -> None:
        if task := self.tasks.get(record.task):
            task.failures += 1
            task.waiting, task.until, task.failed_at, task.edited = False, record.until, task.position, False
            for call in (task.calls[key] for key in record.fatal):
                call.fatal, call.failures, call.ended, call.turn = True, 0, 0, 0
        if record.until is None and not self.failure:
            self.failure, self.failure_types = record.error, record.types or types_in(record.error)
            self.traceback = record.traceback

    def _on_crashed(self, record: records.Crashed) -> None:
        self.died_alone, self.alone = self.alone, False
        paused = set(record.paused)
        for task in self.at_work():
            if task.id not in paused:
                below = record.below.get(str(task.id), 0)
                task.crashes, task.below = task.crashes + 1 if below == task.below else 1, below

    def _on_alone(self, record: records.Alone) -> None:
        self.alone = record.alone

    def _on_resume(self, record: records.Resume) -> None:
        self.failure, self.limits, self.died_alone = None, record.limits, False
        for task in self.at_work():
            task.crashes = 0
        for task in self.tasks.values():
            task.failures, task.crashes, task.edited = 0, 0, task.edited or record.edited
            if not task.waiting:
                task.until = None

    def _on_recount(self, record: records.Recount) -> None:
        self.steps_before = record.steps

    def _on_patched(self, record: records.Patched) -> None:
        task = self.tasks[record.task]
        task.patches = (task.patches or {}) | {record.name: record.value}

    def _on_undoing(self, record: records.Undoing) -> None:
        self.undoing = record.ending

    def _on_undo(self, record: records.Undo) -> None:
        self.add_undo(record.id, undoes=record.of, caller=record.caller or None)
        self.next_id = record.id + 1
        if record.afresh:
            self.tasks[record.of].afresh = True

    def _on_settled(self, record: records.Settled) -> None:
        self.settled[record.effect] = None if record.value is UNSET else [record.value]

    def _on_undone(self, record: records.Undone) -> None:
        self.undone[record.effect] = [record.order, record.step]

    def _on_undo_ended(self, record: records.UndoEnded) -> None:
        task = self.undos.pop(record.task)
        task.result = self.tasks.pop(task.id).activation.view
        if undone := self.tasks.get(task.undoes):
            undone.wake()

    def _on_afresh(self, record: records.Afresh) -> None:
        task = self.tasks[record.task]
        for call in task.calls.values():
            self.shared.pop(call.identity or "", None)
        task.calls, task.patches, task.afresh, task.round, task.failed_at = {}, None, False, task.round + 1, 0

    def _on_status(self, record: records.Status) -> None:
        self.alone = False
        if record.status == "completed":
            views = [self.ended[source].view for source in record.sources]
            self.final, self.ended = merge(views).view.alone(record.patch), {}


# Each `_on_` method handles the record that it is annotated with.
_HANDLERS = {fn.__annotations__["record"]: fn for name, fn in vars(Progress).items() if name.startswith("_on_")}
_WAKING = (records.Answer, records.Signal, records.Wake, records.Late)


def types_in(failure: str | None) -> list[str]:
    """Format 1 kept only the words of a failure, which begin with the name of its class."""
    return [f"perdure.{failure.partition(':')[0]}"] if failure else []


def _on_call(task: Task, record: records.OfCall) -> None:
    if not (key := record.key):  # about the task as a whole. A `Spend` is kept only for history.
        if isinstance(record, records.Linger):
            task.lingering = record.owner
        return
    task.position += 1
    if isinstance(record, records.Forget):
        del task.calls[key]
        return
    if key not in task.calls:
        if isinstance(record, records.Late):  # as a first record it has no origin, so another call might match it
            return
        if task.round and isinstance(record, _WAKING):  # mail for an earlier round
            return
        task.calls[key] = first_state(record, task.position)
    apply_to_call(task.calls[key], record, task.position)
    if isinstance(record, records.Result):
        task.crashes = 0
    elif isinstance(record, records.TakeOver):
        hand_over(task.calls[record.of], task.calls[key], record)
    elif isinstance(record, _WAKING):
        task.wake()


def task_arguments(arrivals: list[Arrival]) -> list[list[Json] | None]:
    """One entry for each task that these arrivals make: a Send's argument, or None for the one on the state."""
    arguments: list[list[Json] | None] = []
    on_state = False
    for arrival in arrivals:
        if arrival.plain and not on_state:
            on_state = True
            arguments.append(None)
        arguments += ([arg] for arg in arrival.args)
    return arguments
