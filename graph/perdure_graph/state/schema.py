"""Turns what a node returns into a patch, at a cost that follows the update and not the state."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias, get_origin

import pydantic
from pydantic import ValidationError
from pydantic_core import PydanticUndefined
from typing_extensions import is_typeddict

from perdure_checkpoint.codec import (
    KEEP,
    REDUCING,
    Codec,
    FrozenDict,
    Json,
    Op,
    Patch,
    ReadOnlyState,
    apply_patches,
    bounded,
    brief,
    default_of,
    diff,
    matching_prefix,
    put_together,
    require_one_record,
    same,
    shared_prefix,
)
from perdure_checkpoint.errors import InvalidInput, did_you_mean

from ..errors import GraphError, explain
from .fields import Field, adapter_for, config_of, fields_of, for_pydantic
from .heaps import copy_lists

Values: TypeAlias = dict[str, Any]

PRIVATE = "__private__"  # among a state's values: the private attributes that do not follow from its fields
# Among a change's deltas: the fields that the state's rules set, which a join works out anew. Each has null, or if the
# field has a reducer, the operation that was written to it.
DERIVED = "__derived__"

_EITHER_NAME = {"by_alias": True, "by_name": True}


class Change(NamedTuple):
    """An update as it is stored. `deltas` has what was given to custom reducers, which a join gives them again."""

    patch: Patch
    deltas: dict[str, Json]


class Validated(NamedTuple):
    """An update's value for a field with no reducer, whose validators have run and must not run again."""

    value: Any


class Input(dict[str, Any]):
    """A run's input by field name. `raw` has the caller's own keys."""

    raw: Mapping[str, Any] = {}
    is_instance = False


