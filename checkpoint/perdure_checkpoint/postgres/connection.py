"""One connection, which sends any number of statements and reads their results in one round trip.

It uses libpq's pipeline mode through `psycopg.pq`. psycopg's own pipeline cannot time out, and logs a warning of its
own whenever the server goes away.

Statements are prepared only on a connection that is known to be direct. A pooler may hand each transaction to another
session, so nothing is left in one.
"""

import asyncio
import re
import selectors
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, TypeAlias

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer

from ..errors import StorageError, ValueRefused
from .settings import Settings
from .values import dump

Statement: TypeAlias = tuple[Any, ...]  # SQL, then its values
Rows: TypeAlias = list[Any]
# An exchange under way. It yields each time that it must wait for the socket, with whether it has more to write.
_Steps: TypeAlias = Generator[bool, None, list[Rows]]

# By SQLSTATE: the connection failed, the server is stopping or starting, it ended an idle transaction, it has become
# a standby, or it has no connection to spare.
_LOST = ("08", "57P", "25P03", "25P04", "25006", "53300")
_REMEDIES = {
    "42501": "Grant the role that privilege, or let it own the schema.",
    "53100": "Free some of the server's disk space and try again.",
    "42P01": "Its tables were dropped while in use. Restore them from a backup.",
}
_MOST_PREPARED = 200
_names = count()
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class ConnectionLost(StorageError):
    """The connection is gone. Another may work."""


class Contended(StorageError):
    """The transaction gave way to another, and should be tried again."""


class Denied(StorageError):
    """The role lacks a privilege."""


_KINDS: dict[type[StorageError], tuple[str, ...]] = {
    Contended: ("55P03", "40P01", "40001"),
    Denied: ("42501",),
    ValueRefused: ("22", "23", "54000", "42804"),
}


class Connection:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        try:
            self._driver = psycopg.connect(autocommit=True, **settings.connection)
        except psycopg.Error as error:
            cause = str(error)
        else:
            self._pg, self._loader = self._driver.pgconn, Transformer(self._driver)
            self._pg.enter_pipeline_mode()
            self._selector = _Selector()
            self._key = self._selector.register(self._pg.socket, selectors.EVENT_READ)
            self._prepared: dict[Statement, bytes] = {}
            self.is_direct = False
            self.changes = 0  # rows that the last statement changed
            # A pooler has to make up the process id that it announces.
            found = self.exchange([("SELECT pg_backend_pid()",)], max(settings.patience, 10))
            self.is_direct = found == [[(self._pg.backend_pid,)]]
            return
        raise self._lost(cause)  # outside `except`, because the driver's error holds the password

    @property
    def socket(self) -> int:
        return self._key.fd

    @property
    def is_open(self) -> bool:
        return self._pg.status == pq.ConnStatus.OK

    @property
    def in_transaction(self) -> bool:
        return self._pg.transaction_status in (pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR)

    def close(self) -> None:
        self._driver.close()

    def exchange(
        self, statements: Sequence[Statement], timeout: float, optional: Statement | None = None
    ) -> list[Rows]:
        """The rows of each statement. Outside BEGIN they make up one transaction. `timeout` is for silence.

        `optional` follows statements that end with COMMIT, and its outcome is ignored.
        """
        steps = self._steps(statements, optional)
        try:
            has_more = next(steps)
            while True:
                has_more = next(steps) if self._is_ready(has_more, timeout) else steps.throw(_silence(timeout))
        except StopIteration as end:
            rows: list[Rows] = end.value
            return rows
        finally:
            steps.close()

    def start_exchange(
        self, statements: Sequence[Statement], timeout: float, done: Callable[[list[Rows] | None], None]
    ) -> None:
        """As `exchange`, but the running event loop does the waiting. `done` gets the rows, or None for any failure."""
        _OnLoop(self._steps(statements), self.socket, timeout, done).step()

    def was_notified(self) -> bool:
        """Take the notifications that have come, without waiting."""
        try:
            self._pg.consume_input()
        except psycopg.OperationalError:
            self.close()
            return True
        return bool(list(iter(self._pg.notifies, None)))

    def _steps(self, statements: Sequence[Statement], optional: Statement | None = None) -> _Steps:
        """Any failure but a statement's own closes the connection, and so does abandoning the exchange."""
        try:
            preparing = self._queue([*statements, optional] if optional else statements)
            results = self._without_preparations((yield from self._results()), preparing)
        except BaseException as error:
            self.close()
            if not isinstance(error, psycopg.OperationalError | TimeoutError):
                raise
            cause = str(error)
        else:
            self.changes = (results[-1].command_tuples or 0) if results else 0
            return [self._rows(result) for result in (results[: len(statements)] if optional else results)]
        raise self._lost(cause)

    def _queue(self, statements: Sequence[Statement]) -> list[Statement | None]:
        """Give statements to libpq. For each result to come, return the statement that it prepares, or None."""
        pg, preparing = self._pg, list[Statement | None]()
        for sql, *values in statements:
            dumped, types, formats = zip(*map(dump, values), strict=True) if values else ((), (), ())
            name = self._prepared.get(key := (sql, *types))
            if not name and values and self.is_direct and len(self._prepared) < _MOST_PREPARED:
                name = self._prepared[key] = b"s%d" % next(_names)
                pg.send_prepare(name, _translated(sql), types)
                preparing.append(key)
            if name:
                pg.send_query_prepared(name, dumped, formats, pq.Format.BINARY)
            else:
                pg.send_query_params(_translated(sql), dumped, types, formats, pq.Format.BINARY)
            preparing.append(None)
        return preparing

    def _results(self) -> Generator[bool, None, list[pq.abc.PGresult]]:
        pg = self._pg
        pg.pipeline_sync()
        while pg.flush():
            yield True
            pg.consume_input()
        results: list[pq.abc.PGresult] = []
        while self.is_open:
            if pg.is_busy():
                yield False
                pg.consume_input()
            elif (result := pg.get_result()) is not None:
                if result.status == pq.ExecStatus.PIPELINE_SYNC:
                    return results
                results.append(result)
        raise psycopg.OperationalError("the server closed the connection")

    def _without_preparations(
        self, results: list[pq.abc.PGresult], preparing: list[Statement | None]
    ) -> list[pq.abc.PGresult]:
        """The results of the statements themselves. One that could not be prepared is forgotten."""
        kept = []
        # There is one result more, an error, if a transaction with no BEGIN fails as it commits.
        for result, prepared in zip(results, [*preparing, None], strict=False):
            if prepared and result.status != pq.ExecStatus.COMMAND_OK:
                del self._prepared[prepared]
            if not prepared or result.status == pq.ExecStatus.FATAL_ERROR:
                kept.append(result)
        return kept

    def _is_ready(self, to_write: bool, timeout: float) -> bool:
        events = selectors.EVENT_READ | selectors.EVENT_WRITE * to_write
        if events != self._key.events:
            self._key = self._selector.modify(self._key.fd, events)
        return bool(self._selector.select(timeout))

    def _rows(self, result: pq.abc.PGresult) -> Rows:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise self._error_of(result)
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        rows: Rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        return rows

    def _error_of(self, result: pq.abc.PGresult) -> StorageError:
        state = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"08").decode()
        text = (result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message).decode(errors="replace")
        if state.startswith(_LOST):
            self.close()
            return self._lost(text)
        kind = next((kind for kind, states in _KINDS.items() if state.startswith(states)), StorageError)
        remedy = _REMEDIES.get(state, "The server's log says more.")
        return kind(f"Cannot use {self._settings}: {self._settings.scrub(text)}. {remedy}")

    def _lost(self, cause: str) -> ConnectionLost:
        remedy = "Check the URL, and that the server is up."
        if "read-only" in cause:  # by its words, since libpq gives no SQLSTATE for a failure to connect
            remedy = "Name the primary in the URL, alone or among its standbys."
        elif re.search("too many (clients|connections)|connection slots", cause):
            remedy = "Lower pool in the URL, allow more connections, or use a pooler."
        return ConnectionLost(f"Cannot reach {self._settings}: {self._settings.scrub(cause)}. {remedy}")


