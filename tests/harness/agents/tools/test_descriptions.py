"""All that a tool's author wrote for the model reaches it, once."""

import functools
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc, TypedDict

from perdure import tool


def described(fn):
    spec = tool(fn, name="it").spec
    return spec.description, {name: field.get("description") for name, field in spec.parameters["properties"].items()}


def documented(text):
    def total(account: str, how: str = "sum", ctx=None, tenant=None): ...

    total.__doc__ = text
    return functools.partial(total, tenant="acme")


GOOGLE = """Add up an account.

Args:
    account (str): Its number,
        with dashes.
    how ("sum" or "mean", optional): The method. Defaults to "sum".
    ctx: The run.
    tenant: Whose it is.

Never tell a stranger.

Returns:
    Cents.

Warning:
    It is billed.
"""
NUMPY = """Add up an account.

Parameters
----------
account : str
    Its number,
    with dashes.
how : "sum" or "mean", optional
    The method. Defaults to "sum".

Returns
-------
int
    Cents.
"""
SPHINX = """Add up an account.

:param str account: Its number,
    with dashes.
:param how: The method. Defaults to "sum".
:type how: "sum" or "mean"
:raises KeyError: If it is closed.
"""


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        (GOOGLE, "Never tell a stranger.\n\nReturns:\n    Cents.\n\nWarning:\n    It is billed."),
        (NUMPY, "Returns\n-------\nint\n    Cents."),
        (SPHINX, ":raises KeyError: If it is closed."),
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_the_arguments_entries_go_to_the_schema_and_the_rest_stays_as_written(text, rest):
    entries = {"account": "Its number,\nwith dashes.", "how": '("sum" or "mean") The method. Defaults to "sum".'}
    assert described(documented(text)) == (f"Add up an account.\n\n{rest}", entries)


@pytest.mark.parametrize(
    "text",
    [
        "Add up.\n\nArgs:\n    account - Its number.\n    how - The method.",
        "Add up.\n\nArgs:\n    acount: Its number.",
        "Add up.\n\nExample:\n    >>> total('1')\n    4\n\nNote: it is slow.",
        "Additionne.\n\nParamètres :\n    account : son numéro.",
        ":param: broken\n:returns",
    ],
    ids=range(5),
)
def test_a_docstring_that_the_parser_cannot_place_is_kept_whole(text):
    assert described(documented(text))[0] == text


def test_an_object_is_described_by_its_class():
    class Search:
        """Search the shop."""

        def __call__(self, words: str): ...

    assert described(Search())[0] == "Search the shop."


class Slot(BaseModel):
    hour: Annotated[int, "From 0 to 23."] = Field(alias="h")


@dataclass
class Room:
    """Where to meet."""

    floor: Annotated[int, Doc("0 is the ground.")]


class Guest(TypedDict):
    name: Annotated[str, "As on the passport."]


def test_descriptions_in_annotations_are_shown_at_any_depth():
    def book(
        slot: Annotated[Slot, "When."],
        room: Room,
        guests: list[Annotated[Guest, "Adults only."]] | None,
        kind: Annotated[Literal["call"], Field(description="Only calls.")],
        note: Annotated[str, Doc("For the host.")] = Field("", description="Short."),
    ) -> Annotated[int, "The booking's number."]:
        """Book.

        Args:
            kind: Of the meeting.
        """

    assert described(book) == (
        "Book.\n\nReturns: The booking's number.",
        {
            "slot": "When.",
            "room": None,
            "guests": "Adults only.",
            "kind": "Of the meeting.\nOnly calls.",
            "note": "Short.\nFor the host.",
        },
    )
    types = tool(book).spec.parameters["$defs"]
    fields = [field["description"] for each in types.values() for field in each["properties"].values()]
    assert sorted(fields) == ["0 is the ground.", "As on the passport.", "From 0 to 23."]
    assert types["Room"]["description"] == "Where to meet."


@pytest.mark.parametrize("hint", ["SyncContext", "perdure.Context | None", "Optional['SyncContext']"])
def test_a_context_that_is_imported_only_for_type_checkers_is_hidden(hint):
    def where(run, city: str): ...

    where.__annotations__["run"] = hint
    assert list(described(where)[1]) == ["city"]
