"""The child runs that one run's tasks drive. `calls.Children` says what each public method means."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure_checkpoint.codec import Codec, Json
from perdure_checkpoint.errors import Fenced, NotFound, ThreadBusy
from perdure_checkpoint.journal import Position, Reading
from perdure_checkpoint.storage import NO_LABELS, Backend, RunRow, Tree
from perdure_checkpoint.system import shield

from ..definition import Graph, Plan
from ..errors import ChildTaken, IncompatibleGraph, Interrupted, LimitExceeded
from ..progress import Progress, capture, records, restore
from ..runs import Limits, Result, Resume, Run
from ..state import Values
from .background import wait_for_run
from .loading import Follower, Loaded, load, merged_values, replay
from .ownership import POLL_SECONDS
from .upgrades import Upgrade, fit

if TYPE_CHECKING:
    from .engine import Engine
    from .execution import Execution


class Children:
    def __init__(self, engine: "Engine", parent: "Execution") -> None:
        self._engine, self._parent = engine, parent

    async def drive(
        self, address: str, run_id: str, graph: Graph[Any], given: Any, thread: str | None, *, resume: bool
    ) -> Result:
        # The parent's last owner may still have the child in hand, not knowing that it was replaced. Nothing would
        # wake a parent that waited for that one, so this looks again until the child is ours or stands still.
        engine, parent = self._engine, self._parent
        plan = await engine.register(graph, as_child=True)
        while True:
            row = await self.row(run_id)
            with suppress(ChildTaken):
                if row is None:
                    row = engine.row_for(plan, run_id, thread, "running", parent.row.labels or NO_LABELS)
                    row = row._replace(root_id=parent.row.root_id, parent_id=parent.row.id, address=address)
                    return await engine.start(plan, row, given, parent.budget.limits, parent.progress.context, parent)
                if result := await self._continue(row, plan, resume):
                    return result

    async def _continue(self, row: RunRow, plan: Plan, resume: bool) -> Result | None:
        """None if another process has the child, or has changed it since `row` was read."""
        engine = self._engine
        if row.status == "completed" and row.signature != plan.shape.signature:
            return Result(await engine.threads.run(engine.catalog.result, row.id, plan))
        resume = row.status == "failed" and (resume or (await engine.fetch(row.id, plan))._failed_with(LimitExceeded))
        if resume or row.status == "running" or await engine.threads.run(engine.is_due, row):
            try:
                if result := await engine.proceed(row, [row.status], Resume() if resume else None, self._parent, plan):
                    return result
            except Fenced:
                self._parent.root.stop(grace=0)
                raise Interrupted("This process was taken for dead.") from None
            except ThreadBusy:
                await asyncio.sleep(POLL_SECONDS)
                return None
        run = await engine.fetch(row.id, plan, with_state=True)
        return Result(run) if run.status == row.status != "running" and await self.row(row.id) == row else None

    async def start(self, address: str, run_id: str, graph: Graph[Any], given: Any, thread: str | None) -> None:
        engine, parent = self._engine, self._parent
        plan = await engine.register(graph, as_child=True)
        row = engine.row_for(plan, run_id, thread, "pending", parent.row.labels or NO_LABELS)
        row = row._replace(starter_id=parent.row.id, address=address, restored=int(parent.is_restored))
        if not await self.row(run_id):
            await engine.enqueue(plan, row, given, parent.budget.limits, parent.progress.context)
        await self.keep_going(run_id, graph)

    async def keep_going(self, run_id: str, graph: Graph[Any]) -> None:
        engine = self._engine
        if run_id in engine.background.started or not (row := await self.row(run_id)):
            return
        await engine.register(graph, as_child=True)
        if row.status not in ("completed", "cancelled"):
            engine.catalog.keep_for_run(graph, row.stamp)
        if row.status in ("pending", "running"):
            engine.background.begin(row, self._parent.row, self._parent.budget)

    def watch(self, run_id: str, until: float | None, *, resume: bool) -> asyncio.Task[Result]:
        self._parent.root.end_isolation()  # or the child could not move
        return self._engine.background.detached(self._watch(run_id, until, resume))

    async def _watch(self, run_id: str, until: float | None, resume: bool) -> Result:
        engine = self._engine
        moving = engine.background.detached(self._move(await engine.threads.run(engine.catalog.row, run_id), resume))
        try:
            while not moving.done() and (until is None or engine.clock() < until):
                await asyncio.wait([moving], timeout=None if until is None else engine.seconds_until(until))
            return (moving.done() and moving.result()) or Result(await self.ended(run_id))
        finally:
            moving.cancel()

    async def is_of_family(self, run_id: str) -> bool:
        first_of, row = self._engine.background.first_of_family, await self.row(run_id)
        return row is not None and await first_of(row) == await first_of(self._parent.row)

    async def _move(self, row: RunRow, resume: bool) -> Result | None:
        """Wait for as long as a background run is moving, and execute it if nobody does. None if that is impossible."""
        engine, result = self._engine, None
        is_known = row.graph in engine.catalog.graphs
        with suppress(IncompatibleGraph):  # a process with the right code will wake the call
            if row.status == "failed" and is_known and await self.is_of_family(row.id):
                run = await engine.fetch(row.id)
                if not run._was_undone and (resume or run._failed_with(LimitExceeded)):
                    again = engine.proceed(row, ["failed"], Resume(Limits(**vars(self._parent.budget.limits))))
                    with suppress(ThreadBusy):
                        result = await shield(engine.spawn(again))
            if not (result and result.run.status == "failed") and (is_known or await engine.is_alive(row.owner or "")):
                result = await wait_for_run(engine, row.id, in_queue=True)
        return result if result and result.run.status != "completed" else None

    async def ended(self, run_id: str) -> Run[Any]:
        def read() -> Run[Any]:
            plan = catalog.find_for(row := catalog.row(run_id))
            is_older = plan and row.status == "completed" and row.signature != plan.shape.signature
            run = catalog.result(run_id, plan) if plan and is_older else catalog.get(run_id, plan, with_state=True)
            if run.status == "completed" and run.limits is None:
                raise NotFound(
                    f"Run {run_id} has completed, but it has been pruned, so its result is gone. Prune less of thread "
                    f"{run.thread!r}, or start such a run on a thread of its own, whose last result always stays."
                )
            return run

        catalog = self._engine.catalog
        return await self._engine.threads.run(read)

    async def row(self, run_id: str) -> RunRow | None:
        return await self._engine.threads.run(self._engine.backend.run, run_id)

    async def was_undone(self, run_id: str) -> bool:
        row = await self.row(run_id)
        return bool(row and row.status == "failed" and (await self._engine.fetch(run_id))._was_undone)

    async def had_no_effect(self, run_id: str) -> bool:
        return await self._engine.threads.run(_had_no_effect, self._engine.backend, run_id)

    def inputs_after_upgrade(self, plan: Plan, run_ids: dict[str, str]) -> asyncio.Future[dict[str, Values]]:
        engine = self._engine
        return engine.threads.run(_migrated_inputs, engine.backend, engine.catalog.codec(plan), plan, run_ids)

    async def is_last_of_thread(self, row: RunRow) -> bool:
        last = await self._engine.threads.run(self._engine.backend.last_started, row.thread)
        return last is not None and last.id == row.id

    async def copy(self, row: RunRow) -> Json:
        return await self._engine.threads.run(copy_of_child, self._engine.backend, row)

    def from_copy(self, graph: Graph[Any], copy: Json) -> Run[Any]:
        catalog, plan, row = self._engine.catalog, graph._planned(), RunRow(**copy["row"])
        restore(progress := Progress(catalog.codec(plan)), copy["progress"])
        fit(Loaded(progress, Position.start(row.thread), suspect=True), plan, f"Run {row.id}")
        return catalog.describe(Tree([row], []), plan, progress)


def copy_of_child(backend: Backend, row: RunRow) -> Json:
    """All that a parent reads of a child that has ended. It blocks."""
    loaded = load(backend, row.id, Codec())
    facts = {name: value for name, value in row._asdict().items() if not isinstance(value, bytes)}
    return loaded and {"row": facts, "progress": capture(loaded.progress)}


def _had_no_effect(backend: Backend, run_id: str) -> bool:
    if backend.run(run_id):
        runs = backend.tree(run_id).everyone
        # A background run may yet take one, and pruned records could hide one.
        if any(run.starter_id or any(each.base for each in backend.snapshots(run.thread)) for run in runs):
            return False
    for _, record in Follower(backend, run_id):
        match record:
            case records.Call() | records.OfCall(keyed=True) | records.Result(write=True):
                return False
    return True


def _migrated_inputs(backend: Backend, codec: Codec, plan: Plan, run_ids: dict[str, str]) -> dict[str, Values]:
    """Each state is without the fields that only defaults would fill."""
    inputs = {}
    for key, run_id in run_ids.items():
        if (row := backend.run(run_id)) and row.thread == row.id:
            progress = Progress(codec)
            first = next(replay(Reading(backend, run_id, snapshot_at=0), progress), None)
            if first and first[0].seq == 1 and progress.shape.signature != plan.shape.signature:
                upgrade, old = Upgrade(progress, plan, f"Run {run_id}"), merged_values(progress, None)
                kept = upgrade.migrate(old)
                inputs[key] = {name: value for name, value in upgrade.convert(old, {}).items() if name in kept}
    return inputs
