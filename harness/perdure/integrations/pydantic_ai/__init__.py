"""pydantic-ai: its agents made durable, and its models for Perdure's own agents. It needs the `pydantic-ai` extra."""

from ..versions import require as _require

_require("pydantic-ai")

from .durability import PerdureDurability  # noqa: E402
from .model import PydanticAIModel  # noqa: E402

__all__ = ["PerdureDurability", "PydanticAIModel"]
