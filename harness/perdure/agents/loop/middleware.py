"""Code that runs around an agent's model calls and tool calls."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ...context import Context
from ..conversation import Message, ModelReply, ModelRequest, ToolCall

Given = TypeVar("Given")
Result = TypeVar("Result")


class Middleware:
    """Code around an agent's model calls and tool calls. Subclass it, and override either method.

    Each may change what goes to `proceed` or what comes back, or answer without it. They are part of a node, so they
    run again when it does: put an effect in `ctx.step`.
    """

    async def model(
        self, request: ModelRequest, proceed: Callable[[ModelRequest], Awaitable[ModelReply]], ctx: Context
    ) -> ModelReply:
        """Runs around each call of the model, those for summaries included."""
        return await proceed(request)

    async def tool(self, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Message]], ctx: Context) -> Message:
        """Runs around each tool call, outside its approval. It may change the call's arguments, but not its name."""
        return await proceed(call)


def with_middleware(
    core: Callable[[Given], Awaitable[Result]], layers: Sequence[Callable[..., Awaitable[Result]]], ctx: Context
) -> Callable[[Given], Awaitable[Result]]:
    """`core` inside the layers, the first of them outermost."""
    for layer in reversed(layers):
        core = partial(_call_layer, layer, core, ctx)
    return core


def _call_layer(layer: Callable[..., Awaitable[Result]], proceed: Any, ctx: Context, given: Any) -> Awaitable[Result]:
    return layer(given, proceed, ctx)
