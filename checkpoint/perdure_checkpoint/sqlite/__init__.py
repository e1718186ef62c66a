"""The SQLite backend, and the one way that every package opens a SQLite file."""

from .backend import MOVED, SqliteBackend
from .database import Database, Schema
from .deletions import rewrite
from .schema import MARK_RESTORED, SCHEMA
from .store import pack_floats

__all__ = ["MARK_RESTORED", "MOVED", "SCHEMA", "Database", "Schema", "SqliteBackend", "pack_floats", "rewrite"]
