"""From a string such as `openai:gpt-5.5` to a model."""

from dataclasses import dataclass
from typing import NoReturn

from perdure_checkpoint.errors import InvalidInput, did_you_mean

from ..model import Model, ModelRequest
from .anthropic import AnthropicModel
from .chat import OpenAIChatModel
from .provider import ProviderModel
from .responses import OpenAIModel

_CLASSES: tuple[type[ProviderModel], ...] = (AnthropicModel, OpenAIModel, OpenAIChatModel)
_BY_PREFIX = {cls._prefix: cls for cls in _CLASSES}


def resolve(spec: str) -> Model:
    """Never raises: the string often comes from configuration, and a module that builds an agent must still import."""
    prefix, _, name = spec.strip().partition(":")
    return _BY_PREFIX[prefix](name) if prefix in _BY_PREFIX and name.strip() else _Unknown(spec)


@dataclass(frozen=True)
class _Unknown:
    spec: str

    def check(self) -> NoReturn:
        prefix = self.spec.strip().partition(":")[0]
        hint = "" if prefix in _BY_PREFIX else f" No provider is called {prefix!r}. {did_you_mean(prefix, _BY_PREFIX)}"
        raise InvalidInput(f"The model {self.spec!r} should read PROVIDER:NAME, as in 'openai:gpt-5.5'.{hint}")

    async def complete(self, request: ModelRequest) -> NoReturn:
        self.check()
