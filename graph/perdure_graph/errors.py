"""What can go wrong with a graph or a run."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic import ValidationError

from perdure_checkpoint.codec import MAX_BYTES, brief, estimate_size
from perdure_checkpoint.errors import InvalidInput, PerdureError
from perdure_checkpoint.system import escape_surrogates

__all__ = [
    "MAX_NAME",
    "ChildTaken",
    "ConflictingUpdate",
    "CrashLimit",
    "GraphError",
    "IncompatibleGraph",
    "Interrupted",
    "LimitExceeded",
    "OutcomeUnknown",
    "ReplayMismatch",
    "StepFailed",
    "Suspended",
    "check_name",
    "explain",
    "message_of",
    "storable_text",
    "summary",
]

MAX_NAME = 500


class GraphError(PerdureError):
    """The graph is malformed, or a node or router did something that it does not declare."""


class IncompatibleGraph(PerdureError):
    """The code lacks something that a stored run still needs. The run was left as it was."""


class Interrupted(PerdureError):
    """The Runtime closed while the run was executing. `recover` or `resume` continues it."""


class ConflictingUpdate(PerdureError):
    """Parallel branches wrote different values to a field that has no reducer."""


class ReplayMismatch(PerdureError):
    """A node that ran again made a call that could be one of its recorded calls, and is not the same."""


class LimitExceeded(PerdureError):
    """A run and its children used up one of its `Limits`. `limit` is the name of that one."""

    limit: str | None = None


class CrashLimit(PerdureError):
    """A node killed its process as often as `Runtime(max_crashes=...)` allows."""


class OutcomeUnknown(PerdureError):
    """Raise this in a step or tool that cannot tell whether it took effect, as when a reply is lost.

    Unless the step is idempotent, it is then in doubt, as after a crash: `recover` is asked, and then a person.
    """


class StepFailed(PerdureError):
    """Stands for a step's exception whose class cannot be rebuilt here, or for a failure that someone reported."""

    def __init__(self, type_name: str, message: str, bases: Sequence[str] = ()) -> None:
        super().__init__(type_name, message)
        self.type_name = type_name
        self.message = message
        self._bases = tuple(bases)

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}"


class ChildTaken(Exception):
    """A child run was cancelled or claimed by another process while this one executed it."""


# Among the types of a failure that says nothing about the work itself, and so undoes nothing.
RESUMABLE = "perdure.resumable"


class Suspended(BaseException):
    """Unwinds a task that cannot go on now. It is no `Exception`, so that `except Exception` lets it through."""


def message_of(error: BaseException) -> str:
    with suppress(Exception):  # its `__str__` may be at fault, or its arguments too deep
        if estimate_size(error.args) <= MAX_BYTES:
            return str(error)
    return "<a message that cannot be shown>"


def summary(error: BaseException) -> str:
    """An exception in a line that is safe to store."""
    text = message_of(error)
    return storable_text(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def storable_text(text: str) -> str:
    return escape_surrogates(text[:10_000])


def explain(error: ValidationError) -> str:
    """Pydantic's findings in a line."""
    findings = []
    for found in error.errors(include_url=False)[:5]:
        where = ".".join(map(str, found["loc"]))
        got = f" (got {brief(found['input'], 80)})" if where and found["type"] != "missing" else ""
        findings.append(f"{where}{': ' if where else ''}{found['msg']}{got}")
    return "; ".join(findings)


def check_name(what: str, name: object, error: type[PerdureError] = InvalidInput) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or storable_text(name) != name or "\0" in name:
        raise error(f"{what} must be text of 1 to {MAX_NAME} characters, not {brief(name)}.")
