"""One sub-agent for each item, all at once, and an agent that joins their typed answers.

    python examples/parallel_agents.py

The models are scripted, so it needs no key. For a real one, pass model="anthropic:claude-sonnet-5-5" or the like.
"""

import tempfile
from typing import Annotated

from pydantic import BaseModel

from perdure import START, Agent, Graph, ModelRequest, Runtime, Send, append
from perdure.testing import ScriptedModel


class Reading(BaseModel):
    review: str
    happy: bool


class Survey(BaseModel):
    reviews: list[str]
    readings: Annotated[list[Reading], append] = []
    report: str = ""


def read(request: ModelRequest) -> Reading:
    review = request.messages[-1].content
    return Reading(review=review, happy="broken" not in review)


def report(request: ModelRequest) -> str:
    return f"To look into: {request.messages[-1].content}"


def complaints(state: Survey) -> str:
    return "; ".join(reading.review for reading in state.readings if not reading.happy) or "Nothing."


reader = Agent("reader", ScriptedModel(read), "Say whether this customer is happy.", output=Reading)
editor = Agent("editor", ScriptedModel(report), "Sum up these complaints in a line.")

graph = Graph("survey", Survey)
graph.add_node("read", reader.as_node(prompt=lambda review: review, output="readings"))
graph.add_node("report", editor.as_node(prompt=complaints, output="report"))
graph.add_conditional_edges(START, lambda state: [Send("read", review) for review in state.reviews], ["read"])
graph.add_edge("read", "report")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        run = rt.run(graph, {"reviews": ["the lid was broken", "lovely tea", "a broken spout"]})
        print(run.state.report)
        print(f"{len(rt.runs()) - 1} child runs used {run.usage.tokens} tokens")
