"""The inspector: its pages, with their templates, forms and drawings."""

from .rendering import render, redirect
from .routes import PAGE_ROUTERS, add_inspector

__all__ = ["PAGE_ROUTERS", "add_inspector", "page", "redirect"]
