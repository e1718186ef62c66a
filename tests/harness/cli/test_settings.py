from pathlib import Path

import pytest

TINY = """
from typing import TypedDict
from perdure import START, Graph

class State(TypedDict, total=False):
    text: str

graph = Graph("tiny", State)
graph.add_node("node", lambda state: {"text": TEXT})
graph.add_edge(START, "node")
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def test_an_option_beats_a_variable_which_beats_the_project_file(shop, cli, tmp_path, monkeypatch):
    write("pyproject.toml", '\ufeff[tool.perdure]\r\napp = "shop.py"\r\nworkspace = "from-file"\r\n')
    write("deep/pyproject.toml", "[another project's broken file")
    monkeypatch.chdir("deep")
    assert cli("run", "echo").status == 0
    monkeypatch.setenv("PERDURE_WORKSPACE", "from-variable")
    assert cli("run", "echo").status == 0
    assert cli("run", "echo", "--workspace=from-option").status == 0
    made = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("checkpoints.db")}
    assert made == {"from-file", "deep/from-variable", "deep/from-option"}
    assert cli("--app", "", "run", "echo").is_refusal("--app")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[tool.perdure]\nworkspce = "w"', "Did you mean 'workspace'?"),
        ("[tool.perdure]\napp = 3", "needs text"),
        ("[tool.perdure", "not valid TOML"),
    ],
)
def test_a_bad_project_file(cli, text, words):
    write("pyproject.toml", text)
    assert cli("runs").is_refusal("pyproject.toml", words)
    assert cli("runs", "--help").status == 0


@pytest.mark.parametrize("name", ["shop_pkg.flows", "shop_pkg/flows.py", "loose/queue.py"])
def test_an_app_is_a_module_or_a_file_with_its_own_imports(cli, name):
    write("shop_pkg/__init__.py", "TEXT = 'found'")
    write("shop_pkg/flows.py", "import types\nfrom . import TEXT" + TINY)
    write("loose/beside.py", "TEXT = 'found'")
    write("loose/queue.py", "from queue import Queue\nfrom beside import TEXT" + TINY)
    assert cli("run", "tiny", "--json", "--app", name).json["state"] == {"text": "found"}


def test_a_list_called_graphs_says_which_graphs_count(cli):
    write("listed.py", f"TEXT = ''{TINY}\nunfinished = Graph('other', State)\ngraphs = [graph]")
    assert cli("--app", "listed.py", "run", "tiny").status == 0


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = 1\n1 / 0", ["broken.py, line 2", "ZeroDivisionError"]),
        ("def f(:", ["SyntaxError", "line 1"]),
        ("import not_installed", ["line 1", "not_installed"]),
        ("import sys; sys.exit(0)", ["SystemExit"]),
        ("x = 1", ["no Graph or Agent"]),
        (TINY + "graph.add_edge('node', 'nod')", ["Did you mean 'node'?"]),
        (TINY + "types = 3", ["list of classes"]),
    ],
)
@pytest.mark.parametrize("name", ["broken.py", "broken"])
def test_a_broken_app_gets_one_line(cli, name, source, words):
    write("broken.py", source)
    assert cli("--app", name, "run", "tiny").is_refusal(*words)
    assert not Path(".perdure").exists()


def test_a_missing_app(cli):
    assert cli("--app", "gone.py", "run", "x").is_refusal("no file", "gone.py")
    assert cli("--app", "./shop.py:graph", "run", "x").is_refusal("colon", "Use --app ./shop.py\n")
    assert cli("--app", "gone.away", "run", "x").is_refusal("no module 'gone.away'")
    assert cli("run", "x", "--app").is_refusal("--app needs a value")


def test_a_workspace_that_is_not_ours(shop):
    write("w/checkpoints.db", "not a database, but long enough to be taken for one" * 20)
    assert shop("--workspace", "w", "runs").is_refusal("checkpoints.db", status=1)
    assert shop("--workspace", "shop.py", "run", "echo").is_refusal("shop.py", status=1)
    mistaken = shop("--workspace", "postgresql://shop:hunter2@/shop", "runs")
    assert mistaken.is_refusal("--database") and "hunter2" not in mistaken.err


def test_bad_usage_exits_with_2(cli):
    assert [cli(*args).status for args in (["nonsense"], ["show"], ["runs", "--limit", "0"])] == [2, 2, 2]
    assert cli("--version").out.startswith("perdure 0.")


@pytest.mark.parametrize("url", ["postgresql://me:hunter2@db/shop", "postgres://db/shop?password=hunter2"])
@pytest.mark.parametrize("before", [[], ["runs"], ["copy", "x"], ["show"], ["store", "list", "x"]])
def test_a_url_in_the_wrong_place_is_quoted_without_its_password(cli, url, before):
    assert cli("store", "put", "x", "key", "1").status == 0
    result = cli(*before, url)
    assert result.status == 2
    assert "***" in result.err and "hunter" not in result.err
