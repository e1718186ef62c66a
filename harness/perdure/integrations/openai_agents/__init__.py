"""The OpenAI Agents SDK. It needs the `openai-agents` extra."""

from ..versions import require as _require

_require("openai-agents")

from .runner import durable  # noqa: E402

__all__ = ["durable"]
