"""The HTTP API: its routes under /api, the health route, and the models that they take and return."""

from .health import HEALTH_PATH
from .models import Error, Failure
from .routes import API_ROUTERS, add_api

__all__ = ["API_ROUTERS", "HEALTH_PATH", "Error", "Failure", "add_api"]
