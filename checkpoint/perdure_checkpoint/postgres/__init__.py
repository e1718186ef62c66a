"""The PostgreSQL backend. Importing this package needs the `postgres` extra."""

from ..errors import MissingExtra

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise MissingExtra("PostgreSQL", "postgres") from error

from .backend import PostgresBackend
from .copy import copied_so_far, copy_workspace
from .leases import Leases
from .open_transaction import OpenTransaction
from .schema import prepare, prepare_tables
from .server import Server
from .settings import parse

__all__ = [
    "Leases",
    "OpenTransaction",
    "PostgresBackend",
    "Server",
    "copied_so_far",
    "copy_workspace",
    "parse",
    "prepare",
    "prepare_tables",
]
