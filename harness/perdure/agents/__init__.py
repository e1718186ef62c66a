"""Agents and tools, built from the same nodes, steps and questions that users get.

Imports run one way: `loop`, then `providers`, `mcp` and `requests`, then `tools`, then `conversation` and `engine`.
"""

from .conversation import (
    ContextOverflow,
    Delta,
    Image,
    InvalidOutput,
    Message,
    Model,
    ModelError,
    ModelRefused,
    ModelReply,
    ModelRequest,
    RawBlocks,
    ReplyTruncated,
    StopReason,
    TokenUsage,
    ToolCall,
    incomplete_reply,
    stop_reason_of,
    tokens_in,
)
from .engine import ToolUse
from .loop import Agent, AgentState, Middleware, model_of
from .mcp import MCPTools
from .providers import (
    AnthropicModel,
    FallbackModel,
    OpenAIChatModel,
    OpenAIModel,
    Price,
    ProviderModel,
    RateLimit,
    author_of,
    first_choice,
    settings_of,
)
from .requests import ModelCall, read_model_calls
from .tools import Tool, ToolOptions, Toolset, name_of_tool, plain, tool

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
    "ModelCall",
    "ModelError",
    "ModelRefused",
    "ModelReply",
    "ModelRequest",
    "OpenAIChatModel",
    "OpenAIModel",
    "Price",
    "ProviderModel",
    "RateLimit",
    "RawBlocks",
    "ReplyTruncated",
    "StopReason",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolOptions",
    "ToolUse",
    "Toolset",
    "author_of",
    "first_choice",
    "incomplete_reply",
    "model_of",
    "name_of_tool",
    "plain",
    "read_model_calls",
    "settings_of",
    "stop_reason_of",
    "tokens_in",
    "tool",
]
