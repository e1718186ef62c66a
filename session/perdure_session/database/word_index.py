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
from .values import require_count
from .words import fold

_SESSION_TEXT = "id || ' ' || agent_definition_name"
_MESSAGE_TEXT = "substr(CAST(content AS BLOB), 1, :snippet_bytes)"

_NEWEST = """
SELECT name, seq FROM sqlite_sequence JOIN settings USING (name) WHERE seq > value
"""
_UNINDEXED = f"""
SELECT number << {SESSION_SHIFT}, {_SESSION_TEXT} FROM sessions WHERE number > :sessions
UNION ALL
SELECT (session << {SESSION_SHIFT}) + 2 * id, {_MESSAGE_TEXT} FROM messages WHERE id > :messages
UNION ALL
SELECT (session << {SESSION_SHIFT}) + 2 * id + 1, tool_name FROM tool_calls WHERE id > :tool_calls
ORDER BY 1
"""
_ADD = "INSERT OR REPLACE INTO search (rowid, words) VALUES (?, ?)"
_LAST_IN_SESSION = (1 << SESSION_SHIFT) - 1


class WordIndex:
    """The index, through one connection. An entry is a session's own text, a message, or a tool call's name."""

    def __init__(self, con: apsw.Connection) -> None:
        self._con = con

    def snippet_bytes(self) -> int:
        """How many bytes at the start of a message are indexed."""
        return int(self._con.execute("SELECT value FROM settings WHERE name = 'snippet_bytes'").get)

    def set_snippet_bytes(self, size: int) -> None:
        self.catch_up()
        # SQLite holds no longer text than this, and its substr() may take no larger number.
        size = min(require_count(size, "size"), 2**31 - 1)
        self._con.execute("UPDATE settings SET value = ? WHERE name = 'snippet_bytes'", (size,))

    def catch_up(self) -> None:
        """Index the rows that were added since the last call."""
        con = self._con
        if newest := con.execute(_NEWEST).fetchall():
            rows = con.execute(_UNINDEXED, dict(con.execute("SELECT name, value FROM settings")))
            con.executemany(_ADD, ((key, fold(_as_text(text))) for key, text in rows))
            con.executemany("UPDATE settings SET value = ?2 WHERE name = ?1", newest)

    def refresh_session(self, session: int) -> None:
        self._con.execute(_ADD, (session << SESSION_SHIFT, fold(next(self.texts(session, 0)))))

    def rebuild(self) -> int:
        self._con.execute("INSERT INTO search (search) VALUES ('delete-all')")
        self._con.execute("UPDATE settings SET value = 0 WHERE name IN ('sessions', 'messages', 'tool_calls')")
        self.catch_up()
        self.compact()
        return int(self._con.execute("SELECT count(*) FROM search").get)

    def compact(self) -> None:
        """Merge the index into one segment. Until then a deleted entry is only marked, and its words remain."""
        self._con.execute("INSERT INTO search (search) VALUES ('optimize')")

    @contextmanager
    def deleting(self) -> Iterator[None]:
        """For a large deletion inside a transaction. FTS5 would rewrite a segment each time a tenth of it went."""
        self._con.execute("INSERT INTO search (search, rank) VALUES ('deletemerge', 0)")
        yield
        self._con.execute("INSERT INTO search (search, rank) VALUES ('deletemerge', 10)")
        self._con.execute("INSERT INTO search (search, rank) VALUES ('merge', 1 << 30)")

    def frequency(self, term: str, most: int) -> int:
        """How many entries hold the term, counting no further than `most`."""
        query = "SELECT count(*) FROM (SELECT 1 FROM search(?) LIMIT ?)"
        return int(self._con.execute(query, (_phrase(term), most)).get)

    def scan(self, term: str) -> dict[int, int]:
        """Each session that holds the term, and in how many entries."""
        rows = self._con.execute(f"SELECT rowid >> {SESSION_SHIFT} FROM search(?)", (_phrase(term),))
        return Counter(session for (session,) in rows)

    def probe(self, term: str, sessions: Iterable[int]) -> dict[int, int]:
        """As `scan`, within the given sessions, at a cost that follows their number and not the term's frequency."""
        return {session: len(found) for session in sessions if (found := self.entries(term, session))}

    def entries(self, term: str, session: int) -> list[int]:
        """The session's entries that hold the term: 0 for its own, twice a message's id, or twice a call's plus 1."""
        first = session << SESSION_SHIFT
        query = "SELECT rowid FROM search(?) WHERE rowid BETWEEN ? AND ?"
        return [key - first for (key,) in self._con.execute(query, (_phrase(term), first, first + _LAST_IN_SESSION))]

    def texts(self, session: int, entry: int, snippet_bytes: int = 0) -> Iterator[str]:
        """An entry's text. A message gives its start, then all of it: more may have been indexed than is now."""
        id, is_call = divmod(entry, 2)
        if entry == 0:
            queries = [f"SELECT {_SESSION_TEXT} FROM sessions WHERE number = :session"]
        elif is_call:
            queries = ["SELECT tool_name FROM tool_calls WHERE id = :id"]
        else:
            queries = [f"SELECT {part} FROM messages WHERE id = :id" for part in (_MESSAGE_TEXT, "content")]
        for query in queries:
            yield _as_text(self._con.execute(query, {"session": session, "id": id, "snippet_bytes": snippet_bytes}).get)


def _as_text(value: str | bytes | None) -> str:
    """Bytes were cut at a limit, so a split character at their end is dropped."""
    return value.decode(errors="ignore") if isinstance(value, bytes) else value or ""


def _phrase(term: str) -> str:
    # Folding left no quote in the term, and inside quotes nothing else is syntax.
    return f'"{term}"'
