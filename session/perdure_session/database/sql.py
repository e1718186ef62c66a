"""What history's operations need from a connection, so that each is written once for both databases.

SQL is written as for SQLite, whose own connection fits `Sql`. `postgres.py` translates the few differences.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, cast

import apsw

# The items of a `Listed` value, as in `id IN {TEXTS}`.
TEXTS = "(SELECT value FROM json_each(?))"
NUMBERS = "(SELECT CAST(value AS BIGINT) FROM json_each(?))"


class Rows(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def fetchall(self) -> list[Any]: ...

    @property
    def get(self) -> Any:
        """None for no row, the value for one row of one column, and otherwise the row or the list of them."""


class Sql(Protocol):
    def execute(self, statement: str, values: Sequence[Any] = ..., /) -> Rows: ...

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]], /) -> object: ...

    def last_insert_rowid(self) -> int: ...

    def changes(self) -> int:
        """How many rows the last statement changed."""


def insert_rows(con: Sql, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], rest: str = "") -> None:
    """Add rows in order, which PostgreSQL does in one statement. `rest` may be an ON CONFLICT clause."""
    if not rows:
        return
    if isinstance(con, apsw.Connection):
        marks = ", ".join("?" * len(columns))
        con.executemany(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks}) {rest}", rows)
    else:
        cast(Any, con).insert_rows(table, columns, rows, rest)


def update_rows(con: Sql, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Change the rows that the first column names, which PostgreSQL does in one statement."""
    if isinstance(con, apsw.Connection):
        assignments = ", ".join(f"{column} = ?{number}" for number, column in enumerate(columns[1:], 2))
        con.executemany(f"UPDATE {table} SET {assignments} WHERE {columns[0]} = ?1", rows)
    else:
        cast(Any, con).update_rows(table, columns, rows)


class Listed(str):
    """A list as one value, for `json_each(?)`. SQLite takes it as JSON, and PostgreSQL as an array of text."""

    items: list[str | int]

    def __new__(cls, items: Iterable[str | int]) -> "Listed":
        listed = super().__new__(cls, json.dumps(items := list(items)))
        listed.items = items
        return listed
