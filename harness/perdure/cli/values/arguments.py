"""Reads a value that is given inline, as `@FILE` or on standard input."""

import json
import os
import re
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from perdure_checkpoint.codec import MAX_BYTES
from perdure_checkpoint.errors import InvalidInput

from ...display import JSON_TYPES
from .exact_json import Schema, loads, types_in

_TRUTH = dict.fromkeys(["yes", "y", "true"], True) | dict.fromkeys(["no", "n", "false"], False)
# The start of a conversation in JSON, or of an attempt at one. Other text may begin with a bracket too.
_MEANT_AS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{.*?(\bmessages["']?\s*:|\brole["']\s*:)""", re.DOTALL)


def read_argument(argument: str) -> str:
    """The argument itself, or the contents of `@FILE`, or of stdin for `-`. `@@` stands for a leading `@`."""
    if argument == "-":
        return decoded(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input")
    if not argument.startswith("@") or argument.startswith("@@"):
        return argument.removeprefix("@")
    try:
        with Path(argument[1:]).expanduser().open("rb") as file:
            return decoded(file.read(MAX_BYTES + 1), argument[1:])
    except (OSError, RuntimeError) as error:
        why = getattr(error, "strerror", error)
        raise InvalidInput(
            f"Cannot read {argument[1:]!r:.200}: {why}. For text that starts with @, type @@."
        ) from error


def decoded(data: bytes, source: str) -> str:
    """A file's text, with plain line ends and no blank lines around it."""
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{source} is larger than {MAX_BYTES >> 20} MiB. Pass the file's name in the input instead.")
    try:
        text = data.decode(json.detect_encoding(data))  # PowerShell's > writes UTF-16
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{source} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    lines = re.split("\r\n?|\n", text)
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


def read_json(argument: str, what: str, schema: Callable[[], Schema] = dict) -> Any:
    return _parse_json(read_argument(argument), argument, what, schema)


def read_object(argument: str, what: str, schema: Callable[[], Schema] = dict) -> dict[str, Any]:
    value = read_json(argument, what, schema)
    if not isinstance(value, dict):
        raise InvalidInput(f'{what} must be a JSON object, like {{"name": "value"}}, not {value!r:.60}.')
    return value


def read_json_or_text(argument: str, what: str, schema: Callable[[], Schema] = dict) -> Any:
    """JSON if it is JSON, and otherwise text, unless it was plainly meant to be JSON."""
    return _json_or_text(read_argument(argument), argument, what, schema)


def read_for_schema(argument: str, what: str, schema: Schema) -> Any:
    """The reading that suits a JSON Schema, so that 42 is a number or a word as the asker needs."""
    text, types = read_argument(argument), types_in(schema)
    if "boolean" in types and (truth := parse_yes_no(text)) is not None:
        return truth
    if "string" not in types:
        return _json_or_text(text, argument, what, lambda: schema)
    try:
        value = _parse_json(text, argument, what, lambda: schema)
    except InvalidInput:
        opens = {"{": "object", "[": "array"}.get(text.lstrip()[:1])
        if _is_json_file(argument) or opens in types:
            raise
        return text
    if isinstance(value, str):
        return value if _is_json_file(argument) else text
    kind = "number" if isinstance(value, Decimal) else JSON_TYPES.get(type(value), "null")
    return value if kind in types or (kind == "integer" and "number" in types) else text


def read_for_agent(argument: str) -> Any:
    """Messages if it is their JSON, and otherwise text. JSON of something else is text for the model to read."""
    text = read_argument(argument)
    try:
        value = _parse_json(text, argument, "INPUT", dict)
    except InvalidInput as error:
        if _is_json_file(argument):
            raise
        if _MEANT_AS_MESSAGES.match(text):
            raise InvalidInput(f"{error}. If it is text for the model, begin it with a word.") from None
        return text
    if isinstance(value, list) and any(
        isinstance(item, dict) and _has_messages(item.get("messages")) for item in value
    ):
        if len(value) > 1:  # as in a file of examples for training
            raise InvalidInput(
                f"INPUT has {len(value)} items with conversations among them, and a run takes one. Pass one."
            )
        return value[0]
    return value if _has_messages(value) or (isinstance(value, str) and _is_json_file(argument)) else text


def parse_yes_no(text: str) -> bool | None:
    return _TRUTH.get(text.strip().lower())


def parse_namespace(namespace: str) -> tuple[str, ...]:
    if not namespace.startswith("["):
        return tuple(part for part in namespace.split("/") if part)
    parts = _parse_json(namespace, namespace, "The namespace", dict)
    if not all(isinstance(part, str) for part in parts):
        raise InvalidInput(f"A namespace is a list of strings, not {namespace:.60}.")
    return tuple(parts)


def parse_context(argument: str | None) -> Any:
    return None if argument is None else read_json_or_text(argument, "--context")


def _is_json_file(argument: str) -> bool:
    return re.fullmatch(r"@[^@].*\.(jsonl?|ndjson)", argument, re.IGNORECASE) is not None


def _parse_json(text: str, argument: str, what: str, schema: Callable[[], Schema]) -> Any:
    """`text` is what `argument` stood for. A `.jsonl` or `.ndjson` file is a list, with an item on each line."""
    is_file, place = _is_json_file(argument), ""
    try:
        if not (is_file and argument.lower().endswith((".jsonl", ".ndjson"))):
            return loads(text, schema)
        items = []
        for number, line in enumerate(text.split("\n"), 1):
            place = f" on line {number}"
            items += [loads(line)] if line.strip() else []
        return items
    except RecursionError:
        raise InvalidInput(f"{what} is nested too deeply to be stored.") from None
    except (ValueError, ArithmeticError) as error:
        if os.path.isfile(text):
            raise InvalidInput(f"{what} is not valid JSON. To read it from that file, write @{text}") from None
        source = f"{what} ({argument[1:]})" if is_file else what
        raise InvalidInput(f"{source} is not valid JSON{place}: {error}. Got {text!r:.60}") from None


def _json_or_text(text: str, argument: str, what: str, schema: Callable[[], Schema]) -> Any:
    try:
        return _parse_json(text, argument, what, schema)
    except InvalidInput:
        if _is_json_file(argument) or text.lstrip().startswith(("{", "[")):
            raise
        return text


def _has_messages(value: Any) -> bool:
    """A list of messages under another key counts, so that the agent points out a misspelt `messages`."""
    match value:
        case list():
            return any(map(_is_message, value)) or (bool(value) and all(map(_is_pair, value)))
        case dict():
            lists = (each for each in value.values() if isinstance(each, list))
            return "messages" in value or _is_message(value) or any(map(_has_messages, lists))
    return False


def _is_pair(value: Any) -> bool:
    from ...agents import is_pair  # only a run of an agent comes here, and it has loaded this already

    return is_pair(value)


def _is_message(value: Any) -> bool:
    match value:
        case {"role": str(), "content": _} | {"type": "human" | "ai", "content": _}:
            return True
        case {"type": "human" | "ai", "data": {"content": _}} | {"lc": _, "kwargs": {"content": _}}:  # LangChain's
            return True
    return False
