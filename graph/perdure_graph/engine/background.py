"""Root runs that no caller of `run` is executing: those started in the background, and those that someone waits for."""

import asyncio
import contextvars
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from perdure_checkpoint.errors import PerdureError, ThreadBusy
from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_checkpoint.system import shield

from ..errors import Interrupted
from ..runs import Budget, Pool, Result, Usage, report_failure, report_left
from .ownership import POLL_SECONDS, RUNS_A_POLL

if TYPE_CHECKING:
    from .engine import Engine

T = TypeVar("T")


class Background:
    """Sets background runs going, and gives all the runs that descend from one run the same pool to spend from."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._pools = WeakValueDictionary[str, Pool]()  # by the id of a root run
        self._rooms = WeakKeyDictionary[Pool, asyncio.Semaphore]()
        self.started: dict[str, asyncio.Task[None]] = {}

    def begin(self, row: RunRow, starter: RunRow, budget: Budget) -> None:
        """Execute a run here when there is room, unless a worker takes it first. `budget` is its starter's."""

        async def execute() -> None:
            try:
                async with room:
                    report_failure(await try_to_continue(self._engine, row))
            except Exception as error:
                report_left(row, error)
            finally:
                del self.started[row.id]

        pool = self._pools[row.id] = budget.pool
        self._share(pool, starter.root_id)
        room = self._rooms.setdefault(pool, asyncio.Semaphore(budget.limits.concurrency))
        if row.id not in self.started:
            self.started[row.id] = self.detached(execute())

    def detached(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """In a context of its own, so that nothing that it does is taken for the work of the node that asked."""
        return contextvars.Context().run(self._engine.spawn, work)

    async def pool_of(self, root: RunRow) -> Pool:
        """For a root run that was started in the background, or has started one that was."""
        if (pool := self._pools.get(root.id)) is None:
            first = await self.first_of_family(root)
            pool = self._pools[root.id] = self._pools.setdefault(first, Pool(Usage()))
            self._share(pool, first)
            pool.recount((await self._engine.threads.run(self._engine.backend.tree, first)).everyone)
        if root.starter_id and root.id not in pool.starters:
            pool.starters[root.id] = await self._engine.threads.run(self._ancestors, root)
        return pool

    async def first_of_family(self, row: RunRow) -> str:
        """The id of the run that this one descends from, by children of either kind, or else its own."""
        return [row, *await self._engine.threads.run(self._ancestors, row)][-1].id

    def _ancestors(self, row: RunRow) -> list[RunRow]:
        found = []
        while (above := row.parent_id or row.starter_id) and (parent := self._engine.backend.run(above)):
            found.append(row := parent)
        return found

    def _share(self, pool: Pool, first: str) -> None:
        engine, next_look, weakly = self._engine, 0.0, ref(pool)

        async def catch_up() -> None:
            nonlocal next_look
            if engine.loop.time() >= next_look and (shared := weakly()):
                next_look = engine.loop.time() + POLL_SECONDS
                with suppress(PerdureError):  # the next commit reports a fault of the database
                    shared.recount(rows := (await engine.threads.run(engine.backend.tree, first)).everyone)
                    # A look costs a little for each run, so with many it is taken less often.
                    next_look = engine.loop.time() + POLL_SECONDS * len(rows) / RUNS_A_POLL

        if not pool.catch_up:
            self._pools[first], pool.catch_up = pool, catch_up


async def try_to_continue(engine: "Engine", row: RunRow) -> Result | None:
    """Continue a run, unless someone else gets to it first."""
    try:
        return await engine.proceed(row, UNFINISHED)
    except (ThreadBusy, Interrupted):
        return None


async def wait_for_run(engine: "Engine", run_id: str, *, in_queue: bool = False) -> Result:
    """Wait until a run ends or asks, continuing it whenever it can go on and has no other owner.

    With `in_queue`, as for `run`: any wait will do, and so will a place in the queue behind a run that waits
    or is delayed.
    """
    backend, cause, pause = engine.backend, None, POLL_SECONDS / 10
    quiet_at = None  # the root's `head` when its tree was last seen to have no question

    def look() -> tuple[bool, RunRow | None]:
        nonlocal quiet_at
        row = engine.catalog.row(run_id)
        if row.status not in UNFINISHED:
            return True, None
        root = engine.catalog.row(row.root_id) if row.parent_id else row
        if root.status == "pending":
            if (last := backend.last_started(root.thread)) and last.holds:  # until a person resumes or cancels that
                return True, None
            root = backend.first_unfinished(root.thread) or root
        if engine.is_delayed(root):
            return in_queue, None
        movable = root.status in ("pending", "running") or engine.is_due(root)
        if movable and not root.parent_id and root.graph in engine.catalog.graphs and not backend.is_alive(root.owner):
            return False, root
        if root.status == "failed" or (in_queue and root.status == "waiting"):
            return True, None
        # A question comes only while the root executes, or with mail for it from a background run that it has joined.
        if not row.status == root.status == "waiting" or (root.head == quiet_at and not movable):
            return False, None
        tree, quiet_at = backend.brief_tree(run_id).at(engine.clock()), root.head
        return tree.runs[0].status == "waiting" and bool(tree.questions), None

    while not engine.closing:
        over, movable = await engine.threads.run(look)
        if over:
            return Result(await engine.fetch(run_id), cause)
        # Shielded, so that the run goes on if the waiter gives up.
        # A run that is ahead in the queue is someone else's, and must not see this caller's context variables.
        context = contextvars.copy_context() if movable and movable.id == run_id else contextvars.Context()
        result = await shield(context.run(engine.spawn, try_to_continue(engine, movable))) if movable else None
        if result is None and (here := engine.ownership.active.get(run_id)) and in_queue:
            await shield(here.ended)
            await asyncio.sleep(0)  # for it to be let go
            cause = here.cause
        elif result is None:
            await asyncio.sleep(pause := min(1.5 * pause, backend.poll_seconds / 2))
        elif result.run.id == run_id:
            cause = result.cause
    raise Interrupted(f"The Runtime closed while waiting for run {run_id}. Open a new one, and wait again.")
