"""The public names that load on first use, so that a graph with no agent does not pay for them."""

from perdure_checkpoint._tools import ToolSpec

from ._agents._agent import Agent
from ._agents._messages import Image, Message, RawBlocks, StopReason, TokenUsage, ToolCall
from ._agents._middleware import Middleware
from ._agents._model import (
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
from ._agents._state import AgentState
from ._agents._streaming import incomplete_reply
from ._agents._tools import Tool, ToolOptions, Toolset, tool
from ._mcp import MCPTools
from ._models import AnthropicModel, FallbackModel, OpenAIChatModel, OpenAIModel, Price, RateLimit
from ._naming import name_errors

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
