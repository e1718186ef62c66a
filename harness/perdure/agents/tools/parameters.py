"""A tool's parameters: the JSON Schema that a model is shown, the check of its arguments, and an approval rule's."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Protocol, TypeAlias, Union, get_args, get_origin

import pydantic

from perdure_checkpoint.codec import hints_of
from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_graph.definition import unwrapped
from perdure_graph.errors import GraphError, explain
from perdure_graph.runs import SchemaWithDecimals
from perdure_graph.state import for_pydantic, misfit, objects_in

from ...context import Context, SyncContext
from .defaults import with_keys_of
from .descriptions import SchemaWithoutTitles, joined, notes_in, read_docstring
from .model_json import Reading, TypedReader, referred_to, validated, with_plain_numbers

Approval: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]

_CONTEXT_NAMES = {"Context", "SyncContext"}


class Parameters(Protocol):
    description: str
    schema: dict[str, Any]
    returns: Any
    names: list[str]  # of the arguments, as the function knows them
    presets: dict[str, Any]  # the values of arguments that `check` may leave out: defaults, or those of a partial

    def form_for(self, shown: Any) -> dict[str, Any]:
        """The schema that an approver's edits of these arguments are checked against."""

    def check(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        """The values to call with, or `InvalidInput`."""

    def call(self, values: Mapping[str, Any], ctx: Context | SyncContext) -> Any: ...

    def by_name(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What `call` gives the function, by the names of its parameters."""


class _FormSchema(SchemaWithoutTitles, SchemaWithDecimals):
    pass


class FromSignature:
    """The parameters of a Python function, described by its docstring."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn, target = fn, innermost(fn)
        self.presets = partial_keywords(fn)
        self._signature = inspect.signature(fn)
        hints = hints_of(target)
        self.returns = hints.get("return", Any)
        self._ctx: str | None = None
        offered: dict[str, Any] = {}
        for key, param in self._signature.parameters.items():
            if param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD) or key in self.presets:
                continue  # what a partial has fixed is not the model's to choose
            hint = hints.get(key, Any if param.annotation is param.empty else param.annotation)
            if _is_context(hint) or (key == "ctx" and hint is Any):
                self._ctx = key
            elif key not in hints and param.annotation is not param.empty:
                raise GraphError(f"The type of {key!r} in tool {name!r} cannot be resolved. Define it at module level.")
            else:
                offered[key] = hint
        doc = read_docstring(_docstring_of(fn), offered, [*self.presets, self._ctx or "ctx"])
        result = joined(notes_in(self.returns))
        self.description = joined([doc.text, result and f"Returns: {result}"], "\n\n")
        fields: dict[str, Any] = {}
        for key, hint in offered.items():
            default = self._signature.parameters[key].default
            # Under an alias, since a parameter may have a name that pydantic reserves, such as `schema`.
            annotation = Annotated[for_pydantic(hint), pydantic.Field(alias=key)]  # type: ignore[valid-type]
            fields[f"field:{key}"] = annotation if default is inspect.Parameter.empty else (annotation, default)
        self.names = [*offered, *self.presets]
        try:
            self._model = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)
            self.schema = self._model.model_json_schema(schema_generator=SchemaWithoutTitles)
        except pydantic.PydanticUserError as error:
            raise GraphError(
                f"Tool {name!r} has a parameter that JSON cannot carry. Use plain data or a pydantic model, and reach "
                f"live objects through `ctx.deps`. {error.message.splitlines()[0]}"
            ) from error
        self._argument_docs = doc.arguments
        self.schema = self._described(self.schema)
        self._reader = TypedReader(pydantic.TypeAdapter(self._model), self.schema)

    def form_for(self, shown: Any) -> dict[str, Any]:
        return with_keys_of(shown, self._form, self._schema_by_name) if "$defs" in self._form else self._form

    @functools.cached_property
    def _form(self) -> dict[str, Any]:
        form = self._model.model_json_schema(schema_generator=_FormSchema)
        return self._described(form)

    def _described(self, schema: dict[str, Any]) -> dict[str, Any]:
        schema.pop("title", None)
        for key, field in schema["properties"].items():
            if text := joined([self._argument_docs.get(key), field.get("description")]):
                field["description"] = text
        return schema

    @functools.cached_property
    def _schema_by_name(self) -> dict[str, Any]:
        return dict(self._model.model_json_schema(by_alias=False, schema_generator=SchemaWithoutTitles))

    def check(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        if from_json:
            checked = self._reader.read(dict(arguments))
        else:
            try:  # an approval shows a model's fields by name, and an edit sends them back so
                checked = self._model.model_validate(dict(arguments), by_name=True)
            except pydantic.ValidationError as error:
                raise InvalidInput(explain(error)) from error
        return {key.removeprefix("field:"): value for key, value in checked}

    def call(self, values: Mapping[str, Any], ctx: Context | SyncContext) -> Any:
        named = {**values, self._ctx: ctx} if self._ctx else dict(values)
        leading = [named.pop(key) for key, p in self._signature.parameters.items() if p.kind is p.POSITIONAL_ONLY]
        return self._fn(*leading, **named)

    def by_name(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.presets, **values}


class FromSchema:
    """Parameters that a JSON Schema describes. The function takes them as one dict.

    With `fn_checks`, the function checks its arguments too. So a schema that cannot be checked here is left to it, and
    what such a check may drop or misread is refused here.
    """

    returns = Any

    def __init__(
        self, fn: Callable[..., Any], description: str, schema: Mapping[str, Any], *, fn_checks: bool = False
    ) -> None:
        self._fn, self.description, self.schema, self._fn_checks = fn, description, dict(schema), fn_checks
        fields = self.schema.get("properties") or {}
        self.names = list(fields)
        self.presets = {key: it["default"] for key, it in fields.items() if isinstance(it, dict) and "default" in it}

    def form_for(self, shown: Any) -> dict[str, Any]:
        return self._form

    @functools.cached_property
    def _form(self) -> dict[str, Any]:
        return checkable(self.schema) or ({"type": "object"} if self._fn_checks else self.schema)

    def check(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        if not from_json:
            return self._fitting(dict(arguments))
        return validated(dict(arguments), self.schema, self._read)

    def _read(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self._fn_checks:  # the function gets them just as they were written
            return self._fitting(with_plain_numbers(arguments))
        reading = Reading(self.schema, arguments)
        for complaint in reading.unknown_keys.values():
            raise InvalidInput(complaint)
        return self._fitting(reading.value)

    def _fitting(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if why := misfit(self._form, arguments):
            raise InvalidInput(why)
        return arguments

    def call(self, values: Mapping[str, Any], ctx: Context | SyncContext) -> Any:
        return self._fn(dict(values))

    def by_name(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(inspect.signature(self._fn).bind(dict(values)).arguments)


def checkable(schema: dict[str, Any]) -> dict[str, Any] | None:
    """The schema, naming its draft if that is an older one. None if a check might refuse what its author allows."""
    import jsonschema

    for part in objects_in(schema):
        reference, patterns = part.get("$ref"), part.get("patternProperties")
        # `nullable` is OpenAPI's, and no draft has it.
        if part.get("nullable") is True or (isinstance(reference, str) and referred_to(reference, schema) is None):
            return None
        try:
            for pattern in patterns if isinstance(patterns, dict) else ():
                re.compile(pattern)
        except re.error:
            return None
    named = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    for draft in (named, jsonschema.Draft7Validator, jsonschema.Draft4Validator):
        if draft(draft.META_SCHEMA).is_valid(schema):
            return schema if draft is named else schema | {"$schema": draft.META_SCHEMA["$schema"]}
    return None


def _docstring_of(fn: Any) -> str:
    """An object that is called is often described by its class, and not by its `__call__`."""
    *_, last = layers(fn)
    target = unwrapped(last)
    if getattr(target, "__name__", None) != "__call__" or inspect.isroutine(last):
        return inspect.getdoc(target) or ""
    return joined((inspect.cleandoc(each.__doc__ or "") for each in (type(last), target)), "\n\n")


def layers(fn: Any) -> Iterator[Any]:
    """A callable, and then each that it wraps as a partial or a decorator."""
    while fn is not None:
        yield fn
        fn = fn.func if isinstance(fn, functools.partial) else getattr(fn, "__wrapped__", None)


def innermost(fn: Any) -> Any:
    *_, last = layers(fn)
    return unwrapped(last)


def partial_keywords(fn: Any) -> dict[str, Any]:
    """The keywords that partials have fixed, under any decorators. They are not the model's to choose."""
    partials = [layer for layer in layers(fn) if isinstance(layer, functools.partial)]
    return {key: value for layer in reversed(partials) for key, value in layer.keywords.items()}


def _is_context(hint: Any) -> bool:
    # An annotation stays text if its module imports the context only for type checkers.
    if isinstance(text := getattr(hint, "__forward_arg__", hint), str):
        names = set(re.findall(r"\w+\b(?!\.)", text)) - {"Optional", "Union", "None"}
        return bool(names) and names <= _CONTEXT_NAMES
    if get_origin(hint) is Annotated:
        return _is_context(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return all(member is NoneType or _is_context(member) for member in get_args(hint))
    return hint in (Context, SyncContext)


def check_approval_rule(rule: Approval, tool: str, names: Iterable[str]) -> None:
    """An approval rule may take, by name, any of the tool's arguments and `ctx`."""
    known = [*names, "ctx"]
    for wanted in _free_parameters(rule) if callable(rule) else ():
        if wanted.kind is not wanted.VAR_KEYWORD and wanted.name not in known:
            raise GraphError(
                f"The approval function of tool {tool!r} takes {wanted.name!r}, but it is given the tool's "
                f"arguments by name. {did_you_mean(wanted.name, known)}"
            )


def rule_arguments(rule: Callable[..., Any], given: Mapping[str, Any], ctx: object) -> dict[str, Any]:
    """The keywords to call an approval rule with. One that the call lacks gets the rule's default, or else None."""
    named: dict[str, Any] = {}
    for wanted in _free_parameters(rule):
        if wanted.kind is wanted.VAR_KEYWORD:
            named = {name: value for name, value in given.items() if name not in partial_keywords(rule)} | named
        elif wanted.name == "ctx":
            named["ctx"] = ctx
        elif wanted.name in given or wanted.default is wanted.empty:
            named[wanted.name] = given.get(wanted.name)
    return named


def _free_parameters(rule: Callable[..., Any]) -> list[inspect.Parameter]:
    return [each for each in inspect.signature(rule).parameters.values() if each.name not in partial_keywords(rule)]
