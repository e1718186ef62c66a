from .committer import Committer, Group, Outcome
from .reading import (
    Following,
    Reading,
    damaged,
    intact_questions,
    is_intact,
    is_time,
    log,
    missing_child,
    open_mail,
    require_question,
    require_row,
    require_status,
)
from .writer import Journal, Position, make_snapshot

__all__ = [
    "Committer",
    "Following",
    "Group",
    "Journal",
    "Outcome",
    "Position",
    "Reading",
    "damaged",
    "intact_questions",
    "is_intact",
    "is_time",
    "log",
    "make_snapshot",
    "missing_child",
    "open_mail",
    "require_question",
    "require_row",
    "require_status",
]
