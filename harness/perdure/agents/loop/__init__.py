"""The agent's graph, which calls a model and its tools in turn."""

from .agent import Agent, model_of
from .middleware import Middleware
from .state import AgentState

__all__ = ["Agent", "AgentState", "Middleware", "model_of"]
