"""What the API and the inspector both stand on: access, errors, requests, and reading and steering runs."""

from .access import Access, Authenticate, set_cookie
from .activity import BY_URGENCY, NodeStatus, RunActivity, Span, TaskActivity
from .answers import Answer, first_answer, reply_to
from .internals import converts_input, is_agent, shape_of
from .problems import KINDS, Code, Problem, problem_of
from .requests import MAX_BODY, Cursor, Filter, Form, Given, Id, Name, Namespace, parse_json, read_body
from .shutdown import host_stopping
from .site import Site, TheSite, even_if_failed, offset_in, page_of, parts_in

__all__ = [
    "BY_URGENCY",
    "KINDS",
    "MAX_BODY",
    "Access",
    "Answer",
    "Authenticate",
    "Code",
    "Cursor",
    "Filter",
    "Form",
    "Given",
    "Id",
    "Name",
    "Namespace",
    "NodeStatus",
    "Problem",
    "RunActivity",
    "Site",
    "Span",
    "TaskActivity",
    "TheSite",
    "converts_input",
    "even_if_failed",
    "first_answer",
    "host_stopping",
    "is_agent",
    "offset_in",
    "page_of",
    "parse_json",
    "parts_in",
    "problem_of",
    "read_body",
    "reply_to",
    "set_cookie",
    "shape_of",
]
