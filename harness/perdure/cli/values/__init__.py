"""Turns what people type, pipe in or save in a file into values."""

from .arguments import (
    decoded,
    parse_context,
    parse_namespace,
    parse_yes_no,
    read_argument,
    read_for_agent,
    read_for_schema,
    read_json,
    read_json_or_text,
    read_object,
)
from .options import HavingLabels, parse_caps, parse_labels, parse_moment, parse_seconds

__all__ = [
    "HavingLabels",
    "decoded",
    "parse_caps",
    "parse_context",
    "parse_labels",
    "parse_moment",
    "parse_namespace",
    "parse_seconds",
    "parse_yes_no",
    "read_argument",
    "read_for_agent",
    "read_for_schema",
    "read_json",
    "read_json_or_text",
    "read_object",
]
