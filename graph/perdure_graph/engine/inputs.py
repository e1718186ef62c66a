"""The records that open a stretch of execution: a new input, an edit, a fork. Making them changes nothing stored."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from perdure_checkpoint.codec import Codec, Json, diff_fields
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.journal import FORMAT
from perdure_checkpoint.storage import RunRow

from ..definition.limits import Limits
from ..definition.plan import Plan
from ..errors import IncompatibleGraph
from ..progress.call_fold import Call, call_id
from ..progress.fold import Progress, Task
from ..progress.snapshots import capture, restore
from ..progress.views import View, merge
from ..state.schema import Values
from .loading import Loaded, merged_values
from .upgrades import Upgrade


def input_record(plan: Plan, loaded: Loaded, given: Any, limits: Limits, thread: str) -> Json:
    """`carry` takes what the last run left to one state under the present code. `patch` is the input."""
    progress, schema = loaded.progress, plan.schema
    codec, given = progress.codec, plan.read_input(given)
    record: dict[str, Json] = {"k": "run", "limits": vars(limits)}
    upgraded = progress.shape.signature != plan.shape.signature
    if upgraded:
        record["shape"] = plan.shape.to_json()
    if not loaded.position.seq:
        return record | {"patch": diff_fields(codec, {}, schema.first(given))}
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
    if values is not stored and (carry := diff_fields(codec, stored, values)):
        record["carry"] = carry
    if dropped := sorted(stored.keys() - values.keys()):
        record["drop"] = dropped
    return record | {"patch": schema.change(codec, values, schema.as_input(given), "The input").patch}


def _joined_after_upgrade(plan: Plan, progress: Progress, thread: str) -> Values:
    """The custom reducers that are here take only the present fields, so the branches are migrated first."""
    branches = Progress(progress.codec)
    restore(branches, capture(progress))
    Upgrade(branches, plan, f"Thread {thread!r}").convert_views()
    branches.shape = plan.shape
    return merged_values(branches, plan)


def queued_record(plan: Plan, loaded: Loaded, row: RunRow, request: Json) -> Json:
    """The record that opens a queued run, which other code may have submitted.

    A request for a new thread has the record as it was made then. That is a whole state, so migrations apply to it.
    """
    codec, changed = loaded.progress.codec, row.signature != plan.shape.signature
    if "opening" in request and not loaded.position.seq:
        progress = Progress(codec)
        progress.apply(opening := request["opening"])
        upgrade, values = Upgrade(progress, plan, f"Run {row.id}"), merged_values(progress, None)
        if not changed:
            upgrade.require_known(values)
            return opening
        return opening | {"shape": plan.shape.to_json(), "patch": diff_fields(codec, {}, upgrade.convert(values, {}))}
    # Code that is older than the thread can never run it, so to leave it for that code would block the queue.
    is_last_chance = loaded.position.seq and _version_of(row) < loaded.progress.shape.version <= plan.shape.version
    try:
        given = _input_as_meant(plan, codec, row, request)
        return input_record(plan, loaded, given, Limits(**request["limits"]), row.thread)
    except InvalidInput as error:
        if changed and not is_last_chance:
            raise _not_for_this_code(row, str(error)) from error
        raise


def queued_input(plan: Plan, codec: Codec, row: RunRow, request: Json) -> Any:
    """A queued run's input, unless it could mean something else to this code than to the code that queued it."""
    try:
        return _input_as_meant(plan, codec, row, request)
    except InvalidInput as error:
        if row.signature != plan.shape.signature:
            raise _not_for_this_code(row, str(error)) from error
        raise


def _input_as_meant(plan: Plan, codec: Codec, row: RunRow, request: Json) -> Any:
    given, version = codec.decode_plainly(request["input"]), _version_of(row)
    if version > plan.shape.version:
        raise InvalidInput(f"That was version {version}, and this is version {plan.shape.version}.")
    if given and plan.read_input(given) is given:  # it is written in the state's own terms
        if any(migration.fn for old, migration in plan.migrations.items() if old >= version):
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


def edit(plan: Plan, progress: Progress, update: Any) -> None:
    """Write an update on every branch, as one write that comes after all of theirs."""
    write_id, progress.next_id = progress.next_id, progress.next_id + 1

    def change(view: View) -> View:
        return view.written(
            write_id,
            "the update given to resume",
            *plan.schema.change(progress.codec, view.values, update, "The update"),
        )

    progress.replace_views(change)


def reset_record(progress: Progress) -> Json:
    progress.checkpoint = None
    return {"k": "reset", "to": capture(progress), "format": FORMAT}


def fork_record(plan: Plan, progress: Progress, update: Any, source: str) -> Json:
    """Starts a thread from a checkpoint. Unfinished tasks keep what their calls had done by then, and wait anew."""
    task = progress.checkpoint
    assert task and task.result
    if update is not None:
        change = plan.schema.change(progress.codec, task.result.values, update, "The update")
        task.result = task.result.written(progress.next_id, "the update given to fork", *change)
        progress.next_id += 1
    progress.failure, progress.notes = None, {}
    for other in progress.tasks.values():
        other.failures, other.waiting, other.until, other.lingering = 0, False, None, None
        other.calls = dict(_calls_for_fork(other, source.partition(":")[0]))
    return {"k": "reset", "to": capture(progress), "fork": source, "format": FORMAT}


def _calls_for_fork(task: Task, source_id: str) -> Iterator[tuple[str, Call]]:
    for key, call in task.calls.items():
        kept = replace(call, question=None, lingering=None)
        if call.child:
            yield key, replace(kept, inherited=True, operation=None)
        elif call.tries or call.keyed:  # a service may know the step by the key that the source gave it
            yield key, replace(kept, identity=call.identity or call_id(source_id, task.id, key))
        elif call.has_outcome or call.withdrawn or call.answer:
            yield key, kept
