"""Holds a state to the rules of its class: model validators, `__post_init__` and `model_post_init`.

Such rules are written for an instance that is built once. Here they meet a state that they have shaped before, and
one that multiplies a price by 100, draws an id or sets a counter to its start must not do so again at each update.
So what a rule makes of the new state is compared with what it makes of the old one, and only a change that the update
caused is kept. `_RuleProbe` decides that.

The rules run in two stages. `_run_before` has those that see raw data, and `_run_after` those that see an instance.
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
from perdure_checkpoint.system import bound

from ..errors import explain, summary
from .fields import VALIDATORS, adapter_for, config_of
from .heaps import copy_lists
from .schema import DERIVED, PRIVATE, Change, Input, StateSchema, Values

_BUILD: ContextVar[Callable[[Any], Any]] = ContextVar(
    "build"
)  # what the validators call in place of pydantic's own validation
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
        self._reading = self._chain_validators(["before"], ["wrap"])
        self._wrapping = self._chain_validators(["wrap", "after"])
        self._checking = self._chain_validators(["after"])
        self._initializing = self._chain_validators()
        config = config_of(self.type)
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
        """Private attributes are stored only if they differ each time that they are computed, as a random id does."""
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
        return self._require_used(given, self._keys_for(raw), "The input")

    def change(self, codec: Codec, values: Values, update: Any, source: str) -> Change:
        """Validate an update, run the rules on the new state, and add the changes that the update caused."""
        is_input, derived = isinstance(update, Input), dict[str, Op | None]()
        try:
            if self._sees_raw_input and isinstance(update, Mapping) and not getattr(update, "is_instance", False):
                change, derived = self._change_from_raw(codec, values, update, source)
            else:
                change = super().change(codec, values, update, source)
            new = apply_patches(codec, values, [change.patch])
            written = [name for name, op in change.patch.items() if is_input or op is not KEEP]
            probe = _RuleProbe(self._run_after, values, new, self._run_after(new))
            for name, value in probe.changes().items():
                op = change.patch.get(name, KEEP)
                if name not in written:
                    if not probe.is_caused_by_update(name):
                        continue
                    derived[name] = None if self.fields[name].kind == "replace" else KEEP
                elif self.fields[name].kind == "replace":
                    if not is_input and not probe.reads(name):  # the rule sets a starting value, so the node's wins
                        continue
                elif not probe.reads(name):
                    continue
                elif (addition := probe.addition(name, op[0])) is not None:
                    change.patch[name] = [op[0], codec.encode(addition, name)]
                    continue
                elif probe.is_stable(name):
                    derived[name] = op if op[0] in REDUCING else KEEP
                else:
                    continue
                change.patch[name] = diff(codec, values.get(name), value, name)
        except ValidationError as error:
            raise InvalidInput(f"{source} is not valid for {self.name}: {explain(error)}.") from error
        return Change(change.patch, change.deltas | {DERIVED: derived}) if derived else change

    def _change_from_raw(
        self, codec: Codec, values: Values, update: Mapping[str, Any], source: str
    ) -> tuple[Change, dict[str, Op | None]]:
        """Run an update through the `before` and `wrap` validators. Returns its change, and the fields they added."""
        is_input, keys = isinstance(update, Input), self._keys_for(getattr(update, "raw", {}))
        given = {name: with_lists(bounded(value, name)) for name, value in update.items()}
        has_other_keys = not given.keys() <= self.fields.keys()
        reducing = {name: field for name, field in self.fields.items() if field.kind != "replace"}
        additions, early = {name: given[name] for name in given if name in reducing}, None

        # First they convert what is added to fields with reducers. Further down they check the whole state.
        empties = {name: empty for name, field in reducing.items() if (empty := field.empty()) is not None}
        if additions or has_other_keys:
            self._require_used(shown := values | empties | given, keys, source)
            with suppress(Exception):
                early = self._run_before(shown, keys)
                filled = [name for name in reducing if has_other_keys and not same(early.get(name), shown.get(name))]
                additions = {name: early[name] for name in (*additions, *filled) if name in early}
        change = super().change(codec, values, additions, source)
        added = apply_patches(codec, values, [change.patch])

        others = {name: value for name, value in given.items() if name not in reducing}
        probe = _RuleProbe(lambda data: self._run_before(data, keys), values, added | others, {})
        try:
            probe.result = probe.stage(probe.new)
        except Exception as error:
            probe.new, probe.result = given, self._run_before_on_update(probe, error, given, early, is_input)
        taken = {name: value for name, value in others.items() if name in self.fields and name in probe.result}
        derived: dict[str, Op | None] = {}
        for name, value in probe.changes().items():
            if name not in self.fields or name in reducing:
                continue
            if name in given and (is_input or not same(given[name], values.get(name))):
                taken[name] = value if is_input or probe.reads(name) else given[name]
            elif probe.new is given:  # they may have filled in defaults, which must not replace what is stored
                if probe.needs(name, given.keys() - self.fields.keys()) and not probe.reads(name):
                    taken[name] = value
            elif probe.is_caused_by_update(name, if_unknown=True):
                taken[name] = value
                derived |= {} if has_other_keys else {name: None}
        rest = super().change(codec, added, taken, source)
        return Change(change.patch | rest.patch, change.deltas), derived

    def _run_before_on_update(
        self, probe: "_RuleProbe", error: Exception, given: Values, early: Values | None, is_input: bool
    ) -> Values:
        """Validate the update by itself, for validators that fail on stored values, such as one that splits text."""
        if _messages(error) and _messages(error) != _messages(probe.before):
            raise error
        if early is not None:
            return early
        try:
            return probe.stage(given)
        except Exception as alone:
            if not is_input and isinstance(probe.before, Exception):
                return given  # they can read neither, so they are for inputs only
            if isinstance(alone, ValidationError) or not is_input:
                raise
            raise InvalidInput(
                f"A model validator of {self.name} raised {summary(alone)} on this input, and cannot read the stored "
                "state in its place. Pass every key that it reads."
            ) from alone

    def _require_used(self, data: Values, keys: Mapping[str, str], source: str) -> None:
        """Refuse a key that is no field, unless a validator turns out to use it."""
        infos = getattr(self.type, "__pydantic_fields__", {}).values()
        aliases = (
            alias for info in infos for alias in getattr(info.validation_alias, "choices", [info.validation_alias])
        )
        known = {PRIVATE, *self.fields, *(alias.path[0] for alias in aliases if isinstance(alias, pydantic.AliasPath))}
        unused = []
        for key in data.keys() - known:
            with suppress(Exception):
                result = self._run_before(data, keys)
                without = {name: value for name, value in data.items() if name != key}
                variants = [self._run_before(variant, keys) for variant in (without, without | {key: _Unreadable()})]
                if key in result and all(same(v.get(name), result.get(name)) for v in variants for name in self.fields):
                    unused.append(key)
        self._require_fields(dict.fromkeys(unused), source)

    def _apply_rules_after_join(self, merged: Values, first: Values, written: Collection[str]) -> Values:
        """Apply the rules after a join. Each write has been through them, so only stable derived values are kept."""
        for stage in (self._run_before, self._run_after) if self._sees_raw_input else (self._run_after,):
            probe = _RuleProbe(stage, first, merged, {})
            try:
                probe.result = stage(merged)
            except Exception as error:
                if stage == self._run_after or (isinstance(error, ValidationError) and isinstance(probe.before, dict)):
                    raise
                continue
            for name, value in probe.changes().items():
                if name not in self.fields or not probe.was_stable(name) or not probe.is_stable(name):
                    continue
                if stage == self._run_after and (name not in written or probe.reads(name)):
                    merged = merged | {name: value}
                elif name not in written and self.fields[name].kind == "replace":
                    merged = merged | {name: self.validate(merged, name, value)}
        return merged

    # The two stages.

    def _run_before(self, values: Values, keys: Mapping[str, str] | None = None) -> Values:
        """What the `before` and `wrap` validators would hand to pydantic."""
        try:
            return self._run_before_on(values, values, keys or self._keys)
        except ValidationError:
            raise
        except Exception:  # they may change a part in place, or take a nested model for the dict that it came as
            as_dicts = {name: models_as_dicts(value) for name, value in values.items()}
            return self._run_before_on(as_dicts, values, keys or self._keys)

    def _run_before_on(self, forms: Values, values: Values, keys: Mapping[str, str]) -> Values:
        copied = self._safe_for_heaps(_copied(forms))
        try:
            data = _run(
                self._reading, {keys.get(name, name): copied[name] for name in copied if name != PRIVATE}, _stop
            )
        except _StopValidation as reached:
            data = reached.args[0]
        result: Values = {}
        for key, value in (data if isinstance(data, Mapping) else self._values_of(data)).items():
            name = self._aliases.get(key, key)
            if name in forms and same(value, forms[name]):
                result.setdefault(name, values[name])
            else:
                result[name] = value
        return result

    def _run_after(self, values: Values) -> Values:
        """The fields after `__post_init__` or `model_post_init`, and the `wrap` and `after` validators."""
        return self._values_of(self._built(values, validated=True))

    def _built(self, values: Values, *, validated: bool) -> Any:
        try:
            return self._build(self._safe_for_heaps(values), validated)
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
                if built:  # otherwise it failed on the raw data, which `_run_before` has already checked
                    raise
        return _run(self._checking if validated else self._initializing, None, build) or built[-1]

    def _safe_for_heaps(self, values: Values) -> Values:
        return copy_lists(values, every_list=True) if self.uses_heaps else values

    def _keys_for(self, raw: Iterable[str]) -> dict[str, str]:
        """The key that a validator looks for each field under: the caller's own, or else what pydantic would take."""
        return self._keys | {self._aliases.get(key, key): key for key in raw}

    def _chain_validators(self, *layers: list[str]) -> pydantic.TypeAdapter[Any]:
        """The model validators of some modes, from the inside out, in the order that pydantic gives them."""
        decorators = _model_validators(self.type)
        around = [VALIDATORS[d.info.mode](d.func) for modes in layers for d in decorators if d.info.mode in modes]
        return adapter_for(Annotated[(Any, pydantic.PlainValidator(lambda data: _BUILD.get()(data)), *around)])


