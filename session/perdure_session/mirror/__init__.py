"""What a Runtime needs to copy its journal into history, and to erase from, repair, copy and merge histories."""

from .batch import Call, Entry, Spend
from .copying import copy_history, copy_tables, foreign_tables, is_empty
from .erasing import erase
from .merging import Merge, Step, deleted_name
from .mirror import Mirror
from .old_file import OldFile, earlier_run
from .repair import ReopeningStore, find_damage, replace_damaged

__all__ = [
    "Call",
    "Entry",
    "Merge",
    "Mirror",
    "OldFile",
    "ReopeningStore",
    "Spend",
    "Step",
    "copy_history",
    "copy_tables",
    "deleted_name",
    "earlier_run",
    "erase",
    "find_damage",
    "foreign_tables",
    "is_empty",
    "replace_damaged",
]
