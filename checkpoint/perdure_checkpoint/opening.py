"""Chooses the backend that `database=` asks for."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from .errors import InvalidInput
from .sqlite import SqliteBackend
from .storage import Backend
from .system import no_fork

__all__ = ["DatabaseChoice", "open_backend"]

# A URL, or a function that opens a backend: a `Run` that outlives its Runtime needs to open one again.
DatabaseChoice: TypeAlias = str | Callable[[], Backend] | None


def open_backend(workspace: str | os.PathLike[str], database: DatabaseChoice = None) -> Backend:
    """The backend that a Runtime would open with these arguments."""
    if database is None:
        return SqliteBackend(Path(workspace))
    if callable(database):
        return database()
    if not isinstance(database, str):
        raise InvalidInput(
            f"database is a PostgreSQL URL or a function that opens a Backend, not a {type(database).__name__}."
        )
    with no_fork:
        from .postgres import PostgresBackend
    return PostgresBackend(database)
