"""A support bot with two kinds of memory, which asks before a large refund.

    python examples/support_bot.py

A thread is one conversation, and is named CUSTOMER/TICKET. What the bot learns of a customer goes in the store, and
their other threads see it too. It is also an app for the command line:

    perdure --app examples/support_bot.py run support "Call me Ada." --thread ada/1

The model is scripted, unless MODEL names a real one, such as anthropic:claude-sonnet-5-5.
"""

import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import replace
from os import getenv

from perdure import Agent, Context, Middleware, ModelReply, ModelRequest, Runtime, ToolCall, tool
from perdure.testing import ScriptedModel, call


def memory_of(ctx: Context) -> tuple[str, str]:
    return "customers", ctx.thread.partition("/")[0]


@tool(idempotent=True)
async def remember(topic: str, fact: str, ctx: Context) -> str:
    """Keep a lasting fact about this customer, in place of any earlier one on the topic."""
    await ctx.store.put(memory_of(ctx), topic, fact)
    return "Noted."


@tool(approval=lambda cents: cents > 5000)
def issue_refund(order: str, cents: int) -> str:
    """Pay money back to the customer."""
    return f"Refunded {cents} cents on {order}."


class Recall(Middleware):
    """Adds what is known of the customer to each request. The thread keeps only the agent's own instructions."""

    async def model(
        self, request: ModelRequest, proceed: Callable[[ModelRequest], Awaitable[ModelReply]], ctx: Context
    ) -> ModelReply:
        facts = [f"{item.key}: {item.value}" for item in await ctx.store.search(memory_of(ctx))]
        return await proceed(replace(request, instructions="\n".join([request.instructions, *facts])))


def script(request: ModelRequest) -> str | ToolCall:
    last, name = request.messages[-1], request.instructions.partition("\nname: ")[2] or "there"
    if last.role == "tool":
        return f"Hello {name}. {last.content}"
    if last.content.startswith("Call me"):
        return call(remember, topic="name", fact=last.content.split()[-1].rstrip("."))
    if "refund" in last.content:
        return call(issue_refund, order="A1", cents=9000)
    return f"Hello {name}. You began with: {request.messages[0].content}"


support = Agent(
    "support",
    getenv("MODEL") or ScriptedModel(script),
    "You are a tea shop's support. Be brief, and remember lasting facts about the customer. You know these:",
    tools=[remember, issue_refund],
    middleware=[Recall()],
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        for thread, text in [
            ("ada/1", "Call me Ada."),
            ("ada/2", "Please refund order A1, all $90."),
            ("ada/2", "What did I ask for?"),
            ("bo/1", "Who am I?"),
        ]:
            print(f"{thread}> {text}")
            run = rt.run(support, text, thread=thread)
            while run.questions:
                print(f"{run.questions[0].prompt} (this script says yes)")
                run = rt.answer(run.questions[0].id, True)
            print(run.output)
