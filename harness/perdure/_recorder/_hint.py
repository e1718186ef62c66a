"""The place in a journal up to which all is in history. It names a record, so that no other journal can pass for it."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import apsw

from perdure_checkpoint._backend import Backend, Record

HINT = "journal"


def hint_for(record: Record) -> list[Any]:
    return [record.offset, record.run_id, record.at, (record.digest or b"").hex()]


def is_in(backend: Backend, hint: list[Any]) -> bool:
    return [hint_for(record) for record in backend.follow(hint[0] - 1, 1)] == [hint]


def history_path(workspace: Path) -> Path:
    return workspace / "session_db" / "sessions.db"


def is_at_end(backend: Backend, workspace: Path) -> bool:
    """Whether history is known to have every record.

    It reads the file by itself, so that a process which wrote nothing can close without importing the session package.
    """
    try:
        with closing(apsw.Connection(str(history_path(workspace)), flags=apsw.SQLITE_OPEN_READWRITE)) as con:
            hint = json.loads(con.execute("SELECT position FROM cursors WHERE source = ?", (HINT,)).get)
        return is_in(backend, hint) and not backend.follow(hint[0], 1)
    except (apsw.Error, TypeError, ValueError):
        return not backend.follow(0, 1)
