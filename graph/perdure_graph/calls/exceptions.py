"""Stores a step's exception as JSON, and rebuilds an exception from that.

The node gets a rebuilt exception the first time too, so that it sees the same as a replay will. Its class is looked for
among those that are loaded. Nothing is imported. Secrets are stored as references, and put back for the node.
"""

import builtins
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import PydanticCustomError, ValidationError

from perdure_checkpoint.codec import Codec, Json, name_of, short_name
from perdure_checkpoint.errors import NotStorable

from ..errors import StepFailed, message_of, storable_text
from ..progress import REPORTED, Task
from ..redaction import Search, Secrets, current_secrets, put_back, searchable, take_out
from .matching import is_credential

_DEEPEST_GROUP = 10


class Remnant:
    """Stands for an object that an exception held, such as a response. Only its numbers were recorded."""

    def __init__(self, name: str, numbers: dict[str, Any]) -> None:
        vars(self).update(numbers, _name=name)

    def __getattr__(self, attribute: str) -> Any:
        raise AttributeError(
            f"The {vars(self).get('_name')} of a step's exception cannot be stored, so its {attribute!r} was not "
            "recorded. Catch the exception inside the step, and return or raise what the node needs."
        )


def describe(codec: Codec, error: Exception, task: Task | None = None, secrets: Secrets | None = None) -> Json:
    secrets = secrets or current_secrets()
    secrets.notice(error)
    described = _describe(codec, error, 0)
    return _without_secrets(described, secrets, secrets.search(searchable(described), task))


def _without_secrets(described: Json, secrets: Secrets, search: Search) -> Json:
    """`message` is for people. `wording`, where that differs, is what `str()` gives the node.

    Credentials stay hidden in both, since a node often puts that text in its state.
    """

    def stored(data: Json) -> Json:
        return take_out(data, secrets, search)

    safe = described | {name: stored(described[name]) for name in ("args", "title", "lines") if name in described}
    safe["message"] = search.hidden(described["message"])
    if (wording := search.without_credentials(described["message"])) != safe["message"]:
        safe["wording"] = stored(wording)
    if "attributes" in described:
        safe["attributes"] = {name: stored(value) for name, value in described["attributes"].items()}
    if "members" in described:
        safe["members"] = [_without_secrets(member, secrets, search) for member in described["members"]]
    return safe


def _describe(codec: Codec, error: Exception, depth: int) -> Json:
    cls, message = type(error), message_of(error)
    plain: Json = {
        "type": name_of(cls),
        "message": storable_text(message),
        "bases": [name_of(base) for base in cls.__mro__[:-3]],
    }
    if isinstance(error, ExceptionGroup) and depth < _DEEPEST_GROUP:
        members = [_describe(codec, member, depth + 1) for member in error.exceptions]
        return plain | {"title": storable_text(error.message), "members": members}
    if isinstance(error, ValidationError):
        lines = [[line["type"], line["msg"], list(line["loc"])] for line in error.errors()]
        with suppress(NotStorable):
            return plain | {"title": error.title, "lines": codec.encode(lines)}
    described: Json = plain | {"args": [plain["message"]], "attributes": {}}
    for name, value in vars(error).items():
        try:
            described["attributes"] |= {} if is_credential(name) else {name: codec.encode(value)}
        except NotStorable:
            parts = getattr(value, "__dict__", {}).items()
            numbers = {key: part for key, part in parts if type(part) in (int, bool) and not key.startswith("_")}
            described.setdefault("remnants", {})[name] = codec.encode(numbers)
    # OSError keeps its file name outside `args`, and only `__reduce__` tells.
    with suppress(Exception):
        whole = described | {"args": codec.encode(list(error.__reduce__()[1] if _is_builtin(cls) else error.args))}
        if message_of(_instance(codec, cls, whole, lambda _: None)) == message:
            return whole
    return described


def reported(message: str) -> Json:
    """The failure that a person or a `recover` function reports."""
    return {"type": REPORTED, "message": storable_text(message), "bases": []}


