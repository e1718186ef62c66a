"""History in a PostgreSQL schema, beside a fleet's journal. Importing this needs the `postgres` extra.

Writers take turns at one lock, as they do in SQLite, so an operation behaves the same on both.
"""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import lru_cache
from typing import Any

from perdure_checkpoint.errors import InvalidInput, StorageError
from perdure_checkpoint.postgres import OpenTransaction, Server, parse, prepare, prepare_tables

from .schema import postgres_migrations
from .sql import Listed, Rows

_LOCK = "pg_advisory_xact_lock(hashtextextended(?, 0))"
_GIVEN = "json_populate_recordset(CAST(NULL AS {}), CAST(? AS json))"
_MOST_QUEUED = 500
# PostgreSQL's text cannot hold U+0000, so that is stored as the noncharacter U+FFFF and a 0, and U+FFFF is followed by
# a 1. No character then takes more than four bytes, so a name of 500 characters fits in an index.
_ESCAPE = {0: "\uffff0", 0xFFFF: "\uffff1"}
_ESCAPED = re.compile("\uffff([01])")
_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=lambda data: f"\\x{data.hex()}").encode

_QUOTED_OR_CODE = re.compile(
    r"""(?P<comment> --[^\n]* | /\*.*?\*/ )
    | (?P<quoted> \b[eE]'(?:[^'\\]|\\.|'')*' | '(?:[^']|'')*' | "(?:[^"]|"")*" )
    | \$(?P<tag>\w*)\$ (?P<body>.*?) \$(?P=tag)\$
    | .(?:(?![eE]'|--|/\*)[^'"$])*""",
    re.DOTALL | re.VERBOSE,
)
_AS_POSTGRES = {
    r"CROSS JOIN sessions ON": "JOIN sessions ON",
    r"\binstr\(": "strpos(",
    r"LIMIT -1\b": "",
    r"BY \+number\b": "BY number + 0",
    r"\b(WHERE|AND) \+([a-z_]+)": r"\1 (\2 || '')",  # the plus keeps the planner off that column's indexes
    r"\+": "+ ",  # any other is arithmetic
    # The planner would turn either into a join, and might then read every tool call, or every session.
    r"number IN (\(SELECT session FROM tool_calls [^()]*\))": r"number = ANY(ARRAY\1)",
    r"AND session = number\)": "AND session = number OFFSET 0)",
    r"(tool_calls WHERE) tool_name = \?": (  # as the index has it
        r"\1 (left(tool_name, 500), tool_name) = (SELECT left(name, 500), name FROM CAST(? AS text) AS name)"
    ),
}
_ITEMS = r"(SELECT place - 1 AS key, value FROM unnest(\1::text[]) WITH ORDINALITY items (value, place)) AS items"


class PostgresDatabase:
    """It has the methods of SQLite's `Database` that history uses."""

    def __init__(self, place: str | Server) -> None:
        """Open a URL, or use the connections of a Runtime."""
        self._owns_server = isinstance(place, str)
        self.server = Server(parse(place)) if isinstance(place, str) else place
        self.closed = False
        self._lock_name = f"perdure history {self.server.settings.schema}"
        self._write_lock, self._writer = threading.RLock(), list[PostgresSql]()
        try:
            if self._owns_server:
                prepare(self.server)  # which has the table of leases
            prepare_tables(self.server, "history_format", postgres_migrations)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.closed = True
        if self._owns_server:
            self.server.close()

    @contextmanager
    def transaction(self) -> Iterator["PostgresSql"]:
        """Take the write lock first, then commit at the end or roll back on an error. Nests as a savepoint."""
        with self._write_lock:
            if self._writer:
                with self._writer[0].savepoint() as con:
                    yield con
                return
            with self._open(f"SELECT {_LOCK}", self._lock_name) as con:
                self._writer.append(con)
                try:
                    yield con
                finally:
                    self._writer.clear()

    @contextmanager
    def snapshot(self) -> Iterator["PostgresSql"]:
        with self._open() as con:
            yield con

    @contextmanager
    def connection(self) -> Iterator["_Autocommit"]:
        yield _Autocommit(self)

    def rows(self, query: str, values: Sequence[Any]) -> list[Any]:
        """The rows of one query, in one round trip where a `snapshot` takes three."""
        return [tuple(map(_loaded, row)) for row in self.server.rows(_translated(query), *map(_stored, values))]

    def is_being_written(self) -> bool:
        return not self.server.rows(f"SELECT {_LOCK.replace('pg_', 'pg_try_')}", self._lock_name)[0][0]

    @contextmanager
    def _open(self, *lock: Any) -> Iterator["PostgresSql"]:
        if self.closed:
            raise StorageError(f"The history in {self.server.settings} has been closed. Open it again to use it.")
        with self.server.open_transaction(lock) as transaction:
            yield PostgresSql(transaction, is_writing=bool(lock))


