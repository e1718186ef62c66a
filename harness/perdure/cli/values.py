"""Turns what people type, pipe in or save in a file into values."""

import codecs
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from perdure_checkpoint.codec import MAX_BYTES
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import checked_labels

from ..display import JSON_TYPES

HavingLabels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Only those with this label. Repeatable.")
]

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_TRUTH = dict.fromkeys(["yes", "y", "true"], True) | dict.fromkeys(["no", "n", "false"], False)


def read_argument(argument: str) -> str:
    """The argument itself, or the contents of `@FILE`, or of stdin for `-`. `@@` stands for a leading `@`."""
    if argument == "-":
        return _decoded(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input")
    if not argument.startswith("@") or argument.startswith("@@"):
        return argument.removeprefix("@")
    try:
        with Path(argument[1:]).expanduser().open("rb") as file:
            return _decoded(file.read(MAX_BYTES + 1), argument[1:])
    except (OSError, RuntimeError) as error:
        why = getattr(error, "strerror", error)
        raise InvalidInput(
            f"Cannot read {argument[1:]!r:.200}: {why}. For text that starts with @, type @@."
        ) from error


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise InvalidInput(f"{what} is nested too deeply to be stored.") from None
    except ValueError as error:
        if os.path.isfile(text):
            raise InvalidInput(f"{what} is not valid JSON. To read it from that file, write @{text}") from None
        raise InvalidInput(f"{what} is not valid JSON: {error}. Got {text!r:.60}") from None


def parse_object(argument: str, what: str) -> dict[str, Any]:
    value = parse_json(read_argument(argument), what)
    if not isinstance(value, dict):
        raise InvalidInput(f'{what} must be a JSON object, like {{"name": "value"}}, not {value!r:.60}.')
    return value


def parse_json_or_text(text: str, what: str) -> Any:
    """JSON if it is JSON, and otherwise text, unless it was plainly meant to be JSON."""
    try:
        return parse_json(text, what)
    except InvalidInput:
        if text.lstrip().startswith(("{", "[")):
            raise
        return text


def parse_yes_no(text: str) -> bool | None:
    return _TRUTH.get(text.strip().lower())


def parse_for_schema(text: str, schema: Mapping[str, Any], what: str) -> Any:
    """The reading of `text` that suits a JSON Schema, so that 42 is a number or a word as the asker needs."""
    types = _types_in(schema, schema.get("$defs", {}))
    if "boolean" in types and (truth := parse_yes_no(text)) is not None:
        return truth
    if "string" not in types:
        return parse_json_or_text(text, what)
    try:
        value = parse_json(text, what)
    except InvalidInput:
        return text
    if isinstance(value, float) and repr(value) != text:
        return text  # such as a Decimal, whose digits a float would lose
    kind = JSON_TYPES.get(type(value), "null")
    return value if kind != "string" and (kind in types or (kind == "integer" and "number" in types)) else text


def parse_seconds(text: str, option: str) -> float:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhdw]?)", text.strip().lower())
    if not found:
        raise InvalidInput(f"{option} takes a length of time, like 90s, 15m, 12h, 30d or 2w, not {text!r:.60}.")
    return float(found[1]) * _SECONDS[found[2]]


def parse_namespace(namespace: str) -> tuple[str, ...]:
    if not namespace.startswith("["):
        return tuple(part for part in namespace.split("/") if part)
    parts = parse_json(namespace, "The namespace")
    if not all(isinstance(part, str) for part in parts):
        raise InvalidInput(f"A namespace is a list of strings, not {namespace:.60}.")
    return tuple(parts)


def parse_moment(text: str, option: str) -> datetime | timedelta:
    """A date and time, which is local unless it has an offset, or a length of time from now."""
    try:
        if text.strip()[-1:].lower() in tuple("smhdw"):
            return timedelta(seconds=parse_seconds(text, option))
        return datetime.fromisoformat(text.strip()).astimezone()
    except (InvalidInput, ValueError, OverflowError):
        raise InvalidInput(
            f"{option} takes a date and time, like 2030-01-31T09:00, or a time from now, like 15m, not {text!r:.60}."
        ) from None


def parse_labels(pairs: Sequence[str] | None) -> dict[str, str] | None:
    """None if there are none, with which a run takes its thread's."""
    return checked_labels(_parse_pairs(pairs, "--label", "tenant=acme")) if pairs else None


def parse_caps(pairs: Sequence[str] | None) -> dict[str, int]:
    caps = _parse_pairs(pairs or (), "--per", "tenant=2")
    for cap in caps.values():
        if not re.fullmatch(r"[1-9][0-9]{0,8}", cap):
            raise InvalidInput(f"--per gives a label a whole number from 1 up, as in tenant=2, not {cap!r:.60}.")
    checked_labels(caps)
    return {name: int(cap) for name, cap in caps.items()}


def parse_context(argument: str | None) -> Any:
    return None if argument is None else parse_json_or_text(read_argument(argument), "--context")


def _parse_pairs(pairs: Sequence[str], option: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInput(f"{option} takes a name and a value, as in {example}, not {pair!r:.60}.")
        if found.setdefault(name, value) != value:
            raise InvalidInput(f"{option} gives {name!r:.60} two values. Keep one.")
    return found


def _types_in(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> set[str]:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _types_in(definitions.get(name, {}), {key: value for key, value in definitions.items() if key != name})
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    types.update(JSON_TYPES.get(type(value), "null") for value in schema.get("enum", []))
    for option in (*schema.get("anyOf", []), *schema.get("oneOf", [])):
        types |= _types_in(option, definitions)
    return types


def _decoded(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{source} is larger than {MAX_BYTES >> 20} MiB. Pass the file's name in the input instead.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{source} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    return re.sub("\r\n?", "\n", text).strip("\n")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")
