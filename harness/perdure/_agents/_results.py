"""Makes what a tool returns storable inside its step, where a failure to store it would leave the call in doubt."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from perdure_checkpoint._bounds import MAX_BYTES, brief, showable
from perdure_checkpoint._codec import Codec, to_plain_json
from perdure_graph._plan import is_async
from perdure_graph._questions import Outcome
from perdure_graph.calls import Recover

from ._messages import storable


def plain(result: Any) -> Any:
    """A result as JSON's own values. It cannot fail: the tool has had its effect, and must not seem to have failed."""
    if isinstance(result, str):
        return storable(str.__str__(result))
    try:
        converted = to_plain_json(showable(result, "the result"))
        Codec().encode(converted)
    except ValueError:
        return storable(brief(result, MAX_BYTES))
    return converted


def drained(result: Any) -> Any:
    """A generator that a tool returns does its work as it is read, so reading it is part of the call, and may fail."""

    async def later() -> Any:
        value = await result if inspect.isawaitable(result) else result
        return [item async for item in value] if inspect.isasyncgen(value) else listed(value)

    def listed(value: Any) -> Any:
        return list(value) if inspect.isgenerator(value) else value

    return later() if inspect.isawaitable(result) or inspect.isasyncgen(result) else listed(result)


def converting(call: Callable[..., Any], convert: Callable[[Any], Any], on_loop: bool) -> Callable[..., Any]:
    """`convert(call(...))`, as async as `call` is, so that plain code still gets a thread. Keywords are dropped."""

    async def later(result: Awaitable[Any]) -> Any:
        return convert(await result)

    def blocking(*args: Any, **_: Any) -> Any:
        result = call(*args)
        return later(result) if inspect.isawaitable(result) else convert(result)

    async def awaiting(*args: Any, **_: Any) -> Any:
        return await later(call(*args))

    return awaiting if on_loop else blocking


def keeping(recover: Recover, keep: Callable[[Any], Any]) -> Recover:
    def convert(outcome: Any) -> Any:
        return Outcome.done(keep(outcome.value)) if isinstance(outcome, Outcome) and outcome.kind == "done" else outcome

    return functools.wraps(recover)(converting(recover, convert, is_async(recover)))
