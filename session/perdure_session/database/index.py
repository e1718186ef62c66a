"""The word index. An *entry* is the text of one row: a session's own names and its run's error, a message, a tool
call or a question.

Rows are indexed together, just before their transaction commits. `settings` holds the last indexed row of each table,
and rolls back along with the rows. Triggers remove entries.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import apsw

from .schema import DEFAULT_FTS_SNIPPET_BYTES, FIRST_QUESTION, SESSION_SHIFT
from .sql import NUMBERS, Listed, Sql, insert_rows
from .values import require_count, storable
from .words import LONGEST_PHRASE, indexed_words, unescaped


class _Source(NamedTuple):
    """A table's part in the index, as SQL."""

    key: str
    session: str
    entry: str
    names: str  # which are indexed whole
    texts: str  # columns of which the first `snippet_bytes` are
    details: str = "NULL"  # JSON that has more of those


# A call that a journal or an import links to a request has its result in a message, and is not found by it twice.
_OWN_OUTPUT = """CASE WHEN message_id IS NULL
    OR origin IS NULL AND (SELECT 1 FROM imports WHERE imports.session = tool_calls.session) IS NULL
    THEN tool_output END"""
_SESSION_NAMES = "id || ' ' || agent_definition_name || coalesce(' ' || nullif(thread_id, id), '')"
_RUN_ERROR = """CASE WHEN status = 'failed' AND source_channel = 'perdure'
    THEN (SELECT error FROM run_telemetry WHERE run_id = sessions.id) END"""
_SOURCES = {
    "sessions": _Source("number", "number", "0", _SESSION_NAMES, _RUN_ERROR),
    "messages": _Source("id", "session", "2 * id", "NULL", "content", "details"),
    "tool_calls": _Source("id", "session", "2 * id + 1", "tool_name", f"tool_input, {_OWN_OUTPUT}"),
    "session_questions": _Source("id", "session", f"{FIRST_QUESTION} + 2 * id", "NULL", "NULL", "question"),
}
_BEHIND = "SELECT name, value FROM settings WHERE name = 'snippet_bytes' OR " + " OR ".join(
    f"(name = '{table}' AND value < (SELECT max({source.key}) FROM {table}))" for table, source in _SOURCES.items()
)
_OLD_ROWS = "SELECT substr(name, 5), value FROM settings WHERE substr(name, 1, 4) = 'old_' AND value > 0"
_PAGE = 1000

Entry = tuple[int, int]  # a session's number, and an entry of it


def row_of(entry: Entry) -> tuple[str, int]:
    """The table and the key of the row that has an entry's text."""
    session, number = entry
    if number >= FIRST_QUESTION:
        return "session_questions", (number - FIRST_QUESTION) // 2
    return "tool_calls" if number % 2 else "messages" if number else "sessions", number // 2 or session


def word_index(con: Sql) -> "WordIndex":
    return _Fts5(con) if isinstance(con, apsw.Connection) else _TextSearch(con)


