from .backend import SqliteBackend
from .database import Database, Schema
from .deletions import rewrite
from .queries import MOVED
from .schema import MARK_RESTORED, SCHEMA

__all__ = ["MARK_RESTORED", "MOVED", "SCHEMA", "Database", "Schema", "SqliteBackend", "rewrite"]