class PostgresSql:
    """A transaction that takes SQLite's SQL."""

    def __init__(self, transaction: OpenTransaction, *, is_writing: bool) -> None:
        self.is_writing = is_writing
        self.defers = False  # statements then travel together, and raise, only when some result is needed
        self._transaction = transaction
        self._savepoints = 0

    def execute(self, statement: str, values: Sequence[Any] = (), /) -> Rows:
        rows = _Rows(self._transaction, self._queue(statement, values))
        if not self.defers:
            self._transaction.send()
        return rows

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]], /) -> None:
        for values in rows:
            self._queue(statement, values)
        if not self.defers:
            self._transaction.send()

    def insert_rows(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], rest: str) -> None:
        names = ", ".join(columns)
        self._write_rows(
            f"INSERT INTO {table} ({names}) SELECT {names} FROM {_GIVEN.format(table)} {rest}", columns, rows
        )

    def update_rows(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        key, assignments = columns[0], ", ".join(f"{name} = given.{name}" for name in columns[1:])
        # The keys are also listed apart, so that no plan reads the whole table, however stale its statistics are.
        statement = f"""WITH given AS (SELECT * FROM {_GIVEN.format(table)}) UPDATE {table} SET {assignments} FROM given
            WHERE {table}.{key} = given.{key} AND {table}.{key} = ANY(ARRAY(SELECT {key} FROM given))"""
        self._write_rows(statement, columns, rows)

    def _write_rows(self, statement: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """The rows travel as JSON, which is far quicker to make than a statement for each, or an array for a column."""
        for start in range(0, len(rows), _MOST_QUEUED):
            page = rows[start : start + _MOST_QUEUED]
            text = _as_json([dict(zip(columns, row, strict=True)) for row in page])
            if "\\u0000" in text or "\uffff" in text:
                text = _as_json([dict(zip(columns, map(_stored, row), strict=True)) for row in page])
            text.encode()  # a lone surrogate raises here, as it does in `_stored`
            self._transaction.queue((statement, text))
        if not self.defers:
            self._transaction.send()

    def last_insert_rowid(self) -> int:
        return int(self.execute("SELECT lastval()").get)

    def changes(self) -> int:
        self._transaction.send()
        return self._transaction.changes

    @contextmanager
    def savepoint(self) -> Iterator["PostgresSql"]:
        self._savepoints += 1
        self._transaction.queue((f"SAVEPOINT s{(number := self._savepoints)}",))
        self._transaction.send()
        try:
            yield self
            self._transaction.send()
        except BaseException:
            self._transaction.roll_back_to(f"s{number}")
            raise
        finally:
            self._savepoints -= 1
        self._transaction.queue((f"RELEASE s{number}",))

    def _queue(self, statement: str, values: Sequence[Any]) -> list[Any]:
        if self._transaction.queued >= _MOST_QUEUED:
            self._transaction.send()
        if isinstance(values, Mapping):
            raise InvalidInput("On PostgreSQL, values cannot be bound by name. Write ? or ?1, and give a sequence.")
        return self._transaction.queue((_translated(statement), *map(_stored, values)))


class _Autocommit:
    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database

    def execute(self, statement: str, values: Sequence[Any] = (), /) -> Rows:
        with self._database.transaction() as con:
            return con.execute(statement, values)

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]], /) -> None:
        with self._database.transaction() as con:
            con.executemany(statement, rows)


class _Rows:
    def __init__(self, transaction: OpenTransaction, rows: list[Any]) -> None:
        self._transaction, self._rows = transaction, rows  # which are filled in when the statement is sent

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchall())

    def fetchall(self) -> list[Any]:
        if not self._rows:
            self._transaction.send()
        return [tuple(map(_loaded, row)) for row in self._rows]

    def fetchone(self) -> Any:
        self._transaction.send()
        return tuple(map(_loaded, self._rows.pop(0))) if self._rows else None

    @property
    def get(self) -> Any:
        rows = [row[0] if len(row) == 1 else row for row in self.fetchall()]
        return rows[0] if len(rows) == 1 else rows or None


def _stored(value: Any) -> Any:
    """It raises as SQLite's driver does, and before anything is sent."""
    if isinstance(value, Listed):
        return [_stored(str(item)) for item in value.items]
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # a lone surrogate
        return value.translate(_ESCAPE) if "\0" in value or "\uffff" in value else value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise OverflowError("int too big to convert")
        return int(value)
    if not isinstance(value, float | bytes | None):
        raise TypeError(f"A value of type {type(value).__name__} cannot be bound. Give text, a number or bytes.")
    return None if value != value else value  # SQLite has no NaN


def _loaded(value: Any) -> Any:
    if type(value) is str and "\uffff" in value:
        return _ESCAPED.sub(lambda found: "\0" if found[1] == "0" else "\uffff", value)
    if type(value) is Decimal:  # a sum of integers, or their average
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return value


@lru_cache(512)
def _translated(sql: str) -> str:
    """The statement may be a user's own, so what it has between quotes must arrive as it was written."""
    return _QUOTED_OR_CODE.sub(_translated_part, sql)


def _translated_part(part: re.Match[str]) -> str:
    if part["comment"]:
        return " "
    if part["body"] is not None:
        return _guarded("'" + part["body"].replace("'", "''") + "'")
    if part["quoted"]:
        return _guarded(part["quoted"])
    code = re.sub(r"json_each\((\?\d*)\)", _ITEMS, part[0])
    for pattern, replacement in _AS_POSTGRES.items():
        code = re.sub(pattern, replacement, code)
    return code


def _guarded(quoted: str) -> str:
    """Spell by number the characters that the connection would take for a placeholder or a hint."""
    marks = r"[?+]|(?<=INDEXED) (?=BY)|(?<=AS) (?=BLOB)"
    if not re.search(marks, quoted):
        return quoted
    if quoted[0] in "eE":
        return re.sub(marks, lambda mark: rf"\x{ord(mark[0]):02x}", quoted)
    return " U&" + re.sub(rf"{marks}|\\", lambda mark: rf"\{ord(mark[0]):04x}", quoted)
