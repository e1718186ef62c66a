"""The types of the members of the classes inside a state: how they are recorded, and what is done when they change.

Loading runs no validator, so without this an instance would go on with a value of the type that its class once had.
"""

import typing
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import pydantic
from pydantic import ValidationError
from typing_extensions import is_typeddict

from perdure_checkpoint.codec import (
    Unknown,
    can_take_apart,
    describe_type,
    hints_of,
    is_ours,
    kind_of,
    put_together,
    same,
    take_apart,
)

from ..errors import explain, summary
from .fields import Field, config_of, for_pydantic

Types = dict[str, dict[str, str]]

_STATE = ""


class WrongType(Exception):
    pass


def describe_members(fields: Mapping[str, Field], classes: Iterable[type]) -> Types:
    types: Types = {}
    for name, field in fields.items():
        if (text := _describe(field.annotation)) != field.describe():
            types.setdefault(_STATE, {})[name] = text
    for cls in dict.fromkeys(classes):
        for name, hint in _hints(cls).items():
            members, text = types.setdefault(describe_type(cls), {}), _describe(hint)
            members[name] = text if members.get(name, text) == text else f"{members[name]} / {text}"  # two of one name
    return types


class _Member(NamedTuple):
    name: str
    hint: Any
    owner: Any  # None for a field of the state
    is_changed: bool  # False if its earlier type was not recorded, so that it only may have changed


class Retyping:
    """Converts stored values. What needs nothing comes back as the very same object."""

    def __init__(self, old: Types, new: Types) -> None:
        self._old, self._new = old, new
        self._members: dict[type, list[_Member]] = {}

    def field(self, field: Field, value: Any) -> Any:
        value, old = self.parts(value), self._old.get(_STATE, {}).get(field.name)
        if self._new.get(_STATE, {}).get(field.name, old) == old or (old is None and field.rules):
            return value
        return _converted(_Member(field.name, field.annotation, None, old is not None), value)

    def parts(self, value: Any) -> Any:
        cls = kind_of(value)
        if self._old == self._new or cls in (str, int, float, bool):
            return value
        if cls is dict:
            keys, items = self.parts(listed := list(value)), self.parts(held := list(value.values()))
            return value if keys is listed and items is held else dict(zip(keys, items, strict=True))
        if cls in (list, tuple, set, frozenset):
            items = list(map(self.parts, value))
            return value if all(new is old for new, old in zip(items, value, strict=True)) else cls(items)
        if not can_take_apart(cls) or cls is Unknown:
            return value
        stored = take_apart(value)
        parts = self.parts(stored)
        for member in self._members_to_check(cls):
            for key in ("v", "d") if member.is_changed else ("v",):  # pydantic never checked a default
                held = parts.get(key, {})
                if member.name in held and (new := _converted(member, held[member.name])) is not held[member.name]:
                    parts = parts | {key: held | {member.name: new}}
        return value if parts is stored else put_together(cls, parts, frozen=False)

    def _members_to_check(self, cls: type) -> list[_Member]:
        if cls not in self._members:
            found = self._members[cls] = []
            for name, hint in _hints(cls).items():
                # A subclass that no annotation names has what its bases recorded.
                bases = (text for text in map(describe_type, cls.__mro__) if name in self._new.get(text, ()))
                if (base := next(bases, None)) and (old := self._old.get(base, {}).get(name)) != self._new[base][name]:
                    found.append(_Member(name, hint, cls, old is not None))
        return self._members[cls]


