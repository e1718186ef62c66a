"""Aliases, serializers and forward references, in states, answers and the arguments of tools."""

import dataclasses
import operator
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, computed_field, field_serializer, model_validator
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from perdure import START, Agent, Approve, Graph, InvalidInput, Runtime, add, append, merge, tool
from perdure.testing import ScriptedModel
from tests.support import chain, failure


class Payee(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    account_id: int = 0


class Transfer(BaseModel):
    payee: Payee | None = None
    paid: int = 0


def test_a_class_that_a_nested_model_names_before_it_is_defined_is_known(app):
    run = app("""
        class Order(BaseModel):
            lines: "list[Line]" = []

        class Line(BaseModel):
            sku: str

        class Shop(BaseModel):
            order: Order | None = None
            seen: str = ""

        def look(state, ctx):
            return {"seen": ctx.ask("Go on?") + state.order.lines[0].sku}

        graph = Graph("shop", Shop)
        graph.add_node("look", look)
        graph.add_edge(START, "look")
    """)
    run('rt.run(graph, {"order": {"lines": [{"sku": "a"}]}})')
    assert run('rt.answer(rt.questions()[0].id, "yes ").state.seen') == "yes a"


@pytest.mark.parametrize("key", ["account_id", "accountId"])
def test_an_update_may_give_a_nested_field_by_its_name_or_its_alias(rt, key):
    graph = chain(lambda state: {"payee": {key: 7}}, state=Transfer)
    assert rt.run(graph, {}).state.payee.account_id == 7


def test_a_before_validator_sees_the_input_as_it_was_spelled(rt):
    class Priced(BaseModel):
        cents: int = Field(0, alias="amount")
        notes: Annotated[list[str], append] = Field(alias="remarks")

        @model_validator(mode="before")
        @classmethod
        def in_cents(cls, data):
            return data | {"amount": data["amount"] * 100} if "amount" in data else data

    graph = chain(lambda state: None, state=Priced)
    assert rt.run(graph, {"amount": 4, "remarks": ["a"]}).state.model_dump() == {"cents": 400, "notes": ["a"]}
    assert rt.run(graph, {"cents": 4}).state.model_dump() == {"cents": 4, "notes": []}


class Tally(TypedDict):
    words: Annotated[tuple[str, ...], append]
    tags: Annotated[set[str], operator.or_]
    owed: Annotated[Decimal, add]


def test_built_in_reducers_take_a_later_input_in_the_form_of_the_first(rt):
    graph = chain(lambda state: None, state=Tally)
    rt.run(graph, {"words": ["a"], "tags": ["a"], "owed": "1.10"}, thread="t")
    run = rt.run(graph, {"words": ["b"], "tags": ["b"], "owed": "2.20"}, thread="t")
    assert run.state == {"words": ("a", "b"), "tags": {"a", "b"}, "owed": Decimal("3.30")}


def test_text_is_not_appended_to_a_tuple_letter_by_letter(rt):
    graph = chain(lambda state: {"words": "abc"}, state=Tally)
    assert "What is added to Tally.words is not valid" in str(failure(rt.run, graph, {}))


def test_a_key_that_a_child_removes_from_a_merged_field_is_not_silently_kept(rt):
    class Outer(TypedDict):
        stock: Annotated[dict[str, int], merge]

    class Inner(TypedDict):
        stock: dict[str, int]

    parent = Graph("outer", Outer)
    parent.add_node("inner", chain(lambda state: {"stock": {}}, state=Inner))
    parent.add_edge(START, "inner")
    assert "removed keys of 'stock'" in str(failure(rt.run, parent, {"stock": {"a": 1}}))


class Booking(BaseModel, extra="forbid"):
    day: date
    nights: int = Field(validation_alias="length", serialization_alias="stay")

    @field_serializer("day")
    def as_written(self, day):
        return f"{day:%d/%m/%Y}"

    @computed_field
    def price(self) -> int:
        return 90 * self.nights


def test_an_instance_of_the_type_that_was_asked_for_is_an_answer_however_it_serializes(rt):
    graph = chain(lambda state, ctx: {"total": ctx.ask("Which?", list[Booking])[0].price})
    [question] = rt.run(graph, {}).questions
    with pytest.raises(InvalidInput, match="does not fit"):
        rt.answer(question.id, [Payee()])
    assert rt.answer(question.id, [Booking(day=date(2030, 1, 2), length=2)]).state.total == 180


def test_a_strict_answer_may_give_a_field_by_its_name(rt):
    class Due(BaseModel, strict=True):
        day: date
        grace_days: int = Field(0, alias="graceDays")

    graph = chain(lambda state, ctx: {"total": ctx.ask("When?", Due).grace_days})
    [question] = rt.run(graph, {}).questions
    assert rt.answer(question.id, {"day": "2030-01-02", "grace_days": 3}).state.total == 3


def test_an_edit_to_a_nested_argument_as_it_was_shown_reaches_the_tool(rt):
    @tool(approval=True)
    def pay(payee: Payee) -> int:
        return payee.account_id

    graph = chain(pay.as_node(output="paid"), state=Transfer)
    [question] = rt.run(graph, {"payee": {"accountId": 7}}).questions
    assert question.arguments == {"payee": {"account_id": 7}}
    assert rt.answer(question.id, Approve({"payee": {"account_id": 8}})).state.paid == 8


Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Quote(TypedDict):
    price: Cents


@pytest.mark.parametrize(
    ("output", "reply", "expected"), [(Cents, {"value": 3}, 300), (Quote, {"price": 3}, {"price": 300})]
)
def test_the_validators_of_an_agents_answer_run_once(workspace, output, reply, expected):
    agent = Agent("quoter", ScriptedModel([reply]), output=output)
    with Runtime(workspace) as rt:
        run = rt.run(agent, "How much?")
    with Runtime(workspace, [agent]) as rt:
        assert run.output == rt.get(run.id).output == expected


@pytest.mark.parametrize("base", [list, dict, Exception])
def test_a_dataclass_that_is_also_a_built_in_is_refused_when_written(workspace, base):
    mixed = dataclasses.make_dataclass("Mixed", ["code"], bases=(base,))
    graph = chain(lambda state, ctx: {"log": [ctx.step("make", lambda: mixed(1), idempotent=True).code]})
    with Runtime(workspace, types=[mixed]) as rt:
        assert "a Mixed derives from a built-in type" in str(failure(rt.run, graph, {}))
        with pytest.raises(InvalidInput, match="a Mixed derives from a built-in type"):
            rt.store.put(("a",), "key", mixed(1))
