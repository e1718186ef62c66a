"""Shared by the tests of MCP."""

from perdure import Agent
from perdure.testing import ScriptedModel


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def results(run):
    return [(message.content, message.tool_is_error) for message in run.state.messages if message.role == "tool"]


def clerk(tools, *calls, name="clerk"):
    """An agent that makes these calls at once, and then answers."""
    return Agent(name, ScriptedModel(lambda request: "Done." if request.turn else list(calls)), tools=[tools])
