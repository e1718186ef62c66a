"""The agent's graph, which calls a model and its tools in turn."""

from .agent import Agent, model_of
from .jobs import why_call_cannot_run
from .middleware import Middleware
from .notes import NOT_BEGUN, NOT_FINISHED, STILL_IN_DOUBT
from .state import AgentState

__all__ = [
    "NOT_BEGUN",
    "NOT_FINISHED",
    "STILL_IN_DOUBT",
    "Agent",
    "AgentState",
    "Middleware",
    "model_of",
    "why_call_cannot_run",
]
