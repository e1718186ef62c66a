"""A thread's past: its checkpoints, and the progress at one of them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from perdure_checkpoint.errors import NotFound
from perdure_checkpoint.journal import Reading
from perdure_checkpoint.storage import Backend, RunRow
from perdure_graph.cached import cached_property
from perdure_graph.definition import START, Plan
from perdure_graph.engine import Catalog, Loaded, StateAt, copy_of_child, fit, read_snapshot, replay
from perdure_graph.progress import Progress, View, merge, records, restore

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
                fit(Loaded(progress, reading.position, suspect=True), plan, f"Checkpoint {checkpoint_id}")
                _copy_completed_children(backend, progress)
                return run, plan, progress
            if seq >= int(position):
                break
    raise NotFound(
        f"There is no checkpoint {checkpoint_id!r:.80}, or it has been pruned. `perdure checkpoints THREAD` lists them."
    )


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
