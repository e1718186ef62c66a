"""Makes other frameworks' agents durable. Each framework has a module here, which is built on `AgentRun`."""

from .bodies import stop_if_lost
from .calls import Call, Reply, Result
from .runs import AgentRun
from .settings import ToolSettings

__all__ = ["AgentRun", "Call", "Reply", "Result", "ToolSettings", "stop_if_lost"]
