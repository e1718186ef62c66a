"""Labels, context, the app's hooks, schedules and erasure, from the command line."""

import os
import pty
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

ACME, BOLT = ("--label", "tenant=acme"), ("--label", "tenant=bolt")


def extend_shop(source):
    with open("shop.py", "a") as file:
        file.write(f"\nfrom perdure import *\nfrom perdure.store import Embeddings\n{source}\n")


def ids(result):
    return [each["id"] for each in result.json]


def test_labels_and_context_are_given_shown_and_filtered_by(shop):
    options = [*ACME, "--label", "user=[b]a=b\x1b[2J", "--context", '{"language": "fr"}']
    acme = shop("run", "approves", "--thread", "t", *options, "--json").json
    bolt = shop("run", "asks", '{"text": "colour"}', *BOLT, "--context", "plain", "--json").json
    assert (acme["labels"], acme["context"]) == ({"tenant": "acme", "user": "[b]a=b\x1b[2J"}, {"language": "fr"})
    assert bolt["context"] == "plain"
    for shown in (shop("show", "t").out, shop("questions").out):
        assert "tenant=acme user='[b]a=b" in shown and "\x1b" not in shown
    assert '"language": "fr"' in shop("show", "t").out
    assert ids(shop("runs", *BOLT, "--json")) == [bolt["id"]]
    assert shop("runs", *ACME, "--label", "user=other", "--json").json == []
    for only in (ACME, ("--text", "A1"), ("--kind", "approval"), ("--graph", "approves"), ("--thread", "t")):
        assert ids(shop("questions", *only, "--json")) == [acme["questions"][0]["id"]]


def test_a_signal_fixes_the_labels_of_a_new_thread(shop):
    shop("run", "echo")
    assert shop("signal", "t", "shipped", "box", *ACME).status == 0
    assert shop("run", "listens", "--thread", "t", *BOLT).is_refusal("other labels")
    assert shop("run", "listens", "--thread", "t", "--json").json["labels"] == {"tenant": "acme"}


def test_search_and_costs_go_by_label(shop):
    acme, *_ = (shop("run", "parrot", "teapot", *whose, "--json").json for whose in (ACME, BOLT, BOLT))
    assert [each["id"] for each in shop("search", "teapot", *ACME, "--json").json["sessions"]] == [acme["id"]]
    by_tenant = shop("costs", "--by", "label:tenant", "--json").json
    assert {line["key"]: line["sessions"] for line in by_tenant} == {"acme": 1, "bolt": 2}
    assert [line.split()[:2] for line in shop("costs", *BOLT).out.splitlines()[1:]] == [["parrot", "2"]]
    assert shop("costs", "--until", "2001-01-01", "--json").json == []
    assert shop("costs", "--by", "colour").is_refusal("colour")


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("run echo --label acme", "tenant=acme"),
        ("run echo --label a=1 --label a=2", "two values"),
        ("run echo --label =1", "label's name"),
        ("submit echo --context {", "--context"),
        ("submit echo --at tomorrow", "--at"),
        ("submit echo --at 900", "--at"),
        ("worker --per tenant=0", "from 1 up"),
        ("serve --per tenant=2 --concurrency 0", "no queue"),
    ],
)
def test_bad_options_are_refused_before_a_workspace_is_made(shop, command, said):
    assert shop(*command.split()).is_refusal(said)
    assert not Path(".perdure").exists()


def test_a_worker_keeps_to_times_priorities_and_caps(shop):
    extend_shop(
        "import asyncio\n@graph_of\nasync def timed(state):\n"
        "    effect(f'{state.text} began'); await asyncio.sleep(0.05); effect(f'{state.text} ended')"
    )
    later = shop("submit", "echo", "--at", "2099-01-31T09:00+01:00", "--json").json
    assert datetime.fromisoformat(later["wake_at"]) == datetime(2099, 1, 31, 8, tzinfo=UTC)
    soon = shop("submit", "echo", "--at", "2h", "--json").json
    shop("submit", "timed", '{"text": "low"}', *ACME, "--priority", "-1")
    shop("submit", "timed", '{"text": "high"}', *ACME, "--priority", "5")
    assert shop("worker", "--until-idle", "--per", "tenant=1").status == 0
    assert Path("effects").read_text().splitlines() == ["high began", "high ended", "low began", "low ended"]
    assert ids(shop("runs", "--status", "pending", "--json")) == [soon["id"], later["id"]]


