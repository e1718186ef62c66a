"""What a `Run` says of the steps and questions in its tree. These methods block."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from perdure_checkpoint.codec import Codec, Json
from perdure_checkpoint.journal import require_question
from perdure_checkpoint.storage import UNFINISHED, Backend, Sum, Tree

from ...runs import Answer, LateOutcome, StepInDoubt, answer_from, has_abandoned_steps
from .contents import require_unpruned
from .unsettled import abandoned_steps, has_stopped_short, late_outcomes, undone_steps, unknown_outcomes


class RunLookups(NamedTuple):
    """The properties of a `Run` that are read from the database only when they are asked for.

    The tree may be brief. A run that it leaves out has completed, and has neither abandoned nor undone a step.
    """

    reading: Callable[[], AbstractContextManager[Backend]]
    codec: Callable[[], Codec]
    clock: Callable[[], float]
    tree: Tree
    fetched_at: float
    was_unpruned: bool = False  # as far as is known

    def unknown_outcomes(self) -> list[StepInDoubt]:
        abandoned = [step for step in self._abandoned() if isinstance(step, StepInDoubt)]
        if not (stopped := has_stopped_short(self.tree)):
            return abandoned
        with self.reading() as backend:
            return abandoned + unknown_outcomes(backend, stopped)

    def answers(self) -> list[Answer]:
        with self.reading() as backend:
            tree = backend.tree(self.tree.runs[0].id) if Sum.left_out_of(self.tree).askers else self.tree
            rows = [row for run in tree.everyone for row in backend.closed_questions(run.id, self.clock())]
        if self.tree.runs[0].status in UNFINISHED:  # so it may have gone on since
            were_open = {question.id for question in self.tree.at(self.fetched_at).questions}
            rows = [row for row in rows if row.id not in were_open and row.created_at <= self.fetched_at]
        rows.sort(key=lambda row: row.created_at)
        return [answer_from(require_question(row), self.clock()) for row in rows]

    def waiting_for(self) -> list[str]:
        waiting = [run.id for run in self.tree.runs if run.status in UNFINISHED]
        with self.reading() as backend:
            return sorted({name for run_id in waiting for name in backend.awaited_signals(run_id, self.clock())})

    def late_outcomes(self) -> list[LateOutcome]:
        abandoned = [step for step in self._abandoned() if isinstance(step, LateOutcome)]
        if not (cancelled := [row for row in self.tree.everyone if row.status == "cancelled"]):
            return abandoned
        with self.reading() as backend:
            return [*abandoned, *late_outcomes(backend, cancelled, self.codec())]

    def _abandoned(self) -> list[StepInDoubt | LateOutcome]:
        own, rows = self.tree.runs[0], list(filter(has_abandoned_steps, self.tree.everyone))
        if self.was_unpruned and (rows or own.status == "cancelled"):  # an empty list would say that nothing was paid
            with self.reading() as backend:
                require_unpruned(backend, own)
        if not rows:
            return []
        with self.reading() as backend:
            return list(abandoned_steps(backend, rows, self.codec()))

    def undone(self) -> list[str]:
        with self.reading() as backend:
            return undone_steps(backend, self.tree.everyone)

    def held_by(self) -> str | None:
        with self.reading() as backend:
            last = backend.last_started(self.tree.runs[0].thread)
        return last.id if last and last.holds else None

    def context(self, stored: Json) -> Any:
        return self.codec().decode_plainly(stored)
