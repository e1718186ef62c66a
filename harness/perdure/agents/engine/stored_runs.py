"""Other runs, as a node reads them from their journals."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.storage import RunRow
from perdure_graph.engine import Engine, as_record, load, merged_values
from perdure_graph.progress import (
    APPROVE,
    Progress,
    Task,
    call_id,
    is_denial,
    is_step_or_child,
    name_in,
)

from ...context import Context

T = TypeVar("T")


class StoredCall(NamedTuple):
    """A recorded call of a task. `read_result` is None if it has no result, and `child` is the id of a child run."""

    name: str
    read_result: Callable[[], Any] | None
    child: str | None
    is_effect_in_doubt: bool
    is_in_doubt_or_unfinished_under_key: bool
    is_step: bool
    has_failed_task: bool
    identity: str
    is_effect: bool


class StoredTask:
    """A task that a stored run did not finish. Its values are decoded without the user's classes."""

    def __init__(self, run_id: str, task: Task, codec: Codec) -> None:
        self._run_id, self._task, self._decode = run_id, task, codec.decode_plainly
        self.node, self.is_detached = task.activation.node, task.detached

    def argument(self) -> Any:
        return self._decode(self._task.arg[0]) if self._task.arg else None

    def calls(self) -> Iterator[StoredCall]:
        for key, call in self._task.calls.items():
            yield StoredCall(
                name_in(key),
                partial(self._decode, call.result[0]) if call.result else None,
                call.child,
                call.is_in_doubt and is_step_or_child(key),
                call.is_in_doubt or bool(call.keyed and not call.error),
                not key.startswith("ctx."),
                call.fatal,
                call.identity or call_id(self._run_id, self._task.id, key),
                call.is_effect or call.keyed,
            )

    def approval(self) -> Literal["open", "denied", "approved"] | None:
        """What became of the approval that it asked for, if it asked for one."""
        for key, call in reversed(self._task.calls.items()):
            if name_in(key) == APPROVE:
                return "denied" if is_denial(key, call) else "approved" if call.result or call.answer else "open"
        return None

    def edited_arguments(self) -> Any:
        """The arguments that a person put in an approval, or None."""
        for key, call in self._task.calls.items():
            if name_in(key) == APPROVE and call.result and (arguments := call.result[0].get("arguments")):
                return self._decode(arguments)
        return None


class StoredRun:
    def __init__(self, row: RunRow, progress: Progress, codec: Codec) -> None:
        self._progress, self._codec = progress, codec
        self.graph, self.is_agent = row.graph, progress.shape.kind == "agent"
        self.is_restored = bool(row.restored)  # from a backup, so its original may have gone further
        self.tasks = [StoredTask(row.id, task, codec) for task in progress.tasks.values() if not task.undoes]
        # The keys of the steps of its tree that it has undone, or has found to have taken no effect.
        self.taken_back = {key for key, (_, name) in progress.undone.items() if name}
        self.taken_back |= {key for key, result in progress.settled.items() if not result}

    def fields(self, *names: str) -> list[Any]:
        """The values of these fields of the state, with the updates of the tasks that finished."""
        values = merged_values(self._progress, None)
        return [self._codec.thaw(values[name]) for name in names]


class StoredRuns:
    """Reads other runs from inside a node. Its methods block, so they are called through `in_thread`."""

    def __init__(self, ctx: Context, *classes: type) -> None:
        engine = cast(Engine, ctx._attempt.process)
        self._backend, self._threads, self._codec = engine.backend, engine.threads, Codec(classes)

    async def in_thread(self, read: Callable[..., T], *args: Any) -> T:
        return await self._threads.run(read, *args)

    def trees(self, run_ids: list[str]) -> tuple[list[StoredRun], bool]:
        """These runs and their descendants, oldest first, and whether the records of any are gone."""
        found = self._backend.runs_by_id(run_ids)
        rows = [row for run_id in found for row in self._backend.tree(run_id).everyone]
        runs = [self._load(row) for row in sorted(rows, key=lambda row: row.created_at) if row.head]
        return [run for run in runs if run], len(found) < len(run_ids) or not all(runs)

    def exists(self, run_id: str) -> bool:
        return self._backend.run(run_id) is not None

    def output_of(self, row: RunRow) -> Any:
        """The answer of an agent's run that has completed."""
        return run.fields("output")[0] if (run := self._load(row)) else None

    def stopped_before(self, thread: str, run_id: str) -> Iterator[StoredRun]:
        """The thread's earlier runs, latest first, back to one that completed or whose records are gone."""
        while rows := self._backend.runs(thread=thread, before=run_id, limit=1):
            row, run_id = rows[0], rows[0].id
            if not row.head:
                continue
            if row.status == "completed" or not (run := self._load(row)):
                return
            yield run

    def _load(self, row: RunRow) -> StoredRun | None:
        if not (loaded := load(self._backend, row.id, self._codec)):
            return None
        for mail in self._backend.mail(row.id):  # outcomes that came after a cancel are only in the mail
            loaded.progress.apply(as_record(row, mail))
        return StoredRun(row, loaded.progress, self._codec)
