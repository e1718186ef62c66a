"""Makes the records that move a run along its edges. This is where routers and custom reducers are called."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextvars import Context
from typing import Any

from msgspec import UNSET

from perdure_checkpoint.codec import Json, Patch

from ..definition import END, Plan, choices
from ..progress import (
    Activation,
    Progress,
    View,
    in_merge_order,
    merge,
    next_arrivals,
    records,
    task_arguments,
)


class Routing:
    """Works out where a finished activation leads. If `is_async`, `await_routers` comes before `record`."""

    def __init__(self, plan: Plan, progress: Progress, activation: Activation, context: Context) -> None:
        self._progress, self._activation = progress, activation
        activation.merged, self._patch = _join(plan, activation.results())
        self._chosen = [choice for task in activation.tasks for choice in task.goto or ()]
        self._routers, self._answers = [], []
        if not activation.tasks or any(task.goto is None for task in activation.tasks):
            self._chosen[:0] = plan.always.get(activation.node, ())
            self._routers = plan.routers.get(activation.node, [])
        if self._routers:
            state = plan.schema.view(activation.merged.patched(self._patch).values)
            self._answers = [context.run(router.fn, state) for router in self._routers]
        self.is_async = any(type(answer) is not str and inspect.isawaitable(answer) for answer in self._answers)

    async def await_routers(self) -> None:
        self._answers = [await answer if inspect.isawaitable(answer) else answer for answer in self._answers]

    def record(self) -> records.Route | records.Start:
        progress, activation, chosen = self._progress, self._activation, self._chosen
        for router, answer in zip(self._routers, self._answers, strict=True):
            who = f"The router after {activation.node!r}"
            chosen += choices(progress.codec, answer, router.targets, who, router.aliases)
        is_one_way = len(chosen) == 1 and len(chosen[0]) < 3 and chosen[0][0] != END
        if is_one_way and not self.is_async and progress.is_alone(activation):
            # With nothing beside it the scheduler has no choice, so one record both routes and starts.
            node, *argument = chosen[0]
            return records.Start(progress.next_id, node, 1, after=activation.id, arg=argument[0] if argument else UNSET)
        return records.Route(activation.id, _pooled(chosen), self._patch)


def next_start(plan: Plan, progress: Progress) -> records.Start | None:
    """The record that activates the node which the scheduler picks, if it picks any."""
    if not (arrivals := next_arrivals(progress)):
        return None
    _, patch = _join(plan, [arrival.view for arrival in arrivals])
    sources = [arrival.source_id for arrival in arrivals]
    return records.Start(progress.next_id, arrivals[0].node, len(task_arguments(arrivals)), sources, patch)


def completion(plan: Plan, progress: Progress) -> records.Status:
    """The last record of a run whose branches have all come to the end."""
    ended = in_merge_order(progress.shape, progress.ended.values())
    _, patch = _join(plan, [arrival.view for arrival in ended])
    return records.Status("completed", sources=[arrival.source_id for arrival in ended], patch=patch)


def make_way(plan: Plan, progress: Progress, busy: Collection[int]) -> Iterator[records.Record]:
    """Let a run read a steering message, where it would otherwise wait or end first.

    Each record is to be folded before the next is made. `busy` has the tasks that are about to run, or running.
    A task with a doubt stays, since a model that went on without knowing its outcome might have the work done again.
    """
    assert plan.steering
    for task in list(progress.tasks.values()):
        if not (task.waiting and task.arg) or task.id in busy or task.detached or task.has_doubt:
            continue
        if any(call.until_steered and not call.has_outcome for call in task.calls.values()):
            yield records.Due(task.id)
        else:
            node, view = task.activation.node, task.activation.view
            update = plan.steering.stand_in(progress.codec.decode(task.arg[0]))
            patch, deltas = plan.schema.change(progress.codec, view.values, update, f"The update from node {node!r}")
            yield records.Detach(task.id, node, stand_in := progress.next_id)
            yield records.Done(stand_in, node, patch, deltas)
    if progress.ended and not progress.activations and not progress.arrivals:
        yield records.Reopen(plan.steering.node)


def holds_calls(plan: Plan, progress: Progress) -> bool:
    """Whether a call that has waited must not begin yet, because the model may be about to withdraw it.

    That is so while a message is unread, while the model has its turn, and until the withdrawals of that turn are made.
    """
    if not (steering := plan.steering):
        return False
    in_graph = (task for task in progress.tasks.values() if not task.detached)
    return (
        progress.is_rung
        or bool(progress.arrivals)
        or not all(activation.unfinished for activation in progress.activations.values())
        or any(not task.arg or steering.goes_first(progress.codec.decode(task.arg[0])) for task in in_graph)
    )


def _join(plan: Plan, views: Sequence[View]) -> tuple[View, Patch | None]:
    """The merged view, and the patch on it that a record must hold so that loading needs none of the user's code."""
    if len(views) == 1:
        return views[0], None
    view, deltas = merge(views, strict=True)
    patch = plan.schema.rejoin(view.codec, view.values, deltas) or None
    return view, patch


def _pooled(chosen: list[Json]) -> list[Json]:
    """For each node that was chosen: whether an edge leads there, and the arguments of its Sends."""
    pooled: dict[str, list[Any]] = {}
    for node, *argument in chosen or [[END]]:
        entry = pooled.setdefault(node, [node, False, []])
        if not argument:
            entry[1] = True
        elif len(argument) == 1:
            entry[2] += argument
    return list(pooled.values())
