"""Takes instances of users' classes apart, and puts them together again without running any of their code.

An instance's parts are a dict. `v` has its fields (or an enum's value), `d` a model's fields that were left at their
default, `x` attributes beyond the declared ones, and `p` a model's private attributes. Perdure's own models
have no `d`, so their defaults are part of the stored format and must never change.
"""

import copy
import dataclasses
import enum
import sys
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from .frozen import FrozenDict, freeze

Parts = dict[str, Any]

_CLASSES = 4096  # whose make-up is remembered
_BUILT_IN = (BaseException, list, dict, set, frozenset, tuple, str, bytes, int, float)


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A stored instance that this code cannot rebuild. It can still be patched, stored again and shown."""

    name: str
    parts: Parts
    why: str = dataclasses.field(compare=False)

    def __hash__(self) -> int:
        return hash(self.name)

    def plain(self) -> Any:
        content = self.parts["v"]
        if isinstance(content, dict):
            return {**content, **self.parts.get("d", {}), **self.parts.get("x", {})}
        return content


class Misfit(Exception):
    """The stored parts do not fit the class as it now is."""


def is_ours(cls: type) -> bool:
    # Tool specs are shared with the session package, and are stored as the agents' classes are.
    package = cls.__module__.partition(".")[0]
    return package in ("perdure", "perdure_graph", "perdure_checkpoint") or cls.__module__ == "perdure_session.tools"


def can_take_apart(cls: type) -> bool:
    return _family(cls) is not None


@lru_cache(_CLASSES)
def has_hidden_content(cls: type) -> bool:
    """Whether a dataclass is also a list, a dict, an exception or the like, and so is more than its fields."""
    return _family(cls) == "dataclass" and issubclass(cls, _BUILT_IN)


def take_apart(value: Any) -> Parts:
    cls: Any = type(value)
    family = _family(cls)
    if family == "model":
        given, attributes = value.__pydantic_fields_set__, value.__dict__
        fields, defaults, _, _ = _layout_of(cls)
        parts = {"v": {name: attributes[name] for name in fields if name in given and name in attributes}}
        if len(parts["v"]) < len(fields) and not defaults:
            unset = {name: attributes[name] for name in fields if name not in given and name in attributes}
            parts |= {"d": unset} if unset else {}
        if value.__pydantic_extra__:
            parts["x"] = value.__pydantic_extra__
        if value.__pydantic_private__:
            parts["p"] = value.__pydantic_private__
        return parts
    if cls is Unknown:
        unknown: Unknown = value
        return unknown.parts
    if family == "enum":
        return {"v": value.value}
    if family == "url":
        return {"v": str(value)}
    if family == "tuple":
        return {"v": dict(zip(value._fields, value, strict=True))}
    declared = {name: getattr(value, name) for name in _fields_of(cls) if hasattr(value, name)}
    extra = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in declared
        and not name.startswith("__")
        and not isinstance(getattr(type(value), name, None), cached_property)
    }
    return {"v": declared, "x": extra} if extra else {"v": declared}


def put_together(cls: Any, parts: Parts, *, frozen: bool) -> Any:
    family = _family(cls)
    if family == "model":
        instance = _model(cls, parts, frozen)
    elif family in ("enum", "url"):
        try:
            return cls(parts["v"])
        except ValueError:
            raise Misfit(f"has no value {parts['v']!r}") from None
    elif family == "tuple":
        return tuple.__new__(cls, _fitted(cls, _stored_fields(parts)).values())
    else:
        instance = object.__new__(cls)
        for name, value in (_fitted(cls, _stored_fields(parts)) | parts.get("x", {})).items():
            object.__setattr__(instance, name, value)
    return freeze(instance) if frozen else instance


def default_of(cls: Any, name: str, others: dict[str, Any]) -> Any:
    """A fresh default for a field of a model, dataclass or named tuple, or else `PydanticUndefined`."""
    if name in getattr(cls, "__pydantic_fields__", ()):
        return cls.__pydantic_fields__[name].get_default(call_default_factory=True, validated_data=others)
    if field := getattr(cls, "__dataclass_fields__", {}).get(name):
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        return PydanticUndefined if field.default is dataclasses.MISSING else field.default
    return getattr(cls, "_field_defaults", {}).get(name, PydanticUndefined)


def _model(cls: type[BaseModel], parts: Parts, frozen: bool) -> BaseModel:
    mapping = FrozenDict if frozen else dict
    extra = mapping(parts.get("x", ())) if cls.model_config.get("extra") == "allow" else None
    if extra is None and parts.get("x"):
        raise Misfit(f"has no field {next(iter(parts['x']))!r}")
    layout, stored, private = _layout_of(cls), _stored_fields(parts), None
    fields = layout.blank | stored
    if len(fields) > len(layout.blank) or not stored.keys() >= layout.needed:  # the class has changed
        fields = _fitted(cls, layout.defaults | stored)
    if cls.__private_attributes__:
        defaults: dict[str, Any] = {}
        for name, attribute in cls.__private_attributes__.items():
            if (value := _private_default(attribute, fields | defaults)) is not PydanticUndefined:
                defaults[name] = value
        private = mapping(defaults | parts.get("p", {}))
    instance, assign = object.__new__(cls), object.__setattr__
    assign(instance, "__dict__", fields)
    assign(instance, "__pydantic_fields_set__", {*parts["v"], *(extra or ())})
    assign(instance, "__pydantic_extra__", extra)
    assign(instance, "__pydantic_private__", private)
    return instance


def _private_default(attribute: Any, others: dict[str, Any]) -> Any:
    if getattr(attribute, "default_factory_takes_validated_data", False):
        return attribute.default_factory(others)
    return attribute.default_factory() if attribute.default_factory else copy.deepcopy(attribute.default)


def _stored_fields(parts: Parts) -> dict[str, Any]:
    if not isinstance(parts["v"], dict):
        raise Misfit("was stored as a single value, and now has fields")
    return parts["v"] | parts["d"] if "d" in parts else parts["v"]


def _fitted(cls: type, stored: dict[str, Any]) -> dict[str, Any]:
    """The stored fields in the class's order. One that was added since takes its default."""
    names = _fields_of(cls)
    fields = {name: stored[name] for name in names if name in stored}
    if len(fields) < len(stored):
        raise Misfit(f"has no field {next(name for name in stored if name not in fields)!r}")
    if len(fields) == len(names):
        return fields
    for name in names:
        if name not in fields:
            fields[name] = default_of(cls, name, fields)
            if fields[name] is PydanticUndefined:
                raise Misfit(f"needs the field {name!r}, which was not stored")
    return {name: fields[name] for name in names}


