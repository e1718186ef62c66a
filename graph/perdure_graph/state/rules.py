"""Holds a state to the rules of its class: model validators, `__post_init__` and `model_post_init`.

Such rules are written for an instance that is built once. Here they meet a state that they have shaped before, and
one that multiplies a price by 100, draws an id or sets a counter to its start must not do so again at each update.
So what a rule makes of the new state is compared with what it makes of the old one, and only a change that the update
caused is kept. `_Trial` decides that.

The rules run in two stages. `_read` has those that see raw data, and `_finish` those that see an instance.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Annotated, Any, NoReturn

import pydantic
from pydantic import ValidationError

from perdure_checkpoint.codec import (
    KEEP,
    REDUCING,
    Codec,
    FrozenDict,
    Op,
    ReadOnlyState,
    apply_patches,
    bounded,
    diff,
    models_as_dicts,
    same,
    take_apart,
    with_lists,
)
from perdure_checkpoint.errors import InvalidInput, NotStorable

from ..errors import explain, summary
from .fields import VALIDATORS, adapter_for
from .schema import DERIVED, PRIVATE, Change, Input, StateSchema, Values

_BUILD: ContextVar[Callable[[Any], Any]] = ContextVar("build")  # what stands for pydantic inside the validators
_BUILT_IN = Codec()


def schema_for(state: type) -> StateSchema:
    cls = getattr(state, "__origin__", state)
    has_rules = _model_validators(cls) or hasattr(cls, "__post_init__") or getattr(cls, "__pydantic_post_init__", None)
    return RuledSchema(state) if has_rules else StateSchema(state)


class RuledSchema(StateSchema):
    def __init__(self, state: type) -> None:
        super().__init__(state)
        self._modes = {decorator.info.mode for decorator in _model_validators(self.type)}
        self._sees_raw_input = not self._modes <= {"after"}
        self._reading = self._around_build(["before"], ["wrap"])
        self._wrapping = self._around_build(["wrap", "after"])
        self._checking = self._around_build(["after"])
        self._initializing = self._around_build()
        config = getattr(self.type, "model_config", None) or getattr(self.type, "__pydantic_config__", {})
        takes_names = config.get("validate_by_name") or config.get("populate_by_name")
        self._keys = {} if takes_names else {name: alias for alias, name in reversed(self._aliases.items())}
        self._has_private = bool(getattr(self.type, "__private_attributes__", None))
        self._has_post_init = hasattr(self.type, "__post_init__") or getattr(self.type, "__pydantic_post_init__", None)

    # Private attributes, which are worked out from the fields.

    def view(self, values: Values) -> Any:
        view = super().view(values)
        try:
            return self._with_attributes(view, values, FrozenDict) if self._has_post_init else view
        except ValidationError as error:
            raise InvalidInput(
                f"The stored state is not a valid {self.name}: {explain(error)}. Resume with an update that mends it."
            ) from error

    def instance(self, values: Values) -> Any:
        instance = super().instance(values)
        if self._has_post_init:
            with suppress(Exception):  # a state that breaks today's rules must still be shown
                self._with_attributes(instance, copy.deepcopy(values), dict)
        return instance

    def _with_attributes(self, instance: Any, values: Values, mapping: type[dict[str, Any]]) -> Any:
        attributes, kept = self._attributes_for(values), values.get(PRIVATE, {})
        attributes |= {name: kept[name] for name in kept if name in attributes}
        if self._has_private:
            private = {name: attributes.pop(name) for name in self.type.__private_attributes__ if name in attributes}
            object.__setattr__(instance, "__pydantic_private__", mapping(private))
        for name, value in attributes.items():
            object.__setattr__(instance, name, value)
        return instance

    def _attributes_for(self, values: Values) -> Values:
        return self._attributes_of(self._built(values, validated=self._has_private))

    def _attributes_of(self, instance: Any) -> Values:
        if not isinstance(instance, pydantic.BaseModel):
            return dict(take_apart(instance).get("x", {}))
        undeclared = {name: value for name, value in vars(instance).items() if name.startswith("_")}
        return undeclared | (instance.__pydantic_private__ or {})

    def _first_values(self, instance: Any, *, is_callers: bool) -> Values:
        """An attribute that comes out differently each time, as an id does, is stored. No other is."""
        if not self._is_pydantic and not is_callers:
            instance = _run(self._checking, None, lambda _: instance) or instance
        values, kept = self._values_of(instance), {}
        if self._has_post_init and (attributes := self._attributes_of(instance)):
            once, again = (self._attributes_for(copy.deepcopy(values)) for _ in range(2))
            for name, value in attributes.items():
                if not same(once.get(name), again.get(name)):
                    with suppress(NotStorable):  # a lock or a client, which each task may as well have its own of
                        kept[name] = _BUILT_IN.decode(_BUILT_IN.encode(value))
                elif is_callers and not same(value, once.get(name)):
                    raise InvalidInput(
                        f"The input's attribute {name!r} would be lost, since it does not follow from the fields of "
                        f"{self.name}. Make it a field, or pass it through the Runtime's deps."
                    )
        return values | {PRIVATE: kept} if kept else values

    # Inputs and updates.

    def _require_first_fields(self, given: Values, raw: Mapping[str, Any]) -> None:
        if not self._sees_raw_input:
            return super()._require_first_fields(given, raw)
        for name, value in given.items():
            given[name] = with_lists(value)
        return self._require_used(given, self._spelling(raw), "The input")

    def change(self, codec: Codec, values: Values, update: Any, source: str) -> Change:
        is_input, derived = isinstance(update, Input), dict[str, Op | None]()
        try:
            if self._sees_raw_input and isinstance(update, Mapping) and not getattr(update, "is_instance", False):
                change, derived = self._read_change(codec, values, update, source)
            else:
                change = super().change(codec, values, update, source)
            new = apply_patches(codec, values, [change.patch])
            written = [name for name, op in change.patch.items() if is_input or op is not KEEP]
            trial = _Trial(self._finish, values, new, self._finish(new))
            for name, value in trial.changes().items():
                op = change.patch.get(name, KEEP)
                if name not in written:
                    if not trial.follows_update(name):
                        continue
                    derived[name] = None if self.fields[name].kind == "replace" else KEEP
                elif self.fields[name].kind == "replace":
                    if not is_input and not trial.reads(name):
                        continue
                elif not trial.reads(name):
                    continue
                elif (addition := trial.addition(name, op[0])) is not None:
                    change.patch[name] = [op[0], codec.encode(addition, name)]
                    continue
                elif trial.is_settled(name):
                    derived[name] = op if op[0] in REDUCING else KEEP
                else:
                    continue
                change.patch[name] = diff(codec, values.get(name), value, name)
        except ValidationError as error:
            raise InvalidInput(f"{source} is not valid for {self.name}: {explain(error)}.") from error
        return Change(change.patch, change.deltas | {DERIVED: derived}) if derived else change

    def _read_change(
        self, codec: Codec, values: Values, update: Mapping[str, Any], source: str
    ) -> tuple[Change, dict[str, Op | None]]:
        """The change for an update that the validators of raw data have seen, and the fields that they added to it."""
        is_input, keys = isinstance(update, Input), self._spelling(getattr(update, "raw", {}))
        given = {name: with_lists(bounded(value, name)) for name, value in update.items()}
        has_other_keys = not given.keys() <= self.fields.keys()
        reducing = {name: field for name, field in self.fields.items() if field.kind != "replace"}
        additions, early = {name: given[name] for name in given if name in reducing}, None

        # Like a field's validators, they convert what is added to a field with a reducer. They judge the whole, below.
        empties = {name: empty for name, field in reducing.items() if (empty := field.empty()) is not None}
        if additions or has_other_keys:
            self._require_used(shown := values | empties | given, keys, source)
            with suppress(Exception):
                early = self._read(shown, keys)
                filled = [name for name in reducing if has_other_keys and not same(early.get(name), shown.get(name))]
                additions = {name: early[name] for name in (*additions, *filled) if name in early}
        change = super().change(codec, values, additions, source)
        added = apply_patches(codec, values, [change.patch])

        others = {name: value for name, value in given.items() if name not in reducing}
        trial = _Trial(lambda data: self._read(data, keys), values, added | others, {})
        try:
            trial.result = trial.stage(trial.new)
        except Exception as error:
            trial.new, trial.result = given, self._read_alone(trial, error, given, early, is_input)
        taken = {name: value for name, value in others.items() if name in self.fields and name in trial.result}
        derived: dict[str, Op | None] = {}
        for name, value in trial.changes().items():
            if name not in self.fields or name in reducing:
                continue
            if name in given and (is_input or not same(given[name], values.get(name))):
                taken[name] = value if is_input or trial.reads(name) else given[name]
            elif trial.new is given:  # they may have filled in defaults, which must not replace what is stored
                if trial.needs(name, given.keys() - self.fields.keys()) and not trial.reads(name):
                    taken[name] = value
            elif trial.follows_update(name, if_unknown=True):
                taken[name] = value
                derived |= {} if has_other_keys else {name: None}
        rest = super().change(codec, added, taken, source)
        return Change(change.patch | rest.patch, change.deltas), derived

    def _read_alone(
        self, trial: "_Trial", error: Exception, given: Values, early: Values | None, is_input: bool
    ) -> Values:
        """For validators that fail on stored values, as one does that splits text which is stored as a list."""
        if _findings(error) and _findings(error) != _findings(trial.before):
            raise error
        if early is not None:
            return early
        try:
            return trial.stage(given)
        except Exception as alone:
            if not is_input and isinstance(trial.before, Exception):
                return given  # they can read neither, so they are for inputs only
            if isinstance(alone, ValidationError) or not is_input:
                raise
            raise InvalidInput(
                f"A model validator of {self.name} raised {summary(alone)} on this input, and cannot read the stored "
                "state in its place. Pass every key that it reads."
            ) from alone

    def _require_used(self, data: Values, keys: Mapping[str, str], source: str) -> None:
        """A validator may be there to take keys that are no fields. One that it passes over is a mistake."""
        infos = getattr(self.type, "__pydantic_fields__", {}).values()
        aliases = (
            alias for info in infos for alias in getattr(info.validation_alias, "choices", [info.validation_alias])
        )
        known = {PRIVATE, *self.fields, *(alias.path[0] for alias in aliases if isinstance(alias, pydantic.AliasPath))}
        unused = []
        for key in data.keys() - known:
            with suppress(Exception):
                result = self._read(data, keys)
                without = {name: value for name, value in data.items() if name != key}
                variants = [self._read(variant, keys) for variant in (without, without | {key: _Unreadable()})]
                if key in result and all(same(v.get(name), result.get(name)) for v in variants for name in self.fields):
                    unused.append(key)
        self._require_fields(dict.fromkeys(unused), source)

    def _settled(self, merged: Values, first: Values, written: Collection[str]) -> Values:
        """What the rules derive from a join, where all that was written has been through them already."""
        for stage in (self._read, self._finish) if self._sees_raw_input else (self._finish,):
            trial = _Trial(stage, first, merged, {})
            try:
                trial.result = stage(merged)
            except Exception as error:
                if stage == self._finish or (isinstance(error, ValidationError) and isinstance(trial.before, dict)):
                    raise
                continue
            for name, value in trial.changes().items():
                if name not in self.fields or not trial.was_settled(name) or not trial.is_settled(name):
                    continue
                if stage == self._finish and (name not in written or trial.reads(name)):
                    merged = merged | {name: value}
                elif name not in written and self.fields[name].kind == "replace":
                    merged = merged | {name: self.validate(merged, name, value)}
        return merged

    # The two stages.

    def _read(self, values: Values, keys: Mapping[str, str] | None = None) -> Values:
        """What the `before` and `wrap` validators would hand to pydantic."""
        try:
            return self._read_as(values, values, keys or self._keys)
        except ValidationError:
            raise
        except Exception:  # they may change a part in place, or take a nested model for the dict that it came as
            return self._read_as(
                {name: models_as_dicts(value) for name, value in values.items()}, values, keys or self._keys
            )

    def _read_as(self, forms: Values, values: Values, keys: Mapping[str, str]) -> Values:
        lent = self._lent(_copied(forms))
        try:
            data = _run(self._reading, {keys.get(name, name): lent[name] for name in lent if name != PRIVATE}, _stop)
        except _Reached as reached:
            data = reached.args[0]
        result: Values = {}
        for key, value in (data if isinstance(data, Mapping) else self._values_of(data)).items():
            name = self._aliases.get(key, key)
            if name in forms and same(value, forms[name]):
                result.setdefault(name, values[name])
            else:
                result[name] = value
        return result

    def _finish(self, values: Values) -> Values:
        """The fields after `__post_init__` or `model_post_init`, and the `wrap` and `after` validators."""
        return self._values_of(self._built(values, validated=True))

    def _built(self, values: Values, *, validated: bool) -> Any:
        try:
            return self._build(self._lent(values), validated)
        except ReadOnlyState:  # a rule changes a part in place
            return self._build(copy.deepcopy(values), validated)

    def _build(self, values: Values, validated: bool) -> Any:
        built = []

        def build(_data: Any) -> Any:
            built.append(instance := StateSchema.instance(self, values))
            if hasattr(instance, "__post_init__"):
                declared = instance.__dataclass_fields__.values()
                instance.__post_init__(*(f.default for f in declared if _is_init_var(f)))
            elif self._has_post_init:
                instance.model_post_init(None)
            return instance

        if validated and "wrap" in self._modes:
            data = {self._keys.get(name, name): value for name, value in values.items() if name != PRIVATE}
            try:
                result = _run(self._wrapping, data, build)
                if built:
                    return result or built[-1]
            except Exception:
                if built:  # or else it failed on the raw data, which `_read` has judged
                    raise
        return _run(self._checking if validated else self._initializing, None, build) or built[-1]

    def _lent(self, values: Values) -> Values:
        return self.lend(values) if self.uses_heaps else values

    def _spelling(self, raw: Iterable[str]) -> dict[str, str]:
        """The key that a validator looks for each field under: the caller's own, or else what pydantic would take."""
        return self._keys | {self._aliases.get(key, key): key for key in raw}

    def _around_build(self, *layers: list[str]) -> pydantic.TypeAdapter[Any]:
        """The model validators of some modes, from the inside out, in the order that pydantic gives them."""
        decorators = _model_validators(self.type)
        around = [VALIDATORS[d.info.mode](d.func) for modes in layers for d in decorators if d.info.mode in modes]
        return adapter_for(Annotated[(Any, pydantic.PlainValidator(lambda data: _BUILD.get()(data)), *around)])


