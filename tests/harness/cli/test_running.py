import json
import os
import pty
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.forked import Forked
from tests.support import eventually


@pytest.fixture
def forked(shop, tmp_path):
    """As `spawn`, without the cost of a new interpreter. `first` is code to run before the command."""
    processes = []

    def start(*args, first=""):
        command = f"sys.argv[1:] = {['--app', 'shop.py', *args]}; sys.exit(main())"
        source = f"import os, signal, sys\n{first}\nfrom perdure.cli.app import main\n{command}"
        processes.append(Forked(source, tmp_path))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def effects():
    return Path("effects").read_text().split() if Path("effects").exists() else []


def test_run_prints_json_with_the_fields_of_run_and_keeps_stray_prints_out_of_it(shop):
    result = shop("run", "echo", '{"text": "hi"}', "--thread", "t1", "--json")
    assert result.status == 0
    assert result.json.keys() >= {"id", "parent_id", "output", "questions", "usage", "error", "wake_at"}
    assert (result.json["thread"], result.json["status"]) == ("t1", "completed")
    assert result.json["state"] == {"text": "hi", "log": ["hi"]}
    assert result.err == "a stray print\n"
    assert Path(".perdure/checkpoints.db").exists()


def test_the_app_supplies_deps_and_types(shop):
    assert shop("run", "priced", "--json").json["state"]["log"] == ["EUR", 7]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["echo", "{text: 1}"], ["INPUT is not valid JSON", "column 2"]),
        (["echo", '{"text": NaN}'], ["NaN"]),
        (["echo", "[" * 200_000], ["nested too deeply"]),
        (["echo", "@missing.json"], ["missing.json", "No such file"]),
        (["echo", "@latin.json"], ["not UTF-8"]),
        (["ecoh"], ["Did you mean 'echo'?"]),
        (["parrot"], ["needs a message"]),
    ],
)
def test_unreadable_input_is_refused_before_a_workspace_is_made(shop, args, words):
    Path("latin.json").write_bytes('{"text": "é"}'.encode("latin-1"))
    assert shop("run", *args).is_refusal(*words)
    assert not Path(".perdure").exists()


def test_input_that_does_not_fit_starts_no_run(shop):
    assert shop("run", "echo", '{"text": 5}').is_refusal("text", "string")
    assert shop("run", "echo", "--on-busy", "que").is_refusal("queue")
    assert shop("runs", "--json").json == []


def test_a_failure_names_its_line_and_resume_takes_an_update(shop):
    failed = shop("run", "picky", '{"text": "this"}', "--json")
    run_id = failed.json["id"]
    assert (failed.status, failed.json["status"]) == (1, "failed")
    assert shop("resume", run_id).is_refusal("cannot use this", "shop.py, line", f"resume {run_id}", status=1)
    assert "Traceback" in shop("resume", run_id, "--traceback").err
    assert shop("resume", run_id, "--update", "[1]").is_refusal("JSON object")
    fixed = shop("resume", run_id, "--update", '{"text": "fixed"}', "--json")
    assert (fixed.status, fixed.json["state"]["log"]) == (0, ["went through"])


def test_resume_raises_one_limit_and_keeps_the_others(shop):
    run = shop("run", "fan", "--max-steps", 1, "--json").json
    assert "limit is 1" in run["error"]
    assert shop("resume", run["id"], "--max-tokens", 100).is_refusal(
        f"limit is 1. To continue it: perdure resume {run['id']} --max-steps N --app shop.py", status=1
    )
    assert shop("resume", run["id"], "--max-steps", 9).status == 0


def test_a_busy_thread_rejects_or_queues(shop):
    assert shop("run", "asks", "--thread", "t").status == 3
    assert shop("run", "asks", "--thread", "t").is_refusal("'t'", status=1)
    queued = shop("run", "asks", "--thread", "t", "--on-busy", "queue", "--json")
    assert (queued.status, queued.json["status"]) == (3, "pending")


CLERK = """
import asyncio
from pathlib import Path
from perdure import Agent
from perdure.testing import ScriptedModel

async def reply(request):
    Path("thinking").touch()
    while not Path("go").exists():
        await asyncio.sleep(0.01)
    return " ".join(message.content for message in request.messages if message.role == "user")

clerk = Agent("clerk", ScriptedModel(reply))
"""


def test_an_agent_is_steered_from_a_second_terminal(shop, forked):
    Path("shop.py").write_text(CLERK)
    first = forked("run", "clerk", "Tidy up.", "--thread", "t", "--json")
    eventually(Path("thinking").exists)
    steered = shop("submit", "clerk", "Not billing.", "--thread", "t", "--on-busy", "steer").out.strip()
    Path("go").touch()
    run = json.loads(first.communicate(timeout=60)[0])
    assert (run["id"], run["output"]) == (steered, "Tidy up. Not billing.")

    queued = shop("submit", "clerk", "Sweep.", "--thread", "u").out.strip()
    run = shop("run", "clerk", "Gently.", "--thread", "u", "--on-busy", "steer", "--json").json
    assert (run["id"], run["output"]) == (queued, "Sweep. Gently.")
    assert shop("submit", "clerk", "Hi", "--on-busy", "replace").is_refusal("steer")


