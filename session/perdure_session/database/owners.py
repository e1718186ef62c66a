"""This process as an owner of work, and the search for owners that have died.

Work belongs to the process and not to a handle, so a token outlives every `History` that used it.
"""

import atexit
import threading
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from perdure_checkpoint.system import Owners, in_forked_child

from .sql import TEXTS, Listed, Sql

if TYPE_CHECKING:
    from perdure_checkpoint.postgres import Leases, Server

# The rows of each table that are somebody's unfinished work.
UNFINISHED = {
    "sessions": "status = 'running'",
    "agent_runs": "status IN ('pending', 'running')",
    "workflow_runs": "status IN ('pending', 'running')",
    "team_tasks": "status = 'in_progress'",
}
_AT_WORK = " UNION ".join(f"SELECT owner FROM {t} WHERE {rows} AND owner IS NOT NULL" for t, rows in UNFINISHED.items())


class Liveness(Protocol):
    def own_token(self) -> str: ...

    def living(self, con: Sql, tokens: Collection[str]) -> set[str]: ...

    def await_signs_of_life(self) -> None:
        """Wait until it is known of each owner of unfinished work whether it has died."""

    def tidy_up(self) -> None: ...

    def close(self) -> None: ...


def orphans(con: Sql, liveness: Liveness, table: str) -> list[str]:
    """The ids of the table's unfinished rows whose owner has died."""
    query = f"SELECT id, owner FROM {table} WHERE {UNFINISHED[table]} AND owner IS NOT NULL ORDER BY +number"
    owned = dict(con.execute(query).fetchall())
    living = liveness.living(con, set(owned.values())) if owned else set()
    return [key for key, token in owned.items() if token not in living]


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

    def living(self, con: Sql, tokens: Collection[str]) -> set[str]:
        return set(filter(Owners(self._folder).is_alive, tokens))

    def await_signs_of_life(self) -> None:
        """A lock shows it at once."""

    def tidy_up(self) -> None:
        Owners(self._folder).sweep()

    def close(self) -> None:
        pass


class _Lease:
    def __init__(self, server: "Server", leases: "Leases") -> None:
        self.server, self.leases, self.token = server, leases, leases.register()
        self.users: set[DatabaseLeases] = set()

    def end(self) -> None:
        self.leases.unregister(self.token)
        self.leases.close()
        self.server.close()


class DatabaseLeases:
    """An owner lives for as long as it renews its lease in PostgreSQL, as a worker does."""

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._key = server.settings.schema, *sorted(server.settings.connection.items())

    def own_token(self) -> str:
        from perdure_checkpoint.postgres import Leases, Server

        with _process.lock:
            if not (lease := _process.leases.get(self._key)):
                server = Server(self._server.settings)  # its own, since it outlasts this one
                lease = _process.leases[self._key] = _Lease(server, Leases(server))
            lease.users.add(self)
            lease.leases.publish()
            if not lease.leases.has_lease(lease.token) and not lease.leases.is_alive(lease.token):
                lease.leases.unregister(lease.token)  # this process was taken for dead, and goes on as a new owner
                lease.token = lease.leases.register()
                lease.leases.publish()
            return lease.token

    def living(self, con: Sql, tokens: Collection[str]) -> set[str]:
        return {token for (token,) in con.execute(f"SELECT token FROM owners WHERE token IN {TEXTS}", [Listed(tokens)])}

    def await_signs_of_life(self) -> None:
        from perdure_checkpoint.postgres import Leases

        lease = _process.leases.get(self._key)
        (lease.leases if lease else Leases(self._server)).wait_for_heartbeats(f"token IN ({_AT_WORK})")

    def tidy_up(self) -> None:
        """An expired lease is deleted by whoever finds it."""

    def close(self) -> None:
        """A lease takes a thread and a connection, so one that covers no work is given up."""
        with _process.lock:
            if (lease := _process.leases.get(self._key)) and self in lease.users:
                lease.users.remove(self)
                if not lease.users and lease.server.try_rows(f"SELECT 1 WHERE ? IN ({_AT_WORK})", lease.token) == []:
                    _process.leases.pop(self._key).end()


@atexit.register
def end_leases() -> None:
    """So that nobody has to wait for them to run out."""
    while _process.leases:
        _process.leases.popitem()[1].end()


_process = _Process()
in_forked_child(_process.__init__)  # type: ignore[misc]
