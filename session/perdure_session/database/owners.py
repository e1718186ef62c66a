"""The owners of work, which are processes and runs, and the search for those that have died or ended.

Work never belongs to a handle, so a token outlives every `History` that used it.
"""

import atexit
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from perdure_checkpoint.system import Owners, in_forked_child

from ..journals import OPEN, RUN_PREFIX, Caller, Journal, root_in
from .sql import TEXTS, Listed, Sql

if TYPE_CHECKING:
    from perdure_checkpoint.postgres import Server

# The rows of each table that are somebody's unfinished work.
UNFINISHED = {
    "sessions": "status = 'running'",
    "agent_runs": "status IN ('pending', 'running')",
    "workflow_runs": "status IN ('pending', 'running')",
    "team_tasks": "status = 'in_progress'",
}
_AT_WORK = " UNION ".join(f"SELECT owner FROM {t} WHERE {rows} AND owner IS NOT NULL" for t, rows in UNFINISHED.items())
_ALIVE = """INSERT INTO owners (token, process, expires) VALUES (?, ?, clock_timestamp() + make_interval(secs => ?))
ON CONFLICT (token) DO UPDATE SET expires = excluded.expires"""


class Liveness(Protocol):
    def own_token(self) -> str: ...

    def before_commit(self, con: Sql) -> None:
        """Make sure that a token which this transaction has used counts as alive once it commits."""

    def living(self, con: Sql, tokens: Collection[str]) -> set[str]: ...

    def await_signs_of_life(self) -> None:
        """Wait until it is known of each owner of unfinished work whether it has died."""

    def tidy_up(self) -> None: ...

    def close(self) -> None: ...


class Ownership:
    """Who owns the work in one history. `place` is its folder, or its connections to PostgreSQL."""

    def __init__(self, place: object, liveness: Liveness) -> None:
        self._place, self._liveness = place, liveness

    def caller(self, con: Sql) -> Caller | None:
        """The code that is calling, if it is in a run of this workspace or database."""
        for journal in OPEN.copy():
            if (caller := journal.caller()) and (self._shares_place(journal) or self._has_run(con, caller.root_id)):
                return caller
        return None

    def token(self, con: Sql) -> str:
        """The owner of the work that the calling code begins."""
        return caller.token if (caller := self.caller(con)) else self._liveness.own_token()

    def orphans(self, con: Sql, table: str) -> list[str]:
        """The ids of the table's unfinished rows whose owner is gone."""
        query = f"SELECT id, owner FROM {table} WHERE {UNFINISHED[table]} AND owner IS NOT NULL ORDER BY +number"
        owned = dict(con.execute(query).fetchall())
        gone = self._gone(con, set(owned.values()))
        return [key for key, token in owned.items() if token in gone]

    def has_orphans(self, con: Sql) -> bool:
        return bool(self._gone(con, {token for (token,) in con.execute(_AT_WORK)}))

    def _gone(self, con: Sql, tokens: set[str]) -> set[str]:
        """Processes that have died, and runs that have ended. Only a Runtime that is open here can tell of a run."""
        roots = {token: root_in(token) for token in tokens if token.startswith(RUN_PREFIX)}
        processes = tokens - roots.keys()
        gone = processes - self._liveness.living(con, processes) if processes else set()
        if roots and (journal := next(filter(self._shares_place, OPEN.copy()), None)):
            ended = journal.ended(set(roots.values()))
            gone |= {token for token, root in roots.items() if root in ended}
        return gone

    def _shares_place(self, journal: Journal) -> bool:
        if isinstance(self._place, Path) and isinstance(journal.place, Path):
            with suppress(OSError):
                return self._place.samefile(journal.place)
        return journal.place is self._place

    def _has_run(self, con: Sql, run_id: str) -> bool:
        """Two URLs may name one database, whose journal then has the run."""
        return not isinstance(self._place, Path) and bool(con.execute("SELECT 1 FROM runs WHERE id = ?", (run_id,)).get)


