"""What the package exports, and how much of it each use loads."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import perdure_session
from perdure_session import functions

ROOT = Path(__file__).parents[2]
SHARED = {"atomic", "errors", "journals", "message", "records", "tools"}
RUNTIME = "from perdure import Runtime\nfrom tests.support import chain, says\nwith Runtime(sys.argv[1]) as rt: "


@pytest.mark.parametrize(
    ("use", "parts"),
    [
        ("from perdure import Agent", set()),
        ("from perdure_session import Message", set()),
        ("from perdure_session import SqliteStores", {"stores"}),
        ("from perdure_session import TranscriptSession", {"jsonl", "transcripts"}),
        ("from perdure_session import FileSessionStore", {"jsonl", "file_sessions"}),
        ("from perdure_session import list_sessions", {"database", "history", "ledger", "facade", "functions"}),
        (RUNTIME + "rt.run(chain(says('hi')), {})", {"database", "mirror"}),
        (RUNTIME + "rt.history.list_sessions()", {"database", "mirror", "history", "ledger", "facade"}),
    ],
)
def test_each_part_loads_without_the_others(use, parts, tmp_path):
    command = [sys.executable, "-c", f"import sys\n{use}\nprint(*sys.modules)", tmp_path]
    loaded = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert {name.split(".")[1] for name in loaded if name.startswith("perdure_session.")} - SHARED == parts


def test_type_checkers_see_the_names_that_programs_get():
    tree = ast.parse(Path(perdure_session.__file__).read_text())
    [checked] = [node for node in tree.body if isinstance(node, ast.If)]
    declared = [alias.asname for statement in checked.body for alias in statement.names if alias.name != "*"]
    assert sorted([*declared, *functions.__all__]) == perdure_session.__all__
    assert all(hasattr(perdure_session, name) for name in declared)
    assert not hasattr(perdure_session, "Store")
