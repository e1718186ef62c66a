"""An answer, or an edit to an approval, is checked whole before it is used up."""

import dataclasses
import enum
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from perdure import Approve, InvalidInput, Runtime, tool
from tests.support import chain


class Address(BaseModel):
    street: str
    postal_code: str = ""


class Abroad(Address):
    country: str


class Parcel(BaseModel):
    to: Address | None = None
    stops: list[Address] = []
    labels: dict[str, str] = {}


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str = ""


@dataclasses.dataclass
class Line:
    sku: str
    price: Decimal = Decimal(0)


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


Cents = Annotated[float, Field(multiple_of=0.01)]


def asking(annotation):
    return chain(lambda state, ctx: {"value": repr(ctx.ask("Which?", annotation))})


@pytest.mark.parametrize(
    ("annotation", "answer", "message"),
    [
        (Address, {"street": "a", "postcode": "b"}, "'postcode' is unknown .Did you mean 'postal_code'"),
        (Address, {"stret": "a"}, "'stret' is unknown"),
        (Parcel, {"to": {"street": "a", "zip": "b"}}, "to: the key 'zip'"),
        (Parcel, {"stops": [{"street": "a", "zip": "b"}]}, "stops.0: the key 'zip'"),
        (Line, {"sku": "a", "prize": "1"}, "'prize'"),
        (Line, {"sku": "a", "price": "$45.10"}, r"price: '\$45.10'"),
        (Decimal, "NaN", "NaN"),
        (Decimal, "1_0", "1_0"),
        (Cents, 19.995, "not a multiple of 0.01"),
        (Annotated[int, Field(multiple_of=3)], 10**30, "not a multiple of 3"),
    ],
)
def test_a_process_without_the_code_refuses_a_wrong_answer(workspace, annotation, answer, message):
    with Runtime(workspace) as rt:
        [question] = rt.run(asking(annotation), {}).questions
    with Runtime(workspace) as rt:
        with pytest.raises(InvalidInput, match=message):
            rt.answer(question.id, answer)
        assert rt.questions() == [question]


@pytest.mark.parametrize(
    ("annotation", "answer", "taken"),
    [
        (Cents, 19.99, 19.99),
        (Cents, 123456789012.99, 123456789012.99),
        (Cents, 0.1 + 0.2, 0.1 + 0.2),
        (Decimal, "45.10", Decimal("45.10")),
        (Decimal | str, "$45.10", "$45.10"),
        (Open, {"more": 1}, Open(more=1)),
        (Parcel, {"labels": {"any": "key"}}, Parcel(labels={"any": "key"})),
        (Address, Abroad(street="a", country="NO"), Abroad(street="a", country="NO")),
    ],
)
def test_a_right_answer_is_taken(rt, annotation, answer, taken):
    [question] = rt.run(asking(annotation), {}).questions
    assert rt.answer(question.id, answer).state.value == repr(taken)


def test_an_answer_that_a_validator_trips_over_leaves_the_question_open(rt):
    [question] = rt.run(asking(Annotated[str, AfterValidator({"no": "Norway"}.__getitem__)]), {}).questions
    with pytest.raises(InvalidInput, match="KeyError: 'xx'"):
        rt.answer(question.id, "xx")
    assert rt.answer(question.id, "no").state.value == "'Norway'"


ARGUMENTS = {
    "amount": Decimal("89.50"),
    "count": 1,
    "rate": 0.5,
    "days": (date(2030, 1, 2),),
    "speed": Speed.SLOW,
    "file": b"\xff",
    "line": Line("a", Decimal(1)),
    "to": Address(street="a"),
    "fees": {1: Decimal(1)},
    "note": None,
}


def approving(schema=None):
    def node(state, ctx):
        decision = ctx.approve("send", ARGUMENTS, schema=schema)
        return {"value": ctx.ask("Again?", bool) and repr(decision.arguments)}

    return chain(node)


def test_an_edit_in_json_comes_back_with_the_types_of_the_arguments(workspace):
    with Runtime(workspace) as rt:
        [question] = rt.run(approving(), {}).questions
    edits = {
        "amount": ("45.10", Decimal("45.10")),
        "rate": (2, 2.0),
        "days": (["2030-01-02", "2031-03-04"], (date(2030, 1, 2), date(2031, 3, 4))),
        "speed": ("fast", Speed.FAST),
        "file": ("YWJj", b"abc"),
        "line": ({"sku": "a", "price": "2.50"}, Line("a", Decimal("2.50"))),
        "to": ({"street": "b", "postal_code": ""}, Address(street="b")),
        "fees": ({"1": "3.10"}, {1: Decimal("3.10")}),
        "note": ("thanks", "thanks"),
    }
    with Runtime(workspace, [approving()]) as rt:
        run = rt.answer(question.id, Approve(question.arguments | {name: sent for name, (sent, _) in edits.items()}))
        expected = ARGUMENTS | {name: taken for name, (_, taken) in edits.items()}
        assert rt.answer(run.questions[0].id, True).state.value == repr(expected)


def test_an_edit_that_changes_a_key_or_a_type_leaves_the_approval_open(rt):
    [question] = rt.run(approving(), {}).questions
    shown = question.arguments
    for edit, message in [
        ({"amount": "1"}, "is a required property"),
        (shown | {"amuont": "1"}, "'amuont' is unknown .Did you mean 'amount'"),
        (shown | {"amount": "$45.10"}, r"amount: '\$45.10'"),
        (shown | {"count": "2"}, "count: '2' is not of type 'integer'"),
        (shown | {"count": True}, "count: True is not of type 'integer'"),
        (shown | {"days": ["soon"]}, "days.0: 'soon' is not a valid date"),
        (shown | {"speed": "warp"}, "speed: 'warp'"),
        (shown | {"to": {"street": "b", "postcode": "c"}}, "postcode"),
        (shown | {"fees": {"1": "free"}}, "fees.1: 'free' is not a valid Decimal"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            rt.answer(question.id, Approve(edit))
        assert [still.id for still in rt.questions()] == [question.id]


def test_a_schema_lets_an_edit_add_drop_or_retype_the_arguments_that_it_lists(rt):
    schema = {"properties": {"count": {"type": "number"}, "note": {}, "urgent": {"type": "boolean"}}}
    [question] = rt.run(approving(schema), {}).questions
    edit, expected = ({**each, "count": 1.5, "urgent": True} for each in (question.arguments, ARGUMENTS))
    del edit["note"], expected["note"]
    run = rt.answer(question.id, Approve(edit, replace=True))
    assert rt.answer(run.questions[0].id, True).state.value == repr(expected)


def test_an_edit_that_a_tools_node_cannot_take_opens_the_approval_again(workspace):
    @tool(approval=True)
    def pay(amount: Annotated[Decimal, Field(decimal_places=2)]) -> str:
        return repr(amount)

    graph = chain(pay.as_node(lambda state: {"amount": Decimal(1)}, output="value"))
    with Runtime(workspace) as rt:
        run = rt.run(graph, {})
    with Runtime(workspace) as rt:
        rt.answer(run.questions[0].id, Approve({"amount": "45.105"}))
    with Runtime(workspace, [graph]) as rt:
        [again] = rt.resume(run.id).questions
        assert again.id == run.questions[0].id and "2 decimal places" in again.rejected
        assert rt.answer(again.id, Approve({"amount": "45.10"})).state.value == "Decimal('45.10')"
