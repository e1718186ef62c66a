"""Puts every workspace that would have been on SQLite into a schema of its own, so that any test runs on PostgreSQL.

Child processes load this file by its path, so it imports nothing from the tests.
"""

import hashlib
import os
from pathlib import Path

VARIABLE = "PERDURE_TESTS_SWITCHED_TO"


def schema_of(workspace):
    return "w" + hashlib.sha256(os.fsencode(Path(workspace).resolve())).hexdigest()[:16]


def switch(set_attribute=setattr):
    from perdure_checkpoint import opening
    from perdure_checkpoint.postgres.backend import PostgresBackend

    sqlite, url = opening.SqliteBackend, os.environ[VARIABLE]

    def open_instead(workspace):
        if (workspace / "checkpoints.db").exists() or "perdure-trials-" in str(workspace):  # a backup, a crash matrix
            return sqlite(workspace)
        return PostgresBackend(f"{url}&schema={schema_of(workspace)}")

    set_attribute(opening, "SqliteBackend", open_instead)


def is_on():
    return VARIABLE in os.environ


def sql(workspace, statement, *values):
    import psycopg

    with psycopg.connect(os.environ[VARIABLE].partition("&lease")[0]) as connection:
        connection.execute(f"SET search_path = {schema_of(workspace)}")
        cursor = connection.execute(statement.replace("?", "%s"), values or None)
        return cursor.fetchall() if cursor.description else []


def bury(pid, workspace):
    """End the lease of a process that was killed, to spare the test the wait."""
    if is_on() and sql(workspace, "SELECT to_regclass('owners')") != [(None,)]:
        sql(workspace, "DELETE FROM owners WHERE process LIKE ?", f"% {pid}@%")
