"""History to and from a tinyagents workspace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from perdure_checkpoint.errors import StorageError

from ..atomic import is_file_name, write_new
from ..history import Session
from ..jsonl import files_in, read_lines
from ..message import Message
from ..records import Malformed, validated
from ..transcripts import (
    TOTALS,
    TRANSCRIPTS_FOLDER,
    VERSION,
    AnyRecord,
    Partial,
    Transcript,
    TranscriptMeta,
    encode_records,
    read_quietly,
    split_generation,
    with_generation,
)
from .source import Loaded, Source, digest, is_partial


def tinyagents_sources(folder: Path, files: Sequence[Path]) -> list[Source]:
    siblings = _Folder(folder, files)
    return [Source(path, siblings.name(path), siblings.parent(path), partial(siblings.load, path)) for path in files]


class _Folder:
    """The first metadata of each transcript in a folder, which is enough to tell how they are related."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self._heads = {path: head for path in {*files, *files_in(folder)} if (head := _head(path))}
        self._legacy: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path, head in self._heads.items():
            if head.thread_id and not head.session_id and "__" not in path.stem:
                self._legacy[head.thread_id, head.agent_id or head.agent].append(path)

    def name(self, path: Path) -> str:
        head = self._heads.get(path)
        return (head and head.session_id) or path.stem

    def parent(self, path: Path) -> str | None:
        if (head := self._heads.get(path)) and head.parent_session_id:
            return head.parent_session_id
        caller = path.stem.rpartition("__")[0]
        return self.name(path.with_name(f"{caller}.jsonl")) if caller else None

    def load(self, path: Path) -> Loaded:
        transcript = read_quietly(path)
        meta = transcript.meta
        head = self._heads.get(path, meta)
        messages = list(_full_record(transcript))
        opening = next((message.content for message in messages if message.role == "user"), None)
        # Sub-agents that run side by side can agree in everything but the names of their files.
        identity = head.session_id or (path.stem if "__" in path.stem else [head.thread_id, head.task_id, opening])

        # A successor or an adopted transcript starts with what earlier files spent, and those count it already.
        earlier = self._earlier(path, head)
        totals = {total: getattr(meta, total) for total in TOTALS}
        spent = {total: sum(getattr(each.meta, total) for each in earlier) for total in TOTALS}
        if earlier and min(each.meta.created for each in earlier) == head.created:
            totals = {total: max(0, totals[total] - spent[total]) for total in TOTALS}
        known = _Known([message for each in earlier for message in each.messages])
        messages = [each.model_copy(update={"usage": None}) if known.take(each) else each for each in messages]

        session = {
            "agent_definition_id": meta.agent_id or meta.agent,
            "agent_definition_name": meta.agent,
            "session_key": f"tinyagents:{digest(identity, head.agent, head.created)}",
            "thread_id": meta.thread_id,
            "source_channel": "tinyagents",
            "status": "interrupted" if messages and is_partial(messages[-1]) else "completed",
            "model": meta.model,
            "cost_usd": totals.pop("charged_amount_usd"),
            "started_at": head.updated if split_generation(self.name(path))[1] else head.created,
            "ended_at": meta.updated,
        }
        return Loaded(session | totals, messages, transcript.skipped)

    def _earlier(self, path: Path, head: TranscriptMeta) -> list[Transcript]:
        paths = []
        if generation := split_generation(path.stem)[1]:
            paths = [path.with_name(f"{with_generation(path.stem, generation - 1)}.jsonl")]
        elif head.session_id and head.thread_id and "__" not in path.stem:
            legacy = self._legacy[head.thread_id, head.agent_id or head.agent]
            if any(self._heads[each].created == head.created for each in legacy):
                paths = [each for each in legacy if self._heads[each].created <= head.updated]
        found = []
        for each in filter(self._heads.__contains__, paths):
            # A file that cannot be read is reported when its own turn comes.
            with suppress(StorageError):
                found.append(read_quietly(each))
        return found


def _head(path: Path) -> TranscriptMeta | None:
    with suppress(StorageError, Malformed), closing(read_lines(path)) as lines:
        for line in lines:
            return validated(TranscriptMeta, line.fields.get("_meta"))
    return None


class _Known:
    """Messages that may be met again, in a compaction or in a later file. Each is recognised once."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages: dict[object, list[Message]] = defaultdict(list)
        for message in messages:
            self._messages[self._key(message)].append(message)

    def take(self, message: Message) -> bool:
        candidates = self._messages.get(self._key(message), [])
        for place, old in enumerate(candidates):
            # The same words at another time, or in another request, are a new message.
            marks = (old.timestamp, message.timestamp), (old.extra.get("request_id"), message.extra.get("request_id"))
            if all(one is None or other is None or one == other for one, other in marks):
                del candidates[place]
                return True
        return False

    @staticmethod
    def _key(message: Message) -> object:
        return message.role, message.content, message.id, message.tool_call_id, tuple(c.id for c in message.tool_calls)


def _full_record(transcript: Transcript) -> Iterator[Message]:
    """Everything that was said, once: also what a compaction dropped, and what it alone holds."""
    live: list[Message] = []
    for record in transcript.display:
        if isinstance(record, Message):
            live.append(record)
            yield _filled(record)
        elif isinstance(record, Partial):
            yield record.message.model_copy(update={"extra": record.message.extra | {"interrupted": True}})
        else:
            yield from map(_filled, _new_in(record.replacement, live))
            live = list(record.replacement)


def _new_in(replacement: Sequence[Message], live: Sequence[Message]) -> Iterator[Message]:
    known, answered = _Known(live), {message.tool_call_id for message in live}
    kept_calls: set[str] = set()
    for message in replacement:
        kept = known.take(message)
        if message.tool_calls:
            kept_calls = {call.id for call in message.tool_calls if kept and call.id in answered}
        # A compaction may shorten the result of a call that it keeps. The tool did not run again.
        if not kept and message.tool_call_id not in kept_calls:
            yield message


def _filled(message: Message) -> Message:
    """The message with what its row only implies: the call that it answers, or the text of its parts."""
    if message.role == "tool" and message.tool_call_id is None and message.id:
        return message.model_copy(update={"tool_call_id": message.id})
    if not message.content and isinstance(parts := message.extra.get("parts"), list):
        texts = [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
        return message.model_copy(update={"content": "\n".join(texts)})
    return message


def export_tinyagents(session: Session, conversation: Sequence[Message], workspace: Path) -> Path:
    name = _stem(session.id)
    meta = TranscriptMeta(
        version=VERSION,
        agent=session.agent_definition_name,
        agent_id=session.agent_definition_id,
        dispatcher="native",
        model=session.model,
        created=session.started_at,
        updated=session.ended_at or session.started_at,
        turn_count=session.turn_count,
        input_tokens=session.input_tokens,
        output_tokens=session.output_tokens,
        cached_input_tokens=session.cached_input_tokens,
        charged_amount_usd=session.cost_usd or 0.0,
        thread_id=session.thread_id,
        session_id=name,
        parent_session_id=session.parent_session_id and _stem(session.parent_session_id),
    )
    path = workspace / TRANSCRIPTS_FOLDER / f"{name}.jsonl"
    write_new(path, encode_records([meta, *map(_as_record, conversation)])[0])
    return path


def _as_record(message: Message) -> AnyRecord:
    if not is_partial(message):
        return message
    extra = {key: value for key, value in message.extra.items() if key != "interrupted"}
    return Partial(message=message.model_copy(update={"extra": extra}))


def _stem(session_id: str) -> str:
    return session_id if is_file_name(session_id) else digest(session_id)
