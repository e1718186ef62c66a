"""Four agents handle a refund. Only the models' words are scripted."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel

from .. import (
    START,
    Agent,
    Context,
    Graph,
    Middleware,
    ModelReply,
    ModelRequest,
    SyncContext,
    append,
    current_step,
    tool,
)
from ..testing import ScriptedModel, call
from .bank import Bank

COMPLAINT = "My kettle arrived broken. Order A-1042."


@dataclass(frozen=True)
class Services:
    bank: Bank
    model_log: Path

    @staticmethod
    def beside(workspace: Path, *, replies: bool = True) -> "Services":
        return Services(Bank(workspace / "bank-ledger.jsonl", replies), workspace / "model-calls.txt")


class Ticket(BaseModel):
    complaint: str
    findings: Annotated[list[tuple[str, str]], append] = []  # each with the agent that made it


def look_up_order(order: str) -> dict[str, Any]:
    """Find what was bought, and when."""
    return {"order": order, "item": "kettle", "cents": 4900, "days_since_delivery": 3}


@tool(approval=True)
def issue_refund(order: str, cents: int, ctx: SyncContext) -> str:
    """Pay money back to the customer, and return the bank's receipt."""
    services: Services = ctx.deps
    return services.bank.refund(order, cents, reference=current_step().key)


class LogModelCalls(Middleware):
    """Keeps a record outside the journal, by which the demo can tell whether a call was made twice."""

    async def model(
        self, request: ModelRequest, proceed: Callable[[ModelRequest], Awaitable[ModelReply]], ctx: Context
    ) -> ModelReply:
        with ctx.deps.model_log.open("a") as file:
            file.write(f"{request.instructions} (turn {request.turn})\n")
        return await proceed(request)


def _after_payment(request: ModelRequest) -> str:
    result = request.messages[-1]
    if result.tool_is_error:
        return "The refund was not approved, so nothing was paid."
    return f"We have refunded $49.00. Your receipt is {result.content}."


refund = Graph("refund", Ticket)


def _add_agent(name: str, instructions: str, script: list[Any], *tools: Callable[..., Any]) -> None:
    agent = Agent(name, ScriptedModel(script), instructions, tools, middleware=[LogModelCalls()])
    node = agent.as_node(
        prompt=lambda ticket: "\n".join([ticket.complaint, *(text for _, text in ticket.findings)]),
        output=lambda run: {"findings": [(name, run.output)]},
    )
    refund.add_node(name, node)


_add_agent(
    "triage",
    "Find the order.",
    [call(look_up_order, order="A-1042"), "A $49.00 kettle, delivered 3 days ago."],
    look_up_order,
)
_add_agent("policy", "Apply the refund policy.", ["Damaged within 30 days: a full refund is due."])
_add_agent("fraud", "Look for signs of fraud.", ["The customer's first claim. Nothing unusual."])
_add_agent(
    "payments", "Pay what is due.", [call(issue_refund, order="A-1042", cents=4900), _after_payment], issue_refund
)
refund.add_edge(START, "triage")
for reviewer in ("policy", "fraud"):
    refund.add_edge("triage", reviewer)
    refund.add_edge(reviewer, "payments")
