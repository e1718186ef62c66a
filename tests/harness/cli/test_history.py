import shutil
from pathlib import Path

import pytest

import perdure_session as session
from perdure import Agent, Runtime
from perdure.testing import ScriptedModel, call
from tests.harness.runtime.recorder.history_support import clerk

SAMPLES = Path(__file__).parents[2] / "session" / "samples"
CHAT = "3f9c1a7be2d04c58"


@pytest.fixture
def ran(cli):
    """A run of an agent that delegates twice."""
    script = [[call("clerk", task="Find A1"), call("clerk", task="Find B2")], "Both found."]
    with Runtime(".perdure") as rt:
        return rt.run(Agent("boss", ScriptedModel(script, price=1000), tools=[clerk()]), "Audit the pantry")


def test_import_reports_progress_and_adds_nothing_twice(cli):
    first = cli("import", SAMPLES / "tinyagents")
    assert (first.status, first.out) == (0, "Read 2 sessions, and added 2 sessions, 15 messages and 2 tool calls.\n")
    assert "Read 2 of 2 files." in first.err and "1775124000_gardener.jsonl, line 7: the line is cut short" in first.err
    again = cli("import", SAMPLES / "tinyagents", "--json").json
    assert (len(again["session_ids"]), again["sessions"], again["messages"], len(again["skipped"])) == (2, 0, 0, 2)


def test_import_draws_a_bar_on_a_terminal(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "Importing" in cli("import", SAMPLES / "tars").err


def test_import_goes_on_past_a_damaged_file_and_then_fails(cli, tmp_path):
    store = shutil.copytree(SAMPLES / "tars", tmp_path / "tars")
    path = store / "sessions" / f"{CHAT}.jsonl"
    path.write_bytes(b"{broken\n" + path.read_bytes())
    result = cli("import", store)
    assert result.status == 1 and f"refused: {path}, line 1" in result.err and "added 1 session," in result.out


def test_import_of_nothing_makes_no_workspace(cli, tmp_path):
    assert cli("import", "absent").is_refusal("nothing at absent")
    assert not (tmp_path / ".perdure").exists()
    assert cli("search", "rye").is_refusal("no workspace")


def test_search_finds_runs_and_imports(cli, ran):
    cli("import", SAMPLES / "tars")
    found = cli("search", "rye", "storeroom")
    assert found.out.startswith(f"{CHAT}  main  completed") and "How much rye flour is left" in found.out
    assert [each["id"] for each in cli("search", "pantry", "--json").json["sessions"]] == [ran.id]
    assert cli("search", "marmalade", "--tool", "look", "--agent", "clerk", "--json").json["total"] == 2
    assert "add --offset 1" in cli("search", "marmalade", "--limit", 1).err
    assert cli("search", 'C++ "AND') == (0, "", "No sessions match.\n")
    assert cli("search", "rye", "--status", "done").is_refusal("status")


def test_what_was_said_stays_text_in_a_history_with_no_runs(cli):
    session.record_session_start(".perdure", "s1", "a", "A\x1b[2J\nB", "s1")
    session.record_session_start(".perdure", "s2", "a", "[red]C\x07", "s2", parent_session_id="s1")
    session.record_message(".perdure", "s1", "user", "[bold]plum\x1b]0;title\x07\njam")
    for result in (cli("search", "plum"), cli("show", "s1"), cli("export", "s1")):
        assert result.status == 0 and "\\x1b" in result.out and not {"\x1b", "\x07"} & set(result.out)
    assert "[bold]plum" in cli("search", "plum").out


def test_show_has_the_lineage_and_its_cost(cli, ran):
    lineage = cli("show", ran.id, "--json").json["lineage"]
    assert [(node["depth"], node["agent_definition_id"]) for node in lineage] == [(0, "boss"), *[(1, "clerk")] * 2]
    assert lineage[0]["total"]["cost_usd"] == pytest.approx(ran.usage.cost_usd)
    top, first, second = cli("show", ran.id).out.splitlines()[-3:]
    assert f"{ran.id}  boss  completed  {ran.usage.tokens} tokens, ${ran.usage.cost_usd:.4f} (itself" in top
    assert f"├─ {lineage[1]['id']}  clerk" in first and f"└─ {lineage[2]['id']}  clerk" in second


def test_show_takes_an_imported_session(cli):
    cli("import", SAMPLES / "tinyagents")
    shown = cli("show", "1775124000_gardener")
    assert shown.status == 0 and "180 tokens, $0.2500" in shown.out
    assert cli("show", "1775124000_gardener", "--json").json["lineage"][0]["total"]["cost_usd"] == 0.25
    assert cli("show", "absent").is_refusal("absent")


@pytest.mark.parametrize("format", ["tars", "tinyagents"])
def test_an_exported_thread_imports_elsewhere(cli, format):
    with Runtime(".perdure") as rt:
        said = [rt.run(clerk(), text, thread="chat") for text in ("one", "two")][-1].state.messages
    assert Path(cli("export", "chat", "out", "--format", format, "--json").json["path"]).is_file()
    (session_id,) = cli("--workspace", "other", "import", "out", "--json").json["session_ids"]
    assert [each.content for each in session.load_conversation("other", session_id)] == [each.content for each in said]


def test_export_as_markdown(cli, ran, tmp_path):
    printed = cli("export", ran.id).out
    assert printed.startswith("# boss") and "Audit the pantry" in printed
    assert cli("export", ran.id, "-") == (0, printed, "") and not (tmp_path / "-").exists()
    assert cli("export", ran.id, "boss.md").out == "Wrote boss.md.\n"
    assert (tmp_path / "boss.md").read_text() == printed == cli("export", ran.id, "--json").json["markdown"]
    assert cli("export", ran.id, "boss.md").status != 0
    assert cli("export", ran.id, "--format", "tars").is_refusal("folder")
    assert cli("export", "absent").is_refusal("no session 'absent'")


def test_damaged_history_is_reported_and_rebuilt(cli, ran):
    session.db_path(".perdure").write_bytes(b"not a database" * 500)
    shown = cli("show", ran.id)
    assert shown.status == 0 and "Both found." in shown.out and "lineage is left out" in shown.err
    assert "rebuild-history" in cli("verify").out and "rebuild-history" in cli("search", "pantry").err
    assert cli("rebuild-history", "--json").json == {"runs": 3}
    assert cli("verify").status == 0 and ran.id in cli("search", "pantry").out


def test_export_of_a_graph_says_that_its_children_have_the_messages(shop):
    run_id = shop("run", "parent", "--json").json["id"]
    assert f"`perdure show {run_id}` lists its children" in shop("export", run_id).err


def test_import_of_another_format_names_those_that_it_takes(cli):
    Path("chat.json").write_text('[{"role": "user", "content": "Hi"}]')
    assert cli("import", "chat.json").is_refusal("line 1", "TARS and tinyagents", status=1)
