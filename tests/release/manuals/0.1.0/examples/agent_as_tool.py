"""One agent calls another as a tool. The inner agent's approval surfaces on the outer run.

    python examples/agent_as_tool.py

The models are scripted, so it needs no key. For a real one, pass model="anthropic:claude-sonnet-5-5" or the like.
"""

import tempfile

from perdure import Agent, Runtime, tool
from perdure.testing import ScriptedModel, call


@tool(approval=True)
def issue_refund(order: str, cents: int) -> str:
    """Pay money back to the customer."""
    return f"{cents} cents refunded on {order}"


billing = Agent(
    "billing",
    model=ScriptedModel([call(issue_refund, order="A1", cents=1200), lambda request: request.messages[-1].content]),
    description="Issues refunds. Tell it the order and the amount.",
    tools=[issue_refund],
)
support = Agent(
    "support",
    model=ScriptedModel(
        [
            call(billing, task="Refund order A1 in full: $12."),
            lambda request: f"Sorry about the teapot. Billing says: {request.messages[-1].content}.",
        ]
    ),
    instructions="Help the customer. Leave money to billing.",
    tools=[billing],
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        (question,) = rt.run(support, "My $12 teapot, order A1, came broken.").questions
        print(f"{rt.get(question.run_id).graph} asks: {question.prompt} (this script says yes)")
        print(rt.answer(question.id, True).output)
