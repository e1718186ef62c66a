"""The HTTP API and the inspector, as an ASGI app. It needs the `server` extra."""

from perdure_checkpoint.errors import MissingExtra

try:
    import fastapi as _fastapi  # noqa: F401
    import jinja2 as _jinja2  # noqa: F401
except ImportError as error:
    raise MissingExtra("The server", "server") from error

from .app import create_app
from .core import Access as Access
from .core import Caller

__all__ = ["Caller", "create_app"]
