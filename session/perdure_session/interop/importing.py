"""Importing whatever a path holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure_checkpoint.errors import InvalidInput, NotFound, StorageError

from ..atomic import StrPath, as_storage_error
from ..database import Sql, outlasting_restarts, stamp
from ..errors import DamagedFile
from ..facade import History
from ..file_sessions import INDEX_FILE, SESSIONS_FOLDER
from ..history import SESSIONS, descends_from, import_converted, is_imported
from ..jsonl import Damage, files_in, read_lines
from ..transcripts import TRANSCRIPTS_FOLDER
from .conversation import history_of
from .source import Loaded, Source, digest
from .tars import tars_sources
from .tinyagents import tinyagents_sources

# Sessions share a transaction up to about this many messages: few syncs, and no other writer waits long.
_BATCH = 2000


@dataclass
class ImportSummary:
    """What an import did.

    `session_ids` has every session that was read, while the counts are of what was new. `skipped` lists lines that
    were passed over, and `refused` lists files of which nothing was imported.
    """

    session_ids: list[str] = field(default_factory=list)
    sessions: int = 0
    messages: int = 0
    tool_calls: int = 0
    skipped: list[Damage] = field(default_factory=list)
    refused: list[Damage] = field(default_factory=list)


def import_path(
    workspace: StrPath | History, path: StrPath, *, progress: Callable[[int, int], object] | None = None
) -> ImportSummary:
    """Add a TARS store, a tinyagents workspace, or one transcript of either, to history. The files are only read.

    Importing again adds only what is new. A file that cannot be imported raises if it is `path` itself; one in a
    folder is listed in `refused`, and the rest go on. `progress` is given the files done and their total.
    """
    path = Path(path).absolute()
    with as_storage_error(path):
        sources = _parents_first(_sources(path))
        single_file = path.is_file() and path.name != INDEX_FILE
    with history_of(workspace) as history:
        importer = _Importer(history, single_file)
        if progress:
            progress(0, len(sources))
        for done, batch in importer.batches(sources):
            importer.write(batch)
            if progress:
                progress(done, len(sources))
    return importer.summary


class _Importer:
    def __init__(self, history: History, single_file: bool) -> None:
        self.summary = ImportSummary()
        self._history = history
        self._single_file = single_file
        self._ids: dict[str, str] = {}

    def batches(self, sources: Sequence[Source]) -> Iterator[tuple[int, list[tuple[Source, Loaded]]]]:
        """Reads ahead of the transaction, so that the write lock is not held while files are parsed."""
        batch, size = [], 0
        for done, source in enumerate(sources, 1):
            try:
                batch.append((source, loaded := source.load()))
                size += len(loaded.messages) + 1
            except (StorageError, InvalidInput, NotFound) as error:
                self._refuse(source, error)
            if size >= _BATCH or done == len(sources):
                yield done, batch
                batch, size = [], 0

    def write(self, batch: Sequence[tuple[Source, Loaded]]) -> None:
        summary, ids = self.summary, self._ids

        def attempt() -> None:
            # Of copies, so that nothing is counted for a transaction that was lost.
            self.summary = ImportSummary(**{name: copy(value) for name, value in vars(summary).items()})
            self._ids = dict(ids)
            self._write_batch(batch)

        outlasting_restarts(self._history, attempt)

    def _write_batch(self, batch: Sequence[tuple[Source, Loaded]]) -> None:
        with self._history.with_transaction() as con:
            for source, loaded in batch:
                try:
                    self._write_one(con, source, loaded)
                except InvalidInput as error:
                    self._refuse(source, error)
                except UnicodeEncodeError:
                    self._refuse(source, InvalidInput(f"The name {source.path.name!r} is not valid UTF-8. Rename it."))

    def _write_one(self, con: Sql, source: Source, loaded: Loaded) -> None:
        session_id = _choose_id(con, source, loaded.session)
        placed = {"id": session_id, "parent_session_id": self._parent(con, source, session_id)}
        old = SESSIONS.get(con, session_id)
        unwritten = {"transcript_path": str(source.path), "labels": old.labels if old else {}}  # no file has these
        session = SESSIONS.build(loaded.session | placed | unwritten)
        # An older copy, such as a backup, may hold messages that history lacks, but its totals are out of date.
        details: dict[str, Any] | None = loaded.details
        if old and old.ended_at and session.ended_at and session.ended_at < old.ended_at:
            session, details = old.model_copy(update=placed), None
        added = import_converted(self._history, session, loaded.messages, details, loaded.read_from)
        self._ids[source.name] = session_id
        self.summary.session_ids.append(session_id)
        self.summary.sessions += added.sessions
        self.summary.messages += added.messages
        self.summary.tool_calls += added.tool_calls
        self.summary.skipped += loaded.skipped

    def _parent(self, con: Sql, source: Source, session_id: str) -> str | None:
        if source.parent in self._ids:
            return self._ids[source.parent]
        if old := SESSIONS.get(con, session_id):
            if old.parent_session_id is not None:
                return old.parent_session_id
            if descends_from(con, source.parent, session_id):
                return None
        return source.parent if source.parent and SESSIONS.get(con, source.parent) else None

    def _refuse(self, source: Source, error: Exception) -> None:
        if self._single_file:
            raise error
        if isinstance(error, DamagedFile):
            self.summary.refused.append(Damage(error.path, error.line, error.problem))
        else:
            self.summary.refused.append(Damage(source.path, None, str(error).removeprefix(f"{source.path}, ")))


def _choose_id(con: Sql, source: Source, session: dict[str, Any]) -> str:
    """The id that this conversation was imported under before; else its own, unless another conversation has that."""
    name, key, started = source.name, session["session_key"], session["started_at"]
    spare = f"{name}-{digest(key)[:8]}"
    where = "WHERE session_key = ? AND (started_at = ? OR id IN (?, ?)) LIMIT 1"
    if before := SESSIONS.select(con, where, (key, stamp(started), name, spare)):
        return before[0].id
    if (other := SESSIONS.get(con, name)) is None:
        return name
    # A file's key can change as it grows. The export of a session that was recorded here keeps its id, to be refused.
    same_file = other.transcript_path == str(source.path)
    return name if other.started_at == started and (same_file or not is_imported(con, name)) else spare


def _sources(path: Path) -> list[Source]:
    if not path.exists():
        raise NotFound(f"There is nothing at {path}. Check the path.")
    if path.is_file():
        if path.name == INDEX_FILE:
            return _in_folder(path.parent)
        if _is_tinyagents(path):
            return tinyagents_sources(path.parent, [path])
        return tars_sources(path.parent, [path], whole_index=False)
    raw = path / TRANSCRIPTS_FOLDER
    # Early versions of tinyagents kept a folder for each day.
    folders = [path / SESSIONS_FOLDER, raw, *sorted(raw.glob("*/"))]
    sources = [source for folder in folders if folder.is_dir() for source in _in_folder(folder)] or _in_folder(path)
    if not sources and not raw.is_dir() and not any((each / INDEX_FILE).exists() for each in (folders[0], path)):
        raise InvalidInput(
            f"{path} holds nothing to import. Give a TARS store (it has sessions/sessions.json), a tinyagents "
            "workspace (it has session_raw), or one .jsonl transcript."
        )
    return sources


def _in_folder(folder: Path) -> list[Source]:
    files = files_in(folder)
    if (folder / INDEX_FILE).exists():
        return tars_sources(folder, files, whole_index=True)
    theirs = [path for path in files if _is_tinyagents(path)]
    others = sorted(set(files) - set(theirs))
    return tinyagents_sources(folder, theirs) + tars_sources(folder, others, whole_index=False)


def _is_tinyagents(path: Path) -> bool:
    if TRANSCRIPTS_FOLDER in (path.parent.name, path.parent.parent.name):
        return True
    with suppress(StorageError), closing(read_lines(path)) as lines:
        for line in lines:
            return "_meta" in line.fields
    return False


def _parents_first(sources: Sequence[Source]) -> list[Source]:
    by_name = {source.name: source for source in sources}
    ordered: dict[int, Source] = {}
    for source in sources:
        chain: dict[int, Source] = {}
        link: Source | None = source
        while link and id(link) not in ordered and id(link) not in chain:
            chain[id(link)] = link
            link = by_name.get(link.parent or "")
        ordered |= reversed(chain.items())
    return list(ordered.values())