class _RuleProbe:
    """Tells which of a stage's changes an update caused, by running the stage again on other values.

    `new` is the state `old` with the update, and `result` is what the stage made of `new`.
    """

    def __init__(self, stage: Callable[[Values], Values], old: Values, new: Values, result: Values) -> None:
        self.stage, self.old, self.new, self.result = stage, old, new, result

    def changes(self) -> Values:
        return {name: v for name, v in self.result.items() if name not in self.new or not same(v, self.new[name])}

    @cached_property
    def before(self) -> Values | Exception:
        """What the stage makes of the old state."""
        return self._try(self.old)

    def was_stable(self, name: str) -> bool:
        return self._gives(self.before, name, self.old.get(name))

    def is_stable(self, name: str) -> bool:
        """Whether the stage would leave its own result alone."""
        return self._gives(self._try(self.new | self.result), name, self.result[name])

    def is_caused_by_update(self, name: str, if_unknown: bool = False) -> bool:
        """Whether a field that was not written changed because of the update, and not by chance or on every run."""
        if isinstance(self.before, Exception):
            return if_unknown and self._gives(self._try(self.new), name, self.result[name])
        if self.was_stable(name):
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
        is_merge = kind == "merge" and isinstance(result, dict) and result.keys() == new.keys()
        if is_merge and isinstance(self.before, dict):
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


class _StopValidation(BaseException):
    """Carries raw data out of the validators. A `wrap` validator's `except Exception` lets it through."""


def _stop(data: Any) -> NoReturn:
    raise _StopValidation(data)


def _run(validators: pydantic.TypeAdapter[Any], data: Any, build: Callable[[Any], Any]) -> Any:
    with bound(_BUILD, build):
        return validators.validate_python(data)


def _messages(outcome: object) -> list[str]:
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