def test_schedules_are_made_listed_and_removed(shop):
    options = ["--cron", "0 3 * * *", "--tz", "Asia/Tokyo", *ACME, "--context", "7"]
    made = shop("schedule", "nightly", "parrot", "Sum up", *options, "--json").json
    assert (made["labels"], made["context"], made["next_at"][11:16]) == ({"tenant": "acme"}, 7, "18:00")
    assert shop("schedule", "nightly", "echo", "--cron", "often").is_refusal("often")
    assert shop("schedules", "--json").json == [made]
    assert "0 3 * * *  Asia/Tokyo" in shop("schedules").out
    assert shop("unschedule", "nightly", "--json").json == {"removed": "nightly"}
    assert shop("unschedule", "nightly").is_refusal("no schedule")


def test_erase_needs_a_yes(shop, spawn):
    for whose in (ACME, BOLT):
        shop("run", "asks", *whose)
    shop("store", "put", "memories/acme", "name", "Ada")
    assert shop("erase", *ACME).is_refusal("tenant=acme", "--yes")
    assert shop("erase", *ACME, "--namespace", "", "--yes").is_refusal("everyone")
    keyboard, terminal = pty.openpty()
    for typed, status, left in [(b"\n", 1, 2), (b"yes\n", 0, 1)]:
        os.write(keyboard, typed)
        assert spawn("erase", *BOLT, stdin=terminal).wait() == status
        assert len(shop("runs", "--json").json) == left
    os.close(keyboard)
    os.close(terminal)
    assert shop("erase", *ACME, "--namespace", "memories/acme", "--yes", "--json").json == {"erased": 1}
    assert shop("store", "list", "--json").json == []


@pytest.mark.parametrize(
    ("source", "currency"),
    [
        ("del deps\ndef deps_for(run): yield {'currency': run.labels['tenant']}", "acme"),
        ("del deps\nasync def deps_for(whose: 'RunInfo'): return {'currency': whose.labels['tenant']}", "acme"),
        ("def deps_for(run): return {'currency': run}\ndeps = deps_for('CHF')", "CHF"),
    ],
)
def test_deps_for_is_the_hook_unless_it_is_a_helper_that_makes_deps(shop, source, currency):
    extend_shop(source)
    assert shop("run", "priced", *ACME, "--json").json["state"]["log"][0] == currency


@pytest.mark.parametrize("parameters", ["state", "state, ctx", "message: str", "notice", "notice: 'Missing'"])
def test_another_function_named_notify_is_not_called(shop, parameters):
    extend_shop(f"def notify({parameters}): effect('called')")
    result = shop("run", "asks")
    assert result.status == 3 and not Path("effects").exists()
    assert ("notify(notice: perdure.Notice)" in result.err) == parameters.startswith("notice")


def test_only_commands_that_execute_runs_deliver_notices(shop, spawn):
    shop("run", "asks", "--thread", "t")
    extend_shop("def notify(notice: Notice): effect(notice.kind)\nembeddings = Embeddings(lambda texts: [[1.0]])")
    for command in ("questions", "show t", "check", "submit echo", "store search --query a"):
        assert shop(*command.split()).status == 0
    server = spawn("serve", "--read-only", "--port", "0")
    assert "Serving" in server.stderr.readline()
    server.terminate()
    assert server.wait() == 0 and not Path("effects").exists()
    shop("run", "picky")
    assert sorted(Path("effects").read_text().split()) == ["asked", "failed"]


def test_commands_that_only_read_never_import_networkx(shop, spawn):
    assert shop("run", "fan", "--thread", "t").status == 0
    extend_shop(
        "embeddings = Embeddings(lambda texts: [[1.0] for _ in texts])\n"
        "import atexit, sys\natexit.register(lambda: effect(str('networkx' in sys.modules)))"
    )
    commands = [
        *("runs", "show t", "questions", "events t", "checkpoints t", "schedules", "draw fan", "search a", "costs"),
        *("export t", "verify", "store list", "store search --query a"),
    ]
    code = f"from perdure.cli import main\nfor c in {commands}: assert not main(['--app', 'shop.py', *c.split()]), c"
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
    server = spawn("serve", "--read-only", "--port", "0")
    assert "Serving" in server.stderr.readline()
    server.terminate()
    assert server.wait() == 0
    assert set(Path("effects").read_text().split()) == {"False"}
