"""The word index. An *entry* is a session's own text (0), a message (twice its id) or a tool call (that plus 1).

Rows are indexed together, just before their transaction commits. `settings` holds the last indexed row of each table,
and rolls back along with the rows. Triggers remove entries.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import apsw

from .schema import SESSION_SHIFT
from .sql import NUMBERS, Listed, Sql
from .values import require_count
from .words import LONGEST_PHRASE, fold

# For each table: its key, its session, its entry, and its text. `?` is how many characters of a message are wanted.
_SOURCES = {
    "sessions": ("number", "number", "0", "id || ' ' || agent_definition_name"),
    "messages": ("id", "session", "2 * id", "substr(content, 1, CAST(? AS INTEGER))"),
    "tool_calls": ("id", "session", "2 * id + 1", "tool_name"),
}
_BEHIND = "SELECT name, value FROM settings WHERE name = 'snippet_bytes' OR " + " OR ".join(
    f"(name = '{table}' AND value < (SELECT max({key}) FROM {table}))" for table, (key, *_) in _SOURCES.items()
)
_PAGE = 5000
WHOLE = 2**31 - 1  # no text is longer, and substr() takes no larger number

Entry = tuple[int, int]  # a session's number, and an entry of it


def word_index(con: Sql) -> "WordIndex":
    return _Fts5(con) if isinstance(con, apsw.Connection) else _TextSearch(con)


class WordIndex(ABC):
    """The index, through one connection. A *term* is folded words, which must occur in that order."""

    entries_per_probe: int  # about as many can be scanned in the time that it takes to probe one session
    _content: str  # a message's text, for substr()
    _units_per_byte = 1  # the most that substr() counts for one byte of that text

    def __init__(self, con: Sql) -> None:
        self._con: Any = con

    def snippet_bytes(self) -> int:
        """How many bytes at the start of a message are indexed."""
        return int(self._con.execute("SELECT value FROM settings WHERE name = 'snippet_bytes'").get)

    def set_snippet_bytes(self, size: int) -> None:
        self.catch_up()
        size = min(require_count(size, "size"), WHOLE)
        self._con.execute("UPDATE settings SET value = ? WHERE name = 'snippet_bytes'", (size,))

    def catch_up(self) -> None:
        """Index the rows that were added since the last call."""
        behind = dict(self._con.execute(_BEHIND).fetchall())
        size = behind.pop("snippet_bytes")
        while behind:
            entries, reached = [], []
            for table, last in list(behind.items()):
                key = _SOURCES[table][0]
                rows = self._select(table, size, f"{key} > ? ORDER BY {key} LIMIT {_PAGE}", last)
                entries += [(session, entry, fold(text)) for _, session, entry, text in rows]
                reached.append((last := rows[-1][0] if rows else last, table))
                behind[table] = last
                if len(rows) < _PAGE:
                    del behind[table]
            self._add(sorted(entries))
            self._con.executemany("UPDATE settings SET value = ? WHERE name = ?", reached)

    def refresh_session(self, session: int) -> None:
        self.catch_up()
        self._remove_own_entry(session)
        self._add([(session, 0, fold(self.texts([(session, 0)], 0)[session, 0]))])

    def rebuild(self) -> int:
        self._clear()
        self._con.execute("UPDATE settings SET value = 0 WHERE name IN ('sessions', 'messages', 'tool_calls')")
        self.catch_up()
        self.compact()
        return sum(self._con.execute(f"SELECT count(*) FROM {table}").get for table in _SOURCES)

    def texts(self, entries: Iterable[Entry], size: int) -> dict[Entry, str]:
        """The text of each entry, of a message only the first `size` bytes."""
        keys = defaultdict(list)
        for session, entry in entries:
            keys["tool_calls" if entry % 2 else "messages" if entry else "sessions"].append(entry // 2 or session)
        return {
            (session, entry): text
            for table in keys
            for _, session, entry, text in self._select(
                table, size, f"{_SOURCES[table][0]} IN {NUMBERS}", Listed(keys[table])
            )
        }

    def _select(self, table: str, size: int, where: str, value: object) -> list[tuple[int, int, int, str]]:
        is_cut = table == "messages"
        columns = ", ".join(_SOURCES[table]).replace("substr(content", f"substr({self._content}")
        values = [min(self._units_per_byte * size, WHOLE), value] if is_cut else [value]
        rows = self._con.execute(f"SELECT {columns} FROM {table} WHERE {where}", values)
        return [
            (key, session, entry, _first_bytes(text, size) if is_cut else text) for key, session, entry, text in rows
        ]

    def compact(self) -> None:  # noqa: B027
        """Leave no word of a deleted entry in the index."""

    def deleting(self) -> AbstractContextManager[object]:
        """For a large deletion inside a transaction."""
        return nullcontext()

    @abstractmethod
    def is_writing(self) -> bool: ...

    @abstractmethod
    def frequency(self, term: str, most: int) -> int:
        """How many entries hold the term, counting no further than `most`."""

    @abstractmethod
    def scan(self, term: str) -> dict[int, int]:
        """Each session that holds the term, and in how many entries."""

    @abstractmethod
    def entries(self, term: str, sessions: Collection[int]) -> list[Entry]:
        """Those of these sessions that hold the term, at a cost that does not follow the term's frequency."""

    @abstractmethod
    def _add(self, entries: list[tuple[int, int, str]]) -> None: ...

    @abstractmethod
    def _remove_own_entry(self, session: int) -> None: ...

    @abstractmethod
    def _clear(self) -> None: ...


