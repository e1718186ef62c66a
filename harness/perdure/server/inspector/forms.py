"""Builds the fields of a form from a JSON Schema."""

import json
from collections.abc import Mapping
from typing import Any

from ...display import JSON_TYPES, safe
from ..core import parse_labels
from .fields import MAX_ROWS, MISSING, Field
from .formats import as_json

EXAMPLES = {"date": "2030-12-31", "date-time": "2030-12-31T09:00:00Z", "time": "09:00:00", "duration": "PT90S"}

LABELS = Field(
    "labels",
    "Labels",
    "lines",
    help="One on each line.",
    placeholder="name=value",
    convert=lambda text: parse_labels(map(str.strip, text.split("\n"))),
)
CONTEXT = Field("context", "Context")

_MAX_DEPTH, _MAX_KEYS, _MAX_FIELDS, _LONGEST_LINE = 5, 60, 600, 60
_OR_NUMBER = "x-or-number"
_STAND_INS = {"string": "…", "integer": 0, "number": 0, "boolean": False}


def form_for(schema: Mapping[str, Any], label: str, original: Any = MISSING, *, required: bool = True) -> Field:
    root = _Builder(schema).build(schema, Field("v", label, required=required, original=original), ())
    if root.kind == "text" and not root.placeholder:
        root.kind = "lines"
    return root


