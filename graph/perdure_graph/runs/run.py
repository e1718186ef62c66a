"""A run as its callers see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, cast

from typing_extensions import TypeVar

from perdure_checkpoint.codec import Json, name_of
from perdure_checkpoint.errors import PerdureError
from perdure_checkpoint.journal import intact_questions
from perdure_checkpoint.storage import Holds, Status, Sum, Tree, decode_labels

from ..cached import cached_property
from ..errors import RESUMABLE, CrashLimit, LimitExceeded, ReplayMismatch
from .limits import Limits, total_usage
from .questions import Answer, question_from

S = TypeVar("S", covariant=True)
Output = TypeVar("Output", covariant=True, default=Any)


@dataclass(frozen=True)
class StepInDoubt:
    """An item of `Run.unknown_outcomes`: a step that started and has no outcome. `key` is its idempotency key."""

    run_id: str
    step: str
    key: str
    operation_id: str | None


@dataclass(frozen=True)
class LateOutcome:
    """An item of `Run.late_outcomes`: a step that ended after it was given up, with its `value` or `error`."""

    run_id: str
    step: str
    key: str
    value: Any = None
    error: str | None = None


class Aftermath(Protocol):
    """What has to be looked up about a run that stopped short, or has not begun."""

    def unknown_outcomes(self) -> list[StepInDoubt]: ...

    def late_outcomes(self) -> list[LateOutcome]: ...

    def undone(self) -> list[str]: ...

    def held_by(self) -> str | None: ...

    def answers(self) -> list[Answer]: ...

    def waiting_for(self) -> list[str]: ...

    def context(self, stored: Json) -> Any: ...


class Contents(Protocol):
    def state(self) -> Any: ...

    def output(self) -> Any: ...

    @property
    def limits(self) -> Limits | None: ...

    @property
    def context(self) -> Json: ...

    @property
    def undoing(self) -> bool: ...

    @property
    def failure_types(self) -> Sequence[str]: ...

    @property
    def traceback(self) -> str | None: ...


class Run(Generic[S, Output]):
    """One input to a thread, as it stood when it was fetched. `questions` and `usage` cover its children too,
    though a background child's questions are there only while the run waits for that child.

    `holds` says why a failed run keeps its thread: for an `unknown_outcome`, or because of the `effects` that it has
    taken. `state` and the other properties are worked out when first read.
    """

    def __init__(self, tree: Tree, contents: Callable[[], Contents], aftermath: Aftermath) -> None:
        row = tree.runs[0]
        self.id = row.id
        self.thread = row.thread
        self.graph = row.graph
        self.parent_id = row.parent_id or row.starter_id
        self.labels = decode_labels(row.labels)
        self.priority = row.priority
        self.status: Status = row.status
        self.questions = [question_from(question) for question in intact_questions(reversed(tree.questions))]
        self.usage = total_usage([member.usage for member in tree.everyone], Sum.left_out_of(tree))
        self.error = row.error
        self.holds: Holds | None = row.holds
        self.created_at = datetime.fromtimestamp(row.created_at, UTC)
        self.updated_at = datetime.fromtimestamp(row.updated_at, UTC)
        self.wake_at = None if row.wake_at is None else datetime.fromtimestamp(row.wake_at, UTC)
        self._wake = row.wake_at
        self._load = contents
        self._aftermath = aftermath

    def __eq__(self, other: object) -> bool:
        """The same run at the same point."""
        return isinstance(other, Run) and self._point() == other._point()

    def __hash__(self) -> int:
        return hash(self.id)

    def _point(self) -> tuple[object, ...]:
        return self.id, self.status, self.updated_at, self.questions

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.graph!r} on thread {self.thread!r}: {self.status}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the database behind, so it has everything worked out."""
        self._read_outcomes()
        _ = self.limits, self.context, self.held_by, self.answers, self.waiting_for
        state = _picklable(self.state)
        kept = {name: value for name, value in vars(self).items() if name not in ("_load", "_aftermath", "_contents")}
        return kept | {"state": state}

    def _read_outcomes(self) -> None:
        _ = self.unknown_outcomes, self.late_outcomes, self.undone, self.output, self.traceback

    if not TYPE_CHECKING:
        __iter__ = None

        def __getitem__(self, key: object) -> Any:
            raise TypeError("A Run is not its state. Read run.state, run.output or run.questions.")

    @cached_property
    def state(self) -> S:
        """The state with every committed update. A plain dict if the graph is not registered or no longer fits."""
        state: S = self._contents.state()
        return state

    @cached_property
    def output(self) -> Output:
        """Once completed, a workflow's result, an agent's answer or a graph's `output` field.

        It is None until then, and once the run has been pruned.
        """
        return cast(Output, self._contents.output() if self.status == "completed" else None)

    @cached_property
    def limits(self) -> Limits | None:
        """As given to `run` or the last `resume`. None until the run starts, and once it has been pruned."""
        return self._contents.limits

    @cached_property
    def context(self) -> Any:
        """As given to its root run. None once it has been pruned, or if it ended before it started."""
        return self._aftermath.context(self._contents.context)

    @cached_property
    def unknown_outcomes(self) -> list[StepInDoubt]:
        """The steps here and in child runs that may have taken effect: they were cut short, or failed the run.

        A completed run has those that a node stopped waiting for, if their outcomes never came.
        """
        return self._aftermath.unknown_outcomes()

    @cached_property
    def late_outcomes(self) -> list[LateOutcome]:
        """The steps here and in child runs that ended after `cancel`, or after their node stopped waiting for them."""
        return self._aftermath.late_outcomes()

    @cached_property
    def undone(self) -> list[str]:
        """The names of the steps here and in child runs that were undone, in the order in which they were."""
        return self._aftermath.undone()

    @cached_property
    def held_by(self) -> str | None:
        """For a queued run, the id of the failed run that it waits behind until that is resumed or cancelled."""
        return self._aftermath.held_by() if self.status == "pending" else None

    @cached_property
    def answers(self) -> list[Answer]:
        """The questions here and in child runs that are closed, in the order in which they were asked."""
        return self._aftermath.answers()

    @cached_property
    def waiting_for(self) -> list[str]:
        """The names of the signals that it or its children wait for, in alphabetical order."""
        return self._aftermath.waiting_for() if self.status in ("running", "waiting") else []

    @cached_property
    def traceback(self) -> str | None:
        """Of its failure, without Perdure's own frames and without local values."""
        return self._contents.traceback if self.error else None

    @property
    def _was_undone(self) -> bool:
        return self.status in ("failed", "cancelled") and self._contents.undoing

    def _failed_with(self, *classes: type[Exception]) -> bool:
        """Whether it failed with an exception of one of these classes, in whichever process."""
        return self.status == "failed" and any(name_of(cls) in self._contents.failure_types for cls in classes)

    @cached_property
    def _contents(self) -> Contents:
        return self._load()


