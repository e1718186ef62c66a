"""Typed output through each provider's own means."""

import json
from datetime import date
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from perdure.agents.providers.endpoint import Endpoint
from tests.harness.agents.providers.support import ADD, ask


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Visit(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    friend: Cat = Field(description="Who came along.")
    default: set[str]
    day: date | None = None
    note: str = Field("", max_length=5)


class Tree(BaseModel):
    children: list["Tree"]


def enforced(body):
    """The schema that the request holds the model to, if any."""
    if "output_config" in body:
        return body["output_config"]["format"]["schema"]
    answer = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format") or {}
    return answer["schema"] if answer.get("strict") else None


def sent_for(server, api, cls, tools=(), **options):
    server.script = ["{}"]
    ask(server.model(api, **options), output_schema=cls.model_json_schema(), tools=tools)
    return server.bodies[-1]


def test_a_schema_is_enforced_and_still_means_the_same(server, api):
    schema = enforced(sent_for(server, api, Visit))
    visit = Visit(pet=Dog(kind="dog"), friend=Cat(kind="cat"), default={"a"}).model_dump(mode="json")
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(visit)
    assert not validator.is_valid(visit | {"pet": {"kind": "fish"}})
    assert not validator.is_valid(visit | {"more": 1})
    assert "maxLength" in schema["properties"]["note"]["description"]
    assert schema["properties"]["friend"]["description"] == "Who came along."


@pytest.mark.parametrize("kind", [dict[str, int], Any, list[Any], tuple[int, str]])
def test_a_schema_that_cannot_be_enforced_is_asked_for(server, api, kind):
    body = sent_for(server, api, create_model("Loose", tally=kind))
    assert enforced(body) is None
    assert "tally" in json.dumps(body)


def test_anthropic_is_not_held_to_a_recursive_schema(server, api):
    body = sent_for(server, api, create_model("Forest", tree=Tree))
    assert (enforced(body) is None) == (api == "anthropic")
    assert "children" in json.dumps(body)


def test_a_local_server_keeps_its_tools_and_is_told_the_schema(server):
    body = sent_for(server, "openai-chat", Cat, tools=[ADD])
    assert "response_format" not in body
    assert "lives" in body["messages"][0]["content"]


def test_openais_own_chat_takes_a_schema_with_tools(server, monkeypatch):
    monkeypatch.setattr(Endpoint, "is_at_vendor", True)  # the local server stands in for it
    body = sent_for(server, "openai-chat", Cat, tools=[ADD], max_tokens=9)
    assert enforced(body)["required"] == ["kind", "lives"]
    assert (body["messages"][0]["content"], body["max_completion_tokens"]) == ("Be brief.", 9)


def test_a_setting_joins_the_schema_in_its_object(server):
    body = sent_for(server, "anthropic", Cat, settings={"output_config": {"effort": "low"}})
    assert body["output_config"].keys() == {"format", "effort"}
