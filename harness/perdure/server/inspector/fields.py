"""The fields of a form, and the values that are read back from them.

A field that is left as it was shown gives back the original value. So an approval covers the exact arguments, whatever
a browser does to line breaks or digits on the way.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from perdure_checkpoint.errors import InvalidInput

from ...display import safe
from ..core import parse_json
from .formats import as_json

MISSING: Any = type("Missing", (), {})()
MAX_ROWS = 100

Kind: TypeAlias = Literal["text", "lines", "number", "moment", "choice", "json", "any", "group", "list"]
Typed: TypeAlias = Mapping[str, str]  # what a browser sent, by the name of each field


@dataclass
class Field:
    """One input, a `group` with a field for each key of an object, or a `list` with a group for each of its items."""

    name: str  # in the HTML form: positions like v.0.2, since a key can be any text
    label: str
    kind: Kind = "any"
    required: bool = False
    key: str = ""  # in the group that it belongs to
    nullable: bool = False
    help: str = ""
    placeholder: str = ""
    suggestions: str = ""  # the id of a datalist on the page
    original: Any = MISSING
    inherited: Any = MISSING  # its part of its group's default, which a blank stands for
    options: list[tuple[str, str, Any]] = field(default_factory=list)  # what the form sends, its label, the value
    fields: list["Field"] = field(default_factory=list)  # for a list, the rows of the original
    new_row: Callable[[int], "Field"] | None = None
    or_number: bool = False  # text that may be a number too
    convert: Callable[[str], Any] | None = None  # reads the text, in place of its kind's own way
    schema: Mapping[str, Any] = field(default_factory=dict)  # that of the value, which stands alone
    rules: Mapping[str, Any] = field(default_factory=dict)  # the same, with no reference and no null alternative

    @property
    def shown(self) -> str:
        if self.original is MISSING or (self.original is None and self.nullable):
            return ""
        if self.kind == "choice":
            return next((sent for sent, _, value in self.options if _same(value, self.original)), "")
        if self.kind in ("text", "lines") and isinstance(self.original, str):
            return safe(self.original)
        # `safe` would write these as \x7f, which JSON cannot read back.
        return safe(re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", as_json(self.original)))

    @property
    def must_be_filled(self) -> bool:
        return self.required and not self.nullable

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

    def rows(self, typed: Typed) -> list["Field"]:
        """Of a list: the original's rows, those that were added, and a blank one to add another in."""
        prefix = f"{self.name}."
        used = {name[len(prefix) :].partition(".")[0] for name in typed if name.startswith(prefix) and typed[name]}
        filled = max((place + 1 for place in range(len(self.fields), MAX_ROWS) if str(place) in used), default=0)
        return [self._row(place) for place in range(min(max(filled, len(self.fields)) + 1, MAX_ROWS))]

    def parts(self, typed: Typed) -> list["Field"]:
        """The fields that its value is made of. A row that was removed, or added and left blank, is not one."""
        if self.kind == "list":
            rows = (row for row in self.rows(typed) if not typed.get(f"{row.name}.remove"))
            return [row for row in rows if row.original is not MISSING or not row.is_blank(typed)]
        return self.fields if self.must_be_filled or not self.is_blank(typed) else []

    def is_blank(self, typed: Typed) -> bool:
        if self.kind == "list":
            return not self.parts(typed)
        if self.kind == "group":
            return all(inner.is_blank(typed) for inner in self.fields)
        return not typed.get(self.name, self.shown).strip()

    def is_untouched(self, typed: Typed) -> bool:
        if self.kind == "list" and [row.name for row in self.parts(typed)] != [row.name for row in self.fields]:
            return False
        if self.kind in ("group", "list"):
            return all(inner.is_untouched(typed) for inner in self.fields)
        return typed.get(self.name, self.shown) == self.shown

    def read(self, typed: Typed, default: Any = MISSING) -> Any:
        """The value that was entered, or `default`."""
        value = self.original if self.original is not MISSING and self.is_untouched(typed) else self._entered(typed)
        return default if value is MISSING else value

    def walk(self, typed: Typed, path: str = "") -> Iterator[tuple["Field", str]]:
        """It and all its parts, each with its place in the value, such as `lines.0.price`."""
        yield self, path
        for place, inner in enumerate(self.parts(typed)):
            step = str(place) if self.kind == "list" else inner.key
            yield from inner.walk(typed, f"{path}.{step}" if path else step)

    def typed_as(self, value: Any) -> dict[str, str]:
        """What someone would type to give this value."""
        if self.kind == "group":
            values = value if isinstance(value, dict) else {}
            parts = [inner.typed_as(values.get(inner.key, MISSING)) for inner in self.fields]
        elif self.kind == "list":
            items = value[:MAX_ROWS] if isinstance(value, list) else []
            parts = [self._row(place).typed_as(item) for place, item in enumerate(items)]
            parts += [{f"{row.name}.remove": "yes"} for row in self.fields[len(items) :]]
        else:
            return {self.name: replace(self, original=value).shown}
        return {name: text for part in parts for name, text in part.items()}

    def _row(self, place: int) -> "Field":
        assert self.new_row
        return self.fields[place] if place < len(self.fields) else self.new_row(place)

    def _entered(self, typed: Typed) -> Any:
        had_value = self.original is not MISSING and self.original is not None
        if self.kind == "list":
            if (rows := self.parts(typed)) or had_value or self.must_be_filled:
                return [row.read(typed) for row in rows]
        elif self.kind == "group":
            if (parts := self.parts(typed)) or self.must_be_filled:
                values = dict(self.original) if isinstance(self.original, dict) else {}
                values |= {inner.key: inner.read(typed) for inner in parts}
                return {key: value for key, value in values.items() if value is not MISSING}
        elif (text := typed.get(self.name, self.shown)).strip():
            return self.convert(text) if self.convert else self._parse(text)
        elif self.kind in ("text", "lines") and had_value and not (self.required or self.nullable):
            return text
        if self.must_be_filled:
            raise InvalidInput(f"{self.label} needs a value.")
        return None if self.nullable and (self.required or had_value) else self.inherited

    def _parse(self, text: str) -> Any:
        if self.kind in ("text", "lines"):
            if self.rules.get("format") == "decimal" and "_" in text:  # which Python would pass over
                raise self._not_a_number(text)
            return _number_or_text(text) if self.or_number else text
        text = text.strip()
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
                raise self._not_a_number(text) from None
            if self.kind == "json" or text.startswith(("{", "[")):
                raise
            return text

    def _not_a_number(self, text: str) -> InvalidInput:
        return InvalidInput(f"{self.label} takes a number, like 1200 or 12.5, not {text!r:.40}.")

    def _refuse_rounding(self, number: str) -> None:
        if _digits(number) != _digits(rounded := repr(float(number))):
            raise InvalidInput(
                f"{self.label} has the number {number:.60}, which would be rounded to {rounded}. "
                "Put it in quotes to keep its digits, or round it yourself."
            )


def _number_or_text(text: str) -> Any:
    """A number only if it keeps every digit that was typed, as a Decimal needs."""
    with suppress(InvalidInput):
        if type(value := parse_json(text, "")) in (int, float) and repr(value) == text.strip():
            return value
    return text


def _digits(number: str) -> str:
    """A number's significant digits."""
    return number.lower().partition("e")[0].replace(".", "").strip("-0")


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and a == b
