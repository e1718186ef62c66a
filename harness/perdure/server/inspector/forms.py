"""Forms built from a JSON Schema, and values read back from them.

A field that is left as it was shown gives back the original value. So an approval covers the exact arguments, whatever
a browser does to line breaks or digits on the way.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure_checkpoint.errors import InvalidInput

from ...display import JSON_TYPES, safe
from ..core import parse_json
from .formats import as_json

MISSING: Any = type("Missing", (), {})()

_MAX_DEPTH, _MAX_FIELDS, _LONGEST_LINE = 3, 60, 60
_OR_NUMBER = "x-or-number"
_EXAMPLES = {"date": "2030-12-31", "date-time": "2030-12-31T09:00:00Z", "time": "09:00:00", "duration": "PT90S"}

Kind = Literal["text", "lines", "number", "choice", "json", "any", "group"]


@dataclass
class Field:
    name: str  # in the HTML form: positions like v.0.2, since a key can be any text
    key: str
    label: str
    kind: Kind
    required: bool
    nullable: bool = False
    help: str = ""
    placeholder: str = ""
    original: Any = MISSING
    options: list[tuple[str, str, Any]] = field(default_factory=list)  # what the form sends, its label, the value
    fields: list["Field"] = field(default_factory=list)
    or_number: bool = False  # text that may be a number too

    @property
    def shown(self) -> str:
        if self.original is MISSING or (self.original is None and self.nullable):
            return ""
        if self.kind == "choice":
            return next((sent for sent, _, value in self.options if _same(value, self.original)), "")
        if self.kind in ("text", "lines"):
            return safe(self.original)
        # `safe` would write these as \x7f, which JSON cannot read back.
        return safe(re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", as_json(self.original)))

    @property
    def is_yes_or_no(self) -> bool:
        return not self.nullable and [sent for sent, _, _ in self.options] == ["yes", "no"]

    @property
    def choices(self) -> list[tuple[str, str, Any]]:
        """The options, after the blank one. Where a blank keeps the default, null needs an option of its own."""
        keeps_default = not self.required and self.original is MISSING
        blank = "Default" if keeps_default else "None" if self.nullable else "Choose…"
        null = [("null", "None", None)] if self.nullable and keeps_default else []
        return [("", f"{self.placeholder} (default)" if self.placeholder else blank, MISSING), *self.options, *null]

    def read(self, form: Mapping[str, str]) -> Any:
        """The value that was entered, or `MISSING`."""
        if self.original is not MISSING and self.is_untouched(form):
            return self.original
        if self.kind == "group":
            values = dict(self.original) if isinstance(self.original, dict) else {}
            values |= {inner.key: inner.read(form) for inner in self.fields}
            return {key: value for key, value in values.items() if value is not MISSING}
        text = form.get(self.name, self.shown)
        # One field of several may be empty text, but a whole answer that is empty is more likely a mistake.
        may_be_empty = self.key and not self.nullable and (self.required or self.shown)
        if self.kind in ("text", "lines") and (text or may_be_empty):
            return _number_or_text(text) if self.or_number else text
        if text.strip():
            return self._parse(text.strip())
        if self.nullable and (self.required or self.shown):
            return None
        if self.required:
            raise InvalidInput(f"{self.label} needs a value.")
        return MISSING

    def is_untouched(self, form: Mapping[str, str]) -> bool:
        if self.kind == "group":
            return all(inner.is_untouched(form) for inner in self.fields)
        return form.get(self.name, self.shown) == self.shown

    def _parse(self, text: str) -> Any:
        if self.kind == "choice":
            for sent, _, value in self.choices:
                if sent == text:
                    return value
            raise InvalidInput(f"{self.label} has no such choice. Pick one from the list.")
        try:
            value = parse_json(text, self.label)
            if self.kind != "number":  # such a field may hold a Decimal, whose digits a float would lose
                json.loads(text, parse_int=str, parse_float=self._refuse_rounding)
            return value
        except InvalidInput:
            if self.kind == "number":
                raise InvalidInput(f"{self.label} takes a number, like 1200 or 12.5, not {text!r:.40}.") from None
            if self.kind == "json" or text.startswith(("{", "[")):
                raise
            return text

    def _refuse_rounding(self, number: str) -> None:
        if _digits(number) != _digits(rounded := repr(float(number))):
            raise InvalidInput(
                f"{self.label} has the number {number:.60}, which would be rounded to {rounded}. "
                "Put it in quotes to keep its digits, or round it yourself."
            )


def form_for(schema: Mapping[str, Any], label: str, original: Any = MISSING, *, required: bool = True) -> Field:
    root = _field(schema, schema, "v", "", label, original, required, 0)
    if root.kind == "text" and not root.placeholder:
        root.kind = "lines"
    return root


def _field(
    given: Any, root: Mapping[str, Any], name: str, key: str, label: str, original: Any, required: bool, depth: int
) -> Field:
    schema, nullable = _resolved(given, root)
    made = Field(name, key, label, "any", required, nullable, str(schema.get("description", "")), original=original)
    kind, actual = schema.get("type"), JSON_TYPES.get(type(original))
    kind = actual if kind is None and "anyOf" not in schema else kind
    has_escapes = actual == "string" and safe(original) != original  # edited as text, they would become literal
    is_stray_null = original is None and kind == "string" and not nullable
    if "default" in schema and schema["default"] is not None:
        made.placeholder = str(schema["default"]) if kind == "string" else as_json(schema["default"])
    if isinstance(choices := schema.get("enum", [schema["const"]] if "const" in schema else None), list):
        made.kind = "choice"
        made.options = [
            (str(n), each if isinstance(each, str) else as_json(each), each) for n, each in enumerate(choices)
        ]
    elif has_escapes or is_stray_null or (actual and actual != kind and not (actual == "integer" and kind == "number")):
        made.kind = "json"
    elif kind == "boolean":
        made.kind, made.options = "choice", [("yes", "Yes", True), ("no", "No", False)]
        made.placeholder = {"true": "Yes", "false": "No"}.get(made.placeholder, "")
    elif kind in ("integer", "number"):
        made.kind = "number"
    elif kind == "string":
        made.or_number = _OR_NUMBER in schema
        made.kind = "lines" if actual and (len(original) > _LONGEST_LINE or "\n" in original) else "text"
        made.placeholder = made.placeholder or _EXAMPLES.get(str(schema.get("format")), "")
    elif kind in ("object", "array"):
        made.kind, made.placeholder = "json", made.placeholder or ("[ … ]" if kind == "array" else "{ … }")
        known = schema.get("properties") or {}
        properties = dict.fromkeys(original if actual == "object" else (), True) | (
            known if isinstance(known, dict) else {}
        )
        certain = actual or (required and not nullable)
        if kind == "object" and certain and depth < _MAX_DEPTH and 0 < len(properties) <= _MAX_FIELDS:
            made.kind, values = "group", original if actual else {}
            for place, (inner, part) in enumerate(properties.items()):
                needed = inner in schema.get("required", ())
                value = values.get(inner, MISSING)
                made.fields.append(
                    _field(part, root, f"{name}.{place}", inner, _label(inner, part), value, needed, depth + 1)
                )
    if original is not MISSING and (nullable or made.kind in ("text", "lines")):
        made.placeholder = ""  # clearing it gives null or empty text, and not the default
    return made


def _resolved(schema: Any, root: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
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
            target = root.get("$defs", {}).get(str(schema.pop("$ref")).rpartition("/")[2], {})
        elif len(others) == 1 or _types_of(others) == ["number", "string"]:
            # The second case is `float | str` or a Decimal, which have the same schema.
            target = others[0] if len(others) == 1 else others[1] | {_OR_NUMBER: True}
            schema = {name: part for name, part in schema.items() if name not in ("anyOf", "allOf")}
        else:
            break
        schema = (target if isinstance(target, dict) else {}) | schema
    return schema, nullable


def _types_of(schemas: list[Any]) -> list[Any]:
    return [isinstance(each, dict) and each.get("type") for each in schemas]


def _number_or_text(text: str) -> Any:
    """A number only if it keeps every digit that was typed, as a Decimal needs."""
    with suppress(InvalidInput):
        if type(value := parse_json(text, "")) in (int, float) and repr(value) == text.strip():
            return value
    return text


def _digits(number: str) -> str:
    """A number's significant digits."""
    return number.lower().partition("e")[0].replace(".", "").strip("-0")


def _label(key: str, schema: Any) -> str:
    """The field's own title, or else its key in sentence case. pydantic's automatic Title Case is ignored."""
    words = key.replace("_", " ").strip()
    title = schema.get("title") if isinstance(schema, Mapping) else None
    return title if isinstance(title, str) and title != words.title() else words[:1].upper() + words[1:]


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and a == b


def given_in(form: Mapping[str, str], name: str, label: str) -> Any:
    """What a field that takes text or JSON holds, or None if it is blank."""
    field = form_for({}, label, required=False)
    value = field.read({field.name: form.get(name, "")})
    return None if value is MISSING else value
