"""Makes other frameworks' agents durable. Each framework has a module here, which is built on `AgentRun`."""

from .runs import AgentRun, Call, Reply, Result, stop_if_lost
from .settings import ToolSettings

__all__ = ["AgentRun", "Call", "Reply", "Result", "ToolSettings", "stop_if_lost"]
