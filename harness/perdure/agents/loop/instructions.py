"""Instructions that a function writes for each run."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from perdure_graph.definition import is_async
from perdure_graph.errors import GraphError

from ...context import Context
from ..engine import pure_step
from ..tools import context_for

Instructions: TypeAlias = str | Callable[[Any], str | Awaitable[str]]


class InstructionsFunction:
    def __init__(self, agent: str, fn: Callable[[Any], str | Awaitable[str]]) -> None:
        self._agent, self._fn = agent, fn

    def __str__(self) -> str:
        """An agent's stamp includes this, so it is the same in every process, which a function's address is not."""
        return "a function"

    async def text(self, ctx: Context) -> str:
        """Call the function as a step, so that a task which runs again gets the same text."""
        fn, its_ctx = self._fn, context_for(self._fn, ctx)

        async def finish(begun: Any) -> str:
            return self._checked(await begun)

        def call() -> str | Awaitable[str]:
            return finish(result) if inspect.isawaitable(result := fn(its_ctx)) else self._checked(result)

        async def call_async() -> str:
            return await finish(fn(its_ctx))

        text: str = await pure_step(ctx, "instructions", call_async if is_async(fn) else call)
        return text

    def _checked(self, text: object) -> str:
        if not isinstance(text, str):
            raise GraphError(
                f"The instructions function of agent {self._agent!r} returned {text!r:.60}. Have it return text, and "
                "resume the run."
            )
        return str.__str__(text)  # plain text, since a subclass may not be storable
