"""`ctx.run`: a child run, which has its own thread and journal and is driven by its parent's task."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from perdure_checkpoint.codec import Codec, Json, same
from perdure_checkpoint.errors import CorruptJournal, InvalidInput, StorageError, ThreadBusy
from perdure_checkpoint.journal import Position, Reading, missing_child
from perdure_checkpoint.storage import Backend, RunRow, Tree

from ..definition.builder import Graph
from ..definition.plan import Plan
from ..engine.loading import Loaded, load, merged_values, replay
from ..engine.ownership import POLL_SECONDS
from ..engine.upgrades import Upgrade, fit
from ..errors import ChildTaken, GraphError, IncompatibleGraph, Interrupted, LimitExceeded, ReplayMismatch, RunFailed
from ..progress.call_fold import name_in
from ..progress.fold import Progress
from ..progress.snapshots import capture, restore
from ..run import Result, Resume, Run
from ..state.schema import Values
from .attempt import Attempt
from .calling import Calling
from .exceptions import describe, rebuild
from .failures import call_anew, still_stands
from .mismatches import had_no_effect, require_new
from .questions import ask

if TYPE_CHECKING:
    from ..engine.execution import Execution

MAX_DEPTH = 50

# So that many calls of one task read each of its children's inputs once between them.
_inputs: WeakKeyDictionary[Attempt, dict[str, asyncio.Future[dict[str, Values]]]] = WeakKeyDictionary()


class Child:
    def __init__(self, calling: Calling, graph: Graph[Any], given: Any, thread: str | None) -> None:
        self._calling, self._graph, self._given, self._thread = calling, graph, given, thread
        self._attempt = attempt = calling.attempt
        self._parent, self._engine = attempt.execution, attempt.execution.engine
        if not isinstance(graph, Graph):
            attempt.fail(GraphError(f"ctx.run takes a Graph or an Agent, not {graph!r:.60}."))
        if len(self._parent.threads) > MAX_DEPTH:
            attempt.fail(
                GraphError(f"Child runs may nest {MAX_DEPTH} deep, and {graph.name!r} would go deeper. Use a loop.")
            )
        self._key = ""
        self._result: Result | None = None

    async def run(self, call_id: str | None, undoes_nothing: bool) -> Run[Any]:
        attempt, calling, graph = self._attempt, self._calling, self._graph
        fingerprint = attempt.fingerprints.of([self._given, self._thread])
        key = await calling.find(
            f"ctx.run {graph.name}", fingerprint, call_id=call_id, undoes_nothing=undoes_nothing, doubt=self._doubt
        )
        if key not in attempt.task.calls and self._thread is None and call_id is None:
            key = await _recorded_before_upgrade(calling, name_in(key), graph, self._given) or key
        self._key = key
        if other := await require_new(calling, key, is_effect=True):
            prompt = f"The child run {graph.name!r} has no record, but may be {other}. Start it anyway?"
            if not await ask(calling, prompt, bool):
                attempt.fail(
                    ReplayMismatch(f"Starting {graph.name!r} was refused. Restore the earlier call, then resume.")
                )
        await self._settle_doubts()
        if (call := await calling.outcome(key, self._obtain)).error:
            raise attempt.raising(key, rebuild(self._parent.codec, call.error))
        assert self._result
        run, cause, _ = self._result
        if run.status == "completed":
            return run
        raise attempt.raising(key, RunFailed(run)) from cause

    def _doubt(self, cleanup: str) -> Json:
        prompt = still_stands(f"The child run {self._graph.name!r} ({self._attempt.call(self._key).child})", cleanup)
        return {"kind": "ask", "prompt": prompt, "schema": {"type": "boolean"}}

    async def _settle_doubts(self) -> None:
        attempt, key, what = self._attempt, self._key, f"The child run {self._graph.name!r}"
        call, threads, backend = attempt.call(key), self._engine.threads, self._engine.backend
        if call.doubt and call.answer:
            if call.answer[0]:
                attempt.record("result", key, value=(call.result or [None])[0])
            else:
                call_anew(attempt, key)
        elif call.inherited and call.child:
            row = await threads.run(backend.run, call.child)
            if call.result and (row or call.result[0]):
                return
            is_harmless = row is not None and await threads.run(had_no_effect, backend, call.child)
            prompt = (
                f"{what} ({call.child}) began before this run was forked, and may have taken effect. Start it anew? "
                "If not, its result is used, as long as that run has completed and has not been deleted."
            )
            if is_harmless or await ask(self._calling, prompt, bool):
                call_anew(attempt, key)
            elif row and row.status == "completed":
                attempt.record("result", key, value=None)
            else:
                attempt.fail(
                    ReplayMismatch(f"{what} ({call.child}) has no result. Complete it, then resume this fork.")
                )

    async def _obtain(self) -> None:
        attempt, key, parent = self._attempt, self._key, self._parent
        if attempt.call(key).error and not attempt.call(key).fatal:
            return
        if (recorded := attempt.call(key).result) and recorded[0]:
            self._result = Result(_from_copy(self._parent, self._graph, recorded[0]))
            return
        child_id, again = attempt.call(key).child or attempt.id_for(key)[:20], attempt.call(key).fatal
        if again or not attempt.call(key).child:
            attempt.act()
            attempt.record("child", key, run=child_id)
            parent.journal.flush()  # so that it shares the transaction that creates the child
        call = attempt.call(key)
        while True:
            wakes, exists = call.wakes, call.operation
            try:
                # A child whose row is lost looks like one that never began, and must not begin again.
                if exists and not await self._engine.threads.run(self._engine.backend.run, child_id):
                    raise missing_child(parent.row, child_id)
                self._result = await attempt.shielded(
                    _drive(parent, attempt.address(key), child_id, self._graph, self._given, self._thread, again)
                )
            except (IncompatibleGraph, CorruptJournal, StorageError) as error:
                parent.stop(error)  # nothing that the node did, so the run does not fail
                attempt.suspend()
            except ThreadBusy as error:  # which may not be so on a replay
                attempt.decide("error", key, error=describe(parent.codec, error) | {"repeatable": True})
                return
            except Interrupted:  # the Runtime began to close just before the child would start
                attempt.suspend()
            again, (run, cause, _) = False, self._result
            if not exists and not call.inherited:
                attempt.record("note", key, operation=child_id)
            if isinstance(cause, LimitExceeded):
                attempt.fail(cause)  # the limit is the whole tree's, so no parent may catch it and go on
            if run.status == "completed" and not call.result:
                attempt.decide("result", key, value=None)
            elif run.status in ("failed", "cancelled") and not call.ended:
                attempt.decide("ended", key)
            if run.status in ("completed", "failed", "cancelled"):
                return
            if run.status != "waiting":
                attempt.suspend()
            await self._calling.park(key, lambda wakes=wakes: call.wakes != wakes, run._wake)  # type: ignore[misc]
            attempt.require_running()


def copy_of_child(backend: Backend, row: RunRow) -> Json:
    """All that a parent reads of a completed child. It blocks."""
    loaded = load(backend, row.id, Codec())
    facts = {name: value for name, value in row._asdict().items() if not isinstance(value, bytes)}
    return loaded and {"row": facts, "progress": capture(loaded.progress)}


def _from_copy(parent: "Execution", graph: Graph[Any], copy: Json) -> Run[Any]:
    catalog, plan, row = parent.engine.catalog, graph._planned(), RunRow(**copy["row"])
    restore(progress := Progress(catalog.codec(plan)), copy["progress"])
    fit(Loaded(progress, Position.start(row.thread), suspect=True), plan, f"Run {row.id}")
    return catalog.describe(Tree([row], []), plan, progress)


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
    resume = row.status == "failed" and (again or (await engine.fetch(row.id, plan))._failed_with(LimitExceeded))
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


async def _recorded_before_upgrade(calling: Calling, name: str, graph: Graph[Any], given: Any) -> str | None:
    """The key of the call that started this child under earlier code, whose input, once migrated, is this one."""
    attempt = calling.attempt
    if not (keys := attempt.matcher.unused_of(name)):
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
        if all(same(old[field], state.get(field)) for field in fields.keys() & old) and key in keys:
            calling.adopt(key)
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
