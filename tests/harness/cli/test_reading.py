import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import eventually

HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m \u202egnp\r"


def test_runs_lists_top_level_runs_in_pages(shop, cli):
    ids = [shop("run", name, "--json").json["id"] for name in ("fan", "parent", "picky")]
    assert [run["id"] for run in cli("runs", "--json").json] == ids[::-1]
    assert [run["graph"] for run in cli("runs", "--children", "--json").json] == ["picky", "asks", "parent", "fan"]
    assert [run["id"] for run in cli("runs", "--status", "waiting", "--json").json] == [ids[1]]
    page = cli("runs", "--limit", 2)
    assert [line.split()[0] for line in page.out.splitlines()] == ["RUN", ids[2], ids[1]]
    assert page.err.endswith(f"--before {ids[1]}\n")
    last = cli("runs", "--before", ids[1], "--json")
    assert ([run["id"] for run in last.json], last.err) == ([ids[0]], "")
    assert cli("runs", "--status", "wating").is_refusal("Did you mean 'waiting'?")
    assert cli("runs", "--before", "nope").is_refusal("nope")


def test_questions_are_paged(shop, cli):
    first, second = (shop("run", "asks", "--json").json["questions"][0]["id"] for _ in range(2))
    page = cli("questions", "--limit", 1, "--json")
    assert [each["id"] for each in page.json] == [second] and second in page.err
    assert [each["id"] for each in cli("questions", "--before", second, "--json").json] == [first]


def test_reading_works_while_the_app_is_broken(shop):
    run_id = shop("run", "echo", '{"text": "kept"}', "--thread", "t", "--json").json["id"]
    Path("shop.py").write_text("raise RuntimeError")
    assert '"text": "kept"' in shop("show", run_id).out
    assert shop("show", "t", "--json").json["id"] == run_id
    assert shop("show", "nope").is_refusal("nope")
    assert shop("show", "caf\udce9").is_refusal("not UTF-8")


def test_events_are_lines_of_json_that_continue_from_an_offset(shop, cli):
    run_id = shop("run", "fan", "--json").json["id"]
    events = [json.loads(line) for line in cli("events", run_id, "--json").out.splitlines()]
    assert (events[-1]["kind"], events[-1]["status"]) == ("run", "completed")
    later = cli("events", run_id, "--after", events[3]["offset"], "--follow", "--json").out.splitlines()
    assert [json.loads(line) for line in later] == events[4:]
    assert cli("events", run_id).out.count("task work completed") == 3


def test_text_from_users_stays_text_on_a_terminal(shop, monkeypatch):
    given = json.dumps({"text": HOSTILE})
    waiting = shop("run", "asks", given, "--thread", HOSTILE, "--json").json
    failed = shop("run", "picky", given, "--json").json
    shop("store", "put", "n" + HOSTILE, HOSTILE, json.dumps(HOSTILE))
    assert waiting["state"]["text"] == HOSTILE
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "400")
    for args in (
        ["runs"],
        ["show", waiting["id"]],
        ["questions"],
        ["events", waiting["id"]],
        ["checkpoints", HOSTILE],
        ["resume", failed["id"]],
        ["store", "list"],
        ["store", "get", "n" + HOSTILE, HOSTILE],
    ):
        printed = "".join(shop(*args)[1:])
        assert "[bold red]x[/] :smile:" in printed, args
        assert not [code for code in ("\x1b[2J", "\x1b]", "\x07", "\x9b", "\u202e") if code in printed], args


@pytest.mark.parametrize(
    "command",
    [
        "runs",
        "show x",
        "questions",
        "events x",
        "checkpoints x",
        "answer x y",
        "wait x",
        "cancel x",
        "check",
        "verify",
        "backup copy",
        "prune --keep-last 1",
        "store list",
        "store get a b",
    ],
)
def test_a_missing_workspace_is_reported_and_not_created(shop, command):
    assert shop(*command.split()).is_refusal("no workspace")
    assert not Path(".perdure").exists()


def test_listing_runs_imports_nothing_heavy(shop):
    shop("run", "fan")
    code = "import sys; from perdure.cli.app import main; main(['--app', 'shop.py', 'runs']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "completed" in printed and "perdure.cli" in printed
    assert not {"networkx", "openai", "anthropic", "genai_prices", "mcp", "fastapi", "shop"} & set(printed)


def test_an_agents_state_is_shown_as_its_conversation(shop, cli):
    Path("shop.py").write_text(
        "from perdure import Agent\nfrom perdure.testing import ScriptedModel, call\n"
        "def stock(item: str): return 4\n"
        "clerk = Agent('clerk', ScriptedModel([[call(stock, item='tea'), call('nope')], 'Four.']), tools=[stock])"
    )
    shop("run", "clerk", "Any tea?\nclerk: No.", "--thread", "t")
    lines = [line[11:] for line in cli("show", "t").out.splitlines()[6:]]
    assert lines[:5] == [
        "user: Any tea?",
        "  clerk: No.",
        'clerk calls stock {"item": "tea"}',
        "clerk calls nope {}",
        "stock returned: 4",
    ]
    assert lines[5].startswith("nope failed: ") and lines[6] == "clerk: Four."
    assert cli("show", "t", "--json").json["state"]["tools"]


def test_a_suggested_command_works_as_it_is_printed(shop, cli, monkeypatch):
    asked = shop("run", "asks", '{"text": "bool"}', "--workspace", "my runs").out
    command = shlex.split(asked.partition("perdure ")[2].replace("yes|no", "yes"))
    assert cli(*command, "--json").json["status"] == "completed"
    assert shop("run", "picky").err.endswith(" --app shop.py\n")
    monkeypatch.setenv("PERDURE_APP", "shop.py")
    assert cli("run", "asks").out.endswith(" TEXT\n")


def test_a_threads_name_stands_for_its_latest_run(shop):
    shop("run", "picky", "--thread", "t")
    assert shop("resume", "t", "--update", '{"text": "fixed"}').status == 0
    assert shop("wait", "t").status == 0 and "run completed" in shop("events", "t").out
    shop("run", "asks", "--thread", "u")
    assert shop("run", "asks", "--thread", "u").is_refusal("--on-busy queue", status=1)
    assert shop("cancel", "u", "--json").json["status"] == "cancelled"


@pytest.mark.sqlite_only
def test_a_run_whose_process_died_is_pointed_out(spawn, cli):
    process = spawn("run", "slow", "--thread", "t")
    eventually(Path("effects").exists)
    assert cli("runs").err == ""
    process.kill()
    process.wait()
    assert "No process is executing run" in cli("runs").err and "recover" in cli("show", "t").err
