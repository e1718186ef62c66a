"""How the command line and the server both show values, and the words in which both take answers."""

from .actions import ACTIONS, reply_for
from .defaults import DEFAULTS, defaults_of
from .plain_json import JSON_TYPES, json_text, plain, shape_json
from .text import WHY_HOLDING, counted, one_line, revealed, revealed_prose, safe, split_at_matches

__all__ = [
    "ACTIONS",
    "DEFAULTS",
    "JSON_TYPES",
    "WHY_HOLDING",
    "counted",
    "defaults_of",
    "json_text",
    "one_line",
    "plain",
    "reply_for",
    "revealed",
    "revealed_prose",
    "safe",
    "shape_json",
    "split_at_matches",
]
