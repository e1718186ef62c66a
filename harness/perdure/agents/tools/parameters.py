"""A tool's parameters: the JSON Schema that a model is shown, the check of its arguments, and an approval rule's."""

import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Protocol, TypeAlias, Union, get_args, get_origin

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from perdure_checkpoint.codec import hints_of
from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_graph.definition import unwrapped
from perdure_graph.errors import GraphError, explain
from perdure_graph.state import for_pydantic, misfit

from ...context import Context, SyncContext

Approval: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]


class Parameters(Protocol):
    description: str
    schema: dict[str, Any]
    returns: Any
    names: list[str]  # of the arguments, as the function knows them
    presets: dict[str, Any]  # the values of arguments that `check` may leave out: defaults, or those of a partial

    def check(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        """The values to call with, or `InvalidInput`."""

    def call(self, values: Mapping[str, Any], ctx: Context | SyncContext) -> Any: ...

    def by_name(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What `call` gives the function, by the names of its parameters."""


class SchemaWithoutTitles(GenerateJsonSchema):
    """Leaves out titles, which repeat the names and cost tokens on every turn."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FromSignature:
    """The parameters of a Python function, described by its docstring."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        import docstring_parser

        self._fn, target = fn, innermost(fn)
        self.presets = partial_keywords(fn)
        self._signature = inspect.signature(fn)
        hints, doc = hints_of(target), docstring_parser.parse(inspect.getdoc(target) or "")
        self.description = "\n\n".join(filter(None, [doc.short_description, doc.long_description]))
        self.returns = hints.get("return", Any)
        self._ctx: str | None = None
        described = {param.arg_name: param.description for param in doc.params}
        fields: dict[str, Any] = {}
        for key, param in self._signature.parameters.items():
            if param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD) or key in self.presets:
                continue  # what a partial has fixed is not the model's to choose
            if key not in hints and param.annotation is not param.empty:
                raise GraphError(f"The type of {key!r} in tool {name!r} cannot be resolved. Define it at module level.")
            hint = hints.get(key, Any)
            if _is_context(hint) or (key == "ctx" and hint is Any):
                self._ctx = key
                continue
            about: dict[str, Any] = {"description": described[key]} if described.get(key) else {}
            # Under an alias, since a parameter may have a name that pydantic reserves, such as `schema`.
            annotation = Annotated[for_pydantic(hint), pydantic.Field(alias=key, **about)]  # type: ignore[valid-type]
            fields[f"field:{key}"] = annotation if param.default is param.empty else (annotation, param.default)
        self.names = [*(key.removeprefix("field:") for key in fields), *self.presets]
        try:
            self._model = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)
            self.schema = self._model.model_json_schema(schema_generator=SchemaWithoutTitles)
        except pydantic.PydanticUserError as error:
            raise GraphError(
                f"Tool {name!r} has a parameter that JSON cannot carry. Use plain data or a pydantic model, and reach "
                f"live objects through `ctx.deps`. {error.message.splitlines()[0]}"
            ) from error
        self.schema.pop("title", None)

    def check(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        try:
            if from_json:  # a strict type takes its JSON form only as JSON
                checked = self._model.model_validate_json(json.dumps(arguments))
            else:  # an approval shows a model's fields by name, and an edit sends them back so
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
    """Parameters that a JSON Schema describes. The function takes them as one dict."""

    returns = Any

    def __init__(self, fn: Callable[[dict[str, Any]], Any], description: str, schema: Mapping[str, Any]) -> None:
        self._fn, self.description, self.schema = fn, description, dict(schema)
        fields = self.schema.get("properties", {})
        self.names = list(fields)
        self.presets = {key: it["default"] for key, it in fields.items() if isinstance(it, dict) and "default" in it}

    def check(self, arguments: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        if why := misfit(self.schema, arguments):
            raise InvalidInput(why)
        return dict(arguments)

    def call(self, values: Mapping[str, Any], ctx: Context | SyncContext) -> Any:
        return self._fn(dict(values))

    def by_name(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(inspect.signature(self._fn).bind(dict(values)).arguments)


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
