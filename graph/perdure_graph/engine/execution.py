"""Executes one run while this process owns it: records what is next, commits that, and then starts it."""

import asyncio
import contextvars
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from perdure_checkpoint.codec import Json, name_of
from perdure_checkpoint.errors import StorageError
from perdure_checkpoint.journal import Journal
from perdure_checkpoint.storage import Holds, Mail, Release, RunRow, decode_labels

from ..calls import UNOBSERVED, Attempt, Observation, postpone_undo, run_task, step_arguments
from ..definition import Plan
from ..errors import RESUMABLE, LimitExceeded, summary
from ..progress import Activation, Task, capture, effects_of, fold, next_arrivals, records, task_at
from ..redaction import SECRETS, Secrets, traceback_of
from ..runs import Budget, Limits, Meter, Usage, is_resumable, total_usage
from .children import Children
from .crashes import Suspects, crash_limit, let_go_while_alone
from .deps import Deps, DepsOfRun, RunInfo
from .loading import Loaded, what_holds
from .mailbox import WITH_SIDE_EFFECTS, Mailbox
from .routing import Routing, completion, holds_calls, make_way, next_start
from .undoing import Undoing

if TYPE_CHECKING:
    from .engine import Engine

_BYTES_FOR_A_TASK = 100  # in a snapshot, once it has finished and until its branches are merged


class Watch(Protocol):
    """An observer's view of one run, for as long as this process executes it. No method may raise."""

    def observing(self, subject: Any, detail: Any) -> Observation:
        """Wraps work that really happens, and no replay: an `Attempt`, a step's `StepInfo`, or a model."""

    def conclude(self) -> None:
        """The last chance to record `Notes`."""


class Seat(Protocol):
    """A root run's share of a worker's concurrency. The run leaves it while it only waits to retry."""

    def leave(self) -> None: ...

    def retake(self) -> asyncio.Future[None] | None:
        """What to wait for, if anything."""


