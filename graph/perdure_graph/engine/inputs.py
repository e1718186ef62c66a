"""The records that open a stretch of execution: a new input, an edit, a fork. Making them changes nothing stored."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from perdure_checkpoint.codec import Codec, diff_fields, encode_any
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import RunRow

from ..definition import END, Plan
from ..errors import IncompatibleGraph
from ..progress import CallState, Progress, Task, View, call_id, capture, merge, records, restore
from ..runs import Limits, Resume
from ..state import Values
from .loading import Loaded, merged_values
from .upgrades import Upgrade, fit


def none_as_input(last: RunRow) -> InvalidInput:
    """None is how LangGraph is asked to go on. Here it would start the work again."""
    return InvalidInput(
        f"None does not continue thread {last.thread!r}. Use resume({last.id!r}) for its last run, or give {{}} to "
        "start another, whose steps happen anew."
    )


def input_record(plan: Plan, loaded: Loaded, given: Any, limits: Limits, thread: str) -> records.Run:
    progress, schema = loaded.progress, plan.schema
    codec, given = progress.codec, plan.read_input(given)
    upgraded = progress.shape.signature != plan.shape.signature
    shape = plan.shape.to_json() if upgraded else None
    if not loaded.position.seq:
        return records.Run(vars(limits), diff_fields(codec, {}, schema.first(given)), shape)
    if progress.shape.name != plan.name:
        raise InvalidInput(f"Thread {thread!r} belongs to graph {progress.shape.name!r}. Run {plan.name!r} on another.")
    joined, values = merge(progress.branches()), merged_values(progress, plan)
    stored = joined.view.values
    if joined.deltas and progress.shape.fields != plan.shape.fields:
        values = _joined_after_upgrade(plan, progress, thread)
    elif upgraded:
        values = Upgrade(progress, plan, f"Thread {thread!r}").convert(values, {})
    elif loaded.suspect:
        Upgrade(progress, plan, f"Thread {thread!r}").require_known(values)
    carry = None if values is stored else diff_fields(codec, stored, values)
    patch = schema.change(codec, values, schema.as_input(given), "The input").patch
    return records.Run(vars(limits), patch, shape, carry or None, sorted(stored.keys() - values.keys()) or None)


def _joined_after_upgrade(plan: Plan, progress: Progress, thread: str) -> Values:
    """The custom reducers that are here take only the present fields, so the branches are migrated first."""
    branches = Progress(progress.codec)
    restore(branches, capture(progress))
    Upgrade(branches, plan, f"Thread {thread!r}").convert_views()
    branches.shape = plan.shape
    return merged_values(branches, plan)


def request_for(plan: Plan, loaded: Loaded | None, given: Any, limits: Limits, thread: str) -> records.Request:
    """What a run is queued with. Its input is checked against `loaded`, unless later code wrote that."""
    request = records.Request(encode_any(given, "the input"), vars(limits))
    if loaded and loaded.progress.shape.version <= plan.shape.version:
        record = input_record(plan, loaded, given, limits, thread)
        request.opening = None if loaded.position.seq else record
    return request


def queued_record(plan: Plan, loaded: Loaded, row: RunRow, request: records.Request) -> records.Run:
    """The record that opens a queued run, which other code may have submitted.

    A request for a new thread has the record as it was made then. That is a whole state, so migrations apply to it.
    """
    codec, changed = loaded.progress.codec, row.signature != plan.shape.signature
    # Each tick of a schedule works out the state's defaults anew, unless a migration needs the whole state.
    is_made_anew = request.scheduled_at is not None and not _needs_migration(plan, _version_of(row))
    if (opening := request.opening) and not loaded.position.seq and not is_made_anew:
        progress = Progress(codec)
        progress.apply(opening)
        upgrade, values = Upgrade(progress, plan, f"Run {row.id}"), merged_values(progress, None)
        if not changed:
            upgrade.require_known(values)
            return opening
        return records.Run(opening.limits, diff_fields(codec, {}, upgrade.convert(values, {})), plan.shape.to_json())
    # Code that is older than the thread can never run it, so to leave it for that code would block the queue.
    is_last_chance = loaded.position.seq and _version_of(row) < loaded.progress.shape.version <= plan.shape.version
    try:
        given = _input_as_meant(plan, codec, row, request)
        return input_record(plan, loaded, given, Limits(**request.limits), row.thread)
    except InvalidInput as error:
        if changed and not is_last_chance:
            raise _not_for_this_code(row, str(error)) from error
        raise


def queued_input(plan: Plan, codec: Codec, row: RunRow, request: records.Request) -> Any:
    """A queued run's input, unless it could mean something else to this code than to the code that queued it."""
    try:
        return _input_as_meant(plan, codec, row, request)
    except InvalidInput as error:
        if row.signature != plan.shape.signature:
            raise _not_for_this_code(row, str(error)) from error
        raise