class _Fts5(WordIndex):
    """FTS5 writes out a new segment whenever a key steps back or a savepoint opens, so entries come in key order."""

    entries_per_probe = 100
    _content = "CAST(content AS BLOB)"  # since substr() of text stops at U+0000

    def compact(self) -> None:
        self._con.execute("INSERT INTO search (search) VALUES ('optimize')")

    @contextmanager
    def deleting(self) -> Iterator[None]:
        # FTS5 would rewrite a segment each time a tenth of it went.
        self._con.execute("INSERT INTO search (search, rank) VALUES ('deletemerge', 0)")
        yield
        self._con.execute("INSERT INTO search (search, rank) VALUES ('deletemerge', 10)")
        self._con.execute("INSERT INTO search (search, rank) VALUES ('merge', 1 << 30)")

    def is_writing(self) -> bool:
        return bool(self._con.txn_state() == apsw.SQLITE_TXN_WRITE)

    def frequency(self, term: str, most: int) -> int:
        return int(
            self._con.execute("SELECT count(*) FROM (SELECT 1 FROM search(?) LIMIT ?)", (_quoted(term), most)).get
        )

    def scan(self, term: str) -> dict[int, int]:
        rows = self._con.execute(f"SELECT rowid >> {SESSION_SHIFT} FROM search(?)", (_quoted(term),))
        return Counter(session for (session,) in rows)

    def entries(self, term: str, sessions: Collection[int]) -> list[Entry]:
        ranges = [(_quoted(term), session << SESSION_SHIFT, (session + 1 << SESSION_SHIFT) - 1) for session in sessions]
        rows = self._con.executemany("SELECT rowid FROM search(?) WHERE rowid BETWEEN ? AND ?", ranges)
        return [divmod(key, 1 << SESSION_SHIFT) for (key,) in rows]

    def _add(self, entries: list[tuple[int, int, str]]) -> None:
        rows = (((session << SESSION_SHIFT) + entry, words) for session, entry, words in entries)
        self._con.executemany("INSERT OR REPLACE INTO search (rowid, words) VALUES (?, ?)", rows)

    def _remove_own_entry(self, session: int) -> None:
        self._con.execute("DELETE FROM search WHERE rowid = ?", (session << SESSION_SHIFT,))

    def _clear(self) -> None:
        self._con.execute("INSERT INTO search (search) VALUES ('delete-all')")


