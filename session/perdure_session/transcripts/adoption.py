"""Joining a thread's older transcripts, which have no session id, into one that has."""

from pathlib import Path

from ..atomic import StrPath
from ..jsonl import files_in
from .format import TOTALS, TRANSCRIPTS_FOLDER, VERSION, AnyRecord
from .reader import Transcript, read_quietly, warn_of_skipped
from .storage import OnDisk


def adopt_legacy_transcripts(workspace: StrPath, stem: str, *, thread_id: str, agent: str) -> Transcript | None:
    """Write the thread's older transcripts, oldest first, as the session `stem`, and return the result.

    Returns None, having written nothing, if that session exists or there is nothing to adopt. The sources are never
    changed. A file that cannot be read raises, since it may be part of the conversation.
    """
    storage = OnDisk(workspace, stem)
    folder = Path(workspace) / TRANSCRIPTS_FOLDER
    if storage.exists() or not folder.is_dir():
        return None
    with storage.lock():
        if storage.exists():
            return None
        sources = sorted(_candidates(folder, thread_id, agent), key=lambda source: source.meta.created)
        if not sources:
            return None
        first = sources[0].meta
        meta = sources[-1].meta.model_copy(
            update={total: sum(getattr(source.meta, total) for source in sources) for total in TOTALS}
            | {
                "version": VERSION,
                "session_id": stem,
                "parent_session_id": None,
                "created": first.created,
                "updated": max(source.meta.updated for source in sources),
                "prefix_message_count": first.prefix_message_count,
            }
        )
        records: list[AnyRecord] = [meta, *(message for source in sources for message in source.messages)]
        snapshots = [source.tools for source in sources if source.tools is not None]
        return storage.append([*records, *snapshots[-1:]])


def _candidates(folder: Path, thread_id: str, agent: str) -> list[Transcript]:
    found = []
    for path in files_in(folder):
        if "__" in path.stem:
            continue
        transcript = read_quietly(path)
        meta = transcript.meta
        if not meta.session_id and meta.thread_id == thread_id and agent in (meta.agent_id, meta.agent):
            found.append(warn_of_skipped(transcript))
    return found
