"""The records of a transcript, and their rows."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import cycle
from typing import Any, TypeAlias

from pydantic import NonNegativeInt

from perdure_checkpoint.errors import InvalidInput, NewerFormat, NotStorable

from ..jsonl import RowFormat, Time, parse_embedded
from ..message import Message
from ..records import Malformed, OpenRecord, Record, validated
from ..tools import ToolSnapshot

TRANSCRIPTS_FOLDER = "session_raw"
VERSION = 1
ROW_VERSION = 2
TOTALS = ("turn_count", "input_tokens", "output_tokens", "cached_input_tokens", "charged_amount_usd")

_SHAPES = ("assistant_calls", "tool_result", "user_parts")
_IMAGE_MARKER = re.compile(r"\[OH_IMAGE:([^\]]*)\]")
_ROWS = RowFormat(
    keys={
        "id": "id",
        "role": "role",
        "content": "content",
        "model": "model",
        "usage": "usage",
        "tool_calls": "tool_calls",
        "timestamp": "ts",
        "tool_is_error": "failure",
        "tool_call_id": "tool_call_id",
        "tool_name": "tool_name",
        "tool_args": "tool_args",
    },
    required=("role", "content"),
    borrowed=("tool_name", "tool_args"),
)


class TranscriptMeta(OpenRecord):
    """Whose transcript this is, and its totals so far."""

    version: int = 0
    agent: str
    agent_id: str | None = None
    agent_type: str | None = None
    dispatcher: str
    provider: str | None = None
    model: str | None = None
    created: Time
    updated: Time
    turn_count: NonNegativeInt
    prefix_message_count: NonNegativeInt | None = None
    input_tokens: NonNegativeInt
    output_tokens: NonNegativeInt
    cached_input_tokens: NonNegativeInt
    charged_amount_usd: float
    thread_id: str | None = None
    task_id: str | None = None
    session_id: str | None = None
    parent_session_id: str | None = None


class Compaction(OpenRecord):
    """The point at which `replacement` took the place of every earlier message."""

    replacement: tuple[Message, ...]
    ts: str | None = None
    request_id: str | None = None


class Partial(Record):
    """A reply that was cut off. It is shown to people, and never sent to a model."""

    message: Message


DisplayRecord: TypeAlias = Message | Compaction | Partial
AnyRecord: TypeAlias = TranscriptMeta | ToolSnapshot | DisplayRecord


def read_record(row: Mapping[str, Any]) -> AnyRecord:
    """Raises `Malformed` or `NewerFormat`, without the file and line."""
    kind = row.get("kind")
    if "_meta" in row:
        if isinstance(row["_meta"], dict):
            _require_version(row["_meta"].get("version"), VERSION)
        return validated(TranscriptMeta, row["_meta"])
    if kind == "compaction":
        messages = [_read_message(entry) for entry in _objects(row, "replacement")]
        return validated(Compaction, {key: row[key] for key in row if key != "kind"} | {"replacement": messages})
    if kind == "tools":
        try:
            return ToolSnapshot(_objects(row, "tools"))
        except InvalidInput as error:
            raise Malformed(f"its tools are unusable ({error})") from None
    if kind is not None and "role" not in row:
        raise Malformed(f"its kind, {kind!r:.60}, is unknown")
    if row.get("interrupted") is True:
        return Partial(message=_read_message({key: row[key] for key in row if key != "interrupted"}))
    return _read_message(row)


def write_record(record: AnyRecord) -> dict[str, Any]:
    match record:
        case TranscriptMeta():
            return {"_meta": record.model_dump(mode="json", exclude_none=True) | (record.model_extra or {})}
        case ToolSnapshot():
            return {"kind": "tools", "tools": record.to_json()}
        case Compaction():
            rest = record.model_dump(exclude={"replacement"}, exclude_none=True)
            return {"kind": "compaction", "replacement": [_write_message(each) for each in record.replacement], **rest}
        case Partial():
            return _write_message(record.message) | {"interrupted": True}
        case Message():
            return _write_message(record)


def _objects(row: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    entries = row.get(key)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise Malformed(f"{key!r} is not a list of objects")
    return entries


def _require_version(found: object, latest: int) -> None:
    if isinstance(found, int | float) and found > latest:
        raise NewerFormat(f"has format version {found}, and this Perdure reads up to version {latest}")


def _read_message(row: Mapping[str, Any]) -> Message:
    _require_version(row.get("v"), ROW_VERSION)
    if row.get("v") == ROW_VERSION:
        spent = ("v", "shape") if row.get("shape") in _SHAPES else ("v",)
        return _ROWS.read({key: row[key] for key in row if key not in spent})
    if inner := _embedded(row):
        # If it only looks like the older form, it is the message's own text.
        with suppress(Malformed):
            content = "" if inner.get("content") is None else inner["content"]
            return _ROWS.read({**row, **inner, "role": row["role"], "content": content})
    return _ROWS.read(row)


def _embedded(row: Mapping[str, Any]) -> dict[str, Any] | None:
    """The fields that an older row keeps in `content`: a reply's calls, a result's call id, or a user's parts."""
    role, content = row.get("role"), row.get("content")
    if not isinstance(content, str):
        return None
    inner: Any = parse_embedded(content) if content.lstrip().startswith("{") else None
    match role, inner:
        case "assistant", {"tool_calls": [_, *_] as calls}:
            return dict(inner) | {"tool_calls": list(map(_with_text_arguments, calls))}
        case "tool", {"tool_call_id": call_id, "content": _} if call_id:
            return dict(inner)
        case "user", {"_tinyagents_media_parts": list(parts)}:
            return _with_parts(parts)
        case "user", _ if len(pieces := _IMAGE_MARKER.split(content)) > 1:
            kinds = cycle([("text", "text"), ("image", "url")])
            return _with_parts(
                [{"type": kind, key: piece} for piece, (kind, key) in zip(pieces, kinds, strict=False) if piece]
            )
    return None


def _with_text_arguments(call: Any) -> Any:
    match call:
        case {"arguments": dict(arguments)}:
            return {**call, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return call


def _with_parts(parts: list[Any]) -> dict[str, Any]:
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    return {"content": "".join(text for text in texts if isinstance(text, str)), "parts": parts}


def _write_message(message: Message) -> dict[str, Any]:
    row = _ROWS.write(message)
    if "_meta" in row or "v" in row or row.get("kind") in ("compaction", "tools") or row.get("interrupted") is True:
        raise NotStorable(
            f"The extra fields {list(message.extra)} would make a message read back as another kind of "
            "record. Move them under 'extra_metadata'."
        )
    if message.tool_calls and message.role == "assistant":
        return row | {"v": ROW_VERSION, "shape": "assistant_calls"}
    if message.tool_call_id is not None and message.role == "tool":
        return row | {"v": ROW_VERSION, "shape": "tool_result"}
    if "parts" in row and message.role == "user":
        return row | {"v": ROW_VERSION, "shape": "user_parts"}
    # Without a version, text that resembles the older form would be unpacked.
    return row | {"v": ROW_VERSION} if _embedded(row) else row
