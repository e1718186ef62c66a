"""Writes and reads the word index.

Rows are indexed just before their transaction commits, in key order. FTS5 writes out a new segment whenever a key
steps back or a savepoint opens, so indexing each row as it came would make a batch several times slower. `settings`
holds the last indexed row of each table, and rolls back along with the rows. Triggers remove entries.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import apsw

from .schema import SESSION_SHIFT
from .words import fold

SESSION_TEXT = "id || ' ' || agent_definition_name"
MESSAGE_TEXT = "substr(CAST(content AS BLOB), 1, :snippet_bytes)"

_NEWEST = """
SELECT name, seq FROM sqlite_sequence JOIN settings USING (name) WHERE seq > value
"""
_UNINDEXED = f"""
SELECT number << {SESSION_SHIFT}, {SESSION_TEXT} FROM sessions WHERE number > :sessions
UNION ALL
SELECT (session << {SESSION_SHIFT}) + 2 * id, {MESSAGE_TEXT} FROM messages WHERE id > :messages
UNION ALL
SELECT (session << {SESSION_SHIFT}) + 2 * id + 1, tool_name FROM tool_calls WHERE id > :tool_calls
ORDER BY 1
"""
_ADD = "INSERT OR REPLACE INTO search (rowid, words) VALUES (?, ?)"
_LAST_IN_SESSION = (1 << SESSION_SHIFT) - 1


def as_text(value: str | bytes | None) -> str:
    """Text from the index's queries. Bytes were cut at a limit, so a split character at their end is dropped."""
    return value.decode(errors="ignore") if isinstance(value, bytes) else value or ""


def snippet_bytes(con: apsw.Connection) -> int:
    return int(con.execute("SELECT value FROM settings WHERE name = 'snippet_bytes'").get)


def catch_up(con: apsw.Connection) -> None:
    """Index the rows that were added since the last call."""
    if newest := con.execute(_NEWEST).fetchall():
        rows = con.execute(_UNINDEXED, dict(con.execute("SELECT name, value FROM settings")))
        con.executemany(_ADD, ((key, fold(as_text(text))) for key, text in rows))
        con.executemany("UPDATE settings SET value = ?2 WHERE name = ?1", newest)


def refresh_session(con: apsw.Connection, session: int) -> None:
    text = con.execute(f"SELECT {SESSION_TEXT} FROM sessions WHERE number = ?", (session,)).get
    con.execute(_ADD, (session << SESSION_SHIFT, fold(text)))


def rebuild(con: apsw.Connection) -> int:
    con.execute("INSERT INTO search (search) VALUES ('delete-all')")
    con.execute("UPDATE settings SET value = 0 WHERE name IN ('sessions', 'messages', 'tool_calls')")
    catch_up(con)
    compact(con)
    return int(con.execute("SELECT count(*) FROM search").get)


def compact(con: apsw.Connection) -> None:
    """Merge the index into one segment. Until then a deleted entry is only marked, and its words are still stored."""
    con.execute("INSERT INTO search (search) VALUES ('optimize')")


@contextmanager
def deleting(con: apsw.Connection) -> Iterator[None]:
    """Inside a transaction, rewrite thinned segments once at the end, and not each time that a tenth of one goes."""
    con.execute("INSERT INTO search (search, rank) VALUES ('deletemerge', 0)")
    yield
    con.execute("INSERT INTO search (search, rank) VALUES ('deletemerge', 10)")
    con.execute("INSERT INTO search (search, rank) VALUES ('merge', 1 << 30)")


def frequency(con: apsw.Connection, term: str, most: int) -> int:
    """How many entries hold the term, counting no further than `most`."""
    return int(con.execute("SELECT count(*) FROM (SELECT 1 FROM search(?) LIMIT ?)", (_phrase(term), most)).get)


def scan(con: apsw.Connection, term: str) -> dict[int, int]:
    """Each session that holds the term, and in how many entries."""
    rows = con.execute(f"SELECT rowid >> {SESSION_SHIFT} FROM search(?)", (_phrase(term),))
    return Counter(session for (session,) in rows)


def probe(con: apsw.Connection, term: str, sessions: Iterable[int]) -> dict[int, int]:
    """As `scan`, within the given sessions, at a cost that follows their number and not the term's frequency."""
    return {session: len(found) for session in sessions if (found := entries(con, term, session))}


def entries(con: apsw.Connection, term: str, session: int) -> list[int]:
    """The session's entries that hold the term: 0 for its own, twice a message's id, or twice a tool call's plus 1."""
    first = session << SESSION_SHIFT
    query = "SELECT rowid FROM search(?) WHERE rowid BETWEEN ? AND ?"
    return [key - first for (key,) in con.execute(query, (_phrase(term), first, first + _LAST_IN_SESSION))]


def _phrase(term: str) -> str:
    # Folding left no quote in the term, and inside quotes nothing else is syntax.
    return f'"{term}"'
