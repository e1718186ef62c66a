"""A folder of sessions."""

import builtins
import os
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypedDict, Unpack, get_args

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import create_private_folder

from ..atomic import StrPath, file_name, is_file_name, locked
from ..errors import CwdNotEligible, InvalidSessionState, SessionKindUnsupported, SessionNotFound
from ..jsonl import format_time
from ..records import validated_input
from .index import (
    DEFAULT_AUTO_CONTINUES,
    INDEX_FILE,
    MAX_AUTO_CONTINUES,
    SESSIONS_FOLDER,
    Entries,
    FileSession,
    GoalStatus,
    editing_index,
    read_entry,
    read_index,
)


class Settings(TypedDict, total=False):
    tool_config: dict[str, Any] | None
    prompt_override: str | None
    last_compaction_mode: str | None


class FileSessionStore:
    """The sessions in `{folder}/sessions`. Any number of threads and processes may use it at once.

    Every change sets the session's `updated_at`, and returns the session.
    """

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(os.path.realpath(folder))
        self._index = self.folder / SESSIONS_FOLDER / INDEX_FILE

    def create(
        self, title: str, *, kind: str = "", hidden: bool = False, parent_session_id: str | None = None
    ) -> FileSession:
        """Add a session with a new id, and make its folder for artifacts."""
        if kind == "main":
            raise InvalidInput("A store has one main session. Get it with ensure_main().")
        with editing_index(self._index) as entries:
            return self._add(entries, title, kind, hidden, parent_session_id)

    def ensure_main(self) -> FileSession:
        """The one session of kind `main`, created if need be."""
        return self._ensure("main", "main", hidden=False, matches=lambda session: session.kind == "main")

    def ensure_worker(self, project: str) -> FileSession:
        """The project's hidden worker session, created if need be."""
        if not project.strip():
            raise InvalidInput("A worker session belongs to a project. Give the project's name.")
        title = f"worker:{project.strip()}"
        return self._ensure(
            title, "worker", hidden=True, matches=lambda session: (session.kind, session.title) == ("worker", title)
        )

    def get(self, session_id: str) -> FileSession:
        """The session, or `SessionNotFound`."""
        return self._find(read_index(self._index), session_id)

    def list(self, *, include_hidden: bool = False) -> builtins.list[FileSession]:
        """The sessions, latest update first."""
        sessions = [session for session in self._all(read_index(self._index)) if include_hidden or not session.hidden]
        return sorted(sessions, key=lambda session: (session.updated_at, session.created_at), reverse=True)

    def latest(self, *, include_hidden: bool = False) -> FileSession:
        """The session that was updated last, or `SessionNotFound`."""
        if sessions := self.list(include_hidden=include_hidden):
            return sessions[0]
        raise SessionNotFound(f"{self.folder} has no sessions to choose the latest from. Create one first.")

    def transcript_path(self, session_id: str) -> Path:
        """Where the session's messages are, or would be."""
        return self._index.with_name(f"{file_name(session_id)}.jsonl")

    def touch(self, session_id: str) -> FileSession:
        """Mark the session as updated now."""
        return self._change(session_id, lambda session, entry: {})

    def rename(self, session_id: str, title: str) -> FileSession:
        """Change the session's title."""
        if not title.strip():
            raise InvalidInput("A session's title cannot be blank. Give it some text.")
        return self._change(session_id, lambda session, entry: {"title": title})

    def configure(self, session_id: str, **settings: Unpack[Settings]) -> FileSession:
        """Set `tool_config`, `prompt_override` or `last_compaction_mode`. None clears one."""
        if unknown := settings.keys() - Settings.__annotations__:
            raise InvalidInput(f"{min(unknown)!r} is not a setting. Choose from {', '.join(Settings.__annotations__)}.")
        return self._change(session_id, lambda session, entry: dict(settings))

    def delete(self, session_id: str) -> None:
        """Remove the session and its messages, if they exist. Its artifacts stay."""
        if not os.path.isdir(self._index.parent):
            return
        # The entry goes first: a crash in between leaves a spare file, not a session that lost its messages.
        with editing_index(self._index) as entries:
            entries.pop(session_id, None)
        if is_file_name(session_id):
            with locked(path := self.transcript_path(session_id)):
                path.unlink(missing_ok=True)

    def set_work_dirs(self, session_id: str, folders: Iterable[StrPath]) -> FileSession:
        """Set the folders that follow the session's own. A current folder that is now outside them is reset."""
        if isinstance(folders, str | os.PathLike):
            raise InvalidInput(f"Give a list of folders, such as [{os.fspath(folders)!r}].")
        given = [_canonical(folder) for folder in folders if os.fspath(folder).strip()]

        def change(session: FileSession, entry: dict[str, Any]) -> dict[str, Any]:
            dirs = [*dict.fromkeys([self._artifacts(session.id), *given])]
            current = session.current_dir if _inside(session.current_dir, dirs) else dirs[0]
            return {"work_dirs": dirs, "current_dir": current}

        return self._change(session_id, change)

    def set_current_dir(self, session_id: str, folder: StrPath) -> FileSession:
        """Move to a folder in or under one of `work_dirs`. An empty string goes back to the session's own."""

        def change(session: FileSession, entry: dict[str, Any]) -> dict[str, Any]:
            current = _canonical(folder) if os.fspath(folder).strip() else self._artifacts(session.id)
            if not _inside(current, session.work_dirs):
                raise CwdNotEligible(
                    f"{current} is not in the working folders of the session {session.id}. "
                    "Add it with set_work_dirs() first."
                )
            return {"work_dirs": [*session.work_dirs], "current_dir": current}

        return self._change(session_id, change)

    def set_goal(
        self, session_id: str, description: str, *, max_auto_continues: int = DEFAULT_AUTO_CONTINUES
    ) -> FileSession:
        """Start a new goal. `max_auto_continues` is capped at 20, and zero or less means the default."""
        if not description.strip():
            raise InvalidInput("A goal needs a description. To remove the goal, call clear_goal().")
        limit = min(max_auto_continues, MAX_AUTO_CONTINUES) if max_auto_continues > 0 else DEFAULT_AUTO_CONTINUES

        def change(session: FileSession, entry: dict[str, Any]) -> dict[str, Any]:
            if session.kind not in ("main", ""):
                raise SessionKindUnsupported(
                    f"The session {session.id} is of kind {session.kind!r}. Set goals on a main or plain session."
                )
            goal = {"description": description, "created_at": _now(), "max_auto_continues": limit}
            return {"goal": goal | {"auto_continue_count": 0, "status": "active"}}

        return self._change(session_id, change)

    def update_goal(
        self, session_id: str, *, status: GoalStatus | None = None, auto_continue_count: int | None = None
    ) -> FileSession:
        """Change the given fields of the session's goal."""
        if status not in (None, *get_args(GoalStatus)):
            raise InvalidInput(f"{status!r} is not a goal's status. Choose from {', '.join(get_args(GoalStatus))}.")
        given = {"status": status, "auto_continue_count": auto_continue_count}

        def change(session: FileSession, entry: dict[str, Any]) -> dict[str, Any]:
            if session.goal is None:
                raise InvalidSessionState(f"The session {session.id} has no goal. Call set_goal() first.")
            return {"goal": entry["goal"] | {key: value for key, value in given.items() if value is not None}}

        return self._change(session_id, change)

    def clear_goal(self, session_id: str) -> FileSession:
        """Remove the session's goal, if it has one."""
        return self._change(session_id, lambda session, entry: {"goal": None})

    def _ensure(self, title: str, kind: str, *, hidden: bool, matches: Callable[[FileSession], bool]) -> FileSession:
        with editing_index(self._index) as entries:
            oldest = min(filter(matches, self._all(entries)), key=lambda session: session.created_at, default=None)
            return oldest or self._add(entries, title, kind, hidden, None)

    def _add(self, entries: Entries, title: str, kind: str, hidden: bool, parent_id: str | None) -> FileSession:
        parent = None if parent_id is None else self._find(entries, parent_id)
        session_id, now = os.urandom(8).hex(), _now()
        own = self._artifacts(session_id)
        entry = {
            "id": session_id,
            "title": title,
            "kind": kind,
            "hidden": hidden,
            "parent_session_id": parent_id,
            "root_session_id": (parent.root_session_id or parent.id) if parent else session_id,
            "work_dirs": [own],
            "current_dir": own,
            "created_at": now,
            "updated_at": now,
        }
        session = self._put(entries, session_id, entry)
        create_private_folder(Path(own))
        return session

    def _change(self, session_id: str, change: Callable[[FileSession, dict[str, Any]], dict[str, Any]]) -> FileSession:
        if not os.path.exists(self._index):
            raise self._not_found(session_id)
        with editing_index(self._index) as entries:
            changes = change(self._find(entries, session_id), entries[session_id])
            return self._put(entries, session_id, changes | {"updated_at": _now()})

    def _put(self, entries: Entries, session_id: str, changes: dict[str, Any]) -> FileSession:
        emptied = {key for key, value in changes.items() if not value and key != "title"}
        entry = {key: value for key, value in (entries.get(session_id, {}) | changes).items() if key not in emptied}
        validated_input(FileSession, {key: value for key, value in entry.items() if value is not None}, "the session")
        entries[session_id] = entry
        return self._find(entries, session_id)

    def _all(self, entries: Entries) -> builtins.list[FileSession]:
        return [self._find(entries, session_id) for session_id in entries]

    def _find(self, entries: Entries, session_id: str) -> FileSession:
        if session_id not in entries:
            raise self._not_found(session_id)
        session = read_entry(self._index, session_id, entries[session_id])
        if not is_file_name(session_id):
            return session
        # A store that was moved, or written before sessions had folders, names some other folder first.
        own = self._artifacts(session_id)
        dirs = tuple(dict.fromkeys([own, *session.work_dirs]))
        return session.model_copy(update={"work_dirs": dirs, "current_dir": session.current_dir or own})

    def _artifacts(self, session_id: str) -> str:
        return _canonical(self.folder / "artifacts" / file_name(session_id))

    def _not_found(self, session_id: str) -> SessionNotFound:
        return SessionNotFound(f"{self.folder} has no session {session_id!r:.80}. Call list() to see what it has.")


def _now() -> str:
    return format_time(datetime.now(UTC))


def _canonical(folder: StrPath) -> str:
    try:
        return os.path.realpath(folder)
    except ValueError as error:
        raise InvalidInput(f"{os.fspath(folder)!r:.80} is not a path: {error}. Correct it.") from None


def _inside(folder: str, dirs: Iterable[str]) -> bool:
    path = Path(_canonical(folder))
    return any(path.is_relative_to(_canonical(allowed)) for allowed in dirs)
