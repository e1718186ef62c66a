"""Replays a task with the code that executes it, on a `Host` that stores nothing and lets nothing new begin."""

import asyncio
import contextvars
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from perdure_checkpoint.errors import StorageError
from perdure_checkpoint.storage import RunRow

from ..calls import UNOBSERVED, Attempt, Host, Observation, run_task
from ..definition import Graph, Plan
from ..engine import Children, Deps, Engine, plan_of
from ..errors import Interrupted, Suspended, summary
from ..progress import Progress, Task, fold, records
from ..runs import Budget, Limits, Result, Usage

SECONDS_FOR_A_TASK = 10.0


def _do_nothing(*_: Any, **__: Any) -> Any:
    return None


async def _wait_for_nothing(*_: Any, **__: Any) -> None:
    return None


class _Process:
    """The engine, but a thread that is given up on leaves no token behind."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def abandon(self, *_: Any) -> str:
        return ""


class _Mailbox:
    check = close = consume_signals = take_posted = post_late = _do_nothing

    def post(self, *_: Any) -> Any:
        raise StorageError("A check stores nothing.")


class _Undoing:
    async def undone_by_source(self) -> None: ...

    remember = start = _do_nothing
    until_idle = _wait_for_nothing


class _StoredChildren(Children):
    """Reads children as they stand. Each unfinished one is replayed by itself."""

    async def drive(
        self, address: str, run_id: str, graph: Graph[Any], given: Any, thread: str | None, *, resume: bool
    ) -> Result:
        engine, plan = self._engine, plan_of(graph)
        if resume or not (row := await self.row(run_id)):
            raise Interrupted("A check starts no child.")
        read = engine.catalog.result if row.status == "completed" else engine.catalog.get
        return Result(await engine.threads.run(read, run_id, plan))


class Rehearsal:
    """The `Host` of one task. Records change only the progress in memory, and the run is never ours to act on."""

    is_rehearsal, depth = True, 1
    is_restored = is_held_back = has_loop_to_itself = False
    next_order = recount_steps = flush = if_next_commit_fails = emit_live = _do_nothing
    pause = outlast = wait_for_turn = _wait_for_nothing

    def __init__(
        self, engine: Engine, row: RunRow, plan: Plan, progress: Progress, deps: Deps, given_context: Any
    ) -> None:
        self.row, self.plan, self.progress, self.codec = row, plan, progress, progress.codec
        self.deps, self.secrets, self.given_context = deps.value, deps.secrets, given_context
        self.process, self.mailbox, self.undoing = _Process(engine), _Mailbox(), _Undoing()
        self.children = _StoredChildren(engine, cast(Any, self))
        self.budget = Budget(Usage(), Limits(**progress.limits))
        self.attempts: dict[int, Attempt] = {}
        self.stopping = False
        self._has_begun = False
        self._error: BaseException | None = None

    async def replay(self, task: Task, context: contextvars.Context) -> str | None:
        """What is wrong, if anything."""
        subject = f"Node {task.activation.node!r} of run {self.row.id}"
        job = asyncio.get_running_loop().create_task(self._run(task), context=context)
        try:
            await asyncio.wait([job], timeout=SECONDS_FOR_A_TASK)
            is_late = not job.done()
        finally:
            self.stopping = True
            job.cancel()
        if is_late:
            await asyncio.wait([job], timeout=1)
        else:
            job.result()
        if self._error:
            self.secrets.notice(self._error)
            return f"{subject} does not replay. {self.secrets.scrubbed(summary(self._error), task)}"
        if is_late:
            return (
                f"{subject} did not replay within {SECONDS_FOR_A_TASK:g} seconds, so it was not checked. Put the slow "
                "work that it does in a step."
            )
        return None

    async def _run(self, task: Task) -> None:
        with suppress(Suspended):
            await run_task(cast(Host, self), task)

    @property
    def halted(self) -> bool:
        """A task gets one try."""
        return self._has_begun

    def observing(self, subject: Any, detail: Any = None) -> Observation:
        self._has_begun = True
        return UNOBSERVED

    def record(self, record: records.Record) -> None:
        # A finished task's calls of the store would be live, and a failure would stop the other tasks' replays.
        if not isinstance(record, records.Done | records.Fail):
            fold(self.progress, record)

    record_mail = record

    async def commit(self) -> None:
        await asyncio.sleep(0)

    def fail(self, error: BaseException, task: Task | None = None, fatal: Sequence[str] = ()) -> None:
        self._error = self._error or error

    def stop(self, trouble: BaseException | None = None, grace: float | None = None) -> None:
        self.stopping, self._error = True, self._error or trouble

    def is_surely_ours(self) -> bool:
        return False

    async def confirm_ownership(self) -> bool:
        return False
