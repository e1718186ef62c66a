"""LangChain's `create_agent`. It needs the `langchain` extra."""

from ..versions import require as _require

_require("langchain")

from .middleware import PerdureMiddleware  # noqa: E402

__all__ = ["PerdureMiddleware"]
