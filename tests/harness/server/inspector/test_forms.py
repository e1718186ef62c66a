from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from perdure import InvalidInput
from perdure.server.inspector.drafts import refused
from perdure.server.inspector.forms import form_for
from perdure_graph.runs.questions import schema_of


class Size(Enum):
    small = 1
    large = 2


class Part(BaseModel):
    name: str
    size: Size = Size.small
    inner: "Part | None" = None


class Whole(BaseModel):
    part: Part
    count: int | None
    price: Decimal = Decimal(0)
    tags: list[str] = []
    urgent: bool = False


class Kit(BaseModel):
    title: str = Field(min_length=3, pattern="^[a-z]*$")
    spare: Part | None = None
    usual: Part = Part(name="nut", size=Size.large)
    parts: list[Part] = Field([], max_length=2)
    by_name: dict[str, Part] = {}
    count: int = Field(1, gt=0)
    price: Decimal = Decimal(0)
    day: date | None = None


def form_of(annotation):
    return form_for(schema_of(annotation), "The answer")


def leaves(field):
    return [leaf for inner in field.fields for leaf in leaves(inner)] if field.kind in ("group", "list") else [field]


@pytest.mark.parametrize(
    ("annotation", "typed", "value"),
    [
        (str, " 42\n", " 42\n"),
        (int, " 9007199254740993 ", 9007199254740993),
        (float, "1.5", 1.5),
        (bool, "no", False),
        (Literal["a", 2], "1", 2),
        (int | None, "", None),
        (Decimal, "0.10", "0.10"),
        (Decimal, "0.12345678901234567891", "0.12345678901234567891"),
        (Annotated[Decimal, Field(gt=0)], "0.10", "0.10"),
        (Annotated[Decimal | None, Field(gt=0)], "12345678901234567.89", "12345678901234567.89"),
        (int | Decimal, "12345678901234567.89", "12345678901234567.89"),
        (list[float], "[0.10, -0.0, 1E3, 1e22, 0.00001]", [0.1, -0.0, 1000.0, 1e22, 0.00001]),
        (float | str, "12.5", 12.5),
        (float | str | None, "-3\n", -3),
        (float | str, "true", "true"),
        (float | str, "{a dozen", "{a dozen"),
        (date, "2030-01-02", "2030-01-02"),
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (int | str, "seven", "seven"),
        (Any, "[7]", [7]),
    ],
    ids=str,
)
def test_what_is_typed_is_read_by_its_type(annotation, typed, value):
    assert repr(form_of(annotation).read({"v": typed})) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "typed", "complaint"),
    [
        (str, "", "needs a value"),
        (str, " \n", "needs a value"),
        (int, "1,5", "takes a number"),
        (int, "1_0", "takes a number"),
        (Decimal, "1_0", "takes a number"),
        (bool, "maybe", "no such choice"),
        (list, "[", "JSON"),
        (list[Decimal], "[12345678901234567.89]", "would be rounded"),
    ],
    ids=str,
)
def test_what_cannot_be_read_is_named(annotation, typed, complaint):
    with pytest.raises(InvalidInput, match=f"The answer .*{complaint}"):
        form_of(annotation).read({"v": typed})


def test_a_model_gets_a_field_for_each_part_and_blanks_leave_the_defaults():
    form = form_of(Whole)
    kinds = {leaf.label: leaf.kind for leaf in leaves(form)}
    assert list(kinds.values()) == ["text", "choice", "json", "number", "text", "json", "choice"]
    typed = {leaf.name: {"Name": "bolt", "Size": "1"}.get(leaf.label, "") for leaf in leaves(form)}
    assert form.read(typed) == {"part": {"name": "bolt", "size": 2}, "count": None}


def test_a_choice_gives_null_when_it_says_none_and_only_then():
    class Box(BaseModel):
        made: Size | None = Field(default_factory=lambda: Size.small)
        fixed: bool | None = True
        needed: Size | None

    form = form_of(Box)
    assert [leaf.choices[0][1] for leaf in leaves(form)] == ["Default", "Yes (default)", "None"]
    typed = {leaf.name: sent for leaf in leaves(form) for sent, label, _ in leaf.choices if label == "None"}
    assert form.read(typed) == {"made": None, "fixed": None, "needed": None}
    assert form.read({}) == {"needed": None}


def test_an_argument_that_is_cleared_does_not_show_a_default_that_it_will_not_get():
    class Purge(BaseModel):
        most: int | None = 10
        folder: str = "trash"
        days: int = 30

    form = form_for(Purge.model_json_schema(), "Arguments", {"most": 50, "folder": "old", "days": 7})
    assert form.read({leaf.name: "" for leaf in leaves(form)}) == {"most": None, "folder": ""}
    assert [leaf.placeholder for leaf in leaves(form)] == ["", "", "30"]


