"""Reads the fields of a state class, whether it is a pydantic model, a dataclass or a TypedDict."""

import dataclasses
import functools
import operator
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

import annotated_types as at
import pydantic
import typing_extensions
from pydantic.fields import FieldInfo

from perdure_checkpoint.codec import describe_type, hints_of

from ..errors import GraphError
from . import reducers

_BOUNDS = (at.Gt, at.Ge, at.Lt, at.Le, at.MultipleOf, at.MinLen, at.MaxLen, at.Len, at.Interval, at.Predicate)
VALIDATORS: dict[str, Any] = {
    "before": pydantic.BeforeValidator,
    "after": pydantic.AfterValidator,
    "wrap": pydantic.WrapValidator,
    "plain": pydantic.PlainValidator,
}
_ADDS = (reducers.add, operator.add, operator.iadd, operator.concat)
_UNIONS = (typing.Union, types.UnionType)


@dataclasses.dataclass(frozen=True)
class Field:
    """One field of a state. `kind` says how a write is applied: "replace", "custom", "append", "merge" or "add"."""

    name: str
    annotation: Any
    kind: str
    reducer: Callable[[Any, Any], Any] | None
    rules: tuple[Any, ...]  # validate what is written
    bounds: tuple[Any, ...]  # check the reduced value
    required: bool
    frozen: bool

    @functools.cached_property
    def base(self) -> Any:
        return _base_of(self.annotation)

    @functools.cached_property
    def is_bare_list(self) -> bool:
        """Whether its items can be validated apart from one another."""
        return not self.rules and (typing.get_origin(self.annotation) or self.annotation) is list

    @property
    def adds_its_own_type(self) -> bool:
        """Whether an update must first be converted to the field's type, as a set cannot be joined with a list."""
        if self.base in (set, frozenset):
            return self.reducer in (operator.or_, operator.ior)
        return self.base in (tuple, Decimal) and self.reducer in (*_ADDS, reducers.append)

    def empty(self) -> Any:
        """What a reducer starts from when the state gives no default, if the type has an obvious empty value."""
        starts = {Sequence: list, Mapping: dict} | {cls: cls for cls in _HAVE_EMPTY_VALUE}
        if self.base in (int, float, Decimal, timedelta) and self.reducer not in _ADDS:
            return None  # zero is no neutral start for `min`
        return starts[self.base]() if self.reducer and self.base in starts else None

    def describe(self) -> str:
        return describe_type(self.annotation)


_HAVE_EMPTY_VALUE = (list, dict, set, tuple, str, int, float, Decimal, timedelta)


def fields_of(state: Any) -> dict[str, Field]:
    state, arguments = typing.get_origin(state) or state, typing.get_args(state)
    if isinstance(state, type) and issubclass(state, pydantic.BaseModel):
        state.model_rebuild()
        infos = dict(state.model_fields)
    elif isinstance(state, type) and pydantic.dataclasses.is_pydantic_dataclass(state):
        if arguments:
            raise GraphError(f"A generic pydantic dataclass cannot be a state. Make {state.__name__} a model.")
        infos = dict(state.__pydantic_fields__)
    else:
        infos = _plain_fields(state, arguments)
    return {name: _field(state, name, info) for name, info in infos.items()}


def config_of(cls: Any) -> Any:
    """The pydantic config of a model, a dataclass or a TypedDict."""
    return getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})


def _plain_fields(state: Any, arguments: tuple[Any, ...]) -> dict[str, FieldInfo]:
    if typing_extensions.is_typeddict(state):
        required = {name: name in state.__required_keys__ for name in state.__annotations__}
    elif isinstance(state, type) and dataclasses.is_dataclass(state):
        required = {
            field.name: field.init and field.default is field.default_factory is dataclasses.MISSING
            for field in dataclasses.fields(state)
        }
    else:
        raise GraphError(f"A state is a pydantic model, a dataclass or a TypedDict, and {state!r} is none of them.")
    hints, infos = _filled_hints(state, arguments), {}
    for name in required:
        if name not in hints:
            raise GraphError(f"The type of {state.__name__}.{name} cannot be resolved. Define it at module level.")
        infos[name] = info = FieldInfo.from_annotation(hints[name])
        if "not_required" in info._qualifiers or not (required[name] or "required" in info._qualifiers):
            info.default = None
    return infos


def _filled_hints(cls: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """A class's annotations, with the type arguments that it and its bases were given in place of their variables."""
    given = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))

    def filled(hint: Any) -> Any:
        if isinstance(hint, typing.TypeVar):
            return given.get(hint, hint)
        generic = typing.get_origin(hint) or getattr(hint, "__pydantic_generic_metadata__", None)
        variables = getattr(hint, "__parameters__", ()) if generic and given else ()
        return hint[tuple(map(filled, variables))] if variables else hint

    hints = hints_of(cls)
    for base in reversed(vars(cls).get("__orig_bases__", cls.__bases__)):
        origin = typing.get_origin(base) or base
        if dataclasses.is_dataclass(origin) or typing_extensions.is_typeddict(origin):
            declared, inherited = hints_of(origin), _filled_hints(origin, typing.get_args(base))
            hints |= {name: hint for name, hint in inherited.items() if hints.get(name) == declared[name]}
    return {name: filled(hint) for name, hint in hints.items()}


