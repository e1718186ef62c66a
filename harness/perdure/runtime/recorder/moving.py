"""Moves a SQLite workspace to PostgreSQL: its journal, and then its history."""

import time
from contextlib import closing
from pathlib import Path

from perdure_checkpoint.opening import open_backend

from .hint import history_path


def move_workspace(workspace: Path, url: str) -> dict[str, int]:
    """Returns how many runs and store items there were."""
    from perdure_checkpoint.postgres import copy_workspace
    from perdure_session.mirror import Mirror

    from .copier import Copier
    from .migration import Migration

    def copy_history() -> None:
        if not history_path(workspace).exists():
            return
        with closing(open_backend(workspace, url)) as backend, Mirror(url) as fleet:
            migration = Migration(workspace, backend, fleet)
            if not migration.copy_whole():  # as when workers began before a copy that was killed could be finished
                migration.merge(Copier(backend, fleet, time.time, set()).catch_up, lambda: False)

    return copy_workspace(workspace, url, copy_history)
