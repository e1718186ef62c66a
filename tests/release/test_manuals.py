"""The programs of each released manual run against today's code.

One that today's manual still has, to the letter, is left to today's tests. PERDURE_WHOLE_MANUAL=1 runs those too.
"""

import json
import os
import re
import runpy
import secrets
import shutil
import subprocess
from itertools import product, starmap
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple
from unittest import mock

import pytest

from perdure import AsyncRuntime
from perdure.server import create_app
from tests import test_first_programs
from tests.harness.cli import test_manual as command_line
from tests.harness.cli.conftest import cli  # noqa: F401
from tests.harness.server.support import TOKEN, Served
from tests.support import eventually
from tests.test_docs import ROOT, run_script, script
from tests.test_release_notes import make_repo, server  # noqa: F401

from .keep_manual import MANUALS, code_of


class Upgrade(NamedTuple):
    entry: str  # the first words of the entry in CHANGELOG.md that asks for this step
    old: str
    new: str


# The steps that a user of the release has to take. The kept files themselves are never edited.
UPGRADES = {
    "0.1.0/docs/http-api.md": [
        Upgrade("`perdure serve` always has a token", "\ncurl ", '\ncurl -H "Authorization: Bearer $PERDURE_TOKEN" '),
    ],
}
# Files that are no longer run, named as above, each with the first words of the entry that withdrew what it shows.
WITHDRAWN = {"0.1.0/docs/backends.md": "`perdure.backends` is gone"}

# The examples assert nothing themselves.
PRINTED = {
    "agent_as_tool": "1200 cents refunded on A1.",
    "handoff": "triage: We open at nine.",
    "message_to_agent": "assistant: Take the 14:40.",
    "middleware": "Unsubscribe [hidden] please (0 tokens)",
    "parallel_agents": "To look into: the lid was broken; a broken spout",
    "plan_execute": "You have a coach and a hotel.",
    "refund": "refunded 1200 cents on A1",
    "supervisor": "Open in Leeds.",
    "support_bot": "Hello Ada. You began with: Please refund order A1",
    "team": "[done] Write the post: done from 2 inputs",
}


def upgraded(name):
    text = (MANUALS / name).read_text()
    for step in UPGRADES.get(name, ()):
        assert step.old in text, f"{name} does not have {step.old!r}"
        text = text.replace(step.old, step.new)
    return text


def kept(*patterns):
    names = (path.relative_to(MANUALS).as_posix() for pattern in patterns for path in MANUALS.glob(f"*/{pattern}"))
    return sorted(set(names) - WITHDRAWN.keys())


def cases(check, *patterns, program=str):
    """One for each program that is neither today's nor an earlier release's."""
    seen = {""}
    for name in kept(*patterns):
        today = ROOT / name.partition("/")[2]
        if today.exists() and not os.environ.get("PERDURE_WHOLE_MANUAL"):
            seen.add(program(today.read_text()))
        if (text := program(upgraded(name))) not in seen:
            seen.add(text)
            yield pytest.param(check, name, id=f"{check.__name__}-{name}")


def run_main(source, *arguments):
    Path("example.py").write_text(source)
    with mock.patch("sys.argv", ["example.py", *arguments]), mock.patch("builtins.input", return_value="y"):
        return runpy.run_path("example.py", run_name="__main__")


def page(name, fixture):
    run_script(script(upgraded(name)), Path.cwd())


def tutorial(name, fixture):
    Path("docs").mkdir()
    Path("docs/tutorial.md").write_text(upgraded(name))
    with mock.patch.object(test_first_programs, "ROOT", Path.cwd()):
        test_first_programs.test_the_tutorial_prints_what_it_shows(fixture("cli"), fixture("monkeypatch"))


def example(name, fixture):
    printed = fixture("capsys")
    run_main(upgraded(name))
    assert PRINTED[Path(name).stem] in printed.readouterr().out


def celery_orders(name, fixture):
    pytest.importorskip("celery")
    fixture("monkeypatch").setenv("PERDURE_DATABASE", fixture("postgres").url(schema=f"t{secrets.token_hex(6)}"))
    tasks = run_main(upgraded(name))
    with tasks["runtime"]():
        assert [tasks["place"]("A1"), tasks["place"]("A1")] == ["waiting"] * 2
        assert tasks["approve"]("A1", True) == "completed"
    assert Path("orders.log").read_text() == "charged A1\nshipped A1\n"


def release_notes(name, fixture):
    printed, command, _ = fixture("capsys"), fixture("cli"), fixture("server")
    make_repo("repo", ["one"])
    with pytest.raises(SystemExit, match="3"):
        run_main(upgraded(name), "repo")
    assert command("--app", "example.py", "answer", printed.readouterr().out.split()[-2], "yes").status == 0
    assert "- Adds one." in Path("RELEASE_NOTES.md").read_text()


