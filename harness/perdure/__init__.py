"""Durable multi-agent workflows: no lost work, and no silent repeat."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from perdure_checkpoint.codec import ReadOnlyState
from perdure_checkpoint.errors import (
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
from perdure_checkpoint.errors import name_errors as _name_errors
from perdure_graph.calls import StepInfo, current_step
from perdure_graph.definition import END, START, Command, Graph, Retry, Send
from perdure_graph.engine import RunInfo
from perdure_graph.errors import (
    ConflictingUpdate,
    CrashLimit,
    GraphError,
    IncompatibleGraph,
    Interrupted,
    LimitExceeded,
    OutcomeUnknown,
    ReplayMismatch,
    StepFailed,
)
from perdure_graph.functions import StepFunction, Workflow, step, workflow
from perdure_graph.progress import CustomEvent, Event, QuestionEvent, RunEvent, StepEvent, TaskEvent
from perdure_graph.runs import (
    Answer,
    Approve,
    Deny,
    LateOutcome,
    Limits,
    Outcome,
    Question,
    Run,
    RunFailed,
    StepInDoubt,
    Usage,
)
from perdure_graph.state import add, append, merge

from .context import Context, SyncContext, current_context
from .runtime import AsyncRuntime, Checkpoint, Notice, Problem, Runtime
from .telemetry import instrument
from .workers import Schedule

_name_errors(__name__, globals().values())

# These names load on first use, so that a graph with no agent does not pay for them.
if _TYPE_CHECKING:
    from perdure_session.tools import ToolSpec

    from .agents import (
        Agent,
        AgentState,
        AnthropicModel,
        ContextOverflow,
        Delta,
        FallbackModel,
        Image,
        InvalidOutput,
        MCPTools,
        Message,
        Middleware,
        Model,
        ModelCall,
        ModelError,
        ModelRefused,
        ModelReply,
        ModelRequest,
        OpenAIChatModel,
        OpenAIModel,
        Price,
        RateLimit,
        RawBlocks,
        ReplyTruncated,
        StopReason,
        TokenUsage,
        Tool,
        ToolCall,
        ToolOptions,
        Toolset,
        incomplete_reply,
        tool,
    )
else:

    def __getattr__(name: str) -> _Any:
        if name not in __all__:
            from perdure_graph.definition import OF_THE_PACKAGE

            if name in OF_THE_PACKAGE:  # `from perdure import name` would hide an AttributeError's message
                raise ImportError(f"Perdure has no {name}. {OF_THE_PACKAGE[name]}", name=__name__)
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        module = import_module("perdure_session.tools" if name == "ToolSpec" else "perdure.agents")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


__all__ = [
    "END",
    "START",
    "Agent",
    "AgentState",
    "AlreadyAnswered",
    "Answer",
    "AnthropicModel",
    "Approve",
    "AsyncRuntime",
    "Checkpoint",
    "Command",
    "ConflictingUpdate",
    "Context",
    "ContextOverflow",
    "CorruptJournal",
    "CrashLimit",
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
    "LateOutcome",
    "LimitExceeded",
    "Limits",
    "MCPTools",
    "Message",
    "Middleware",
    "MissingExtra",
    "Model",
    "ModelCall",
    "ModelError",
    "ModelRefused",
    "ModelReply",
    "ModelRequest",
    "NewerFormat",
    "NotFound",
    "NotStorable",
    "Notice",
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
    "RawBlocks",
    "ReadOnlyState",
    "ReplayMismatch",
    "ReplyTruncated",
    "Retry",
    "Run",
    "RunEvent",
    "RunFailed",
    "RunInfo",
    "Runtime",
    "Schedule",
    "Send",
    "StepEvent",
    "StepFailed",
    "StepFunction",
    "StepInDoubt",
    "StepInfo",
    "StopReason",
    "StorageError",
    "SyncContext",
    "TaskEvent",
    "ThreadBusy",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolOptions",
    "ToolSpec",
    "Toolset",
    "Usage",
    "Workflow",
    "add",
    "append",
    "current_context",
    "current_step",
    "incomplete_reply",
    "instrument",
    "merge",
    "step",
    "tool",
    "workflow",
]
