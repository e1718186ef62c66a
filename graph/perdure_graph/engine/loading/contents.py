"""What a caller sees of a run beyond its row: its state, output, limits, context and failure."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from perdure_checkpoint.codec import Codec, Json, Misfit, find_unknown
from perdure_checkpoint.errors import CorruptJournal, NotFound, PerdureError
from perdure_checkpoint.journal import Reading, require_row
from perdure_checkpoint.storage import Backend, RunRow

from ...cached import cached_property
from ...definition import Plan
from ...progress import Progress, merge
from ...runs import Limits
from ...state import Values
from .journals import load, read_request
from .outlines import ends_soundly, outline_with_output

_SHORT, _LIGHT = 100, 32 * 1024  # records and bytes, which load in about a millisecond


def merged_values(progress: Progress, plan: Plan | None) -> Values:
    """Every branch's committed updates together, as well as they go together."""
    view, deltas = merge(progress.branches())
    if deltas and plan and plan.shape.fields == progress.shape.fields:
        with suppress(Exception):  # a reducer that raises has failed the run, whose state must still be shown
            return view.patched(plan.schema.rejoin(progress.codec, view.values, deltas, check=False)).values
    return view.values


class StateAt:
    """Values from a journal, thawed on demand into the state's class if the code for it is here and fits."""

    def __init__(
        self,
        values: Values | None,
        codec: Codec,
        plan: Plan | None,
        output: str | None = None,
        limits: Limits | None = None,
        failure_types: Sequence[str] = (),
        traceback: str | None = None,
        context: Json = None,
        undoing: bool = False,
    ) -> None:
        self._values, self._codec, self._plan, self._output = values, codec, plan, output
        self.undoing = undoing
        self.limits, self.failure_types, self.traceback, self.context = limits, failure_types, traceback, context

    @property
    def is_stored(self) -> bool:
        return self._values is not None

    def state(self) -> Any:
        if self._values is None:
            return None
        before = self._codec.unknowns
        values = {name: self._codec.thaw(value) for name, value in self._values.items()}
        if self._plan and (self._codec.unknowns == before or not find_unknown(self._values)):
            with suppress(Misfit):
                return self._plan.schema.instance(values)
        return values

    def output(self) -> Any:
        return self._codec.thaw(self._values.get(self._output)) if self._values and self._output else None


def state_of(progress: Progress, plan: Plan | None) -> StateAt:
    return _with_values(merged_values(progress, plan), progress, plan)


def _with_values(values: Values | None, progress: Progress, plan: Plan | None) -> StateAt:
    limits = Limits(**progress.limits)
    about = limits, progress.failure_types, progress.traceback, progress.context, bool(progress.undoing)
    return StateAt(values, progress.codec, plan, progress.shape.output, *about)


class StoredContents:
    """The contents of a run as they were when its row was read. Each is read when it is first asked for.

    Only the state needs the whole thread. The rest comes from the run's own records wherever those are enough.
    """

    def __init__(
        self, reading: Callable[[], AbstractContextManager[Backend]], row: RunRow, codec: Codec, plan: Plan | None
    ) -> None:
        self._reading, self._row, self._codec, self._plan = reading, row, codec, plan
        self.was_unpruned = False  # as far as `check` saw

    def check(self, *, with_state: bool) -> None:
        """Raise if the run's last records are damaged, or contradict its row. Also read now what is cheap to read."""
        row = self._row
        with self._reading() as backend:
            loads = with_state or not row.head or (row.head <= _SHORT and backend.journal_bytes(row) <= _LIGHT)
            loads = loads or not ends_soundly(backend, row)
        self.was_unpruned = not loads or self._whole.is_stored
        if (
            not loads and row.status == "failed"
        ):  # the engine asks how it failed, and must not block its loop to find out
            _ = self._facts

    def keep_from_loss(self, thread: str | None) -> None:
        """Read it all now, since that thread is about to go with its children, or with None, any to be pruned."""
        row = self._row
        if thread in (None, row.thread) or row.parent_id or row.starter_id:
            with suppress(PerdureError):  # which reading the state raises again
                _ = self._whole

    def state(self) -> Any:
        return self._whole.state()

    def output(self) -> Any:
        own, has_output = self._own
        return (own if own and has_output else self._whole).output()

    @property
    def limits(self) -> Limits | None:
        return self._facts.limits

    @property
    def context(self) -> Json:
        return self._facts.context

    @property
    def undoing(self) -> bool:
        return self._facts.undoing

    @property
    def failure_types(self) -> Sequence[str]:
        return self._facts.failure_types

    @property
    def traceback(self) -> str | None:
        return self._facts.traceback

    @property
    def _facts(self) -> StateAt:
        return self._own[0] or self._whole

    @cached_property
    def _own(self) -> tuple[StateAt | None, bool]:
        """What the run's own records say, and whether that includes its output."""
        row = self._row
        if "_whole" in vars(self) or not row.head or row.thread == row.id:
            return None, False
        with self._reading() as backend:
            found = outline_with_output(backend, row, self._codec, self._plan.shape if self._plan else None)
        if not found:
            return None, False
        progress, has_output = found
        values = progress.final.values if has_output else None
        return _with_values(values, progress, None), has_output or not progress.shape.output

    @cached_property
    def _whole(self) -> StateAt:
        row = self._row
        with self._reading() as backend:
            if not row.head:
                return StateAt(None, self._codec, None, context=_queued_context(backend, row.id))
            loaded = load(backend, row.id, self._codec, require_row(row).head)
        if not loaded and self.was_unpruned:
            raise _pruned_since(row)
        return state_of(loaded.progress, self._plan) if loaded else StateAt(None, self._codec, None)


def require_unpruned(backend: Backend, row: RunRow) -> None:
    if row.head and not backend.last_records(row, 1, longest=0) and Reading(backend, row.id).pruned:
        raise _pruned_since(row)


def _pruned_since(row: RunRow) -> NotFound:
    return NotFound(
        f"Run {row.id} was pruned after it was fetched, and before this part of it was read. Read what you need as "
        "soon as you get a run, or have prune keep more."
    )


def _queued_context(backend: Backend, run_id: str) -> Json:
    """The run may have started or been deleted since it was listed."""
    mail, row = backend.mail(run_id), backend.run(run_id)
    with suppress(CorruptJournal):  # which is for its start and for `verify` to report
        if row and mail and mail[0].kind == "request":
            return read_request(row, mail).context
        if row and row.head and (loaded := load(backend, run_id, Codec())):
            return loaded.progress.context
    return None
