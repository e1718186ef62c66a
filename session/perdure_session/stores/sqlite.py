"""The stores in one SQLite database, in a file or in memory. A write to a file is on disk when its call returns."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import apsw

from perdure_checkpoint.errors import NewerFormat, StorageError
from perdure_checkpoint.sqlite import Database, Schema

from ..atomic import StrPath
from ..errors import CannotOpenStore, TurnFinished
from ..message import AnyMessage, Message, as_message
from ..records import validated_input
from .checks import M, dump, load, require_id, require_index
from .protocols import EventStore, MessageStore, SimpleMessageStore, StateStore, ToolExecutionStore
from .records import EventEnvelope, StoredState, StoredTurn, ToolExecution, ToolLogEntry

# Each `record` is a record's JSON. The other columns exist to find it and to order it.
_VERSION_1 = """
CREATE TABLE session_messages (id INTEGER PRIMARY KEY, session_id TEXT NOT NULL, record TEXT NOT NULL) STRICT;
CREATE INDEX session_messages_by_session ON session_messages (session_id);

CREATE TABLE tool_logs (id INTEGER PRIMARY KEY, session_id TEXT NOT NULL, record TEXT NOT NULL) STRICT;
CREATE INDEX tool_logs_by_session ON tool_logs (session_id);

CREATE TABLE turns (
    thread_id TEXT NOT NULL,
    turn INTEGER NOT NULL,
    finished INTEGER NOT NULL,
    PRIMARY KEY (thread_id, turn)
) STRICT, WITHOUT ROWID;

-- A thread's positions count from 0 with no gaps, so a position is an offset.
CREATE TABLE events (
    thread_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    turn INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (thread_id, position)
) STRICT;
CREATE INDEX events_by_turn ON events (thread_id, turn, position);

CREATE TABLE messages (id INTEGER PRIMARY KEY, thread_id TEXT NOT NULL, record TEXT NOT NULL) STRICT;
CREATE INDEX messages_by_thread ON messages (thread_id);

