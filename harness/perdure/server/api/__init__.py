"""The HTTP API: its routes under /api, the health route, and the models that they take and return."""

from .health import HEALTH_PATH
from .models import Error, Failure
from .routes import add_api

__all__ = ["HEALTH_PATH", "Error", "Failure", "add_api"]
