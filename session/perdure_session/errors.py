"""The errors of this package. Each message names the cause, then the remedy."""

from pathlib import Path

from perdure_checkpoint.errors import InvalidInput, NotFound, PerdureError, StorageError

__all__ = [
    "CannotOpenStore",
    "CwdNotEligible",
    "DamagedFile",
    "InvalidSessionState",
    "SessionKindUnsupported",
    "SessionNotFound",
    "StaleTranscript",
    "TurnFinished",
]


class SessionNotFound(NotFound):
    """No session or transcript has that id."""


class InvalidSessionState(PerdureError):
    """What is already stored does not allow the change. Nothing was written."""


class StaleTranscript(InvalidSessionState):
    """Another writer changed the conversation after this one read it."""


class TurnFinished(InvalidSessionState):
    """The turn has finished, so it takes no more events."""


class CwdNotEligible(InvalidInput):
    """The folder is outside the session's working folders."""


class SessionKindUnsupported(InvalidInput):
    """A session of this kind cannot have a goal."""


class CannotOpenStore(StorageError):
    """The store's file could not be opened, as opposed to failing later in a read or a write."""


class DamagedFile(StorageError):
    """A file does not hold what its format requires. It was left untouched."""

    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        super().__init__(path, line, problem)
        self.path = path
        self.line = line
        self.problem = problem

    def __str__(self) -> str:
        place = f"{self.path}, line {self.line}" if self.line else str(self.path)
        return f"{place}: {self.problem}. Correct the file, or restore it from a backup."
