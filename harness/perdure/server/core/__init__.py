"""What the API and the inspector both stand on: access, errors, requests, and reading and steering runs."""

from .access import Access, Authenticate, set_cookie
from .activity import BY_URGENCY, NodeStatus, RunActivity, Span, TaskActivity, TaskStatus
from .agent_runs import checklist_of, model_call_of, recent_checklist_of, reply_so_far, runs_by_tool_call
from .answers import Answer, closed_questions, first_answer, reply_to
from .callers import Caller
from .internals import input_schema, is_agent, is_workflow, shape_of, was_undone
from .permissions import Permissions, authorize, needs
from .problems import KINDS, Code, Problem, RepeatedAnswer, problem_of
from .requests import (
    MAX_BODY,
    NO_NUL,
    Cursor,
    Filter,
    Form,
    Id,
    LabelFilter,
    Labels,
    Name,
    Namespace,
    Ordinal,
    RequestBody,
    parse_json,
    parse_labels,
    read_body,
)
from .site import QuestionFilters, Site, SiteDep, next_offset, not_allowed, page_of, parse_offset, site_of
from .streaming import server_sent

__all__ = [
    "BY_URGENCY",
    "KINDS",
    "MAX_BODY",
    "NO_NUL",
    "Access",
    "Answer",
    "Authenticate",
    "Caller",
    "Code",
    "Cursor",
    "Filter",
    "Form",
    "Id",
    "LabelFilter",
    "Labels",
    "Name",
    "Namespace",
    "NodeStatus",
    "Ordinal",
    "Permissions",
    "Problem",
    "QuestionFilters",
    "RepeatedAnswer",
    "RequestBody",
    "RunActivity",
    "Site",
    "SiteDep",
    "Span",
    "TaskActivity",
    "TaskStatus",
    "authorize",
    "checklist_of",
    "closed_questions",
    "first_answer",
    "input_schema",
    "is_agent",
    "is_workflow",
    "model_call_of",
    "needs",
    "next_offset",
    "not_allowed",
    "page_of",
    "parse_json",
    "parse_labels",
    "parse_offset",
    "problem_of",
    "read_body",
    "recent_checklist_of",
    "reply_so_far",
    "reply_to",
    "runs_by_tool_call",
    "server_sent",
    "set_cookie",
    "shape_of",
    "site_of",
    "was_undone",
]
