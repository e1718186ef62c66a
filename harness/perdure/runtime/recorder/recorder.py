"""Writes history and the ledger behind the journal, in batches, on a thread of its own. No run ever waits for it.

The session package is imported when it is first needed, which keeps `import perdure` and opening a Runtime cheap.

In a fleet every process that commits does this, and they take turns at history's write lock. Any call to
PostgreSQL may take as long as an outage does, so neither a fork, nor the metrics, nor closing waits for the copying.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import apsw

from perdure_checkpoint.errors import RolledBack, StorageError
from perdure_checkpoint.storage import Backend, Labels
from perdure_checkpoint.system import create_private_folder, no_fork

from .hint import HINT, history_path, is_at_end
from .migrator import Migrator

if TYPE_CHECKING:
    from perdure_session.database import Place
    from perdure_session.mirror import Mirror

    from .copier import Copier
    from .eraser import Eraser
    from .owning_runs import OwningRuns

T = TypeVar("T")
log = logging.getLogger("perdure")

BATCH_SECONDS, _LONGEST_REST = 1.0, 2.0
_RETRY_SECONDS, _IDLE_SECONDS = 1.0, 5.0
_CLOSING_SECONDS = 5.0  # the longest that closing waits for PostgreSQL
_MOST_TURNS_GIVEN = 5
# On SQLite, each try waits a fifth of a second for the write lock.
_TRIES, _TRIES_WHEN_HURRIED, _TRIES_BEFORE_WARNING = 25, 10, 4


class Recorder:
    """Every method but `wake` blocks."""

    def __init__(self, workspace: Path, backend: Backend, clock: Callable[[], float]) -> None:
        self.workspace = workspace
        self._backend, self._clock = backend, clock
        self._lock, self._starting = threading.Lock(), threading.Lock()
        self._copier: Copier | None = None
        self._thread: threading.Thread | None = None
        self._woken, self._closing = threading.Event(), threading.Event()
        self._closed = self._must_look_for_orphans = False
        self._owning_runs: OwningRuns | None = None
        self._workers = self._turns_given = 0
        self._opened_at = time.monotonic()
        self._stop_at = math.inf
        self._takes_writes = False
        self._warned = self._warned_of_deleted_bytes = False
        self._damaged_threads: set[str] = set()
        self.place: Place = backend.server or workspace
        self._migrator = Migrator(workspace, backend, lambda: self._attempt(self._catch_up, _TRIES))
        self._migrator.start()

    def wake(self) -> None:
        """Say that something was committed. The engine calls this after each commit, so it does next to nothing."""
        if not self._woken.is_set():
            self._woken.set()
            self._show_runs_to_ledger()  # no node executes before its run's first commit
            with self._starting:
                if self._thread is None and not self._closing.is_set():
                    self._thread = threading.Thread(target=self._serve, name="perdure-history", daemon=True)
                    self._thread.start()

    @contextmanager
    def keeping_up(self) -> Iterator[None]:
        """For a worker, which also copies what dead processes left, and releases their claims. It does not block."""
        self._workers += 1
        self.wake()
        try:
            yield
        finally:
            self._must_look_for_orphans = True  # once more, since it may have been too brief for a pass
            self._workers -= 1
            self.wake()

    def catch_up(self) -> None:
        """Copy all that has been committed, or raise `StorageError`. A standby is left as it is."""

        def catch_up(copier: "Copier") -> None:
            self._takes_writes = self._takes_writes or not copier.history.is_read_only()
            if self._takes_writes:
                self._catch_up(copier)

        self._show_runs_to_ledger()
        self._migrator.finish()
        self._attempt(catch_up, _TRIES)

    def erase(self, thread: str) -> bool:
        """Finish a deletion. Return whether history had rows under this name that the journal knew nothing of."""

        def erase(copier: "Copier") -> bool:
            copier.eraser.follow_journal()
            return copier.eraser.erase_thread(thread)

        found = self._attempt(erase, _TRIES)
        self._overwrite(lambda eraser: eraser.is_small() or eraser.has_rested(), _TRIES)
        return found

    def erase_tasks(self, labels: Labels) -> None:
        """Those that a user's runs put on any board. It comes first, since only the runs say whose they are."""
        self._attempt(self._catch_up, _TRIES)
        self._attempt(lambda copier: copier.history.erase_tasks(labels), _TRIES)

    def erase_labelled(self, labels: Labels) -> None:
        """Finish an erasure. Unlike a deletion, it returns only when the files have been rewritten."""

        def erase(copier: "Copier") -> bool:
            copier.eraser.erase_labelled(labels)
            return not copier.eraser.must_overwrite() or copier.eraser.overwrite()

        if not self._attempt(erase, _TRIES):
            raise StorageError(
                f"The rows are deleted, but their bytes stay in {self.workspace} while a reader holds a transaction "
                "open. End that reader, and erase again."
            )

    def secure(self) -> int:
        """Catch up if that can be done, and return the offset up to which the journal's records are safe to remove."""
        with self._warning_on_failure():
            self._attempt(self._catch_up, _TRIES_WHEN_HURRIED)
        with self._warning_on_failure():
            return self._attempt(lambda copier: copier.offset(), 1, ends_outage=False)
        return 0

    def copied_offset(self) -> int:
        """The journal's offset up to which history has been copied. It does not catch up."""
        if self._backend.server:
            return int(self._beside_copying(lambda history: history.cursor(HINT) or [0])[0])
        return self._attempt(lambda copier: copier.offset(), 1, ends_outage=False)

    def release_claims(self) -> None:
        """Release dead processes' claims in the ledger, unless it is busy. Runs about to be recovered may want them."""
        try:
            self._recover_orphans(1)
        except StorageError as error:
            log.debug("The ledger's recovery will follow that of the runs. %s", error)

    def recover(self) -> None:
        self._migrator.recover_afterwards()
        with self._warning_on_failure():
            self._attempt(self._catch_up_until_closed, _TRIES_WHEN_HURRIED)
            self._recover_orphans(_TRIES_WHEN_HURRIED)
            self._overwrite(lambda eraser: True, _TRIES_WHEN_HURRIED)

    def rebuild(self) -> int:
        from perdure_session.mirror import find_damage, replace_damaged

        with self._lock:
            self._close_file()
            if not self._backend.server and find_damage(self.workspace):
                log.warning("The damaged history file was kept as %s.", replace_damaged(self.workspace))
        return self._attempt(lambda copier: copier.rebuild(), _TRIES)

    def backup(self, workspace: Path) -> None:
        """Copy history into another workspace. The journal is worth a backup even when history's file is damaged."""
        if self._backend.server:
            with no_fork:
                from perdure_session.mirror import copy_history
            self._migrator.finish()
            self.secure()
            return copy_history(self.place, workspace)
        self.secure()
        create_private_folder((copy := history_path(workspace)).parent)
        try:
            self._attempt(lambda copier: copier.history.backup(copy), 1, ends_outage=False)
        except StorageError as error:
            copy.unlink(missing_ok=True)
            log.warning("The backup has no history, and will rebuild its runs' from their journals. %s", error)

    def verify(self) -> list[str]:
        from perdure_session.mirror import find_damage

        try:
            has_file = not self._backend.server and history_path(self.workspace).exists()
            found = find_damage(self.workspace) if has_file else []
        except StorageError as error:
            return [str(error)]
        return [f"History is damaged: {line}. `perdure rebuild-history` repairs it." for line in found]

    def close(self) -> None:
        """Copy what is left, and stop."""
        if self._closing.is_set():
            return
        try:
            self._stop()
        finally:
            if self._owning_runs:
                self._owning_runs.close()

    def _stop(self) -> None:
        self._migrator.close()
        with self._starting:
            self._closing.set()
        self._woken.set()
        if self._backend.server:
            return self._leave_fleet()
        if self._thread:
            self._thread.join()
        with self._warning_on_failure():
            if self._thread or not is_at_end(self._backend, self.workspace):
                self._attempt(self._catch_up, _TRIES_WHEN_HURRIED)
                self._overwrite(lambda eraser: True, _TRIES_WHEN_HURRIED)
                self._look_for_orphans(_TRIES_WHEN_HURRIED)
        with self._lock:
            self._closed = True
            self._close_file()

    def _leave_fleet(self) -> None:
        """Give the thread a little time for its last pass. What it leaves, any worker or reader will copy.

        A backlog is the whole fleet's, so a process spends no longer on one than it has been open.
        """
        now = time.monotonic()
        self._stop_at = now + min(now - self._opened_at, _CLOSING_SECONDS / 2)
        if self._thread:
            self._thread.join(_CLOSING_SECONDS)
            if self._thread.is_alive():
                self._warn(StorageError("This Runtime has closed, and leaves the rest to the next worker or reader."))
        self._closed = True  # its connections are the backend's, which closes them

    def _catch_up(self, copier: "Copier", must_stop: Callable[[], bool] = bool) -> None:
        copier.catch_up(must_stop)
        if copier.eraser.must_overwrite():
            self.wake()

    def _catch_up_until_closed(self, copier: "Copier") -> None:
        self._catch_up(copier, must_stop=lambda: time.monotonic() >= self._stop_at)

    def _take_turn(self, copier: "Copier") -> None:
        """Catch up, unless another process has the write lock, and so is probably doing that very work."""
        # But it may be writing the ledger, and others after it, so this one does not give way for ever.
        if self._turns_given < _MOST_TURNS_GIVEN and copier.history.is_being_written():
            self._turns_given += 1
            self._woken.set()
            return
        self._catch_up_until_closed(copier)
        self._turns_given = 0

    def _show_runs_to_ledger(self) -> None:
        if self._owning_runs is None:
            with no_fork:
                from .owning_runs import OwningRuns
            with self._starting:
                if self._owning_runs is None and not self._closing.is_set():
                    self._owning_runs = OwningRuns(self.place, self._backend)

    def _look_for_orphans(self, tries: int) -> None:
        if self._workers or self._must_look_for_orphans:
            self._attempt(lambda copier: copier.history.recover_known_orphans(), tries, ends_outage=False)
            self._must_look_for_orphans = False

    def _recover_orphans(self, tries: int) -> None:
        self._show_runs_to_ledger()
        if self._backend.server:  # where it may wait for a lease to run out
            self._beside_copying(lambda history: history.recover_orphans())
        else:
            self._attempt(lambda copier: copier.history.recover_orphans(), tries, ends_outage=False)

    def _beside_copying(self, work: Callable[["Mirror"], T]) -> T:
        """Do some work in PostgreSQL that neither waits for this process's copying, nor holds it up."""
        with no_fork:
            from perdure_session.mirror import Mirror

        with Mirror(self.place) as history:
            return work(history)

    def _overwrite(self, is_time: Callable[["Eraser"], bool], tries: int) -> None:
        """Rewrite the files if they hold bytes of a deleted thread. What cannot be done now is left to the thread."""

        has_bytes = False

        def overwrite(copier: "Copier") -> None:
            nonlocal has_bytes
            if (has_bytes := copier.eraser.must_overwrite()) and is_time(copier.eraser):
                if copier.eraser.overwrite():
                    self._warned_of_deleted_bytes = False
                else:
                    self._warn_of_deleted_bytes("A reader holds a transaction open.")
            if copier.eraser.must_overwrite():
                self.wake()

        try:
            self._attempt(overwrite, tries, ends_outage=False)
        except StorageError as error:
            if has_bytes:
                self._warn_of_deleted_bytes(str(error))
            self.wake()

    def _warn_of_deleted_bytes(self, reason: str) -> None:
        if not self._warned_of_deleted_bytes:
            self._warned_of_deleted_bytes = True
            log.warning("The bytes of a deleted thread stay in %s until a later try. %s", self.workspace, reason)

    def _serve(self) -> None:
        self._copy_in_background()
        if self._backend.server:  # the last pass is made here, so that `close` can stop waiting for it
            with self._warning_on_failure():
                self._attempt(self._catch_up_until_closed, _TRIES_WHEN_HURRIED)
                self._look_for_orphans(_TRIES_WHEN_HURRIED)

    def _copy_in_background(self) -> None:
        failures, rest = 0, BATCH_SECONDS
        while True:
            while not self._woken.wait(_IDLE_SECONDS) and not self._workers:
                pass
            if self._closing.wait(rest):
                return
            self._woken.clear()
            began = time.monotonic()
            try:
                self._attempt(self._take_turn, 1)
                # Under load, fewer and larger batches leave more of the GIL to the engine.
                failures, rest = 0, max(BATCH_SECONDS, min(4 * (time.monotonic() - began), _LONGEST_REST))
                self._overwrite(lambda eraser: eraser.has_rested(), 1)
                self._look_for_orphans(1)
            except StorageError as error:
                failures, rest = failures + 1, _RETRY_SECONDS
                if failures >= _TRIES_BEFORE_WARNING or not _is_busy(error):
                    self._warn(error)
                self._woken.set()
            if self._closing.is_set():  # `close` may have set `_woken` just before it was cleared above
                return

    def _attempt(self, work: Callable[["Copier"], T], tries: int, *, ends_outage: bool = True) -> T:
        """Do some work on the open file, trying again while it is locked.

        An outage is warned of once. With `ends_outage`, success means that the next failure is a new one.
        """
        while True:
            # A forked child must not inherit a transaction of SQLite's, but it never uses PostgreSQL's connections.
            with nullcontext() if self._backend.server else no_fork, self._lock:
                try:
                    result = work(self._open())
                except Exception as error:
                    tries -= 1
                    if not _is_busy(error):
                        self._close_file()
                    if not tries or not _is_busy(error):
                        raise self.explained(error) from error.__cause__ or error
                else:
                    self._warned = self._warned and not ends_outage
                    return result
            time.sleep(0.001)  # so that another thread can have the lock

    def _open(self) -> "Copier":
        with no_fork:  # a forked child would wait for ever for an import begun here
            from perdure_session.mirror import Mirror

            from .copier import Copier

        if self._closed:
            raise StorageError("The Runtime has been closed. Open a new one.")
        if self._copier and self._copier.history.is_stale():
            if not history_path(self.workspace).exists():
                log.warning("History was deleted, and is being rebuilt from the journals that remain.")
            self._close_file()
        if self._copier is None:
            self._copier = Copier(self._backend, Mirror(self.place), self._clock, self._damaged_threads)
        return self._copier

    def _close_file(self) -> None:
        if copier := self._copier:
            self._copier = None
            copier.history.close()

    def explained(self, error: Exception) -> StorageError:
        """The error, with the remedy that history has for damage."""
        if isinstance(error, StorageError) and not isinstance(error.__cause__, apsw.CorruptError | apsw.NotADBError):
            return error
        where = self._backend.server.settings if self._backend.server else self.workspace
        return StorageError(
            f"The history in {where} cannot be brought up to date: {error.__cause__ or error}. "
            "`perdure verify` says what is damaged, and `perdure rebuild-history` repairs history."
        )

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self._warn(error)

    def _warn(self, error: StorageError) -> None:
        if not self._warned and not self._closed:
            self._warned = True
            log.warning("Runs go on, but history is behind until it can be written again. %s", error)


def _is_busy(error: Exception) -> bool:
    return isinstance(error.__cause__, apsw.BusyError) or isinstance(error, RolledBack)
