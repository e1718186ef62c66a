"""What a Runtime needs to copy its journal into history, to erase threads from it, and to repair its file."""

from .mirror import Call, Entry, Mirror
from .repair import ReopeningStore, find_damage, replace_damaged

__all__ = ["Call", "Entry", "Mirror", "ReopeningStore", "find_damage", "replace_damaged"]
