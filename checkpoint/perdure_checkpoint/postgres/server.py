"""A pool of connections, and transactions that commit exactly once even if a connection is lost.

No session state outlives a transaction, settings included, so it works behind a transaction pooler.
"""

import asyncio
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..errors import RolledBack, StorageError
from .connection import Connection, ConnectionLost, Contended, Rows, Statement
from .open_transaction import OpenTransaction
from .settings import Settings

T = TypeVar("T")
log = logging.getLogger("perdure")

# Every query here has an index that is right for it, however stale the statistics of a queue may be. A statement that
# the server timed out would cost a finished step its result, so only the connection's own timeout applies.
_SET_UP = """SELECT set_config('search_path', ?, true), set_config('idle_in_transaction_session_timeout', ?, true),
    set_config('application_name', ?, true), set_config('jit', 'off', true), set_config('enable_seqscan', 'off', true),
    set_config('enable_bitmapscan', 'off', true), set_config('enable_hashjoin', 'off', true),
    set_config('enable_mergejoin', 'off', true), set_config('plan_cache_mode', ?, true),
    set_config('statement_timeout', '0', true), set_config('lock_timeout', ?, true),
    CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
# Both statements wait for an earlier try that is still under way. If that try committed, `_RECEIPT` violates NOT NULL,
# which aborts a try that the network delayed, and `_RECEIPT_AGAIN` returns no row.
_ADD_RECEIPT = "INSERT INTO receipts VALUES (?, ?, now()) ON CONFLICT (writer) DO UPDATE SET at = now(), serial ="
_RECEIPT = f"{_ADD_RECEIPT} CASE WHEN receipts.serial < excluded.serial THEN excluded.serial END"
_RECEIPT_AGAIN = f"{_ADD_RECEIPT} excluded.serial WHERE receipts.serial < excluded.serial RETURNING serial"
_LOCK = """INSERT INTO threads
SELECT unnest(?1::text[]) COLLATE "C"
UNION SELECT unnest(ARRAY[thread, coalesce((SELECT thread FROM runs root WHERE root.id = runs.root_id), thread)])
    FROM runs WHERE id = ANY(?2::text[])
ORDER BY 1 ON CONFLICT (name) DO UPDATE SET name = excluded.name WHERE false"""
_WAIT_FOR_LOCKS = "SELECT set_config('lock_timeout', ?, true)"
_BEGIN = ("BEGIN ISOLATION LEVEL READ COMMITTED",)
_BEGIN_SNAPSHOT = ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",)
_CANNOT_WATCH = getattr(asyncio, "ProactorEventLoop", ())
_PAGE = 500
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_SECONDS_BETWEEN_WARNINGS = 10


@dataclass
class _Locks:
    threads: set[str] = field(default_factory=set)
    runs: set[str] = field(default_factory=set)


@dataclass
class _Writer:
    """A name and a counter that identify receipts. One thread uses it at a time."""

    name: str = field(default_factory=lambda: secrets.token_hex(12))
    serial: int = 0


class Transaction:
    """Statements whose results are not needed are held back, and travel with the next that is, or with the commit.

    Threads are locked in order of name. Only the first of a transaction's requests waits, since only that one is sure
    to be in order. A later one that would wait ends the transaction, and its next try asks for all of them at once.
    """

    def __init__(self, connection: Connection, timeout: float, opening: list[Statement], wanted: _Locks) -> None:
        self._connection, self._timeout = connection, timeout
        self._opening, self._deferred = opening, list[Statement]()
        self._wanted, self._held = wanted, _Locks()
        self._has_locks = False
        self.notifies_workers = False  # whether it gives workers something to do

    def lock(self, threads: Collection[str] = (), runs: Collection[str] = ()) -> None:
        """Lock threads, and for each run its thread and its root's, before any statement that is yet to be sent."""
        self._wanted.threads.update(threads)
        self._wanted.runs.update(runs)

    def mark_locked(self, threads: Collection[str]) -> None:
        """Note locks that a statement has taken without waiting."""
        self._has_locks = True
        self._wanted.threads.update(threads)
        self._held.threads.update(threads)

    def drop_lock(self, thread: str) -> None:
        """Remove a deleted thread's row. A later request in this transaction makes it anew."""
        self.rows("DELETE FROM threads WHERE name = ?", thread)
        self._wanted.threads.discard(thread)
        self._held.threads.discard(thread)

    def execute(self, *statement: object) -> None:
        self._deferred.append(statement)

    def rows(self, *statement: object) -> Rows:
        return self.fetch(statement)[0]

    def stream(self, sql: str, *values: Any, expected: int | None = None) -> Generator[Any, None, None]:
        """Yield a query's rows, in pages that start at the `expected` number. Only one stream can be open at a time."""
        self.execute(f"DECLARE page NO SCROLL CURSOR FOR {sql}", *values)
        size = min(expected or _PAGE, _PAGE)
        while True:
            yield from (rows := self.rows(f"FETCH {size} FROM page"))
            if len(rows) < size:
                return self.execute("CLOSE page")
            size = min(4 * size, _PAGE)

    def fetch(self, *statements: Statement | None, optional: Statement | None = None) -> list[Rows]:
        """The rows of several statements, in one round trip. None has no rows. `optional` goes last, and may fail."""
        first = [*self._opening, *self._locking(), *self._deferred]
        self._opening, self._deferred = [], []
        sent = [*first, *filter(None, statements)]
        results = iter(self._connection.exchange(sent, self._timeout, optional)[len(first) :])
        return [next(results) if statement else [] for statement in statements]

    def _locking(self) -> list[Statement]:
        wanted, held = self._wanted, self._held
        if len(wanted.threads) == len(held.threads) and len(wanted.runs) == len(held.runs):
            return []
        threads, runs = wanted.threads - held.threads, wanted.runs - held.runs
        held.threads |= threads
        held.runs |= runs
        short_wait: list[Statement] = [("SET LOCAL lock_timeout = '50ms'",)] if self._has_locks else []
        self._has_locks = True
        return [*short_wait, (_LOCK, list(threads), list(runs))]


