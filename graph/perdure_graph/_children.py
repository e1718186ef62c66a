"""`ctx.run`: a child run, which has its own thread and journal and is driven by its parent's task."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from perdure_checkpoint._backend import Backend
from perdure_checkpoint._codec import Codec
from perdure_checkpoint._errors import CorruptJournal, InvalidInput, StorageError
from perdure_checkpoint._patch import same
from perdure_checkpoint._reading import Reading, missing_child

from ._asking import ask
from ._attempt import Attempt
from ._builder import Graph
from ._errors import GraphError, IncompatibleGraph, Interrupted, LimitExceeded, ReplayMismatch, RunFailed
from ._loading import merged_values, replay
from ._matching import name_in
from ._plan import Plan
from ._progress import Progress
from ._renames import former_names, had_no_effect
from ._run import Run
from ._state import Values
from ._upgrade import Upgrade

MAX_DEPTH = 50

# So that many calls of one task read each of its children's inputs once between them.
_inputs: WeakKeyDictionary[Attempt, dict[str, asyncio.Future[dict[str, Values]]]] = WeakKeyDictionary()


async def run_child(attempt: Attempt, graph: Graph[Any], given: Any, thread: str | None) -> Run[Any]:
    parent = attempt.execution
    if not isinstance(graph, Graph):
        attempt.fail(GraphError(f"ctx.run takes a Graph or an Agent, not {graph!r:.60}."))
    if len(parent.threads) > MAX_DEPTH:
        attempt.fail(
            GraphError(f"Child runs may nest {MAX_DEPTH} deep, and {graph.name!r} would go deeper. Use a loop.")
        )
    key = await attempt.records.key_for(f"ctx.run {graph.name}", given, thread)
    if key not in attempt.task.calls and thread is None:
        key = await _recorded_before_upgrade(attempt, name_in(key), graph, given) or key
    await attempt.records.require_match(
        key, lambda failed: parent.engine.threads.run(had_no_effect, parent.engine.backend, attempt.call(failed).child)
    )
    if names := await former_names(attempt, key):
        prompt = f"The child run {graph.name!r} has no record, but may be {names} under a new name. Start it anyway?"
        if not await ask(attempt, prompt, bool):
            attempt.fail(ReplayMismatch(f"Starting {graph.name!r} was refused. Restore {names}, then resume."))
    child_id, again = attempt.id_for(key)[:20], attempt.call(key).fatal
    if again or key not in attempt.task.calls:
        attempt.record("child", key, run=child_id)
        parent.journal.flush()  # so that it shares the transaction that creates the child
    while True:
        wakes, exists = attempt.call(key).wakes, attempt.call(key).operation
        try:
            # A child whose row is lost looks like one that never began, and must not begin again.
            if exists and not await parent.engine.threads.run(parent.engine.backend.run, child_id):
                raise missing_child(parent.row, child_id)
            run, cause, _ = await attempt.shielded(
                parent.engine.child(parent, attempt.address(key), child_id, graph, given, thread, again)
            )
        except (IncompatibleGraph, CorruptJournal, StorageError) as error:
            parent.stop(error)  # nothing that the node did, so the run does not fail
            attempt.suspend()
        except Interrupted:  # the Runtime began to close just before the child would start
            attempt.suspend()
        again = False
        if not exists:
            attempt.record("note", key, operation=child_id)
        if run.status == "completed":
            return run
        if isinstance(cause, LimitExceeded):
            attempt.fail(cause)  # the limit is the whole tree's, so no parent may catch it and go on
        if run.status in ("failed", "cancelled"):
            raise attempt.raising(key, RunFailed(run)) from cause
        if run.status != "waiting":
            attempt.suspend()
        await attempt.park(lambda wakes=wakes: attempt.call(key).wakes != wakes, run._wake)  # type: ignore[misc]
        attempt.require_running()


async def _recorded_before_upgrade(attempt: Attempt, name: str, graph: Graph[Any], given: Any) -> str | None:
    """The key of the call that started this child under earlier code, whose input, once migrated, is this one."""
    if not (keys := attempt.records.unused(name)):
        return None
    engine, plan, cached = attempt.execution.engine, graph._planned(), _inputs.setdefault(attempt, {})
    try:
        fields = plan.schema.as_input(given := plan.read_input(given))
        state = plan.schema.first(given)
    except InvalidInput:
        return None
    if name not in cached:
        children = {key: attempt.call(key).child or "" for key in keys}
        cached[name] = engine.threads.run(_migrated_inputs, engine.backend, engine.catalog.codec(plan), plan, children)
    try:
        inputs = await asyncio.shield(cached[name])
    except (IncompatibleGraph, CorruptJournal, StorageError) as error:
        attempt.execution.stop(error)
        attempt.suspend()
    for key, old in inputs.items():
        # A field that is new since then tells no children apart.
        if all(same(old[field], state.get(field)) for field in fields.keys() & old) and attempt.records.use(key):
            return key
    return None


def _migrated_inputs(backend: Backend, codec: Codec, plan: Plan, children: dict[str, str]) -> dict[str, Values]:
    """The first state of each child that other code started, without the fields that only defaults would fill."""
    inputs = {}
    for key, run_id in children.items():
        if (row := backend.run(run_id)) and row.thread == row.id:
            progress = Progress(codec)
            first = next(replay(Reading(backend, run_id, snapshot_at=0), progress), None)
            if first and first.seq == 1 and progress.shape.signature != plan.shape.signature:
                upgrade, old = Upgrade(progress, plan, f"Run {run_id}"), merged_values(progress, None)
                kept = upgrade.migrate(old)
                inputs[key] = {name: value for name, value in upgrade.convert(old, {}).items() if name in kept}
    return inputs
