"""A refund desk: an agent reads the complaint, three checks run at once, you approve, it pays, and an agent replies.

    python examples/refund.py

Kill it at the question and start it again: the earlier ticket is still in the inbox, beside a new one. The models are
scripted, unless MODEL names a real one, such as anthropic:claude-sonnet-5-5.
"""

from asyncio import gather
from os import getenv

from pydantic import BaseModel

from perdure import Agent, Context, Runtime, step, workflow
from perdure.testing import ScriptedModel


class Claim(BaseModel):
    order: str
    cents: int


triage = Agent("triage", getenv("MODEL") or ScriptedModel([{"order": "A1", "cents": 1200}], price=3), output=Claim)
writer = Agent("writer", getenv("MODEL") or ScriptedModel(["We have looked into your claim."], price=3))


@step
async def check(rule: str, claim: Claim, text: str) -> tuple[str, bool]:
    return rule, {"order": claim.order[0] == "A", "policy": claim.cents <= 5000, "fraud": "gift card" not in text}[rule]


@step
async def send_money(claim: Claim) -> str:
    return f"refunded {claim.cents} cents on {claim.order}"


@workflow
async def refund(complaint: str, ctx: Context) -> str:
    claim = (await ctx.run(triage, f"Find the claim: {complaint}")).output
    passed = dict(await gather(*(check(rule, claim, complaint) for rule in ("order", "policy", "fraud"))))
    outcome = await send_money(claim) if await ctx.ask(f"Refund {claim}? Checks: {passed}", bool) else "declined"
    return f"{outcome}. " + (await ctx.run(writer, f"Tell the customer: {outcome}")).output


if __name__ == "__main__":
    with Runtime(".perdure/refunds", [refund]) as rt:
        rt.recover()
        rt.run(refund, {"complaint": "My $12 teapot, order A1, came broken."})
        for question in rt.questions():
            run = rt.answer(question.id, input(f"{question.prompt} [y/n] ") == "y")
            print(run.output, run.usage, sep="\n")
