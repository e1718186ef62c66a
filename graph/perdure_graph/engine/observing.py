"""Where an observer, such as telemetry, joins the engine. No method of these may raise.

An observer may keep notes with a run, for whichever process has it next. It records `{"k": "notes", "notes": {...}}`,
where None removes one, and reads `Progress.notes`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

from perdure_checkpoint.codec import Json

if TYPE_CHECKING:
    from .execution import Execution

Observation: TypeAlias = AbstractContextManager[Callable[[Any], None]]  # gives a function to report the outcome to


class Watch(Protocol):
    """Follows one run for as long as this process executes it."""

    def observing(self, subject: Any, detail: Any) -> Observation:
        """Wraps work that really happens, and no replay: an `Attempt`, a step's `StepInfo`, or a model."""

    def conclude(self) -> None:
        """The last chance to keep notes."""


class Observer(Protocol):
    def watch(self, execution: "Execution", context: Context) -> Watch | None:
        """`context` is the one that the run's routers get, and that its tasks get a copy of."""

    def notes_for_queue(self) -> dict[str, Json]:
        """The notes that a run which is being queued will start with."""

    def flush(self) -> None:
        """The process may be about to end. This blocks, but not for long."""


class Observing:
    """Holds the one observer of this process."""

    observer: ClassVar[Observer | None] = None


UNOBSERVED: Observation = nullcontext(lambda outcome: None)
