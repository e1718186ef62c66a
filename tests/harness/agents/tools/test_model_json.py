"""The slips in a model's arguments and typed answers that are read, and those that go back to it."""

import json
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, BeforeValidator, model_validator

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