class WordIndex(ABC):
    """The index, through one connection. A *term* is folded words, which must occur in that order."""

    entries_per_probe: int  # about as many can be scanned in the time that it takes to probe one session

    def __init__(self, con: Sql) -> None:
        self._con: Any = con

    def snippet_bytes(self) -> int:
        """How many bytes at the start of a message are indexed."""
        return int(self._con.execute("SELECT value FROM settings WHERE name = 'snippet_bytes'").get)

    def set_snippet_bytes(self, size: int) -> None:
        self.catch_up()
        size = min(require_count(size, "size"), DEFAULT_FTS_SNIPPET_BYTES)
        self._con.execute("UPDATE settings SET value = ? WHERE name = 'snippet_bytes'", (size,))

    def catch_up(self) -> None:
        """Index the rows that were added since the last call."""
        behind = dict(self._con.execute(_BEHIND).fetchall())
        size = behind.pop("snippet_bytes")
        while behind:
            entries, reached = [], []
            for table, last in list(behind.items()):
                key = _SOURCES[table].key
                rows = self._select(table, size, f"{key} > ? ORDER BY {key} LIMIT {_PAGE}", last)
                entries += [(session, entry, indexed_words(text)) for _, session, entry, text in rows]
                reached.append((last := rows[-1][0] if rows else last, table))
                behind[table] = last
                if len(rows) < _PAGE:
                    del behind[table]
            self._add(sorted(entries))
            self._con.executemany("UPDATE settings SET value = ? WHERE name = ?", reached)

    def has_old_rows(self) -> bool:
        """Whether some rows that format 1 left are not yet indexed."""
        return bool(self._con.execute(_OLD_ROWS).fetchall())

    def add_old_rows(self) -> list[int]:
        """Index a page of each table's old rows, and return the numbers of the sessions among them."""
        size, entries = self.snippet_bytes(), []
        for table, last in self._con.execute(_OLD_ROWS).fetchall():
            key = _SOURCES[table].key
            rows = self._select(table, size, f"{key} <= ? ORDER BY {key} DESC LIMIT {_PAGE}", last)
            entries += [(session, entry, indexed_words(text)) for _, session, entry, text in rows]
            left = rows[-1][0] - 1 if len(rows) == _PAGE else 0
            self._con.execute("UPDATE settings SET value = ? WHERE name = ?", (left, f"old_{table}"))
        self._add(sorted(entries))
        return [session for session, entry, _ in entries if not entry]

    def refresh_session(self, session: int) -> None:
        self.catch_up()
        self._remove_own_entry(session)
        self._add([(session, 0, indexed_words(self.texts([(session, 0)])[session, 0]))])

    def rebuild(self) -> int:
        self._clear()
        self._con.execute("UPDATE settings SET value = 0 WHERE name != 'snippet_bytes'")
        self.catch_up()
        self.compact()
        return sum(self._con.execute(f"SELECT count(*) FROM {table}").get for table in _SOURCES)

    def texts(self, entries: Iterable[Entry]) -> dict[Entry, str]:
        """The whole text of each entry."""
        keys = defaultdict(list)
        for table, key in map(row_of, entries):
            keys[table].append(key)
        return {
            (session, entry): text
            for table, own in keys.items()
            for _, session, entry, text in self._select(
                table, DEFAULT_FTS_SNIPPET_BYTES, f"{_SOURCES[table].key} IN {NUMBERS}", Listed(own)
            )
        }

    def _select(self, table: str, size: int, where: str, value: object) -> list[tuple[int, int, int, str]]:
        rows = self._con.execute(f"SELECT {', '.join(_SOURCES[table])} FROM {table} WHERE {where}", [value])
        return [
            (key, session, entry, _text(names, [*texts, *_texts_in(details)], size))
            for key, session, entry, names, *texts, details in rows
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
        insert_rows(self._con, "search", ("session", "entry", "words"), rows)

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


def _texts_in(details: str | None) -> list[object]:
    """The calls that a message asks for, which may never get a result, or a question's prompt and its call."""
    if not details or not ('"tool_calls"' in details or '"prompt"' in details):
        return []
    try:
        fields = json.loads(details)
        asked = [part for call in fields.get("tool_calls", ()) for part in (call.get("name"), call.get("arguments"))]
    except (ValueError, TypeError, AttributeError):  # a damaged row must not stop every write
        return []
    return [*asked, fields.get("prompt"), fields.get("arguments")]


def _text(names: str | None, texts: Iterable[object], size: int) -> str:
    parts = (_first_bytes(unescaped(storable(text, "text")), size) for text in texts if isinstance(text, str))
    return " ".join(filter(None, (names, *parts)))


def _first_bytes(text: str, size: int) -> str:
    """A character that the cut would split is dropped."""
    return text if 4 * len(text) <= size else text.encode()[:size].decode(errors="ignore")


def _quoted(term: str) -> str:
    # Folding left no quote in the term, and inside quotes nothing else is syntax.
    return f'"{term}"'