@pytest.mark.parametrize(
    ("check", "name"),
    [
        *cases(page, "README.md", "docs/*.md", program=script),
        *cases(tutorial, "docs/tutorial.md", program=code_of),
        *cases(example, *(f"examples/{name}.py" for name in PRINTED)),
        *cases(celery_orders, "examples/celery_orders.py"),
        *cases(release_notes, "examples/release_notes.py"),
    ],
)
def test_a_released_program_runs(check, name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODEL", raising=False)
    check(name, request.getfixturevalue)


@pytest.mark.parametrize("name", kept("examples/search_by_meaning.py"))
def test_the_released_search_example_runs(name, capsys):
    """Counts of letters stand in for its model, which it would download."""
    source = re.sub(r"(?m)^(import|from) (onnxruntime|huggingface_hub|tokenizers)\b.*", "", upgraded(name))
    exec(source, program := {"__name__": __name__})
    program["MiniLM"] = lambda: lambda texts: [[text.count(letter) for letter in ascii_lowercase] for text in texts]
    program["main"](["Has a labrador called Biscuit."])
    assert "1.00  Has a labrador called Biscuit." in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
@pytest.mark.parametrize("name", kept("docs/http-api.md"))
def test_the_released_requests_approve_a_refund(name, tmp_path):
    (tmp_path / "shop.py").write_text(script(upgraded(name.replace("http-api", "tutorial"))))
    submit, questions, answer = re.findall(r"(?m)^curl .*", upgraded(name))
    with Served(tmp_path, "--app", "shop.py", env={"PERDURE_TOKEN": TOKEN}) as served:

        def send(line):
            before, after = line.split("localhost:8000")
            environment = served.env | {"no_proxy": "*"}
            command = f"{before}127.0.0.1:{served.port}{after} --silent"
            return json.loads(subprocess.check_output(command, shell=True, env=environment))

        assert send(submit)["status"] == "waiting"
        [question] = send(questions)["items"]
        assert send(answer.replace("/ID/", f"/{question['id']}/"))["graph"] == "refund"
        eventually(lambda: send(submit)["output"] == "paid 1200")  # its key finds the same run


@pytest.mark.parametrize("name", kept("docs/cli.md"))
def test_the_released_commands_take_the_released_arguments_and_flags(name):
    def flags(text):
        return set(re.findall(r"--[a-z][a-z-]*", text))

    settings, _, commands = upgraded(name).partition("## Running")
    global_flags = flags(" ".join(re.findall(r"(?m)^\| `--.*?\|", settings))) - {"--help"}
    assert global_flags and global_flags <= command_line.flags(command_line.ROOT)

    limits = re.search(r"`\[limits\]` stands for (.*)", commands)[1]
    rows = re.findall(r"(?m)^\| `([a-z][a-z -]*[a-z])(.*?)` \|", commands)
    assert len(rows) > 20
    for words, usage in rows:
        command = command_line.COMMANDS[words]
        shown = flags(usage.replace("[limits]", limits))
        if words not in ("demo", "serve", "worker"):  # the page forgot `serve`, which never had this flag
            shown.add("--json")
        assert shown <= command_line.flags(command), words
        values = re.sub(r"\[(--|limits).*?\]", "", usage).split()
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        assert len(arguments) >= len(values), words
        assert sum(each.required for each in arguments) <= sum("[" not in value for value in values), words


@pytest.mark.parametrize("name", kept("docs/http-api.md"))
def test_the_released_routes_take_the_released_parameters_and_fields(name, workspace):
    def without_names(path):
        return re.sub(r"{\w+}", "{}", path)

    spec = create_app(AsyncRuntime(workspace)).openapi()
    operations = {without_names(path): methods for path, methods in spec["paths"].items()}

    def accepted(method, path):
        operation = operations[without_names(path)][method.lower()]
        names = {parameter["name"] for parameter in operation.get("parameters", ())}
        bodies = re.findall(r"#/components/schemas/([\w-]+)", json.dumps(operation.get("requestBody")))
        return names.union(*(spec["components"]["schemas"][body]["properties"] for body in bodies))

    rows = re.findall(r"(?m)^\| (`[A-Z]+[ `].*?/api/.*?)\|(.*?)\|", upgraded(name))
    assert len(rows) > 15
    for route, takes in rows:
        pairs = product(re.findall(r"[A-Z]+", route), re.findall(r"/api/[^`]+", route))
        assert set(re.findall(r"`\??(\w+)`", takes)) <= set().union(*starmap(accepted, pairs)), route


def test_no_kept_example_is_passed_over():
    others = {"celery_orders", "release_notes", "search_by_meaning"}
    assert {Path(name).stem for name in kept("examples/*.py")} <= PRINTED.keys() | others


def test_each_upgrade_step_and_withdrawal_is_in_the_changelog():
    entries = [*((name, step.entry) for name, steps in UPGRADES.items() for step in steps), *WITHDRAWN.items()]
    changelog = " ".join((ROOT / "CHANGELOG.md").read_text().split())
    assert [(name, entry) for name, entry in entries if entry not in changelog or not (MANUALS / name).exists()] == []
