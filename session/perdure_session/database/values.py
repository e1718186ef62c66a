"""Times, text and page sizes, as they are checked and stored."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, get_args

from pydantic import AwareDatetime, Field

from perdure_checkpoint.errors import InvalidInput, did_you_mean

Time = AwareDatetime
Id = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0)]
Cost = Annotated[float, Field(ge=0, allow_inf_nan=False)]

DEFAULT_PAGE, LARGEST_PAGE = 50, 500

to_json = json.JSONEncoder(separators=(",", ":")).encode

_SURROGATE = re.compile("[\ud800-\udfff]")


def stamp(moment: datetime) -> str:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidInput(f"{moment!r} is not a time with a zone. Give one such as datetime.now(UTC).")
    return moment.astimezone(UTC).isoformat(timespec="microseconds")


def storable(text: str, field: str) -> str:
    """The text, with U+FFFD for each lone surrogate: UTF-8 has no form for them, and the rest is worth keeping."""
    if not isinstance(text, str):
        raise InvalidInput(f"{field} must be text, not {type(text).__name__}. Convert it first, as with json.dumps.")
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def require_count(value: int, name: str) -> int:
    if not isinstance(value, int) or value < 0:
        raise InvalidInput(f"{name} must be a whole number, zero or more, not {value!r}.")
    return value


def require_choice(value: str | None, choices: Any, name: str) -> None:
    """Refuse a value outside a `Literal`, where a misspelt filter would otherwise just find nothing."""
    if value is not None and value not in get_args(choices):
        raise InvalidInput(f"{value!r} is not a valid {name}. {did_you_mean(value, get_args(choices))}")


def require_fields(fields: Mapping[str, Any], allowed: type) -> None:
    """Refuse a keyword that is not in the `TypedDict`, as Python would for a parameter."""
    for name in fields:
        if name not in allowed.__annotations__:
            raise InvalidInput(
                f"{name!r} is not a field that you can set. {did_you_mean(name, allowed.__annotations__)}"
            )


def window(limit: int, offset: int, largest: int = LARGEST_PAGE) -> tuple[int, int]:
    return min(require_count(limit, "limit"), largest), require_count(offset, "offset")
