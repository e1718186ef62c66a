"""The PostgreSQL backend. Importing this package needs the `postgres` extra."""

from ..errors import MissingExtra

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise MissingExtra("PostgreSQL", "postgres") from error

from .backend import PostgresBackend
from .copy import copy_workspace

__all__ = ["PostgresBackend", "copy_workspace"]
