"""Checks stored runs against the present code, in memory."""

from .checks import rehearse

__all__ = ["rehearse"]
