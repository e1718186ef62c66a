import re
import shutil
import subprocess
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from perdure import START, Graph
from perdure.cli.drawing import dot, mermaid
from tests.support import State, says

NAMES = [
    "end",
    'a"]; x --> y',
    "back\\",
    "\\N",
    "<b>bold</b>",
    "&lt;",
    "`code` *it* _it_",
    "#35;",
    "a_b é 名",
    "%% {x}",
]


@pytest.fixture
def awkward():
    graph = Graph('na"me\\', State)
    for before, name in pairwise([START, *NAMES]):
        graph.add_node(name, says(name))
        graph.add_edge(before, name)
    return graph._planned().shape


def test_draw_needs_no_workspace_and_dashes_the_chosen_edges(shop, tmp_path):
    assert shop("draw", "fan").out.split("\n    ") == [
        "flowchart TD",
        'n0(["START"])',
        'n1["plan"]',
        'n2["work"]',
        'n3["sum up"]',
        'n4(["END"])',
        "n0 --> n1",
        "n1 -.-> n2",
        "n1 -.-> n4",
        "n2 --> n3",
        "n3 --> n4\n",
    ]
    assert "n1 -> n2 [style=dashed];" in shop("draw", "fan", "--format", "dot").out
    assert {"source": "plan", "target": "work", "kind": "router"} in shop("draw", "fan", "--json").json["edges"]
    assert shop("draw", "fan", "--format", "png").is_refusal("mermaid or dot")
    assert not (tmp_path / ".perdure").exists()


def test_mermaid_labels_hold_no_syntax(awkward):
    labels = re.findall(r'^ +n\d+\["((?:[\w ]|#\d+;)+)"\]$', mermaid(awkward), re.MULTILINE)
    assert [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for label in labels] == NAMES


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_each_name_as_it_is(awkward):
    svg = subprocess.run(["dot", "-Tsvg"], input=dot(awkward).encode(), capture_output=True, check=True).stdout
    shown = [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert shown == ["START", *NAMES, "END"]