def _field(state: Any, name: str, info: FieldInfo) -> Field:
    annotation: Any = info.annotation
    metadata = [item for item in info.metadata if item is not None]
    if any(map(_is_reducer, _metadata(_unaliased(annotation)))):  # `type Log = Annotated[list, append]`
        inner = FieldInfo.from_annotation(_unaliased(annotation))
        annotation, metadata = inner.annotation, [*inner.metadata, *metadata]
    if typing.get_origin(annotation) in _UNIONS:  # `Annotated[list, append] | None`
        metadata += [m for member in typing.get_args(annotation) for m in _metadata(member) if _is_reducer(m)]
    reducer = next(filter(_is_reducer, reversed(metadata)), None)
    kind = _kind(reducer, _base_of(annotation))
    bounds = [item for item in metadata if isinstance(item, _BOUNDS) and kind not in ("replace", "custom")]
    rules = [item for item in metadata if not _is_reducer(item) and item not in bounds]
    if info.discriminator:
        rules.insert(0, pydantic.Field(discriminator=info.discriminator))
    decorators = getattr(state, "__pydantic_decorators__", None)
    if decorators and (decorators.validators or decorators.root_validators):
        raise GraphError(f"{state.__name__} has a pydantic 1 validator. Use @field_validator or @model_validator.")
    for decorator in decorators.field_validators.values() if decorators else ():
        if name in decorator.info.fields or "*" in decorator.info.fields:
            rules.append(VALIDATORS[decorator.info.mode](decorator.func))
    return Field(name, annotation, kind, reducer, tuple(rules), tuple(bounds), info.is_required(), bool(info.frozen))


def _is_reducer(item: Any) -> bool:
    return callable(item) and not isinstance(item, type) and not hasattr(item, "__get_pydantic_core_schema__")


def _kind(reducer: Any, base: Any) -> str:
    if reducer is None:
        return "replace"
    adds = reducer in _ADDS
    if base in (list, Sequence) and (adds or reducer is reducers.append):
        return "append"
    if base in (dict, Mapping) and reducer in (reducers.merge, operator.or_, operator.ior):
        return "merge"
    # Not Decimal: its sums depend on the context of whoever does them, so they are stored and not redone.
    return "add" if adds and base in (int, float, timedelta) else "custom"


def _metadata(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation)[1:] if typing.get_origin(annotation) is Annotated else ()


def _unaliased(annotation: Any) -> Any:
    while type(annotation).__name__ == "TypeAliasType":
        annotation = annotation.__value__
    return annotation


def _base_of(annotation: Any) -> Any:
    """`list` for `list[str] | None`."""
    annotation = _unaliased(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    members = [argument for argument in arguments if argument is not type(None)]
    if origin is Annotated or (origin in _UNIONS and len(members) == 1):
        return _base_of(members[0])
    return origin or annotation


def for_pydantic(annotation: Any, copies: dict[Any, Any] | None = None) -> Any:
    """Before Python 3.12 pydantic refuses `typing.TypedDict`, so each is replaced by the kind that it takes."""
    if sys.version_info >= (3, 12):
        return annotation
    copies = {} if copies is None else copies
    if typing.is_typeddict(annotation):
        if annotation not in copies:
            generic: Any = typing.Generic
            variables = getattr(annotation, "__parameters__", ())
            bases = (typing_extensions.TypedDict, *([generic[variables]] if variables else ()))
            copy: Any = types.new_class(annotation.__name__, bases)
            copies[annotation], hints = copy, _filled_hints(annotation, ())
            copy.__annotations__ = {key: for_pydantic(hint, copies) for key, hint in hints.items()}
            copy.__required_keys__, copy.__optional_keys__ = annotation.__required_keys__, annotation.__optional_keys__
        return copies[annotation]
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    _adapt_members(origin or annotation, copies)
    replaced = tuple(for_pydantic(argument, copies) for argument in arguments)
    if typing.is_typeddict(origin):
        origin = for_pydantic(origin, copies)
    elif all(map(operator.is_, arguments, replaced)):
        return annotation
    if origin in _UNIONS:
        return functools.reduce(operator.or_, replaced)
    return origin[replaced if len(replaced) > 1 else replaced[0]]


def _adapt_members(cls: Any, copies: dict[Any, Any]) -> None:
    """Pydantic reads a dataclass's annotations for itself, so each TypedDict in them is told to point to its copy."""
    if not isinstance(cls, type) or cls in copies or not (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")):
        return
    copies[cls] = cls
    for hint in hints_of(cls).values():
        for_pydantic(hint, copies)

    def schema(source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        return handler.generate_schema(for_pydantic(source, copies))

    for known in filter(typing.is_typeddict, list(copies)):
        if not hasattr(known, "__get_pydantic_core_schema__"):
            known.__get_pydantic_core_schema__ = schema


def adapter_for(annotation: Any) -> pydantic.TypeAdapter[Any]:
    """A validator for any annotation, taking instances of classes that pydantic does not know as they are."""
    try:
        return pydantic.TypeAdapter(for_pydantic(annotation), config={"arbitrary_types_allowed": True})
    except pydantic.PydanticUserError:  # it has a config of its own
        return pydantic.TypeAdapter(for_pydantic(annotation))
