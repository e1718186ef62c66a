"""The user's objects that tools work on: a run's context, and what the tools close over.

pictures   copies of them to compare
closures   which variables belong to the node, and whether two agents have alike tools
changes    records what a call changes in them, and changes it again
"""

from .changes import ChangeLog, Loss, ToolChanges, is_within, places_changed, values_set
from .closures import Closures, Makeup, this_try
from .pictures import Branch, picture_of

__all__ = [
    "Branch",
    "ChangeLog",
    "Closures",
    "Loss",
    "Makeup",
    "ToolChanges",
    "is_within",
    "picture_of",
    "places_changed",
    "this_try",
    "values_set",
]
