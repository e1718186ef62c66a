"""Starts and continues runs in this process: it loads a thread, takes ownership, and hands over to an `Execution`."""

import asyncio
import contextvars
import itertools
import math
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

from perdure_checkpoint.codec import Json, to_payload
from perdure_checkpoint.errors import (
    Fenced,
    InvalidInput,
    NotFound,
    PerdureError,
    StorageError,
    ThreadBusy,
    ThreadMoved,
)
from perdure_checkpoint.journal import Committer
from perdure_checkpoint.storage import (
    Backend,
    Claimed,
    Mail,
    Opening,
    Release,
    RunRow,
    Status,
    Sum,
    Tree,
    busy,
)
from perdure_checkpoint.system import Job, Threads, shield

from ..calls import Attempt, LateReport, LoopHooks, Step
from ..definition import Graph, Plan, load_networkx, networkx_is_loaded
from ..errors import ChildTaken, Interrupted, check_name, summary
from ..progress import Progress, Task, records
from ..runs import Budget, Limits, Pool, Result, Resume, Run, Usage, total_usage
from .abandoned_threads import AbandonedThreads
from .background import Background
from .catalog import Catalog, plan_of
from .crashes import Isolation, crash_record, was_let_go
from .deps import Deps, DepsFor
from .execution import Execution, Seat, Watch
from .inputs import input_record, none_as_input, queued_record, request_for, resuming_records
from .loading import Loaded, are_alike, read_request
from .ownership import Ownership
from .sums import Sums
from .thread_loader import ThreadLoader

T = TypeVar("T")

OWN_THREAD = "perdure-engine"  # where the blocking Runtime keeps its event loop


class Observer(Protocol):
    """Follows runs, as telemetry does. It may record `Notes` with a run, for whichever process has that next."""

    def watch(self, execution: Execution) -> Watch | None: ...

    def notes_for_queue(self) -> dict[str, Json]:
        """The notes that a run which is being queued will start with."""

    def run_failed(self, row: RunRow, cause: BaseException | None) -> None:
        """This process has committed a root run's failure. It must not raise."""

    def run_taken_over(self, row: RunRow) -> None:
        """This process has claimed a root run whose owner died. It must not raise."""

    def flush(self) -> None:
        """The process may be about to end. This blocks, but not for long."""


def new_id() -> str:
    return secrets.token_hex(10)


def was_undone(run_id: str) -> InvalidInput:
    return InvalidInput(
        f"The steps of run {run_id} are being undone, or have been, so it cannot go on. Start a new run."
    )


def _only_undoes(loaded: Loaded, mail: list[Mail]) -> bool:
    return bool(loaded.progress.undoing) or any(each.kind == "undo" for each in mail)


