"""A `Message` as a JSON row. The two file formats differ mostly in what they call its fields."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, ValidationError

from ..message import Message, known_cost
from ..records import Malformed, describe_error

_FINER_THAN_MICROSECONDS = re.compile(r"\.\d{7}")


def parse_time(value: object) -> datetime:
    """An RFC 3339 time, in UTC and cut to microseconds. One with no offset is taken to be in UTC."""
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(value.strip().upper()) if isinstance(value, str) else value
        if isinstance(time, datetime):
            return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    raise ValueError(f"{value!r:.60} is not an RFC 3339 time")


def format_time(time: datetime) -> str:
    digits = time.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="microseconds")
    return digits.rstrip("0").removesuffix(".") + "Z"


Time = Annotated[datetime, BeforeValidator(parse_time), PlainSerializer(format_time, when_used="json")]


@dataclass(frozen=True)
class RowFormat:
    """`keys` maps the fields of `Message` to their keys in a row.

    `borrowed` are the fields that the format does not define. They are written so that nothing is lost, but another
    program may mean something else by those keys, so a value that does not fit is kept as an unknown field.
    """

    keys: Mapping[str, str]
    required: Collection[str]
    borrowed: Collection[str]

    def read(self, row: Mapping[str, Any]) -> Message:
        extra = dict(row)
        fields = {name: value for name, key in self.keys.items() if (value := extra.pop(key, None)) is not None}
        for name in self.required:
            if name not in fields:
                raise Malformed(f"{self.keys[name]!r} is missing")
        if "timestamp" in fields:
            self._read_time(fields, extra)
        while True:
            try:
                return Message(**fields, extra=extra)
            except ValidationError as error:
                first = error.errors()[0]
                name = str(first["loc"][0])
                if name not in self.borrowed:
                    raise Malformed(describe_error(self.keys[name], first)) from None
                extra[self.keys[name]] = fields.pop(name)

    def write(self, message: Message) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for name, key in self.keys.items():
            value = getattr(message, name)
            if name == "timestamp" and value:
                row[key] = _time_as_written(value, message.extra.get(key))
            elif name == "tool_calls" and value:
                row[key] = [call.model_dump() for call in value]
            elif name == "usage" and value:
                row[key] = value.model_dump(exclude={"context_window"} if value.context_window is None else None)
                if name in self.borrowed and known_cost(value) is None:  # a format that defines it requires a number
                    del row[key]["cost_usd"]
            elif isinstance(value, str) or value is True:
                row[key] = value
        return row | {key: value for key, value in message.extra.items() if key not in row}

    def _read_time(self, fields: dict[str, Any], extra: dict[str, Any]) -> None:
        key, written = self.keys["timestamp"], fields.pop("timestamp")
        try:
            fields["timestamp"] = parse_time(written)
        except ValueError as error:
            if "timestamp" in self.required:
                raise Malformed(str(error)) from None
            extra[key] = written
        else:
            # A datetime has no room for nanoseconds, and a rewrite must not drop them.
            if _FINER_THAN_MICROSECONDS.search(written):
                extra[key] = written


def _time_as_written(time: datetime, original: object) -> str:
    with suppress(ValueError):
        if isinstance(original, str) and parse_time(original) == time:
            return original
    return format_time(time)
