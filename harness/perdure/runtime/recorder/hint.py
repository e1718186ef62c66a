"""How far history has copied the journal, and whether that is the end.

The position is stored with its record's run, time and checksum, so that another journal is not mistaken for this one.
"""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import apsw

from perdure_checkpoint.storage import Backend, Deletion, RecordRow

HINT, DELETED, ERASURES, OVERWRITTEN = "journal", "deleted", "erasures", "overwritten"


def hint_for(record: RecordRow) -> list[Any]:
    return [record.offset, record.run_id, record.at, (record.digest or b"").hex()]


def journal_has(backend: Backend, hint: list[Any]) -> bool:
    return [hint_for(record) for record in backend.follow(hint[0] - 1, 1)] == [hint]


def deletions_after(backend: Backend, last: list[Any] | None) -> list[Deletion]:
    """The deletions after the one with this number and run id, or all of them if this journal never had that one."""
    if last and (found := backend.deletions(last[0] - 1)) and [found[0].n, found[0].run_id] == last:
        return found[1:]
    return backend.deletions(0)


def history_path(workspace: Path) -> Path:
    return workspace / "session_db" / "sessions.db"


def is_at_end(backend: Backend, workspace: Path) -> bool:
    """Whether history is known to have every record, and no deletion is left to finish.

    It reads the file by itself, so that a process which wrote nothing can close without importing the session package.
    """
    query = "SELECT source, position FROM cursors WHERE source IN (?, ?, ?, ?)"
    try:
        with closing(apsw.Connection(str(history_path(workspace)), flags=apsw.SQLITE_OPEN_READWRITE)) as con:
            rows = con.execute(query, (HINT, DELETED, ERASURES, OVERWRITTEN))
            cursors = {name: json.loads(position) for name, position in rows}
    except (apsw.Error, ValueError):
        cursors = {}
    if cursors.get(ERASURES) != cursors.get(OVERWRITTEN):
        return False
    if deletions_after(backend, cursors.get(DELETED)):
        return False
    if hint := cursors.get(HINT):
        return journal_has(backend, hint) and not backend.follow(hint[0], 1)
    return not backend.follow(0, 1)
