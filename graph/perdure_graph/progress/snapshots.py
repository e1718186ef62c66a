"""A `Progress` as JSON and back. Branches share most of their state and history, and do so here too.

The names of the fields of `Shape`, `Task` and `CallState` are stored, and so is the order of those of `Write`.
"""

import math
from dataclasses import fields

from perdure_checkpoint.codec import Json

from ..definition import Shape
from . import records
from .arrivals import Arrival, Arrivals
from .call_fold import CallState
from .fold import Activation, Progress, Task, types_in
from .views import Link, View, Write, links_since

_DEFAULTS = vars(CallState())
_TASK_FIELDS = [each.name for each in fields(Task) if each.name not in ("activation", "result", "goto", "calls")]


def fold(progress: Progress, record: records.Record) -> None:
    """Apply any record. A `Reset` holds a whole snapshot: forks, upgrades and edits are written so."""
    if isinstance(record, records.Reset):
        restore(progress, record.to)
        if record.fork:  # those are its source's to report
            progress.abandoned = {}
    else:
        progress.apply(record)


def capture(progress: Progress) -> Json:
    views = _ViewTable()
    return {
        "format": records.FORMAT,
        "shape": progress.shape.to_json(),
        "limits": progress.limits,
        "context": progress.context,
        "scheduled_at": progress.scheduled_at,
        "failure": progress.failure,
        "failure_types": progress.failure_types,
        "traceback": progress.traceback,
        "alone": progress.alone,
        "next": progress.next_id,
        "notes": dict(progress.notes),
        "checkpoint": progress.checkpoint and progress.checkpoint.id,
        "activations": [
            [a.id, a.node, views.add(a.view), a.scope, a.rank, [_task(task, views) for task in a.tasks]]
            for a in progress.activations.values()
        ],
        "arrivals": [
            [a.source_id, a.source, a.node, views.add(a.view), a.scope, a.rank, a.plain, a.args]
            for a in (*progress.arrivals, *progress.ended.values())
        ],
        "steps_before": progress.steps_before,
        "rung": progress.is_rung,
        "detached": [[task.activation.node, _task(task, views)] for task in progress.tasks.values() if task.detached],
        "abandoned": {address: _call(call) for address, call in progress.abandoned.items()},
        "undo": {
            "ending": progress.undoing,
            "tasks": [_task(task, views) for task in progress.undos.values()],
            "first_task": progress.first_task,
            "steps": {address: _call(call) for address, call in progress.undoable.items()},
            "settled": dict(progress.settled),
            "undone": dict(progress.undone),
            **({"shared": dict(progress.shared)} if progress.shared else {}),
        },
        "request": progress.codec.encode(progress.request.values, limit=math.inf),
        "final": views.add(progress.final),
        "views": views.rows,
        "links": views.links,
        "writes": [list(write) for write in views.writes.values()],
    }


def restore(progress: Progress, data: Json) -> None:
    views = _restore_views(progress, data)
    progress.shape = Shape(**data["shape"])
    progress.limits, progress.failure, progress.next_id = data["limits"], data["failure"], data["next"]
    progress.failure_types = data.get("failure_types") or types_in(progress.failure)
    progress.context, progress.scheduled_at = data.get("context"), data.get("scheduled_at")
    progress.traceback, progress.alone = data.get("traceback"), data.get("alone", False)
    progress.final, progress.checkpoint, progress.notes = views[data["final"]], None, dict(data["notes"])
    progress.activations, progress.arrivals, progress.ended, progress.tasks = {}, Arrivals(), {}, {}
    for activation_id, node, view, scope, rank, tasks in data["activations"]:
        activation = Activation(activation_id, node, views[view], scope, (rank[0], rank[1]))
        progress.activations[activation_id] = activation
        for stored in tasks:
            task = Task(activation=activation, **stored)
            activation.tasks.append(task)
            if "result" in stored:
                task.result = views[stored["result"]]
                if task.id == data["checkpoint"]:
                    progress.checkpoint = task
            else:
                task.calls = _calls(stored.get("calls", {}))
                progress.tasks[task.id] = task
                activation.unfinished += 1
    for source_id, source, node, view, scope, rank, plain, args in data["arrivals"]:
        progress.add(Arrival(source_id, source, node, views[view], scope, (rank[0], rank[1]), plain, args))
    for node, stored in data.get("detached", ()):
        task = progress.tasks[stored["id"]] = Task(activation=progress.outside_graph(stored["id"], node), **stored)
        task.calls = _calls(stored.get("calls", {}))
    progress.steps_before, progress.is_rung = data.get("steps_before", 0), data.get("rung", False)
    progress.request = View(progress.codec, progress.codec.decode(data.get("request", {}), frozen=True))
    progress.abandoned = _calls(data.get("abandoned", {}))
    _restore_undos(progress, data.get("undo", {}))


