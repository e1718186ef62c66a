"""`--json` and the HTTP API give JSON that a strict parser reads, and the same values."""

import json
import subprocess
import sys
from collections import deque

import pytest

from perdure.display.plain_json import plain
from tests.harness.server.support import serving

APP = """
import atexit, os
from typing import Any
from pydantic import BaseModel
from perdure import START, Graph

INF = float("inf")

class Reading(BaseModel, frozen=True):
    value: float = -INF

class State(BaseModel):
    number: float = 0
    anything: Any = None
    reading: Reading | None = None

def measure(state, ctx):
    odd = [float("nan"), {frozenset([1]): 2}, {1: "a", "1": "b"}, {"\\udcff": b"\\xff"}]
    ctx.emit(INF)
    ctx.store.put(("a",), "b", [INF])
    return {"number": INF, "anything": odd, "reading": Reading()}

def ask(state, ctx):
    ctx.ask("Keep \\udcff?", Reading)

graph = Graph("odd", State)
graph.add_node("measure", measure)
graph.add_node("ask", ask)
graph.add_edge(START, "measure")
graph.add_edge("measure", "ask")

def shout(state):
    os.system("echo from a program")
    os.write(1, b"from a library\\n")
    atexit.register(print, "at exit")

loud = Graph("loud", State)
loud.add_node("shout", shout)
loud.add_edge(START, "shout")
"""
STATE = {
    "number": "Infinity",
    "anything": ["NaN", {"[1]": 2}, [[1, "a"], ["1", "b"]], {"\\udcff": "_w=="}],
    "reading": {"value": "-Infinity"},
}


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_odd_values_are_the_same_json_from_every_command_and_route(cli, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    run = strict(cli("--app", "app.py", "run", "odd", "--thread", "t", "--json").out)
    shown = strict(cli("show", "t", "--json").out)
    assert run["state"] == STATE == shown["state"]
    assert strict(cli("checkpoints", "t", "--json").out)[-1]["state"] == shown["state"]
    [question] = strict(cli("questions", "--json").out)
    assert strict(cli("runs", "--json").out)[0]["questions"] == [question]
    assert strict(cli("store", "get", "a", "b", "--json").out)["value"] == ["Infinity"]
    events = [strict(line) for line in cli("events", "t", "--json").out.splitlines()]
    assert [event["value"] for event in events if event["kind"] == "custom"] == ["Infinity"]
    assert '"Infinity"' in cli("show", "t").out
    with serving(tmp_path / ".perdure") as http:
        served = strict(http.get(f"/api/runs/{run['id']}").text)
        assert (served["state"], served["questions"]) == (shown["state"], [question])
        assert strict(http.get("/api/store/item?namespace=a&key=b").text)["value"] == ["Infinity"]
        lines = http.get(f"/api/runs/{run['id']}/events").text.splitlines()
        assert [strict(line[5:]) for line in lines if line.startswith("data:")] == events


def test_a_float_is_text_wherever_it_hides():
    assert plain({"recent": deque([float("inf")])}) == {"recent": ["Infinity"]}


def test_nothing_that_the_app_writes_gets_into_the_json(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    command = [sys.executable, "-m", "perdure", "--app", "app.py", "run", "loud", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert strict(done.stdout)["status"] == "completed"
    assert done.stderr.splitlines() == ["from a program", "from a library", "at exit"]
