"""What is typed, piped in or saved in a file reaches the app as it was meant, or is refused with the cause."""

import codecs
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel, TypeAdapter

from perdure import InvalidInput
from perdure.cli.values.arguments import read_argument, read_for_agent, read_for_schema, read_json_or_text

TILL = """
from decimal import Decimal
from typing import TypedDict
from pydantic import BaseModel, ConfigDict
from perdure import START, Graph, workflow

class Drawer: ...

class Line(BaseModel):
    price: Decimal
    weight: float

class Sale(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    drawer: Drawer | None = None
    lines: list[Line] = []
    said: str = ""

def ring(state, ctx):
    answered = ctx.ask("And?", list[Line])
    return {"said": repr([*state.lines, *answered])}

till = Graph("till", Sale)
till.add_node("ring", ring)
till.add_edge(START, "ring")

@workflow
def pay(amount: Decimal) -> str:
    return repr(amount)
"""
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return f"@{tmp_path / name}"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "file").write_bytes(f"{end} ржаной{end}호밀 🙂{end} {end}".encode(encoding))
    assert read_argument(f"@{tmp_path / 'file'}") == " ржаной\n호밀 🙂"


def test_input_comes_from_a_file_or_stdin(shop):
    Path("input.json").write_bytes(data := '\ufeff{\r\n  "text": "é"\r\n}\r\n\r\n'.encode())
    assert shop("run", "echo", "@input.json", "--json").json["state"]["text"] == "é"
    assert shop("run", "echo", "-", "--json", stdin=data).json["state"]["text"] == "é"
    assert shop("run", "echo", "input.json").is_refusal("write @input.json")
    assert shop("run", "echo", "a\0" * 5000).is_refusal("not valid JSON")


def test_the_project_file_is_read_as_other_files_are(cli):
    text = '[tool.perdure]\r\nworkspace = "données"\r\n'
    Path("pyproject.toml").write_bytes(codecs.BOM_UTF16_LE + text.encode("utf-16-le"))
    assert cli("runs").is_refusal("données")
    Path("pyproject.toml").write_bytes(text.encode("latin-1"))
    assert cli("runs").is_refusal("pyproject.toml is not UTF-8")


def test_every_command_keeps_a_decimals_digits(cli):
    def till(*args):
        return cli("--app", "till.py", *args, "--json").json

    def lines(price):
        return f'[{{"price": {price}, "weight": 0.50}}]'

    def said(*prices):
        return "[" + ", ".join(f"Line(price=Decimal('{price}'), weight=0.5)" for price in prices) + "]"

    Path("till.py").write_text(TILL)
    fine = "1.000000000000000001"
    run = till("run", "till", f'{{"lines": {lines("19.90")}}}', "--thread", "t")
    assert till("answer", run["questions"][0]["id"], lines(fine))["state"]["said"] == said("19.90", fine)

    run = till("fork", till("checkpoints", "t")[0]["id"], "--update", f'{{"lines": {lines("2.50")}}}')
    assert run["state"]["lines"][0]["price"] == "2.50"
    assert (
        till("resume", run["id"], "--update", f'{{"lines": {lines("3.10")}}}')["state"]["lines"][0]["price"] == "3.10"
    )
    assert till("wait", till("submit", "pay", '{"amount": 4.00}')["id"])["output"] == "Decimal('4.00')"


class Node(BaseModel):
    pair: tuple[float, Decimal] | None = None
    by_name: dict[str, "Node"] = {}


@pytest.mark.parametrize(
    ("annotation", "typed", "meant"),
    [
        (Any, "[19.90, 0.10000000000000001, 1E3]", [19.9, 0.1, 1000.0]),
        (Any, "[12345678901234567.89, 1e999]", [Decimal("12345678901234567.89"), Decimal("1e999")]),
        (float, "3.14159265358979323846", 3.141592653589793),
        (Node, '{"by_name": {"a": {"pair": [1.10, 1.10]}}}', {"by_name": {"a": {"pair": [1.1, Decimal("1.10")]}}}),
    ],
)
def test_a_fraction_is_a_float_unless_a_decimal_is_wanted_or_needed(annotation, typed, meant):
    assert repr(read_for_schema(typed, "It", TypeAdapter(annotation).json_schema())) == repr(meant)


def test_a_json_file_is_read_as_json(saved):
    text = {"type": "string"}
    assert read_for_schema(saved("a.json", '"two\\nlines"'), "It", text) == "two\nlines"
    assert read_for_schema(saved("a.txt", '"quoted"'), "It", text) == '"quoted"'
    assert read_for_agent(saved("a.JSON", '"hi"')) == "hi"
    assert read_for_agent(saved("a.jsonl", '{"role": "user", "content": "hi"}\n\n' * 2)) == HI * 2
    line = '{"messages": [["user", "hi"]]}\n'
    assert read_for_agent(saved("a.ndjson", line)) == {"messages": [["user", "hi"]]}
    assert read_for_agent(saved("a.json", '[["system", "Cap 5"], ["user", "hi"]]')) == [
        ["system", "Cap 5"],
        ["user", "hi"],
    ]
    with pytest.raises(InvalidInput, match="a run takes one"):
        read_for_agent(saved("a.jsonl", line * 2))


@pytest.mark.parametrize(
    "read", [read_for_agent, lambda file: read_json_or_text(file, "It"), lambda file: read_for_schema(file, "It", {})]
)
@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", "", "a.json.*Expecting value"),
        ("a.json", '// a note\n{"a": 1}', "line 1 column 1"),
        ("a.json", '{"a": 1, "a": 2}', "'a' more than once"),
        ("a.jsonl", '{"a": 1}\n{"a": }', "on line 2"),
        ("a.txt", '{"messages": [{"role": "user", "content": "hi"},]}', "not valid JSON"),
        ("a.txt", "[{'role': 'user', 'content': 'hi'}]", "double quotes"),
    ],
)
def test_a_slip_in_json_is_never_taken_for_text(saved, read, name, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(saved(name, text))


def test_a_slip_in_an_answer_that_may_also_be_text_is_refused():
    with pytest.raises(InvalidInput, match="not valid JSON"):
        read_for_schema('{"a": 1,}', "It", TypeAdapter(dict | str).json_schema())


@pytest.mark.parametrize("typed", ["42", '{"order": 1}', "[urgent] call me", '[{"role": "admin"}]', "{a} or {b}?"])
def test_an_agent_takes_other_things_as_text(typed):
    assert read_for_agent(typed) == typed


def test_an_agent_takes_text_or_messages(shop):
    for typed, heard in [
        ("@@ada hi", "@ada hi"),
        ('{"messages": [{"role": "user", "content": "hi"}]}', "hi"),
        ('[{"type": "human", "data": {"content": "hi"}}]', "hi"),
    ]:
        assert shop("run", "parrot", typed).out.endswith(f"output     You said: {heard}\n")
    assert shop("run", "parrot", '{"mesages": [{"role": "user", "content": "hi"}]}').is_refusal("mean 'messages'")
