"""Tools' schemas in a form that every provider takes, and their arguments under the names that the tool knows.

One schema that a provider rejects fails the whole request. What cannot be sent as a rule is told to the model in a
description, and the tool's own schema still decides which arguments are valid.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from ..conversation import ModelRequest
from .schemas import Schema, described, portable, with_subschemas
from .wire import Json, as_object

T = TypeVar("T")

_UNIONS = ("anyOf", "oneOf")
_NOT_AT_ROOT = (*_UNIONS, "allOf", "$ref", "not", "enum", "const")
_DEFINITIONS = ("$defs", "definitions")
_ORIGINAL = "all_arguments"
_ARGUMENT_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")  # Anthropic's rule
_JSON_TOKEN = re.compile(r'(?P<text>"(?:[^"\\]|\\.)*+")(?P<colon>\s*:)?|(?P<opens>[{\[])|(?P<closes>[}\]])')


class _Parameters(NamedTuple):
    schema: Schema
    aliases: dict[str, str]  # the name that is sent, by the tool's own


def tool_definitions(request: ModelRequest, schema_key: str = "parameters", *, plain_names: bool = False) -> list[Json]:
    """With `plain_names`, an argument whose name Anthropic would reject is sent under an alias."""
    return [
        {
            "name": tool.name,
            "description": tool.description,
            schema_key: _parameters(json.dumps(tool.parameters), plain_names).schema,
        }
        for tool in request.tools
    ]


def aliases_in(request: ModelRequest) -> dict[str, dict[str, str]]:
    """For each tool that has any, the aliases that `plain_names` gives its arguments."""
    found = {tool.name: _parameters(json.dumps(tool.parameters), True).aliases for tool in request.tools}
    return {name: aliases for name, aliases in found.items() if aliases}


def renamed(arguments: str, names: Mapping[str, str]) -> str:
    """A call's arguments under other names. The text is edited, since parsing it would round a number's digits."""
    if not names or as_object(arguments) is None:
        return arguments
    depth = 0

    def rename(token: re.Match[str]) -> str:
        nonlocal depth
        depth += bool(token["opens"]) - bool(token["closes"])
        if depth == 1 and token["colon"] and (name := json.loads(token["text"])) in names:
            return json.dumps(names[name], ensure_ascii=False) + token["colon"]
        return token[0]

    return _JSON_TOKEN.sub(rename, arguments)


@lru_cache(maxsize=1024)
def _parameters(text: str, plain_names: bool) -> _Parameters:
    """Callers share the result, and must not change it."""
    original = portable(_of_type(dict, json.loads(text)))
    schema = _as_one_object(original)
    names = [name for name in schema["properties"] if plain_names and not _ARGUMENT_NAME.fullmatch(name)]
    aliases = {name: _alias(name) for name in names}
    if aliases:
        schema["properties"] = {
            aliases.get(name, name): _standing_for(name, part) if name in aliases else part
            for name, part in schema["properties"].items()
        }
        if "required" in schema:
            schema["required"] = [aliases.get(name, name) for name in schema["required"]]
    if aliases or original.keys() & _NOT_AT_ROOT:
        schema = _with_references_kept(schema, original)
    return _Parameters(schema, aliases)


def _alias(name: str) -> str:
    """It depends on the name alone, so it is the same in every turn, and its digest keeps `$top` apart from `top`."""
    letters = re.sub(r"[^a-zA-Z0-9]+", "_", name).strip("_")[:55] or "argument"
    return f"{letters}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def _standing_for(name: str, schema: Any) -> Any:
    """The tool's description may speak of an argument by its own name."""
    return schema if schema is False else described(_of_type(dict, schema), {"stands for": name})


def _of_type(cls: type[T], value: Any) -> T:
    """A server's schema may be malformed, and what is not of the right type then counts as empty."""
    return value if isinstance(value, cls) else cls()


def _as_one_object(schema: Schema) -> Schema:
    """Anthropic and OpenAI take only a plain object at the root, so a union there becomes one with all its fields."""
    flat = {key: value for key, value in schema.items() if key not in _NOT_AT_ROOT}
    properties, required = _fields(schema, schema, frozenset())
    flat |= {"type": "object", "properties": properties} | (
        {"required": required} if required or "required" in flat else {}
    )
    return described(flat, {key: schema[key] for key in _NOT_AT_ROOT if key in schema and key != "$ref"})


def _fields(schema: Any, root: Schema, followed: frozenset[str]) -> tuple[Schema, list[str]]:
    """The properties that a schema or any of its branches names, and those that are required whichever applies."""
    schema = _of_type(dict, schema)
    properties = dict(_of_type(dict, schema.get("properties")))
    required = [name for name in _of_type(list, schema.get("required")) if isinstance(name, str)]
    parts = [_fields(part, root, followed) for part in _of_type(list, schema.get("allOf"))]
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        parts.append(_fields(_target(reference, root), root, followed | {reference}))
    for union in _UNIONS:
        if choices := [_fields(choice, root, followed) for choice in _of_type(list, schema.get(union))]:
            always = [name for name in choices[0][1] if all(name in names for _, names in choices)]
            parts.append((_joined("anyOf", (fields for fields, _ in choices)), always))
    # Where the schema names a property itself, a branch can only narrow it.
    inherited = _joined("allOf", (fields for fields, _ in parts))
    properties |= {name: part for name, part in inherited.items() if name not in properties}
    return properties, list(dict.fromkeys([*required, *(name for _, names in parts for name in names)]))


def _joined(keyword: str, branches: Iterable[Schema]) -> Schema:
    forms: dict[str, list[Any]] = {}
    for properties in branches:
        for name, part in properties.items():
            if part not in forms.setdefault(name, []):
                forms[name].append(part)
    return {name: parts[0] if len(parts) == 1 else {keyword: parts} for name, parts in forms.items()}


def _target(reference: str, root: Schema) -> Any:
    """What a reference within the schema points to, or None."""
    found: Any = root
    try:
        for step in _steps(reference):
            found = found[int(step) if isinstance(found, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return found if reference.startswith("#") else None


def _steps(reference: str) -> Iterator[str]:
    return (step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:])


def _with_references_kept(schema: Schema, original: Schema) -> Schema:
    """References such as `#` or `#/anyOf/0` point into the root as it was, which is then sent as a definition."""

    def redirect(part: Schema) -> Schema:
        reference, part = part.get("$ref"), with_subschemas(part, redirect)
        if isinstance(reference, str) and re.match(r"#($|/(?!(\$defs|definitions)/))", reference):
            part["$ref"] = f"#/$defs/{_ORIGINAL}{reference[1:]}"
        return part

    if (redirected := redirect(schema)) == schema:
        return schema
    body = {key: value for key, value in original.items() if key not in (*_DEFINITIONS, "$schema", "$id")}
    return redirected | {"$defs": _of_type(dict, redirected.get("$defs")) | {_ORIGINAL: redirect(body)}}
