"""What a failed, cancelled or restored run leaves for a person, on the command line, in the API and on the pages."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from perdure import Limits, Runtime
from perdure.cli.app import main
from tests.forked import Forked
from tests.harness.server.support import ROOT, once, serving, start
from tests.support import chain, eventually, failure


def lose_the_reply():
    raise TimeoutError("no reply")


def doubt(state, ctx):
    ctx.step("pay", lose_the_reply)


def break_after_paying(state, ctx):
    ctx.step("pay", str, "paid")
    raise ValueError("<b>broken</b>")


def pay_slowly(state, ctx):
    def pay():
        Path(f"{state.value}-began").touch()
        while not os.path.exists(state.value):
            time.sleep(0.01)
        return "receipt 7"

    ctx.step("pay", pay)


def pay_when_told(state, ctx):
    ctx.wait_for("go")
    return {"value": ctx.step("pay", str, "paid")}


def need_a_value(state):
    return {"total": state.value + 1}


def call_the_child(state, ctx):
    return {"total": ctx.run(child, {}).state.total}


def die(state):
    os.kill(os.getpid(), signal.SIGKILL)


doubtful, broken, slow, told, child, parent, deadly = graphs = [
    chain(node, name=node.__name__)
    for node in (doubt, break_after_paying, pay_slowly, pay_when_told, need_a_value, call_the_child, die)
]


@pytest.fixture
def perdure(workspace, capsys):
    def run(*arguments):
        status = main(["--workspace", str(workspace), "--app", __name__, *arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.mark.parametrize(
    ("graph", "holds", "why"),
    [(doubtful, "unknown_outcome", "a step is in doubt"), (broken, "effects", "it has taken effects")],
)
def test_every_list_says_what_is_held_and_why(workspace, perdure, graph, holds, why):
    status, said = perdure("run", graph.name, "--thread", "t")
    assert status == 1 and f"holds: its thread, since {why}" in said
    perdure("submit", graph.name, "--thread", "t")
    queued, failed = listed = perdure("runs", "--json")[1]
    assert [(run["holds"], run["held_by"]) for run in listed] == [(None, failed["id"]), (holds, None)]
    table = perdure("runs")[1]
    assert f"held by the failed run {failed['id']}" in table and f"holds its thread, since {why}" in table
    assert f"perdure resume|cancel {failed['id']}" in perdure("wait", queued["id"])[1]
    with serving(workspace) as http:
        assert http.get("/api/runs").json()["items"] == listed
        assert f"since {why}" in http.get("/").text and ">Held<" in http.get("/").text
        assert f"since {why}" in http.get(f"/runs/{failed['id']}").text
        page = http.get(f"/runs/{queued['id']}")
        assert f'/runs/{failed["id"]}">a failed run' in page.text
        steps = [step["step"] for step in perdure("cancel", failed["id"], "--json")[1]["unknown_outcomes"]]
        assert steps == (["pay"] if graph is doubtful else [])
        again = http.get(f"/runs/{queued['id']}", headers={"if-none-match": page.headers["etag"]})
        assert again.status_code == 200 and "a failed run" not in again.text


def test_a_traceback_is_logged_by_the_worker_and_shown_everywhere(workspace, perdure):
    line, run_id = "in break_after_paying\n", perdure("submit", broken.name, "--json")[1]["id"]
    assert line in perdure("worker", "--until-idle")[1] and line in perdure("show", run_id)[1]
    assert [line in perdure("wait", run_id, *flag)[1] for flag in ([], ["--traceback"])] == [False, True]
    with serving(workspace) as http:
        assert http.get(f"/api/runs/{run_id}").json()["traceback"] == perdure("show", run_id, "--json")[1]["traceback"]
        page = http.get(f"/runs/{run_id}").text
        assert line in page and "<b>broken" not in page


def test_a_step_that_ends_after_a_cancel_goes_from_unknown_to_late(workspace, perdure, gate):
    with serving(workspace, graphs) as http:
        run_id = start(http, slow.name, wait=0, value=str(gate))["id"]
        eventually(Path(f"{gate}-began").exists)
        assert "unknown    step 'pay'" in perdure("cancel", run_id)[1]
        gate.touch()
        [late] = eventually(lambda: http.get(f"/api/runs/{run_id}").json()["late_outcomes"])
        assert (late["step"], late["value"], late["error"]) == ("pay", "receipt 7", None)
        assert "receipt 7" in http.get(f"/runs/{run_id}").text
    assert perdure("cancel", run_id, "--json")[1]["late_outcomes"] == [late]
    assert f"late       step 'pay', key {late['key']}, returned \"receipt 7\"" in perdure("cancel", run_id)[1]


@pytest.mark.parametrize("way", ["command", "api", "page"])
def test_a_restore_can_be_confirmed(workspace, tmp_path, perdure, way):
    with Runtime(tmp_path / "original") as rt:
        run = rt.run(told, {})
        rt.backup(workspace)
    with serving(workspace, graphs) as http:
        assert "restored from a backup" in http.get(f"/runs/{run.id}").text
        if way == "command":
            assert perdure("confirm-restore", "--json") == (0, {"runs": 1})
        elif way == "api":
            assert http.post("/api/confirm-restore").json() == {"runs": 1}
        else:
            assert http.post("/confirm-restore").status_code == 303
        assert "restored from a backup" not in http.get(f"/runs/{run.id}").text
        http.post("/api/signals", json={"thread": run.thread, "name": "go"})
        assert once(http, {"id": run.id}, "completed")["state"]["value"] == "paid"


@pytest.mark.parametrize("way", ["command", "api"])
def test_resuming_a_child_edits_its_state_and_changes_only_the_named_limits(workspace, perdure, way):
    with Runtime(workspace, graphs) as rt:
        failure(rt.run, parent, {}, limits=Limits(steps=50, cost_usd=2))
        [inner] = rt.runs(graph=child.name)
    if way == "command":
        run = perdure("resume", inner.id, "--update", '{"value": 4}', "--max-tokens", "9", "--json")[1]
    else:
        with serving(workspace, graphs) as http:
            body = {"update": {"value": 4}, "limits": {"tokens": 9}}
            run = http.post(f"/api/runs/{inner.id}/resume?wait=60", json=body).json()
    assert (run["state"]["total"], run["state"]["value"]) == (5, None)
    assert run["limits"] == {"steps": 50, "tokens": 9, "cost_usd": 2, "seconds": None, "concurrency": 256}


def test_recovery_can_be_asked_for_and_left_to_go_on(workspace, perdure, gate):
    run_id = perdure("submit", child.name, '{"value": 1}', "--json")[1]["id"]
    with serving(workspace, graphs, work=False) as http:
        recovered = http.post("/api/recover?wait=60").json()["items"]
        assert [(run["id"], run["status"]) for run in recovered] == [(run_id, "completed")]
        run = start(http, slow.name, wait=0, value=str(gate))
        assert http.post("/api/recover?wait=0").json()["items"] == []
        gate.touch()
        once(http, run, "completed")
    assert perdure("recover", "--wait", "0s", "--json") == (3, [])


def test_max_crashes_is_a_flag(workspace):
    def status_and_output(*arguments):
        command = ["--workspace", str(workspace), "--app", __name__, *arguments]
        process = Forked(f"import sys; from perdure.cli.app import main; sys.exit(main({command}))", ROOT)
        return process.wait(), process.communicate()[0]

    assert status_and_output("run", deadly.name)[0] == -signal.SIGKILL
    assert status_and_output("recover", "--max-crashes", "1")[0] == -signal.SIGKILL
    status, said = status_and_output("recover", "--max-crashes", "1")
    assert status == 1 and "died 2 times in node 'die'" in said and "raise --max-crashes" in said