class Execution:
    """It is the `Host` of its nodes' calls and the `Subject` of its journal. Those protocols explain their methods."""

    is_rehearsal = False

    def __init__(
        self,
        engine: "Engine",
        plan: Plan,
        row: RunRow,
        loaded: Loaded,
        budget: Budget,
        parent: "Execution | None",
        context: contextvars.Context,
        seat: Seat | None,
    ) -> None:
        """`context` is the one that the run's routers get, and that its tasks get a copy of."""
        self.process, self.plan, self.row, self.budget, self.parent = engine, plan, row, budget, parent
        self.root: Execution = parent.root if parent else self
        self.progress, self.codec, self.context = loaded.progress, loaded.progress.codec, context
        above = parent.journal if parent else None
        self.journal: Journal = Journal(engine.committer, row.id, loaded.position, self, above)
        self.ended: asyncio.Future[None] = engine.loop.create_future()
        lineage = [row, *(parent.mailbox.lineage if parent else ())]
        starters = budget.pool.starters.get(row.root_id, ())
        self.mailbox: Mailbox = Mailbox(
            self, lineage, starters, engine.backend, engine.committer, engine.clock, engine.refused_signals
        )
        self.depth = len(lineage)
        self.attempts: dict[int, Attempt] = {}
        self.running_children: set[Execution] = set()
        self.stopping = False
        self.restored = bool(row.restored)
        self.first_new_task = self.progress.next_id
        self.cause: BaseException | None = None  # what failed the run
        self.trouble: BaseException | None = None  # what stopped it without failing it
        self.given_context: Any = parent.given_context if parent else None
        self._deps: Deps = parent._deps if parent else engine.deps
        self._is_changing_deps = False
        context.run(SECRETS.set, self.secrets)
        self.undoing: Undoing = Undoing(self)
        self._loop, self._isolation, self._seat = engine.loop, engine.isolation, seat
        self._meter = budget.pool.meters[row.id] = Meter(total_usage([row.usage]))
        self._watch: Watch | None = None
        self._jobs: dict[Awaitable[None], asyncio.Task[None]] = {}
        self._admitted: set[int] = set()  # tasks that are queued or running
        self._ready: deque[Task] = deque()  # those of them that only wait for a slot
        self._ready_undos: list[Task] = []  # which need none
        self._running: dict[int, asyncio.Task[Any] | None] = {}  # the job of each task
        self._has_early_tasks = False  # among the ready ones. They will ask for the next commit.
        self._slots_taken = 0
        self._routing: set[int] = set()  # activations with an async router at work
        self._timers: dict[int, float] = {}  # when each suspended task wakes
        self._pausing = 0  # tasks and steps that wait to retry
        self._suspects = Suspects(self, engine.isolation)
        self._holds: Holds | None = None  # why the run keeps its thread, now that it has failed
        self._knows_hold = bool(parent and row.thread == row.id)  # no run is ever queued on a child's own thread
        self._has_sought_hold = False
        self._grace_timer: asyncio.TimerHandle | None = None
        self._is_cut_short = self._is_concluded = False
        self._halt, self._stop = asyncio.Event(), asyncio.Event()

    # What the engine does with it.

    def open_with(self, opening: Sequence[records.Record]) -> None:
        """Record how this stretch begins. It raises if the code here cannot read the run's context."""
        for record in opening:
            self.record(record)
        engine, row = self.process, self.row
        is_inherited = self.parent and self.progress.context == self.parent.progress.context
        if self.progress.context is not None and not is_inherited:
            self.given_context = engine.catalog.context_for_nodes(row, self.progress.context)
        if engine.deps_for and not self.parent:
            info = RunInfo(row.id, row.thread, row.graph, decode_labels(row.labels), self.given_context)
            self._deps = DepsOfRun(engine.deps_for, info, engine)

    def begin(self, mail: list[Mail], watch: Watch | None) -> None:
        self._watch = watch
        if self.row.head:  # an owner that was replaced may have used up numbers on records that were never stored
            orders = (effect.call.order for effect in effects_of(self.row.id, self.progress))
            self.budget.pool.order = max([self.budget.pool.order, *orders])
        self.budget.limits = self.budget.limits if self.parent else Limits(**self.progress.limits)
        self.budget.pool.steps_before = max(self.budget.pool.steps_before, self.root.progress.steps_before)
        self.mailbox.deliver(mail)
        if self.progress.undoing or self.undoing.is_due:
            tasks, at_work = list(self.progress.undos.values()), []
        else:
            tasks, at_work = list(self.progress.tasks.values()), self.progress.at_work()
        self._timers = {task.id: task.until for task in tasks if task.waiting and task.until is not None}
        may_crash_again = any(task.result and task.crashes for task in at_work)  # in a router
        if at_work and not self.progress.failure and (error := crash_limit(self.progress, self._isolation.max_crashes)):
            self.fail(error)
        elif self._suspects.find(at_work):
            may_crash_again = True
        if may_crash_again:
            self._spawn(self._begin_after_crash())
        self.admit([task for task in tasks if not task.waiting])
        self._wake_timers()
        if not may_crash_again:
            self._advance()
        self.dispatch()

    def tick(self, *, look_for_mail: bool) -> None:
        """Called now and then. Looking for mail also finds out whether the run is still ours."""
        if self._is_concluded:
            return
        if look_for_mail:
            self.mailbox.check()
            self.journal.flush()
        self._wake_timers()
        if self.mailbox.undo_request:
            self.undoing.stop_forward_work()
        if self._pausing:
            self.root._leave_seat_if_idle()

    def stop(self, trouble: BaseException | None = None, grace: float | None = None) -> None:
        """Start nothing more, give what is running some time to finish, and leave the run recoverable."""
        self.trouble = self.trouble or trouble
        self.stopping = True
        self._halt.set()
        self._stop.set()
        self.undoing.note_idle()
        grace = self.process.grace if grace is None else grace
        if not self._is_concluded and not self._is_cut_short and (self._grace_timer is None or not grace):
            if self._grace_timer:
                self._grace_timer.cancel()
            self._grace_timer = self._loop.call_later(grace, self._cut_short)
        for child in self.running_children:
            child.stop(grace=grace)
        for attempt in self.attempts.values():
            attempt.wake_waiters()
        self._loop.call_soon(self.dispatch)

    def cancel_tasks(self, task_ids: Sequence[int]) -> None:
        for task_id in task_ids:
            if job := self._running.pop(task_id, None):
                job.cancel()

    def descends_from(self, run_id: str) -> bool:
        return self.row.id == run_id or (self.parent is not None and self.parent.descends_from(run_id))

    @property
    def is_busy(self) -> bool:
        """Whether any task is doing more than waiting for a child."""
        return sum(not attempt.watches for attempt in self.attempts.values()) > len(self.running_children)

    # As the host of its nodes' calls.

    @property
    def children(self) -> Children:
        return Children(self.process, self)

    @property
    def deps(self) -> Any:
        return self._deps.value

    @property
    def secrets(self) -> Secrets:
        return self._deps.secrets

    @property
    def halted(self) -> bool:
        progress = self.progress
        return self.stopping or progress.failure is not None or bool(progress.undoing or self.mailbox.undo_request)

    @property
    def has_loop_to_itself(self) -> bool:
        return len(self._jobs) == 1 == len(self.process.ownership.active) and self.process.committer.own_loop

    @property
    def is_restored(self) -> bool:
        return self.root.restored

    def has_cancelled(self, task: Task) -> bool:
        return self._is_cut_short or task.id not in self._running

    def record(self, record: records.Record) -> None:
        if isinstance(record, records.Spend):
            usage = Usage(**record.usage)
            self._meter.spent += usage
            self.budget.pool.spent += usage
        if self._is_concluded:  # code that outlived the run has no say any more
            return
        self.journal.append(record)
        if type(record) in WITH_SIDE_EFFECTS:
            self.mailbox.accompany(record)
        fold(self.progress, record)
        if self._suspects.tasks:
            self._suspects.clear_those_that_went_on()

    def record_mail(self, record: records.CallRecord) -> None:
        self.record(record)
        if isinstance(record, records.Bell) and record.limits and not self.parent:
            self.budget.limits = Limits(**self.progress.limits)
        if attempt := self.attempts.get(record.task):
            attempt.mail_came(record.key)

    def next_order(self) -> int:
        self.budget.pool.order += 1
        return self.budget.pool.order

    def recount_steps(self) -> None:
        self.budget.pool.steps_before = self.budget.pool.steps
        self.root.record(records.Recount(self.budget.pool.steps))
        self.undoing.forget_local()

    def commit(self) -> Awaitable[None]:
        return self.journal.commit()

    def flush(self) -> None:
        self.journal.flush()

    def if_next_commit_fails(self, callback: Callable[[], object]) -> None:
        self.journal.after_next(lambda failure: callback() if failure else None)

    def fail(
        self, error: BaseException, task: Task | None = None, fatal: Sequence[str] = (), *, resumable: bool = False
    ) -> None:
        self.cause = self.cause or error
        self.secrets.notice(error)
        words = self.secrets.scrubbed({"error": summary(error), "traceback": traceback_of(error)}, task)
        record = records.Fail(**words, fatal=list(fatal), types=[name_of(cls) for cls in type(error).__mro__[:-2]])
        if resumable or is_resumable(error):
            record.types.append(RESUMABLE)
        if task:
            record.task, record.node = task.id, task.activation.node
            record.arguments = step_arguments(self.attempts[task.id]) if task.id in self.attempts else {}
        self.record(record)
        self.journal.flush()
        self._halt.set()

    def is_surely_ours(self) -> bool:
        return self.process.ownership.is_sure()

    async def confirm_ownership(self) -> bool:
        if self.journal.batch.records:
            self.journal.flush()
        while not self.stopping and not self.is_surely_ours():
            await asyncio.sleep(0.01)
        return not self.stopping

    @property
    def is_held_back(self) -> bool:
        return self._isolation.holds_back(self)

    async def wait_for_turn(self) -> None:
        while await self.confirm_ownership() and self.is_held_back:
            await self._isolation.wait_for_turn(self)

    async def pause(self, until: float, *, for_task: bool = False) -> None:
        engine, event = self.process, self._halt if for_task else self._stop
        self._pausing += 1
        try:
            while not event.is_set() and engine.clock() < until and not engine.wrap_step:
                self.root._leave_seat_if_idle()
                with suppress(TimeoutError):
                    await asyncio.wait_for(event.wait(), engine.seconds_until(until))
        finally:
            self._pausing -= 1
        while self.root._seat and not event.is_set() and (granted := self.root._seat.retake()):
            await asyncio.wait([granted], timeout=0.05)

    async def outlast(self, token: str) -> None:
        while not self.stopping and await self.process.is_alive(token):
            await asyncio.sleep(0.02)
        self.mailbox.check()
        with suppress(Exception):
            await self.journal.commit()

    def emit_live(self, task: Task, value: Any) -> None:
        self.process.on_live_event(self, task, value)

    def observing(self, subject: Any, detail: Any = None) -> Observation:
        return self._watch.observing(subject, detail) if self._watch else UNOBSERVED

    # As the subject of its journal.

    def snapshot(self) -> Json:
        return capture(self.progress)

    def least_snapshot_bytes(self) -> int:
        return _BYTES_FOR_A_TASK * sum(len(activation.tasks) for activation in self.progress.activations.values())

    def usage(self) -> str:
        progress = self.progress
        return self._meter.to_store(progress.steps_before, len(progress.abandoned), len(progress.undone))

    def receive(self, mail: Sequence[Mail]) -> None:
        if not self._is_concluded:
            self.admit(self.mailbox.deliver(mail))
            if self.mailbox.undo_request:
                self._halt.set()
                self.undoing.stop_forward_work()
                self._loop.call_soon(self.dispatch)
            elif self.progress.is_rung and not self._suspects.await_isolation:
                self._advance()
                for attempt in self.attempts.values():
                    attempt.wake_waiters()
                self._loop.call_soon(self.dispatch)

    def lose(self, error: BaseException) -> None:
        self.stop(error, grace=0)

    # From one task to the next.

    def _advance(self) -> None:
        """Route what has finished and activate what is ready, until neither is left."""
        progress = self.progress
        try:
            while not self.halted:
                finished = [a for a in progress.activations.values() if not a.unfinished and a.id not in self._routing]
                for activation in finished:
                    if (routing := Routing(self.plan, progress, activation, self.context)).is_async:
                        self._routing.add(activation.id)
                        self._spawn(self._route_later(activation, routing))
                    else:
                        self._move_on(routing.record())
                if start := next_start(self.plan, progress):
                    self._move_on(start)
                elif not (progress.is_rung and self.plan.steering and self._make_way()):
                    self._release_held()
                    break
        except (Exception, SystemExit) as error:
            self.fail(error)

    def _make_way(self) -> bool:
        before = self.journal.position.seq
        for record in make_way(self.plan, self.progress, self._admitted):
            self.record(record)
            if isinstance(record, records.Due):
                self.admit([self.progress.tasks[record.task]])
        return self.journal.position.seq > before

    def _release_held(self) -> None:
        tasks = self.progress.tasks.values() if self.plan.steering else ()
        held = [task for task in tasks if task.held and task.id not in self._admitted]
        if held and not holds_calls(self.plan, self.progress):
            for task in held:
                self.record(records.Due(task.id))
            self.admit(held)

    async def _route_later(self, activation: Activation, routing: Routing) -> None:
        try:
            await routing.await_routers()
            self._move_on(routing.record())
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if self._is_cut_short:
                raise
            self.fail(error)
        self._routing.remove(activation.id)
        self._advance()

    def _move_on(self, record: records.Route | records.Start) -> None:
        if isinstance(record, records.Route):
            self.record(record)
            return
        self.budget.check(steps := record.tasks or 1)
        self.record(record)
        self._meter.steps += steps
        self.budget.pool.steps += steps
        self.admit(self.progress.activations[record.id].tasks, early=self.plan.nodes[record.node].starts_early)

    def _wake_timers(self) -> None:
        if self._timers:
            now = self.process.clock()
            due = [self.progress.tasks[task_id] for task_id, until in self._timers.items() if until <= now]
            for task in due:
                self.record(records.Due(task.id))
            self.admit(due)

    def admit(self, tasks: Sequence[Task], *, early: bool = False) -> None:
        """Queue tasks to start once everything that led to them is on disk, or if `early`, at the next `dispatch`."""
        if tasks := [task for task in dict.fromkeys(tasks) if task.id not in self._admitted]:
            for task in tasks:
                self._admitted.add(task.id)
                self._timers.pop(task.id, None)
            if early:
                self._ready += tasks
                self._has_early_tasks = True
            else:
                self.journal.then(partial(self._make_ready, tasks))

    def _make_ready(self, tasks: Sequence[Task], _error: BaseException | None) -> None:
        for task in tasks:
            (self._ready_undos if task.undoes else self._ready).append(task)
        self.dispatch()

    def dispatch(self) -> None:
        """Start the ready tasks that there is room for, or conclude if nothing is left to do."""
        if self._is_concluded:
            return
        may_start = not self._suspects.await_isolation and not self.is_held_back and self._has_deps()
        while may_start and self._ready_undos and not self.stopping:
            self._spawn(self._run(self._ready_undos.pop(0)))
        while may_start and self._ready and self._slots_taken < self.budget.limits.concurrency and not self.halted:
            try:
                self.budget.check()
            except LimitExceeded as error:
                self.fail(error)
                break
            self._slots_taken += 1
            self._spawn(self._run(self._ready.popleft()))
        if self._has_early_tasks:
            self._has_early_tasks = False
            if self._ready:  # they cannot start yet, and what led to them must not wait for that
                self.journal.flush()
        if not self._jobs and not self._has_work():
            self._wake_timers()
            if not self._has_work():
                self._wind_up()
        elif self._pausing:
            self.root._leave_seat_if_idle()

    def _has_work(self) -> bool:
        """Whether a task that was admitted may start."""
        if not self.halted:
            return bool(self._admitted)
        return not self.stopping and not self._admitted.isdisjoint(self.progress.undos)

    def _has_deps(self) -> bool:
        """If a task is ready and they are missing, this sets about getting them."""
        if self.parent or not (self._deps.must_open or self._is_changing_deps):
            return True
        is_needed = (self._ready and not self.halted) or (self._ready_undos and not self.stopping)
        if is_needed and not self._is_changing_deps:
            self._spawn_deps_change(partial(self._deps.open, self.context))
        return False

    def _wind_up(self) -> None:
        """Do the next thing that comes between the last task and letting the run go."""
        progress = self.progress
        can_seek_hold = not (self._has_sought_hold or self._is_cut_short or self.journal.failure)
        is_undoing = progress.undoing or progress.undos or self.undoing.is_due
        if self.undoing.is_due and not self.stopping:
            self._timers = {task_id: until for task_id, until in self._timers.items() if task_id in progress.undos}
            self.undoing.begin()
        elif self._deps.must_close and not self.parent:
            self._spawn_deps_change(self._deps.close)
        elif progress.failure and not self._knows_hold and can_seek_hold and not is_undoing:
            self._has_sought_hold = True
            self._spawn(self._work_out_hold())
        else:
            self._conclude()

    async def _run(self, task: Task) -> None:
        self._running[task.id] = asyncio.current_task()
        try:
            if self.budget.pool.catch_up and not task.undoes:
                await self._check_pool()
            await run_task(self, task)
        finally:
            self._running.pop(task.id, None)
            if task.undoes:
                self.undoing.note_idle(task.id)
        self._set_aside(task)
        if not task.undoes:
            # The slot is free only when the result is on disk, so that a crash loses no more than was running.
            self.journal.after_next(self._free_slot)
        if (task.result and not task.activation.unfinished) or self.progress.is_rung or self.plan.steering:
            self._advance()
        if not self._has_early_tasks and not task.undoes:
            self.journal.flush()

    async def _check_pool(self) -> None:
        assert self.budget.pool.catch_up
        await self.budget.pool.catch_up()
        try:
            self.budget.check()
        except LimitExceeded as error:
            if not self.halted:
                self.fail(error)

    def _set_aside(self, task: Task) -> None:
        self._admitted.remove(task.id)
        if task.waiting and task.until is not None:
            self._timers[task.id] = task.until

    def _free_slot(self, _error: BaseException | None) -> None:
        self._slots_taken -= 1
        self.dispatch()

    def _spawn(self, work: Awaitable[None]) -> None:
        self._jobs[work] = self._loop.create_task(self._job(work), context=self.context.copy())

    async def _job(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:  # a fault of the engine or the disk, and not of the node
            self.stop(error)
        finally:
            del self._jobs[work]
            self.dispatch()

    def _spawn_deps_change(self, change: Callable[[], Awaitable[None]]) -> None:
        """`deps_for` is entered once a task is ready, and left before the run is let go, so its errors fail the run."""

        async def work() -> None:
            try:
                await change()
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if self._is_cut_short and isinstance(error, asyncio.CancelledError):
                    raise
                error.add_note(f"in deps_for, for run {self.row.id}")
                if not self.progress.undoing:
                    self.fail(error, resumable=True)
                while self._ready_undos:
                    task = self._ready_undos.pop()
                    self.record(records.Suspend(task.id, task.activation.node, postpone_undo(self, error)))
                    self._set_aside(task)
            finally:
                self._is_changing_deps = False

        self._is_changing_deps = True
        self._spawn(work())

    # After a crash, and while it waits to retry.

    async def _begin_after_crash(self) -> None:
        await self._suspects.record_death(self.process.grace)
        self._advance()

    def _leave_seat_if_idle(self) -> None:
        """A tree that only waits to retry needs no seat, and must not keep the other runs of its process still."""
        if (self._seat or self._isolation.root_id == self.row.id) and self._only_waits_to_retry():
            self.end_isolation()
            if self._seat:
                self._seat.leave()

    def end_isolation(self) -> None:
        self._suspects.clear()
        for child in self.running_children:
            child.end_isolation()

    def _only_waits_to_retry(self) -> bool:
        if self._routing or not 0 < len(self._admitted) <= self._pausing + len(self.running_children):
            return False
        driving = Counter(task_at(child.row.address) for child in self.running_children)
        is_idle = all(self._task_waits_to_retry(task_id, driving[task_id]) for task_id in self._admitted)
        return is_idle and all(child._only_waits_to_retry() for child in self.running_children)

    def _task_waits_to_retry(self, task_id: int, children: int) -> bool:
        task, attempt, now = self.progress.tasks.get(task_id), self.attempts.get(task_id), self.process.clock()
        if not task or not attempt:
            return bool(task and (task.until or 0) > now)
        if len(attempt.operations) > children:  # each of the others is a step at work
            return False
        retries = (call.until or 0 for call in task.calls.values() if call.error and not call.withdrawn)
        return bool(children) or any(until > now for until in retries)

    # The end.

    async def _work_out_hold(self) -> None:
        while not self._knows_hold:
            await self.journal.commit()
            position = self.journal.position
            self._holds = await self.process.threads.run(what_holds, self.process.backend, self.row, self.progress)
            self._knows_hold = position == self.journal.position  # or else a late outcome has come meanwhile

    def _cut_short(self) -> None:
        self._is_cut_short = True
        for job in self._jobs.values():
            job.cancel()
        # Do not wait for ever on a node that ignores cancellation.
        self._grace_timer = self._loop.call_later(1, self._conclude)

    def _conclude(self) -> None:
        if self._is_concluded:
            return
        progress, completed = self.progress, None
        is_undoing = bool(progress.undos) or self.undoing.is_due
        has_more = (
            progress.activations or progress.arrivals or progress.tasks or (progress.is_rung and self.plan.steering)
        )
        if not (progress.failure or has_more or is_undoing or progress.undoing):
            try:
                completed = completion(self.plan, progress)
            except Exception as error:
                self.fail(error)
                if not self._is_cut_short:
                    self.dispatch()
                    return
        if self._watch:
            self._watch.conclude()
        if is_undoing:
            wake_at = min(self._timers.values(), default=None)
            release = Release("running") if self.stopping else Release("waiting", wake_at, progress.failure)
        elif progress.undoing:
            release = Release(progress.undoing, error=progress.failure)
        elif progress.failure and self._knows_hold:
            release = Release("failed", error=progress.failure, holds=self._holds)
        elif progress.failure:  # its next owner finds the failure in the journal, and works out the hold
            release = Release("running")
        elif completed:
            release = Release("completed")
        elif self.stopping and not self._is_suspended():
            release = Release("running")
        else:
            release = Release("waiting", min(self._timers.values(), default=None))
        if release.status != "running":
            self.record(completed or records.Status(release.status))
        self._is_concluded = True
        if self._deps.must_close and not self.parent:  # a node has ignored its cancellation
            self._deps.abandon()
        self.journal.batch.release = release
        self.journal.then(self._end)
        if self._grace_timer:
            self._grace_timer.cancel()

    def _end(self, failure: BaseException | None) -> None:
        if isinstance(failure, StorageError) and self._isolation.is_held_by(self):
            letting_go = self.process.spawn(
                let_go_while_alone(self.process.committer, self.process.backend, self.row.id, self.process.clock())
            )
            letting_go.add_done_callback(lambda _: self.ended.set_result(None))
        else:
            self.ended.set_result(None)

    def _is_suspended(self) -> bool:
        progress = self.progress
        return (
            all(task.waiting for task in progress.tasks.values())
            and all(activation.unfinished for activation in progress.activations.values())
            and not next_arrivals(progress)
            and not progress.is_rung
        )