def rebuild(codec: Codec, data: Json, near: Iterable[type] = ()) -> Exception:
    """Classes in `near` are preferred, since a class that is defined in a function is a new class on each call."""
    near, name = list(near), data["type"]
    resolve = current_secrets().resolver()
    title = storable_text(str(put_back(codec, data.get("title", ""), resolve)))
    if "members" in data:
        return ExceptionGroup(title, [rebuild(codec, member, near) for member in data["members"]])
    if "lines" in data:
        lines: Any = [
            {
                "type": PydanticCustomError(str(kind), "{text}", {"text": f"{text}"}),
                "loc": tuple(part if isinstance(part, int) else f"{part}" for part in place),
                "input": None,
            }
            for kind, text, place in put_back(codec, data["lines"], resolve)
        ]
        return ValidationError.from_exception_data(title, lines, hide_input=True)
    message = str(put_back(codec, data.get("wording", data["message"]), resolve))
    failure = StepFailed(short_name(name), message, [name, *data["bases"]])
    if "args" not in data:  # someone reported it, or it is from format 1, where the node saw a `StepFailed`
        return failure
    if cls := _loaded_class(codec, name, near):
        with suppress(Exception):
            if storable_text(message_of(error := _instance(codec, cls, data, resolve))) == message:
                return error
        with suppress(Exception):  # its `__str__` needs something that could not be stored, or shows a credential
            wording = {"__str__": lambda _: message, "__module__": cls.__module__}
            return _instance(
                codec, type(cls.__name__, (cls,), wording | {"__qualname__": cls.__qualname__}), data, resolve
            )
    for base in filter(None, (_loaded_class(codec, base, near) for base in data["bases"])):
        with suppress(Exception):
            mixed: Any = type("StepFailed", (StepFailed, base), {"__module__": StepFailed.__module__})
            stand_in: Exception = mixed.__new__(mixed)
            vars(stand_in).update(vars(failure))
            return stand_in
    return failure


def _instance(codec: Codec, cls: Any, data: Json, resolve: Callable[[str], str | None]) -> Exception:
    """Skips the class's own `__init__`, whose parameters often differ from `args`."""
    args = [put_back(codec, each, resolve) for each in data["args"]]
    error: Exception = cls(*args) if _is_builtin(cls) else cls.__new__(cls)
    if not _is_builtin(cls):
        next(base for base in cls.__mro__ if _is_builtin(base)).__init__(error, *args)
    vars(error).update({name: put_back(codec, value, resolve) for name, value in data["attributes"].items()})
    vars(error).update({name: Remnant(name, codec.decode(kept)) for name, kept in data.get("remnants", {}).items()})
    return error


def _loaded_class(codec: Codec, name: str, near: list[type]) -> type | None:
    def is_it(cls: type) -> bool:
        return isinstance(cls, type) and issubclass(cls, Exception) and name_of(cls) == name

    def is_it_in_a_script(cls: type) -> bool:
        """A program is `__main__` in one process, and an imported module in another."""
        is_main = cls.__module__ == "__main__" and name.endswith(f".{cls.__qualname__}")
        return is_main or name == f"__main__.{cls.__qualname__}"

    if name.startswith("builtins."):
        near = [vars(builtins).get(short_name(name), object)]
    if found := next(filter(is_it, near), None):
        return found
    if (registered := codec.types.find(name)) and issubclass(registered, Exception) and "<locals>" not in name:
        return registered
    loaded = list(_subclasses(Exception))
    if same := list(filter(is_it, loaded)):
        return same[-1]
    moved = set(filter(is_it_in_a_script, loaded))
    return moved.pop() if len(moved) == 1 else None


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def causes(error: BaseException, origins: Sequence[BaseException]) -> list[BaseException]:
    """An exception with its causes, contexts and group members, going no further back than any of `origins`."""
    found = [error]
    for current in found:
        if not any(current is origin for origin in origins):
            for cause in (current.__cause__, current.__context__, *getattr(current, "exceptions", ())):
                if isinstance(cause, BaseException) and not any(cause is known for known in found):
                    found.append(cause)
    return found


def with_members(error: BaseException) -> list[BaseException]:
    """An exception with its group members. `except*` raises a new group, so only the members show its origin."""
    found = [error]
    for current in found:
        found += current.exceptions if isinstance(current, BaseExceptionGroup) else ()
    return found


def _is_builtin(cls: type) -> bool:
    return vars(builtins).get(cls.__name__) is cls
