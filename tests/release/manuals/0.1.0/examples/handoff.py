"""A triage agent hands a conversation to a specialist, who keeps it until handing it back.

    python examples/handoff.py

The models are scripted, so it needs no key. For a real one, pass model="anthropic:claude-sonnet-5-5" or the like.
"""

import tempfile

from perdure import Agent, Runtime
from perdure.testing import ScriptedModel, call

billing = Agent(
    "billing",
    model=ScriptedModel(["Which invoice?", "I have voided the second charge.", call("transfer_to_triage")]),
    instructions="Settle billing problems. Hand anything else back to triage.",
    description="Handles invoices and charges.",
)
triage = Agent(
    "triage",
    model=ScriptedModel([call("transfer_to_billing"), "We open at nine."]),
    instructions="Answer general questions, and hand the rest to a specialist.",
    handoffs=[billing],
)
billing.add_handoff(triage)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        for text in ["I was charged twice.", "Invoice 88.", "Thanks. When do you open?"]:
            run = rt.run(triage, text, thread="customer-17")
            print(f"customer: {text}\n{run.state.agent}: {run.output}")
