"""An agent plans, another carries out the first step, and the first plans again with the result, until it can answer.

    python examples/plan_execute.py
    perdure --app examples/plan_execute.py run trip "Get me to Lyon today."

Here the train is full, so the plan changes. A booking that a kill cuts short is not made again: the run asks what
became of it. The models are scripted, unless MODEL names a real one, such as anthropic:claude-sonnet-5-5.
"""

import tempfile
from os import getenv
from typing import Annotated, Literal

from pydantic import BaseModel

from perdure import END, START, Agent, Graph, Limits, ModelRequest, Runtime, append
from perdure.testing import ScriptedModel, call


class Plan(BaseModel):
    steps: list[str] = []
    answer: str = ""


class Trip(BaseModel):
    goal: str
    plan: Plan = Plan()
    results: Annotated[list[str], append] = []


def book(what: Literal["train", "coach", "hotel"]) -> str:
    """Make a booking."""
    if what == "train":
        raise LookupError("The train is full.")
    return f"Booked the {what}."


def progress(state: Trip) -> str:
    return "\n".join([f"Goal: {state.goal}", f"Last plan: {state.plan.steps}", "Results:", *state.results])


def replan(request: ModelRequest) -> Plan:
    known = request.messages[0].content
    wanted = ["coach" if "full" in known else "train", "hotel"]
    steps = [f"Book the {what}" for what in wanted if f"Booked the {what}" not in known]
    return Plan(steps=steps, answer="" if steps else "You have a coach and a hotel.")


def execute(request: ModelRequest) -> object:
    last = request.messages[-1]
    return last.content if last.role == "tool" else call(book, what=last.content.split()[-1])


planner = Agent(
    "planner",
    getenv("MODEL") or ScriptedModel(replan),
    "List the steps that remain, each a booking of a train, coach or hotel. If none remain, give the answer.",
    output=Plan,
)
executor = Agent("executor", getenv("MODEL") or ScriptedModel(execute), "Do this, and say how it went.", tools=[book])

graph = Graph("trip", Trip, input=lambda goal: {"goal": goal})
graph.add_node("plan", planner.as_node(prompt=progress, output="plan"))
graph.add_node("execute", executor.as_node(prompt=lambda state: state.plan.steps[0], output="results"))
graph.add_edge(START, "plan")
graph.add_conditional_edges("plan", lambda state: "execute" if state.plan.steps else END, ["execute", END])
graph.add_edge("execute", "plan")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        run = rt.run(graph, "Get me to Lyon today.", limits=Limits(steps=200))  # in case the planner never stops
        print(*run.state.results, run.state.plan.answer, sep="\n")
