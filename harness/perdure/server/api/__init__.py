"""The HTTP API: its routes under /api, and the models that they take and return."""

from .models import Error, Failure
from .routes import add_api

__all__ = ["Error", "Failure", "add_api"]
