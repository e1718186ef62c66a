"""When a run undoes, and what there is to undo. `calls.Undoing` says what the methods that calls use mean.

An undo is a task of the run, outside its graph. It takes back the effects of one task or of the whole run, with those
of their children, and all its records go into this run's journal.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING

from perdure_checkpoint.codec import Codec, to_payload
from perdure_checkpoint.system import shield

from ..definition import RecordedUndo, Undo, find_undo
from ..errors import RESUMABLE
from ..progress import WHOLE_RUN, Effect, Task, address_of, records
from .loading import descendants_of, effects_left, undone_by_now

if TYPE_CHECKING:
    from .execution import Execution

_FOR_EVER = 1e9


class Undoing:
    def __init__(self, run: "Execution") -> None:
        self._run, self._engine = run, run.process
        # The undos of steps that were defined inside a function, which no search may find.
        self._local: dict[str, Undo] = run.parent.undoing._local if run.parent else {}
        self._found: dict[tuple[str, RecordedUndo], Undo | None] = {}
        self._rows = {run.row.id: run.row}
        self._idle: dict[int, asyncio.Future[None]] = {}
        self._surveyed_at: dict[int, int] = {}  # by the task that is being undone, its position

    # For calls.

    def remember(self, identity: str, undo: Undo) -> None:
        if undo.is_local:
            self._local[identity] = undo

    def start(self, scope: int, key: str = "", *, afresh: bool = False) -> int:
        run = self._run
        run.record(records.Undo(task_id := run.progress.next_id, scope, key, afresh))
        run.admit(list(run.progress.undos.values())[-1:])
        return task_id

    async def until_idle(self, task_id: int) -> None:
        if task_id in self._run.progress.undos and not self._run.stopping:
            await shield(self._idle.setdefault(task_id, self._engine.loop.create_future()))

    async def survey(self, task: Task) -> list[Effect]:
        # Outside the attempt's context, or its sleeps would be recorded as the timers of a node.
        return await Context().run(self._engine.loop.create_task, self._survey(task))

    def has_gone_on(self, task: Task) -> bool:
        owner = self._run.progress.tasks.get(task.undoes)
        return bool(owner and owner.position != self._surveyed_at.get(owner.id))

    async def stop_background(self, task: Task, seen: Collection[str]) -> dict[str, bool]:
        run, engine = self._run, self._engine
        # Even those from before a `continue_as_new`, which must not go on after their starter has been undone.
        read = partial(descendants_of, engine.backend, run.row.id, 0, task.undoes, all_rounds=True)
        below = await engine.threads.run(read)
        request, found = to_payload(records.UndoRequest()), {}
        for row, progress in below:
            if not row.starter_id or row.status in ("completed", "cancelled") or row.id in seen:
                continue
            if not progress.undoing:
                goes_on = await engine.committer.write(engine.backend.request_undo, row.id, request, engine.clock())
            else:
                goes_on = row.status != "failed"
            found[row.id] = bool(goes_on)
        engine.check_mail(*(run_id for run_id, goes_on in found.items() if goes_on))
        return found

    def find(self, effect: Effect) -> tuple[Undo | None, Codec]:
        run, catalog, stored = self._run, self._engine.catalog, effect.call.undo
        row = self._rows[effect.run_id]
        plan = run.plan if row.id == run.row.id else catalog.find_for(row)
        if (wanted := (row.graph, RecordedUndo.of(stored))) not in self._found:
            self._found[wanted] = find_undo(plan.graph if plan else None, run.deps, wanted[1])
        return self._local.get(effect.identity) or self._found[wanted], catalog.codec(plan or run.plan)

    async def undone_by_source(self) -> tuple[str, str] | None:
        run: Execution | None = self._run
        while run:
            if shared := dict(run.progress.shared):
                owners = {owner for owner, _ in shared.values()}
                undone = await self._engine.threads.run(undone_by_now, self._engine.backend, owners)
                for identity, (owner, name) in shared.items():
                    if identity in undone:
                        return owner, name
            run = run.parent
        return None

    def finish(self, task: Task) -> None:
        run = self._run
        if task.caller:
            run.record_mail(records.Result(None, task=task.undoes, key=task.caller))
        run.record(records.UndoEnded(task.id))
        self._surveyed_at.pop(task.undoes, None)
        caller = run.progress.tasks.get(task.undoes)
        run.admit([each for each in (*run.progress.undos.values(), caller) if each and not each.waiting])

    # For the execution.

    def note_idle(self, task_id: int | None = None) -> None:
        """That task, or every one, has ended or will do no more for now."""
        for each in [each for each in self._idle if task_id in (None, each)]:
            self._idle.pop(each).set_result(None)

    def forget_local(self) -> None:
        if not self._run.parent:
            self._local.clear()

    @property
    def is_due(self) -> bool:
        """Whether the whole run is to be undone, once its forward work has stopped."""
        run, progress = self._run, self._run.progress
        has_failed = progress.failure is not None and RESUMABLE not in progress.failure_types
        return not progress.undoing and bool(run.mailbox.undo_request or (has_failed and run.plan.undoes_on_failure))

    def stop_forward_work(self) -> None:
        """Let no call begin. Steps that may be taking effect are waited for, so that their outcome is known."""
        run = self._run
        forward = [attempt for attempt in run.attempts.values() if not attempt.task.undoes]
        for attempt in forward:
            attempt.mark_suspended(None)
        for child in run.running_children:
            if not child.stopping:
                child.stop(grace=_FOR_EVER)
        if not _has_effect_under_way(run):
            run.cancel_tasks([attempt.task.id for attempt in forward])

    def begin(self) -> None:
        run = self._run
        for task in run.progress.tasks.values():
            for key, call in () if task.undoes else task.calls.items():
                if not call.result or call.question:
                    run.mailbox.close(address_of(task.id, key))
        run.record(records.Undoing("cancelled" if run.mailbox.undo_request else "failed"))
        run.mailbox.take_undo_request()
        self.start(WHOLE_RUN)

    async def _survey(self, task: Task) -> list[Effect]:
        run, outlasted = self._run, set[str | None]([None])
        while not run.stopping:
            await self._outlast_node(task.undoes)
            owner = run.progress.tasks.get(task.undoes)
            for key, call in owner.calls.items() if owner else ():
                if (call.child and not call.result) or (call.undo and call.question):
                    run.mailbox.close(address_of(task.undoes, key))
            run.mailbox.check()
            with suppress(Exception):  # the run is lost to this process, and is stopping
                await run.commit()
            read = self._engine.threads.run(
                descendants_of, self._engine.backend, run.row.id, run.progress.first_task, task.undoes
            )
            below = await read
            self._rows |= {row.id: row for row, _ in below}
            effects = effects_left(run.row.id, run.progress, below, task.undoes)
            self._surveyed_at[task.undoes] = owner.position if owner else 0
            # A step that timed out may still be running, and its result will come as mail.
            tokens = {effect.call.lingering for effect in effects if not effect.result} - outlasted
            for token in filter(None, tokens):
                await run.outlast(token)
            outlasted |= tokens
            if not tokens and not ((attempt := run.attempts.get(task.undoes)) and attempt.operations):
                return effects
        return []

    async def _outlast_node(self, task_id: int) -> None:
        """Wait for the steps and children that its other coroutines have under way, and any that follow at once."""
        while (attempt := self._run.attempts.get(task_id)) and attempt.operations:
            await asyncio.wait(attempt.operations)
            await asyncio.sleep(0.005)


def _has_effect_under_way(run: "Execution") -> bool:
    own = any(attempt.has_effect_under_way for attempt in run.attempts.values())
    return own or any(map(_has_effect_under_way, run.running_children))
