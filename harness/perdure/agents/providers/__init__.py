"""Models behind the providers' APIs. An SDK is imported when a model that needs it is first checked or called."""

from .anthropic import AnthropicModel
from .chat import OpenAIChatModel
from .choosing import FallbackModel, author_of, first_choice, resolve
from .prices import Price
from .provider import ProviderModel, settings_of
from .rate_limit import RateLimit
from .responses import OpenAIModel

__all__ = [
    "AnthropicModel",
    "FallbackModel",
    "OpenAIChatModel",
    "OpenAIModel",
    "Price",
    "ProviderModel",
    "RateLimit",
    "author_of",
    "first_choice",
    "resolve",
    "settings_of",
]
