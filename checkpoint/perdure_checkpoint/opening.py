"""Chooses the backend that `database=` asks for."""

import os
from pathlib import Path

from .errors import InvalidInput
from .sqlite import SqliteBackend
from .storage import Backend
from .system import no_fork

__all__ = ["open_backend"]


def open_backend(workspace: str | os.PathLike[str], database: str | None = None) -> Backend:
    """The backend that a Runtime would open with these arguments."""
    if database is None:
        return SqliteBackend(Path(workspace))
    if not isinstance(database, str):
        raise InvalidInput(
            f"database must be a PostgreSQL URL, not a {type(database).__name__}. Perdure keeps runs only in SQLite "
            "and PostgreSQL, so give a URL, or leave it out for SQLite."
        )
    with no_fork:
        from .postgres import PostgresBackend
    return PostgresBackend(database)
