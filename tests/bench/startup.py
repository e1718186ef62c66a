"""Whole processes that import a library, or make a first durable run with it: python -m tests.bench.startup"""

import os
import subprocess
import sys
import tempfile
from statistics import median

from .workloads import timed

STATE = """
from typing import TypedDict
class State(TypedDict):
    n: int
"""
IMPORTS = {
    "perdure": "from perdure import START, Graph, Runtime",
    "langgraph": "from langgraph.graph import START, StateGraph; from langgraph.checkpoint.sqlite import SqliteSaver",
}
RUNS = {
    "perdure": """
graph = Graph("first", State)
graph.add_node("add", lambda state: {"n": state["n"] + 1})
graph.add_edge(START, "add")
with Runtime("workspace") as rt:
    assert rt.run(graph, {"n": 0}).state["n"] == 1
""",
    "langgraph": """
graph = StateGraph(State)
graph.add_node("add", lambda state: {"n": state["n"] + 1})
graph.add_edge(START, "add")
with SqliteSaver.from_conn_string("checkpoints.db") as saver:
    config = {"configurable": {"thread_id": "0"}}
    assert graph.compile(checkpointer=saver).invoke({"n": 0}, config, durability="sync")["n"] == 1
""",
}


def seconds(source):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:
        return timed(lambda: subprocess.run([sys.executable, "-c", source], cwd=folder, env=environment, check=True))[0]


if __name__ == "__main__":
    print("| Process | Perdure, s | LangGraph, s | Ratio |\n|---|--:|--:|--:|")
    first_run = {name: IMPORTS[name] + STATE + RUNS[name] for name in IMPORTS}
    for what, sources in (("Import", IMPORTS), ("Import and a first run", first_run)):
        rounds = [[seconds(source) for source in sources.values()] for _ in range(16)][1:]  # the first compiles
        ours, theirs = map(median, zip(*rounds, strict=True))
        print(f"| {what} | {ours:.3f} | {theirs:.3f} | {median(a / b for a, b in rounds):.2f} |")
