"""A thread's past: its checkpoints, and the progress at one of them."""

import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.errors import InvalidInput, NotFound
from perdure_checkpoint.journal import Reading
from perdure_checkpoint.storage import Backend, RunRow
from perdure_graph.cached import cached_property
from perdure_graph.definition import START, Plan
from perdure_graph.engine import (
    Catalog,
    Loaded,
    StateAt,
    copy_of_child,
    descendants_of,
    fit,
    load,
    read_snapshot,
    replay,
    undone_by_now,
)
from perdure_graph.progress import (
    Effect,
    Progress,
    Task,
    View,
    effects_of,
    is_step_or_child,
    merge,
    records,
    restore,
    task_at,
    without_effect,
)

EDIT = "__edit__"


class Checkpoint:
    """A position in a thread's journal: after an input (`node` is `START`), a task, or an edit by `resume`.

    Its `state` is what that task saw, with its update. Nothing of branches beside it is in there. An edit has the
    `node` `"__edit__"`, and the state of all branches together.
    """

    def __init__(self, run: RunRow, seq: int, at: float, node: str, seen: View, view: View, plan: Plan | None) -> None:
        self.id = f"{run.id}:{seq}"
        self.run_id = run.id
        self.thread = run.thread
        self.node = node
        self.created_at = datetime.fromtimestamp(at, UTC)
        self._seen, self._view, self._plan = seen, view, plan

    def __repr__(self) -> str:
        return f"<Checkpoint {self.id} after {self.node!r}>"

    @cached_property
    def state(self) -> Any:
        return StateAt(self._view.values, self._view.codec, self._plan).state()

    def _state_before(self) -> Any:
        """What the task saw. None for an input."""
        return None if self.node == START else StateAt(self._seen.values, self._seen.codec, self._plan).state()


def checkpoints(backend: Backend, catalog: Catalog, thread: str) -> list[Checkpoint]:
    runs = {run.id: run for run in reversed(backend.runs(thread=thread))}
    if not runs:
        raise NotFound(f"There is no thread {thread!r} in this workspace. `perdure runs` lists them.")
    if (last := backend.last_started(thread)) is None:
        return []
    plan = catalog.find_for(last)
    reading, progress = Reading(backend, last.id, snapshot_at=0), Progress(catalog.codec(plan))
    found: list[Checkpoint] = []
    for run_id, seq, at, is_edit in _positions(reading, progress):
        if is_edit:
            view = merge(progress.branches()).view
            about = EDIT, found[-1]._view if found else view, view
        elif (task := progress.checkpoint) and task.result:
            about = task.activation.node, task.activation.view, task.result
        else:
            continue
        # A pruned thread starts at a snapshot, which is in the first run that reaches that far.
        run = runs.get(run_id or "") or next((run for run in runs.values() if run.head >= seq), last)
        found.append(Checkpoint(run, seq, at or run.updated_at, *about, plan))
    return found


def progress_at(backend: Backend, catalog: Catalog, checkpoint_id: str) -> tuple[RunRow, Plan, Progress]:
    """A checkpoint's run, and its thread as it was then, fitted to the present code."""
    run_id, _, position = str(checkpoint_id).partition(":")
    if position.isascii() and position.isdigit() and len(position) < 18 and (run := backend.run(run_id)):
        plan = catalog.plan_for(run)
        reading, progress = Reading(backend, run_id, snapshot_at=int(position)), Progress(catalog.codec(plan))
        for _, seq, _, is_edit in () if reading.pruned else _positions(reading, progress):
            if seq == int(position) and (progress.checkpoint or is_edit):
                if relied_on := _learn_from_source(backend, run, progress):
                    raise InvalidInput(
                        f"Checkpoint {checkpoint_id} builds on the step {relied_on[-1]!r}, which was undone later, "
                        "and a fork would go on as if it stood. Fork a checkpoint from before it, which makes it anew."
                    )
                fit(Loaded(progress, reading.position, suspect=True), plan, f"Checkpoint {checkpoint_id}")
                _copy_completed_children(backend, progress)
                return run, plan, progress
            if seq >= int(position):
                break
    raise NotFound(
        f"There is no checkpoint {checkpoint_id!r:.80}, or it has been pruned. `perdure checkpoints THREAD` lists them."
    )


