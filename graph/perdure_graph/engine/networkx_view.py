"""Graphs to look at: a shape as it is drawn, and the tasks of a stored run. They need none of the user's code."""

import math
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.storage import UNFINISHED, Backend, RunRow

from ..definition import Shape, load_networkx
from ..progress import UNDO_NODE, WHOLE_RUN, Progress, records, task_at
from .loading import replay_outline

if TYPE_CHECKING:
    import networkx


@dataclass(eq=False)
class _Task:
    name: str
    run_id: str
    node: str
    began: float
    after: list["_Task"]  # the tasks of its own run that led to it
    ended: float = math.inf
    status: str = "completed"
    children: list[list["_Task"]] = field(default_factory=list)  # the tasks of each child run
    is_nested: bool = False  # it undoes one task, and so counts as a child run of that task


def as_drawn(shape: Shape) -> Shape:
    return shape.as_drawn()


def task_graph(backend: Backend, run_id: str, now: float) -> "networkx.DiGraph[str]":
    """Of a run and its children. It blocks."""
    tasks: dict[tuple[str | None, int], _Task] = {}
    for row in backend.tree(run_id).everyone:
        own = _tasks_of(backend, row, now)
        if own and row.parent_id and (parent := tasks.get((row.parent_id, task_at(row.address)))):
            parent.children.append(_unnested(own))
        elif own and row.starter_id and (parent := tasks.get((row.starter_id, task_at(row.address)))):
            next(iter(own.values())).after = [parent]
        tasks |= {(row.id, task_id): task for task_id, task in own.items()}
    graph: networkx.DiGraph[str] = load_networkx().DiGraph()
    for task in tasks.values():
        graph.add_node(task.name, run_id=task.run_id, node=task.node, status=task.status, seconds=_own_seconds(task))
    for task in tasks.values():
        graph.add_edges_from((source.name, task.name) for source in _with_children(task.after))
        for child in task.children:
            # A child that began after another had ended was waiting for that one.
            earlier = [other for other in task.children if other is not child and _end(other) <= child[0].began]
            earlier = [other for other in earlier if other[0].began < child[0].began]
            sources = [task, *_last(max(earlier, key=_end, default=[]))]
            graph.add_edges_from((a.name, b.name) for a, b in product(sources, (b for b in child if not b.after)))
    return graph


def _tasks_of(backend: Backend, row: RunRow, now: float) -> dict[int, _Task]:
    tasks: dict[int, _Task] = {}
    results: dict[int, list[_Task]] = {}  # by activation, the tasks whose updates it passes on
    progress, undoing_since = Progress(Codec()), math.inf
    for stored, record in replay_outline(backend, row, progress):
        after: list[_Task] = []
        if isinstance(record, records.Start):
            sources = record.sources if record.after is None else [record.after]
            results[record.id] = after = [task for source in sources for task in results.get(source, ())]
            activations = [progress.activations[record.id]]
        else:  # a fork, or a run whose beginning was pruned, has tasks from the start
            activations = [] if results else list(progress.activations.values())
        for activation in (each for each in activations if each.unfinished):
            results[activation.id] = []
            for task_id in (each.id for each in activation.tasks if not each.result):
                tasks[task_id] = _Task(f"{row.id}/{task_id}", row.id, activation.node, stored.at, after)
                results[activation.id].append(tasks[task_id])
        if isinstance(record, records.Done | records.Fail | records.UndoEnded) and record.task in tasks:
            tasks[record.task].ended = stored.at
        elif isinstance(record, records.Undoing):
            undoing_since = stored.at
        elif isinstance(record, records.Undo):
            undo = _Task(f"{row.id}/{record.id}", row.id, UNDO_NODE, stored.at, [])
            if record.of == WHOLE_RUN:
                undo.after = _unfollowed(_unnested(tasks))
            elif record.of in tasks:
                undo.is_nested = True
                tasks[record.of].children.append([undo])
            tasks[record.id] = undo
    is_live = row.status in UNFINISHED
    for task_id, task in tasks.items():
        if not (unfinished := progress.tasks.get(task_id)):
            continue
        is_spent = unfinished.failures and unfinished.until is None
        if progress.undoing and not unfinished.undoes:
            task.status, task.ended = ("failed", task.ended) if is_spent else ("cancelled", undoing_since)
        else:
            has_failed = row.status == "failed" and is_spent
            waits = unfinished.waiting and row.status != "cancelled"
            task.status = "failed" if has_failed else "waiting" if waits else "running" if is_live else "cancelled"
            task.ended = task.ended if has_failed else now if is_live else row.updated_at
    return tasks


def _with_children(tasks: list[_Task]) -> list[_Task]:
    """What follows a task follows its child runs too."""
    return [each for task in tasks for each in (task, *(last for child in task.children for last in _last(child)))]


def _last(run: list[_Task]) -> list[_Task]:
    return _with_children(_unfollowed(run))


def _unfollowed(run: list[_Task]) -> list[_Task]:
    followed = {source for task in run for source in task.after}
    return [task for task in run if task not in followed]


def _unnested(tasks: dict[int, _Task]) -> list[_Task]:
    return [task for task in tasks.values() if not task.is_nested]


def _end(run: list[_Task]) -> float:
    return max(task.ended for task in run)


def _own_seconds(task: _Task) -> float:
    """Without the time in which a child run was under way, so that a path counts nothing twice."""
    seconds, reached = task.ended - task.began, task.began
    for began, ended in sorted((child[0].began, min(_end(child), task.ended)) for child in task.children):
        seconds -= max(0.0, ended - max(began, reached))
        reached = max(reached, ended)
    return max(seconds, 0.0)
