"""The one place where agents use the engine's private parts."""

from .internals import (
    StoredCall,
    StoredRun,
    StoredRuns,
    StoredTask,
    ToolUse,
    approve_with_check,
    failed_with,
    has_asked_approval,
    has_reducer,
    observe_model_call,
    pure_step,
    spend_on_every_try,
    step_key_was_read,
    sync_context,
    tool_step,
    without_secrets,
)

__all__ = [
    "StoredCall",
    "StoredRun",
    "StoredRuns",
    "StoredTask",
    "ToolUse",
    "approve_with_check",
    "failed_with",
    "has_asked_approval",
    "has_reducer",
    "observe_model_call",
    "pure_step",
    "spend_on_every_try",
    "step_key_was_read",
    "sync_context",
    "tool_step",
    "without_secrets",
]
