"""Send a message to an agent that is already at work. It sees it at its next turn.

    python examples/message_to_agent.py

The model is scripted, so it needs no key. For a real one, pass model="anthropic:claude-sonnet-5-5" or the like.
"""

import tempfile
import threading

from perdure import Agent, Runtime, StepEvent
from perdure.testing import ScriptedModel, call

interrupted = threading.Event()


def search_trains(city: str) -> list[str]:
    """List today's departures."""
    interrupted.wait(30)  # stands for a slow service
    return ["08:10", "14:40"]


planner = Agent(
    "planner",
    model=ScriptedModel(
        [
            call(search_trains, city="Lyon"),
            lambda request: "Take the 14:40." if "afternoon" in request.messages[-1].content else "Take the 08:10.",
        ]
    ),
    tools=[search_trains],
    inbox="message",
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace, Runtime(workspace) as rt:
        for event in rt.stream(planner, "Find me a train to Lyon.", thread="trip"):
            if isinstance(event, StepEvent) and event.status == "started":
                rt.signal("trip", "message", "In the afternoon, please.")  # any process may send it
                interrupted.set()
        for message in rt.runs(thread="trip")[0].state.messages:
            print(f"{message.role}: {message.content or message.tool_calls[0].name}")