def _learn_from_source(backend: Backend, run: RunRow, progress: Progress) -> list[str]:
    """Tell a checkpoint's progress what has since become of its steps that have an undo.

    A step that was undone, or that took no effect, is forgotten, so that the fork makes it anew. One that was under way
    gets its result. Those that stand or are in doubt go into `progress.shared`, and stay the source's to undo. Returns
    the name of each step that was undone and cannot be forgotten, because the state or a later step builds on it.
    """
    afresh = {task.id for task in progress.tasks.values() if task.afresh or progress.waits_for_undo(task)}
    is_open = any(not effect.call.result for effect in effects_of(run.id, progress))
    latest = load(backend, run.id, Codec()) if is_open else None
    _release_keys(run, progress, latest.progress if latest else progress)
    untaken = {effect.identity for effect in without_effect(run.id, progress)}
    over = {*progress.undone, *untaken}
    own = [e for e in effects_of(run.id, progress) if task_at(e.address) not in afresh and e.identity not in over]
    for owner, effect in _effects_of_ended_children(backend, run, progress, afresh):
        if effect.identity not in over:
            progress.shared[effect.identity] = [owner, effect.name]
    undone = undone_by_now(backend, {run.id, *(owner for owner, _ in progress.shared.values())})
    relied_on = [name for identity, (_, name) in progress.shared.items() if identity in undone]
    ended = effects_of(run.id, latest.progress) if latest else ()
    results = {effect.identity: effect.result for effect in ended if not effect.call.unstored}
    # Newest first, so that a step which is to be forgotten does not count as building on an earlier one.
    for effect in reversed(own):
        task = progress.tasks.get(task_at(effect.address))
        if effect.identity not in undone:
            progress.shared[effect.identity] = [run.id, effect.name]
            if task and not effect.call.result and (result := results.get(effect.identity)):
                checkpoint = progress.checkpoint
                progress.apply(records.Result(result[0], task=task.id, key=effect.key))
                progress.checkpoint = checkpoint
        elif task and not _is_built_on(task, effect):
            del task.calls[effect.key]
        else:
            relied_on.append(effect.name)
    return relied_on


def _release_keys(run: RunRow, progress: Progress, latest: Progress) -> None:
    """Leave the source the key of each step that took no effect. It may try that step again, and then undo it."""
    untaken = {effect.identity for each in (progress, latest) for effect in without_effect(run.id, each)}
    for effect in [*effects_of(run.id, progress), *without_effect(run.id, progress)]:
        task = progress.tasks.get(task_at(effect.address))
        if task and effect.identity in untaken and not effect.call.result:
            if effect.call.has_outcome or effect.call.answer:
                effect.call.identity, effect.call.untaken = uuid.uuid4().hex, True
            else:
                task.calls.pop(effect.key, None)


def _is_built_on(task: Task, effect: Effect) -> bool:
    later = takewhile(lambda key: key != effect.key, reversed(task.calls))
    return bool(effect.call.undo.get("within") or (effect.call.result and any(map(is_step_or_child, later))))


def _effects_of_ended_children(
    backend: Backend, run: RunRow, progress: Progress, afresh: set[int]
) -> Iterator[tuple[str, Effect]]:
    """Those of the children whose outcome the checkpoint has, and of their descendants. A task in `afresh` has none.

    Each comes with the lowest run that may yet undo it. A completed child leaves that to the runs above it.
    """
    calls = (call for task in progress.tasks.values() if task.id not in afresh for call in task.calls.values())
    ended, owners = {call.child for call in calls if call.child and call.result}, dict[str | None, str]()
    for row, child in descendants_of(backend, run.id, progress.first_task):
        task_id = task_at(row.address)
        has_task_ended = row.parent_id == run.id and task_id < progress.next_id and task_id not in progress.tasks
        if has_task_ended or row.id in ended or row.parent_id in ended:
            ended.add(row.id)
            owners[row.id] = owner = owners.get(row.parent_id, run.id) if row.status == "completed" else row.id
            yield from ((owner, each) for each in effects_of(row.id, child) if each.identity not in child.undone)


def _copy_completed_children(backend: Backend, progress: Progress) -> None:
    """So that a fork does not depend on its source's child runs."""
    for call in (call for task in progress.tasks.values() for call in task.calls.values()):
        if call.child and call.result == [None] and (row := backend.run(call.child)):
            call.result = [copy_of_child(backend, row)]


def _positions(reading: Reading, progress: Progress) -> Iterator[tuple[str | None, int, float | None, bool]]:
    """The run, position and time of each record as it is folded in, and whether it is an edit."""
    if snapshot := read_snapshot(reading):
        restore(progress, snapshot)
        yield None, reading.position.seq, snapshot.get("at"), False
    for row, record in replay(reading, progress):
        yield row.run_id, row.seq, row.at, isinstance(record, records.Reset) and record.edited
