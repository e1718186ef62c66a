"""Tools: how a function is described to a model, checked, approved and called as a step."""

from .definition import (
    TOOL_NAME,
    ApprovalMode,
    Tool,
    ToolOptions,
    Toolset,
    answer_call,
    context_for,
    declare_stored_types,
    name_of_tool,
    option_error,
    tool,
)
from .parameters import Approval, SchemaWithoutTitles
from .results import as_text, plain
from .toolbox import Offer, Toolbox

__all__ = [
    "TOOL_NAME",
    "Approval",
    "ApprovalMode",
    "Offer",
    "SchemaWithoutTitles",
    "Tool",
    "ToolOptions",
    "Toolbox",
    "Toolset",
    "answer_call",
    "as_text",
    "context_for",
    "declare_stored_types",
    "name_of_tool",
    "option_error",
    "plain",
    "tool",
]
