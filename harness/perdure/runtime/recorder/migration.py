"""Brings a machine's old history file into its fleet's history, leaving out the threads that were deleted.

file:DIGEST  a cursor for each file that is in, so that it is not read again
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from hashlib import blake2b
from pathlib import Path

import apsw

from perdure_checkpoint.errors import InvalidInput, RolledBack, StorageError, ValueRefused
from perdure_checkpoint.postgres import copied_so_far
from perdure_checkpoint.storage import Backend, RunRow
from perdure_checkpoint.system import no_fork
from perdure_session.database import stamp
from perdure_session.mirror import (
    Merge,
    Mirror,
    OldFile,
    Step,
    copy_tables,
    deleted_name,
    earlier_run,
    erase,
    foreign_tables,
    is_empty,
)

from .entries import moment
from .eraser import Eraser
from .hint import ERASURES, history_path

log = logging.getLogger("perdure")

_BATCH, _LOOKED_UP = 100, 1000
_BAD_ROW = (ValueError, TypeError, LookupError, apsw.Error, InvalidInput, ValueRefused)


class Migration:
    """One try at one file. It raises `StorageError` if the fleet's database fails, and warns of a fault of the file."""

    def __init__(self, workspace: Path, backend: Backend, fleet: Mirror) -> None:
        self._workspace, self._backend, self._fleet = workspace, backend, fleet
        self._eraser = Eraser(backend, fleet)
        self._cursor = _cursor_for(history_path(workspace))
        self._runs: dict[str, tuple[str, str]] = {}  # the thread and start of each run in the file
        self._living: dict[str, str] = {}  # the thread of each of those that the fleet's journal has
        self._threads: set[str] = set()
        self._erasures: int | None = None
        self._last_deletion = 0

    def copy_whole(self) -> bool:
        """Copy the file as it is, unless the fleet's history has been written to. Say whether it is now in."""
        if self._fleet.cursor(self._cursor):
            return True
        with closing(OldFile(self._workspace)) as old, self._fleet.with_transaction() as con:
            if not is_empty(con):
                return False
            copy_tables(old.con, con)
            self._fleet.set_cursors({self._cursor: 1})
            _warn_of_rest(old)
        return True

    def merge(self, catch_up: Callable[[], None], must_stop: Callable[[], bool]) -> None:
        """Add what only the file has. If it stops midway, a later try goes on."""
        copied = copied_so_far(self._workspace)
        if copied == "nothing":
            log.warning(
                "A copy of %s was cut short, so its history is not read. Run `perdure copy` again.", self._workspace
            )
        if copied in ("nothing", "all") or self._fleet.cursor(self._cursor):
            return
        own_runs = [] if copied else _runs_of_own_journal(self._workspace / "checkpoints.db")
        if own_runs is None:
            return
        try:
            old = OldFile(self._workspace)
        except StorageError as error:
            log.warning("This machine's old history was not brought into the database. %s", error)
            return
        with closing(old):
            self._runs, self._threads = old.runs(), old.threads()
            for id in own_runs:
                self._runs.pop(id, None)  # it is missing from the fleet's journal without having been deleted
            self._drop_deleted(old)
            catch_up()
            for step, ids in Merge(old, self._fleet, self._living).steps():
                batches = deque(ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))
                while batches:
                    if must_stop():
                        return
                    batches.extendleft(reversed(self._write(old, step, batches.popleft())))
                    time.sleep(0.005)  # so that other writers get a turn
            self._finish(old)

    def _write(self, old: OldFile, step: Step, ids: list[str]) -> list[list[str]]:
        """Merge one batch. Return the batches to try again, which have one id each if some row cannot be taken."""
        try:
            with self._fleet.with_transaction() as con:
                if self._fleet.cursor(ERASURES) != self._erasures:
                    self._follow_deletions(old)
                step(con, ids)
        except RolledBack:  # by a restart of the server
            return [ids]
        except _BAD_ROW:
            if len(ids) > 1:
                return [[id] for id in ids]
            log.debug("Some rows of %s cannot be read.", old.path, exc_info=True)
            old.is_damaged = True
        return []

    def _drop_deleted(self, old: OldFile) -> None:
        """Version 1 kept no note of a deletion, so a run that the journal lacks is taken to have been deleted."""
        self._last_deletion = max((run.n for run in self._backend.deletions(0)), default=0)
        ids = list(self._runs)
        for start in range(0, len(ids), _LOOKED_UP):
            rows = self._backend.runs_by_id(ids[start : start + _LOOKED_UP]).values()
            self._living |= {row.id: row.thread for row in rows if _start(row) == self._runs[row.id][1]}
        deleted = self._runs.keys() - self._living
        threads = {self._runs[id][0] for id in deleted}
        # A name that was used again keeps the rows that began with its new thread, or later.
        used_again = {name: _start(runs[-1]) for name in threads if (runs := self._backend.runs(thread=name))}
        self._erase(old, deleted, threads, old.begun_since(used_again))
        old.drop_earlier_runs()

    def _follow_deletions(self, old: OldFile) -> None:
        """Drop what the fleet has deleted. It holds history's lock, so the eraser will see to any later deletion."""
        erasures, deletions = self._fleet.cursor(ERASURES), self._backend.deletions(self._last_deletion)
        deleted = {run.run_id: self._living.pop(run.run_id) for run in deletions if run.run_id in self._living}
        threads = self._eraser.erased_among(self._threads) | set(deleted.values())
        self._erase(old, deleted, threads, ())
        self._threads -= threads
        self._erasures, self._last_deletion = erasures, deletions[-1].n if deletions else self._last_deletion

    def _erase(self, old: OldFile, runs: Collection[str], threads: set[str], spared: Collection[str]) -> None:
        if not runs and not threads:
            return
        ids = list(runs)
        used_again = {
            id for at in range(0, len(ids), _LOOKED_UP) for id in self._backend.runs_by_id(ids[at : at + _LOOKED_UP])
        }

        def rename(id: str) -> str:
            return earlier_run(id) if id in used_again else id if id in self._runs else deleted_name(old, id)

        parents = {id: old.con.execute("SELECT parent_session_id FROM sessions WHERE id = ?", (id,)).get for id in ids}
        living = [id for id, thread in self._living.items() if thread in threads]
        with old.con:
            erase(old.con, parents, threads, [*spared, *living], (), rename)

    def _finish(self, old: OldFile) -> None:
        with self._fleet.with_transaction():
            is_first = not self._fleet.cursor(self._cursor)  # of this machine's processes
            self._fleet.set_cursors({self._cursor: 1})
        if is_first and not _warn_of_rest(old):
            gone = len(self._runs) - len(self._living)
            but = f", apart from {gone} of its runs, which the database no longer has" if gone else ""
            log.warning("The history in %s is now in the database%s. That file can be deleted.", old.path, but)


