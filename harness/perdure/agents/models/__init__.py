"""Models behind the providers' APIs. An SDK is imported when a model that needs it is first checked or called."""

from .anthropic import AnthropicModel
from .chat import OpenAIChatModel
from .fallback import FallbackModel
from .prices import Price
from .provider import ProviderModel
from .rate_limit import RateLimit
from .resolve import resolve
from .responses import OpenAIModel

__all__ = [
    "AnthropicModel",
    "FallbackModel",
    "OpenAIChatModel",
    "OpenAIModel",
    "Price",
    "ProviderModel",
    "RateLimit",
    "resolve",
]