def _converted(member: _Member, value: Any) -> Any:
    adapter = _adapter(member)
    if adapter is None or (not member.is_changed and (value is None or _has_validator(member, adapter))):
        return value
    try:
        # A value that fits is kept, since validators have run on it once. Only 5 must still become 5.0.
        (checked,) = adapter.validate_python((value,), strict=True, extra="forbid" if member.is_changed else None)
        return checked if member.is_changed and checked == value and not same(checked, value) else value
    except Exception:
        pass
    try:
        (new,) = adapter.validate_python((value,), by_name=True, extra="forbid" if member.is_changed else None)
    except Exception as error:
        if not member.is_changed and not _was_validated(member.owner):
            return value  # it may never have fitted
        where = f"{member.owner.__name__}.{member.name}" if member.owner else "the value"
        why = explain(error).removeprefix("0").lstrip(".: ") if isinstance(error, ValidationError) else summary(error)
        raise WrongType(f"{where} is not a valid {describe_type(member.hint)}: {why}") from error
    return value if same(new, value) else new


def _adapter(member: _Member) -> pydantic.TypeAdapter[Any] | None:
    try:
        return _cached_adapter(member)
    except TypeError:  # not hashable
        return _cached_adapter.__wrapped__(member)


@lru_cache(1024)
def _cached_adapter(member: _Member) -> pydantic.TypeAdapter[Any] | None:
    """Validates the value inside a 1-tuple, since pydantic refuses a config for a model on its own."""
    wrapped: Any = tuple.__class_getitem__(for_pydantic(member.hint))
    own: Any = {**config_of(member.owner), "arbitrary_types_allowed": True, "defer_build": False}
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(wrapped, config=own)
    except pydantic.PydanticUserError:
        return None
    return adapter if adapter.pydantic_complete else None


def _has_validator(member: _Member, adapter: pydantic.TypeAdapter[Any]) -> bool:
    """Whether a validator may have left a value of another type than the declared one."""
    decorators = getattr(member.owner, "__pydantic_decorators__", None)
    validators = decorators.field_validators.values() if decorators else ()
    info = getattr(member.owner, "__pydantic_fields__", {}).get(member.name)
    return (
        any({member.name, "*"} & set(validator.info.fields) for validator in validators)
        or any(hasattr(item, "__get_pydantic_core_schema__") for item in (info.metadata if info else ()))
        or any(kind in adapter.validator.title for kind in ("function-", "json["))
    )


def _was_validated(owner: Any) -> bool:
    """Whether pydantic validated this class's members, and no model validator could change them afterwards."""
    if owner is None:
        return True
    is_model = issubclass(owner, pydantic.BaseModel)
    return is_model and not owner.__pydantic_decorators__.model_validators and not owner.__pydantic_post_init__


def _hints(cls: Any) -> dict[str, Any]:
    if is_ours(cls) or cls.__module__.startswith("perdure_session."):
        return {}
    if fields := getattr(cls, "__pydantic_fields__", None):
        late = {} if all(info._complete for info in fields.values()) else hints_of(cls)
        return {name: f.annotation if f._complete else late.get(name, f.annotation) for name, f in fields.items()}
    names = getattr(cls, "__dataclass_fields__", None) or getattr(cls, "_fields", ())
    return {name: hint for name, hint in hints_of(cls).items() if name in names} if names else {}


def _describe(annotation: Any) -> str:
    """A type in words, followed by what its TypedDicts and aliases stand for, which no instance would show."""
    return "; ".join([describe_type(annotation), *sorted(_definitions(annotation, []))])


def _definitions(annotation: Any, seen: list[Any]) -> Iterator[str]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is not None:
        for inner in () if origin is typing.Literal else arguments[:1] if origin is Annotated else (origin, *arguments):
            yield from _definitions(inner, seen)
    elif not any(annotation is other for other in seen):
        seen.append(annotation)
        if is_typeddict(annotation) and not is_ours(annotation):
            members = {f"{annotation.__name__}.{key}": hint for key, hint in hints_of(annotation).items()}
        elif type(annotation).__name__ in ("TypeAliasType", "NewType"):
            members = {annotation.__name__: getattr(annotation, "__supertype__", None) or annotation.__value__}
        else:
            return
        for name, hint in members.items():
            yield f"{name}: {describe_type(hint)}"
            yield from _definitions(hint, seen)
