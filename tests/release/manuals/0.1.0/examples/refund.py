"""A refund desk: an agent reads the complaint, three checks run at once, you approve, it pays, and an agent replies.

    python examples/refund.py

Kill it at the question and start it again: the earlier ticket is still in the inbox, beside a new one. The models are
scripted, unless MODEL names a real one, such as anthropic:claude-sonnet-5-5.
"""

from os import getenv
from typing import Annotated, Any

from pydantic import BaseModel

from perdure import START, Agent, Context, Graph, Runtime, merge
from perdure.testing import ScriptedModel


class Claim(BaseModel):
    order: str
    cents: int


class Ticket(BaseModel):
    complaint: str
    claim: Claim = Claim(order="", cents=0)
    checks: Annotated[dict[str, bool], merge] = {}
    outcome: str = "declined"
    reply: str = ""


def send_money(claim: Claim) -> str:
    return f"refunded {claim.cents} cents on {claim.order}"


async def refund(state: Ticket, ctx: Context) -> Any:
    if await ctx.ask(f"Refund {state.claim}? Checks: {state.checks}", bool):
        return {"outcome": await ctx.step("refund", send_money, state.claim)}


triage = Agent("triage", getenv("MODEL") or ScriptedModel([{"order": "A1", "cents": 1200}], price=3), output=Claim)
writer = Agent("writer", getenv("MODEL") or ScriptedModel(["We have looked into your claim."], price=3))

graph = Graph("refund", Ticket, output="reply")
graph.add_node("triage", triage.as_node(prompt=lambda state: f"Find the claim: {state.complaint}", output="claim"))
graph.add_node("order", lambda state: {"checks": {"order exists": state.claim.order.startswith("A")}})
graph.add_node("policy", lambda state: {"checks": {"within policy": state.claim.cents <= 5000}})
graph.add_node("fraud", lambda state: {"checks": {"no sign of fraud": "gift card" not in state.complaint}})
graph.add_node("refund", refund)
graph.add_node("reply", writer.as_node(prompt=lambda state: f"Tell the customer: {state.outcome}", output="reply"))
graph.add_edge(START, "triage")
for check in ("order", "policy", "fraud"):
    graph.add_edge("triage", check)
    graph.add_edge(check, "refund")
graph.add_edge("refund", "reply")

if __name__ == "__main__":
    with Runtime(".perdure/refunds", [graph]) as rt:
        rt.recover()
        rt.run(graph, {"complaint": "My $12 teapot, order A1, came broken."})
        for question in rt.questions():
            run = rt.answer(question.id, input(f"{question.prompt} [y/n] ") == "y")
            print(run.state.outcome, run.output, run.usage, sep="\n")