def test_recover_after_a_real_kill_asks_instead_of_paying_again(shop, forked):
    assert forked("run", "dies").wait() == -signal.SIGKILL
    recovered = shop("recover", "--json")
    [question] = recovered.json[0]["questions"]
    assert (recovered.status, question["kind"]) == (3, "unknown_outcome")
    assert shop("answer", question["id"], "done", "--result", "R-1", "--json").json["state"]["log"] == ["R-1"]
    assert effects() == ["paid"]
    assert shop("recover", "--json")[:2] == (0, "[]\n")


def test_recover_at_first_boot_succeeds_and_makes_nothing(shop, cli):
    assert shop("recover").status == 0
    assert not Path(".perdure").exists()
    assert cli("recover").is_refusal("--app")


def test_recover_reports_a_run_that_fails(shop):
    shop("submit", "picky")
    shop("submit", "asks")
    result = shop("recover")
    assert result.status == 1
    assert "failed" in result.out and "waiting" in result.out


def test_submit_wait_and_worker(shop, cli):
    first, second = (shop("submit", "fan").out.strip() for _ in range(2))
    late = cli("wait", first, "--timeout", "0.1s", "--json")
    assert (late.status, late.json["status"]) == (3, "pending")
    assert cli("wait", first, "--timeout", "soon").is_refusal("90s")
    assert shop("wait", first).status == 0
    assert shop("worker", "--until-idle").status == 0
    assert cli("wait", second, "--json").json["state"]["log"] == ["planned", 0, 1, 2, ""]


@pytest.mark.parametrize(
    ("command", "number", "status"),
    [("worker", signal.SIGTERM, 0), ("worker", signal.SIGINT, 0), ("recover", signal.SIGINT, 130)],
)
def test_a_signal_lets_the_running_step_finish_and_starts_no_other(shop, forked, command, number, status):
    run_id = shop("submit", "slow").out.strip()
    process = forked(command, first="signal.signal(signal.SIGINT, signal.default_int_handler)")
    eventually(effects)
    process.send_signal(number)
    eventually(Path("stopping").exists)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    Path("go").touch()
    _, err = process.communicate(timeout=60)
    assert (process.returncode, effects()) == (status, ["began", "ended"])
    assert "Traceback" not in err
    assert shop("wait", run_id).status == 0
    assert effects() == ["began", "ended", "more"]


def test_a_signal_is_delivered_or_kept(shop):
    shop("run", "listens", "--thread", "now")
    assert shop("signal", "now", "shipped", '{"box": 1}', "--json").json["state"]["log"] == [{"box": 1}]
    early = shop("signal", "later", "shipped", "by sea", "--json")
    assert (early.status, early.json) == (0, None)
    assert shop("run", "listens", "--thread", "later", "--json").json["state"]["log"] == ["by sea"]


def test_cancel_needs_no_app_and_lists_unknown_outcomes(shop, cli):
    run_id = shop("run", "times_out", "--json").json["id"]
    shop("resume", run_id)
    result = cli("cancel", run_id)
    assert result.status == 0
    assert "cancelled" in result.out and "step 'pay'" in result.out
    assert cli("wait", run_id).status == 1


def test_fork_from_a_listed_checkpoint(shop, cli):
    shop("run", "fan", '{"text": "old"}', "--thread", "t")
    listed = cli("checkpoints", "t", "--json").json
    assert [each["node"] for each in listed] == ["__start__", "plan", "work", "work", "work", "sum up"]
    assert listed[1]["id"] in cli("checkpoints", "t").out
    forked = shop("fork", listed[1]["id"], "--update", '{"text": "new"}', "--thread", "u", "--json").json
    assert (forked["thread"], forked["state"]["log"]) == ("u", ["planned", 0, 1, 2, "new"])
    assert cli("show", "t", "--json").json["state"]["text"] == "old"


@pytest.mark.parametrize("command", ["run", "wait"])
def test_progress_shows_on_a_terminal_and_stays_out_of_the_result(shop, forked, monkeypatch, command):
    args = ["run", "fan"] if command == "run" else ["wait", shop("submit", "fan").out.strip()]
    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    to_terminal = f"os.dup2(os.open({os.ttyname(theirs)!r}, os.O_WRONLY | os.O_NOCTTY), 2); open('opened', 'x').close()"
    process = forked(*args, "--json", first=to_terminal)
    eventually(Path("opened").exists)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # which is how Linux says that it has closed
        while piece := terminal.read(4096):
            screen += piece
    assert process.wait() == 0
    assert "✓ sum up" in screen.decode() and "3/3" in screen.decode()
    assert process.communicate()[0].startswith('{\n  "id"')


def test_an_update_to_a_completed_run_is_refused_and_not_dropped(shop):
    run_id = shop("run", "fan", "--json").json["id"]
    assert shop("resume", run_id, "--update", '{"text": "late"}').is_refusal("has completed", "fork")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line_of_error(spawn):
    with Path("/dev/full").open("w") as full:
        process = spawn("run", "fan", "--json", stdout=full)
    *_, complaint = process.stderr.read().splitlines()
    assert process.wait() == 1 and complaint.startswith("error: Cannot write the output: No space left")