def _picklable(state: Any) -> Any:
    """A workflow's state is of a class that was made for its parameters, which no other process can import."""
    return SimpleNamespace(**vars(state)) if getattr(type(state), "_is_generated", False) else state


class RunFailed(PerdureError):
    """A run failed. `run` is that run, and the exception that ended it is chained as the cause."""

    def __init__(self, run: Run[Any]) -> None:
        ending = "was cancelled." if run.status == "cancelled" else f"failed. {run.error}"
        super().__init__(f"Run {run.id} of {run.graph!r} {ending}")
        self.run = run


def is_resumable(error: BaseException) -> bool:
    """Whether a failure lies in the code or the limits, and not in the work. It then undoes nothing."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_resumable, error.exceptions))
    if isinstance(error, RunFailed):
        return error.run.status == "failed" and RESUMABLE in error.run._contents.failure_types
    return isinstance(error, ReplayMismatch | LimitExceeded | CrashLimit)


class Result(NamedTuple):
    """How a stretch of execution left a run."""

    run: Run[Any]
    cause: BaseException | None = None  # of a failure that this process saw
    stopped: bool = False  # it was left unfinished because the Runtime is closing


class Resume(NamedTuple):
    """What a caller of `resume` asks for."""

    limits: Limits | None = None
    update: Any = None
    only_edit: bool = False  # of a child, which goes on when its parent comes to it
