"""Makes the bytes of deleted rows leave a SQLite file."""

import time
from contextlib import closing

import apsw

from .database import Database

_CHECKPOINT_TRIES, _CHECKPOINT_WAIT_MS = 8, 200


def rewrite(database: Database) -> bool:
    """Write a file anew from its rows, and empty its log. False if a reader still holds an older moment.

    SQLite's `secure_delete` would not do. It misses the copies that a row left behind as it moved between pages, and
    all that was freed while it was off. Keeping it on would make ordinary commits write more.
    """
    with database.connection() as con:
        # Behind a reader, each try would add a whole copy of the file to the log.
        if not _truncate_log(database):
            return False
        temp_store = con.pragma("temp_store")
        con.pragma("temp_store", "file")
        try:
            con.execute("VACUUM")
        finally:
            con.pragma("temp_store", temp_store)
        return _truncate_log(database)


def _truncate_log(database: Database) -> bool:
    # A connection of its own, since other writers are held up for as long as it waits.
    with closing(apsw.Connection(str(database.path), flags=apsw.SQLITE_OPEN_READWRITE)) as con:
        con.set_busy_timeout(_CHECKPOINT_WAIT_MS)
        con.pragma("checkpoint_fullfsync", True)
        for _ in range(_CHECKPOINT_TRIES):
            busy, _, _ = con.execute("PRAGMA wal_checkpoint(TRUNCATE)").get
            if not busy:
                return True
            time.sleep(0.05)
    return False
