"""Finds the run that keeps killing its process, without blaming those that die beside it.

Each death is counted for the tasks that were at work, or whose routers were. A task with two is a *suspect*: its tree
then executes alone, until the task makes progress or only waits to retry. Only a death while alone can fail it.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Protocol

from perdure_checkpoint.errors import PerdureError, StorageError
from perdure_checkpoint.journal import Committer, Journal
from perdure_checkpoint.storage import Backend, Batch, Mail, Release, RunRow

from ..current import CURRENT
from ..errors import CrashLimit
from ..progress import Progress, Task, records, task_at

_SUSPECT_AFTER = 2
_TRIES_TO_LET_GO = 5
_NO_CALL = "0/"  # the address of mail for a run as a whole


def crash_record(progress: Progress, tree: list[RunRow], now: float) -> records.Crashed:
    """A task's child runs count, since their progress is the task's too."""
    below: dict[str, int] = {}
    task_of: dict[str | None, str] = {}
    for run in tree[1:]:  # parents come first
        task = task_of[run.id] = task_of.get(run.parent_id) or str(task_at(run.address))
        below[task] = below.get(task, 0) + run.head
    paused = [task.id for task in progress.tasks.values() if not task.waiting and (task.until or 0) > now]
    below = {task: count for task, count in below.items() if int(task) in progress.tasks}
    return records.Crashed(below, paused, format=records.FORMAT)


def crash_limit(progress: Progress, most: int | None) -> CrashLimit | None:
    guilty = [task for task in progress.at_work() if most is not None and task.crashes >= most]
    if not guilty or not progress.died_alone:
        return None
    places = {f"{'the router after' if task.result else 'node'} {task.activation.node!r}" for task in guilty}
    where = " or ".join(sorted(places))
    return CrashLimit(
        f"The process died {guilty[0].crashes} times in {where}, the last time with no other run at work. It may "
        "run out of memory, or crash in a library. Mend that and resume the run, or raise Runtime(max_crashes=...)."
    )


class Isolable(Protocol):
    """A run that this process is executing."""

    row: RunRow
    context: Context
    stopping: bool
    progress: Progress
    journal: Journal

    @property
    def is_busy(self) -> bool: ...

    def dispatch(self) -> None: ...

    def record(self, record: records.Record) -> None: ...


class Isolation:
    """Lets one tree of a process execute alone. The others start no task meanwhile."""

    def __init__(self, max_crashes: int | None, executions: Callable[[], Iterable[Isolable]]) -> None:
        self.max_crashes, self._executions = max_crashes, executions
        self.root_id: str | None = None
        self._holders: set[Isolable] = set()

    def suspects(self, tasks: Iterable[Task]) -> list[Task]:
        if self.max_crashes is None:
            return []
        return [task for task in tasks if task.crashes >= min(_SUSPECT_AFTER, self.max_crashes)]

    def holds_back(self, execution: Isolable) -> bool:
        if self.root_id in (None, execution.row.root_id):
            return False
        caller = execution.context.get(CURRENT)  # a run that the suspect itself started, and may be waiting for
        return not (caller and caller.host.row.root_id == self.root_id)

    async def wait_for_turn(self, execution: Isolable) -> None:
        while self.holds_back(execution) and not execution.stopping:
            await asyncio.sleep(0.01)

    async def enter(self, execution: Isolable, grace: float) -> bool:
        """Wait for a turn, and then up to `grace` for the others' tasks to end. True if they have."""
        await self.wait_for_turn(execution)
        if execution.stopping:
            return False
        self.root_id = self.root_id or execution.row.root_id
        self._holders.add(execution)
        give_up = time.monotonic() + grace
        while (busy := self._others_are_busy()) and time.monotonic() < give_up and not execution.stopping:
            await asyncio.sleep(0.01)
        return not busy

    def is_held_by(self, execution: Isolable) -> bool:
        return execution in self._holders

    def leave(self, execution: Isolable) -> None:
        if execution in self._holders:
            self._holders.remove(execution)
            if not self._holders:
                self.root_id = None
                for other in self._executions():
                    asyncio.get_running_loop().call_soon(other.dispatch)

    def _others_are_busy(self) -> bool:
        return any(each.is_busy for each in self._executions() if self.holds_back(each))


class Suspects:
    """The tasks of one run that may be what kills the process. While it has any, it holds the isolation."""

    def __init__(self, run: Isolable, isolation: Isolation) -> None:
        self._run, self._isolation = run, isolation
        self.tasks: list[Task] = []
        self.await_isolation = False  # so no task of the run may start yet

    def find(self, at_work: Iterable[Task]) -> bool:
        self.tasks = self._isolation.suspects(at_work)
        self.await_isolation = bool(self.tasks)
        return self.await_isolation

    async def record_death(self, grace: float) -> None:
        """Have the last death on disk before a router can cause the next.

        For a suspect, also keep the other runs of this process still, so that another death can be put down to this.
        """
        if self.await_isolation and await self._isolation.enter(self._run, grace):
            self._run.record(records.Alone(True, format=records.FORMAT))
        with suppress(Exception):
            await self._run.journal.commit()
        self.await_isolation = False

    def clear_those_that_went_on(self) -> None:
        unrouted = self._run.progress.activations
        if not self.await_isolation:
            self._keep([task for task in self.tasks if task.crashes and task.activation.id in unrouted])

    def clear(self) -> None:
        if self.tasks:
            self._keep([])

    def _keep(self, tasks: list[Task]) -> None:
        self.tasks, run = tasks, self._run
        if not tasks:
            if run.progress.alone:
                run.record(records.Alone(False, format=records.FORMAT))
            run.journal.then(lambda failure: None if failure else self._isolation.leave(run))


async def let_go_while_alone(committer: Committer, backend: Backend, run_id: str, now: float) -> None:
    """After a lost commit the journal may say that the run is alone, and so blame it for another run's crash.

    This process cannot write to that journal any more. So it leaves mail, which `was_let_go` finds.
    """

    def let_go(owner: str) -> None:
        [outcome] = backend.append(owner, [Batch(run_id, 0, release=Release("running"))], now)
        if not isinstance(outcome, PerdureError):
            backend.post(run_id, _NO_CALL, "wake", b"null", now)

    for _ in range(_TRIES_TO_LET_GO):
        with suppress(StorageError):
            await committer.write(let_go, committer.owner)
            return


def was_let_go(mail: Iterable[Mail]) -> bool:
    return any(each.kind == "wake" and each.address == _NO_CALL for each in mail)