@lru_cache(_CLASSES)
def _family(cls: type) -> Literal["model", "enum", "url", "tuple", "dataclass"] | None:
    if issubclass(cls, BaseModel):
        return "model"
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "tuple"
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    # No URL exists before pydantic's module for them has been imported, which takes a while.
    return "url" if "pydantic.networks" in sys.modules and issubclass(cls, pydantic.AnyUrl) else None


@lru_cache(_CLASSES)
def _fields_of(cls: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(cls.__pydantic_fields__ if issubclass(cls, BaseModel) else cls._fields)


class _Layout(NamedTuple):
    """What all instances of a model have in common."""

    fields: tuple[str, ...]
    defaults: dict[str, Any]  # that need not be stored. Only a frozen class's are safe to share between instances.
    blank: dict[str, Any]  # every field in order, with those defaults
    needed: frozenset[str]  # the other fields


@lru_cache(_CLASSES)
def _layout_of(cls: Any) -> _Layout:
    names, ours = _fields_of(cls), cls.__pydantic_fields__ if is_ours(cls) and cls.model_config.get("frozen") else {}
    defaults = {name: field.default for name, field in ours.items() if not field.is_required()}
    return _Layout(names, defaults, dict.fromkeys(names) | defaults, frozenset(names - defaults.keys()))


def models_as_dicts(value: Any) -> Any:
    """A value with each model and dataclass as a dict of its fields. No serializer of theirs is run."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, BaseModel):
        if value.__pydantic_root_model__:
            return models_as_dicts(vars(value)["root"])
        value = {name: getattr(value, name, None) for name in type(value).model_fields} | (value.model_extra or {})
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: models_as_dicts(item) for key, item in value.items()}
    return [models_as_dicts(item) for item in value] if isinstance(value, list | tuple) else value
