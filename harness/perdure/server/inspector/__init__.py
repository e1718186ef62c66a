"""The inspector: its pages, with their templates, forms and drawings."""

from .rendering import page, redirect
from .routes import add_inspector

__all__ = ["add_inspector", "page", "redirect"]
