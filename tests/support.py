"""Small builders, and real child processes, for tests."""

import json
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from itertools import pairwise
from typing import Annotated, Any

import apsw
import pytest
from pydantic import BaseModel

from perdure import START, Graph, RunFailed, add, append
from tests.forked import Forked
from tests.postgres import switch


class State(BaseModel):
    log: Annotated[list[Any], append] = []
    total: Annotated[int, add] = 0
    value: Any = None


def says(word):
    return lambda state: {"log": [word]}


def chain(*nodes, name="chain", state=State, version=1, **options):
    """A graph that runs these functions in turn, each node named after its function."""
    graph, names = Graph(name, state, version), [START]
    for index, fn in enumerate(nodes):
        names.append(f"node{index}" if fn.__name__ == "<lambda>" else fn.__name__)
        graph.add_node(names[-1], fn, **options)
    for a, b in pairwise(names):
        graph.add_edge(a, b)
    return graph


def wired(edges, name="wired", state=State, **nodes):
    """A graph from text such as "START>a>join START>b>join". A node that is not given logs its own name."""
    graph, paths = Graph(name, state), [path.split(">") for path in edges.split()]
    for node in dict.fromkeys(node for path in paths for node in path if node != "START"):
        graph.add_node(node, nodes.get(node) or says(node))
    for path in paths:
        for a, b in pairwise(path):
            graph.add_edge(START if a == "START" else a, b)
    return graph


def failure(call, *args, **kwargs):
    with pytest.raises(RunFailed) as caught:
        call(*args, **kwargs)
    return caught.value


def stored(workspace, statement, *values):
    """The rows of some SQL on a workspace's journal, in whichever database the test runs on."""
    if switch.is_on():
        return switch.sql(workspace, statement, *values)
    with closing(apsw.Connection(str(workspace / "checkpoints.db"))) as con:
        return con.execute(statement, values).fetchall()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


PRELUDE = """
import asyncio, json, os, signal, sys, time
from pathlib import Path
from typing import *
from pydantic import BaseModel
from perdure import *

class State(BaseModel):
    log: Annotated[list[Any], append] = []
    value: Any = None

def effect(text):
    with open("effects", "a") as file:
        file.write(f"{text}\\n")
    return text

def die_once(mark="died"):
    if not os.path.exists(mark):
        Path(mark).touch()
        os.kill(os.getpid(), signal.SIGKILL)

def until(path):
    while not os.path.exists(path):
        time.sleep(0.01)

def one_node(fn, name="graph", state=State, **options):
    graph = Graph(name, state)
    graph.add_node(fn.__name__, fn, **options)
    graph.add_edge(START, fn.__name__)
    return graph
"""
PRELUDE += f"""
if {switch.VARIABLE!r} in os.environ:
    __import__("runpy").run_path({switch.__file__!r})["switch"]()
"""


class App:
    """Source that defines `graph`. Each call runs it in a new process, and evaluates an expression with `rt` open.

    With `fresh` that is a new interpreter too, which has its own imports, hash seed and way of exiting.
    """

    def __init__(self, folder, source, runtime="Runtime('workspace', [graph])", fresh=False):
        self.folder, self.source, self.runtime, self.fresh = folder, textwrap.dedent(source), runtime, fresh
        self.processes = []

    def start(self, expression):
        main = f"with {self.runtime} as rt:\n    print(json.dumps({expression}, default=str))\n"
        source, pipe = "\n".join([PRELUDE, self.source, main]), subprocess.PIPE
        if self.fresh:
            process = subprocess.Popen(
                [sys.executable, "-c", source], cwd=self.folder, stdout=pipe, stderr=pipe, text=True
            )
        else:
            process = Forked(source, self.folder)
        self.processes.append(process)
        return process

    def result(self, process):
        out, err = process.communicate(timeout=100)
        assert process.returncode == 0, err
        return json.loads(out)

    def __call__(self, expression):
        return self.result(self.start(expression))

    def killed(self, expression):
        """Evaluate an expression that ends in `die_once`."""
        process = self.start(expression)
        _, err = process.communicate(timeout=100)
        assert process.returncode == -9, err
        switch.bury(process.pid, self.folder / "workspace")

    @property
    def effects(self):
        path = self.folder / "effects"
        return path.read_text().splitlines() if path.exists() else []

    def stop(self):
        for process in self.processes:
            process.kill()
            process.communicate()