def _warn_of_rest(old: OldFile) -> bool:
    """Warn of what the file has that could not be brought in, and say whether there is any."""
    if old.is_damaged:
        log.warning("%s is damaged. What could be read of it is now in the database. Keep it for the rest.", old.path)
    if tables := foreign_tables(old.con):
        log.warning(
            "The history in %s is now in the database. Keep it for your own tables: %s.", old.path, ", ".join(tables)
        )
    return old.is_damaged or bool(tables)


def _cursor_for(path: Path) -> str:
    """It changes when the file does. Such a file is read again, and its receipts keep out what was in it before."""
    parts: list[object] = [os.path.realpath(path)]
    for file in (path, Path(f"{path}-wal")):
        with suppress(OSError):
            if (found := file.stat()).st_size:  # reading may leave an empty log behind
                parts += (found.st_ino, found.st_size, found.st_mtime_ns)
    return f"file:{blake2b(ascii(parts).encode(), digest_size=16).hexdigest()}"


def _runs_of_own_journal(journal: Path) -> list[str] | None:
    """None if this version has used it. That is a SQLite workspace, which only `copy` moves."""
    if not journal.exists():
        return []
    with no_fork, closing(apsw.Connection(str(journal), flags=apsw.SQLITE_OPEN_READONLY)) as con:
        con.set_busy_timeout(5000)
        return None if con.pragma("user_version") > 1 else [id for (id,) in con.execute("SELECT id FROM runs")]


def _start(run: RunRow) -> str:
    return stamp(moment(run.created_at))
