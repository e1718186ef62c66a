"""Brings in a machine's old history file on a thread of its own, so that only readers of history wait for it."""

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from perdure_checkpoint.errors import StorageError
from perdure_checkpoint.storage import Backend
from perdure_checkpoint.system import no_fork

from .hint import history_path

log = logging.getLogger("perdure")

_RETRY_SECONDS, _CLOSING_SECONDS = 5.0, 2.0


class Migrator:
    def __init__(self, workspace: Path, backend: Backend, catch_up: Callable[[], None]) -> None:
        """`catch_up` copies the journal into history."""
        self._workspace, self._backend, self._catch_up = workspace, backend, catch_up
        self._is_due = bool(backend.server) and os.path.exists(history_path(workspace))
        self._must_recover = False
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._stop_at = float("inf")
        self._thread = threading.Thread(target=self._keep_trying, name="perdure-migration", daemon=True)

    def start(self) -> None:
        if self._is_due:
            self._thread.start()

    def finish(self) -> None:
        """Wait until the file is in or has been given up on. Raises `StorageError` if the database fails."""
        if self._is_due:
            with self._lock:
                if self._is_due:
                    self._migrate()

    def recover_afterwards(self) -> None:
        """Recovery does not wait for the file, so the work that its dead processes left is settled once it is in."""
        self._must_recover = True

    def close(self) -> None:
        """Give it a moment to finish. The next Runtime does the rest."""
        self._stop_at = time.monotonic() + _CLOSING_SECONDS
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _keep_trying(self) -> None:
        warned = False
        while True:
            try:
                return self.finish()
            except StorageError as error:
                if not warned:
                    log.warning("This machine's old history is not yet all in the database. %s", error)
                warned = True
            if self._closing.wait(_RETRY_SECONDS):
                return None

    def _migrate(self) -> None:
        with no_fork:  # a forked child would wait for ever for an import begun here
            from perdure_session.mirror import Mirror

            from .migration import Migration

        assert self._backend.server
        with Mirror(self._backend.server) as fleet:
            try:
                Migration(self._workspace, self._backend, fleet).merge(self._catch_up, self._must_stop)
            except StorageError:
                raise
            except Exception as error:  # whatever the file holds, the fleet's history must stay readable
                path = history_path(self._workspace)
                log.warning("Not all of %s could be brought into the database, so keep it. %r", path, error)
            if self._must_stop():
                raise StorageError("The Runtime was closed first. The next one goes on with it.")
            if self._must_recover:
                fleet.recover_orphans()
        self._is_due = False

    def _must_stop(self) -> bool:
        return time.monotonic() > self._stop_at
