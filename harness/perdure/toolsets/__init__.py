"""Tools for agents that work for a long time. They are made of the same pieces that any toolset can use."""

from .memory import Memory
from .plan import Checklist, ChecklistStep, Plan

__all__ = ["Checklist", "ChecklistStep", "Memory", "Plan"]