class _Trial:
    """A stage of the rules has made `result` of `new`, which is `old` with an update. Which of its changes count?"""

    def __init__(self, stage: Callable[[Values], Values], old: Values, new: Values, result: Values) -> None:
        self.stage, self.old, self.new, self.result = stage, old, new, result

    def changes(self) -> Values:
        return {name: v for name, v in self.result.items() if name not in self.new or not same(v, self.new[name])}

    @cached_property
    def before(self) -> Values | Exception:
        """What the stage makes of the old state."""
        return self._try(self.old)

    def was_settled(self, name: str) -> bool:
        return self._gives(self.before, name, self.old.get(name))

    def is_settled(self, name: str) -> bool:
        """Whether the stage would leave its own result alone."""
        return self._gives(self._try(self.new | self.result), name, self.result[name])

    def follows_update(self, name: str, if_unknown: bool = False) -> bool:
        """Whether a field that was not written changed because of the update, and not by chance or on every run."""
        if isinstance(self.before, Exception):
            return if_unknown and self._gives(self._try(self.new), name, self.result[name])
        if self.was_settled(name):
            return True
        is_new = not self._gives(self.before, name, self.result[name])
        return is_new and self._gives(self._try(self.old), name, self.before.get(name))

    def reads(self, name: str) -> bool:
        """Whether the stage works from the field's value. If not, it sets a starting value for nodes to change."""
        once = self._try(self.new | {name: _Unreadable()})
        if isinstance(once, Exception) or type(once.get(name)) is _Unreadable:
            return True
        value = self.result[name]
        return not self._gives(once, name, value) and self._gives(self._try(self.new), name, value)

    def needs(self, name: str, keys: Collection[str]) -> bool:
        """Whether the field's value comes from these keys."""
        without = self._try({key: value for key, value in self.new.items() if key not in keys})
        return not self._gives(without, name, self.result[name])

    def addition(self, name: str, kind: str) -> Any:
        """What was added to a list or dict as the stage converted it, if it converts each item apart from the rest."""
        old, new, result = self.old.get(name) or (), self.new[name], self.result[name]
        if kind == "append" and isinstance(result, list) and len(result) == len(new):
            return result[len(old) :] if self._gives(self.before, name, result[: len(old)]) else None
        if (
            kind == "merge"
            and isinstance(result, dict)
            and result.keys() == new.keys()
            and isinstance(self.before, dict)
        ):
            added = {key: result[key] for key in new if key not in old or new[key] is not self.old[name][key]}
            return added if same(result, {**(self.before.get(name) or {}), **added}) else None
        return None

    def _try(self, values: Values) -> Values | Exception:
        try:
            return self.stage(values)
        except Exception as error:
            return error

    @staticmethod
    def _gives(outcome: Values | Exception, name: str, value: Any) -> bool:
        return not isinstance(outcome, Exception) and same(outcome.get(name), value)


