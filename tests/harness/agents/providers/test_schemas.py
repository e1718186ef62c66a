"""Typed output through each provider's own means, and tools' schemas in the form that each takes."""

import json
import re
from datetime import date
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from perdure.agents.providers.endpoint import Endpoint
from perdure_session.tools import ToolSpec
from tests.harness.agents.providers.support import ADD, ask, error_of, results, user
from tests.provider_server import Fault, Reply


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


def test_a_pattern_that_cannot_be_enforced_is_described(server):
    price = create_model(
        "Price", amount=(str, Field(pattern=re.compile("^(?!-)"))), code=(str, Field(pattern="^(?:EUR|USD)$"))
    )
    fields = enforced(sent_for(server, "openai", price))["properties"]
    assert fields["code"]["pattern"] == "^(?:EUR|USD)$"
    assert "^(?!-)" in fields["amount"]["description"]


@pytest.mark.parametrize("unions", [16, 17])
def test_anthropic_enforces_only_so_many_unions(server, unions):
    body = sent_for(server, "anthropic", create_model("Form", **{f"f{n}": int | None for n in range(unions)}))
    assert (enforced(body) is None, "f15" in json.dumps(body)) == (unions > 16, True)


def test_a_schema_that_the_server_rejects_is_asked_for(server, api):
    rejection = Fault(400, "The compiled grammar is too large.")
    server.script, model = [rejection, "{}", rejection, rejection], server.model(api, retry=None)
    assert ask(model, output_schema=Cat.model_json_schema()).message.content == "{}"
    assert enforced(server.bodies[0]) and not enforced(server.bodies[1])
    assert "lives" in json.dumps(server.bodies[1])
    assert "too large" in str(error_of(model, output_schema=Cat.model_json_schema()))


def sent_schemas(server, api, *schemas):
    server.script = ["Fine."]
    ask(server.model(api), tools=[ToolSpec(f"t{n}", "", schema) for n, schema in enumerate(schemas)])
    tools = [tool.get("function", tool) for tool in server.bodies[-1]["tools"]]
    return [tool.get("input_schema") or tool["parameters"] for tool in tools]


def holding(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
FIND, OPEN = holding("do", "q", do={"const": "find"}, q=TEXT), holding("do", do={"const": "open"}, page=NUMBER)
# Each schema, with arguments that it allows and arguments that it does not.
AWKWARD = [
    (
        {"oneOf": [FIND, OPEN]},
        [{"do": "find", "q": "rye"}, {"do": "open"}],
        [{}, {"do": "eat"}, {"do": "find", "q": 1}],
    ),
    ({"anyOf": [{"$ref": "#/$defs/a"}, OPEN], "$defs": {"a": FIND}}, [{"do": "find", "q": ""}], [{"q": ""}]),
    ({"allOf": [holding("a", a=TEXT), holding(a={"maxLength": 1})]}, [{"a": "x"}], [{}, {"a": "xx"}, {"a": 1}]),
    (
        holding(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": ""}, {"b": ""}],
        [{"a": 1}],
    ),
    (holding(a=TEXT) | {"not": {"required": ["b"]}}, [{"a": ""}], [{"a": 1}]),
    ({"$ref": "#/$defs/a", "$defs": {"a": holding("n", n=NUMBER, up={"$ref": "#"})}}, [{"n": 1}], [{"n": 1, "up": {}}]),
    ({"anyOf": [FIND, holding(also={"$ref": "#/anyOf/0/properties/q"})]}, [{"also": ""}], [{"also": 1}]),
    (holding(at={"type": "array", "items": [TEXT, NUMBER]}), [{"at": ["a", 1]}], [{"at": [1, 1]}]),
    (holding(at={"type": "array", "prefixItems": [TEXT]}, all={"type": "array"}), [{"all": [1]}], [{"at": [1]}]),
    (holding(n={"minimum": 0, "exclusiveMinimum": True, "required": True}), [{"n": 1}], [{"n": 0}, {}]),
    (holding(pattern=TEXT | {"pattern": "^(?!-)"}), [{"pattern": "a"}], [{"pattern": 1}]),
    ({"properties": [], "anyOf": "x", "required": "a"}, [{}], []),
    ({}, [{}], []),
]


def test_a_tools_schema_is_sent_in_a_form_that_is_taken_and_allows_what_it_did(server, api):
    sent = sent_schemas(server, api, *(schema for schema, _, _ in AWKWARD))
    for schema, (_, allowed, others) in zip(sent, AWKWARD, strict=True):
        valid = jsonschema.Draft202012Validator(schema).is_valid
        assert [each for each in allowed + others if valid(each)] == allowed, schema
    assert '{"required": ["b"]}' in sent[3]["description"]
    assert "(?!-)" in sent[10]["properties"]["pattern"]["description"]


@pytest.mark.parametrize("thinking", ["", "Hm"])
def test_anthropic_gets_aliases_for_odd_names_and_the_tool_gets_its_own(server, thinking):
    names = ["$top", "top", "ids[]", "größe", "名前", "x" * 65]
    tool = ToolSpec("find", "", holding("$top", **{name: {} for name in names}))

    def arguments(keys):
        inner = json.dumps({"$top": 1, keys[0]: '"{'})  # which are values, and keep their names
        values = ["1.000000000000000001", inner, json.dumps(keys[:1]), "1", "2", "3"]
        return (
            "{"
            + ", ".join(f"{json.dumps(k, ensure_ascii=False)}: {v}" for k, v in zip(keys, values, strict=True))
            + "}"
        )

    def calls_it(body):
        return Reply(
            calls=[("find", arguments(list(body["tools"][0]["input_schema"]["properties"])))], thinking=thinking
        )

    server.script, model = [calls_it, "Found."], server.model("anthropic")
    message = ask(model, tools=[tool]).message
    schema = server.bodies[0]["tools"][0]["input_schema"]
    aliases = list(schema["properties"])
    assert (aliases[1], schema["required"]) == ("top", aliases[:1])
    assert "$top" in schema["properties"][aliases[0]]["description"]
    written, given = json.loads(arguments(aliases)), json.loads(message.tool_calls[0].arguments)
    assert given == dict(zip(names, written.values(), strict=True))
    assert "1.000000000000000001" in message.tool_calls[0].arguments
    ask(model, user(), message, *results(message), tools=[tool])
    assert server.bodies[1]["messages"][1]["content"][-1]["input"] == written
    assert list(sent_schemas(server, "openai", tool.parameters)[0]["properties"]) == names
