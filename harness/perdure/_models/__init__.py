"""Models behind the providers' APIs. An SDK is imported when a model that needs it is first checked or called."""

from ._anthropic import AnthropicModel
from ._chat import OpenAIChatModel
from ._fallback import FallbackModel
from ._prices import Price
from ._rate_limit import RateLimit
from ._resolve import resolve
from ._responses import OpenAIModel

__all__ = ["AnthropicModel", "FallbackModel", "OpenAIChatModel", "OpenAIModel", "Price", "RateLimit", "resolve"]
