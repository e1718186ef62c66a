"""`ctx.run`: a child run, which has its own thread and journal and is driven by its parent's task."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from perdure_checkpoint._backend import Backend, RunRow
from perdure_checkpoint._codec import Codec
from perdure_checkpoint._errors import CorruptJournal, InvalidInput, StorageError, ThreadBusy
from perdure_checkpoint._patch import same
from perdure_checkpoint._reading import Reading, missing_child

from ._asking import ask
from ._attempt import Attempt
from ._builder import Graph
from ._errors import ChildTaken, GraphError, IncompatibleGraph, Interrupted, LimitExceeded, ReplayMismatch, RunFailed
from ._loading import merged_values, replay
from ._matching import name_in
from ._plan import Plan
from ._progress import Progress
from ._renames import former_names, had_no_effect
from ._run import Result, Resume, Run
from ._state import Values
from ._tenure import POLL_SECONDS
from ._upgrade import Upgrade

if TYPE_CHECKING:
    from ._executor import Execution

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
                _drive(parent, attempt.address(key), child_id, graph, given, thread, again)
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


async def _drive(
    parent: "Execution", address: str, run_id: str, graph: Graph[Any], given: Any, thread: str | None, again: bool
) -> Result:
    """Start a child run, or find it and take it as far as it will go.

    The parent's last owner may still have the child in hand, not knowing that it was replaced. Nothing would wake a
    parent that waited for that one, so this looks again until the child is ours or stands still.
    """
    engine = parent.engine
    plan = engine.catalog.add(graph, replace=False)
    while True:
        row = await engine.threads.run(engine.backend.run, run_id)
        with suppress(ChildTaken):
            if row is None:
                row = engine.row_for(plan, run_id, thread, "running")
                row = row._replace(root_id=parent.row.root_id, parent_id=parent.row.id, address=address)
                return await engine.start(plan, row, given, parent.budget.limits, parent)
            if result := await _continue(parent, row, graph, again):
                return result


async def _continue(parent: "Execution", row: RunRow, graph: Graph[Any], again: bool) -> Result | None:
    """None if another process has the child, or has changed it since `row` was read."""
    engine, plan = parent.engine, graph._planned()
    if row.status == "completed" and row.signature != plan.shape.signature:
        return Result(await engine.threads.run(engine.catalog.result, row.id, plan))
    resume = row.status == "failed" and (again or (row.error or "").startswith(LimitExceeded.__name__))
    if resume or row.status == "running" or await engine.threads.run(engine.is_due, row):
        try:
            if result := await engine.proceed(row, [row.status], Resume() if resume else None, parent, graph):
                return result
        except ThreadBusy:
            await asyncio.sleep(POLL_SECONDS)
            return None
    run = await engine.fetch(row.id, plan)
    unchanged = run.status == row.status != "running" and await engine.threads.run(engine.backend.run, row.id) == row
    return Result(run) if unchanged else None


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