class _Unreadable:
    """Stands in for a value, to find out whether a rule looks at it."""

    def __bool__(self, *other: object) -> NoReturn:
        raise TypeError("unreadable")

    __eq__ = __str__ = __hash__ = __bool__

    def __deepcopy__(self, memo: object) -> "_Unreadable":
        return self


class _Reached(BaseException):
    """Carries raw data out of the validators. A `wrap` validator's `except Exception` lets it through."""


def _stop(data: Any) -> NoReturn:
    raise _Reached(data)


def _run(validators: pydantic.TypeAdapter[Any], data: Any, build: Callable[[Any], Any]) -> Any:
    token = _BUILD.set(build)
    try:
        return validators.validate_python(data)
    finally:
        _BUILD.reset(token)


def _findings(outcome: object) -> list[str]:
    return [found["msg"] for found in outcome.errors()] if isinstance(outcome, ValidationError) else []


def _is_init_var(field: Any) -> bool:
    return bool(field._field_type.name == "_FIELD_INITVAR")


def _model_validators(cls: Any) -> list[Any]:
    decorators = getattr(cls, "__pydantic_decorators__", None)
    return list(decorators.model_validators.values()) if decorators else []


def _copied(value: Any) -> Any:
    """Rules run more than once, and may change the caller's lists and dicts in place. Stored ones are read-only."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return value.copy() if {list, dict}.isdisjoint(map(type, value)) else list(map(_copied, value))
    return value