def _needs_migration(plan: Plan, version: int) -> bool:
    return any(migration.fn for old, migration in plan.migrations.items() if old >= version)


def _input_as_meant(plan: Plan, codec: Codec, row: RunRow, request: records.Request) -> Any:
    given, version = codec.decode_plainly(request.input), _version_of(row)
    if version > plan.shape.version:
        raise InvalidInput(f"That was version {version}, and this is version {plan.shape.version}.")
    if given and plan.read_input(given) is given:  # it is written in the state's own terms
        if _needs_migration(plan, version):
            raise InvalidInput("Its input is only part of a state, so the migration cannot convert it.")
        if row.signature != plan.shape.signature and isinstance(given, dict):
            for name in plan.schema.as_input(given).keys() - plan.schema.fields.keys():
                raise InvalidInput(f"Its input has the field {name!r}, which {plan.schema.name} lacks.")
    return given


def _version_of(row: RunRow) -> int:
    return int(row.signature.partition("-")[0])


def _not_for_this_code(row: RunRow, why: str) -> IncompatibleGraph:
    return IncompatibleGraph(
        f"Run {row.id} was queued by other code for graph {row.graph!r}. {why} Run it with that code, or cancel it and "
        "submit it again."
    )


def resuming_records(plan: Plan, loaded: Loaded, row: RunRow, resume: Resume | None) -> list[records.Record]:
    """Fit a run that has begun to the present code and to what `resume` asks, and return the records that say so."""
    progress, opening = loaded.progress, list[records.Record]()
    is_changed, is_edited = fit(loaded, plan, f"Run {row.id}"), bool(resume and resume.update is not None)
    if resume and is_edited:
        _edit(plan, progress, resume.update)
    if is_changed or is_edited:
        progress.checkpoint = None
        opening.append(records.Reset(capture(progress), edited=is_edited, format=records.FORMAT))
    if resume:
        opening.append(records.Resume(progress.limits | (resume.limits._given() if resume.limits else {}), is_edited))
    return opening


def _edit(plan: Plan, progress: Progress, update: Any) -> None:
    """Write an update on every branch, as one write that comes after all of theirs."""
    write_id, progress.next_id = progress.next_id, progress.next_id + 1

    def change(view: View) -> View:
        return view.written(
            write_id,
            "the update given to resume",
            *plan.schema.change(progress.codec, view.values, update, "The update"),
        )

    progress.replace_views(change)


def fork_record(plan: Plan, progress: Progress, update: Any, source: str) -> records.Reset:
    """Starts a thread from a checkpoint. Unfinished tasks keep what their calls had done by then, and wait anew."""
    task = progress.checkpoint
    if update is not None and not (task and task.result):  # the checkpoint is an edit
        _edit(plan, progress, update)
    elif update is not None and task and task.result:
        change = plan.schema.change(progress.codec, task.result.values, update, "The update")
        task.result = task.result.written(progress.next_id, "the update given to fork", *change)
        progress.next_id += 1
    progress.failure, progress.notes, progress.steps_before = None, {}, 0
    shared = progress.shared
    progress.forget_effects()  # which are its source's to undo
    progress.first_task, progress.shared = 0, shared
    for undo in progress.undos.values():
        del progress.tasks[undo.id]
        if undone := progress.tasks.get(undo.undoes):
            undone.afresh = True
    progress.undos = {}
    for other in progress.tasks.values():
        other.failures, other.waiting, other.until, other.lingering = 0, False, None, None
        other.calls = dict(_calls_for_fork(other, source.partition(":")[0]))
    return records.Reset(capture(progress), source, format=records.FORMAT)


def seed_record(plan: Plan, codec: Codec, state: Any) -> records.Reset:
    """Starts a thread at this state, with nothing to run. It is a fork that has no source."""
    progress, patch = Progress(codec), diff_fields(codec, {}, plan.schema.first(state))
    progress.apply(records.Run(vars(Limits()), patch, plan.shape.to_json()))
    progress.apply(records.Route(next(iter(progress.activations)), [[END, True, []]]))
    return records.Reset(capture(progress), "", format=records.FORMAT)


def _calls_for_fork(task: Task, source_id: str) -> Iterator[tuple[str, CallState]]:
    for key, call in task.calls.items():
        kept = replace(call, question=None, lingering=None, undo=None)
        if call.child:
            yield key, replace(kept, inherited=True, operation=None)
        elif call.tries or call.keyed:  # a service may know the step by the key that the source gave it
            yield key, replace(kept, identity=call.identity or call_id(source_id, task.id, key))
        elif call.has_outcome or call.withdrawn or call.answer:
            yield key, kept
