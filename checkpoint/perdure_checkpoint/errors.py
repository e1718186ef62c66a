"""The errors that every layer shares. Each message names the cause, then the remedy."""

from collections.abc import Iterable
from typing import Any

__all__ = [
    "AlreadyAnswered",
    "CorruptJournal",
    "Fenced",
    "InvalidInput",
    "MissingExtra",
    "NewerFormat",
    "NotFound",
    "NotStorable",
    "PerdureError",
    "RolledBack",
    "StorageError",
    "ThreadBusy",
    "ThreadMoved",
    "ValueRefused",
    "WouldWait",
    "did_you_mean",
    "name_errors",
]


class PerdureError(Exception):
    """The base of every error that Perdure raises."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling skips `__init__`, which in many subclasses takes other arguments than `args`."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class InvalidInput(PerdureError, ValueError):
    """The caller gave something unusable. Nothing was changed."""


class NotFound(PerdureError, LookupError):
    """No run, question, graph or other record has that name."""


class NotStorable(InvalidInput):
    """A value could not come back from storage as it went in, so it was not written."""


class StorageError(PerdureError):
    """The database or its folder cannot be opened, read or written."""


class NewerFormat(StorageError):
    """The data was written by a later Perdure. It was left untouched."""


class ValueRefused(StorageError):
    """A value breaks a constraint of the database, or is of the wrong type or too large for its column or index."""


class RolledBack(StorageError):
    """The connection was lost inside a transaction, of which nothing was written."""


class CorruptJournal(PerdureError):
    """Stored records were altered, lost or reordered."""


class ThreadBusy(PerdureError):
    """The thread has an unfinished run, or the run is executing elsewhere."""


class AlreadyAnswered(PerdureError):
    """The question was answered, withdrawn or `expired` before this came. If answered: `by` whom, and the `answer`."""

    _answered = False
    expired: bool = False
    by: str | None = None
    answer: object = None


class MissingExtra(PerdureError, ImportError):
    """A feature needs packages that are not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f"{feature} needs Perdure's `{extra}` extra. From a checkout: pip install '.[{extra}]'")


class Fenced(PerdureError):
    """This process no longer owns the run, so its commit was refused."""


class ThreadMoved(PerdureError):
    """Another run came and went on the thread since it was loaded."""


class WouldWait(Exception):
    """Another writer holds the lock, and the caller asked not to wait. Nothing was written."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    import difflib

    names = list(known)
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {close[0]!r}?"
    if not names:
        return "There are none."
    return f"Choose from {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else ''}."


def name_errors(module: str, exported: Iterable[object]) -> None:
    """Give errors the module that users import them from, since tracebacks and pickles name an error by its module."""
    for thing in exported:
        if isinstance(thing, type) and issubclass(thing, PerdureError):
            thing.__module__ = module
