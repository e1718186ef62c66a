"""Copies a whole history into an empty one. Either may be in SQLite or in PostgreSQL."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache
from typing import Any

import apsw

from ..database import SCHEMA, Place, Sql, Store, reading, reindex

_DERIVED = ("search", "session_counts", "session_labels", "spending_sums", "counted", "uncounted", "sqlite_")
# These never give a number out again.
_NUMBERED = {"sessions": "number", "messages": "id", "tool_calls": "id", "session_questions": "id"}
_NUMBERED_IN_POSTGRES = dict.fromkeys(("agent_runs", "workflow_runs", "teams", "team_members", "team_tasks"), "number")
_NUMBERED_IN_POSTGRES["spends"] = "id"


@cache
def stored_tables() -> dict[str, list[str]]:
    """The columns of each table that is not derived from others. A table comes after those that it refers to."""
    with closing(apsw.Connection(":memory:")) as model:
        model.execute("".join(SCHEMA.migrations)).fetchall()
        return {
            table: [name for (name,) in model.execute("SELECT name FROM pragma_table_info(?)", (table,))]
            for (table,) in model.execute("SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY rowid")
            if not table.startswith(_DERIVED)
        }


def foreign_tables(con: apsw.Connection) -> list[str]:
    """The tables that a user has added to a file."""
    tables = con.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")
    return [name for (name,) in tables if name not in stored_tables() and not name.startswith(_DERIVED)]


def is_empty(con: Sql) -> bool:
    return not any(con.execute(f"SELECT 1 FROM {table} LIMIT 1").get for table in stored_tables().keys() - {"settings"})


def copy_history(source: Place, target: Place) -> None:
    with Store(source) as old, Store(target) as new, reading(old) as moment, new.with_transaction() as con:
        copy_tables(moment, con)


def copy_tables(source: Sql, target: Sql) -> None:
    """Copy one moment of `source` into a transaction of `target`. Rows keep their numbers.

    They keep their owners too. The copy has no lock or lease for those, so its recovery takes them for dead.
    """
    target.execute("DELETE FROM settings")
    for table, columns in stored_tables().items():
        # A session may be older than its parent, so parents are set once all are there.
        names = [name for name in columns if name != "parent_session_id"]
        insert = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
        target.executemany(insert, _stream(source, table, ", ".join(names)))
    parents = _stream(source, "sessions", "parent_session_id, number")
    target.executemany("UPDATE sessions SET parent_session_id = ? WHERE number = ?", (row for row in parents if row[0]))
    _copy_sequences(source, target)
    reindex(target)


def _stream(con: Sql, table: str, columns: str) -> Iterator[Any]:
    if isinstance(con, apsw.Connection):
        yield from con.execute(f"SELECT {columns} FROM {table}")
        return
    # The driver may prepare a FETCH, after which that cursor's name can only give rows of one shape.
    cursor = f"{table}_{columns.count(',')}"
    con.execute(f"DECLARE {cursor} NO SCROLL CURSOR FOR SELECT {columns} FROM {table}")
    while page := con.execute(f"FETCH 500 FROM {cursor}").fetchall():
        yield from page


def _copy_sequences(source: Sql, target: Sql) -> None:
    if isinstance(source, apsw.Connection):
        taken = dict(_stream(source, "sqlite_sequence", "name, seq"))
    else:
        taken = {t: source.execute(f"SELECT last_value FROM {t}_{key}_seq").get for t, key in _NUMBERED.items()}
    if isinstance(target, apsw.Connection):
        target.execute("DELETE FROM sqlite_sequence")
        target.executemany("INSERT INTO sqlite_sequence VALUES (?, ?)", taken.items())
        return
    for table, key in (_NUMBERED | _NUMBERED_IN_POSTGRES).items():
        highest = f"greatest(CAST(? AS bigint), (SELECT max({key}) FROM {table}), 1)"
        target.execute(f"SELECT setval('{table}_{key}_seq', {highest})", (taken.get(table, 0),))
