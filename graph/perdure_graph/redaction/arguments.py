"""A step's arguments as they may be stored: for a person to read, or for an undo. Nothing of `deps` is among them."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from perdure_checkpoint.codec import Codec, Json, encode_any, to_plain_json
from perdure_checkpoint.errors import NotStorable

from ..definition import Undo
from ..introspection import attributes_of
from .secrets import HIDDEN, Secrets


def shown_arguments(fn: Callable[..., Any], args: tuple[Any, ...], secrets: Secrets) -> dict[str, Json]:
    """By name, as plain JSON. Their text has yet to be scrubbed."""
    try:
        named = dict(inspect.signature(fn).bind(*args).arguments)
    except (TypeError, ValueError):
        named = {str(index): value for index, value in enumerate(args)}
    shown: dict[str, Json] = {}
    for name, value in (getattr(fn, "keywords", {}) | named).items():
        with suppress(ValueError):  # which leaves out live objects
            if isinstance(value, bytes) and secrets.scrubbed(text := value.decode("latin-1")) != text:
                shown[name] = HIDDEN
            elif not secrets.holds(value):
                shown[name] = to_plain_json(Codec().decode_plainly(encode_any(value, name)))
            elif isinstance(value, bytes | dict | list | tuple | set | frozenset):  # data, which a client is not
                shown[name] = HIDDEN
    return shown


def kept_for_undo(undo: Undo, given: Mapping[str, Any], codec: Codec, deps: Any, secrets: Secrets) -> Json:
    """What a record must say for any process to undo a call. What comes from `deps` is stored by its name there."""
    arguments, from_deps = {}, {}
    try:
        for name, value in given.items():
            is_credential = isinstance(value, str) and secrets.scrubbed(value, only_credentials=True) != value
            part = _name_in_deps(deps, value) if deps is not None else None
            is_object = part is not None and not isinstance(value, str | bytes | int | float | Enum | None)
            if not (is_credential or is_object or secrets.holds(value)):
                arguments[name] = value
            elif part is not None:
                from_deps[name] = part
            else:
                raise NotStorable(f"`{name}` comes from deps, which is never stored.")
        encoded = codec.knowing(undo.annotation).encode(arguments, "its arguments")
    except NotStorable as error:
        raise NotStorable(
            f"Step {undo.name!r} was not called, since what its undo needs cannot be stored. {error} An undo may take "
            "`ctx`, and find live objects in ctx.deps."
        ) from None
    return undo.described | {"arguments": encoded} | ({"deps": from_deps} if from_deps else {})


def part_of_deps(deps: Any, name: str) -> Any:
    return _parts(deps)[name] if name else deps


def _parts(deps: Any) -> Mapping[Any, Any]:
    return deps if isinstance(deps, dict) else attributes_of(deps)


def _name_in_deps(deps: Any, value: Any) -> str | None:
    """Empty for `deps` itself."""
    named = (name for name, part in _parts(deps).items() if part is value and isinstance(name, str))
    return "" if value is deps else next(named, None)
