"""What the stores accept and refuse."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from perdure_checkpoint.errors import InvalidInput, NotStorable, StorageError
from perdure_checkpoint.system import is_utf8

M = TypeVar("M", bound=BaseModel)


def dump(model: type[M], value: M) -> str:
    """The record as JSON, provided that it would come back equal."""
    if not isinstance(value, model):
        raise InvalidInput(f"Expected a {model.__name__}, not {type(value).__name__}. Build one and pass that.")
    try:
        # The model's own serializer leaves out whatever a subclass adds.
        text = model.__pydantic_serializer__.to_json(value, warnings="error").decode()
        again = model.model_validate_json(text)
    except ValueError as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise NotStorable(f"Cannot store the {model.__name__}: {reason}. Give it plain JSON values.") from error
    for name in model.model_fields:
        if getattr(again, name) != getattr(value, name):
            raise NotStorable(f"{model.__name__}.{name} would not come back as it is. Give it plain JSON values.")
    return text


def load(model: type[M], text: str) -> M:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise StorageError(f"A stored {model.__name__} is damaged. Restore the store from a backup.") from error


def require_id(value: str) -> str:
    if not isinstance(value, str) or not is_utf8(value):
        raise InvalidInput(f"An id must be valid text, and {value!r:.80} is not. Give a string.")
    return value


def require_index(value: int, what: str) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise InvalidInput(f"The {what} cannot be {value!r:.80}. Give a whole number from 0 up.")
    return value
