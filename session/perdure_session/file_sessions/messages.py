"""A session's file of messages."""

import os
import time
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from perdure_checkpoint.errors import NotStorable

from ..atomic import StrPath, as_storage_error, locked, write_whole
from ..errors import DamagedFile
from ..jsonl import Damage, RowFormat, append_lines, encode_lines, read_lines
from ..message import AnyMessage, Message, as_message
from ..records import Malformed

_ROWS = RowFormat(
    keys={
        name: name
        for name in (
            *("id", "role", "content", "timestamp", "tool_name", "tool_call_id", "tool_args", "tool_is_error"),
            *("tool_calls", "model", "usage"),
        )
    },
    required=("role", "content", "timestamp"),
    borrowed=("tool_calls", "model", "usage"),
)


def read_messages(path: StrPath) -> list[Message]:
    """The messages, oldest first, or none if the file is missing. Any damage but a torn last line raises."""
    return read_with_torn(Path(path))[0]


def append_message(path: StrPath, message: AnyMessage) -> Message:
    """Add a message, creating the file if need be. Returns it as stored, with an id and a time if it had none."""
    path = Path(path)
    with locked(path):
        # Stamped under the lock, so that the times in the file ascend.
        [stored] = _with_id_and_time([message])
        append_lines(path, encode_messages([stored]), discard_torn=True)
    return stored


def rewrite_messages(path: StrPath, messages: Iterable[AnyMessage]) -> list[Message]:
    """Replace every message at once. Returns them as stored."""
    path, stored = Path(path), _with_id_and_time(messages)
    data = encode_messages(stored)
    with locked(path):
        write_whole(path, data)
    return stored


def read_with_torn(path: Path) -> tuple[list[Message], Damage | None]:
    """The messages, and the last line if its writer never finished it."""
    messages: list[Message] = []
    with as_storage_error(path):
        if not path.exists():
            return messages, None
    for line in read_lines(path):
        if line.problem and line.torn:
            return messages, Damage(path, line.number, line.problem)
        try:
            if line.problem:
                raise Malformed(line.problem)
            messages.append(_ROWS.read(line.fields))
        except Malformed as error:
            raise DamagedFile(path, line.number, str(error)) from None
    return messages, None


def encode_messages(messages: Iterable[Message]) -> bytes:
    rows = [_ROWS.write(message) for message in messages]
    try:
        for row in rows:
            _ROWS.read(row)
    except Malformed as error:
        raise NotStorable(f"A message would not read back: {error}. Correct that field.") from None
    return encode_lines(rows)


def _with_id_and_time(messages: Iterable[AnyMessage]) -> list[Message]:
    now = datetime.now(UTC)
    return [
        message.model_copy(update={"id": message.id or _uuid7(), "timestamp": message.timestamp or now})
        for message in map(as_message, messages)
    ]


def _uuid7() -> str:
    # Twelve bits hold the fraction of the millisecond, as RFC 9562 allows, so ids made in a row sort in order.
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    fraction, chance = nanoseconds * 4096 // 1_000_000, int.from_bytes(os.urandom(8)) >> 2
    return str(uuid.UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | chance))
