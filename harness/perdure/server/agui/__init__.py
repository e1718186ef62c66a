"""The AG-UI protocol, with which an existing chat front end talks to an agent or a workflow."""

from .routes import agui_router

__all__ = ["agui_router"]
