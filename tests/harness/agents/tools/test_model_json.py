"""The slips in a model's arguments and typed answers that are read, and those that go back to it."""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from perdure import ToolCall
from tests.harness.agents.support import results, scripted


class Slot(BaseModel):
    hours: list[int]

    @model_validator(mode="before")
    @classmethod
    def from_one_hour(cls, given):
        return {"hours": [given["hour"]]} if given.get("hour") else given  # which raises AttributeError on text


def book(
    slots: dict[str, Slot] | None = None,
    pair: tuple[str, set[int]] | None = None,
    either: str | list[int] = "",
    anything: Any = None,
    own: Annotated[list[int], BeforeValidator(json.loads)] = [],  # noqa: B006
):
    return [each for each in (slots, pair, either, anything, own) if each]


def told(rt, *texts):
    calls = [ToolCall(id=str(n), name="book", arguments=text) for n, text in enumerate(texts)]
    return [(each.content, each.tool_is_error) for each in results(rt.run(scripted([calls, "done"], book)[0], "go"))]


def test_an_object_or_list_sent_as_text_is_read_only_where_text_would_not_do(rt):
    cases = [
        ({"slots": json.dumps({"a": json.dumps({"hours": "[9]"})})}, [{"a": {"hours": [9]}}]),
        ({"pair": ["[1]", "[2]"], "either": "[3]", "anything": "{}"}, [["[1]", [2]], "[3]", "{}"]),
        ({"own": "[4]"}, [[4]]),
        (json.dumps({"either": [5]}), [[5]]),
        (None, []),
    ]
    assert told(rt, *(json.dumps(given) for given, _ in cases)) == [(json.dumps(got), False) for _, got in cases]


def test_whatever_a_validator_raises_goes_back_to_the_model(rt):
    (first, _), (second, _), (third, _) = told(rt, '{"slots": {"a": 9}}', '{"own": 4}', '{"slots": "[1"}')
    assert "AttributeError" in first and "TypeError" in second and "slots: Input should be" in third

    agent, model = scripted(["9", {"hours": "[9]"}], output=Slot, name="typed")
    assert rt.run(agent, "When?").output == Slot(hours=[9])
    assert "AttributeError" in model.requests[1].messages[-1].content


@pytest.mark.parametrize(
    "fenced", ["```json\n{}", "```JSON\r\n{}\r\n```\r\n", "```{}```", "\ufeff~~~\n{}\n~~~", "````\n{}\n``"]
)
def test_an_answer_in_a_fence_is_read(rt, fenced):
    agent, _ = scripted([fenced.format('{"value": ["```"]}')], output=list[str])
    assert rt.run(agent, "Which?").output == ["```"]


class Sum(BaseModel):
    amount: Decimal = Decimal(999)
    currency: str = Field("USD", validation_alias=AliasChoices("currency", "ccy"))


class Tags(BaseModel, extra="allow"):
    kind: str = ""


@dataclass
class Payee:
    bank: str = "ours"


def test_nothing_in_the_arguments_is_dropped_or_taken_for_something_else(rt):
    def pay(
        sum: Sum | None = None,
        to: list[Payee] | None = None,
        tags: Tags | None = None,
        slot: Slot | None = None,
        rate: float = 0,
        count: int = 0,
        when: datetime | None = None,
        flag: Annotated[int, BeforeValidator(int)] = 0,
    ):
        return repr([each for each in (sum, to, tags, slot, rate, count, when, flag) if each])

    cases = {
        '{"sum": {"amount": 1.100000000000000001, "ccy": "JPY"}}': "Decimal('1.100000000000000001'), currency='JPY'",
        '{"sum": {"amount": 19.90}, "rate": 19.90}': "Decimal('19.90'), currency='USD'), 19.9]",
        '{"count": 9007199254740993.0, "flag": true}': "[9007199254740993, 1]",
        '{"tags": {"own": 1}, "slot": {"hour": 9}}': "own=1), Slot(hours=[9])",
        '{"sum": {"curency": "JPY"}}': "sum: the key 'curency' is unknown (Did you mean 'currency'?)",
        '{"to": [{"bnak": "theirs"}]}': "bnak",
        '{"count": 1, "count": 100}': "the key 'count' more than once",
        '{"count": true}': "count: true is not a number",
        '{"rate": "nan"}': "rate: 'nan' is not a finite number",
        '{"rate": 1e999}': "too large",
        '{"when": "20260101"}': "when: '20260101' is not a date-time",
    }
    calls = [ToolCall(id=str(n), name="pay", arguments=text) for n, text in enumerate(cases)]
    for result, meant in zip(results(rt.run(scripted([calls, "done"], pay)[0], "go")), cases.values(), strict=True):
        assert meant in result.content

    answers = ['{"amount": 1, "curency": "JPY"}', '{"amount": 19.90, "currency": "JPY", "why": "a remark"}']
    output = rt.run(scripted(answers, output=Sum, name="typed")[0], "How much?").output
    assert (str(output.amount), output.currency) == ("19.90", "JPY")
