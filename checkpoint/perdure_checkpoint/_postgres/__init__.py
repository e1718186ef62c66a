"""The PostgreSQL backend. Importing this package needs the `postgres` extra."""

from .._errors import MissingExtra

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise MissingExtra("PostgreSQL", "postgres") from error

from ._backend import PostgresBackend
from ._copy import copy_workspace

__all__ = ["PostgresBackend", "copy_workspace"]
