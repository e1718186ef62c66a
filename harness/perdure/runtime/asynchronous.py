"""The Runtime's operations. They are written once, here; `Runtime` only carries calls over from blocking code."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, get_args

from perdure_checkpoint.errors import InvalidInput, NotFound, ThreadBusy, did_you_mean
from perdure_checkpoint.journal import intact_questions
from perdure_checkpoint.storage import UNFINISHED, Labels, Overlap, RunRow, Status, Tree, checked_labels, encode_labels
from perdure_graph.definition import Graph
from perdure_graph.engine import RunInfo, fork_record, new_id, plan_of, seed_record, task_graph, wait_for_run
from perdure_graph.errors import Interrupted, check_name
from perdure_graph.progress import Event, last_event_at
from perdure_graph.runs import Limits, Question, QuestionKind, Result, Resume, Run, RunFailed, question_from

from ..store import AsyncStore, Embeddings, Namespace, packed_namespace, whole_number
from ..workers import (
    Schedule,
    Worker,
    checked_caps,
    find_key,
    new_schedule,
    recover_runs,
    require_same,
    schedule_from,
    store_schedule,
    to_the_end,
    with_request,
)
from . import answers, inbox, resuming, termination, time_travel, upkeep
from .arguments import (
    check_choice,
    check_hooks,
    check_id,
    check_page,
    check_text,
    checked_folder,
    checked_limits,
    checked_priority,
    not_before,
)
from .cancelling import cancel_and_undo, cancel_runs_ahead
from .detaching import check_wait, in_background, within
from .notices import Notice
from .steering import SteeringMessage
from .streams import EventStream
from .time_travel import Checkpoint
from .upkeep import Problem
from .workspace import Workspace

if TYPE_CHECKING:
    import networkx

    from ..agents import ModelCall
    from .history import AsyncHistory

S = TypeVar("S")
Output = TypeVar("Output")
OnBusy: TypeAlias = Literal["reject", "queue", "replace", "steer"]
OnBusyInQueue: TypeAlias = Literal["queue", "steer"]


class AsyncRuntime:
    """Runs graphs on the caller's event loop, and keeps them in the folder `workspace`.

    With `database`, a PostgreSQL URL, everything is kept there instead. Any number of machines may share it, and
    none needs a folder.
    `deps` is handed to nodes and never stored. `deps_for(run)` returns or yields one for each root run instead.
    `notify(notice)` is told at least once of each question, expiry and failure. `types` are classes that stored values
    may have beyond those that annotations mention.
    `grace` is how many seconds running work gets when the Runtime closes. A node that kills its
    process `max_crashes` times without making progress fails its run.
    """

    def __init__(
        self,
        workspace: str | os.PathLike[str] | None = None,
        graphs: Iterable[Graph[Any]] = (),
        *,
        database: str | None = None,
        deps: Any = None,
        deps_for: Callable[[RunInfo], Any] | None = None,
        notify: Callable[[Notice], object] | None = None,
        types: Iterable[Any] = (),
        embeddings: Embeddings | None = None,
        clock: Callable[[], float] = time.time,
        grace: float = 5.0,
        max_crashes: int | None = 5,
    ) -> None:
        workspace = checked_folder(workspace, graphs, database)
        whole_number("max_crashes", max_crashes, least=1)
        check_hooks(deps, deps_for, notify)
        self._open = Workspace(
            workspace, graphs, database, deps, deps_for, notify, types, embeddings, clock, grace, max_crashes
        )
        self._backend, self._catalog = self._open.backend, self._open.catalog

    async def __aenter__(self) -> Self:
        try:
            await self._check_graphs()
            if self._open.notify:
                await self._start_notifying()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Start nothing more, give running steps the grace period, and leave their runs for `recover`."""
        await self._open.stop()
        self._open.close()

    @property
    def workspace(self) -> Path:
        return self._open.path

    @property
    def store(self) -> AsyncStore:
        return self._open.store

    @property
    def history(self) -> "AsyncHistory":
        """Session history and the run ledger, with all that has been committed. A run's session id is its run id."""
        return self._open.async_history()

    async def run(
        self,
        graph: Graph[S, Output],
        input: Any,
        *,
        thread: str | None = None,
        limits: Limits | None = None,
        on_busy: OnBusy = "reject",
        labels: Mapping[str, str] | None = None,
        context: Any = None,
    ) -> Run[S, Output]:
        """Run until the run completes or waits. A failure raises `RunFailed`.

        `labels` say whom the thread is for, and never change. `context` is stored with this run. Children get both.
        With `on_busy="steer"`, an agent's unfinished run on this thread is given the input, and is what is returned.
        """
        return await _settled(self._start(new_id(), graph, input, thread, limits, on_busy, labels, context))

    def stream(
        self,
        graph: Graph[Any],
        input: Any,
        *,
        thread: str | None = None,
        limits: Limits | None = None,
        on_busy: OnBusy = "reject",
        labels: Mapping[str, str] | None = None,
        context: Any = None,
    ) -> AsyncIterator[Event]:
        """As `run`, yielding the events of the run and its children. The run goes on if the reader leaves."""
        run_id = new_id()
        start = partial(self._start, run_id, graph, input, thread, limits, on_busy, labels, context)
        return EventStream(self._stream(run_id, start))

    def events(self, run_id: str, *, after: int = 0, through_waits: bool = False) -> AsyncIterator[Event]:
        """Follow any process's run from an event's offset, until it ends or (unless `through_waits`) waits."""
        check_id("run", run_id)
        return EventStream(self._events(run_id, after, through_waits))

    async def submit(
        self,
        graph: Graph[S, Output],
        input: Any,
        *,
        thread: str | None = None,
        limits: Limits | None = None,
        key: str | None = None,
        labels: Mapping[str, str] | None = None,
        context: Any = None,
        at: datetime | timedelta | float | None = None,
        priority: int = 0,
        on_busy: OnBusyInQueue = "queue",
    ) -> Run[S, Output]:
        """Queue a run for `work`, `wait` or `recover`. Runs on one thread take turns. One `key` gives one run.

        It does not start before `at`. Among the runs that are due, workers take a higher `priority` first.
        With `on_busy="steer"`, an agent's unfinished run on this thread is given the input, and is what is returned.
        """
        check_choice("on_busy", on_busy, OnBusyInQueue)
        if on_busy == "steer" and at is not None:
            raise InvalidInput('on_busy="steer" delivers a message now, so it takes no `at`. Leave one of them out.')
        engine = self._open.engine
        plan, limits = await engine.register(graph), checked_limits(limits)
        stored_labels, stored_context = encode_labels(labels), self._catalog.stored_context(context)
        wake_at, priority = not_before(at, engine.clock()), checked_priority(priority)

        def row_for(run_id: str) -> RunRow:
            row = engine.row_for(plan, run_id, thread, "pending", stored_labels)
            return row._replace(wake_at=wake_at, priority=priority) if wake_at or priority else row

        while True:
            run_id, exists = (
                (new_id(), False) if key is None else await engine.threads.run(find_key, self._backend, key)
            )
            row = row_for(run_id) if key is None else with_request(row_for(run_id), input, context)
            steered = None
            if on_busy == "steer" and not exists:
                steered = await SteeringMessage(engine, plan, row, input, limits, stored_context).send()
            # The input is not checked again, since its own run may have changed the state that it has to fit.
            if not exists and not steered:
                queued = await engine.enqueue(
                    plan, row, input, limits, stored_context, passes_delayed=on_busy == "steer"
                )
                if key is None:
                    return self._catalog.listed(Tree([queued], []))
                steered = await engine.threads.run(self._backend.steered_with, run_id)
            try:
                tree = await engine.threads.run(self._backend.brief_tree, steered.run_id if steered else run_id)
            except NotFound:  # it was deleted meanwhile, which has freed the key
                continue
            if key is not None:
                stored = tree.runs[0]._replace(address=steered.request or row.address) if steered else tree.runs[0]
                require_same(key, stored, row)
            return self._catalog.listed(tree)

    async def schedule(
        self,
        name: str,
        graph: Graph[Any],
        input: Any,
        *,
        cron: str,
        tz: str = "UTC",
        overlap: Overlap = "skip",
        labels: Mapping[str, str] | None = None,
        context: Any = None,
    ) -> Schedule:
        """Have workers submit one run, on a new thread, for each tick of a cron line. Safe to repeat at every boot.

        Unless `overlap="allow"`, a tick is skipped while the last run is unfinished.
        """
        engine = self._open.engine
        plan = await engine.register(graph)
        request = await engine.request_for_new_threads(plan, input, self._catalog.stored_context(context))
        check_choice("overlap", overlap, Overlap)
        row = new_schedule(engine, name, plan, request, cron, tz, overlap, encode_labels(labels))
        return schedule_from(await store_schedule(engine, row), self._catalog.shared_codec())

    async def schedules(self) -> list[Schedule]:
        """In order of name."""
        rows = await self._open.engine.threads.run(self._backend.schedules)
        return [schedule_from(row, self._catalog.shared_codec()) for row in rows]

    async def unschedule(self, name: str) -> bool:
        """Remove a schedule, and say whether there was one. The runs that it has submitted go on."""
        check_name("A schedule's name", name)
        return await self._open.engine.committer.write(self._backend.delete_schedule, name)

    async def wait(self, run_id: str, timeout: float | None = None) -> Run[Any]:
        """Wait until a run ends or asks, or raise `TimeoutError`. A run that nobody is executing is executed here."""
        check_id("run", run_id)
        if not isinstance(timeout, int | float | None):
            raise InvalidInput(f"timeout is a number of seconds, or None for no limit, not {timeout!r:.60}.")
        try:
            async with asyncio.timeout(timeout) as timer:
                return await _settled(wait_for_run(self._open.engine, run_id), raising=False)
        except TimeoutError:
            if not timer.expired():
                raise
        run = await self.get(run_id)  # the time may have run out before the first look
        if run.status in UNFINISHED and not (run.status == "waiting" and run.questions):
            raise TimeoutError(f"Run {run_id} neither ended nor asked within {timeout} seconds. It goes on.")
        return run

    async def work(
        self, concurrency: int = 32, *, until_idle: bool = False, per: Mapping[str, int] | None = None
    ) -> None:
        """Fire schedules, and serve queued, due and orphaned runs of the registered graphs, until cancelled or closed.

        With `per={"tenant": 2}`, tenants take turns, and each has two root runs at most executing on all workers.
        """
        caps = checked_caps({} if per is None else per)
        if type(concurrency) is not int or not 1 <= concurrency < 2**63:
            raise InvalidInput(f"concurrency must be a whole number from 1 up, not {concurrency!r}.")
        await self._check_graphs()
        with self._open.recorder.keeping_up():
            await Worker(self._open.engine, concurrency, caps).work(until_idle)
        await termination.hold()

    async def recover(self, *, wait: float | None = None) -> list[Run[Any]]:
        """Continue every run that can go on and has no living owner, and return them. Call it at boot.

        With `wait` seconds, it returns those that have stopped by then, and the others go on in the Runtime.
        """
        check_wait(wait)
        await self._check_graphs()
        engine, recorder, runs = self._open.engine, self._open.recorder, list[Run[Any]]()

        async def recover() -> None:
            await engine.threads.run(recorder.release_claims)
            await recover_runs(engine, runs)
            await engine.threads.run(recorder.recover)

        await (recover() if wait is None else in_background(engine, wait, recover(), "Recovery"))
        await termination.hold()
        return sorted(runs, key=lambda run: run.created_at, reverse=True)

    async def confirm_restore(self, run_id: str | None = None) -> int:
        """In a restored backup, say that the original never went on, with any run or with this one. Counts the runs."""
        engine = self._open.engine
        root_id = None if run_id is None else (await engine.threads.run(self._catalog.root_of, run_id)).id
        count = await engine.committer.write(self._backend.confirm_restore, root_id)
        for execution in engine.ownership.executions():
            execution.restored &= root_id not in (None, execution.row.id)
        return count

    async def answer(
        self, question_id: str, value: Any, *, by: str | None = None, wait: float | None = None
    ) -> Run[Any]:
        """Store an answer, continue what it unblocks if the graph is registered, and return the root run."""
        check_id("question", question_id)
        check_wait(wait)
        return await _settled(answers.answer(self._open.engine, question_id, value, by, wait))

    async def signal(
        self,
        thread: str,
        name: str,
        value: Any = None,
        *,
        wait: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Run[Any] | None:
        """Deliver a value to one `wait_for`. Returns the root run that took it, or None if it is kept for later."""
        engine = self._open.engine
        check_name("A thread's name", thread)
        check_name("A signal's name", name)
        check_wait(wait)
        try:
            result = await answers.signal(engine, thread, name, value, encode_labels(labels), wait)
        finally:
            await termination.hold()
        return result and _run_of(result)

    async def resume(
        self, run_id: str, *, limits: Limits | None = None, update: Any = None, wait: float | None = None
    ) -> Run[Any]:
        """Continue a failed or orphaned run, with fresh retries. A child's id continues its root.

        `limits` changes those that it names. `update` is written to the state of the run whose id is given.
        """
        check_id("run", run_id)
        checked_limits(limits)
        check_wait(wait)
        return await _settled(resuming.resume_run(self._open.engine, run_id, Resume(limits, update), wait))

    async def cancel(self, run_id: str, *, undo: bool = False, wait: float | None = None) -> Run[Any]:
        """End a run and its children for good, whichever process has them. See the run's `unknown_outcomes`.

        With `undo`, its steps are taken back first: here if the graph is registered, and otherwise by a worker.
        """
        check_id("run", run_id)
        check_wait(wait)
        engine = self._open.engine
        if undo:
            await cancel_and_undo(engine, run_id, wait)
        else:
            await engine.cancel(await engine.threads.run(self._catalog.row, run_id))
        return await engine.threads.run(lambda: self._catalog.listed(self._backend.brief_tree(run_id)))

    async def get(self, run_id: str) -> Run[Any]:
        """A run as it now stands, or `NotFound`."""
        check_id("run", run_id)
        return await self._open.engine.fetch(run_id)

    async def runs(
        self,
        *,
        status: Status | None = None,
        thread: str | None = None,
        graph: str | None = None,
        labels: Mapping[str, str] | None = None,
        children: bool = True,
        before: str | None = None,
        limit: int | None = None,
    ) -> list[Run[Any]]:
        """Runs that have all of `labels`, newest first. For the next page, pass the last one's id as `before`."""
        labels = checked_labels({} if labels is None else labels)
        if status is not None and status not in get_args(Status):
            raise InvalidInput(f"There is no status {status!r}. {did_you_mean(status, get_args(Status))}")
        for what, name in (("A thread's name", thread), ("A graph's name", graph)):
            if name is not None:
                check_text(what, name)
        check_page("run", before, limit)

        def read() -> list[Run[Any]]:
            statuses = [status] if status else []
            while True:
                rows = self._backend.runs(
                    statuses=statuses,
                    thread=thread,
                    graph=graph,
                    labels=labels,
                    roots_only=not children,
                    before=before,
                    limit=limit,
                )
                found = list(map(self._catalog.listed, self._backend.brief_trees([row.id for row in rows])))
                if len(found) == len(rows) or len(rows) != limit:  # a short page would pass for the last
                    return found

        return await self._open.engine.threads.run(read)

    async def questions(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        graph: str | None = None,
        thread: str | None = None,
        kind: QuestionKind | None = None,
        text: str | None = None,
        before: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Question]:
        """Open questions, newest first. `graph` and `thread` are those of the run that asks, or of an ancestor.

        Each word of `text` must begin a word of the prompt, tool, arguments or thread. For the next page, pass the last
        one's id as `before`, and for the page before, the first one's as `after`.
        """
        for question_id in (before, after):
            check_page("question", question_id, limit)
        terms = await inbox.terms(engine := self._open.engine, labels, graph, thread, kind, text)
        read = partial(self._backend.questions, terms, now=engine.clock(), before=before, after=after, limit=limit)
        return [question_from(row) for row in intact_questions(await engine.threads.run(read))]

    async def count_questions(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        graph: str | None = None,
        thread: str | None = None,
        kind: QuestionKind | None = None,
        text: str | None = None,
    ) -> int:
        """How many open questions match, as for `questions`."""
        terms = await inbox.terms(engine := self._open.engine, labels, graph, thread, kind, text)
        return await engine.threads.run(self._backend.count_matching_questions, terms, engine.clock())

    async def question(self, question_id: str) -> Question:
        """An open question. One that is closed raises `AlreadyAnswered`."""
        check_id("question", question_id)
        row = await self._open.engine.threads.run(self._backend.question, question_id)
        return question_from(answers.open_question(row, question_id, self._open.clock()))

    async def checkpoints(self, thread: str) -> list[Checkpoint]:
        """A thread's past, oldest first."""
        check_text("A thread's name", thread)
        return await self._open.engine.threads.run(time_travel.checkpoints, self._backend, self._catalog, thread)

    async def to_networkx(self, run_id: str) -> "networkx.DiGraph[str]":
        """The tasks of a run and its children. An edge means "led to". This needs none of the graph's code.

        Each task has `run_id`, `node`, `status` and `seconds`, which leaves out the time of its child runs.
        """
        check_id("run", run_id)
        return await self._open.engine.threads.run(task_graph, self._backend, run_id, self._open.clock())

    async def model_calls(self, run_id: str) -> "list[ModelCall]":
        """Each model call of a run and its children, oldest first. This needs none of the agents' code."""
        from ..agents import read_model_calls  # here, so that a graph with no agent does not load them

        check_id("run", run_id)
        return await self._open.engine.threads.run(read_model_calls, self._backend, run_id)

    async def fork(
        self, checkpoint_id: str, update: Any = None, thread: str | None = None, *, wait: float | None = None
    ) -> Run[Any]:
        """Run on from a checkpoint on a new thread. Every effect after it happens anew."""
        check_id("checkpoint", checkpoint_id)
        check_wait(wait)
        engine = self._open.engine
        source, plan, progress = await engine.threads.run(
            time_travel.progress_at, self._backend, self._catalog, checkpoint_id
        )
        row = engine.row_for(plan, new_id(), thread, "running", source.labels)
        row = row._replace(stamp=self._catalog.keep_for_run(plan.graph))
        record = fork_record(plan, progress, update, checkpoint_id)
        return await _settled(within(engine, wait, row, engine.fork(plan, row, record)))

    async def seed(
        self, graph: Graph[S, Output], state: Any, *, thread: str, labels: Mapping[str, str] | None = None
    ) -> Run[S, Output]:
        """Start a new thread at this state, as a completed run in which no node ran. It is for data from elsewhere."""
        engine = self._open.engine
        plan = await engine.register(graph)
        row = engine.row_for(plan, new_id(), thread, "running", encode_labels(labels))
        row = row._replace(stamp=self._catalog.keep_for_run(graph))
        return await _settled(engine.fork(plan, row, seed_record(plan, self._catalog.codec(plan), state)))

    async def prune(
        self, *, older_than: float | timedelta | datetime | None = None, keep_last: int | None = None
    ) -> int:
        """Drop checkpoints that are older than this and not among a thread's last so many. Returns how many went."""
        engine = self._open.engine
        before = upkeep.cutoff(older_than, keep_last, engine.clock())
        await engine.threads.run(engine.catalog.keep_fetched_states)
        return await engine.threads.run(self._open.prune, before, keep_last or 1)

    async def delete_thread(self, thread: str) -> int:
        """Delete a thread that has no unfinished run, with its children and history. Returns how many runs went."""
        check_text("A thread's name", thread)
        engine = self._open.engine
        await engine.threads.run(engine.catalog.keep_fetched_states, thread)
        return await self._open.delete_thread(thread)

    async def erase(self, *, labels: Mapping[str, str], namespace: Namespace | None = None) -> int:
        """Cancel and delete all that has these labels, and the store's items under `namespace`. Counts the runs.

        Repeating it finishes one that was interrupted. Spending stays in the totals, with no labels.
        """
        if not (labels := checked_labels(labels)) or (namespace is not None and not packed_namespace(namespace)):
            raise InvalidInput("Empty labels or an empty namespace would erase everyone's data. Say whose to erase.")
        return await self._open.erase(labels, namespace)

    async def backup(self, destination: str | os.PathLike[str]) -> Path:
        """Copy the workspace, while it is in use, to a new folder that opens as a workspace."""
        return await self._open.engine.threads.run(self._open.backup, Path(destination))

    async def verify(self) -> list[Problem]:
        """Read everything that is stored, and report what is damaged."""
        return await self._open.engine.threads.run(self._open.verify)

    async def rebuild_history(self) -> int:
        """Repair history from the journals that remain, keeping all that can be read. Returns the number of runs."""
        return await self._open.engine.threads.run(self._open.recorder.rebuild)

    async def check(self, *, replay: bool = False) -> list[Problem]:
        """Report each unfinished run that the registered graphs could not continue or undo. Nothing is changed.

        With `replay`, each unfinished task also runs again as far as its records go, and no step is called.
        """
        return await upkeep.check(self._open.engine, replay=replay)

    async def _start(
        self,
        run_id: str,
        graph: Graph[Any],
        given: Any,
        thread: str | None,
        limits: Limits | None,
        on_busy: OnBusy,
        labels: Labels | None,
        context: Any,
        follow: Callable[[str, int], None] = lambda run_id, after: None,
    ) -> Result:
        """`follow` is told when the input goes to another run, with the offset from which its events matter."""
        check_choice("on_busy", on_busy, OnBusy)
        engine = self._open.engine
        plan, limits = await engine.register(graph), checked_limits(limits)
        for member in (graph, *plan.descendants):
            member._preflight(limits)
        row, context = (
            engine.row_for(plan, run_id, thread, "running", encode_labels(labels)),
            self._catalog.stored_context(context),
        )
        message = SteeringMessage(engine, plan, row, given, limits, context) if on_busy == "steer" else None
        row = row._replace(stamp=self._catalog.keep_for_run(graph))
        try:
            if not (message and await message.run_to_resume()):
                return await to_the_end(engine, await engine.start(plan, row, given, limits, context))
        except ThreadBusy:
            if on_busy == "reject":
                raise
        if message and (result := await message.outcome(lambda to: follow(to.run_id, last_event_at(to.offset)))):
            self._catalog.run_ended(row.stamp)
            return result
        follow(run_id, 0)
        # Joining the queue checks the input, so a bad one cancels nothing.
        with engine.awaited_here(run_id):
            row = row._replace(status="pending")
            await engine.enqueue(plan, row, given, limits, context, passes_delayed=on_busy == "steer")
            if on_busy == "replace":
                await cancel_runs_ahead(engine, plan, row)
            return await wait_for_run(engine, run_id, in_queue=True)

    async def _start_notifying(self) -> None:
        _ = self._open.engine  # with which it starts

    async def _check_graphs(self) -> None:
        for graph in self._catalog.chosen().values():
            await self._open.engine.check(plan_of(graph))

    async def _stream(self, run_id: str, start: Callable[..., Awaitable[Result]]) -> AsyncGenerator[list[Event]]:
        engine, followed = self._open.engine, deque([(run_id, 0)])

        def follow(other_id: str, after: int) -> None:
            if other_id != followed[-1][0]:
                followed.append((other_id, after))

        def is_over() -> bool:
            return running.done() or len(followed) > 1

        running = engine.spawn(_settled(start(follow)))
        while followed:
            async with aclosing(self._open.streams.follow(engine, *followed[0], is_over)) as batches:
                async for batch in batches:
                    yield batch
            followed.popleft()
        running.result()

    async def _events(self, run_id: str, after: int, through_waits: bool) -> AsyncGenerator[list[Event]]:
        engine = self._open.engine

        def is_over() -> bool:
            row = self._catalog.row(run_id)
            stuck = row.status == "waiting" and not through_waits and not engine.is_due(row)
            return engine.closing or stuck or row.status not in UNFINISHED

        async with aclosing(self._open.streams.follow(engine, run_id, after, is_over)) as batches:
            async for batch in batches:
                yield batch


async def _settled(work: Awaitable[Result], *, raising: bool = True) -> Run[Any]:
    try:
        result = await work
    finally:
        await termination.hold()
    return _run_of(result, raising=raising)


def _run_of(result: Result, *, raising: bool = True) -> Run[Any]:
    run, cause, stopped = result
    if stopped:
        raise Interrupted(f"The Runtime closed while run {run.id} was executing. recover() will continue it.")
    if raising and run.status == "failed" and cause:
        raise RunFailed(run) from cause
    return run
