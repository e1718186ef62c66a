"""Copies every row between a SQLite file and PostgreSQL, in one transaction on each side.

Rows keep their numbers, so offsets, and with them history's cursors and the positions of streams, stay true.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal

import apsw

from ..errors import InvalidInput, NotFound, StorageError, ThreadBusy
from ..sqlite import MARK_RESTORED, MOVED, SCHEMA, Database, pack_floats
from ..system import Owners, sync_file, sync_folder
from .schema import prepare
from .server import Server, Transaction
from .settings import parse
from .values import columns

_NUMBERED = {"runs": "n", "records": "id", "questions": "n", "mail": "id", "listeners": "n", "signals": "n"}
_NUMBERED |= {"store_items": "n", "notices": "n", "dropped": "n"}
# `subscription` is last, so that the copy adds no notice.
_TABLES = (*_NUMBERED, "snapshots", "deletions", "schedules", "steering_keys", "subscription")
_TYPES = "SELECT attname::text, atttypid::regtype::text FROM pg_attribute WHERE attrelid = ?::regclass AND attnum > 0"
_HISTORY_COPIED = "History was copied."
_PAGE_ROWS, _PAGE_BYTES = 5000, 16 * 1024 * 1024


def copied_so_far(workspace: Path) -> Literal["nothing", "runs", "all"] | None:
    """How far a copy of this workspace is known to have come. None if none has begun."""
    try:
        text = (workspace / MOVED).read_text()
    except FileNotFoundError:
        return None
    return "all" if _HISTORY_COPIED in text else "runs" if text else "nothing"


def copy_workspace(workspace: Path, url: str, copy_history: Callable[[], None]) -> dict[str, int]:
    """Move a workspace into an empty schema, or finish such a move, and count its runs and store items.

    The workspace is marked as moved before anything is read. A run that went on in both would repeat its steps.
    """
    if not (workspace / "checkpoints.db").is_file():
        raise NotFound(f"There is no SQLite workspace at {workspace}. Name it with --workspace.")
    mark, sent = workspace / MOVED, False
    copied_already = InvalidInput(
        f"{workspace} was copied already, and its runs must not go on in two databases. To copy it again, stop "
        f"all that use the first copy and delete {mark}."
    )
    if (before := copied_so_far(workspace)) == "all":
        raise copied_already

    def copy(transaction: Transaction) -> None:
        nonlocal sent
        if not (before and _has_arrived(con, transaction)):
            if before == "runs":
                raise copied_already
            _load(con, transaction, server)
        sent = True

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
                server.transact(copy)
                counts = {table: con.execute(f"SELECT count(*) FROM {table}").get for table in ("runs", "store_items")}
        _add_line(mark, "The runs were copied.")
        copy_history()
        _add_line(mark, _HISTORY_COPIED)
        return counts
    except BaseException as error:
        if not sent and not before:
            with suppress(OSError):
                mark.unlink()
        if isinstance(error, OSError) and not sent:
            raise StorageError(f"Cannot write to {workspace}: {error.strerror}. Nothing was copied.") from error
        raise


def _add_line(mark: Path, line: str) -> None:
    with mark.open("ab") as file:
        file.write(f"{line}\n".encode())
        sync_file(file)


def _has_arrived(con: apsw.Connection, transaction: Transaction) -> bool:
    """Whether an earlier copy into this schema was committed, as its newest run or store item shows."""
    for table in ("runs", "store_items"):
        if newest := con.execute(f"SELECT n, created_at FROM {table} ORDER BY n DESC LIMIT 1").get:
            return bool(transaction.rows(f"SELECT 1 FROM {table} WHERE n = ? AND created_at = ?", *newest))
    return False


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
            con.execute("UPDATE key_salt SET salt = ?", transaction.rows("SELECT salt FROM key_salt")[0])
            con.execute(MARK_RESTORED)

    with closing(Database(destination, SCHEMA)) as database:
        server.view(copy)


def _load(con: apsw.Connection, transaction: Transaction, server: Server) -> None:
    transaction.execute(f"LOCK TABLE threads, {', '.join(_TABLES)} IN EXCLUSIVE MODE")
    if any(transaction.fetch(*((f"SELECT 1 FROM {table} LIMIT 1",) for table in _TABLES))):
        raise InvalidInput(
            f"The schema {server.settings.schema} of {server.settings} is in use, and a copy needs an empty one. "
            "Name another in the URL, with ?schema=NAME."
        )
    for table in _TABLES:
        _load_table(con, transaction, table)
    for page in _pages(con.execute("SELECT item, vector FROM store_vectors")):
        for item, packed in page:
            vector = list(struct.unpack(f"<{len(packed) // 4}f", packed))
            transaction.execute("INSERT INTO store_vectors VALUES (?, ?::float4[])", item, vector)
        transaction.fetch()
    state = con.execute("SELECT retired_version, vector_space FROM store_state").get
    transaction.execute(
        "UPDATE store_state SET lists_unembedded = false, retired_version = ?, vector_space = ?", *state
    )
    transaction.execute("UPDATE key_salt SET salt = ?", con.execute("SELECT salt FROM key_salt").get)
    transaction.execute("INSERT INTO threads SELECT DISTINCT thread FROM runs ON CONFLICT DO NOTHING")
    transaction.execute("UPDATE runs SET owner = NULL WHERE owner IS NOT NULL")
    transaction.execute("DELETE FROM records WHERE run = 0")  # with which SQLite keeps its highest offset taken
    transaction.rows(f"ANALYZE threads, {', '.join(_TABLES)}")


def _load_table(con: apsw.Connection, transaction: Transaction, table: str) -> None:
    names, types = _columns(con, table), dict(transaction.rows(_TYPES, table))
    # Damage can turn a blob into text. It is carried over as it is, for its checksum to report.
    select = ", ".join(f"CAST({name} AS BLOB)" if types[name] == "bytea" else name for name in names)
    arrays = ", ".join(f"?::{'int8[]::int[]::' * (types[name] == 'boolean')}{types[name]}[]" for name in names)
    for page in _pages(con.execute(f"SELECT {select} FROM {table}")):
        transaction.rows(f"INSERT INTO {table} ({', '.join(names)}) SELECT * FROM unnest({arrays})", *columns(page))
    if number := _NUMBERED.get(table):
        transaction.execute(
            f"SELECT setval(name, greatest(nextval(name), (SELECT max({number}) FROM {table})))"
            " FROM pg_get_serial_sequence(?, ?) name",
            *(table, number),
        )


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
