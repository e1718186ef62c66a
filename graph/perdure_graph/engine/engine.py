"""Starts and continues runs in this process: it loads a thread, takes ownership, and hands over to an `Execution`."""

import asyncio
import contextvars
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from perdure_checkpoint.codec import Json
from perdure_checkpoint.errors import (
    Fenced,
    InvalidInput,
    NotFound,
    PerdureError,
    StorageError,
    ThreadBusy,
    ThreadMoved,
)
from perdure_checkpoint.journal import Committer, Position
from perdure_checkpoint.storage import Backend, Claimed, Mail, Opening, Release, RunRow, Status, busy
from perdure_checkpoint.system import Threads

from ..calls.attempt import Attempt
from ..calls.loop_hooks import LoopHooks
from ..calls.secrets import Secrets
from ..definition.builder import Graph
from ..definition.limits import Budget, Limits, Usage
from ..definition.plan import Plan
from ..errors import ChildTaken, Interrupted, check_name, summary
from ..progress.fold import Progress, Task
from ..run import Result, Resume, Run
from .abandoned_threads import Lingering
from .catalog import Catalog
from .crashes import Isolation
from .execution import Execution
from .inputs import input_record
from .loading import Loaded, RecentThreads, load
from .lookups import Lookups
from .observing import Observing
from .ownership import Tenure
from .reopening import reopen
from .seats import Seat
from .unsettled import unknown_outcomes

T = TypeVar("T")

OWN_THREAD = "perdure-engine"  # where the blocking Runtime keeps its event loop


class Host(Protocol):
    """What the Runtime gives to nodes."""

    deps: Any
    live: Callable[[Execution, Task, Any], None]

    def node_store(self, attempt: Attempt, blocking: bool) -> Any:
        """The KV store as `ctx.store`."""


def new_id() -> str:
    return secrets.token_hex(10)


def none_as_input(last: RunRow) -> InvalidInput:
    """None is how LangGraph is asked to go on. Here it would start the work again."""
    return InvalidInput(
        f"None does not continue thread {last.thread!r}. Use resume({last.id!r}) for its last run, or give {{}} to "
        "start another, whose steps happen anew."
    )


