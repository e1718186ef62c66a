"""Reading a transcript: what a model is sent next, and what a person is shown."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from perdure_checkpoint.errors import NewerFormat

from ..atomic import StrPath, as_storage_error
from ..errors import DamagedFile, SessionNotFound
from ..jsonl import Damage, read_lines
from ..message import Message
from ..records import Malformed
from ..tools import ToolSnapshot, prefix_length
from .format import AnyRecord, Compaction, DisplayRecord, Partial, TranscriptMeta, read_record

log = logging.getLogger("perdure.session")


@dataclass(frozen=True)
class Transcript:
    """A transcript, replayed.

    `messages` is what a model is sent. `display` is every message, partial and compaction in the order of the file.
    `tools` is None if no tools were ever recorded.
    """

    meta: TranscriptMeta
    messages: tuple[Message, ...] = ()
    tools: ToolSnapshot | None = None
    display: tuple[DisplayRecord, ...] = ()
    skipped: tuple[Damage, ...] = ()

    @property
    def prefix(self) -> tuple[Message, ...]:
        """The messages that are frozen at the start."""
        return self.messages[: prefix_length(self.messages, self.meta.prefix_message_count)]

    @property
    def history(self) -> tuple[Message, ...]:
        """The messages after the prefix."""
        return self.messages[len(self.prefix) :]


def read_transcript(path: StrPath) -> Transcript:
    """Replay a file. A line that cannot be read is logged, listed in `skipped`, and otherwise passed over."""
    return warn_of_skipped(read_quietly(Path(path)))


def warn_of_skipped(transcript: Transcript) -> Transcript:
    for damage in transcript.skipped:
        log.warning("Skipped %s", damage)
    return transcript


def read_quietly(path: Path) -> Transcript:
    with as_storage_error(path):
        if not path.exists():
            raise SessionNotFound(f"There is no transcript at {path}. Check the path.")
    records: list[AnyRecord] = []
    skipped: list[Damage] = []
    unfinished: tuple[int, int] | None = None  # the first line of a turn that has yet to end, and the records before it
    for line in read_lines(path):
        if line.continued:
            unfinished = unfinished or (line.number, len(records))
        elif not line.torn:
            unfinished = None
        try:
            if line.problem:
                raise Malformed(line.problem)
            if not records and "_meta" not in line.fields:
                raise Malformed("'_meta' is missing")
            records.append(read_record(line.fields))
        except Malformed as error:
            if not records:
                raise DamagedFile(path, line.number, f"a transcript starts with its metadata, but {error}") from None
            skipped.append(Damage(path, line.number, str(error)))
        except NewerFormat as error:
            raise NewerFormat(f"{path}, line {line.number} {error}. Upgrade Perdure to read it.") from None
    if unfinished:
        number, finished = unfinished
        del records[finished:]
        skipped = [each for each in skipped if (each.line or 0) < number]
        skipped.append(Damage(path, number, "the turn that begins here is cut short"))
    if not records or not isinstance(records[0], TranscriptMeta):
        raise DamagedFile(path, 1, "a transcript starts with its metadata, but the file is empty")
    return replay(Transcript(records[0], skipped=tuple(skipped)), records)


def replay(start: Transcript, records: Iterable[AnyRecord]) -> Transcript:
    meta, messages, tools, display = start.meta, list(start.messages), start.tools, list(start.display)
    for record in records:
        match record:
            case TranscriptMeta():
                meta = record
            case ToolSnapshot():
                tools = record
            case Compaction():
                messages = list(record.replacement)
                display.append(record)
            case Partial():
                display.append(record)
            case Message():
                messages.append(record)
                display.append(record)
    return Transcript(meta, tuple(messages), tools, tuple(display), start.skipped)
