"""The index of a store, `sessions/sessions.json`, and its records."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ..atomic import as_storage_error, locked, write_whole
from ..errors import DamagedFile
from ..jsonl import Time, encode, read_document
from ..records import Malformed, OpenRecord, validated

SESSIONS_FOLDER = "sessions"
INDEX_FILE = "sessions.json"
DEFAULT_AUTO_CONTINUES = 3
MAX_AUTO_CONTINUES = 20

GoalStatus: TypeAlias = Literal["active", "satisfied", "exhausted"]
# Entries are changed as they were read, so that unknown fields, nanoseconds and the order of keys all survive.
Entries: TypeAlias = dict[str, dict[str, Any]]


class Goal(OpenRecord):
    """What a session is working towards, and how often it may go on unprompted."""

    description: str
    created_at: Time
    max_auto_continues: int = DEFAULT_AUTO_CONTINUES
    auto_continue_count: int = 0
    status: str = "active"


class FileSession(OpenRecord):
    """A session of a `FileSessionStore`."""

    id: str
    title: str
    kind: str = ""
    hidden: bool = False
    parent_session_id: str | None = None
    root_session_id: str | None = None
    tool_config: dict[str, Any] | None = None
    last_compaction_mode: str | None = None
    prompt_override: str | None = None
    work_dirs: tuple[str, ...] = ()
    current_dir: str = ""
    goal: Goal | None = None
    created_at: Time
    updated_at: Time


def read_index(path: Path) -> Entries:
    with as_storage_error(path):
        entries = read_document(path) if path.exists() else None
    if entries is None:
        return {}
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise DamagedFile(path, 1, "it is not an object that maps ids to sessions")
    return entries


def read_entry(path: Path, session_id: str, entry: dict[str, Any]) -> FileSession:
    try:
        # Go writes an empty list as null.
        session = validated(FileSession, {key: value for key, value in entry.items() if value is not None})
        if session.id != session_id:
            raise Malformed(f"its id is {session.id!r:.60}")
    except Malformed as error:
        raise DamagedFile(path, _line_of(path, session_id), f"in the session {session_id!r:.60}, {error}") from None
    return session


@contextmanager
def editing_index(path: Path) -> Iterator[Entries]:
    """The entries, locked, and saved at the end if they changed."""
    with locked(path):
        entries = read_index(path)
        before = {session_id: dict(entry) for session_id, entry in entries.items()}
        yield entries
        if entries != before:
            write_whole(path, encode(dict(sorted(entries.items())), indent=2))


def _line_of(path: Path, session_id: str) -> int | None:
    key = encode(session_id) + b":"
    with as_storage_error(path):
        lines = path.read_bytes().splitlines()
    return next((number for number, line in enumerate(lines, 1) if key in line), None)