class Engine:
    def __init__(
        self,
        backend: Backend,
        owner: str,
        threads: Threads,
        catalog: Catalog,
        host: Host,
        clock: Callable[[], float],
        grace: float,
        max_crashes: int | None = None,
    ) -> None:
        self.backend, self.owner, self.threads, self.catalog = backend, owner, threads, catalog
        self.host, self.clock, self.grace = host, clock, grace
        self.loop = asyncio.get_running_loop()
        self.hooks = LoopHooks.attach(self.loop)
        self.committer = Committer(backend, owner, clock, own_loop=threading.current_thread().name == OWN_THREAD)
        self.lingering = Lingering(backend, self.committer, clock)
        self.active: dict[str, Execution | None] = {}  # None while a run is being claimed or loaded
        self.tenure = Tenure(self)
        self.isolation = Isolation(max_crashes, self.active)
        self.secrets = Secrets(host.deps)
        self.contexts: dict[str, contextvars.Context] = {}  # of the callers that wait for their queued runs
        self.seats: dict[str, Seat] = {}  # of the root runs that a worker is serving
        self.refused_signals: dict[str, str | None] = {}  # why, by their ids, for the senders that wait here
        self.closing = False
        # Set by the crash matrix: it wraps the function of each step that is about to start, and no retry waits.
        self.rehearsal: Callable[[Any, Any, bool], Any] | None = None
        self.key_readers: set[str] = set()  # the names of idempotent steps that have read their keys on the loop
        self._background: set[asyncio.Task[Any]] = set()
        self._recent, self._lookups = RecentThreads(), Lookups(threads)

    def row_for(self, plan: Plan, run_id: str, thread: str | None, status: Status) -> RunRow:
        if thread is not None:
            check_name("A thread's name", thread)
        now = self.clock()
        return RunRow(run_id, thread or run_id, plan.name, plan.shape.signature, run_id, now, now, status)

    async def start(
        self, plan: Plan, row: RunRow, given: Any, limits: Limits, parent: Execution | None = None
    ) -> Result:
        """Create a run and execute it. Its row and its input are one commit, made only if the input is good."""
        with self._reserving(row.id):
            while True:
                last, loaded = await self.thread_state(plan, row)
                if given is None and last and not parent:
                    raise none_as_input(last)
                if last and last.holds == "unknown_outcome" and not parent:
                    raise busy(last)
                record = input_record(plan, loaded, given, limits, row.thread)
                with suppress(ThreadMoved):
                    result, more = await self._create(plan, row, last, loaded, record, parent)
                    break
        return await self._go_on(result) if more else result

    async def fork(self, plan: Plan, row: RunRow, record: Json) -> Result:
        """Create a run on a thread that does not exist yet, from a record that holds all of its progress."""
        with self._reserving(row.id):
            try:
                result, more = await self._create(plan, row, None, self._empty(plan, row), record)
            except (ThreadMoved, ThreadBusy):
                raise InvalidInput(f"Thread {row.thread!r} exists already. A fork needs a new thread.") from None
        return await self._go_on(result) if more else result

    async def _create(
        self,
        plan: Plan,
        row: RunRow,
        last: RunRow | None,
        loaded: Loaded,
        record: Json,
        parent: Execution | None = None,
    ) -> tuple[Result, bool]:
        await self.tenure.renew()
        row = row._replace(owner=self.owner)
        execution = Execution(self, plan, row, loaded, parent.budget if parent else Budget(Usage(), Limits()), parent)
        execution.journal.batch.opens = Opening(row, last)
        execution.record(record)
        try:
            return await self._execute(execution, [])
        except NotFound:
            if await self.threads.run(self.backend.is_alive, row.owner):
                raise
            raise StorageError("This process lost its lease, so the run did not begin. Run it again.") from None

    async def proceed(
        self,
        row: RunRow,
        statuses: Collection[Status],
        resume: Resume | None = None,
        parent: Execution | None = None,
        graph: Graph[Any] | None = None,
    ) -> Result | None:
        """Own a stored run and execute it. None if it does not have one of these statuses, or its turn has not come."""
        plan = graph._planned() if graph else self.catalog.plan_for(row)
        with self._reserving(row.id):
            await self.tenure.renew()
            claimed = await self.committer.write(self.backend.claim, row.id, self.owner, statuses)
            if claimed is None:
                return None
            result, more = await self._continue(plan, *claimed, resume, parent)
        return await self._go_on(result) if more else result

    async def take_up(self, claimed: Claimed) -> Result:
        with self._reserving(claimed.run.id):
            result, more = await self._continue(None, *claimed, None, None)
        return await self._go_on(result) if more else result

    async def _continue(
        self, plan: Plan | None, row: RunRow, mail: list[Mail], resume: Resume | None, parent: Execution | None
    ) -> tuple[Result, bool]:
        try:
            execution = await reopen(self, plan or self.catalog.plan_for(row), row, mail, resume, parent)
        except (Exception, asyncio.CancelledError) as error:
            # A queued input that no longer fits its thread never will. Anything else leaves the run as it was.
            hopeless = isinstance(error, InvalidInput) and not row.head and not resume
            as_it_was = Release(row.status, row.wake_at, row.error, row.holds)
            with suppress(PerdureError):
                await self.tenure.release(row.id, Release("failed", error=summary(error)) if hopeless else as_it_was)
            if not hopeless:
                raise
            return Result(await self.fetch(row.id), error), False
        return await self._execute(execution, mail)

    async def fetch(self, run_id: str, plan: Plan | None = None) -> Run[Any]:
        return await self.threads.run(self.catalog.get, run_id, plan)

    async def thread_state(self, plan: Plan, row: RunRow) -> tuple[RunRow | None, Loaded]:
        """The last run that started on a new run's thread, and what it left."""
        last = (
            None if row.thread == row.id else await self._lookups.read(partial(self.backend.last_started, row.thread))
        )
        if last is None:
            return None, self._empty(plan, row)
        if await self._lacks_its_hold(last):
            await self.committer.write(self.backend.hold_thread, last.id)
            return await self.thread_state(plan, row)
        if last.status in ("running", "waiting") and row.status != "pending":
            raise busy(last, for_child=row.parent_id is not None)
        return last, await self.load(plan, last)

    async def _lacks_its_hold(self, last: RunRow) -> bool:
        """Format 1, whose root runs have no stamp, did not mark a failed one that holds its thread."""
        is_unmarked = last.status == "failed" and not (last.holds or last.stamp or last.parent_id)
        return is_unmarked and bool(await self.threads.run(unknown_outcomes, self.backend, [last]))

    async def cancel(self, row: RunRow) -> None:
        await self.committer.write(self.backend.cancel, row.id, self.clock())
        # A commit tells each execution here whether it was cancelled. Wait for those that were.
        root_id = row.root_id
        ours = [execution for execution in self.active.values() if execution and execution.row.root_id == root_id]
        for execution in ours:
            execution.tick(look_for_mail=True)
        for execution in ours:
            with suppress(Fenced):
                await execution.journal.commit()
        await asyncio.gather(*(asyncio.shield(e.ended) for e in ours if e.journal.failure))

    def poke(self, root_id: str) -> None:
        """Have a tree's executions look for their mail now, and not at the next poll."""
        for execution in self.active.values():
            if execution and execution.row.root_id == root_id:
                execution.tick(look_for_mail=True)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._background.discard(task)
        if not task.cancelled():
            task.exception()  # whoever waited for it may have left, and the run's own record says how it ended

    def is_due(self, row: RunRow) -> bool:
        """Whether a waiting run has a reason to wake. It blocks."""
        timer = row.wake_at is not None and row.wake_at <= self.clock()
        return row.status == "waiting" and (timer or bool(self.backend.mail(row.id)))

    def nap(self, until: float) -> float:
        """How long to sleep before reading the clock again. One that was passed in may jump."""
        return max(0.0, min(until - self.clock(), math.inf if self.clock is time.time else 0.01))

    async def drain(self) -> None:
        """Stop every run gracefully."""
        self.closing = True
        for execution in self.active.values():
            if execution:
                execution.stop()
        while self.active:
            await asyncio.sleep(0.002)
        if Observing.observer:
            await self.threads.run(Observing.observer.flush)

    async def close(self) -> None:
        await self.drain()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await self.committer.close()
        self.lingering.close()
        self.hooks.detach()

    @contextmanager
    def _reserving(self, run_id: str) -> Iterator[None]:
        if self.closing:
            raise Interrupted("The Runtime is closing, so it starts nothing more. Open a new one.")
        if run_id in self.active:
            raise ThreadBusy(f"Run {run_id} is already executing in this process. Wait for it, or cancel it.")
        self.active[run_id] = None
        self.tenure.keep_watch()
        try:
            yield
        finally:
            del self.active[run_id]

    def _empty(self, plan: Plan, row: RunRow) -> Loaded:
        return Loaded(Progress(self.catalog.codec(plan)), Position.start(row.thread))

    async def load(self, plan: Plan, row: RunRow) -> Loaded:
        codec = self.catalog.codec(plan)
        loaded = self._recent.take(row, codec) or await self.threads.run(load, self.backend, row.id, codec)
        assert loaded, "a thread's last run is never pruned"
        return loaded

    async def _execute(self, execution: Execution, mail: list[Mail]) -> tuple[Result, bool]:
        """The run as the execution left it, and whether mail came for a root run just as it was let go."""
        row, parent, journal = execution.row, execution.parent, execution.journal
        self.active[row.id] = execution
        if parent:
            parent.children.add(execution)
        if self.closing or (parent and parent.stopping) or execution.only_edits:
            execution.stop()
        try:
            execution.begin(mail)
            await asyncio.shield(execution.ended)
        except asyncio.CancelledError:
            execution.stop(grace=0 if parent else None)
            while not execution.ended.done():
                try:
                    await asyncio.shield(execution.ended)
                except asyncio.CancelledError:  # asked twice, so there is no more grace
                    execution.stop(grace=0)
            raise
        finally:
            self.isolation.leave(execution)
            if parent:
                parent.children.discard(execution)
        if isinstance(journal.failure, Fenced):
            if not parent:
                return Result(await self.fetch(row.id, execution.plan)), False
            if await self.threads.run(self.backend.run, row.id):
                raise ChildTaken
            parent.lose(journal.failure)
            raise asyncio.CancelledError
        if trouble := journal.failure or execution.trouble:
            raise trouble
        assert journal.released and journal.released.tree
        tree, has_mail = journal.released.tree, bool(journal.released.mail)
        run = self.catalog.describe(tree, execution.plan, execution.progress)
        if run.status == "completed":
            self.catalog.run_ended(row.stamp)
        if run.status == "completed" and row.thread != row.id:
            self._recent.keep(row.thread, Loaded(execution.progress, journal.position))
        # A failure from before a crash has only its message left.
        cause = execution.cause or (PerdureError(run.error) if run.status == "failed" else None)
        more = has_mail and run.status == "waiting" and not parent and not execution.stopping
        return Result(run, cause, run.status == "running"), more

    async def _go_on(self, result: Result) -> Result:
        with suppress(ThreadBusy, Interrupted):  # whoever left the mail got there first
            row = await self.threads.run(self.catalog.row, result.run.id)
            return await self.proceed(row, ["waiting"]) or result
        return Result(await self.fetch(result.run.id))
