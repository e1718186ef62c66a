"""What the package exports, and how much of it each use loads."""

import ast
import subprocess
import sys
from pathlib import Path

import perdure_session
from perdure_session import functions

ROOT = Path(__file__).parents[2]
SHARED = {"atomic", "errors", "journals", "message", "records", "tools"}
RUNTIME = "from perdure import Runtime\nfrom tests.support import chain, says\nwith Runtime(sys.argv[1]) as rt: "


USES = [
    ("from perdure_session import Message", set()),
    ("from perdure_session import SqliteStores", {"stores"}),
    ("from perdure_session import TranscriptSession", {"jsonl", "transcripts"}),
    ("from perdure_session import FileSessionStore", {"jsonl", "file_sessions"}),
    ("from perdure_session import list_sessions", {"database", "history", "ledger", "facade", "functions"}),
    ("from perdure import Agent", set()),
    (RUNTIME + "rt.run(chain(says('hi')), {})", {"database", "mirror"}),
    (RUNTIME + "rt.history.list_sessions()", {"database", "mirror", "history", "ledger", "facade"}),
]
# Each use has a fork of one interpreter, which has loaded only what they all need from other packages.
EACH_IN_A_FORK = """
import os, sys
import perdure_checkpoint.sqlite, pydantic.main
for number, use in enumerate(sys.argv[2:]):
    if "from perdure import" in use:
        from perdure import Agent
    if not os.fork():
        sys.argv[1] += f"/{number}"
        exec(use)
        print(*sys.modules, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_each_part_loads_without_the_others(tmp_path):
    command = [sys.executable, "-c", EACH_IN_A_FORK, tmp_path, *dict(USES)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    loaded = [{name.split(".")[1] for name in line.split() if name.startswith("perdure_session.")} for line in lines]
    assert [(use, parts - SHARED) for (use, _), parts in zip(USES, loaded, strict=True)] == USES


def test_type_checkers_see_the_names_that_programs_get():
    tree = ast.parse(Path(perdure_session.__file__).read_text())
    [checked] = [node for node in tree.body if isinstance(node, ast.If)]
    declared = [alias.asname for statement in checked.body for alias in statement.names if alias.name != "*"]
    assert sorted([*declared, *functions.__all__]) == perdure_session.__all__
    assert all(hasattr(perdure_session, name) for name in declared)
    assert not hasattr(perdure_session, "Store")