@pytest.mark.parametrize("text", ["old\r\nline", "old \x1b[0m", "old \x7f\x85", "old \u202bשלום\u202c"], ids=ascii)
def test_an_edit_keeps_the_characters_that_a_field_cannot_hold(text):
    form = form_for({"type": "object"}, "Arguments", {"text": text})
    [leaf] = leaves(form)
    assert form.read({leaf.name: leaf.shown.replace("old", "new")}) == {"text": text.replace("old", "new")}


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("a \r\n\t\0\u202e")
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab", max_size=1), inner)
)


@given(st.dictionaries(st.sampled_from(["part", "count", "price", "tags", "urgent", "other"]), values), st.booleans())
@settings(max_examples=100, derandomize=True, database=None, deadline=None)
def test_an_untouched_form_gives_back_the_exact_arguments(arguments, typed):
    form = form_for(Whole.model_json_schema() if typed else {"type": "object"}, "Arguments", arguments)
    # As a browser sends them: an input drops line breaks, and a textarea's come back as line feeds.
    sent = {
        leaf.name: leaf.shown.replace("\n", "") if leaf.kind in ("text", "number") else leaf.shown
        for leaf in leaves(form)
    }
    assert repr(form.read(sent)) == repr(arguments)


def test_a_null_where_the_schema_has_text_is_shown_and_kept():
    form = form_for(Part.model_json_schema(), "Arguments", {"name": None})
    name = leaves(form)[0]
    assert (name.kind, name.shown) == ("json", "null")
    assert form.read({}) == {"name": None} and form.read({name.name: '"bolt"'}) == {"name": "bolt"}


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ({}, {}),
        ({"v.1.0": "pin"}, {"spare": {"name": "pin"}}),
        ({"v.2.0": "bolt"}, {"usual": {"name": "bolt", "size": 2, "inner": None}}),
        ({"v.3.0.0": " ", "v.3.2.0": "b", "v.3.1.0": "a"}, {"parts": [{"name": "a"}, {"name": "b"}]}),
    ],
)
def test_nested_models_have_fields_and_count_only_if_something_is_typed_in_them(typed, value):
    form = form_of(Kit)
    assert form.read(typed | {"v.0": "kit"}) == value | {"title": "kit"}
    assert form.read(form.typed_as(value | {"title": "kit"})) == value | {"title": "kit"}


def test_a_field_that_takes_json_names_its_keys():
    assert [leaf.help for leaf in leaves(form_of(Kit)) if leaf.key == "by_name"] == [
        'Like {"key": {"name": "…", "size": 0, "inner": {"name": "…", "size": "…", "inner": "…"}}}'
    ]


def test_rows_are_edited_removed_and_added_and_the_rest_stay_exactly_as_they_were():
    parts = [{"name": "a\r\n"}, {"name": "b"}, {"name": "c", "size": 2}]
    form = form_for(Kit.model_json_schema(), "Arguments", {"parts": parts, "spare": {"name": "pin"}})
    assert form.is_untouched({"v.0.3.0": ""})
    typed = {"v.0.1.remove": "yes", "v.0.1.0": "unseen", "v.0.2.0": "d", "v.0.3.0": "e", "v.1.0": "", "v.2": "kit"}
    edited = {"parts": [parts[0], {"name": "d", "size": 2}, {"name": "e"}], "spare": None, "title": "kit"}
    assert form.read(typed) == edited


def test_a_refusal_names_every_wrong_field_in_plain_words():
    typed = {"v.0": "A", "v.1.1": "0", "v.5": "0", "v.6": "$5", "v.7": "soon"}
    typed |= {"v.3.0.0": "", "v.3.1.0": "a", "v.3.2.0": "b", "v.3.3.0": "c"}
    error = InvalidInput("It is not a valid Kit: parts.1.name: Value error, it is sold out (got 'b').")
    assert refused(typed, error, form_for(schema_of(Kit), "Kit")).errors == {
        "v.0": "Title is too short: the fewest characters allowed is 3.",
        "v.1.0": "Name needs a value.",
        "v.3": "Parts has too many items: the most allowed is 2.",
        "v.3.2.0": "Name: it is sold out.",
        "v.5": "Count must be more than 0.",
        "v.6": "Price takes a number, like 1200 or 12.5, not '$5'.",
        "v.7": "Day is not a valid date, like 2030-12-31.",
    }
