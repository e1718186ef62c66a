"""Tools: how a function is described to a model, checked, approved and called as a step."""

from .definition import (
    TOOL_NAME,
    ApprovalMode,
    Tool,
    Toolset,
    answer_call,
    context_for,
    declare_stored_types,
    name_of_tool,
    tool,
)
from .descriptions import SchemaWithoutTitles
from .input_requests import InputRequest, InputRequired, Resumed
from .lost_replies import raise_if_lost
from .model_json import TypedReader, parse_arguments
from .options import ToolOptions, option_error
from .parameters import Approval, FromSchema, check_approval_rule, rule_arguments
from .results import ToolError, as_text, for_model, message_fields, plain
from .toolbox import Offer, Toolbox

__all__ = [
    "TOOL_NAME",
    "Approval",
    "ApprovalMode",
    "FromSchema",
    "InputRequest",
    "InputRequired",
    "Offer",
    "Resumed",
    "SchemaWithoutTitles",
    "Tool",
    "ToolError",
    "ToolOptions",
    "Toolbox",
    "Toolset",
    "TypedReader",
    "answer_call",
    "as_text",
    "check_approval_rule",
    "context_for",
    "declare_stored_types",
    "for_model",
    "message_fields",
    "name_of_tool",
    "option_error",
    "parse_arguments",
    "plain",
    "raise_if_lost",
    "rule_arguments",
    "tool",
]
