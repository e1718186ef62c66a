"""Several models, of which the first that works answers."""

import logging

from perdure_checkpoint.errors import InvalidInput

from ..model import ContextOverflow, Delta, Model, ModelError, ModelRefused, ModelReply, ModelRequest
from .resolve import resolve

log = logging.getLogger("perdure")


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
            if hasattr(model, "check"):
                model.check()

    def has_price(self) -> bool:
        """Whether every one of the models has a price."""
        return all(hasattr(model, "has_price") and model.has_price() for model in self._models)

    async def complete(self, request: ModelRequest) -> ModelReply:
        """The reply of the first model that gives one."""
        errors: list[ModelError] = []
        for model in self._models:
            if errors:
                log.warning("Falling back to the next model. %s", errors[-1])
                if request.on_delta:
                    request.on_delta(Delta(kind="restart"))
            try:
                return await model.complete(request)
            except ModelRefused:
                raise
            except ModelError as error:
                errors.append(error)
        # The first model's trouble decides the remedy: a spare with a small window is no reason to compact.
        kind = ContextOverflow if isinstance(errors[0], ContextOverflow) else ModelError
        raise kind("Every model failed. " + " ".join(f"({n}) {error}" for n, error in enumerate(errors, 1)))