def _restore_undos(progress: Progress, data: Json) -> None:
    progress.undoing, progress.undos, progress.first_task = data.get("ending"), {}, data.get("first_task", 0)
    progress.undoable = _calls(data.get("steps", {}))
    progress.settled, progress.undone = dict(data.get("settled", {})), dict(data.get("undone", {}))
    progress.shared = dict(data.get("shared", {}))
    for stored in data.get("tasks", ()):
        fields = {name: value for name, value in stored.items() if name != "id"}
        progress.add_undo(stored["id"], **fields | {"calls": _calls(stored.get("calls", {}))})


def _calls(stored: Json) -> dict[str, CallState]:
    return {key: CallState(**call) for key, call in stored.items()}


def _task(task: Task, views: "_ViewTable") -> Json:
    if task.result:
        done = {"id": task.id, "result": views.add(task.result, task.activation.view), "goto": task.goto}
        return done | {"crashes": task.crashes} if task.crashes else done
    stored = {name: value for name in _TASK_FIELDS if (value := getattr(task, name)) not in (None, False)}
    return stored | {"calls": {key: _call(call) for key, call in task.calls.items()}} if task.calls else stored


def _call(call: CallState) -> Json:
    return {name: value for name, value in vars(call).items() if value != _DEFAULTS[name]}


class _ViewTable:
    """Stores the first view whole, and each of the others as a patch on an earlier one."""

    def __init__(self) -> None:
        self.rows: list[Json] = []
        self.links: list[Json] = []
        self.writes: dict[int, Write] = {}
        self._view_numbers: dict[View, int] = {}
        self._link_numbers: dict[Link | None, int | None] = {None: None}
        self._last: View | None = None

    def add(self, view: View, base: View | None = None) -> int:
        if view not in self._view_numbers:
            if base is None:
                base, self._last = self._last, view
            patch = view.patch_from(base) if base else None
            if patch is None:
                encode = view.codec.encode
                base, patch = None, {name: ["set", encode(v, name, limit=math.inf)] for name, v in view.values.items()}
            writers = {name: sorted(ids) for name, ids in view.writers.items()}
            self._view_numbers[view] = len(self.rows)
            self.rows.append([base and self._view_numbers[base], patch, self._add_log(view.log), writers])
        return self._view_numbers[view]

    def _add_log(self, log: Link | None) -> int | None:
        for link in links_since(log, self._link_numbers):
            self._link_numbers[link] = len(self.links)
            self.links.append([link.write.id, self._link_numbers[link.previous]])
            self.writes[link.write.id] = link.write
        return self._link_numbers[log]


def _restore_views(progress: Progress, data: Json) -> list[View]:
    writes = {stored[0]: Write(*stored) for stored in data["writes"]}
    links: list[Link] = []
    for write_id, previous in data["links"]:
        links.append(Link(writes[write_id], None if previous is None else links[previous]))
    views: list[View] = []
    for base, patch, log, writers in data["views"]:
        source = View(progress.codec, {}) if base is None else views[base]
        _ = source.values  # worked out once, and not again for each view that builds on it
        ids = {name: frozenset(stored) for name, stored in writers.items()}
        views.append(View(progress.codec, source, patch, None if log is None else links[log], ids))
    return views
