"""A typed answer's JSON Schema, in the subset that providers can enforce while a model writes."""

import json
from typing import Any

Schema = dict[str, Any]

_KEPT = {
    *("type", "title", "description", "enum", "const", "pattern", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_STRUCTURE = {"properties", "required", "additionalProperties", "items", "anyOf", "oneOf", "$defs"}
_UNINFORMATIVE = {"default", "discriminator"}


class _CannotClose(Exception):
    """The schema allows values that the subset has no way to allow."""


def strict_schema(schema: Schema) -> Schema | None:
    """The schema with every field required and no others allowed, or None if that would change what it means.

    The SDKs' own converters go ahead regardless: one turns `dict[str, int]` into an object that must be empty.
    """
    try:
        return _close(schema) if schema.get("type") == "object" else None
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
    if rest := {key: schema[key] for key in schema if key not in {*result, *_STRUCTURE, *_UNINFORMATIVE}}:
        result["description"] = f"{result.get('description', '')} {json.dumps(rest)}".strip()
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
    return {"name": "answer", "schema": strict or schema, "strict": bool(strict)}
