"""The public names that load on first use, so that a graph with no agent does not pay for them."""

from perdure_session.tools import ToolSpec

from .agents.agent import Agent
from .agents.mcp import MCPTools
from .agents.messages import Image, Message, RawBlocks, StopReason, TokenUsage, ToolCall
from .agents.middleware import Middleware
from .agents.model import (
    ContextOverflow,
    Delta,
    InvalidOutput,
    Model,
    ModelError,
    ModelRefused,
    ModelReply,
    ModelRequest,
    ReplyTruncated,
)
from .agents.models import AnthropicModel, FallbackModel, OpenAIChatModel, OpenAIModel, Price, RateLimit
from .agents.state import AgentState
from .agents.streaming import incomplete_reply
from .agents.tools import Tool, ToolOptions, Toolset, tool
from .naming import name_errors

name_errors("perdure", globals().values())

__all__ = [
    "Agent",
    "AgentState",
    "AnthropicModel",
    "ContextOverflow",
    "Delta",
    "FallbackModel",
    "Image",
    "InvalidOutput",
    "MCPTools",
    "Message",
    "Middleware",
    "Model",
    "ModelError",
    "ModelRefused",
    "ModelReply",
    "ModelRequest",
    "OpenAIChatModel",
    "OpenAIModel",
    "Price",
    "RateLimit",
    "RawBlocks",
    "ReplyTruncated",
    "StopReason",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolOptions",
    "ToolSpec",
    "Toolset",
    "incomplete_reply",
    "tool",
]
