"""A step's exception as JSON, and the exception that stands for it from then on."""

import builtins
from collections.abc import Sequence
from contextlib import suppress

from perdure_checkpoint._codec import Codec, Json
from perdure_checkpoint._errors import NotStorable
from perdure_checkpoint._types import name_of, short_name

from ._errors import StepFailed, message_of, storable_text

_DEEPEST_GROUP = 10


def describe(codec: Codec, error: Exception, depth: int = 0) -> Json:
    cls, message = type(error), message_of(error)
    plain = {
        "type": name_of(cls),
        "message": storable_text(message),
        "bases": [name_of(base) for base in cls.__mro__[:-3]],
    }
    if type(error) is ExceptionGroup and depth < _DEEPEST_GROUP:
        members = [describe(codec, member, depth + 1) for member in error.exceptions]
        return plain | {"title": storable_text(error.message), "members": members}
    if not _is_builtin(cls) and codec.types.name(cls) is None:
        return plain
    attributes = {}
    for name, value in vars(error).items():
        with suppress(NotStorable):
            attributes[name] = codec.encode(value)
    # OSError keeps its file name outside `args`, and only `__reduce__` tells.
    for args in (error.__reduce__()[1] if _is_builtin(cls) else error.args, (message,)):
        with suppress(Exception):
            described = plain | {"args": codec.encode(list(args)), "attributes": attributes}
            twin = rebuild(codec, described)
            if type(twin) is cls and message_of(twin) == message:
                return described
    return plain


def reported(message: str) -> Json:
    """The failure that a person or a `recover` function reports."""
    return {"type": "Failed", "message": storable_text(message), "bases": []}


def rebuild(codec: Codec, data: Json) -> Exception:
    if "members" in data:
        return ExceptionGroup(data["title"], [rebuild(codec, member) for member in data["members"]])
    name = data["type"]
    cls = vars(builtins).get(short_name(name)) if name.startswith("builtins.") else codec.types.find(name)
    if "args" not in data or not (isinstance(cls, type) and issubclass(cls, Exception)):
        return StepFailed(short_name(name), data["message"], [name, *data["bases"]])
    args = codec.decode(data["args"])
    error = cls(*args) if _is_builtin(cls) else cls.__new__(cls)
    if not _is_builtin(cls):
        next(base for base in cls.__mro__ if _is_builtin(base)).__init__(error, *args)  # type: ignore[misc]
    vars(error).update({key: codec.decode(value) for key, value in data["attributes"].items()})
    return error


def causes(error: BaseException, origins: Sequence[BaseException]) -> list[BaseException]:
    """An exception and all that it came from or groups, looking no further back than any of `origins`."""
    found = [error]
    for current in found:
        if not any(current is origin for origin in origins):
            for cause in (current.__cause__, current.__context__, *getattr(current, "exceptions", ())):
                if isinstance(cause, BaseException) and not any(cause is known for known in found):
                    found.append(cause)
    return found


def with_members(error: BaseException) -> list[BaseException]:
    """An exception and all that it groups. `except*` passes on a new group, and only these tell where it came from."""
    found = [error]
    for current in found:
        found += current.exceptions if isinstance(current, BaseExceptionGroup) else ()
    return found


def _is_builtin(cls: type) -> bool:
    return vars(builtins).get(cls.__name__) is cls
