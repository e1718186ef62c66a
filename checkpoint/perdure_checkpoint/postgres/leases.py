"""Liveness by lease. An owner lives for as long as it has a row in `owners`, and only another process removes that.

So a death is final, and a lease that runs out while nobody looks costs nothing. Leases are renewed from a thread and a
connection of their own, which a busy event loop or a full pool cannot hold up.
"""

import logging
import threading
import time
import uuid
from typing import Any

from ..errors import StorageError
from ..system import uptime
from .connection import Connection, Denied, Statement
from .server import Server

log = logging.getLogger("perdure")

_RENEWALS_PER_LEASE = 4
_TRUSTED_SHARE = 0.9  # of a lease, since the two clocks need not run at one rate
_RETRY_SECONDS = 0.1
_SECONDS_BETWEEN_WARNINGS = 60

_REGISTER = """INSERT INTO owners SELECT unnest(?::text[]), ?, clock_timestamp() + make_interval(secs => ?)
ON CONFLICT DO NOTHING"""
_RENEW = """UPDATE owners SET expires = clock_timestamp() + make_interval(secs => ?) WHERE token = ANY(?::text[])
RETURNING token"""
_WAIT_AT_MOST = "SELECT set_config('lock_timeout', ?, true)"  # or each try that was given up would keep a connection
_UNREGISTER = "DELETE FROM owners WHERE token = ANY(?::text[])"
_REAP = """WITH dead AS (
    DELETE FROM owners WHERE token IN (SELECT token FROM owners WHERE expires < now() AND {} FOR UPDATE SKIP LOCKED)
    RETURNING process
) SELECT {} FROM dead"""
_SERVER_HAS_BEEN_UP = "pg_postmaster_start_time() < now() - make_interval(secs => ?)"
# The server ends a transaction that idles for a lease, but not one whose process froze in the middle of a message.
_END_SESSIONS = """(SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE application_name = process AND usename = current_user)"""


class Leases:
    def __init__(self, server: Server) -> None:
        self._server, self._lease = server, server.settings.lease
        self._lock = threading.Lock()
        self._renewal_lock = threading.Lock()  # or a token could be inserted after it was deleted
        self._new: set[str] = set()  # not known to have a row yet
        self._valid_until: dict[str, float] = {}
        self._left: set[str] = set()
        self._changed = threading.Event()
        self._thread: threading.Thread | None = None
        self._last_renewal: float | None = None
        self._reap_from = 0.0
        self._opened = uptime()
        self._sees_server_start = self._may_end_sessions = True  # until the server refuses

    def register(self) -> str:
        token = uuid.uuid4().hex
        with self._lock:
            self._new.add(token)
            self._valid_until[token] = 0
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="perdure-lease", daemon=True)
                self._thread.start()
        self._changed.set()
        return token

    def unregister(self, token: str) -> None:
        with self._lock:
            self._new.discard(token)
            if self._valid_until.pop(token, None) is not None:
                self._left.add(token)
        self._changed.set()

    def has_lease(self, token: str) -> bool:
        return uptime() < self._valid_until.get(token, 0)

    def has_left(self, token: str) -> bool:
        return token in self._left

    def is_alive(self, token: str) -> bool:
        return bool(self._server.rows("SELECT 1 FROM owners WHERE token = ?", token))

    def wait_for_heartbeats(self, which: str) -> None:
        """Wait until each other owner that fits the condition has renewed its lease or been taken for dead."""
        query = f"SELECT token, expires::text FROM owners WHERE process <> ? AND {which}"

        def leases() -> set[Any]:
            self._server.retry(self._reap)
            return set(self._server.rows(query, self._server.process))

        silent = leases()
        while silent:
            time.sleep(0.05)
            silent &= leases()

    def publish(self) -> None:
        """Write pending registrations now, or another process could see a token with no row and take it for dead."""
        if self._new or self._left:
            self._server.retry(self._renew, urgent=True)

    def close(self) -> None:
        """Wait a little for tokens that have left to be removed. Others are renewed until they leave."""
        if (thread := self._thread) and not self._valid_until:
            thread.join(2)

    def _reap(self, connection: Connection) -> None:
        """Remove the owners whose leases have run out, but not just after an outage, which may be the cause.

        Some servers revoke the functions that this uses, and it then does without them.
        """
        in_touch = self._last_renewal is None or uptime() - self._last_renewal < self._lease / 2
        if not in_touch or uptime() < self._reap_from:
            return
        sees_start, ends_sessions = self._sees_server_start, self._may_end_sessions
        sql = _REAP.format(_SERVER_HAS_BEEN_UP if sees_start else "true", _END_SESSIONS if ends_sessions else "1")
        if not (denial := self._denial(connection, (sql, self._lease) if sees_start else (sql,))):
            return
        if sees_start and self._denial(connection, (f"SELECT {_SERVER_HAS_BEEN_UP}", self._lease)):
            # All that is known then is that the server has been up since this process reached it.
            self._reap_from, self._sees_server_start = self._opened + self._lease, False
        elif ends_sessions:
            self._may_end_sessions = False
            log.info("The sessions of dead workers will not be ended. %s", denial)
        else:
            raise denial
        self._reap(connection)

    def _denial(self, connection: Connection, statement: Statement) -> Denied | None:
        """Commit a statement, or return the error if the role may not."""
        try:
            self._server.fetch_on(connection, [statement], self._lease)
        except Denied as error:
            connection.exchange([("ROLLBACK",)], self._lease)
            return error
        return None

    def _serve(self) -> None:
        connection: Connection | None = None
        warn_from = uptime() + self._lease / 2
        try:
            while True:
                self._changed.clear()
                try:
                    connection = connection or self._server.dedicated_connection()
                    self._heartbeat(connection)
                    pause, failed = self._lease / _RENEWALS_PER_LEASE, False
                    warn_from = uptime() + self._lease / 2
                except StorageError as error:
                    level = logging.DEBUG
                    if uptime() >= warn_from:
                        level, warn_from = logging.WARNING, uptime() + _SECONDS_BETWEEN_WARNINGS
                    log.log(level, "Cannot renew this process's lease, or check those of others. %s", error)
                    if connection:
                        connection.close()
                    connection, pause, failed = None, _RETRY_SECONDS, True
                with self._lock:
                    if not self._valid_until and (failed or not self._left):
                        self._thread = None
                        return
                self._changed.wait(pause)
        finally:
            if connection:
                connection.close()

    def _renew(self, connection: Connection) -> None:
        with self._renewal_lock:
            with self._lock:
                new, tokens, left = list(self._new), list(self._valid_until), list(self._left)
            lease, valid_until = self._lease, uptime() + _TRUSTED_SHARE * self._lease
            changes = [(_UNREGISTER, left), (_REGISTER, new, self._server.process, lease), (_RENEW, lease, tokens)]
            *_, renewed = self._server.fetch_on(connection, [(_WAIT_AT_MOST, str(int(lease * 1500))), *changes], lease)
            with self._lock:
                self._new.difference_update(new)
                self._left.difference_update(left)
                self._valid_until |= {token: valid_until for (token,) in renewed if token in self._valid_until}

    def _heartbeat(self, connection: Connection) -> None:
        self._renew(connection)
        self._server.mark_reachable()
        # After a gap, the others get a whole lease to come back in, since it may have kept them out too.
        if self._last_renewal is not None and uptime() - self._last_renewal >= self._lease / 2:
            self._reap_from = uptime() + self._lease
        self._last_renewal = uptime()
        if self._valid_until:
            self._reap(connection)