class StateSchema:
    """For a state whose class has no rules beyond those of its fields. `rules.RuledSchema` is for the others."""

    def __init__(self, state: type) -> None:
        self.type: Any = get_origin(state) or state
        self.name = self.type.__name__ if isinstance(self.type, type) else repr(state)
        try:
            self.fields = fields_of(state)
            self._is_dict = is_typeddict(self.type)
            self._is_pydantic = hasattr(self.type, "__pydantic_validator__")
            self._scratch = self._scratch_class()
            self._validator: Any = pydantic.TypeAdapter(self._scratch).validator
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise GraphError(f"The state {self.name} cannot be validated: {error}") from error
        self.uses_heaps = False
        self._frozen = {name for name, field in self.fields.items() if field.frozen}
        self._absent = dict.fromkeys(self.fields)
        self._aliases: dict[Any, str] = {
            alias: name
            for name, info in getattr(self.type, "__pydantic_fields__", {}).items()
            for alias in getattr(info.validation_alias, "choices", [info.validation_alias])
            if isinstance(alias, str) and alias not in self.fields
        }
        self._bounds = {
            field.name: adapter_for(Annotated[(field.base, *field.bounds)])
            for field in self.fields.values()
            if field.bounds
        }
        self._additions = {name: adapter_for(f.base) for name, f in self.fields.items() if f.adds_its_own_type}

    def view(self, values: Values) -> Any:
        """The state as a node gets it: read-only, and sharing its values."""
        copied = copy_lists(values, every_list=self.uses_heaps)
        if self._is_dict:
            return FrozenDict(copied)
        copied.pop(PRIVATE, None)
        return put_together(self.type, {"v": copied}, frozen=True)

    def needs_value(self, field: Field) -> bool:
        """A TypedDict's field with a reducer may be absent, and then starts from its first update."""
        return field.required and not (self._is_dict and field.reducer)

    def instance(self, values: Values) -> Any:
        fields = {name: value for name, value in values.items() if name != PRIVATE}
        return fields if self._is_dict else put_together(self.type, {"v": fields}, frozen=False)

    def as_input(self, given: Any) -> Input:
        """A run's input as a dict by field name. It may come as an instance of the state, or use aliases."""
        if not self._is_dict and isinstance(given, self.type):
            chosen = getattr(given, "model_fields_set", self.fields)
            named = Input({name: value for name, value in self._values_of(given).items() if name in chosen})
            named.is_instance = True
            return named
        if not isinstance(given, Mapping | None):
            raise InvalidInput(f"The input must be a dict of the fields of {self.name}, not {brief(given)}.")
        raw: Mapping[str, Any] = given or {}
        named = Input({self._aliases.get(key, key): value for key, value in raw.items()})
        named.raw = raw
        return named

    def first(self, given: Any) -> Values:
        """A thread's first state, with every default filled in."""
        if not self._is_dict and isinstance(given, self.type):
            self._require_fields(
                dict.fromkeys([*fields_of(type(given)), *(getattr(given, "model_extra", None) or ())]), "The input"
            )
            return self._first_values(given, is_callers=True)
        raw, given = given or {}, {name: bounded(value, name) for name, value in self.as_input(given).items()}
        self._require_first_fields(given, raw)
        try:
            if self._is_pydantic:
                # Under the caller's own keys, which are what a `before` validator looks for.
                spelled = {self._aliases.get(key, key): key for key in raw}
                given = {spelled.get(name, name): value for name, value in (self._empties() | given).items()}
                instance = self.type.__pydantic_validator__.validate_python(given, **_EITHER_NAME)
                return self._first_values(instance, is_callers=False)
            values = self._empties()
            for name, value in given.items():
                values[name] = self.validate(values, name, value)
            if missing := [f.name for f in self.fields.values() if self.needs_value(f) and f.name not in values]:
                optional = f"mark it NotRequired, or declare {self.name} with total=False"
                way = optional if self._is_dict else "give it a default"
                raise InvalidInput(f"The input lacks {self.name}'s field {missing[0]!r}. Pass it, or {way}.")
            if not self._is_dict:
                values = self._first_values(self._construct(values), is_callers=False)
            self._check(values, values)
        except ValidationError as error:
            raise InvalidInput(f"The input is not a valid {self.name}: {explain(error)}.") from error
        return values

    def change(self, codec: Codec, values: Values, update: Any, source: str) -> Change:
        """Validate an update against the state that its writer saw."""
        self._require_fields(update, source)
        change = Change({}, {})
        seen = dict(values)
        try:
            # In the order of the fields, which is what validators that read `info.data` expect.
            for name in update if len(update) < 2 else filter(update.__contains__, self.fields):
                change.patch[name] = self._operation(codec, self.fields[name], seen, update[name], change.deltas)
            if self._frozen:
                self._require_unchanged(codec, values, change.patch, source)
            if not self._bounds.keys().isdisjoint(update):
                self._check(apply_patches(codec, values, [change.patch]), update)
        except ValidationError as error:
            raise InvalidInput(f"{source} is not valid for {self.name}: {explain(error)}.") from error
        return change

    def rejoin(self, codec: Codec, values: Values, deltas: Iterable[tuple[str, Json]], *, check: bool = True) -> Patch:
        """Finish a merge: give custom reducers the other branches' updates, apply the rules, and check the result."""
        reduced = dict(values)
        try:
            for name, delta in deltas:
                if name == DERIVED:  # which comes last
                    reduced = self._apply_rules_after_join(reduced, *delta)
                else:
                    reduced[name] = self._reduce(self.fields[name], reduced, codec.decode(delta))
            if check:
                self._check(reduced, reduced)
        except ValidationError as error:
            raise InvalidInput(f"Parallel updates together are not valid for {self.name}: {explain(error)}.") from error
        return {
            name: diff(codec, values.get(name), new, name)
            for name, new in reduced.items()
            if new is not values.get(name)
        }

    def validate(self, values: Values, name: str, value: Any) -> Any:
        scratch = self._scratch()
        scratch.__dict__ = self._absent | values
        self._validator.validate_assignment(scratch, name, value, **_EITHER_NAME)
        return scratch.__dict__[name]

    def default(self, name: str, values: Values) -> Any:
        """The value of a field that a stored state lacks, or else `PydanticUndefined`."""
        value = default_of(self.type, name, values)
        return self._empties().get(name, value) if value is PydanticUndefined else value

    def _operation(self, codec: Codec, field: Field, seen: Values, value: Any, deltas: dict[str, Json]) -> Op:
        name, old = field.name, seen.get(field.name)
        if field.kind in REDUCING:
            if getattr(value, "source", value) is old and field.kind == "append" and old:
                raise InvalidInput(
                    f"The update gives back the state's own {name!r}, whose items would be appended to it again. "
                    "Return only the fields that change, and for this one only the new items."
                )
            value = self.validate(seen, name, bounded(value, name))
            if value is None:
                value = field.empty()
            elif field.kind == "append" and not isinstance(value, list):
                value = list(value)
            return [field.kind, codec.encode(value, name)]
        if field.kind == "custom":
            deltas[name] = codec.encode(self._addition(field, value), name)
            new = self._reduce(field, seen, codec.decode(deltas[name]))
        elif isinstance(value, Validated):
            new = value.value
        elif field.is_bare_list and isinstance(value, list) and isinstance(old, list):
            # These were validated when they were written.
            kept = matching_prefix(old, value) if self.uses_heaps else shared_prefix(old, value)
            new = value[:kept] + self.validate(seen, name, bounded(value[kept:], name))
        else:
            new = self.validate(seen, name, bounded(value, name))
        known = name in seen
        seen[name] = new
        op = diff(codec, old, new, name)
        if op[0] in ("dict", "object") or (op[0] == "list" and len(op[1]) > 3):
            require_one_record(op, f"The change to {name!r}")
        return op if known or op is not KEEP else ["set", None]

    def _addition(self, field: Field, value: Any) -> Any:
        if field.name not in self._additions:
            return value
        try:
            return self._additions[field.name].validate_python(bounded(value, field.name))
        except ValidationError as error:
            raise InvalidInput(f"What is added to {self.name}.{field.name} is not valid: {explain(error)}.") from error

    def _reduce(self, field: Field, values: Values, delta: Any) -> Any:
        assert field.reducer
        if field.name not in values:
            return self.validate(values, field.name, delta)
        # A copy, because reducers written for other libraries often change `old` in place.
        try:
            reduced = field.reducer((copy.deepcopy if self.uses_heaps else copy.copy)(values[field.name]), delta)
        except ReadOnlyState:
            reduced = field.reducer(copy.deepcopy(values[field.name]), delta)
        return self.validate(values, field.name, bounded(reduced, field.name))

    def _check(self, values: Values, changed: Iterable[str]) -> None:
        for name in changed:
            if name in self._bounds and values[name] is not None:
                try:
                    self._bounds[name].validate_python(values[name])
                except ValidationError as error:
                    raise InvalidInput(f"{self.name}.{name} would break its constraint: {explain(error)}.") from error

    def _require_unchanged(self, codec: Codec, values: Values, patch: Patch, source: str) -> None:
        for name in self._frozen & patch.keys() & values.keys():
            if not same(apply_patches(codec, values, [{name: patch[name]}])[name], values[name]):
                raise InvalidInput(
                    f"{source} changes {self.name}.{name}, which is frozen. Leave it out, or start a new thread."
                )

    def _apply_rules_after_join(self, merged: Values, first: Values, written: Collection[str]) -> Values:
        return merged

    def _first_values(self, instance: Any, *, is_callers: bool) -> Values:
        return self._values_of(instance)

    def _require_first_fields(self, given: Values, raw: Mapping[str, Any]) -> None:
        self._require_fields(given, "The input")

    def _require_fields(self, update: Any, source: str) -> None:
        if not isinstance(update, Mapping):
            if isinstance(update, self.type if not self._is_dict else ()):
                raise InvalidInput(f"{source} is a whole {self.name}. Give a dict of only the fields to change.")
            raise InvalidInput(f"{source} must be a dict of the fields of {self.name} to change, not {brief(update)}.")
        for name in update:
            if name not in self.fields:
                raise InvalidInput(
                    f"{source} has the field {name!r}, which {self.name} lacks. {did_you_mean(name, self.fields)}"
                )

    def _empties(self) -> Values:
        bare = (field for field in self.fields.values() if field.required or self._is_dict)
        return {field.name: empty for field in bare if (empty := field.empty()) is not None}

    def _values_of(self, instance: Any) -> Values:
        return {name: getattr(instance, name, None) for name in self.fields}

    def _construct(self, values: Values) -> Any:
        try:
            return self.type(**values)
        except (TypeError, ValueError, AssertionError) as error:
            raise InvalidInput(f"The input is not a valid {self.name}: {error}.") from error

    def _scratch_class(self) -> Any:
        """A class with the state's fields and nothing else, on which pydantic validates one field at a time."""
        config = config_of(self.type)
        copies: dict[Any, Any] = {}
        hints = {name: for_pydantic(field.annotation, copies) for name, field in self.fields.items()}
        body = {
            "__annotations__": {
                name: Annotated[(hints[name], *field.rules)] if field.rules else hints[name]
                for name, field in self.fields.items()
            },
            "__pydantic_config__": {**config, "arbitrary_types_allowed": True, "frozen": False, "defer_build": False},
            "__module__": self.type.__module__,
        }
        return dataclasses.dataclass(type(f"{self.name}Fields", (), body), init=False, repr=False, eq=False)
