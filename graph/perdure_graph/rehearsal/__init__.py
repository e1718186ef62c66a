"""Checks stored runs against the present code, in memory."""

from .checks import rehearse, tree_of, waiting_tasks

__all__ = ["rehearse", "tree_of", "waiting_tasks"]
