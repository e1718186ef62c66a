"""The inspector: its pages, with their templates, forms and drawings."""

from .rendering import redirect, render
from .routes import PAGE_ROUTERS, add_inspector

__all__ = ["PAGE_ROUTERS", "add_inspector", "redirect", "render"]
