"""The base classes of the package's records, and validation that names the field at fault."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from perdure_checkpoint.errors import InvalidInput

__all__ = ["Malformed", "OpenRecord", "Record", "describe_error", "validated", "validated_input"]

M = TypeVar("M", bound=BaseModel)


class Record(BaseModel):
    """A value that never changes. Its schema is built on first use, which keeps importing the package cheap."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")


class OpenRecord(Record):
    """A record of a format that other programs extend. Their fields are kept, in `model_extra`."""

    model_config = ConfigDict(extra="allow")


class Malformed(ValueError):
    """A row is not what its format requires. The reader adds the file and line."""


def validated(model: type[M], fields: object) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise Malformed(describe_error(".".join(map(str, first["loc"])), first)) from None


def validated_input(model: type[M], fields: object, what: str) -> M:
    """As `validated`, for values that a caller gave."""
    try:
        return validated(model, fields)
    except Malformed as error:
        raise InvalidInput(f"In {what}, {error}. Correct that value.") from None


def describe_error(name: str, error: Mapping[str, Any]) -> str:
    if error["type"] == "missing":
        return f"{name!r} is missing"
    reason = error["msg"].removeprefix("Value error, ")
    return f"{name or 'the record'!r} is unusable ({reason})"
