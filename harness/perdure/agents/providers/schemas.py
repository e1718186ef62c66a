"""JSON Schemas as providers take them, and a typed answer's in the subset that they enforce while a model writes."""

import json
import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# The keywords that hold schemas: by name, and alone or in a list.
_NAMED_PARTS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_PARTS = {
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems", "contains"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
}
# OpenAI rejects lookarounds, and whatever else only some dialects of regex know.
_UNPORTABLE_PATTERN = re.compile(r"\(\?(?!:)|\\[1-9kpPAZz]")

_KEPT = {
    *("type", "title", "description", "enum", "const", "pattern", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_STRUCTURE = {"properties", "required", "additionalProperties", "items", "anyOf", "oneOf", "$defs"}
_UNINFORMATIVE = {"default", "discriminator"}


class _CannotClose(Exception):
    """The schema allows values that the subset has no way to allow."""


def with_subschemas(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy with `change` applied to each schema directly inside. Values, as in `default`, are left alone."""

    def changed(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(changed, part))
        return change(part) if isinstance(part, dict) else part

    result = dict(schema)
    for key, value in schema.items():
        if key in _NAMED_PARTS and isinstance(value, dict):
            result[key] = {name: changed(part) for name, part in value.items()}
        elif key in _PARTS:
            result[key] = changed(value)
    return result


def described(schema: Schema, facts: Schema) -> Schema:
    """The schema with facts that it cannot hold as keywords added to its description, so the model hears of them."""
    if not facts:
        return schema
    return schema | {"description": f"{schema.get('description', '')} {json.dumps(facts, ensure_ascii=False)}".strip()}


def portable(schema: Schema) -> Schema:
    """The schema without what a provider rejects at any depth. Anthropic takes only JSON Schema 2020-12."""
    result = with_subschemas(schema, portable)
    if isinstance(result.get("items"), list):  # a tuple, up to draft 2019-09
        result["prefixItems"], result["items"] = result["items"], result.pop("additionalItems", {})
    if result.get("type") == "array" or (isinstance(result.get("type"), list) and "array" in result["type"]):
        result.setdefault("items", {})  # which OpenAI requires
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(result.get(exclusive), bool) and result.pop(exclusive) and bound in result:  # draft 4
            result[exclusive] = result.pop(bound)
    if not isinstance(result.get("required", []), list):  # in draft 3, a property says so itself
        del result["required"]
    properties = schema.get("properties")
    for name, part in properties.items() if isinstance(properties, dict) else ():
        if isinstance(part, dict) and part.get("required") is True:
            result["required"] = list(dict.fromkeys([*(result.get("required") or ()), name]))
    if _UNPORTABLE_PATTERN.search(str(result.get("pattern", ""))):
        return described(result, {"pattern": result.pop("pattern")})
    return result


def strict_schema(schema: Schema) -> Schema | None:
    """The schema with every field required and no others allowed, or None if that would change what it means.

    The SDKs' own converters go ahead regardless: one turns `dict[str, int]` into an object that must be empty.
    """
    try:
        return _close(portable(schema)) if schema.get("type") == "object" else None
    except _CannotClose:
        return None


def _close(schema: Any) -> Schema:
    if not isinstance(schema, dict) or schema.keys() & {"allOf", "prefixItems", "patternProperties"}:
        raise _CannotClose
    if "$ref" in schema:
        reference = {"$ref": schema["$ref"]}  # which may have nothing beside it
        return {"anyOf": [reference], "description": schema["description"]} if "description" in schema else reference
    result = {key: value for key, value in schema.items() if key in _KEPT or (key == "format" and value in _FORMATS)}
    # The answer is validated against the whole schema afterwards, so the model should hear of the rest.
    result = described(
        result, {key: schema[key] for key in schema if key not in {*result, *_STRUCTURE, *_UNINFORMATIVE}}
    )
    if "$defs" in schema:
        result["$defs"] = {name: _close(part) for name, part in schema["$defs"].items()}
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        result["anyOf"] = [_close(choice) for choice in choices]
    elif not isinstance(schema.get("type"), str):
        raise _CannotClose
    elif schema["type"] == "array":
        result["items"] = _close(schema.get("items"))
    elif schema["type"] == "object":
        if "properties" not in schema or schema.get("additionalProperties", False) is not False:
            raise _CannotClose
        result["properties"] = {name: _close(part) for name, part in schema["properties"].items()}
        result |= {"required": list(schema["properties"]), "additionalProperties": False}
    return result


def count_unions(schema: Schema) -> int:
    """How many parts of a strict schema are unions, as a field that may be null is."""
    parts = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    return ("anyOf" in schema) + sum(map(count_unions, [*parts, *filter(None, [schema.get("items")])]))


def is_recursive(schema: Schema) -> bool:
    texts = {f"#/$defs/{name}": json.dumps(part) for name, part in schema.get("$defs", {}).items()}
    uses = {name: {other for other in texts if json.dumps(other) in text} for name, text in texts.items()}
    while leaves := [name for name, used in uses.items() if not used & uses.keys()]:
        uses = {name: used for name, used in uses.items() if name not in leaves}
    return bool(uses)


def with_schema_request(instructions: str, schema: Schema) -> str:
    """Instructions that ask for the schema, for where it cannot be enforced or the model is not shown it."""
    wish = f"Your final answer must be one JSON object, and nothing else, that fits this schema: {json.dumps(schema)}"
    return f"{instructions}\n\n{wish}" if instructions else wish


def openai_format(schema: Schema) -> Schema:
    """The schema as both of OpenAI's APIs take it, strict if it can be."""
    strict = strict_schema(schema)
    return {"name": "answer", "schema": strict or portable(schema), "strict": bool(strict)}
