"""The tutorial, command by command, and the four examples that a newcomer starts from."""

import ast
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from perdure import Runtime
from tests.harness.cli.conftest import cli  # noqa: F401
from tests.provider_server import ProviderServer, Reply

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"

PRINTED = {
    "refund": ["policy': True", "refunded 1200 cents on A1", "cost_usd=0.0001"],
    "support_bot": [
        "Allow issue_refund(order='A1', cents=9000)?",
        "Hello Ada. You began with: Please refund order A1",  # the name is from another thread
        "Hello there. You began with: Who am I?",
    ],
    "supervisor": ['rent: ["Rent is lowest in Leeds."]\nrivals: ', "footfall: ", "Open in Leeds."],
    "plan_execute": ["The train is full.\nBooked the coach.\nBooked the hotel.\nYou have a coach and a hotel."],
}
REPLIES = {
    "refund": ['{"order": "A7", "cents": 5}', "From the server"],
    "support_bot": [Reply(calls=[("remember", {"topic": "tea", "fact": "green"})]), *["From the server"] * 4],
    "supervisor": ['{"value": ["rent"]}', "Low", '{"value": []}', "From the server"],
    "plan_execute": ['{"steps": ["Book a coach"]}', "Done", '{"steps": [], "answer": "From the server"}'],
}


@pytest.fixture
def main(tmp_path, monkeypatch, capsys):
    """Runs an example as a program, in an empty folder, and says yes to it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODEL", raising=False)
    monkeypatch.setattr("builtins.input", lambda prompt: print(prompt) or "y")

    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", PRINTED)
def test_an_example_runs_offline(main, name):
    printed = main(name)
    assert [text for text in PRINTED[name] if text not in printed] == [], printed


@pytest.mark.parametrize("name", REPLIES)
def test_an_example_uses_the_model_that_it_is_given(main, name, monkeypatch):
    with ProviderServer(*REPLIES[name]) as server:
        for variable, value in {**server.environment, "MODEL": "openai-chat:local"}.items():
            monkeypatch.setenv(variable, value)
        assert "From the server" in main(name) and server.script == []


def test_the_refund_desk_finds_an_earlier_ticket_in_its_inbox(main):
    with Runtime(".perdure/refunds") as rt:
        rt.run(runpy.run_path(str(EXAMPLES / "refund.py"))["refund"], {"complaint": "Send a gift card."})
    printed = main("refund")
    assert printed.count("refunded 1200") == 2 and "'fraud': False" in printed


def test_the_refund_desk_is_as_short_as_the_index_says():
    source = (EXAMPLES / "refund.py").read_text()
    lines = list(filter(str.strip, source.splitlines()[ast.parse(source).body[0].end_lineno :]))
    assert len(lines) < 30 and f"`refund.py` is {len(lines)} lines" in (EXAMPLES / "README.md").read_text()


def test_the_checkout_undoes_what_failed_or_was_cancelled(main):
    printed = main("checkout")
    assert "A1 completed, undone: []" in printed and "shipped A1 to Leeds" in printed
    for order, status in (("B2", "failed"), ("C3", "cancelled")):
        assert f"{order} {status}, undone: ['charge', 'reserve']" in printed
        assert f"refunded the payment for {order}\n  released the goods of {order}" in printed


def test_the_index_lists_every_example():
    index = (EXAMPLES / "README.md").read_text()
    assert [path.name for path in EXAMPLES.glob("*.py") if f"({path.name})" not in index] == []


@pytest.mark.sqlite_only
def test_the_tutorial_prints_what_it_shows(cli, monkeypatch):  # noqa: F811
    def execute(program, *words):
        if program == "export":
            monkeypatch.setenv(*words[0].split("="))
            return ""
        if program == "cat":
            return Path(*words).read_text()
        if program == "perdure":
            return cli(*words).out
        if program == "python":
            return subprocess.check_output([sys.executable, *words], text=True)
        assert program == "CRASH=1"
        assert subprocess.run([sys.executable, "-m", *words], env=os.environ | {"CRASH": "1"}).returncode == -9
        return ""

    page, question = (ROOT / "docs" / "tutorial.md").read_text(), "ID"
    for kind, block in re.findall(r"^```(python|console)\n(.*?)^```", page, re.S | re.M):
        if kind == "python":
            with open("shop.py", "a") as file:
                file.write(block)
            continue
        for command, *shown in map(str.splitlines, re.split(r"^\$ ", block, flags=re.M)[1:]):
            printed = execute(*shlex.split(command.replace(" ID ", f" {question} ")))
            if asked := re.search(r"perdure answer (\w+)", printed):
                question, printed = asked[1], printed.replace(asked[1], "ID")
            assert [line for line in printed.splitlines() if line in shown] == shown, (command, printed)
    assert json.loads(execute("perdure", "show", "ticket-1", "--json"))["status"] == "completed"
