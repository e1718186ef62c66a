"""Executes one run while this process owns it: asks the scheduler what is next, records it, commits, and starts it."""

import asyncio
import contextvars
import inspect
from collections import Counter, deque
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from perdure_checkpoint.codec import Json, dumps, name_of
from perdure_checkpoint.errors import CorruptJournal
from perdure_checkpoint.journal import FORMAT, Journal
from perdure_checkpoint.storage import Holds, Mail, Release, RunRow

from ..calls.attempt import Attempt
from ..calls.secrets import SECRETS
from ..calls.waits import in_order_sent, receive_mail
from ..definition.limits import Budget, Limits, Meter, Usage, total_usage
from ..definition.plan import Plan, choices
from ..definition.routing import END
from ..errors import LimitExceeded, summary
from ..progress.fold import Activation, Task, task_arguments
from ..progress.scheduler import in_merge_order, next_arrivals
from ..progress.snapshots import capture, fold
from ..progress.views import View, merge
from .crashes import crash_limit
from .loading import Loaded, as_record
from .observing import UNOBSERVED, Observation, Observing, Watch
from .tasks import run_task
from .tracebacks import traceback_of
from .unsettled import what_holds

if TYPE_CHECKING:
    from .engine import Engine


class Execution:
    def __init__(
        self, engine: "Engine", plan: Plan, row: RunRow, loaded: Loaded, budget: Budget, parent: "Execution | None"
    ) -> None:
        self.engine, self.plan, self.row, self.budget, self.parent = engine, plan, row, budget, parent
        self.loop = engine.loop
        self.progress, self.codec = loaded.progress, loaded.progress.codec
        self.journal: Journal = Journal(
            engine.committer, row.id, loaded.position, self, parent.journal if parent else None
        )
        self.threads: list[str] = [row.thread, *(parent.threads if parent else ())]
        self.attempts: dict[int, Attempt] = {}
        self.children: set[Execution] = set()
        self.stopping = False
        self.cause: BaseException | None = None  # what failed the run
        self.trouble: BaseException | None = None  # what stopped it without failing it
        self.ended: asyncio.Future[None] = self.loop.create_future()
        self._meter = Meter(total_usage([row.usage]))
        self.root: Execution = parent.root if parent else self
        self.restored = bool(row.restored)  # from a backup, whose original may have gone on
        self.only_edits = False
        self.context = engine.contexts[row.id].copy() if row.id in engine.contexts else contextvars.copy_context()
        self.context.run(SECRETS.set, engine.secrets)
        self._suspects: list[Task] = []
        self._awaits_isolation = False
        self._pausing = 0  # tasks and steps that wait to retry
        # Boxed, once it has been worked out. No run is ever queued on the thread that is made for a child.
        self._holds: list[Holds | None] = [None] if parent and row.thread == row.id else []
        self._has_sought_hold = False
        self._watch: Watch | None = None
        self._jobs: dict[Awaitable[None], asyncio.Task[None]] = {}
        self._under_way: set[int] = set()  # tasks that are admitted and not yet over
        self._routing: set[int] = set()  # activations with an async router at work
        self._ready: deque[Task] = deque()
        self._timers: dict[int, float] = {}
        self._taken: set[int] = set()  # mail that the run posted to itself, which reaches it in two ways
        self._slots = 0
        self._concluded = self._cut = False
        self._deadline: asyncio.TimerHandle | None = None
        self._halt, self._stop = asyncio.Event(), asyncio.Event()

    @property
    def halted(self) -> bool:
        """Whether new tasks may no longer start."""
        return self.stopping or self.progress.failure is not None

    def descends_from(self, run_id: str) -> bool:
        return self.row.id == run_id or (self.parent is not None and self.parent.descends_from(run_id))

    def record(self, record: Json) -> None:
        # Code that outlived its task, or the run, has no say any more.
        if not self._concluded:
            self.journal.append(record)
            fold(self.progress, record)
            if self._suspects and not self._awaits_isolation:
                self._clear_suspects()

    def observing(self, subject: Any, detail: Any = None) -> Observation:
        return self._watch.observing(subject, detail) if self._watch else UNOBSERVED

    def begin(self, mail: list[Mail]) -> None:
        if Observing.observer:
            self._watch = Observing.observer.watch(self, self.context)
        self.budget.limits = self.budget.limits if self.parent else Limits(**self.progress.limits)
        self._deliver(mail)
        tasks = list(self.progress.tasks.values())
        self._timers = {task.id: task.until for task in tasks if task.waiting and task.until is not None}
        at_work = self.progress.at_work()
        is_wary = any(task.result and task.crashes for task in at_work)
        if not self.progress.failure and (error := crash_limit(self.progress, self.engine.isolation.max_crashes)):
            self.fail(error)
        elif suspects := self.engine.isolation.suspects(at_work):
            self._suspects, self._awaits_isolation, is_wary = suspects, True, True
        if is_wary:
            self._spawn(self._begin_warily())
        self._admit([task for task in tasks if not task.waiting])
        self._wake_timers()
        if not is_wary:
            self._advance()
        self.pump()

    def finish(self, task: Task, record: Json) -> None:
        calls = task.calls
        self.record(record)
        for key, call in calls.items():
            # A step's question is still open if a late outcome outran it.
            if call.wakes and key.startswith("ctx.wait_for#"):
                self.journal.batch.spent.append(f"{task.id}/{key}")
            if (not call.result and not call.open) or (call.asked and call.tries):
                self.journal.batch.abandoned.append(f"{task.id}/{key}")

    def fail(self, error: BaseException, details: Json = None) -> None:
        self.cause = self.cause or error
        types = [name_of(cls) for cls in type(error).__mro__[:-2]]
        self.engine.secrets.notice(error)
        task = self.progress.tasks.get((details or {}).get("task", 0))
        words = self.engine.secrets.scrubbed({"error": summary(error), "traceback": traceback_of(error)}, task)
        self.record({"k": "fail", **(details or {}), **words, "types": types})
        self.journal.flush()
        self._halt.set()

    def spend(self, task: Task, usage: Usage, model: str | None, call: Json = None) -> None:
        self._meter.spent += usage
        self.budget.spent += usage
        self.record({"k": "spend", "task": task.id, "model": model, "usage": vars(usage), **(call or {})})

    def stop(self, trouble: BaseException | None = None, grace: float | None = None) -> None:
        """Start nothing more, give what is running some time to finish, and leave the run recoverable."""
        self.trouble = self.trouble or trouble
        self.stopping = True
        self._halt.set()
        self._stop.set()
        grace = self.engine.grace if grace is None else grace
        if not self._concluded and not self._cut and (self._deadline is None or not grace):
            if self._deadline:
                self._deadline.cancel()
            self._deadline = self.loop.call_later(grace, self._cut_short)
        for child in self.children:
            child.stop(grace=grace)
        for attempt in self.attempts.values():
            attempt.pulse()
        self.loop.call_soon(self.pump)

    def tick(self, *, look_for_mail: bool) -> None:
        """Called now and then. Looking for mail also finds out whether the run is still ours."""
        if self._concluded:
            return
        if look_for_mail:
            self.journal.batch.wants_mail = True
            self.journal.flush()
        self._wake_timers()
        if self._pausing:
            self.root._rest_if_idle()

    async def pause(self, until: float, *, for_task: bool = False) -> None:
        """Wait out the delay before a retry, or until there is no point in it."""
        event = self._halt if for_task else self._stop
        self._pausing += 1
        try:
            while not event.is_set() and self.engine.clock() < until and not self.engine.rehearsal:
                self.root._rest_if_idle()
                with suppress(TimeoutError):
                    await asyncio.wait_for(event.wait(), self.engine.nap(until))
        finally:
            self._pausing -= 1
        seat = self.engine.seats.get(self.row.root_id)
        while seat and not event.is_set() and (granted := seat.retake()):
            await asyncio.wait([granted], timeout=0.05)

    def _rest_if_idle(self) -> None:
        """A tree that only waits to retry needs no seat, and must not keep the other runs of its process still."""
        seat = self.engine.seats.get(self.row.id)
        if (seat or self.engine.isolation.root_id == self.row.id) and self._only_pauses():
            self._end_isolation()
            if seat:
                seat.leave()

    def _end_isolation(self) -> None:
        if self._suspects:
            self._clear_suspects(all_of_them=True)
        for child in self.children:
            child._end_isolation()

    def _only_pauses(self) -> bool:
        if self._routing or not 0 < len(self._under_way) <= self._pausing + len(self.children):
            return False
        driving = Counter(int((child.row.address or "").partition("/")[0]) for child in self.children)
        is_idle = all(self._task_pauses(task_id, driving[task_id]) for task_id in self._under_way)
        return is_idle and all(child._only_pauses() for child in self.children)

    def _task_pauses(self, task_id: int, children: int) -> bool:
        task, attempt, now = self.progress.tasks.get(task_id), self.attempts.get(task_id), self.engine.clock()
        if not task or not attempt:
            return bool(task and (task.until or 0) > now)
        if len(attempt.operations) > children:  # each of the others is a step at work
            return False
        retries = (call.until or 0 for call in task.calls.values() if call.error and not call.withdrawn)
        return bool(children) or any(until > now for until in retries)

    async def outlast(self, owner: str) -> None:
        """Wait for a thread that an earlier try left behind, in any process, and take in its late result."""
        while not self.stopping and await self.engine.threads.run(self.engine.backend.is_alive, owner):
            await asyncio.sleep(0.02)
        self.journal.batch.wants_mail = True
        with suppress(Exception):
            await self.journal.commit()

    # What the journal asks of its subject.

    def snapshot(self) -> Json:
        return capture(self.progress)

    def usage(self) -> str:
        return dumps(self._meter.now()).decode()

    def receive(self, mail: Sequence[Mail]) -> None:
        if not self._concluded:
            self._admit(self._deliver(mail))

    def take_own(self, mail: Mail) -> None:
        """Take mail that one of this run's calls has just posted, unless a commit has brought it back already."""
        if mail.id not in self._taken:
            self._taken.add(mail.id)
            self.record(as_record(self.row, mail))
            self.journal.batch.delivered.append(mail.id)

    def lose(self, error: BaseException) -> None:
        self.stop(error, grace=0)

    # Scheduling.

    def _deliver(self, mail: Sequence[Mail]) -> list[Task]:
        records = []
        for item in mail:
            # A request was read before its run began.
            if item.id not in self._taken and (item.kind != "request" or self.row.head):
                try:
                    records.append(as_record(self.row, item))
                except CorruptJournal as error:
                    self.stop(error)
                    break
            self._taken.update([item.id] if item.kind == "record" else ())
            self.journal.batch.delivered.append(item.id)
        for record in in_order_sent(records):
            receive_mail(self, record)
        if mail:
            self.journal.flush()
        tasks = (self.progress.tasks.get(record["task"]) for record in records)
        return [task for task in tasks if task and not task.waiting]

    def _wake_timers(self) -> None:
        if self._timers:
            now = self.engine.clock()
            due = [self.progress.tasks[task_id] for task_id, until in self._timers.items() if until <= now]
            for task in due:
                self.record({"k": "due", "task": task.id})
            self._admit(due)

    def _advance(self) -> None:
        """Route what has finished and activate what is ready, until neither is left."""
        progress = self.progress
        try:
            while not self.halted:
                finished = [a for a in progress.activations.values() if not a.unfinished and a.id not in self._routing]
                for activation in finished:
                    self._route(activation)
                if not (arrivals := next_arrivals(progress)):
                    break
                joined = self._join([arrival.view for arrival in arrivals])[1]
                sources = [arrival.source_id for arrival in arrivals]
                self._start(arrivals[0].node, len(task_arguments(arrivals)), {"from": sources, **joined})
        except (Exception, SystemExit) as error:
            self.fail(error)

    def _start(self, node: str, count: int, origin: dict[str, Json]) -> None:
        first, steps = self.progress.next_id, count or 1
        self.budget.check(steps)
        self.record({"k": "start", "id": first, "node": node, "tasks": count, **origin})
        self._meter.steps += steps
        self.budget.steps += steps
        self._admit(self.progress.activations[first].tasks)

    def _join(self, views: Sequence[View]) -> tuple[View, dict[str, Json]]:
        """The merged view, and what a record must hold so that loading it needs none of the user's code."""
        if len(views) == 1:
            return views[0], {}
        view, deltas = merge(views, strict=True)
        patch = self.plan.schema.rejoin(self.codec, view.values, deltas)
        return view.patched(patch), {"patch": patch} if patch else {}

    def _route(self, activation: Activation) -> None:
        view, joined = self._join(activation.results())
        chosen = [choice for task in activation.tasks for choice in task.goto or ()]
        routers = []
        if not activation.tasks or any(task.goto is None for task in activation.tasks):
            chosen = [*self.plan.always.get(activation.node, ()), *chosen]
            routers = self.plan.routers.get(activation.node, [])
        if routers:
            state = self.plan.schema.view(view.values)
            answers = [self.context.run(router.fn, state) for router in routers]
            if any(type(answer) is not str and inspect.isawaitable(answer) for answer in answers):
                self._routing.add(activation.id)
                self._spawn(self._route_later(activation, chosen, answers, joined))
                return
            chosen += self._choices(activation, answers)
        if len(chosen) == 1 and len(way := chosen[0]) < 3 and way[0] != END and self.progress.is_alone(activation):
            # With one way on and nothing beside it, the scheduler has no choice, and one record says both.
            self._start(way[0], 1, {"after": activation.id, "arg": way[1]} if way[1:] else {"after": activation.id})
        else:
            self.record({"k": "route", "id": activation.id, "to": _pooled(chosen), **joined})

    async def _route_later(self, activation: Activation, chosen: Json, answers: list[Any], joined: Json) -> None:
        try:
            answers = [await answer if inspect.isawaitable(answer) else answer for answer in answers]
            chosen += self._choices(activation, answers)
            self.record({"k": "route", "id": activation.id, "to": _pooled(chosen), **joined})
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if self._cut:
                raise
            self.fail(error)
        self._routing.remove(activation.id)
        self._advance()

    def _choices(self, activation: Activation, answers: list[Any]) -> list[Json]:
        chosen, who = [], f"The router after {activation.node!r}"
        for router, answer in zip(self.plan.routers[activation.node], answers, strict=True):
            chosen += choices(self.codec, answer, router.targets, who, router.aliases)
        return chosen

    def _admit(self, tasks: Sequence[Task]) -> None:
        """Queue tasks to start once everything that led to them is on disk."""
        if tasks := [task for task in dict.fromkeys(tasks) if task.id not in self._under_way]:
            for task in tasks:
                self._under_way.add(task.id)
                self._timers.pop(task.id, None)
            self.journal.then(partial(self._committed, tasks))

    def _committed(self, ready: Sequence[Task], _error: BaseException | None) -> None:
        self._ready += ready
        self.pump()

    def _free_slot(self, _error: BaseException | None) -> None:
        self._slots -= 1
        self.pump()

    def pump(self) -> None:
        if self._concluded:
            return
        may_start = not self._awaits_isolation and not self.engine.isolation.holds_back(self)
        while may_start and self._ready and self._slots < self.budget.limits.concurrency and not self.halted:
            try:
                self.budget.check()
            except LimitExceeded as error:
                self.fail(error)
                break
            self._slots += 1
            self._spawn(self._run(self._ready.popleft()))
        if not self._jobs and (self.halted or not self._under_way):
            self._wake_timers()
            if self.progress.failure and not (
                self._holds or self._has_sought_hold or self._cut or self.journal.failure
            ):
                self._has_sought_hold = True
                self._spawn(self._work_out_hold())
            elif self.halted or not self._under_way:
                self._conclude()
        elif self._pausing:
            self.root._rest_if_idle()

    async def _begin_warily(self) -> None:
        """Have the last death on disk before a router can cause the next.

        For a suspect, also keep the other runs of this process still, so that another death can be put down to this.
        """
        if self._awaits_isolation and await self.engine.isolation.enter(self, self.engine.grace):
            self.record({"k": "alone", "alone": True, "format": FORMAT})
        with suppress(Exception):
            await self.journal.commit()
        self._awaits_isolation = False
        self._advance()

    def _clear_suspects(self, *, all_of_them: bool = False) -> None:
        unrouted = self.progress.activations
        self._suspects = [t for t in self._suspects if t.crashes and t.activation.id in unrouted and not all_of_them]
        if not self._suspects:
            if self.progress.alone:
                self.record({"k": "alone", "alone": False, "format": FORMAT})
            self.journal.then(lambda _: self.engine.isolation.leave(self))

    async def _work_out_hold(self) -> None:
        await self.journal.commit()
        self._holds = [await self.engine.threads.run(what_holds, self.engine.backend, self.row, self.progress)]

    def _spawn(self, work: Awaitable[None]) -> None:
        self._jobs[work] = self.loop.create_task(self._job(work), context=self.context.copy())

    async def _job(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:  # a fault of the engine or the disk, and not of the node
            self.stop(error)
        finally:
            del self._jobs[work]
            self.pump()

    async def _run(self, task: Task) -> None:
        await run_task(self, task)
        self._under_way.remove(task.id)
        if task.waiting and task.until is not None:
            self._timers[task.id] = task.until
        # The slot is free only when the result is on disk, so that a crash loses no more than was running.
        self.journal.then(self._free_slot)
        if task.result and not task.activation.unfinished:
            self._advance()

    def _cut_short(self) -> None:
        self._cut = True
        for job in self._jobs.values():
            job.cancel()
        # Do not wait for ever on a node that ignores cancellation.
        self._deadline = self.loop.call_later(1, self._conclude)

    def _conclude(self) -> None:
        if self._concluded:
            return
        progress, record = self.progress, dict[str, Json](k="status")
        if not progress.failure and not progress.activations and not progress.arrivals:
            ended = in_merge_order(progress.shape, progress.ended.values())
            try:
                record |= {"from": [a.source_id for a in ended]} | self._join([a.view for a in ended])[1]
            except Exception as error:
                self.fail(error)
                if not self._cut:
                    self.pump()
                    return
        if self._watch:
            self._watch.conclude()
        if progress.failure and self._holds:
            release = Release("failed", error=progress.failure, holds=self._holds[0])
        elif progress.failure:  # its next owner finds the failure in the journal, and works out the hold
            release = Release("running")
        elif "from" in record:
            release = Release("completed")
        elif self.stopping and not self._only_waits():
            release = Release("running")
        else:
            release = Release("waiting", min(self._timers.values(), default=None))
        if release.status != "running":
            self.record(record | {"status": release.status})
        self._concluded = True
        self.journal.batch.release = release
        self.journal.then(lambda _: self.ended.set_result(None))
        if self._deadline:
            self._deadline.cancel()

    def _only_waits(self) -> bool:
        progress = self.progress
        return (
            all(task.waiting for task in progress.tasks.values())
            and all(activation.unfinished for activation in progress.activations.values())
            and not next_arrivals(progress)
        )


def _pooled(chosen: list[Json]) -> list[Json]:
    """For each node that was chosen: whether an edge leads there, and the arguments of its Sends."""
    pooled: dict[str, list[Any]] = {}
    for node, *argument in chosen or [[END]]:
        entry = pooled.setdefault(node, [node, False, []])
        if not argument:
            entry[1] = True
        elif len(argument) == 1:
            entry[2] += argument
    return list(pooled.values())