class _Process:
    """What this process holds. A forked child starts with nothing."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.locks: dict[Path, str] = {}
        self.leases: dict[object, _Lease] = {}


class FileLocks:
    """An owner lives for as long as it holds the lock on a file in the workspace."""

    def __init__(self, workspace: Path) -> None:
        self._folder = workspace / "owners"

    def own_token(self) -> str:
        with _process.lock:
            tokens, folder = _process.locks, self._folder
            if folder not in tokens or not (folder / tokens[folder]).exists():
                # A deleted workspace's lock can be seen by nobody, and would only hold a file descriptor.
                for gone in [known for known, token in tokens.items() if not (known / token).exists()]:
                    Owners(gone).unregister(tokens.pop(gone))
                tokens[folder] = Owners(folder).register()
            return tokens[folder]

    def before_commit(self, con: Sql) -> None:
        """The lock is held already."""

    def living(self, con: Sql, tokens: Collection[str]) -> set[str]:
        return set(filter(Owners(self._folder).is_alive, tokens))

    def await_signs_of_life(self) -> None:
        """A lock shows it at once."""

    def tidy_up(self) -> None:
        Owners(self._folder).sweep()

    def close(self) -> None:
        pass


class _Lease:
    """It is renewed on a connection of its own, and so outlasts the closing of `server`."""

    def __init__(self, server: "Server") -> None:
        from perdure_checkpoint.postgres import Leases

        self._leases = Leases(server)
        self.token, self.process = self._leases.register(), server.process
        self.users: set[DatabaseLeases] = set()

    def end(self) -> None:
        self._leases.unregister(self.token)
        self._leases.close()


class DatabaseLeases:
    """An owner lives for as long as it renews its lease in PostgreSQL, as a worker does.

    The transaction that takes work writes the lease too. Waiting there for another connection to write it would be a
    deadlock behind a pooler, whose other connections may all be waiting for this transaction's lock. It also makes a
    process that was taken for dead an owner again, of whatever recovery has not yet taken from it.
    """

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._key = server.settings.schema, *sorted(server.settings.connection.items())
        self._used: _Lease | None = None  # by the open transaction

    def own_token(self) -> str:
        with _process.lock:
            if not (lease := _process.leases.get(self._key)):
                lease = _process.leases[self._key] = _Lease(self._server)
            lease.users.add(self)
            self._used = lease
            return lease.token

    def before_commit(self, con: Sql) -> None:
        if lease := self._used:
            self._used = None
            con.execute(_ALIVE, (lease.token, lease.process, float(self._server.settings.lease)))

    def living(self, con: Sql, tokens: Collection[str]) -> set[str]:
        rows = con.execute(f"SELECT token FROM owners WHERE token IN {TEXTS}", [Listed(tokens)])
        return {token for (token,) in rows} | {self._token_if_any()}

    def await_signs_of_life(self) -> None:
        from perdure_checkpoint.postgres import Leases

        Leases(self._server).wait_for_heartbeats(f"token <> '{self._token_if_any()}' AND token IN ({_AT_WORK})")

    def tidy_up(self) -> None:
        """An expired lease is deleted by whoever finds it."""

    def close(self) -> None:
        """A lease takes a thread and a connection, so one that covers no work is given up."""
        with _process.lock:
            if lease := _process.leases.get(self._key):
                lease.users.discard(self)
                if not lease.users and self._server.try_rows(f"SELECT 1 WHERE ? IN ({_AT_WORK})", lease.token) == []:
                    _process.leases.pop(self._key).end()

    def _token_if_any(self) -> str:
        lease = _process.leases.get(self._key)
        return lease.token if lease else ""


@atexit.register
def end_leases() -> None:
    """So that nobody has to wait for them to run out."""
    while _process.leases:
        _process.leases.popitem()[1].end()


_process = _Process()
in_forked_child(_process.__init__)  # type: ignore[misc]
