"""The work itself: an agent that reads tickets, a refund that needs approval, and a nightly report."""

import re
from collections.abc import AsyncIterator
from os import getenv
from typing import Any

from outside import Bank, connect_to_bank, post_to_chat
from pydantic import BaseModel

from perdure import START, Agent, Context, Deny, Graph, ModelRequest, Notice, Outcome, RunInfo, current_step
from perdure.testing import ScriptedModel

BANK_KEYS = {"acme": "sk-acme-5f1c9d27", "globex": "sk-globex-b83e04a6"}  # yours would come from a vault
ESCALATE_AFTER = float(getenv("ESCALATE_AFTER") or 24 * 3600)  # seconds


class Refund(BaseModel):
    order: str
    cents: int


class Reply(BaseModel):
    text: str
    refund: Refund | None = None


class Ticket(BaseModel):
    message: str
    reply: Reply | None = None
    outcome: str | None = None


class Report(BaseModel):
    cents: int = 0


async def deps_for(run: RunInfo) -> AsyncIterator[Bank]:
    """Each run gets its own tenant's bank as `ctx.deps`. The key is never stored."""
    async with connect_to_bank(BANK_KEYS[run.labels["tenant"]]) as bank:
        yield bank


def notify(notice: Notice) -> None:
    tenant, question = notice.run.labels["tenant"], notice.question
    if question is None:
        post_to_chat(f"{tenant}-engineers", f"Run {notice.run.id} failed.")
    elif notice.kind == "asked":
        team = "managers" if question.prompt.startswith("Escalated") else "support"
        post_to_chat(f"{tenant}-{team}", f"{question.prompt} (question {question.id})")


def memory_of(tenant: str, user: str) -> tuple[str, ...]:
    return "customers", tenant, user


# A ticket.


async def instructions(ctx: Context) -> str:
    refunded = [item.key for item in await ctx.store.search(memory_of(**ctx.labels))]
    return (
        f"You are the support desk of {ctx.labels['tenant']}. Answer in {ctx.context['language']}. "
        f"Propose a refund for a broken order. Already refunded: {', '.join(refunded) or 'nothing'}."
    )


def script(request: ModelRequest) -> Reply:
    """Stands in for a model."""
    sorry = "Désolé." if "French" in request.instructions else "Sorry."
    order = re.search(r"\b[A-Z]\d+\b", request.messages[-1].content)
    if not order or order[0] in re.findall(r"\w+", request.instructions):
        return Reply(text=sorry)
    return Reply(text=sorry, refund=Refund(order=order[0], cents=1200))


async def refund(state: Ticket, ctx: Context) -> Any:
    if not (state.reply and (wanted := state.reply.refund)):
        return {"outcome": "no refund"}
    prompt = f"Refund {wanted.cents} cents on {wanted.order}?"
    try:
        approval = await ctx.approve("refund", dict(wanted), prompt=prompt, timeout=ESCALATE_AFTER)
    except TimeoutError:
        approval = await ctx.approve("refund", dict(wanted), prompt=f"Escalated: {prompt}")
    if isinstance(approval, Deny):
        return {"outcome": "declined"}

    def pay(order: str, cents: int) -> None:
        ctx.deps.pay(order, cents, reference=current_step().key)

    def find_payment(key: str) -> Outcome:
        """After a crash in the middle of `pay`, the bank says whether the money went."""
        went = any(payment["reference"] == key for payment in ctx.deps.payments())
        return Outcome.done() if went else Outcome.retry()

    approved = Refund.model_validate(approval.arguments)  # which the approver may have edited
    await ctx.step("pay", pay, approved.order, approved.cents, recover=find_payment)
    await ctx.store.put(memory_of(**ctx.labels), approved.order, approved.cents)
    return {"outcome": "refunded"}


agent = Agent("support", ScriptedModel(script), instructions, output=Reply)

ticket = Graph("ticket", Ticket)
ticket.add_node("read", agent.as_node(prompt=lambda state: state.message, output="reply"))
ticket.add_node("refund", refund)
ticket.add_edge(START, "read")
ticket.add_edge("read", "refund")


# The nightly job.


async def report(state: Report, ctx: Context) -> Any:
    cents = await ctx.step("add up", lambda: sum(each["cents"] for each in ctx.deps.payments()), idempotent=True)
    text = f"Refunds up to {ctx.scheduled_at:%Y-%m-%d}: {cents} cents."
    await ctx.step("post", post_to_chat, f"{ctx.labels['tenant']}-managers", text, idempotent=True)
    return {"cents": cents}


nightly = Graph("nightly", Report)
nightly.add_node("report", report)
nightly.add_edge(START, "report")