CREATE TABLE states (thread_id TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;

CREATE TABLE tool_executions (
    id INTEGER PRIMARY KEY,
    tool_call_id TEXT NOT NULL UNIQUE,
    operation_id TEXT,
    status TEXT NOT NULL,
    record TEXT NOT NULL
) STRICT;
CREATE INDEX tool_executions_by_operation ON tool_executions (operation_id) WHERE operation_id IS NOT NULL;
"""
SCHEMA = Schema("store file", int.from_bytes(b"PdSt"), [_VERSION_1])


class _MemoryDatabase:
    """The part of `Database` that the stores use, on one connection that threads take in turn."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._con = apsw.Connection(":memory:")
        for script in SCHEMA.migrations:
            self._con.execute(script)

    @contextmanager
    def transaction(self) -> Iterator[apsw.Connection]:
        with self._lock, self._con:
            yield self._con

    snapshot = transaction


class _Stores:
    def __init__(self, database: Database | _MemoryDatabase) -> None:
        # The two message stores show their own types, which take `perdure.Message` too.
        self.simple = _Simple(database)
        self.events: EventStore = _Events(database)
        self.messages = _Messages(database)
        self.states: StateStore = _States(database)
        self.tool_executions: ToolExecutionStore = _ToolExecutions(database)


class MemoryStores(_Stores):
    """One store of each protocol, gone when the process ends."""

    def __init__(self) -> None:
        super().__init__(_MemoryDatabase())


class SqliteStores(_Stores):
    """One store of each protocol, all in the file at `path`, which is created if need be."""

    def __init__(self, path: StrPath) -> None:
        try:
            self._database = Database(Path(path), SCHEMA)
        except NewerFormat:
            raise
        except StorageError as error:
            raise CannotOpenStore(str(error)) from error
        super().__init__(self._database)

    def close(self) -> None:
        """Close the file, for all five stores."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class _Tables:
    def __init__(self, database: Database | _MemoryDatabase) -> None:
        self._database = database

    def _write(self, sql: str, *values: str | int | None) -> None:
        with self._database.transaction() as con:
            con.execute(sql, values)

    def _all(self, model: type[M], sql: str, *values: str | int) -> list[M]:
        with self._database.snapshot() as con:
            rows = con.execute(sql, values).fetchall()
        return [load(model, str(text)) for (text,) in rows]

    def _one(self, model: type[M], sql: str, *values: str | int) -> M | None:
        return next(iter(self._all(model, sql, *values)), None)

    def _number(self, sql: str, *values: str) -> int:
        with self._database.snapshot() as con:
            return int(con.execute(sql, values).get)


class _Simple(_Tables, SimpleMessageStore):
    def load(self, session_id: str) -> list[Message]:
        sql = "SELECT record FROM session_messages WHERE session_id = ? ORDER BY id"
        return self._all(Message, sql, require_id(session_id))

    def append(self, session_id: str, message: AnyMessage) -> None:
        self._write(
            "INSERT INTO session_messages VALUES (NULL, ?, ?)",
            require_id(session_id),
            dump(Message, as_message(message)),
        )

    def log_tool(self, session_id: str, name: str, args: Any, result: Any, duration_us: int) -> None:
        fields = {"name": name, "args": args, "result": result, "duration_us": duration_us}
        text = dump(ToolLogEntry, validated_input(ToolLogEntry, fields, "the tool call"))
        self._write("INSERT INTO tool_logs VALUES (NULL, ?, ?)", require_id(session_id), text)

    def load_tool_log(self, session_id: str) -> list[ToolLogEntry]:
        return self._all(
            ToolLogEntry, "SELECT record FROM tool_logs WHERE session_id = ? ORDER BY id", require_id(session_id)
        )

    def clear(self, session_id: str) -> None:
        with self._database.transaction():
            self._write("DELETE FROM session_messages WHERE session_id = ?", require_id(session_id))
            self._write("DELETE FROM tool_logs WHERE session_id = ?", session_id)


class _Events(_Tables):
    _COUNT = "SELECT coalesce(max(position) + 1, 0) FROM events WHERE thread_id = ?1"

    def append(self, thread_id: str, turn: int, envelope: EventEnvelope) -> None:
        text = dump(EventEnvelope, envelope)
        with self._database.transaction() as con:
            self._mark(con, thread_id, turn, finished=False)
            con.execute(f"INSERT INTO events VALUES (?1, ({self._COUNT}), ?2, ?3)", (thread_id, turn, text))

    def finish_turn(self, thread_id: str, turn: int) -> None:
        with self._database.transaction() as con:
            self._mark(con, thread_id, turn, finished=True)

    def get_turn(self, thread_id: str, turn: int) -> StoredTurn | None:
        return next(
            iter(self._turns("thread_id = ? AND turn = ?", require_id(thread_id), require_index(turn, "turn"))), None
        )

    def get_turns(self, thread_id: str) -> list[StoredTurn]:
        return self._turns("thread_id = ?", require_id(thread_id))

    def get_events(self, thread_id: str) -> list[EventEnvelope]:
        return self.get_events_since(thread_id, 0)

    def event_count(self, thread_id: str) -> int:
        return self._number(self._COUNT, require_id(thread_id))

    def get_events_since(self, thread_id: str, offset: int) -> list[EventEnvelope]:
        sql = "SELECT record FROM events WHERE thread_id = ? AND position >= ? ORDER BY position"
        return self._all(EventEnvelope, sql, require_id(thread_id), require_index(offset, "offset"))

    def clear(self, thread_id: str) -> None:
        with self._database.transaction():
            self._write("DELETE FROM events WHERE thread_id = ?", require_id(thread_id))
            self._write("DELETE FROM turns WHERE thread_id = ?", thread_id)

    def _mark(self, con: apsw.Connection, thread_id: str, turn: int, *, finished: bool) -> None:
        """Create or update a turn that has not finished."""
        con.execute(
            "INSERT INTO turns VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET finished = ?3 WHERE NOT finished",
            (require_id(thread_id), require_index(turn, "turn"), finished),
        )
        if not con.changes():
            raise TurnFinished(f"Turn {turn} of the thread {thread_id!r} has finished. Use the next turn.")

    def _turns(self, where: str, *values: str | int) -> list[StoredTurn]:
        with self._database.snapshot() as con:
            turns: list[Any] = con.execute(f"SELECT turn, finished FROM turns WHERE {where}", values).fetchall()
            events: dict[int, list[EventEnvelope]] = {turn: [] for turn, _ in turns}
            for turn, text in con.execute(
                f"SELECT turn, record FROM events WHERE {where} ORDER BY turn, position", values
            ):
                events[turn].append(load(EventEnvelope, text))
        return [StoredTurn(turn=turn, events=tuple(events[turn]), finished=done) for turn, done in sorted(turns)]


class _Messages(_Tables, MessageStore):
    _INSERT = "INSERT INTO messages VALUES (NULL, ?, ?)"

    def append(self, thread_id: str, message: AnyMessage) -> None:
        self._write(self._INSERT, require_id(thread_id), dump(Message, as_message(message)))

    def get_history(self, thread_id: str) -> list[Message]:
        return self._all(Message, "SELECT record FROM messages WHERE thread_id = ? ORDER BY id", require_id(thread_id))

    def count(self, thread_id: str) -> int:
        return self._number("SELECT count(*) FROM messages WHERE thread_id = ?", require_id(thread_id))

    def clear(self, thread_id: str) -> None:
        self._write("DELETE FROM messages WHERE thread_id = ?", require_id(thread_id))

    def replace_history(self, thread_id: str, messages: Iterable[AnyMessage]) -> None:
        rows = [(thread_id, dump(Message, as_message(message))) for message in messages]
        with self._database.transaction() as con:
            self.clear(thread_id)
            con.executemany(self._INSERT, rows)


class _States(_Tables):
    def save(self, state: StoredState) -> None:
        text = dump(StoredState, state)
        self._write("INSERT OR REPLACE INTO states VALUES (?, ?)", state.thread_id, text)

    def load(self, thread_id: str) -> StoredState | None:
        return self._one(StoredState, "SELECT record FROM states WHERE thread_id = ?", require_id(thread_id))

    def delete(self, thread_id: str) -> None:
        self._write("DELETE FROM states WHERE thread_id = ?", require_id(thread_id))


class _ToolExecutions(_Tables):
    _UPSERT = """
        INSERT INTO tool_executions VALUES (NULL, ?, ?, ?, ?) ON CONFLICT (tool_call_id) DO UPDATE
        SET operation_id = excluded.operation_id, status = excluded.status, record = excluded.record
    """

    def record_execution(self, execution: ToolExecution) -> None:
        self._put(f"{self._UPSERT} WHERE status != 'completed'", execution)

    def update_execution(self, execution: ToolExecution) -> None:
        self._put(self._UPSERT, execution)

    def get_execution(self, tool_call_id: str) -> ToolExecution | None:
        return self._one(
            ToolExecution, "SELECT record FROM tool_executions WHERE tool_call_id = ?", require_id(tool_call_id)
        )

    def get_execution_by_operation_id(self, operation_id: str) -> ToolExecution | None:
        sql = "SELECT record FROM tool_executions WHERE operation_id = ? ORDER BY id DESC LIMIT 1"
        return self._one(ToolExecution, sql, require_id(operation_id))

    def _put(self, sql: str, execution: ToolExecution) -> None:
        text = dump(ToolExecution, execution)
        self._write(sql, execution.tool_call_id, execution.operation_id, execution.status, text)