class _TextSearch(WordIndex):
    """A GIN index of each row's words, taken as they are, with none of PostgreSQL's parsing or stemming.

    A tsvector forgets positions past the 16,383rd word, so the order of a term's words is checked in the row's text.
    It also holds a megabyte at most, so a long entry has several rows, which overlap by the longest term.

    In Chinese and the like each character is a word, and most are common. So a row ends with each pair of neighbours,
    joined by `_`, which lets the index find a rare run of common characters.
    """

    entries_per_probe = 20
    _content = "content"
    _units_per_byte = 2  # U+0000 is stored as two characters
    _WORDS_IN_A_ROW = 2000
    _COMMON = 0.05  # of all rows
    _SAMPLE = 10  # rows from each part
    # The first rows of each twentieth of the table. The newest alone may all be of one kind.
    _SPREAD = """FROM (SELECT min(n) AS first, (max(n) - min(n)) / 20 + 1 AS step FROM search) AS span,
        generate_series(0, 19) AS part,
        LATERAL (SELECT * FROM search WHERE n >= first + part * step AND n < first + (part + 1) * step
            ORDER BY n LIMIT ?2) AS spread"""
    _MATCHING = """FROM search WHERE array_to_tsvector(string_to_array(btrim(words), ' ')) @@ CAST(?1 AS tsquery)
        AND (?2 = '' OR instr(words, ?2) > 0)"""

    def is_writing(self) -> bool:
        return bool(self._con.is_writing)

    def frequency(self, term: str, most: int) -> int:
        # GIN finds every match before it gives the first. For a common term it is quicker to read rows until enough
        # have been seen. The count is exact either way, so that ranking is the same as in SQLite.
        holds, spaced = "WHERE instr(words, ?1) > 0", f" {term} "
        sample = f"SELECT count(*) FILTER ({holds}), count(*) {self._SPREAD}"
        hits, rows = self._con.execute(sample, (spaced, self._SAMPLE)).get
        if hits > self._COMMON * rows:
            ample = 2 * self._SAMPLE * most // hits + 1
            if self._count(f"{self._SPREAD} {holds}", (spaced, ample), most) == most:
                return most
        return self._count(self._MATCHING, self._query(term), most)

    def _count(self, rows: str, values: tuple[object, object], most: int) -> int:
        """The entries that these rows belong to, up to `most`."""
        query = f"""SELECT coalesce(sum(parts), 0), count(*) FROM (
            SELECT count(*) AS parts FROM (SELECT session, entry {rows} LIMIT ?3) AS hits GROUP BY session, entry
        ) AS entries"""
        limit = most
        while True:
            read, entries = self._con.execute(query, (*values, limit)).get
            if read < limit or entries >= most:
                return int(min(entries, most))
            limit *= 2

    def scan(self, term: str) -> dict[int, int]:
        query = (
            f"SELECT session, count(DISTINCT entry) FROM (SELECT session, entry {self._MATCHING} OFFSET 0) a GROUP BY 1"
        )
        return dict(self._con.execute(query, self._query(term)).fetchall())

    def entries(self, term: str, sessions: Collection[int]) -> list[Entry]:
        query = (
            f"SELECT DISTINCT session, entry FROM search WHERE session = ANY(ARRAY{NUMBERS}) AND instr(words, ?) > 0"
        )
        return sorted(self._con.execute(query, (Listed(sessions), f" {term} ")))

    def _add(self, entries: list[tuple[int, int, str]]) -> None:
        rows = [
            (session, entry, f" {' '.join(_with_pairs(words[start : start + self._WORDS_IN_A_ROW + LONGEST_PHRASE]))} ")
            for session, entry, text in entries
            for words in [text.split()]
            for start in range(0, len(words) or 1, self._WORDS_IN_A_ROW)
        ]
        if rows:
            self._con.execute(
                "INSERT INTO search (session, entry, words)"
                " SELECT * FROM unnest(?::text[]::bigint[], ?::text[]::bigint[], ?::text[])",
                [Listed(column) for column in zip(*rows, strict=True)],
            )

    def _remove_own_entry(self, session: int) -> None:
        self._con.execute("DELETE FROM search WHERE session = ? AND entry = 0", (session,))

    def _clear(self) -> None:
        self._con.execute("DELETE FROM search")

    @staticmethod
    def _query(term: str) -> tuple[str, str]:
        """The tsquery, and the text that a row must hold too if the term has several words."""
        # Folding left no quote or backslash in a word, and inside quotes nothing else is syntax.
        words = term.split()
        return " & ".join(f"'{word}'" for word in _with_pairs(words)), f" {term} " if len(words) > 1 else ""


def _with_pairs(words: list[str]) -> list[str]:
    if "".join(words).isascii():
        return words
    pairs = (f"{one}_{other}" for one, other in pairwise(words) if len(one + other) == 2 and not one.isascii())
    return [*words, *dict.fromkeys(pairs)]


def _first_bytes(text: str | bytes | None, size: int) -> str:
    """A character that the cut would split is dropped."""
    return (text.encode()[:size] if isinstance(text, str) else text or b"").decode(errors="ignore")


def _quoted(term: str) -> str:
    # Folding left no quote in the term, and inside quotes nothing else is syntax.
    return f'"{term}"'