class _OnLoop:
    """Takes an exchange through its steps as the running event loop finds the socket ready."""

    def __init__(self, steps: _Steps, socket: int, timeout: float, done: Callable[[list[Rows] | None], None]) -> None:
        self._steps, self._socket, self._timeout, self._done = steps, socket, timeout, done
        self._loop = asyncio.get_running_loop()

    def step(self, is_late: bool = False) -> None:
        try:
            self._has_more = self._steps.throw(_silence(self._timeout)) if is_late else next(self._steps)
            self._loop.add_reader(self._socket, self._wake)
        except StopIteration as end:
            rows = end.value
        except Exception:
            self._steps.close()
            rows = None
        else:
            if self._has_more:
                self._loop.add_writer(self._socket, self._wake)
            self._timer = self._loop.call_later(self._timeout, self._wake, True)
            return
        self._done(rows)

    def _wake(self, is_late: bool = False) -> None:
        # The loop lets go of the socket first, since a failure closes it and its number may then be given to another.
        self._timer.cancel()
        self._loop.remove_reader(self._socket)
        if self._has_more:
            self._loop.remove_writer(self._socket)
        self.step(is_late)


def _silence(seconds: float) -> TimeoutError:
    return TimeoutError(f"it has not answered for {seconds:g} seconds")


@lru_cache(maxsize=512)
def _translated(sql: str) -> bytes:
    """SQL is written as for SQLite, so that the backends can share it: with ? or ?1 for a value, and perhaps hints."""
    numbers = count(1)
    sql = re.sub(r"INDEXED BY \w+", "", sql).replace("AS BLOB", "AS bytea")
    # A plus keeps the planner off a column's indexes. One that was empty when last analysed looks free to scan.
    sql = re.sub(r"\+(status|thread|graph|owner)\b", r"(\1 || '')", sql).replace("min(+n)", "min(n + 0)")
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", sql).encode()
