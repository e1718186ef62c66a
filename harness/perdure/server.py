"""The HTTP API and the inspector, as an ASGI app. It needs the `server` extra."""

from perdure_checkpoint._errors import MissingExtra

try:
    import fastapi as _fastapi  # noqa: F401
    import jinja2 as _jinja2  # noqa: F401
except ImportError as error:
    raise MissingExtra("The server", "server") from error

from ._server._app import create_app

__all__ = ["create_app"]
