"""What a user defines: the graph builder, and the checked plan and shape that the engine runs."""

from .builder import Graph, OnFailure
from .langgraph_hints import OF_THE_PACKAGE
from .lost_replies import lost_reply
from .nesting import NodeFunction, Update, into, writing
from .plan import Node, Plan, Steering, choices, is_async, takes, unwrapped
from .retry import Retry, covers, names, retry_at
from .routing import END, START, Command, Send
from .shape import Shape, load_networkx, networkx_is_loaded
from .undos import RecordedUndo, Undo, find_undo, module_of

__all__ = [
    "END",
    "OF_THE_PACKAGE",
    "START",
    "Command",
    "Graph",
    "Node",
    "NodeFunction",
    "OnFailure",
    "Plan",
    "RecordedUndo",
    "Retry",
    "Send",
    "Shape",
    "Steering",
    "Undo",
    "Update",
    "choices",
    "covers",
    "find_undo",
    "into",
    "is_async",
    "load_networkx",
    "lost_reply",
    "module_of",
    "names",
    "networkx_is_loaded",
    "retry_at",
    "takes",
    "unwrapped",
    "writing",
]
