"""History to and from a tinyagents workspace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from perdure_checkpoint.errors import StorageError

from ..atomic import is_file_name, write_new
from ..history import Session
from ..jsonl import files_in, read_lines
from ..message import Message, listed_parts, pictures_as_parts
from ..records import Malformed, validated
from ..tools import ToolSnapshot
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
from .text_calls import with_text_calls_read

# Each total of what was spent, and the field of a reply's usage that it sums.
_SPEND = {
    "input_tokens": "input",
    "output_tokens": "output",
    "cached_input_tokens": "cached_input",
    "charged_amount_usd": "cost_usd",
}


def tinyagents_sources(folder: Path, files: Sequence[Path]) -> list[Source]:
    siblings = _Folder(folder, files)
    return [Source(path, siblings.name(path), siblings.parent(path), partial(siblings.load, path)) for path in files]


class _Folder:
    """The first metadata of each transcript in a folder, which is enough to tell how they are related."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self._heads = {path: head for path in {*files, *files_in(folder)} if (head := _head(path))}
        self._legacy: dict[tuple[str, str], list[Path]] = defaultdict(list)
        self._roots: dict[str, list[Path]] = defaultdict(list)  # by thread
        self._threads_under: dict[str, set[str]] = defaultdict(set)  # of the sub-agents whose stems begin so
        for path, head in sorted(self._heads.items()):
            if not head.thread_id:
                continue
            if "__" in path.stem:
                self._threads_under[path.stem.partition("__")[0]].add(_callers_thread(head.thread_id))
                continue
            self._roots[head.thread_id].append(path)
            if not head.session_id:
                self._legacy[head.thread_id, head.agent_id or head.agent].append(path)

    def name(self, path: Path) -> str:
        head = self._heads.get(path)
        return (head and head.session_id) or path.stem

    def parent(self, path: Path) -> str | None:
        if (head := self._heads.get(path)) and head.parent_session_id:
            return head.parent_session_id
        if not (stem := path.stem.rpartition("__")[0]):
            return None
        caller = path.with_name(f"{stem}.jsonl")
        if head and caller not in self._heads:
            caller = self._root_by_thread(path, head) or caller
        return self.name(caller)

    def _root_by_thread(self, path: Path, head: TranscriptMeta) -> Path | None:
        """A root with a session id has another name than its sub-agents' stems begin with, so only a thread links them.

        A sub-agent that was given a thread of its own goes by those of the others under the same name.
        """
        prefix = path.stem.partition("__")[0]
        roots = self._roots.get(_callers_thread(head.thread_id or "")) or [
            root for thread in sorted(self._threads_under[prefix]) for root in self._roots.get(thread, ())
        ]

        def likelihood(root: Path) -> tuple[bool, bool, float]:
            """The agent that the stem names, and of its generations the last to start before the sub-agent did."""
            meta = self._heads[root]
            lead = (head.created - self._start(root, meta)).total_seconds()
            return f"_{meta.agent_id or meta.agent}_" in f"{prefix}_", lead >= 0, -abs(lead)

        return max(roots, key=likelihood, default=None)

    def _start(self, path: Path, head: TranscriptMeta) -> datetime:
        """A later generation inherits `created`."""
        return head.updated if split_generation(self.name(path))[1] else head.created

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
        paid = _requests_paid_in([message for each in earlier for message in each.messages])
        messages = [_unpaid(each) if known.take(each) or _request(each) in paid else each for each in messages]
        # Recent versions of tinyagents write zeros in the metadata, and record spend only on the replies.
        if any(not any(getattr(each, total) for total in _SPEND) for each in (head, meta)):
            for total, part in _SPEND.items():
                totals[total] = max(totals[total], sum(getattr(each.usage, part) for each in messages if each.usage))

        session = {
            "agent_definition_id": meta.agent_id or meta.agent,
            "agent_definition_name": meta.agent,
            "session_key": f"tinyagents:{digest(identity, head.agent, head.created)}",
            "thread_id": meta.thread_id,
            "source_channel": "tinyagents",
            "status": "interrupted" if messages and is_partial(messages[-1]) else "completed",
            "model": meta.model or next((each.model for each in reversed(messages) if each.model), None),
            "cost_usd": totals.pop("charged_amount_usd"),
            "started_at": self._start(path, head),
            "ended_at": meta.updated,
        }
        details = {} if transcript.tools is None else {"tools": transcript.tools.to_json()}
        read, rows = list(with_text_calls_read(messages)), {id(each): _with_markers(each) for each in messages}
        read_from = [rows[id(source)] for _, source in read]
        return Loaded(session | totals, [message for message, _ in read], transcript.skipped, details, read_from)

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


def _callers_thread(thread: str) -> str:
    """A sub-agent has its caller's thread, or one that is named after it."""
    return thread.partition("-subagent-")[0]


def _request(message: Message) -> str | None:
    request = message.extra.get("request_id")
    return request if isinstance(request, str) else None


def _requests_paid_in(messages: Sequence[Message]) -> set[str]:
    """A reply that a compaction has reworded still has its request's id, which shows that it was paid for."""
    return {request for message in messages if message.usage and (request := _request(message))}


def _unpaid(message: Message) -> Message:
    return message.model_copy(update={"usage": None})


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
            marks = (old.timestamp, message.timestamp), (_request(old), _request(message))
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
    paid, kept_calls = _requests_paid_in(live), set[str]()
    for message in replacement:
        kept = known.take(message)
        if message.tool_calls:
            kept_calls = {call.id for call in message.tool_calls if kept and call.id in answered}
        # A compaction may shorten the result of a call that it keeps. The tool did not run again.
        if not kept and message.tool_call_id not in kept_calls:
            yield _unpaid(message) if _request(message) in paid else message


def _filled(message: Message) -> Message:
    """The message with what its row only implies: the call that it answers, or the text of its parts."""
    implied: dict[str, Any] = {"model": None} if message.model == "" else {}
    if message.role == "tool" and message.tool_call_id is None and message.id:
        implied["tool_call_id"] = message.id
    if not message.content and (parts := listed_parts(message.extra)):
        implied["content"] = "\n".join(part["text"] for part in parts if isinstance(part.get("text"), str))
    return message.model_copy(update=implied) if implied else message


def _with_markers(message: Message) -> Message:
    """A user's message with its pictures written into its text, as an older row has them and format 1 imported them."""
    parts = listed_parts(message.extra)
    if message.role != "user" or not any("url" in part for part in parts):
        return message
    text = "".join(f"[OH_IMAGE:{part['url']}]" if "url" in part else str(part.get("text", "")) for part in parts)
    return message.model_copy(update={"content": text})


def export_tinyagents(
    session: Session, conversation: Sequence[Message], details: dict[str, Any], workspace: Path
) -> Path:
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
    tools = [ToolSnapshot(details["tools"])] if "tools" in details else []
    write_new(path, encode_records([meta, *map(_as_record, conversation), *tools])[0])
    return path


def _as_record(message: Message) -> AnyRecord:
    if not is_partial(message):
        return pictures_as_parts(message)
    extra = {key: value for key, value in message.extra.items() if key != "interrupted"}
    return Partial(message=message.model_copy(update={"extra": extra}))


def _stem(session_id: str) -> str:
    return session_id if is_file_name(session_id) else digest(session_id)
