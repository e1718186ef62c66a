"""Chooses a model: by a string that names it, or as the first of several that works."""

import importlib
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from perdure_checkpoint.errors import InvalidInput, did_you_mean

from ..conversation import (
    ContextOverflow,
    Delta,
    Message,
    Model,
    ModelError,
    ModelRefused,
    ModelReply,
    ModelRequest,
    check_ready,
    is_priced,
)
from .anthropic import AnthropicModel
from .chat import OpenAIChatModel
from .responses import OpenAIModel

log = logging.getLogger("perdure")

# The latest reply that a `FallbackModel` gave in this task, and which of its models wrote it.
_answered: ContextVar[tuple[Message, object] | None] = ContextVar("perdure_answered", default=None)


class FallbackModel:
    """A model that asks others in turn, moving on when one fails after its retries. A refusal is not a failure."""

    def __init__(self, first: Model | str, /, *others: Model | str) -> None:
        self._models = [resolve(model) if isinstance(model, str) else model for model in (first, *others)]
        for model in self._models:
            if not isinstance(model, Model):
                raise InvalidInput(f"FallbackModel takes models or their names, not a {type(model).__name__}.")

    def __repr__(self) -> str:
        return f"FallbackModel({', '.join(map(repr, self._models))})"

    def check(self) -> None:
        """Checks them all, so that a spare without a key is found before the day it is needed."""
        for model in self._models:
            check_ready(model)

    def has_price(self) -> bool:
        """Whether every one of the models has a price."""
        return all(map(is_priced, self._models))

    async def complete(self, request: ModelRequest) -> ModelReply:
        """The reply of the first model that gives one."""
        errors: list[ModelError] = []
        for model in self._models:
            if errors:
                log.warning("Falling back to the next model. %s", errors[-1])
                if request.on_delta:
                    request.on_delta(Delta(kind="restart"))
            try:
                reply = await model.complete(request)
            except ModelRefused:
                raise
            except ModelError as error:
                errors.append(error)
            else:
                if isinstance(reply, ModelReply):  # the agent reports anything else
                    _answered.set((reply.message, author_of(reply, model)))
                return reply
        # The first model's error decides the class, since a spare with a small window is no reason to compact.
        kind = ContextOverflow if isinstance(errors[0], ContextOverflow) else ModelError
        raise kind("Every model failed. " + " ".join(f"({n}) {error}" for n, error in enumerate(errors, 1)))


def resolve(spec: str) -> Model:
    """The model for a string such as `openai:gpt-5.5`. A bad string raises only when the model is checked.

    The string often comes from configuration, and a module that builds an agent must still import.
    """
    prefix, _, name = spec.strip().partition(":")
    return _BY_PREFIX[prefix](name) if prefix in _BY_PREFIX and name.strip() else _Unknown(spec)


class _OfPydanticAI:
    """Stands for a `PydanticAIModel` until it is checked or called, so that naming one imports nothing."""

    def __init__(self, name: str) -> None:
        self.name = name.strip()

    def __repr__(self) -> str:
        return f"PydanticAIModel({self.name!r})"

    @cached_property
    def model(self) -> Model:
        model: Model = importlib.import_module("perdure.integrations.pydantic_ai").PydanticAIModel(self.name)
        return model

    def check(self) -> None:
        check_ready(self.model)

    def has_price(self) -> bool:
        return is_priced(self.model)

    async def complete(self, request: ModelRequest) -> ModelReply:
        return await self.model.complete(request)


_BY_PREFIX: dict[str, Callable[[str], Model]] = {
    **{cls._prefix: cls for cls in (AnthropicModel, OpenAIModel, OpenAIChatModel)},
    "pydantic-ai": _OfPydanticAI,
}


@dataclass(frozen=True)
class _Unknown:
    spec: str

    def check(self) -> NoReturn:
        prefix = self.spec.strip().partition(":")[0]
        hint = "" if prefix in _BY_PREFIX else f" No provider is called {prefix!r}. {did_you_mean(prefix, _BY_PREFIX)}"
        raise InvalidInput(f"The model {self.spec!r} should read PROVIDER:NAME, as in 'openai:gpt-5.5'.{hint}")

    async def complete(self, request: ModelRequest) -> NoReturn:
        self.check()


def author_of(reply: ModelReply, model: object) -> object:
    """The model that wrote a reply which `model` has just returned. That is another one after a fallback."""
    message, author = _answered.get() or (None, None)
    return author if message is reply.message else model


def first_choice(model: object) -> object:
    """The model that is asked first."""
    if isinstance(model, _OfPydanticAI):
        return model.model
    return first_choice(model._models[0]) if isinstance(model, FallbackModel) else model
