import json
import os
import pty
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest


def test_the_demo_kills_a_real_process_and_pays_once(cli):
    result = cli("demo", "--keep", "kept")
    assert (result.status, result.err) == (0, "")
    for words in ("model is scripted", "answers yes itself", "Unknown outcome", "1 refund, $49.00", "0 repeated"):
        assert words in result.out
    workers = {int(pid) for pid in re.findall(r"[Pp]rocess (\d+)", result.out)}
    assert len(workers) == 2
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    [payment] = map(json.loads, Path("kept/bank-ledger.jsonl").read_text().splitlines())
    [run] = cli("--workspace", "kept", "runs", "--json").json
    events = map(json.loads, cli("--workspace", "kept", "events", run["id"], "--json").out.splitlines())
    approval, doubt = (event["question"] for event in events if event["kind"] == "question")
    assert (approval["kind"], doubt["kind"], doubt["key"]) == ("approval", "unknown_outcome", payment["reference"])
    assert run["status"] == "completed"
    assert cli("demo", "--keep", "kept").is_refusal("exists already")


def test_on_a_terminal_the_demo_asks_and_leaves_nothing_behind(spawn, tmp_path):
    scratch = tempfile.mkdtemp(dir=tmp_path)
    before = set(tmp_path.rglob("*"))
    ours, theirs = pty.openpty()
    process = spawn("demo", stdin=theirs, stdout=theirs, env=os.environ | {"TMPDIR": scratch})
    os.close(theirs)
    os.write(ours, b"no\n")
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while piece := terminal.read(4096):
            screen += piece
    assert process.wait() == 0
    assert b"[Y/n]" in screen and b"0 refunds" in screen
    assert set(tmp_path.rglob("*")) == before
