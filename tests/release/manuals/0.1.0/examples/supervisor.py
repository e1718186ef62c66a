"""A supervisor splits a question among researchers who work at once, and sends them out again if something is missing.

    python examples/supervisor.py
    perdure --app examples/supervisor.py run research "Where should we open a tea shop?"

After a kill, `perdure recover` asks only the researchers who had not finished. The models are scripted, unless MODEL
names a real one, such as anthropic:claude-sonnet-5-5.
"""

import tempfile
from os import getenv
from typing import Annotated

from pydantic import BaseModel

from perdure import START, Agent, Graph, Limits, ModelRequest, Runtime, Send, append, tool
from perdure.testing import ScriptedModel, call

LIBRARY = {"rent": "Rent is lowest in Leeds.", "rivals": "York has nine tea shops.", "footfall": "Leeds is busier."}


class Research(BaseModel):
    question: str
    topics: list[str] = []
    findings: Annotated[list[str], append] = []
    report: str = ""


@tool(idempotent=True)
def search(query: str) -> list[str]:
    """Search the library, which covers rent, rivals and footfall."""
    return [text for topic, text in LIBRARY.items() if topic in query.lower()]


def briefing(state: Research) -> str:
    return "\n".join([state.question, "Findings so far:", *state.findings])


def delegate(state: Research) -> list[Send] | str:
    return [Send("research", topic) for topic in state.topics] or "write"


def supervise(request: ModelRequest) -> dict[str, list[str]]:
    return {"value": [topic for topic, text in LIBRARY.items() if text not in request.messages[0].content][:2]}


def research(request: ModelRequest) -> object:
    topic, last = request.messages[0].content, request.messages[-1]
    return f"{topic}: {last.content}" if last.role == "tool" else call(search, query=topic)


supervisor = Agent(
    "supervisor",
    getenv("MODEL") or ScriptedModel(supervise),
    "List up to three topics that still need research. List none once the findings answer the question.",
    output=list[str],
)
researcher = Agent("researcher", getenv("MODEL") or ScriptedModel(research), "Research this topic.", tools=[search])
writer = Agent("writer", getenv("MODEL") or ScriptedModel(["Open in Leeds."]), "Answer from the findings alone.")

graph = Graph("research", Research, input=lambda question: {"question": question}, output="report")
graph.add_node("supervise", supervisor.as_node(prompt=briefing, output="topics"))
graph.add_node("research", researcher.as_node(prompt=lambda topic: topic, output="findings"))
graph.add_node("write", writer.as_node(prompt=briefing, output="report"))
graph.add_edge(START, "supervise")
graph.add_conditional_edges("supervise", delegate, ["research", "write"])
graph.add_edge("research", "supervise")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        run = rt.run(graph, "Where should we open a tea shop?", limits=Limits(tokens=50_000))
        print(*run.state.findings, run.output, sep="\n")
