"""What the author of a tool or a type wrote for the model, in docstrings and in annotations."""

import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import Doc

from perdure_checkpoint.codec import hints_of

# The heading of a list of arguments that has no entries left, in Google's style and in NumPy's.
_HEADING = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters|Params)"
_EMPTY_SECTION = re.compile(
    rf"^{_HEADING}:[ \t]*$(?!\s*\n[ \t]+\S)\n*|^{_HEADING}\n-+[ \t]*$(?=\s*\Z|\s*\n.+\n-+[ \t]*$)\n*", re.MULTILINE
)
_ONLY_A_TYPE = re.compile(r"[\w.]+(\[.*\])?(( ?\| ?| or | of )[\w.]+(\[.*\])?)*")


class SchemaWithoutTitles(GenerateJsonSchema):
    """Leaves out titles, which repeat the names and cost tokens on every turn. Adds descriptions pydantic omits."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().model_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().typed_dict_schema(schema), schema.get("cls"))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        described, cls = super().dataclass_schema(schema), schema["cls"]
        if cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}("):  # which `dataclass` writes by itself
            described.setdefault("description", inspect.cleandoc(cls.__doc__))
        return _with_notes(described, cls)


def _with_notes(described: dict[str, Any], cls: Any) -> dict[str, Any]:
    fields, properties = getattr(cls, "__pydantic_fields__", {}), described.get("properties", {})
    for name, hint in hints_of(cls).items() if cls else ():
        field = properties.get(getattr(fields.get(name), "alias", None) or name)
        if field is not None and (text := joined([field.get("description"), *notes_in(hint)])):
            field["description"] = text
    return described


def notes_in(hint: Any) -> Iterator[str]:
    """The descriptions in an annotation: text and `Doc` at any depth of `Annotated`, and a `Field`'s at the top."""
    for note in get_args(hint)[1:] if get_origin(hint) is Annotated else ():
        if isinstance(note, FieldInfo) and note.description:
            yield note.description
    yield from _plain_notes(hint)


def _plain_notes(hint: Any) -> Iterator[str]:
    parts = () if get_origin(hint) is Literal else get_args(hint)
    if get_origin(hint) is Annotated:
        parts, notes = parts[:1], [note.documentation if isinstance(note, Doc) else note for note in parts[1:]]
        yield from (inspect.cleandoc(note) for note in notes if isinstance(note, str))
    for part in parts:
        yield from _plain_notes(part)


def joined(texts: Iterable[str | None], between: str = "\n") -> str:
    """Each of the texts once."""
    return between.join(dict.fromkeys(filter(None, texts)))


class Docstring(NamedTuple):
    """`arguments` has the entry of each argument that the model gives, and `text` all the rest, as it was written."""

    text: str
    arguments: dict[str, str]


def read_docstring(text: str, offered: Mapping[str, Any], hidden: Collection[str]) -> Docstring:
    """`offered` has the annotations of the model's arguments. The entries of `hidden` ones would only mislead it.

    The parser drops whatever it does not expect, so it is used only to find the entries, which are then cut out.
    """
    import docstring_parser

    arguments: dict[str, str] = {}
    for entry in docstring_parser.parse(text).params:
        name, words = entry.arg_name, entry.description or ""
        if name not in offered and name not in hidden:
            continue
        body = r"\s+".join(map(re.escape, words.split()))
        start = rf"^[ \t]*(?:[:@]\w+ (?:[^:\n]* )?)?{re.escape(name)}(?P<kind>(?: *[(:][^\n]*?)?)"
        if not (found := re.search(rf"{start}\s*{body}[ \t]*(?:\n|\Z)", text, re.MULTILINE)):
            arguments[name] = words
            continue
        text = text[: found.start()] + text[found.end() :]
        if entry.type_name:
            text = re.sub(rf"^[:@]type {re.escape(name)}:.*\n?", "", text, flags=re.MULTILINE)
        kind = re.sub(r"^\((.*)\)$", r"\1", found["kind"].strip(" :")).removesuffix(", optional") or entry.type_name
        # A type that the schema already gives is left out, but not one such as {"mean", "sum"}.
        if kind and (offered.get(name) is Any or not _ONLY_A_TYPE.fullmatch(kind)):
            words = f"({kind}) {words}".strip()
        arguments[name] = joined([arguments.get(name), words])
    return Docstring(re.sub(r"\n{3,}", "\n\n", _EMPTY_SECTION.sub("", text)).strip(), arguments)
