"""Copies every row between a SQLite file and PostgreSQL, in one transaction on each side.

Rows keep their numbers, so offsets, and with them history's cursors and the positions of streams, stay true.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import apsw

from ..errors import InvalidInput, NotFound, StorageError, ThreadBusy
from ..sqlite import MARK_RESTORED, MOVED, SCHEMA, Database, pack_floats
from ..system import Owners, sync_folder
from .schema import prepare
from .server import Server, Transaction
from .settings import parse
from .values import columns

_NUMBERED = {"runs": "n", "records": "id", "questions": "n", "mail": "id", "listeners": "n", "signals": "n"}
_NUMBERED |= {"store_items": "n"}
_TABLES = (*_NUMBERED, "snapshots", "deletions")
_TYPES = "SELECT attname::text, atttypid::regtype::text FROM pg_attribute WHERE attrelid = ?::regclass AND attnum > 0"
_PAGE_ROWS, _PAGE_BYTES = 5000, 16 * 1024 * 1024


def copy_workspace(workspace: Path, url: str) -> dict[str, int]:
    """Move a workspace into an empty schema, and count the rows of each table.

    The workspace is marked as moved before anything is read. A run that went on in both would repeat its steps.
    """
    if not (workspace / "checkpoints.db").is_file():
        raise NotFound(f"There is no SQLite workspace at {workspace}. Name it with --workspace.")
    mark, sent = workspace / MOVED, False
    if (marked_before := mark.exists()) and mark.stat().st_size:
        raise InvalidInput(
            f"{workspace} was copied already, and its runs must not go on in two databases. To copy it again, stop "
            f"all that use the first copy and delete {mark}."
        )

    def copy(transaction: Transaction) -> dict[str, int]:
        nonlocal sent
        counts = _load(con, transaction, server)
        sent = True
        return counts

    try:
        with (
            closing(Database(workspace / "checkpoints.db", SCHEMA, busy_seconds=60)) as database,
            closing(Server(parse(url))) as server,
        ):
            prepare(server)
            mark.touch()
            sync_folder(workspace)
            if Owners(workspace / "owners").sweep():
                raise ThreadBusy(f"A process has {workspace} open. Stop all that use it, then copy it.")
            with database.transaction() as con:
                counts = server.transact(copy)
            mark.write_text("The copy was completed.\n")
            return counts
    except BaseException as error:
        if not sent and not marked_before:
            with suppress(OSError):
                mark.unlink()
        if isinstance(error, OSError) and not sent:
            raise StorageError(f"Cannot write to {workspace}: {error.strerror}. Nothing was copied.") from error
        raise


def to_sqlite(server: Server, destination: Path) -> None:
    def copy(transaction: Transaction) -> None:
        with database.transaction() as con:
            for table in _TABLES:
                names = _columns(con, table)
                con.executemany(
                    f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})",
                    transaction.stream(f"SELECT {', '.join(names)} FROM {table}"),
                )
            # As SQLite does when it deletes, an empty row keeps the highest offset taken.
            for highest in transaction.rows("SELECT last_value FROM records_id_seq WHERE is_called"):
                con.execute("INSERT OR IGNORE INTO records VALUES (?, 0, 0, 0, x'', x'')", highest)
            for item, vector in transaction.stream("SELECT item, vector FROM store_vectors"):
                con.execute("INSERT INTO store_vectors VALUES (?, ?)", (item, pack_floats(vector)))
            [state] = transaction.rows("SELECT retired_version, vector_space FROM store_state")
            con.execute("UPDATE store_state SET retired_version = ?, vector_space = ?", state)
            con.execute(MARK_RESTORED)

    with closing(Database(destination, SCHEMA)) as database:
        server.view(copy)


def _load(con: apsw.Connection, transaction: Transaction, server: Server) -> dict[str, int]:
    transaction.execute(f"LOCK TABLE threads, {', '.join(_TABLES)} IN EXCLUSIVE MODE")
    if any(transaction.fetch(*((f"SELECT 1 FROM {table} LIMIT 1",) for table in _TABLES))):
        raise InvalidInput(
            f"The schema {server.settings.schema} of {server.settings} is in use, and a copy needs an empty one. "
            "Name another in the URL, with ?schema=NAME."
        )
    counts = {table: _load_table(con, transaction, table) for table in _TABLES}
    for page in _pages(con.execute("SELECT item, vector FROM store_vectors")):
        for item, packed in page:
            vector = list(struct.unpack(f"<{len(packed) // 4}f", packed))
            transaction.execute("INSERT INTO store_vectors VALUES (?, ?::float4[])", item, vector)
        transaction.fetch()
    state = con.execute("SELECT retired_version, vector_space FROM store_state").get
    transaction.execute("UPDATE store_state SET retired_version = ?, vector_space = ?", *state)
    transaction.execute("INSERT INTO threads SELECT DISTINCT thread FROM runs ON CONFLICT DO NOTHING")
    transaction.execute("UPDATE runs SET owner = NULL WHERE owner IS NOT NULL")
    transaction.execute("DELETE FROM records WHERE run = 0")  # with which SQLite keeps its highest offset taken
    transaction.rows(f"ANALYZE threads, {', '.join(_TABLES)}")
    return counts


def _load_table(con: apsw.Connection, transaction: Transaction, table: str) -> int:
    names, types, count = _columns(con, table), dict(transaction.rows(_TYPES, table)), 0
    # Damage can turn a blob into text. It is carried over as it is, for its checksum to report.
    select = ", ".join(f"CAST({name} AS BLOB)" if types[name] == "bytea" else name for name in names)
    arrays = ", ".join(f"?::{'int8[]::int[]::' * (types[name] == 'boolean')}{types[name]}[]" for name in names)
    for page in _pages(con.execute(f"SELECT {select} FROM {table}")):
        transaction.rows(f"INSERT INTO {table} ({', '.join(names)}) SELECT * FROM unnest({arrays})", *columns(page))
        count += len(page)
    if number := _NUMBERED.get(table):
        transaction.execute(
            f"SELECT setval(name, greatest(nextval(name), (SELECT max({number}) FROM {table})))"
            " FROM pg_get_serial_sequence(?, ?) name",
            *(table, number),
        )
    return count


def _columns(con: apsw.Connection, table: str) -> list[str]:
    return [name for (name,) in con.execute("SELECT name FROM pragma_table_info(?)", (table,))]


def _pages(rows: Iterable[Any]) -> Iterator[list[Any]]:
    page, weight = [], 0
    for row in rows:
        page.append(row)
        weight += sum(len(value) for value in row if type(value) is bytes)
        if len(page) == _PAGE_ROWS or weight > _PAGE_BYTES:
            yield page
            page, weight = [], 0
    if page:
        yield page