class _Builder:
    """Once a form has many fields, what is left of it takes JSON, so that a page and its reply stay small."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._shared, self._count = {name: root[name] for name in ("definitions", "$defs") if name in root}, 0
        self._definitions = {name: part for each in self._shared.values() for name, part in each.items()}

    def build(self, given: Any, made: Field, above: tuple[Any, ...]) -> Field:
        """Complete a field that has its name, label and original. `above` has the `properties` of its groups."""
        schema, made.nullable = self._resolved(given)
        made.rules, made.help = schema, str(schema.get("description", ""))
        made.schema = {**self._shared, **given} if isinstance(given, Mapping) else {}
        self._count += 1
        original = made.original
        kind, actual = schema.get("type"), JSON_TYPES.get(type(original))
        kind = actual if kind is None and "anyOf" not in schema else kind
        has_escapes = actual == "string" and safe(original) != original  # edited as text, they would become literal
        is_stray_null = original is None and kind in ("string", "object", "array") and not made.nullable
        is_misfit = actual and actual != kind and not (actual == "integer" and kind == "number")
        default = schema.get("default") if made.inherited is MISSING else made.inherited
        if default is not None:
            made.placeholder = str(default) if kind == "string" else as_json(default)
        if isinstance(choices := schema.get("enum", [schema["const"]] if "const" in schema else None), list):
            made.kind = "choice"
            made.options = [
                (str(n), each if isinstance(each, str) else as_json(each), each) for n, each in enumerate(choices)
            ]
        elif has_escapes or is_stray_null or is_misfit:
            made.kind = "json"
        elif kind == "boolean":
            made.kind, made.options = "choice", [("yes", "Yes", True), ("no", "No", False)]
            made.placeholder = {"true": "Yes", "false": "No"}.get(made.placeholder, "")
        elif kind in ("integer", "number"):
            made.kind = "number"
        elif kind == "string":
            made.or_number = _OR_NUMBER in schema
            made.kind = "lines" if actual and (len(original) > _LONGEST_LINE or "\n" in original) else "text"
            made.placeholder = made.placeholder or EXAMPLES.get(str(schema.get("format")), "")
        elif kind == "object":
            self._add_keys(made, default if isinstance(default, dict) and not actual else {}, above)
        elif kind == "array":
            self._add_rows(made, above)
        if made.kind in ("json", "any") and isinstance(example := self._example(schema, 0), dict | list) and example:
            made.help = f"{made.help} Like {json.dumps(example, ensure_ascii=False):.400}".strip()
        if original is not MISSING and (made.nullable or made.kind in ("text", "lines")):
            made.placeholder = ""  # clearing it gives null or empty text, and not the default
        return made

    def _add_keys(self, made: Field, default: dict[str, Any], above: tuple[Any, ...]) -> None:
        values, known = made.original if isinstance(made.original, dict) else {}, _properties(made.rules)
        properties = dict.fromkeys(values, True) | known
        is_endless = not values and known in above  # a model that may hold another of its kind
        if is_endless or not 0 < len(properties) <= _MAX_KEYS or not self._has_room(above):
            made.kind, made.placeholder = "json", made.placeholder or "{ … }"
            return
        made.kind = "group"
        for place, (key, part) in enumerate(properties.items()):
            inner = Field(f"{made.name}.{place}", _label(key, part), key=key)
            inner.original, inner.inherited = values.get(key, MISSING), default.get(key, MISSING)
            inner.required = key in made.rules.get("required", ()) and key not in default
            made.fields.append(self.build(part, inner, (*above, known)))

    def _add_rows(self, made: Field, above: tuple[Any, ...]) -> None:
        items, of_item = made.original if isinstance(made.original, list) else [], made.rules.get("items")
        rules, nullable = self._resolved(of_item)
        known = _properties(rules)
        fits = len(items) < MAX_ROWS and all(isinstance(item, dict) for item in items) and self._has_room(above)
        if nullable or known in above or not 0 < len(known) <= _MAX_KEYS or not fits:
            made.kind, made.placeholder = "json", made.placeholder or "[ … ]"
            return

        def row(builder: _Builder, place: int, original: Any = MISSING) -> Field:
            blank = Field(f"{made.name}.{place}", f"{made.label} {place + 1}", required=True, original=original)
            return builder.build(of_item, blank, above)

        made.kind, made.fields = "list", [row(self, place, item) for place, item in enumerate(items)]
        # With a count of its own, so that a row has the same fields whenever it is built.
        made.new_row = lambda place: row(_Builder(self._shared), place)
        made.placeholder = "" if made.placeholder == "[]" else made.placeholder

    def _has_room(self, above: tuple[Any, ...]) -> bool:
        return len(above) < _MAX_DEPTH and self._count < _MAX_FIELDS

    def _example(self, given: Any, depth: int) -> Any:
        """A value that names the keys of a schema, for a field that takes JSON."""
        schema = self._resolved(given)[0] if depth < 4 else {}
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._example(options[0], depth + 1)
        if properties := _properties(schema):
            return {key: self._example(part, depth + 2) for key, part in properties.items()}
        if part := schema.get("items"):
            return [self._example(part, depth + 1)]
        if isinstance(part := schema.get("additionalProperties"), Mapping):
            return {"key": self._example(part, depth + 1)}
        return schema.get("const", _STAND_INS.get(str(schema.get("type")), "…"))

    def _resolved(self, schema: Any) -> tuple[dict[str, Any], bool]:
        """A schema without its reference or its null alternative, and whether it had the latter."""
        nullable, schema = False, dict(schema) if isinstance(schema, Mapping) else {}
        for _ in range(8):  # bounded, since references can form a cycle
            options = schema.get("anyOf") or schema.get("allOf") or []
            others = [option for option in options if option != {"type": "null"}]
            nullable |= len(others) < len(options)
            if isinstance(types := schema.get("type"), list):
                nullable, types = nullable or "null" in types, [each for each in types if each != "null"]
                schema["type"] = types[0] if len(types) == 1 else None
            if "$ref" in schema:
                target = self._definitions.get(str(schema.pop("$ref")).rpartition("/")[2], {})
            elif len(others) == 1 or _types_of(others) == ["number", "string"]:
                # The second case is `float | str` or a Decimal, which have the same schema.
                target = others[0] if len(others) == 1 else others[0] | others[1] | {_OR_NUMBER: True}
                schema = {name: part for name, part in schema.items() if name not in ("anyOf", "allOf")}
            else:
                break
            schema = (target if isinstance(target, dict) else {}) | schema
        return schema, nullable


def _properties(schema: Mapping[str, Any]) -> dict[str, Any]:
    return known if isinstance(known := schema.get("properties"), dict) else {}


def _types_of(schemas: list[Any]) -> list[Any]:
    return [isinstance(each, dict) and each.get("type") for each in schemas]


def _label(key: str, schema: Any) -> str:
    """The field's own title, or else its key in sentence case. pydantic's automatic Title Case is ignored."""
    words = key.replace("_", " ").strip()
    title = schema.get("title") if isinstance(schema, Mapping) else None
    return title if isinstance(title, str) and title != words.title() else words[:1].upper() + words[1:]
