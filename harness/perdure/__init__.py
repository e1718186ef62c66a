"""Durable multi-agent workflows: no lost work, and no silent repeat."""

from perdure_checkpoint._errors import (
    AlreadyAnswered,
    CorruptJournal,
    InvalidInput,
    MissingExtra,
    NewerFormat,
    NotFound,
    NotStorable,
    PerdureError,
    StorageError,
    ThreadBusy,
)
from perdure_checkpoint._frozen import ReadOnlyState
from perdure_graph._builder import Graph
from perdure_graph._context import Context, SyncContext
from perdure_graph._errors import (
    ConflictingUpdate,
    GraphError,
    IncompatibleGraph,
    Interrupted,
    LimitExceeded,
    ReplayMismatch,
    RunFailed,
    StepFailed,
)
from perdure_graph._events import CustomEvent, Event, QuestionEvent, RunEvent, StepEvent, TaskEvent
from perdure_graph._limits import Limits, Usage
from perdure_graph._questions import Approve, Deny, Outcome, Question
from perdure_graph._reducers import add, append, merge
from perdure_graph._retry import Retry
from perdure_graph._routing import END, START, Command, Send
from perdure_graph._run import Run
from perdure_graph._steps import current_step

from ._agents._agent import Agent
from ._agents._messages import Image, Message, TokenUsage, ToolCall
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
from ._agents._tools import OutcomeUnknown, Tool, Toolset, tool
from ._blocking import Runtime
from ._mcp import MCPTools
from ._models import AnthropicModel, FallbackModel, OpenAIChatModel, OpenAIModel, Price, RateLimit
from ._runtime import AsyncRuntime
from ._time_travel import Checkpoint
from ._upkeep import Problem

__all__ = [
    "END",
    "START",
    "Agent",
    "AgentState",
    "AlreadyAnswered",
    "AnthropicModel",
    "Approve",
    "AsyncRuntime",
    "Checkpoint",
    "Command",
    "ConflictingUpdate",
    "Context",
    "ContextOverflow",
    "CorruptJournal",
    "CustomEvent",
    "Delta",
    "Deny",
    "Event",
    "FallbackModel",
    "Graph",
    "GraphError",
    "Image",
    "IncompatibleGraph",
    "Interrupted",
    "InvalidInput",
    "InvalidOutput",
    "LimitExceeded",
    "Limits",
    "MCPTools",
    "Message",
    "Middleware",
    "MissingExtra",
    "Model",
    "ModelError",
    "ModelRefused",
    "ModelReply",
    "ModelRequest",
    "NewerFormat",
    "NotFound",
    "NotStorable",
    "OpenAIChatModel",
    "OpenAIModel",
    "Outcome",
    "OutcomeUnknown",
    "PerdureError",
    "Price",
    "Problem",
    "Question",
    "QuestionEvent",
    "RateLimit",
    "ReadOnlyState",
    "ReplayMismatch",
    "ReplyTruncated",
    "Retry",
    "Run",
    "RunEvent",
    "RunFailed",
    "Runtime",
    "Send",
    "StepEvent",
    "StepFailed",
    "StorageError",
    "SyncContext",
    "TaskEvent",
    "ThreadBusy",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "Toolset",
    "Usage",
    "add",
    "append",
    "current_step",
    "incomplete_reply",
    "merge",
    "tool",
]
