"""History to and from a TARS store."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from perdure_checkpoint.errors import InvalidInput

from ..atomic import file_name, is_file_name, locked, write_whole
from ..errors import DamagedFile
from ..file_sessions import (
    INDEX_FILE,
    SESSIONS_FOLDER,
    editing_index,
    encode_messages,
    read_entry,
    read_index,
    read_with_torn,
)
from ..history import Session
from ..jsonl import Damage, format_time, read_document
from ..message import Message, known_cost
from .source import Loaded, Source, digest, is_partial

_RANDOM_ID = re.compile(r"[0-9a-f]{16}")
_IN_SESSION = ("id", "title", "parent_session_id", "created_at", "updated_at")
# Not its kind or its folders, which belong to the store that it came from.
_EXPORTED = ("goal", "tool_config", "prompt_override")


def tars_sources(folder: Path, files: Sequence[Path], *, whole_index: bool) -> list[Source]:
    """The sessions of these files and, with `whole_index`, those that the folder's index alone knows."""
    index = folder / INDEX_FILE
    entries = read_index(index)
    paths = {path.stem: path for path in files}
    if whole_index:
        paths |= {name: folder / f"{name}.jsonl" if is_file_name(name) else index for name in entries}
    sources = []
    for name, path in paths.items():
        entry = entries.get(name)
        parent = entry and entry.get("parent_session_id")
        load = partial(_load, path, name, entry)
        sources.append(Source(path, name, parent if isinstance(parent, str) else None, load))
    return sources


def _load(path: Path, name: str, entry: dict[str, Any] | None) -> Loaded:
    listed = None if entry is None else read_entry(path.with_name(INDEX_FILE), file_name(name), entry)
    messages, torn = read_with_torn(path)
    times = [message.timestamp for message in messages if message.timestamp]
    if listed:
        times += [listed.created_at, listed.updated_at]
    if not times:
        raise DamagedFile(path, 1, "it holds no messages, and no index describes it")
    # A name that someone chose, such as chat.jsonl, may be the name of another conversation too.
    identity = name if listed or _RANDOM_ID.fullmatch(name) else digest(times[0], messages[0].content)
    used = [message.usage for message in messages if message.usage]
    session = {
        "agent_definition_id": "tars",
        "agent_definition_name": listed.title if listed else name,
        "session_key": f"tars:{identity}",
        "source_channel": "tars",
        "status": "completed",
        "turn_count": sum(message.role == "user" for message in messages),
        "input_tokens": sum(usage.input for usage in used),
        "output_tokens": sum(usage.output for usage in used),
        "cached_input_tokens": sum(usage.cached_input for usage in used),
        "cost_usd": sum(usage.cost_usd for usage in used) if used and None not in map(known_cost, used) else None,
        "started_at": listed.created_at if listed else times[0],
        "ended_at": max(times),
    }
    skipped = [torn] if torn else []
    details = {key: value for key, value in (entry or {}).items() if key not in _IN_SESSION}
    if (tasks := path.with_name(f"{path.stem}.tasks.json")).exists():
        try:
            details["tasks"] = read_document(tasks)
        except DamagedFile as error:
            skipped.append(Damage(tasks, error.line, error.problem))
    return Loaded(session, messages, skipped, details)


def export_tars(session: Session, conversation: Sequence[Message], details: dict[str, Any], store: Path) -> Path:
    name = _tars_id(session.id)
    path = store / SESSIONS_FOLDER / f"{name}.jsonl"
    # In this format a result carries its own call, so a message that only asks for tools has nothing left to say.
    data = encode_messages(
        message.model_copy(update={"tool_calls": ()})
        for message in conversation
        if not is_partial(message) and (message.content or message.usage or not message.tool_calls)
    )
    entry = {"id": name, "title": session.agent_definition_name}
    if session.parent_session_id is not None:
        entry["parent_session_id"] = _tars_id(session.parent_session_id)
    entry["created_at"] = format_time(session.started_at)
    entry["updated_at"] = format_time(session.ended_at or session.started_at)
    entry |= {key: details[key] for key in _EXPORTED if key in details}
    with editing_index(path.with_name(INDEX_FILE)) as entries, locked(path):
        # The same bytes with no entry are an export that was killed halfway, which this one finishes.
        if name in entries or (path.exists() and path.read_bytes() != data):
            raise InvalidInput(f"{store} already has the session {name}. Delete it there, or export to another folder.")
        write_whole(path, data)
        entries[name] = entry
    return path


def _tars_id(session_id: str) -> str:
    return session_id if _RANDOM_ID.fullmatch(session_id) else digest(session_id)