class Server:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # It begins with the format, by which a later one can refuse this process's writes.
        self.process = f"perdure/2 {secrets.token_hex(4)} {os.getpid()}@{_host()}"[:63]
        self.channel = settings.schema
        # Long enough to outwait a frozen process that holds a lock.
        self.timeout = max(settings.patience, 3 * settings.lease)
        # The server does not notice that a client which waits for a lock has hung up, so such waits must end.
        abandoned = str(int(self.timeout * 1500))
        set_up = (_SET_UP, f'"{settings.schema}"', str(int(settings.lease * 1000)), self.process)
        # Writes go by keys, so one plan serves for all values, and planning would cost more than the rest.
        # Reads are planned each time, and so for the size that their tables have now.
        self._set_up = (*set_up, "force_custom_plan", abandoned)
        self._set_up_writing = (*set_up, "force_generic_plan", abandoned)
        self._idle = [Connection(settings)]
        self._pool_slots = threading.Semaphore(int(settings.pool))
        self._lent: set[Connection] = set()  # to open transactions
        self._writers: list[_Writer] = []
        self._down_since: float | None = None
        self._quiet_until = -math.inf
        self._closed = False
        self._pid = os.getpid()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._closed = True
        with suppress(StorageError, IndexError):
            if names := [writer.name for writer in self._writers]:
                forget = ("DELETE FROM receipts WHERE writer = ANY(?)", names)
                with closing(self._idle.pop()) as connection:
                    self.fetch_on(connection, [("SET LOCAL synchronous_commit = off",), forget], 2)
        self._close_idle()

    def mark_reachable(self) -> None:
        """Note that the server answers, so that the next outage is timed from its own start."""
        self._down_since = None

    def dedicated_connection(self) -> Connection:
        """A connection for the caller to keep: one of the pool's if the server will give no more."""
        try:
            return Connection(self.settings)
        except ConnectionLost:
            with suppress(IndexError):
                return self._idle.pop()
            raise

    def fetch(self, *statements: Statement, snapshot: bool = False) -> list[Rows]:
        """The rows of statements that are safe to send twice. With `snapshot`, they all see one committed moment."""
        begin = _BEGIN_SNAPSHOT if snapshot else _BEGIN
        return self.retry(lambda connection: self.fetch_on(connection, statements, self.timeout, begin))

    def fetch_on(
        self, connection: Connection, statements: Sequence[Statement], timeout: float, begin: Statement = _BEGIN
    ) -> list[Rows]:
        return connection.exchange([begin, self._set_up, *statements, ("COMMIT",)], timeout)[2:-1]

    def rows(self, *statement: object) -> Rows:
        return self.fetch(statement)[0]

    def try_rows(self, *statement: object) -> Rows | None:
        """One try, which does not wait out an outage. None if it failed."""
        with suppress(StorageError):
            return self._on_connection(lambda connection: self.fetch_on(connection, [statement], 2)[0])
        return None

    def once(self, *statement: object) -> Rows | None:
        """One try at a statement that needs no set-up. None if it failed, or may have."""
        with suppress(StorageError):
            return self._on_connection(lambda connection: connection.exchange([statement], self.timeout)[0])
        return None

    def start_once(self, statement: Statement, done: Callable[[Rows | None], None]) -> bool:
        """As `once`, with the running event loop to wait for the answer, which saves crossing to a thread and back.

        False if that cannot be: connecting would block, and Windows' usual loop cannot watch a socket.
        """
        if os.getpid() != self._pid or isinstance(asyncio.get_running_loop(), _CANNOT_WATCH):
            return False
        try:
            connection = self._idle.pop()
        except IndexError:
            return False

        def finish(results: list[Rows] | None) -> None:
            self._take_back(connection)
            done(results[0] if results else None)

        connection.start_exchange([statement], self.timeout, finish)
        return True

    def view(self, work: Callable[[Transaction], T]) -> T:
        """Call `work` with a transaction that sees one committed moment."""

        def attempt(connection: Connection) -> T:
            return work(Transaction(connection, self.timeout, [_BEGIN_SNAPSHOT, self._set_up], _Locks()))

        return self.retry(attempt)

    def commit_idempotent(self, work: Callable[[Transaction], None]) -> None:
        """Commit work that is safe to do twice."""

        def attempt(connection: Connection) -> None:
            work(transaction := Transaction(connection, self.timeout, [_BEGIN, self._set_up], _Locks()))
            transaction.fetch(("COMMIT",))

        self.retry(attempt)

    def transact(self, work: Callable[[Transaction], T], *, urgent: bool = False) -> T:
        """Call `work` until one call of it has been committed, and return what that call returned.

        Each transaction leaves a receipt, which tells the next try what became of a commit whose reply was lost.
        `pg_xact_status` would not do: after a crash, the id of a transaction that was lost is given to another.
        """
        writer = self._next_writer()
        receipt, wanted = (writer.name, writer.serial), _Locks()
        in_doubt: list[T] = []

        def attempt(connection: Connection) -> T:
            opening: list[Statement] = [_BEGIN, self._set_up_writing]
            if not in_doubt:
                opening.append((_RECEIPT, *receipt))
            elif connection.exchange([*opening, (_RECEIPT_AGAIN, *receipt)], self.timeout)[-1]:
                opening.clear()
            else:
                _await_standbys(connection, self.timeout)
                return in_doubt[0]
            transaction = Transaction(connection, self.timeout, opening, wanted)
            in_doubt.clear()
            in_doubt.append(work(transaction))
            # After the commit, since a transaction that notifies holds a lock of the whole server through its fsync.
            # If it fails, as it does when the server's queue is full, workers find the run by polling.
            notify = ("SELECT pg_notify(?, '')", self.channel) if transaction.notifies_workers else None
            transaction.fetch(("COMMIT",), optional=notify)
            return in_doubt[0]

        try:
            return self.retry(attempt, urgent=urgent)
        except ConnectionLost as error:
            if in_doubt:
                raise _in_doubt(error) from None
            raise
        finally:
            self._writers.append(writer)

    @contextmanager
    def open_transaction(self, lock: Statement = ()) -> Iterator[OpenTransaction]:
        """A transaction for code that cannot be called twice, so that only its beginning waits out an outage.

        With a statement that takes a `lock` it may write. Without one it sees one committed moment.
        """
        writer, held = self._next_writer() if lock else None, list[Connection]()
        receipt = (writer.name, writer.serial) if writer else ()
        # Full-text search needs bitmap scans.
        opening = [_BEGIN if lock else _BEGIN_SNAPSHOT, self._set_up, ("SET LOCAL enable_bitmapscan = on",)]

        def begin(connection: Connection) -> None:
            locking = [lock, (_RECEIPT, *receipt)] if lock else []
            if lock and not connection.is_direct:
                # Waiters would fill a pooler, and leave no connection for commits or for the holder's reads.
                locking = [(_WAIT_FOR_LOCKS, "50"), lock, (_WAIT_FOR_LOCKS, self._set_up[-1]), locking[1]]
            connection.exchange([*opening, *locking], self.timeout)
            self._lent.add(connection)
            held.append(connection)

        def was_committed(connection: Connection) -> bool:
            if connection.exchange([_BEGIN, self._set_up, (_RECEIPT_AGAIN, *receipt)], self.timeout)[-1]:
                return False
            _await_standbys(connection, self.timeout)
            return True

        try:
            with nullcontext() if lock else self._pool_slots:
                self.retry(begin, urgent=True)
                yield (transaction := OpenTransaction(held[0], self.timeout, self.settings.lease))
            if lock:
                transaction.queue(("COMMIT",))
                try:
                    transaction.send()
                except RolledBack:
                    try:
                        is_lost = not self.retry(was_committed, urgent=True)
                    except ConnectionLost as error:
                        raise _in_doubt(error) from None
                    if is_lost:
                        raise
        finally:
            self._writers += [writer] if writer else []
            for connection in held:
                self._lent.remove(connection)
                self._take_back(connection)

    def _next_writer(self) -> _Writer:
        try:
            writer = self._writers.pop()
        except IndexError:
            writer = _Writer()
        writer.serial += 1
        return writer

    def retry(self, attempt: Callable[[Connection], T], *, urgent: bool = False) -> T:
        """Retry until the server has been unreachable for `patience` seconds. From then on calls fail at once.

        An `urgent` call does not queue for a connection.
        """
        pause, began, first_lost = 0.0, time.monotonic(), math.inf
        slot: AbstractContextManager[object] = nullcontext() if urgent else self._pool_slots
        while True:
            try:
                with slot:
                    result = self._on_connection(attempt)
            except Contended:
                if time.monotonic() - began > self.timeout:
                    raise
            except ConnectionLost as error:
                self._close_idle()  # they were probably lost too
                first_lost = min(first_lost, time.monotonic())
                if pause:
                    # A server that is short of connections answers some calls, and each of those ends an outage.
                    if self._down_since is None and time.monotonic() >= self._quiet_until:
                        self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                        log.warning("Waiting up to %g seconds for the database. %s", self.settings.patience, error)
                    self._down_since = since = self._down_since or time.monotonic()
                    if time.monotonic() - min(since, first_lost) >= self.settings.patience:
                        raise
                time.sleep(pause)
                pause = min(max(2 * pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            else:
                self._down_since = None
                return result

    def _on_connection(self, attempt: Callable[[Connection], T]) -> T:
        if os.getpid() != self._pid:  # a forked child shares its sockets with the parent
            raise StorageError("This was opened before the process forked. Open a new one in each process.")
        if self._closed:
            raise StorageError(f"The connection to {self.settings} has been closed. Open it again to use it.")
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = None
        connection = connection or Connection(self.settings)
        try:
            return attempt(connection)
        finally:
            if connection not in self._lent:
                self._take_back(connection)

    def _take_back(self, connection: Connection) -> None:
        with suppress(StorageError):
            if connection.is_open and connection.in_transaction:
                connection.exchange([("ROLLBACK",)], self.timeout)
        if connection.is_open:
            self._idle.append(connection)
        if self._closed:
            self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def _in_doubt(error: ConnectionLost) -> StorageError:
    return StorageError(f"{error} The last write may have been made, so look before repeating it.")


def _await_standbys(connection: Connection, timeout: float) -> None:
    """A commit that was cut off while it waited for a standby shows on the primary, and a failover would lose it.

    The transaction that found its receipt has locked that row, so committing it waits for all that came before.
    """
    if connection.exchange([("SELECT current_setting('synchronous_standby_names')",)], timeout) != [[("",)]]:
        connection.exchange([("COMMIT",)], timeout)


def _host() -> str:
    return socket.gethostname().encode("ascii", "replace").decode()