class Engine:
    """It is also the `Process` that nodes' calls see."""

    observer: ClassVar[Observer | None] = None  # of every engine in this process

    def __init__(
        self,
        backend: Backend,
        owner: str,
        threads: Threads,
        catalog: Catalog,
        *,
        deps: Any,
        deps_for: DepsFor | None = None,
        make_context: Callable[[Attempt, bool], Any],
        on_live_event: Callable[[Execution, Task, Any], None],
        clock: Callable[[], float],
        grace: float,
        max_crashes: int | None,
    ) -> None:
        self.backend, self.threads, self.catalog, self.clock, self.grace = backend, threads, catalog, clock, grace
        self.make_context, self.on_live_event = make_context, on_live_event
        self.deps, self.deps_for = Deps(deps), deps_for
        self.loop = asyncio.get_running_loop()
        self.committer = Committer(backend, owner, clock, own_loop=threading.current_thread().name == OWN_THREAD)
        self.ownership = Ownership[Execution](backend, self.committer, threads, clock)
        self.isolation = Isolation(max_crashes, self.ownership.executions)
        self.refused_signals: dict[str | None, str | None] = {}  # why, by their ids, for the senders that wait here
        self.wrap_step: Callable[[Any, Any, bool], Any] | None = None  # while it is set, no retry waits
        # The replay of a recording puts subclasses here.
        self.make_execution: Callable[..., Execution] = Execution
        self.make_step: Callable[..., Any] = Step
        # Sends a message to an agent's unfinished run, as `on_busy="steer"` does. The Runtime sets it.
        self.steer: Callable[[Plan, RunRow, Any], Awaitable[object]]
        self.key_readers: set[str] = set()
        self._hooks, self._abandoned = LoopHooks.attach(self.loop), AbandonedThreads(backend)
        self._callers: dict[str, contextvars.Context] = {}  # that wait for their queued runs
        self._seats: dict[str, Seat] = {}  # of the root runs that a worker is serving
        self._background: set[asyncio.Task[Any]] = set()
        self._loader = ThreadLoader(backend, self.committer, threads, catalog)
        self._sums = Sums(backend, self.committer)
        self.background = Background(self)
        self._loading_networkx: asyncio.Future[Any] | None = None

    @property
    def closing(self) -> bool:
        return self.ownership.closing

    # Graphs.

    async def register(self, graph: Graph[Any], *, as_child: bool = False) -> Plan:
        await self.check(plan_of(graph))
        return self.catalog.add(graph, replace=not as_child)

    async def check(self, plan: Plan) -> None:
        """Raise `GraphError` for a malformed graph. No run executes without this, so networkx is loaded by then."""
        if not networkx_is_loaded():  # which would stall the event loop. One future keeps the callers in order.
            self._loading_networkx = self._loading_networkx or self.threads.run(load_networkx)
            await shield(self._loading_networkx)
        plan.shape.check()

    # New runs.

    def row_for(self, plan: Plan, run_id: str, thread: str | None, status: Status, labels: str | None) -> RunRow:
        """`labels` are those that are asked for. With None, the run takes its thread's."""
        if thread is not None:
            check_name("A thread's name", thread)
        now = self.clock()
        return RunRow(
            run_id, thread or run_id, plan.name, plan.shape.signature, run_id, now, now, status, labels=labels
        )

    async def start(
        self, plan: Plan, row: RunRow, given: Any, limits: Limits, context: Json, parent: Execution | None = None
    ) -> Result:
        """Create a run and execute it. Its row and its input are one commit, made only if the input is good."""
        with self.ownership.reserving(row.id):
            for tries in itertools.count():
                # The commit checks the labels anyway, so the first try takes a thread with no run to have none.
                labelled, last = await self._loader.last_run(row, is_hopeful=not tries)
                if given is None and last and not parent:
                    raise none_as_input(last)
                if last and last.holds == "unknown_outcome" and not parent:
                    raise busy(last)
                loaded = await self._loader.load(plan, row.thread, last)
                try:
                    record = input_record(plan, loaded, given, limits, row.thread)
                except InvalidInput:
                    self._loader.put_back(last, loaded)
                    raise
                record.context, record.scheduled_at = context, parent.progress.scheduled_at if parent else None
                with suppress(ThreadMoved):
                    result, has_mail = await self._create(plan, labelled, last, loaded, record, parent)
                    break
        return await self._take_late_mail(result) if has_mail else result

    async def fork(self, plan: Plan, row: RunRow, record: records.Reset) -> Result:
        """Create a run on a thread that does not exist yet, from a record that holds all of its progress."""
        await self.check(plan)
        with self.ownership.reserving(row.id):
            try:
                empty = await self._loader.load(plan, row.thread, None)
                result, has_mail = await self._create(plan, row, None, empty, record, None)
            except (ThreadMoved, ThreadBusy):
                raise InvalidInput(f"Thread {row.thread!r} exists already. A fork needs a new thread.") from None
        return await self._take_late_mail(result) if has_mail else result

    async def enqueue(
        self, plan: Plan, row: RunRow, given: Any, limits: Limits, context: Json, *, passes_delayed: bool = False
    ) -> RunRow:
        row = row._replace(stamp=row.stamp or self.catalog.keep_for_run(plan.graph))
        while True:
            labelled, request = await self._request(plan, row, given, limits)
            request.context, request.notes = context, self.observer.notes_for_queue() if self.observer else {}
            with suppress(ThreadMoved):
                payload, owner = to_payload(request), self.ownership.token
                await self.committer.write(self.backend.enqueue, labelled, payload, owner, passes_delayed)
                return labelled

    async def request_for_new_threads(self, plan: Plan, given: Any, context: Json) -> records.Request:
        """What a schedule queues each of its runs with."""
        _, request = await self._request(plan, self.row_for(plan, new_id(), None, "pending", None), given, Limits())
        request.context = context
        return request

    async def _request(self, plan: Plan, row: RunRow, given: Any, limits: Limits) -> tuple[RunRow, records.Request]:
        row, last = await self._loader.last_run(row)
        first_in_line = None
        if not last and row.thread != row.id:
            queued = await self.threads.run(
                partial(self.backend.runs, thread=row.thread, statuses=["pending"], limit=1)
            )
            first_in_line = next((other for other in queued if other.id != row.id), None)
        if given is None and (earlier := last or first_in_line) and earlier.id != row.id:
            raise none_as_input(earlier)
        request_with = partial(request_for, plan, given=given, limits=limits, thread=row.thread)
        if first_in_line:  # behind a thread's first run there is no state yet to check the input against
            return row, request_with(None)
        here = self.ownership.active.get(last.id) if last else None
        if here and are_alike(here.codec, self.catalog.codec(plan)) and not here.progress.undoing:
            return row, request_with(Loaded(here.progress, here.journal.position))
        loaded = await self._loader.load(plan, row.thread, last)
        try:
            return row, request_with(loaded)
        finally:
            self._loader.put_back(last, loaded)

    @contextmanager
    def awaited_here(self, run_id: str) -> Iterator[None]:
        """Have a queued run see the caller's context variables, whoever in this process comes to execute it."""
        self._callers[run_id] = contextvars.copy_context()
        try:
            yield
        finally:
            del self._callers[run_id]

    async def _create(
        self,
        plan: Plan,
        row: RunRow,
        last: RunRow | None,
        loaded: Loaded,
        record: records.Record,
        parent: Execution | None,
    ) -> tuple[Result, bool]:
        await self.ownership.renew()
        row = row._replace(owner=self.ownership.token)
        execution = self._execution(plan, row, loaded, parent, Usage())
        execution.journal.batch.opens = Opening(row, last)
        execution.open_with([record])
        try:
            return await self._execute(execution, [])
        except NotFound:
            if await self.threads.run(self.backend.is_alive, row.owner):
                raise
            raise StorageError("This process lost its lease, so the run did not begin. Run it again.") from None

    # Stored runs.

    async def proceed(
        self,
        row: RunRow,
        statuses: Collection[Status],
        resume: Resume | None = None,
        parent: Execution | None = None,
        plan: Plan | None = None,
        first: Callable[[RunRow], Awaitable[None]] | None = None,
    ) -> Result | None:
        """Own a stored run and execute it. None if it does not have one of these statuses, or its turn has not come.

        `first` is given the run as it was, once it is owned and can go on. If it raises, the run is left as it was.
        """
        await self.check(plan := plan or self.catalog.plan_for(row))
        if self.is_delayed(row):
            return None
        with self.ownership.reserving(row.id):
            if (claimed := await self.ownership.claim(row.id, statuses)) is None:
                return None
            result, has_mail = await self._continue(plan, claimed, resume, parent, first)
        return await self._take_late_mail(result) if has_mail else result

    async def execute_claimed(self, claimed: Claimed, seat: Seat) -> Result:
        """Execute a run that a worker has claimed. If mail comes as it is let go, it is due, and takes its turn."""
        self._seats[claimed.run.id] = seat
        try:
            with self.ownership.reserving(claimed.run.id):
                return (await self._continue(None, claimed, None, None))[0]
        finally:
            del self._seats[claimed.run.id]

    async def _continue(
        self,
        plan: Plan | None,
        claimed: Claimed,
        resume: Resume | None,
        parent: Execution | None,
        first: Callable[[RunRow], Awaitable[None]] | None = None,
    ) -> tuple[Result, bool]:
        row, mail = claimed
        if self.observer and not parent and self._owner_died(row):
            self.observer.run_taken_over(row)
        try:
            await self.check(plan := plan or self.catalog.plan_for(row))
            if row.head:
                (loaded, opening), last = await self._reopen(plan, row, resume, mail), None
            else:
                loaded, opening, last = await self._dequeue(plan, row, mail)
            if first:
                await first(row)
            # An undo runs none of the graph's nodes, so it needs no fit with them.
            only_undoes = _only_undoes(loaded, mail)
            read_tree = partial(self.backend.brief_tree, row.id) if only_undoes else partial(self._checked_tree, row)
            tree = await self.threads.run(read_tree) if row.head and not parent else Tree([row], [])
            pool = await self.background.pool_of(row) if row.starter_id or tree.background else None
            spent = total_usage([each.usage for each in tree.runs], left_out := Sum.left_out_of(tree))
            execution = self._execution(plan, row, loaded, parent, spent, pool)
            execution.budget.pool.number_effects_above(tree.everyone, left_out.heads)
            execution.journal.batch.signature = None if only_undoes else plan.shape.signature
            execution.journal.batch.supersedes = last if last and last.status == "failed" else None
            execution.open_with(opening)
        except (Exception, asyncio.CancelledError) as error:
            # A queued input that no longer fits its thread never will. Anything else leaves the run as it was.
            hopeless = isinstance(error, InvalidInput) and not row.head and not resume
            as_it_was = Release(row.status, row.wake_at, row.error, row.holds)
            with suppress(PerdureError):
                await self.ownership.release(row.id, Release("failed", error=summary(error)) if hopeless else as_it_was)
                if self.observer and hopeless and not parent:
                    self.observer.run_failed(row, error)
            if not hopeless:
                raise
            return Result(await self.fetch(row.id), error), False
        if resume and resume.only_edit:
            execution.stop()
        return await self._execute(execution, mail)

    async def _reopen(
        self, plan: Plan, row: RunRow, resume: Resume | None, mail: list[Mail]
    ) -> tuple[Loaded, list[records.Record]]:
        """A run that has begun, and the records with which it goes on."""
        loaded = await self._loader.load(plan, row.thread, row)
        if _only_undoes(loaded, mail):
            if resume and ((row.status == "failed" and loaded.progress.undoing) or resume.update is not None):
                raise was_undone(row.id)
            return loaded, [records.Status("running", after=row.status)]
        opening = resuming_records(plan, loaded, row, resume)
        if loaded.progress.alone and was_let_go(mail):
            opening.append(records.Alone(False, format=records.FORMAT))
        if self._owner_died(row) and not resume:
            tree = await self.threads.run(self.backend.tree, row.id)
            opening.append(crash_record(loaded.progress, tree.runs, self.clock()))
        return loaded, [*opening, records.Status("running", after=row.status)]

    async def _dequeue(
        self, plan: Plan, row: RunRow, mail: list[Mail]
    ) -> tuple[Loaded, list[records.Record], RunRow | None]:
        """The thread of a queued run, the run's first records, and the run that it follows."""
        request = read_request(row, mail)
        _, last = await self._loader.last_run(row._replace(status="pending"))
        if last and last.holds:  # which was found only now, and has put this run back in the queue
            raise busy(last)
        loaded = await self._loader.load(plan, row.thread, last)
        first = queued_record(plan, loaded, row, request)
        first.context, first.scheduled_at = request.context, request.scheduled_at
        opening: list[records.Record] = [first]
        if request.notes:
            opening.append(records.Notes(request.notes))
        if self._owner_died(row):  # before its first record was on disk, perhaps in its first router
            opening.append(crash_record(Progress(loaded.progress.codec), [row], self.clock()))
        return loaded, opening, last

    def _owner_died(self, row: RunRow) -> bool:
        # An owner that shuts down lets go of its runs. One that has lost a commit may find a run still in its own name.
        return row.status == "running" and row.owner not in (None, self.ownership.token)

    def _checked_tree(self, root: RunRow) -> Tree:
        tree = self.backend.brief_tree(root.id)
        self.catalog.require_fit(tree.runs[1:])
        return tree

    async def cancel(self, row: RunRow) -> None:
        await self.committer.write(self.backend.cancel, row.id, self.clock())
        # A commit tells each execution here whether it was cancelled. Wait for those that were.
        ours = await self.check_family_mail(row)
        for execution in ours:
            with suppress(Fenced):
                await execution.commit()
        await asyncio.gather(*(shield(e.ended) for e in ours if e.journal.failure))

    async def check_family_mail(self, row: RunRow) -> list[Execution]:
        """As `check_mail`, for a run's tree and for those that it has started in the background."""
        roots = {row.root_id}
        if any(execution.row.starter_id for execution in self.ownership.executions()):
            with suppress(NotFound):
                roots |= {run.root_id for run in (await self.threads.run(self.backend.brief_tree, row.id)).background}
        return self.check_mail(*roots)

    def check_mail(self, *root_ids: str) -> list[Execution]:
        """Have these trees' executions look for their mail now, and not at the next poll. Returns them."""
        ours = [execution for execution in self.ownership.executions() if execution.row.root_id in root_ids]
        for execution in ours:
            execution.tick(look_for_mail=True)
        return ours

    async def fetch(self, run_id: str, plan: Plan | None = None, *, with_state: bool = False) -> Run[Any]:
        return await self.threads.run(partial(self.catalog.get, run_id, plan, with_state=with_state))

    def is_due(self, row: RunRow) -> bool:
        """Whether a waiting run has a reason to wake. It blocks."""
        timer = row.wake_at is not None and row.wake_at <= self.clock()
        return row.status == "waiting" and (timer or bool(self.backend.mail(row.id)))

    def is_delayed(self, row: RunRow) -> bool:
        """Whether a queued run's time has yet to come."""
        return row.is_delayed(self.clock())

    # Executing.

    def _execution(
        self, plan: Plan, row: RunRow, loaded: Loaded, parent: Execution | None, spent: Usage, pool: Pool | None = None
    ) -> Execution:
        budget = parent.budget if parent else Budget(spent, Limits(), pool)
        context = self._callers[row.id].copy() if row.id in self._callers else contextvars.copy_context()
        return self.make_execution(self, plan, row, loaded, budget, parent, context, self._seats.get(row.id))

    async def _execute(self, execution: Execution, mail: list[Mail]) -> tuple[Result, bool]:
        """The run as the execution left it, and whether mail came for a root run just as it was let go."""
        row, parent, journal = execution.row, execution.parent, execution.journal
        self.ownership.active[row.id] = execution
        if parent:
            parent.running_children.add(execution)
        if self.closing or (parent and (parent.stopping or parent.mailbox.undo_request)):
            execution.stop()
        try:
            execution.begin(mail, self.observer.watch(execution) if self.observer else None)
            await shield(execution.ended)
        except asyncio.CancelledError:
            execution.stop(grace=0 if parent else None)
            while not execution.ended.done():
                try:
                    await shield(execution.ended)
                except asyncio.CancelledError:  # asked twice, so there is no more grace
                    execution.stop(grace=0)
            raise
        finally:
            self.isolation.leave(execution)
            if parent:
                parent.running_children.discard(execution)
            elif self.observer and (end := journal.released) and end.tree and end.tree.runs[0].status == "failed":
                self.observer.run_failed(row, execution.cause)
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
        run = self.catalog.describe(journal.released.tree, execution.plan, execution.progress)
        if run.status == "completed":
            self.catalog.run_ended(row.stamp)
        self.catalog.warm.keep(journal.released.tree.runs[0], Loaded(execution.progress, journal.position))
        self._sums.note_release(journal.released.tree)
        # A failure from before a crash has only its message left.
        cause = execution.cause or (PerdureError(run.error) if run.status == "failed" else None)
        has_mail = bool(journal.released.mail) and run.status == "waiting" and not parent and not execution.stopping
        return Result(run, cause, run.status == "running"), has_mail

    async def _take_late_mail(self, result: Result) -> Result:
        with suppress(ThreadBusy, Interrupted):  # whoever left the mail got there first
            row = await self.threads.run(self.catalog.row, result.run.id)
            return await self.proceed(row, ["waiting"]) or result
        return Result(await self.fetch(result.run.id))

    # The process.

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._background.discard(task)
        if not task.cancelled():
            task.exception()  # whoever waited for it may have left, and the run's own record says how it ended

    def abandon(self, threads: Sequence[Job[Any]], report: LateReport | None = None) -> str:
        return self._abandoned.add(threads, report)

    def is_alive(self, token: str) -> Awaitable[bool]:
        return self.threads.run(self.backend.is_alive, token)

    def seconds_until(self, when: float) -> float:
        # A clock that was passed in may jump.
        return max(0.0, min(when - self.clock(), math.inf if self.clock is time.time else 0.01))

    async def drain(self) -> None:
        """Stop every run gracefully."""
        self.ownership.closing = True
        for execution in self.ownership.executions():
            execution.stop()
        while self.ownership.active:
            await asyncio.sleep(0.002)
        if self.observer:
            await self.threads.run(self.observer.flush)

    async def close(self) -> None:
        await self.drain()
        for task in self._background:
            task.cancel()
        await asyncio.gather(self.ownership.close(), *self._background, return_exceptions=True)
        await self.committer.close()
        self._abandoned.close()
        self._hooks.detach()
